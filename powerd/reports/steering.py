"""Pausing and resuming, and what to tell the person who asked."""

import time
from collections.abc import Sequence
from typing import Literal

from powerd.cluster.reasons import some_names, span
from powerd.cluster.records import Request
from powerd.errors import BadInputError, PowerdError
from powerd.reports.daemon import Published, read_published
from powerd.reports.status import lasts
from powerd.settings.root import Settings
from powerd.settings.units import parse_duration
from powerd.spelling import suggest
from powerd.store.client import Client

_LONGEST_PAUSE = 3650 * 86400


def pause_end(duration: str | None, now: float) -> float | None:
    if duration is None:
        return None
    try:
        seconds = parse_duration(duration)
    except ValueError as error:
        raise BadInputError(f"--for: {error}") from None
    if not duration.strip()[-1].isalpha():
        raise BadInputError(f"--for needs a unit, as in {duration.strip()}m or {duration.strip()}h")
    if not 0 < seconds <= _LONGEST_PAUSE:
        raise BadInputError("--for must be more than 0 and at most 3650d; leave it out to pause until resumed")
    return now + seconds


def steer(
    settings: Settings,
    kind: Literal["pause", "resume"],
    hosts: Sequence[str],
    now: float,
    until: float | None = None,
    *,
    wait: bool = False,
) -> list[str]:
    """Sends one request a host, or one for the cluster, and says what comes of it. A wrong name stops them all."""
    known = {host.name for host in settings.hosts}
    for name in hosts:
        if name not in known:
            hint = f"for a duration, write --for {name}" if kind == "pause" and _is_duration(name) else None
            raise BadInputError(f"there is no host named {name[:80]!r}; {hint or suggest(name[:80], known)}")
    subjects: list[str | None] = [*dict.fromkeys(hosts)] or [None]
    client = Client.for_settings(settings)
    requests = [client.add_request(Request(kind, now, host, until)) for host in subjects]
    published = read_published(client, settings, now)
    if wait:
        _await_handling(published, requests, settings)
        published = read_published(client, settings, time.time())
    lines = ["the daemon has taken it" if wait else _when_it_applies(published, settings)]
    if kind == "resume":
        return lines + _still_paused(published, hosts, now)
    return lines + [f"already under way: {line}" for pool in published.pools for line in pool.under_way]


def _is_duration(text: str) -> bool:
    try:
        parse_duration(text)
    except ValueError:
        return False
    return True


def _await_handling(published: Published, requests: Sequence[Request], settings: Settings) -> None:
    patience = 3 * settings.interval + settings.timeouts.read
    deadline, ids = time.monotonic() + patience, {request.id for request in requests}
    while ids & {request.id for request in published.client.requests()}:
        if not published.client.daemon_runs():
            raise PowerdError("the daemon is not running; the request is stored, and applies when it starts")
        if time.monotonic() > deadline:
            raise PowerdError(f"the daemon has not taken the request in {span(patience)}; it stays stored")
        time.sleep(0.25)


def _when_it_applies(published: Published, settings: Settings) -> str:
    if published.health in ("down", "never-ran"):
        return "the daemon is not running; this applies when it starts"
    if published.health == "stale":
        return "the daemon is not completing its ticks; this applies when it does"
    return f"this applies from the daemon's next tick, within {span(settings.interval)}"


def _still_paused(published: Published, resumed: Sequence[str], now: float) -> list[str]:
    """The pauses that this `resume` does not lift."""
    if resumed:
        paused = any(lasts(pool.paused_until, now) for pool in published.pools)
        return ["the cluster is still paused; `powerd resume` lifts that"] if paused else []
    names = [host.name for pool in published.pools for host in pool.hosts if lasts(host.paused_until, now)]
    return [f"still paused: {some_names(names)}; `powerd resume HOST` lifts that"] if names else []
