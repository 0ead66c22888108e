"""Wakes hosts because an operator asked. It acts in either mode, and needs neither the daemon nor the database."""

import shlex
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from threading import Condition, Event, Semaphore, Thread
from typing import Literal, NamedTuple, NoReturn, TypeVar, cast

from powerd import plugins
from powerd.admin.live_state import read_live_state
from powerd.cluster.ports import Platform
from powerd.cluster.records import Request
from powerd.cluster.states import OURS, HostRecord, HostState, Power
from powerd.control import timeouts
from powerd.control.hooks import Hooks
from powerd.control.operations import HostOperations
from powerd.errors import PlatformError, PowerdError, StoreError
from powerd.platforms.polling import in_background
from powerd.power.gateway import connect
from powerd.settings.root import Settings
from powerd.store.client import Client

T = TypeVar("T")
Records = Mapping[str, HostRecord]

CALLS_AT_ONCE = 64
# Opening one of these to work is up to a live daemon, if there is one, which may be closing it for a sleep.
_RUNNING = (HostState.ON, HostState.DRAINING, HostState.STOPPING, HostState.STUCK)


@dataclass(frozen=True)
class WakeResult:
    host: str
    outcome: Literal["already on", "powered on", "ready", "left alone", "failed"]
    detail: str = ""
    boot_seconds: float | None = None
    has_power: bool = False
    """It failed, although its power driver says that it is on."""


class Stored(NamedTuple):
    """What the database holds of the live mode."""

    tick: float
    """The last one that covered all hosts asked about, by the clock of whichever machine led. 0 if there was none."""
    records: Records
    """A host is `closed` here only if no live daemon is there to open it."""
    stranded: tuple[str, ...] = ()
    """Sleeping hosts that have lost their `power` section, or have left the configuration."""


def choose_hosts(
    settings: Settings, stored: Stored | None, now: float, *, only_asleep: bool
) -> tuple[list[str], list[WakeResult]]:
    """For `--all` and `--asleep`: the hosts to wake, and those that are left alone. When in doubt, a host is woken."""
    records = stored.records if stored else {}
    # In live mode, a database that knows no host may have replaced the one that knew who sleeps.
    known = any(record.since for record in records.values())
    knows_sleepers = known or (stored is not None and settings.mode != "live")
    names, left = [], []
    for host in settings.hosts:
        record = records.get(host.name, HostRecord())
        if only_asleep and knows_sleepers and not record.is_withheld:
            continue
        if record.paused_until > now:
            why = "it is paused"
        elif record.maintenance:
            why = "it is drained"
        elif record.state is HostState.OFF and record.left_idle and not record.handed:
            why = "it went off with nothing running, and not by powerd"
        else:
            names.append(host.name)
            continue
        left.append(WakeResult(host.name, "left alone", f"{why}; `powerd wake {shlex.quote(host.name)}` wakes it"))
    return names, left


def wake_hosts(
    settings: Settings,
    names: Collection[str],
    records: Records,
    *,
    wait: bool,
    tell: Callable[[WakeResult], None] = lambda _: None,
) -> list[WakeResult]:
    """Powers hosts on, side by side but within `limits.boots_per_rack`. A host that fails is a result, not an error.

    `records` are the live daemon's, or empty. With `wait`, it returns once each host is ready. `tell` gets
    each host's progress as it happens, from any thread.
    """
    return _Waker(settings, set(names), records, wait, tell).run()


def read_stored(settings: Settings, now: float, pool: str | None = None) -> Stored:
    """With the requests that no live daemon has taken yet, such as a pause. Raises StoreError, also if it hangs."""

    def read() -> Stored:
        client = Client.for_settings(settings).in_mode("live")
        # Ticks are read first: by its first one, a new daemon has corrected the records.
        statuses = sorted(client.statuses(), key=lambda status: status.time)
        ticks = {host.name: status.time for status in statuses for host in status.hosts}
        records = dict(read_live_state(settings, now).records)
        slow_tick = settings.timeouts.read if client.daemon_runs() else 0.0
        dry_tick = max((status.time for status in client.in_mode("dry-run").statuses()), default=0.0)
        for row, host in enumerate(settings.hosts):
            tick = ticks.get(host.name, 0.0)
            if abs(now - tick) > timeouts.longest_gap(settings, row) + slow_tick:
                records[host.name] = replace(records[host.name], left_idle=False)
            if slow_tick and tick > dry_tick and abs(now - tick) < 3 * settings.interval:
                records[host.name] = replace(records[host.name], closed=False)
        own = (ticks[host.name] for host in settings.hosts if host.name in ticks and pool in (None, host.pool))
        return Stored(min(own, default=0.0), records, _stranded(client, settings))

    return _in_time(settings, read)


def request_wakes(settings: Settings, names: Collection[str], until: float | None) -> None:
    """Tells the daemon, so that it keeps the hosts on. Raises StoreError, also if the database hangs."""
    _store(settings, [Request("wake", time.time(), name, until) for name in names])


def request_opening(settings: Settings, results: Iterable[WakeResult], records: Records) -> None:
    """Of hosts that nobody waits for. A database that was lost or restored does not know that powerd closed them."""
    started = (result.host for result in results if result.outcome == "powered on")
    unknown = (name for name in started if records.get(name, HostRecord()).state not in OURS)
    _store(settings, [Request("reopen", time.time(), name) for name in unknown])


def _store(settings: Settings, requests: list[Request]) -> None:
    if requests:
        _in_time(settings, lambda: Client.for_settings(settings).in_mode("live").add_requests(requests))


def _stranded(client: Client, settings: Settings) -> tuple[str, ...]:
    """Of all stored hosts, since these may have left the configuration."""
    dismissed = {request.host for request in client.requests() if request.kind == "resume"}
    excused = dismissed | {host.name for host in settings.hosts if host.power}
    return tuple(sorted(client.sleepers() - excused))


def _in_time(settings: Settings, call: Callable[[], T]) -> T:
    try:
        return in_background(call).result(settings.timeouts.read)
    except TimeoutError:
        raise StoreError(f"the database did not answer within {settings.timeouts.read:g} s") from None
    except PowerdError as error:
        raise StoreError(str(error)) from None


class _Rack:
    """Lets hosts boot in the order in which they joined. That is the daemon's order too, so both pick the same."""

    def __init__(self, free: float) -> None:
        self._free = free
        self.waiting: deque[Event] = deque()

    def join(self) -> Event:
        turn = Event()
        self._free -= 1
        if self._free >= 0:
            turn.set()
        else:
            self.waiting.append(turn)
        return turn

    def leave(self) -> None:
        with suppress(IndexError):
            self.waiting.popleft().set()


class _Waker:
    def __init__(
        self, settings: Settings, names: set[str], records: Records, wait: bool, tell: Callable[[WakeResult], None]
    ) -> None:
        self._settings, self._names, self._wait, self._tell = settings, names, wait, tell
        self._hosts = settings.hosts
        self._records = [records.get(host.name, HostRecord()) for host in self._hosts]
        self._calls, self._hooks = Semaphore(CALLS_AT_ONCE), Hooks(settings)
        racks = {host.rack for host in self._hosts if host.name in names}
        self._racks = {rack: _Rack(settings.limits.boots_per_rack if rack else len(self._hosts)) for rack in racks}
        # Hosts that the daemon is booting in the same racks go first, as they already draw their inrush.
        self._rows = sorted(
            (
                row
                for row, host in enumerate(self._hosts)
                if host.name in names or (host.rack and host.rack in racks and self._boot_left(row))
            ),
            key=lambda row: not self._boot_left(row),
        )
        watched = {self._hosts[row].name for row in self._rows}
        pools = {self._hosts[row].pool for row in self._rows}
        self._waiters = {pool: _HostWaiter(settings.for_pool(pool), watched) for pool in pools}

    def run(self) -> list[WakeResult]:
        turns = {row: self._racks[self._hosts[row].rack].join() for row in self._rows}
        wanted = sorted(row for row in self._rows if self._hosts[row].name in self._names)
        try:
            for row in set(self._rows).difference(wanted):
                in_background(partial(self._keep_place, row, turns[row]))
            futures = [in_background(partial(self._wake, row, turns[row])) for row in wanted]
            return [future.result() for future in futures]
        finally:
            for waiter in self._waiters.values():
                waiter.close()

    def _boot_seconds(self, row: int) -> float:
        return max(self._records[row].boot_seconds, default=self._hosts[row].boot_time)

    def _boot_left(self, row: int) -> float:
        record, boot = self._records[row], self._boot_seconds(row)
        return min(boot, max(0.0, record.since + boot - time.time())) if record.state is HostState.BOOTING else 0.0

    def _keep_place(self, row: int, turn: Event) -> None:
        host = self._hosts[row]
        turn.wait()
        try:
            self._let_boot(row, self._boot_left(row))
        finally:
            self._racks[host.rack].leave()

    def _let_boot(self, row: int, seconds: float) -> None:
        host = self._hosts[row]
        if seconds and self._racks[host.rack].waiting:
            self._waiters[host.pool].answers_within(host.name, seconds)

    def _wake(self, row: int, turn: Event) -> WakeResult:
        host, record, waiter = self._hosts[row], self._records[row], self._waiters[self._hosts[row].pool]
        turn.wait()
        try:
            result = self._switch_on(row)
            switched_at = time.monotonic()
            if result.outcome == "powered on":
                self._tell(result)
                self._let_boot(row, self._boot_seconds(row))
            elif result.outcome == "already on" and record.state in OURS:  # the daemon may just have started it
                booting = record.state is HostState.BOOTING
                self._let_boot(row, self._boot_left(row) if booting else self._boot_seconds(row))
        finally:
            self._racks[host.rack].leave()
        left_closed = record.closed and result.outcome == "already on"
        if (self._wait and result.outcome != "failed") or (left_closed and waiter.answers_now(host.name)):
            result = self._await_ready(row, result, switched_at)
        if result.outcome != "powered on":
            self._tell(result)
        return result

    def _operations(self, row: int) -> HostOperations:
        host = self._hosts[row]
        platform = self._waiters[host.pool].platform
        drivers = {host.name: connect(host, platform, read_only=False)} if host.power else {}
        # Never in charge, so these can power nothing off, and need no proofs.
        return HostOperations(platform, drivers, self._hooks, None, in_charge=lambda: False)

    def _switch_on(self, row: int) -> WakeResult:
        host, record, waiter = self._hosts[row], self._records[row], self._waiters[self._hosts[row].pool]
        recent = time.time() - record.since < timeouts.shutdown_timeout(self._settings, row)
        stopping = record.state is HostState.STOPPING and recent
        try:
            operations = self._operations(row)
            power = self._power_once_down(row, operations) if stopping else self._power(row, operations)
            # A switch that cannot tell may start a host by cycling its outlet, which a running one must be spared.
            if power is Power.ON or (power is Power.UNKNOWN and not stopping and waiter.answers_now(host.name)):
                return WakeResult(host.name, "already on")
            with self._calls:
                operations.wake(host.name)
        except PowerdError as error:
            running = not stopping and waiter.answers_now(host.name)
            return WakeResult(host.name, "already on" if running else "failed", str(error))
        return WakeResult(host.name, "powered on")

    def _power(self, row: int, operations: HostOperations) -> Power:
        with self._calls:
            return operations.poll(self._hosts[row].name, metered=False)[0] if operations.drivers else Power.UNKNOWN

    def _power_once_down(self, row: int, operations: HostOperations) -> Power:
        """A host that is shutting down still reads as on, and a power-on that it got now would be lost."""
        usual, longest = self._hosts[row].shutdown_seconds, timeouts.shutdown_timeout(self._settings, row)
        began = time.monotonic() - max(0.0, time.time() - self._records[row].since)
        while (power := self._power(row, operations)) is not Power.OFF:
            if time.monotonic() >= began + (longest if power is Power.ON else usual):
                break
            time.sleep(min(5.0, max(0.1, usual / 10)))
        return power

    def _await_ready(self, row: int, result: WakeResult, switched_at: float) -> WakeResult:
        name, waiter, booted = result.host, self._waiters[self._hosts[row].pool], result.outcome == "powered on"
        if waiter.lacks_platform:
            return self._not_ready(row, f"{result.outcome}, but cannot be waited for: {waiter.problem(name)}")
        timeout = timeouts.boot_timeout(self._settings, row, self._boot_seconds(row))
        deadline = switched_at + timeout
        if not (waiter.answers_within(name, deadline - time.monotonic()) or waiter.answers_now(name)):
            problem = waiter.problem(name) or "it answered too late"
        else:
            record = self._records[row]
            problem = self._confirm(row, deadline) if booted or record.closed or record.state not in _RUNNING else ""
        if problem:
            return self._not_ready(row, f"{result.outcome}, but not ready within {timeout:.0f} s: {problem}")
        return WakeResult(name, "ready", result.detail, round(time.monotonic() - switched_at, 1) if booted else None)

    def _confirm(self, row: int, deadline: float) -> str:
        """Returns what still stands in the way at the deadline."""
        host = self._hosts[row]
        waiter = self._waiters[host.pool]
        while True:
            try:
                with self._calls:
                    self._operations(row).confirm_ready(host.name, self._records[row])
            except Exception as error:  # a plug-in may raise anything
                if time.monotonic() >= deadline:
                    return str(error) or repr(error)
                time.sleep(waiter.pause)
            else:
                return ""

    def _not_ready(self, row: int, detail: str) -> WakeResult:
        power = Power.UNKNOWN
        with suppress(PowerdError):
            power = self._power(row, self._operations(row))
        return WakeResult(self._hosts[row].name, "failed", detail, has_power=power is Power.ON)


class _MissingPlatform:
    """Stands in for one that could not be loaded, which must not stop a wake."""

    def __init__(self, problem: str) -> None:
        self._problem = problem

    def __getattr__(self, name: str) -> NoReturn:
        raise PlatformError(self._problem)


class _HostWaiter:
    """Reads some hosts of one pool, for any number of waiting threads. A platform that fails is never an error here."""

    def __init__(self, pool: Settings, names: Collection[str]) -> None:
        hosts = tuple(host for host in pool.hosts if host.name in names)
        self.pause = min(5.0, min(host.boot_time for host in hosts) / 20)
        self.platform: Platform
        self.lacks_platform = False
        self._names = [host.name for host in hosts]
        self._problems = dict.fromkeys(self._names, "it has not been read")
        try:
            platform = plugins.load("platforms", pool.platform)
            self.platform = platform(pool.model_copy(update={"hosts": hosts}), read_only=False)
        except Exception as error:  # a plug-in may raise anything
            self.platform, self.lacks_platform = cast(Platform, _MissingPlatform(str(error))), True
            self._problems = dict.fromkeys(self._names, str(error))
        self._read_at = 0.0
        self._changed, self._closed = Condition(), Event()
        self._thread: Thread | None = None

    def problem(self, host: str) -> str:
        return self._problems.get(host, "")

    def answers_within(self, host: str, seconds: float) -> bool:
        """Only a read that begins after this call counts."""
        asked = self._start()
        with self._changed:
            return self._changed.wait_for(lambda: self._read_at >= asked and host not in self._problems, seconds)

    def answers_now(self, host: str) -> bool:
        asked = self._start()
        with self._changed:
            self._changed.wait_for(lambda: self.lacks_platform or self._read_at >= asked)
            return host not in self._problems

    def close(self) -> None:
        self._closed.set()

    def _start(self) -> float:
        with self._changed:
            asked = time.monotonic()
            if not (self.lacks_platform or self._thread):
                self._thread = Thread(target=self._watch, daemon=True)
                self._thread.start()
        return asked

    def _watch(self) -> None:
        while not self._closed.is_set():
            began, problems = time.monotonic(), self._read()
            with self._changed:
                self._problems, self._read_at = problems, began
                self._changed.notify_all()
            self._closed.wait(self.pause)
        self.platform.disconnect()

    def _read(self) -> dict[str, str]:
        try:
            hosts = self.platform.observe(time.time()).hosts
            silent = (row for row in range(len(hosts)) if not hosts.readable[row])
            return {hosts.names[row]: hosts.problems.get(row, "it does not answer") for row in silent}
        except Exception as error:
            return dict.fromkeys(self._names, f"the platform cannot be read: {error!r}")
