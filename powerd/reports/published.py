"""What the daemon last published, and how far that can be trusted."""

from dataclasses import asdict, dataclass
from typing import Literal

from powerd.cluster.reasons import some_names, span
from powerd.cluster.records import Request
from powerd.cluster.status import Failure, PoolStatus
from powerd.reports.moments import until_when, when
from powerd.settings.root import Settings
from powerd.store.client import Client

Health = Literal["running", "starting", "stale", "down", "never-ran"]
SHADOW = "dry-run: host states, moves and savings are a shadow of what powerd would do; it has changed nothing"
_LATE_TICKS = 3


@dataclass(frozen=True, kw_only=True)
class PoolFailure(Failure):
    pool: str

    def line(self, settings: Settings) -> str:
        return f"pool {self.pool}: {self.text}" if len(settings.pool_names) > 1 else self.text


@dataclass(frozen=True)
class Published:
    client: Client
    """In the mode in which the daemon last ran, which an edited configuration may no longer name."""
    pools: tuple[PoolStatus, ...]
    health: Health
    last_tick: float | None
    notices: tuple[str, ...]

    @property
    def failures(self) -> tuple[PoolFailure, ...]:
        """Those that stood at the last stored tick, however old that is. Lost VMs come first."""
        found = (PoolFailure(**asdict(failure), pool=pool.pool) for pool in self.pools for failure in pool.failures)
        return tuple(sorted(found, key=lambda failure: not failure.vms))


def read_published(client: Client, settings: Settings, now: float) -> Published:
    views = [(view, view.statuses()) for view in (client, client.in_other_mode())]
    view, statuses = max(views, key=lambda pair: _recency(pair[1], now))
    # A pool that left the configuration keeps its last status in the database.
    newest = max((status.time for status in statuses), default=None)
    pools = tuple(status for status in statuses if status.pool in settings.pool_names or status.time == newest)
    health, warning = _health(pools, client.daemon_runs(), settings, now)
    notices = [warning] if warning else []
    for pool in pools:
        notices += (f"pool {pool.pool}: {text}" if pools[1:] else text for text in pool.notices)
    if view.mode != client.mode:
        notices.append(f"the daemon last ran in {view.mode} mode, but the configuration says {client.mode}")
    if pools and view.mode == "dry-run":
        notices.append(SHADOW)
    if view.mode == "dry-run" or health == "down":
        notices += _left_asleep(client.in_mode("live"), settings)
    return Published(view, pools, health, newest, tuple(notices))


def _recency(statuses: list[PoolStatus], now: float) -> tuple[bool, float]:
    """A status from the future is left over from a wrong clock."""
    newest = max(statuses, key=lambda status: status.time, default=None)
    return (newest.time <= now + newest.interval, newest.time) if newest else (False, -1.0)


def _health(pools: tuple[PoolStatus, ...], runs: bool, settings: Settings, now: float) -> tuple[Health, str | None]:
    if not pools:
        if runs:
            return "starting", "the daemon is starting, and has not finished its first tick"
        return "never-ran", "the daemon has not run on this database yet; start powerd.service, or `powerd run`"
    oldest = min(pools, key=lambda status: status.time)
    age, limit = now - oldest.time, _LATE_TICKS * oldest.interval + settings.timeouts.read
    as_of = f"these figures are from {when(oldest.time, settings.zone, now)}"
    if not runs:
        return "down", f"the daemon is not running, so nothing wakes or sleeps; {as_of}, {span(max(0, age))} ago"
    if age > limit:
        return "stale", f"the daemon has stored no tick for {span(age)}, so {as_of}; see its log"
    if age < -limit:
        return "stale", f"the last tick is dated {span(-age)} in the future; check the clocks"
    return "running", None


def _left_asleep(live: Client, settings: Settings) -> list[str]:
    sleepers = live.sleepers()
    names = [host.name for host in settings.hosts if host.name in sleepers]
    return [f"live mode left {some_names(names)} powered off; `powerd wake --all` wakes them"] if names else []


def describe_request(request: Request, settings: Settings, now: float) -> str:
    if request.kind == "imported":
        return "learning from changed history"
    text = f"{request.kind.replace('_', ' ')}: {request.host or 'the cluster'}"
    return f"{text} {until_when(request.until, settings.zone, now)}" if request.until else text
