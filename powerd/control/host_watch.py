"""Follows a pool's hosts through their life cycle: asks their BMCs, checks readiness, and books the outcomes."""

from functools import partial

import numpy as np

from powerd.cluster.columns import Floats
from powerd.cluster.ledger import Ledger
from powerd.cluster.snapshot import Hosts
from powerd.cluster.states import HostState, Power
from powerd.control import lifecycle, waits
from powerd.control.books import Books
from powerd.control.errands import Errand, Errands, Outcome
from powerd.control.hands import Hands, NotAttemptedError
from powerd.control.lifecycle import Sight
from powerd.settings.root import Settings

HOST_ERRANDS = frozenset({Errand.WAKE, Errand.SLEEP, Errand.READY, Errand.POLL})
_UNSETTLED = (HostState.STOPPING, HostState.STUCK, HostState.UNKNOWN, HostState.BOOTING, HostState.QUARANTINED)


class HostWatch:
    def __init__(self, settings: Settings, books: Books, errands: Errands, hands: Hands, now: float) -> None:
        self._settings, self._books, self._errands, self._hands = settings, books, errands, hands
        self._names = [host.name for host in settings.hosts]
        self.watching_since = now
        self.watts: Floats = np.full(len(self._names), np.nan)
        """The latest reading of each host's meter."""
        self._answers: dict[int, tuple[float, Power]] = {}
        self._polled_at: Floats = np.array([-np.inf if name in hands.drivers else np.inf for name in self._names])
        self._next_poll = -np.inf
        self._unopened: set[int] = set()
        self._quiet: tuple[Hosts, Ledger] | None = None
        for row, name in enumerate(self._names):
            if name not in hands.drivers and books.host(row).wakeable:
                books.edit(row, wakeable=False)
            if (record := books.host(row)).state is HostState.ON and record.setbacks and record.problem:
                # The last controller may have left it closed. The wait keeps a new sleep from racing the opening.
                self._unopened.add(row)
                books.edit(row, retry_at=max(record.retry_at, now + waits.back_off(settings, 0)))
        self.restart_clock(now)

    def restart_clock(self, now: float) -> None:
        self.watching_since, self._next_poll = now, -np.inf
        self._polled_at[np.isfinite(self._polled_at)] = -np.inf
        self._answers.clear()
        for row in range(len(self._names)):
            record = self._books.host(row)
            if max(record.since, record.switched_at) > now:  # stored by a clock that was ahead of this one
                self._books.edit(row, since=min(record.since, now), switched_at=min(record.switched_at, now))

    def look(self, hosts: Hosts, now: float) -> None:
        """Moves each host on by what the snapshot and the BMCs say, and starts the checks that are due."""
        if now >= self._next_poll:
            self._poll_settled(now)
        ledger = self._books.ledger
        if self._quiet == (hosts, ledger) and not self._unopened:
            return
        self._remember_sizes(hosts, ledger)
        up, down = ledger.hosts_in(HostState.ON), ledger.hosts_in(HostState.ASLEEP)
        settled = np.where(hosts.readable, up, down)
        settled[list(hosts.waking)] = False
        rows = (~settled).nonzero()[0].tolist()
        for row in rows:
            self._follow(row, hosts, now)
        for row in self._unopened:
            self._start_check(row, now)
        self._quiet = None if rows else (hosts, ledger)

    def _follow(self, row: int, hosts: Hosts, now: float) -> None:
        sight, before = self._sight(row, hosts, now), self._books.host(row)
        self._books.write(row, *lifecycle.advance(before, sight))
        record = self._books.host(row)
        if record.state is not before.state:
            sight = self._sight(row, hosts, now)
        if lifecycle.awaits_check(record, sight) and not self._commanded(row):
            self._start_check(row, now)
        elif record.state is HostState.BOOTING and not record.asked and self._names[row] in self._hands.drivers:
            # The intent was stored, but a crash may have come before the command. Powering on twice is harmless.
            self._errands.start(Errand.WAKE, row, now, partial(self._hands.wake, self._names[row]))
        elif record.state in _UNSETTLED and not sight.readable and self._polled_at[row] < now:
            self._poll(row, now)

    def _start_check(self, row: int, now: float) -> None:
        check = self._hands.platform.open_host if row in self._unopened else self._hands.confirm_ready
        self._errands.start(Errand.READY, row, now, partial(check, self._names[row]))

    def _commanded(self, row: int) -> bool:
        return self._errands.is_out(Errand.SLEEP, row) or self._errands.is_out(Errand.WAKE, row)

    def _sight(self, row: int, hosts: Hosts, now: float) -> Sight:
        record = self._books.host(row)
        asked_at, power = self._answers.get(row, (-np.inf, None))
        busy = self._commanded(row)
        if record.state is HostState.DRAINING:
            busy = any(move.started is not None for move in self._books.ledger.moves.values())
        return Sight(
            self._settings,
            row,
            now,
            self.watching_since,
            readable=bool(hosts.readable[row]),
            problem=hosts.problems.get(row, "no answer"),
            power=power if asked_at >= record.since else None,
            missing=record.services - hosts.services[row],
            resting=row in hosts.resting,
            waking=row in hosts.waking,
            busy=busy,
        )

    def _remember_sizes(self, hosts: Hosts, ledger: Ledger) -> None:
        sizes = {"cores": hosts.cores, "memory_mib": hosts.memory_mib, "huge_mib": hosts.huge_mib}
        for name, column in sizes.items():
            for row in (hosts.readable & (column != ledger.column(name))).nonzero()[0].tolist():
                self._books.edit(row, **{name: float(column[row])})

    def _poll_settled(self, now: float) -> None:
        """Meters and failing BMCs are asked at every step, the others now and then."""
        step = self._settings.forecast.step
        often = np.isfinite(self.watts) | (self._books.ledger.column("wakeable") == 0)
        for row in (self._polled_at <= now - np.where(often, step, waits.POLL_STEPS * step)).nonzero()[0].tolist():
            self._poll(row, now)
        self._next_poll = now + step

    def _poll(self, row: int, now: float) -> None:
        self._polled_at[row] = now
        metered = self._books.host(row).state is HostState.ON
        self._errands.start(Errand.POLL, row, now, partial(self._hands.poll, self._names[row], metered))

    def book(self, outcome: Outcome, now: float) -> None:
        row, result = outcome.subject, outcome.result
        record, sight = self._books.host(row), Sight(self._settings, row, now, self.watching_since)
        failed = isinstance(result, Exception)
        match outcome.errand, record.state:
            case Errand.POLL, _:
                self._book_poll(outcome, sight)
            case Errand.WAKE, HostState.BOOTING if failed:
                self._books.write(row, *lifecycle.wake_failed(record, sight, str(result)))
            case Errand.SLEEP, HostState.STOPPING if isinstance(result, NotAttemptedError) and not record.asked:
                self._books.write(row, *lifecycle.set_back(record, sight, str(result)))
                self._unopened.add(row)
            case Errand.SLEEP, HostState.STOPPING if failed:
                # The command may have arrived all the same, so the host gets no work until its time-out.
                template = "the command to power off {host} failed: {problem}"
                self._books.notes.append(sight.note("failure", "shutdown-failed", template, problem=str(result)))
            case (Errand.WAKE, HostState.BOOTING) | (Errand.SLEEP, HostState.STOPPING):
                self._books.edit(row, asked=True)
            case Errand.READY, _ if row in self._unopened:
                if not failed or record.state is not HostState.ON:
                    self._unopened.discard(row)
            case Errand.READY, HostState.BOOTING | HostState.QUARANTINED | HostState.STUCK:
                if failed:
                    self._books.edit(row, problem=str(result))
                elif outcome.started >= record.since or record.state is HostState.QUARANTINED:
                    self._books.write(row, *lifecycle.passed_check(record, sight, outcome.started))

    def _book_poll(self, outcome: Outcome, sight: Sight) -> None:
        row, record = sight.row, self._books.host(sight.row)
        answer, watts = (outcome.result, None) if isinstance(outcome.result, Exception) else outcome.result
        self.watts[row] = np.nan if watts is None else watts
        asked_at, before = self._answers.get(row, (-np.inf, None))
        went_off = (before, answer) == (Power.ON, Power.OFF) and asked_at >= record.since
        if went_off and record.state is HostState.QUARANTINED:
            self._books.write(row, *lifecycle.switched_off_in_quarantine(record, sight))
            record = self._books.host(row)
        if isinstance(answer, Power):
            self._answers[row] = outcome.started, answer
        else:
            self._answers.pop(row, None)
        if outcome.started >= record.since:
            self._books.write(row, *lifecycle.polled(record, sight, answer))
        else:
            self._polled_at[row] = -np.inf
