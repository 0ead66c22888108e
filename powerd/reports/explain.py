"""Why a host is still on and why a VM moved, now or at a past time."""

import heapq
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from powerd.cluster.reasons import core_count, quantity, size, span
from powerd.cluster.records import Event, EventKind
from powerd.cluster.status import LOSS_CODES, POOL_NEED, HostStatus, PoolStatus, VmStatus
from powerd.errors import BadInputError, loose_name, suggest
from powerd.reports.moments import when
from powerd.reports.published import SHADOW, PoolFailure, Published, describe_request, read_published
from powerd.reports.status import describe_booking, pool_facts, restraints
from powerd.settings.root import Mode, Settings
from powerd.store.client import Client

_MOST_LISTED = 10
# That a host fell asleep or became ready does not say why.
_CAUSES: dict[EventKind, EventKind] = {"asleep": "power_off", "ready": "power_on"}
_SEARCHED_EVENTS = 500
_MOST_MOVES = 20_000
_LONGEST_STEP = 3600


@dataclass(frozen=True)
class Explanation:
    failures: tuple[PoolFailure, ...]
    """Those that stand and concern the subject. None for a past time, whose failures are among the events."""
    subject: str | None
    """None for the whole cluster."""
    time: float
    mode: Mode
    notices: tuple[str, ...]
    answer: tuple[str, ...]
    """Sentences, the most direct first."""
    events: tuple[Event, ...]
    """The latest up to `time`, oldest first."""


def explain(
    client: Client,
    settings: Settings,
    now: float,
    subject: str | None = None,
    at: float | None = None,
    events: int = 10,
) -> Explanation:
    """`subject` is a host's name, or a VM's name or id. Raises BadInputError if there has been no such thing."""
    if at is not None and at > now:
        raise BadInputError(f"{when(at, settings.zone)} is in the future")
    published = read_published(client, settings, now)
    # People name a minute, and mean all that the log shows for it.
    end = math.inf if at is None else at + 60 if at % 60 == 0 else math.nextafter(at, math.inf)
    view = published.client if at is None else _view_at(client, end)
    inventory = [vm for pool in published.pools for vm in published.client.inventory(pool.pool)] if subject else []
    subject = subject and _as_known(subject, published, inventory, view, settings)
    found = _find(subject, published, inventory, view, settings) if subject else _Subject()
    if at is None:
        notices, answer = list(published.notices), _now(found, published, inventory, settings, now)
    else:
        notices, answer = _then(found, view, settings, end)
    latest = _latest_events(found, view, end, events)
    failures = _failures(found, published) if at is None else ()
    return Explanation(failures, subject, now if at is None else at, view.mode, tuple(notices), tuple(answer), latest)


@dataclass(frozen=True)
class _Subject:
    """A VM may share its name with a host, or with other VMs."""

    host: str | None = None
    vm: str | None = None
    listed_vms: tuple[VmStatus, ...] = ()


def _as_known(typed: str, published: Published, inventory: list[VmStatus], view: Client, settings: Settings) -> str:
    """Capitals and outer spaces count only where they tell two names apart."""
    names = _host_names(published, settings) | {name for vm in inventory for name in (vm.name, vm.id)}
    names |= {vm for failure in published.failures for vm in failure.vms}
    bare = typed.strip()
    for name in dict.fromkeys((typed, bare)):
        if name in names or view.events(host=name, limit=1) or view.events(vm=name, limit=1):
            return name
    alike = [name for name in names if name.lower() == bare.lower()]
    return alike[0] if len(alike) == 1 else bare or typed


def _host_names(published: Published, settings: Settings) -> set[str]:
    return {host.name for host in settings.hosts} | {host.name for pool in published.pools for host in pool.hosts}


def _find(subject: str, published: Published, inventory: list[VmStatus], view: Client, settings: Settings) -> _Subject:
    hosts = _host_names(published, settings)
    vms = tuple(vm for vm in inventory if subject in (vm.name, vm.id))
    lost = any(subject in failure.vms for failure in published.failures)
    found = _Subject(
        host=subject if subject in hosts or view.events(host=subject, limit=1) else None,
        vm=vms[0].name if vms else subject if lost or view.events(vm=subject, limit=1) else None,
        listed_vms=vms,
    )
    if found.host is None and found.vm is None:
        names = _resembling(subject, hosts | {vm.name for vm in inventory})
        raise BadInputError(f"there is no host or VM named {subject[:80]!r}; {suggest(subject[:80], names)}")
    return found


def _failures(found: _Subject, published: Published) -> tuple[PoolFailure, ...]:
    """A host shares in those of its pool as a whole."""
    pools = {pool.pool for pool in published.pools if any(host.name == found.host for host in pool.hosts)}
    return tuple(
        failure
        for failure in published.failures
        if found == _Subject()
        or found.vm in failure.vms
        or (failure.pool in pools and failure.host in (None, found.host))
    )


def _resembling(wrong: str, names: Collection[str]) -> list[str]:
    """A quick shortlist, since a careful comparison with 20,000 names takes seconds."""
    pairs = {loose_name(wrong)[n : n + 2] for n in range(min(len(wrong), 40))}
    shortest_first = sorted(names, key=lambda name: (len(name), name))
    return heapq.nlargest(200, shortest_first, key=lambda name: sum(map(loose_name(name).__contains__, pairs)))


def _latest_events(found: _Subject, view: Client, end: float, limit: int) -> tuple[Event, ...]:
    roles = {"host": found.host, "target": found.host, "vm": found.vm}
    filters: list[dict[str, Any]] = [{role: name} for role, name in roles.items() if name] or [{}]
    events = (event for equal in filters for event in view.events(until=end, limit=limit, **equal))
    return tuple(sorted(dict.fromkeys(events), key=lambda event: event.time)[-limit:])


def _now(found: _Subject, published: Published, inventory: list[VmStatus], settings: Settings, now: float) -> list[str]:
    view, lines = published.client, []
    if found.host:
        listed = [(pool, host) for pool in published.pools for host in pool.hosts if host.name == found.host]
        for pool, host in listed:
            lines += _host_now(pool, host, inventory, settings, now)
        lines += [] if listed else [f"the daemon's last tick does not list {found.host}"]
        waiting = (request for request in view.requests() if request.host in (None, found.host))
        lines += [f"waiting for the daemon: {describe_request(request, settings, now)}" for request in waiting]
    if found.vm:
        lines += [line for vm in found.listed_vms for line in _vm_now(vm)] or [f"{found.vm} is no longer on any host"]
        lines += _last_move(view, found.vm, math.inf, settings)
    if found == _Subject():
        for pool in published.pools:
            lines += _pool_now(pool, settings, now)
            lines += [_state(host, now) for host in pool.hosts]
    return lines


def _state(host: HostStatus, now: float) -> str:
    state = f"has been {host.state} for {span(max(0, now - host.since))}" if host.since else f"is {host.state}"
    return f"{host.name} {state}: {host.why}"


def _pool_now(pool: PoolStatus, settings: Settings, now: float) -> list[str]:
    facts = pool_facts(pool, settings, now)
    return [
        f"pool {pool.pool}: {pool.sentence}",
        *(f"{label.lower()}: {facts[label]}" for label in ("Breakdown", "Paused", "Forecast") if label in facts),
        *_some([f"booked: {describe_booking(booking, settings, now)}" for booking in pool.bookings]),
    ]


def _host_now(
    pool: PoolStatus, host: HostStatus, inventory: list[VmStatus], settings: Settings, now: float
) -> list[str]:
    lines = [_state(host, now), *(f"it is {restraint}" for restraint in restraints(host, settings, now))]
    if host.unproved and host.unproved not in host.why:
        lines.append(f"its switch is not proved to be its own: {host.unproved}")
    if host.vms or host.cpu:
        cpu = f"{quantity(host.cpu)} of {quantity(host.cores)}"
        memory = f"{size(host.used_mib)} of {size(host.memory_mib)}"
        lines.append(f"its load is {cpu} cores and {memory}")
    stuck = (vm for vm in inventory if vm.stays and (vm.shadow_host or vm.host) == host.name)
    return lines + _some([f"{vm.name} cannot leave: {vm.stays}" for vm in stuck]) + _pool_now(pool, settings, now)


def _vm_now(vm: VmStatus) -> list[str]:
    place = f"on {vm.host}" if vm.host else "and has no host"
    lines = [f"{vm.name} is {vm.state} {place}" + (f", and would be on {vm.shadow_host}" if vm.shadow_host else "")]
    return [*lines, f"it cannot leave: {vm.stays}"] if vm.stays else lines


def _then(found: _Subject, view: Client, settings: Settings, end: float) -> tuple[list[str], list[str]]:
    own = [host.pool for host in settings.hosts if host.name == found.host]
    pools = [line for pool in own or settings.pool_names if (line := _pool_at(view, pool, end))]
    notices = [SHADOW] if view.mode == "dry-run" and view.events(until=end, limit=1) else []
    if not pools:
        notices.insert(0, "the daemon recorded no load around then, so it may not have been running")
    lines = _host_at(view, found.host, end, settings) if found.host else []
    lines += _vm_at(view, found, end, settings) if found.vm else []
    breakdowns = [event for pool in own or settings.pool_names for event in _breakdown_at(view, pool, end)]
    return notices, [*lines, *(line for line in dated(breakdowns, settings) if line not in lines), *pools]


def _breakdown_at(view: Client, pool: str, time: float) -> list[Event]:
    return view.events(time - 2 * _LONGEST_STEP, time, kinds=["stays_on"], pool=pool, host=None, limit=1)


def _some(lines: list[str]) -> list[str]:
    rest = len(lines) - _MOST_LISTED
    return [*lines[:_MOST_LISTED], f"and {rest:,} more"] if rest > 0 else lines


def _view_at(client: Client, time: float) -> Client:
    """In the mode in which the daemon last logged something before then."""
    views = (client, client.in_other_mode())
    return max(views, key=lambda view: [event.time for event in view.events(until=time, limit=1)])


def _host_at(view: Client, name: str, time: float, settings: Settings) -> list[str]:
    for event in view.events(until=time, host=name, with_state=True, limit=1):
        start = _CAUSES.get(event.kind)
        cause = view.events(until=time, host=name, kinds=[start], limit=1) if start else []
        failures = view.events(event.time, time, host=name, kinds=["failure"], limit=_SEARCHED_EVENTS)
        losses = [failure for failure in failures if failure.code in LOSS_CODES]
        if event.code.startswith(POOL_NEED) and (breakdown := _breakdown_at(view, event.pool, time)):
            return [f"{name} was on, as one of these:", *dated([*breakdown, *losses], settings)]
        return [f"{name} was {event.state}", *dated([*cause, event, *losses], settings)]
    return [f"nothing about the state of {name} had been recorded by then"]


def _last_move(view: Client, vm: str, time: float, settings: Settings) -> list[str]:
    """Why a VM last moved, or set out to, and what came of it."""
    events = view.events(until=time, vm=vm, limit=_SEARCHED_EVENTS)
    starts = [n for n, event in enumerate(events) if event.kind == "migrate" or event.code == "moved-by-hand"]
    return dated(events[starts[-1] :][:2], settings) if starts else ["no move of it is on record"]


def _vm_at(view: Client, found: _Subject, time: float, settings: Settings) -> list[str]:
    """It was where its last move took it, or else where its next began, or else where it still is."""
    name = str(found.vm)

    def moves(since: float, until: float) -> list[Event]:
        events = view.events(since, until, vm=name, kinds=["moved", "noticed"], limit=_MOST_MOVES)
        return [event for event in events if event.kind == "moved" or event.code == "moved-by-hand"]

    if before := moves(-math.inf, time):
        place = f"{name} was on {before[-1].target}"
    elif hosts := [event.host for event in moves(time, math.inf)] or [vm.host for vm in found.listed_vms if vm.host]:
        place = f"{name} was on {hosts[0]}, if it existed then"
    else:
        place = f"no host of {name} is on record"
    return [place, *_last_move(view, name, time, settings)]


def _pool_at(view: Client, pool: str, time: float) -> str | None:
    """None if the daemon recorded no step around then."""
    steps = view.supply(pool, time - 2 * _LONGEST_STEP, time)
    if not steps or time > steps[-1].time + 2 * steps[-1].seconds:
        return None
    step = steps[-1]
    parts = [f"{quantity(step.capacity)} cores were on ({quantity(step.hosts_on)} of the hosts)"]
    for sample in view.history(pool, step.time, step.time + step.seconds)[:1]:
        memory = f" and {size(sample.memory_mib)}" if sample.memory_mib > 0 else ""
        parts.append(f"demand was {core_count(sample.cpu)}{memory}")
    if step.forecast is not None and step.high is not None:
        parts.append(f"the forecast was {core_count(step.forecast)}, and at most {core_count(step.high)}")
    if step.unserved:
        parts.append(f"{step.unserved:,.2f} cores went unserved")
    return f"pool {pool}: {'; '.join(parts)}"


def dated(events: Iterable[Event], settings: Settings) -> list[str]:
    return [f"{when(event.time, settings.zone)}  {event.text}" for event in events]
