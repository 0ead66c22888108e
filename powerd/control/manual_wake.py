"""Wakes hosts because an operator asked. It acts in either mode, and needs neither the daemon nor the database."""

import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from threading import Event, Semaphore
from typing import Literal, TypeVar

from powerd.cluster.records import Request
from powerd.cluster.states import OURS, HostRecord, HostState, Power
from powerd.control import waits
from powerd.control.lookout import Lookout
from powerd.errors import PowerdError, PowerError, StoreError
from powerd.platforms.readers import in_background
from powerd.power.gateway import Gateway, connect
from powerd.settings.root import Settings
from powerd.store.client import Client

T = TypeVar("T")
Records = Mapping[str, HostRecord]

CALLS_AT_ONCE = 64


@dataclass(frozen=True)
class Wakening:
    host: str
    outcome: Literal["already on", "powered on", "ready", "left alone", "failed"]
    detail: str = ""
    boot_seconds: float | None = None


def wake_hosts(
    settings: Settings,
    names: Collection[str],
    records: Records,
    *,
    wait: bool,
    tell: Callable[[Wakening], None] = lambda _: None,
) -> list[Wakening]:
    """Powers hosts on, side by side but within `limits.boots_per_rack`. A host that fails is a result, not an error.

    `records` are the live daemon's, or empty. With `wait`, it returns once the platform reads each host. `tell` gets
    each piece of news as it happens, from any thread.
    """
    return _Waking(settings, set(names), records, wait, tell).run()


def live_records(settings: Settings) -> Records:
    """Raises StoreError, also if the database hangs."""
    return _in_time(settings, lambda: _client(settings).host_records())


def request_wakes(settings: Settings, names: Collection[str], until: float | None) -> None:
    """Tells the daemon, so that it keeps the hosts on. Raises StoreError, also if the database hangs."""
    if requests := [Request("wake", time.time(), name, until) for name in names]:
        _in_time(settings, lambda: _client(settings).add_requests(requests))


def _client(settings: Settings) -> Client:
    return Client(settings.database, "live", settings.database_login)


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


class _Waking:
    def __init__(
        self, settings: Settings, names: set[str], records: Records, wait: bool, tell: Callable[[Wakening], None]
    ) -> None:
        self._settings, self._names, self._wait, self._tell = settings, names, wait, tell
        self._hosts = settings.hosts
        self._records = [records.get(host.name, HostRecord()) for host in self._hosts]
        self._calls = Semaphore(CALLS_AT_ONCE)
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
        self._lookouts = {pool: Lookout(settings.for_pool(pool), watched) for pool in pools}

    def run(self) -> list[Wakening]:
        turns = {row: self._racks[self._hosts[row].rack].join() for row in self._rows}
        wanted = sorted(row for row in self._rows if self._hosts[row].name in self._names)
        try:
            for row in set(self._rows).difference(wanted):
                in_background(partial(self._keep_place, row, turns[row]))
            return [
                future.result() for future in [in_background(partial(self._wake, row, turns[row])) for row in wanted]
            ]
        finally:
            for lookout in self._lookouts.values():
                lookout.close()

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
            self._lookouts[host.pool].answers_within(host.name, seconds)

    def _wake(self, row: int, turn: Event) -> Wakening:
        host, record = self._hosts[row], self._records[row]
        turn.wait()
        try:
            news = self._switch_on(row)
            switched_at = time.monotonic()
            if news.outcome == "powered on":
                self._tell(news)
                self._let_boot(row, self._boot_seconds(row))
            elif news.outcome == "already on" and record.state in OURS:  # the daemon may just have started it
                self._let_boot(
                    row, self._boot_left(row) if record.state is HostState.BOOTING else self._boot_seconds(row)
                )
        finally:
            self._racks[host.rack].leave()
        if self._wait and news.outcome != "failed":
            news = self._await_answer(row, news, switched_at)
        if news.outcome != "powered on":
            self._tell(news)
        return news

    def _switch_on(self, row: int) -> Wakening:
        host, lookout = self._hosts[row], self._lookouts[self._hosts[row].pool]
        stopping = self._records[row].state is HostState.STOPPING
        try:
            gateway = connect(host, read_only=False)
            if (self._status_once_down(row, gateway) if stopping else self._status(gateway)) is Power.ON:
                return Wakening(host.name, "already on")
            lookout.before_wake(host.name)
            with self._calls:
                gateway.power_on()
        except PowerError as error:
            running = not stopping and lookout.answers_now(host.name)
            return Wakening(host.name, "already on" if running else "failed", str(error))
        return Wakening(host.name, "powered on")

    def _status(self, gateway: Gateway) -> Power:
        with self._calls:
            return gateway.status()

    def _status_once_down(self, row: int, gateway: Gateway) -> Power:
        """A host that is shutting down still reads as on, and a power-on that it got now would be lost."""
        usual, longest = self._hosts[row].shutdown_seconds, waits.shutdown_timeout(self._settings, row)
        began = time.monotonic() - max(0.0, time.time() - self._records[row].since)
        while (power := self._status(gateway)) is not Power.OFF:
            if time.monotonic() >= began + (longest if power is Power.ON else usual):
                break
            time.sleep(min(5.0, max(0.1, usual / 10)))
        return power

    def _await_answer(self, row: int, news: Wakening, switched_at: float) -> Wakening:
        name, lookout = news.host, self._lookouts[self._hosts[row].pool]
        if lookout.is_blind:
            return Wakening(name, "failed", f"{news.outcome}, but cannot be waited for: {lookout.problem(name)}")
        timeout = waits.boot_timeout(self._settings, row, self._boot_seconds(row))
        if lookout.answers_within(name, switched_at + timeout - time.monotonic()) or lookout.answers_now(name):
            seconds = round(time.monotonic() - switched_at, 1) if news.outcome == "powered on" else None
            return Wakening(name, "ready", news.detail, seconds)
        return Wakening(
            name, "failed", f"{news.outcome}, but not ready within {timeout:.0f} s: {lookout.problem(name)}"
        )
