"""One pool's adapters, and its part of a tick: observe, record, forecast, plan, guard."""

import logging
from collections import deque
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import partial

from powerd import plugins
from powerd.cluster.actions import Evacuation, Plan
from powerd.cluster.columns import Floats
from powerd.cluster.fleet import Fleet
from powerd.cluster.ledger import Ledger
from powerd.cluster.ports import Capabilities, Platform, PowerDriver, Remembers, Store
from powerd.cluster.reasons import Reason
from powerd.cluster.records import Booking, Request, Reservation, Sample
from powerd.cluster.situation import Situation
from powerd.cluster.snapshot import Snapshot
from powerd.cluster.states import HostRecord, HostState
from powerd.control import timeouts
from powerd.control.events import PendingEvent
from powerd.control.failures import Alarms
from powerd.control.forecasting import Forecasting, Sampler
from powerd.control.hooks import Hooks
from powerd.control.host_reconciler import HOST_TASKS, HostReconciler
from powerd.control.last_known_state import complete, stored_loads, unread, with_standbys
from powerd.control.ledger_editor import LedgerEditor
from powerd.control.migration_reconciler import MigrationReconciler
from powerd.control.operations import HostOperations
from powerd.control.recorder import Recorder
from powerd.control.requests import apply_request, objection, with_requests
from powerd.control.switch_proof import SwitchProofs
from powerd.control.tasks import CHANGES, Outcome, TaskKind, TaskManager
from powerd.policy.bookings import bookings_between
from powerd.policy.eligibility import with_pins
from powerd.policy.maintenance import is_vacated
from powerd.policy.plan_builder import load_plugins
from powerd.policy.planner import plan
from powerd.power.gateway import connect
from powerd.settings.root import Settings

log = logging.getLogger(__name__)

_BOOKINGS_AHEAD = 86400
_FOLLOW_UPS = {"moved": "after_move", "asleep": "after_sleep", "ready": "after_wake", "failure": "on_failure"}


@dataclass(frozen=True)
class Adapters:
    """What one pool is connected to."""

    platform: Platform
    drivers: Mapping[str, PowerDriver]
    memories: Mapping[str, Remembers] = field(default_factory=dict)
    """Adapters with knowledge to checkpoint, by a name that is unique in the pool."""
    runs_hooks: bool = False
    planner: Callable[[Situation], Plan] | None = None
    """In place of the planner and plug-ins that the settings name."""
    step_origin: float = 0.0
    simulated: bool = False
    """Nothing in it is real, so its switches need no proof, and an exception ends the run."""
    reservations: Sequence[Reservation] = ()
    """For a run without a store."""

    def disconnect(self) -> None:
        self.platform.disconnect()
        for driver in self.drivers.values():
            getattr(driver, "disconnect", lambda: None)()


def real_adapters(settings: Settings, read_only: bool) -> Adapters:
    """Connects a pool to its real platform and power drivers. `settings` are that pool's. It does no I/O."""
    platform = plugins.load("platforms", settings.platform)(settings, read_only=read_only)
    drivers = {host.name: connect(host, platform, read_only=read_only) for host in settings.hosts if host.power}
    memories = {"platform": platform} if isinstance(platform, Remembers) else {}
    return Adapters(platform, drivers, memories, runs_hooks=not read_only)


class Pool:
    def __init__(
        self,
        name: str,
        settings: Settings,
        adapters: Adapters,
        store: Store | None,
        tasks: TaskManager,
        proofs: SwitchProofs,
        hooks: Hooks,
        in_charge: Callable[[], bool],
        now: float,
    ) -> None:
        self.name, self.settings, self.platform, self.tasks = name, settings, adapters.platform, tasks
        self.fleet = fleet = Fleet(settings.hosts)
        self._can = Capabilities()
        """As of the latest tick."""
        self.planner = adapters.planner or partial(plan, plugins=load_plugins(settings))
        self._runs_hooks, self.simulated, self._store = adapters.runs_hooks, adapters.simulated, store
        watched = None if adapters.simulated else proofs
        required = watched if settings.mode == "live" else None
        run_hooks = hooks if adapters.runs_hooks else _no_hooks
        self.operations = HostOperations(
            adapters.platform, adapters.drivers, run_hooks, required, in_charge, self._objection
        )
        self.editor = LedgerEditor(
            store.ledger(name, fleet.names) if store else Ledger((HostRecord(),) * len(fleet.names))
        )
        last = store.status(name) if store else None
        stored_at = last.time if last else 0.0
        self._unseen = stored_loads(last, fleet.row_of)
        """Of the hosts that have not answered since the start."""
        for row, record in enumerate(self.editor.ledger.hosts):
            if record.left_idle and abs(now - stored_at) > timeouts.longest_gap(settings, row):
                self.editor.edit(row, left_idle=False)
        self.alarms = Alarms(self.editor, adapters.drivers.keys())
        stored_vms = store.inventory(name) if store else ()
        # A simulated switch does not break, and without a store nobody reads its meter.
        routine_polls = bool(store) or not adapters.simulated
        self.hosts = HostReconciler(
            settings, self.editor, tasks, self.operations, watched, stored_vms, stored_at, now, routine_polls
        )
        self.requests: deque[Request] = deque()
        """Those that it has yet to apply."""
        self.snapshot: Snapshot | None = None
        """The latest, as the platform gave it, with the pins."""
        self._for_workers = self.editor.ledger, now
        self._moves = MigrationReconciler(settings, fleet, self.editor, tasks, self.operations)
        self._boots: tuple[Ledger | None, Floats, float] = None, fleet.boot_seconds, 0.0
        self.forecasting = Forecasting(settings, tasks, self._boot_seconds()[1])
        self._new_sampler = partial(Sampler, settings.forecast.step, settings.interval, adapters.step_origin)
        self._sampler = self._new_sampler()
        self.reservations = adapters.reservations
        self.recorder = None
        if store:
            self.recorder = Recorder(
                name, fleet, store, {**self.forecasting.memories, **adapters.memories}, self.alarms
            )
            self.forecasting.read_history(store, name, now)

    def _objection(self, host: str) -> str | None:
        """Runs in a worker. Requests are read first, since a tick may meanwhile move one into the ledger."""
        waiting = self._store.requests() if self._store else ()
        ledger, now = self._for_workers
        ledger = with_requests(ledger, waiting, self.settings, self.fleet, now)
        return objection(ledger, self.settings, self.fleet.row_of[host], now)

    @property
    def drained_hosts(self) -> list[str]:
        """As they will be once this tick has applied its requests."""
        ledger, now = self.editor.ledger, self._for_workers[1]
        ledger = with_requests(ledger, self.requests, self.settings, self.fleet, now)
        return [self.fleet.names[row] for row in ledger.maintenance]

    def observe(self, now: float) -> Snapshot:
        """If the platform raises, no host is readable, and the pool goes on by the rules for that."""
        try:
            self.snapshot, why = with_pins(self.platform.observe(now), self.settings.placement.pinned), None
        except Exception as error:
            if self.simulated:
                raise
            log.exception("pool %s could not be read", self.name)
            why = Reason("read-failed", "the platform cannot be read: {error!r}", error=error)
            self.snapshot = unread(self.fleet.names, self.snapshot, why.words(), now)
        self.alarms.set("read-failed", why)
        return self.snapshot

    def is_as_stored(self) -> bool:
        """Whether the database still holds the ledger that this pool last gave it."""
        assert self._store and self.recorder
        return self.recorder.saved_last(self._store.ledger(self.name, self.fleet.names))

    def report_fault(self, error: Exception, now: float) -> None:
        """Directly, since the tick that would have told of it has failed."""
        waiting = self.editor.take_events()
        self.alarms.set("tick-failed", Reason("tick-failed", "a tick failed, and did nothing: {error!r}", error=error))
        events, self.editor.events = self.editor.take_events(), waiting
        if self.recorder:
            self.recorder.add_events([event.event(now, self.name, False, self.settings.zone) for event in events])
        self.follow_up(events, now)

    def plan_by_default(self, situation: Situation) -> Plan:
        """For when a plug-in fails."""
        return plan(situation, load_plugins(Settings()))

    def collect(self, now: float, after_observing: bool = False) -> bool:
        """Applies what workers have finished. A change that ended after the snapshot was taken waits for the next."""
        outcomes = self.tasks.collect(leave=CHANGES if after_observing else ())
        for outcome in outcomes:
            self._apply(outcome, now)
        return bool(outcomes)

    def _apply(self, outcome: Outcome, now: float) -> None:
        if outcome.task_kind in HOST_TASKS:
            self.hosts.apply(outcome, now)
        elif outcome.task_kind in (TaskKind.MOVE, TaskKind.RECOVER):
            self._moves.apply(outcome, now, self.hosts.watching_since)
        elif outcome.task_kind in (TaskKind.REFIT, TaskKind.COUNTERS):
            self.forecasting.apply(outcome)
        elif isinstance(outcome.result, Exception):
            self.editor.events.append(
                PendingEvent("noticed", Reason("errand-failed", "{error}", error=str(outcome.result)))
            )

    def take_in(self, snapshot: Snapshot, standby_hosts: Set[str], wakes_only: bool) -> Situation:
        """Brings the ledger, the history and the forecast up to date."""
        now, earlier = snapshot.time, len(self.editor.events)
        self._can = Capabilities.of(self.platform)
        snapshot = with_standbys(snapshot, standby_hosts)
        self.hosts.reconcile(snapshot)
        drained = self.editor.ledger.maintenance.keys()
        while self.requests:
            request = self.requests.popleft()
            apply_request(request, self.editor, self.settings, self.fleet, now)
            if request.kind == "resume" and request.host:
                self.alarms.dismiss(request.host, self.fleet, now)
        self._moves.reconcile(snapshot.vms, now, wakes_only)
        if self.collect(now, after_observing=True) or drained != self.editor.ledger.maintenance.keys():
            self.hosts.reconcile(snapshot)
        self._unseen = {row: load for row, load in self._unseen.items() if not snapshot.hosts.readable[row]}
        last_seen = snapshot.vms
        snapshot = complete(snapshot, self.editor.ledger, self._unseen)
        sampled = self._sample(snapshot)
        if (outdated := self.forecasting.observe(snapshot, self._can.batch)) and self.recorder:
            self.recorder.outdated.update(outdated)
        self.collect(now, after_observing=True)
        if self.editor.ledger.started_workers:
            self._moves.follow_workers(snapshot.vms, self._bookings(snapshot), now)
        self.hosts.check_switches(now)
        if self.editor.ledger.maintenance:
            self._follow_maintenance(self.situation(snapshot), wakes_only)
        self._for_workers = self.editor.ledger, now
        situation = self.situation(
            snapshot, sampled or any(new.kind == "ready" for new in self.editor.events[earlier:])
        )
        if self.recorder:
            self.alarms.check(situation, last_seen)
        return situation

    def _follow_maintenance(self, situation: Situation, wakes_only: bool) -> None:
        hosts = situation.snapshot.hosts
        for row, asked in situation.ledger.maintenance.items():
            record, name = self.editor.host(row), self.fleet.names[row]
            if (jobs := int(hosts.jobs[row])) != asked.jobs:
                why = Reason("drain-waits", "the drain of {host} waits for {n:count job}", host=name, n=jobs)
                record = record.with_maintenance(jobs=jobs)
                self.editor.write(row, record, PendingEvent("noticed", why, name) if jobs else None)
            if (vacated := is_vacated(situation, row)) == asked.vacated:
                continue
            if vacated:
                services = hosts.services[row] if hosts.readable[row] else record.services
                record = replace(record.with_maintenance(vacated=True, since=situation.now), services=services)
                why = Reason("vacated", "{host} is empty, and out of service until `powerd resume`", host=name)
            else:
                record = record.with_maintenance(vacated=False, since=situation.now, closed_in=None)
                why = Reason("work-arrived", "work has appeared on {host}, which is drained again", host=name)
            self.editor.write(row, record, PendingEvent("noticed", why, name))
        if not wakes_only:
            self.hosts.close_drained(situation.now)

    def note_obstacles(self, evacuations: Mapping[int, Evacuation]) -> None:
        """In the ledger, where a command that waits for the drain finds them whichever controller acts."""
        for row in self.editor.ledger.maintenance:
            left = evacuations.get(row)
            obstacles = tuple(why.words(self.settings.zone) for why in left.obstacles) if left else ()
            noted = self.editor.host(row).with_maintenance(obstacles=obstacles, stalled=bool(left and left.stalled))
            self.editor.write(row, noted)

    def _sample(self, snapshot: Snapshot) -> bool:
        ledger, now = self.editor.ledger, snapshot.time
        blind = ledger.hosts_in(HostState.UNKNOWN).any() and not snapshot.hosts.readable.any()
        if blind or not snapshot.measured or not (seconds := self._sampler.covered(now)):
            if self.recorder:
                self.recorder.meter.assume_idle(ledger)
            return False
        figures = list(snapshot.demand)
        if self.recorder:
            figures += self.recorder.meter.add(snapshot, ledger, self.hosts.watts, seconds)
        ended, expected = self._sampler.add(now, figures, snapshot.vms.cpu), self.forecasting.latest
        for time, means, vm_cpu in ended:
            sample = Sample(time, *means[:3])
            if self.recorder:
                self.recorder.add_step(sample, means[3:], expected, self.settings.forecast.step)
                if not self.simulated:
                    self.recorder.add_vm_step(time, snapshot.vms, vm_cpu)
            self.forecasting.add(sample, snapshot, vm_cpu)
        return bool(ended)

    def situation(self, snapshot: Snapshot, fresh: bool = True) -> Situation:
        boot_seconds, can = self._boot_seconds()[0], self._can
        outlook = self.forecasting.outlook(snapshot, self._bookings(snapshot), can.batch)
        return Situation(
            snapshot,
            outlook,
            self.editor.ledger,
            self.settings,
            self.recorder.meter.expected if self.recorder else self.fleet,
            boot_seconds,
            migrates=self.settings.policy.migrate and can.migrates,
            fresh_sample=fresh,
            is_batch=can.batch,
            switches_workers=can.switches_workers,
        )

    def _boot_seconds(self) -> tuple[Floats, float]:
        ledger = self.editor.ledger
        if self._boots[0] is not ledger:
            seconds = ledger.boot_seconds(self.fleet.boot_seconds)
            self._boots = ledger, seconds, float(seconds.max())
        return self._boots[1:]

    def _bookings(self, snapshot: Snapshot) -> tuple[Booking, ...]:
        holds, now = self.editor.ledger.holds, snapshot.time
        if not self.reservations and not holds:
            return snapshot.bookings
        reserved = bookings_between(self.reservations, now, now + _BOOKINGS_AHEAD, self.settings.zone)
        return (*reserved, *(hold for hold in holds if hold.end > now), *snapshot.bookings)

    def follow_up(self, events: Sequence[PendingEvent], now: float) -> None:
        """Tells the platform and the operator's hooks what has happened."""
        for event in events:
            if event.kind == "asleep" and event.host:
                self.tasks.start(TaskKind.FOLLOW_UP, object(), now, partial(self.platform.after_shutdown, event.host))
            if self._runs_hooks and (moment := _FOLLOW_UPS.get(event.kind)) and getattr(self.settings.hooks, moment):
                facts = {"host": event.host, "vm": event.vm, "target": event.target, "pool": self.name}
                given = {key: value for key, value in facts.items() if value}
                given["reason"] = event.why.words(self.settings.zone)
                self.tasks.start(TaskKind.FOLLOW_UP, object(), now, partial(self.operations.run_hooks, moment, given))

    def shift_clock(self, jump: float, now: float) -> None:
        """Waits keep their length when the clock is set, or when this machine was suspended."""
        ledger = self.editor.ledger
        times: tuple[str, ...] = ("since", "switched_at", "retry_at", "paused_until", "held_until", "emptied_until")
        times += ("slept_at", "drained_in_vain_at")
        self.editor.ledger = replace(
            ledger,
            hosts=tuple(
                replace(host, **{name: at + jump for name in times if (at := getattr(host, name))})
                for host in ledger.hosts
            ),
            moves={key: replace(m, started=m.started and m.started + jump) for key, m in ledger.moves.items()},
            cooldowns={vm_id: replace(wait, until=wait.until + jump) for vm_id, wait in ledger.cooldowns.items()},
            paused_until=ledger.paused_until and ledger.paused_until + jump,
            holds=tuple(replace(hold, start=hold.start + jump, end=hold.end + jump) for hold in ledger.holds),
            started_workers={vm_id: at + jump for vm_id, at in ledger.started_workers.items()},
        )
        self.hosts.restart_clock(now)
        self._sampler = self._new_sampler()


def _no_hooks(moment: str, facts: Mapping[str, str]) -> None:
    """Hooks may change things, so dry-runs and simulations run none."""
