"""Follows a pool's hosts through their life cycle: asks their BMCs, checks readiness, and applies the outcomes."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from powerd.cluster.columns import Floats, Mask
from powerd.cluster.ledger import Ledger
from powerd.cluster.snapshot import Hosts, Snapshot, Vms
from powerd.cluster.states import HostRecord, HostState, Power, VmRef
from powerd.cluster.status import VmStatus
from powerd.control import state_machine, timeouts
from powerd.control.ledger_editor import LedgerEditor
from powerd.control.operations import HostOperations, NotAttemptedError, RefusedError
from powerd.control.state_machine import HostObservation
from powerd.control.switch_proof import Ownership, SwitchProofs
from powerd.control.tasks import Outcome, TaskKind, TaskManager
from powerd.errors import PowerdError
from powerd.settings.root import Settings

HOST_TASKS = frozenset(
    {TaskKind.WAKE, TaskKind.SLEEP, TaskKind.READY, TaskKind.OPEN, TaskKind.CLOSE, TaskKind.CLEAR_DRAIN, TaskKind.POLL}
)
_UNSETTLED = (HostState.STOPPING, HostState.STUCK, HostState.UNKNOWN, HostState.BOOTING, HostState.QUARANTINED)


class HostReconciler:
    def __init__(
        self,
        settings: Settings,
        editor: LedgerEditor,
        tasks: TaskManager,
        operations: HostOperations,
        proofs: SwitchProofs | None,
        stored_vms: Sequence[VmStatus],
        stored_at: float,
        now: float,
        routine_polls: bool,
    ) -> None:
        """`stored_vms` tell what ran on a host that died while no controller watched."""
        self._poll_period = timeouts.POLL_STEPS * settings.forecast.step if routine_polls else np.inf
        self._settings, self._editor, self._tasks, self._operations = settings, editor, tasks, operations
        self._proofs, self._stored_at = proofs, stored_at
        self._stored_vms: dict[str | None, list[VmRef]] = {}
        """Those that ran, by host. Only until the first snapshot."""
        for vm in stored_vms:
            if vm.state in ("running", "paused"):
                self._stored_vms.setdefault(vm.host, []).append(VmRef(vm.id, vm.name))
        self._before: Snapshot | None = None
        self._names = [host.name for host in settings.hosts]
        self.watching_since = now
        self.watts: Floats = np.full(len(self._names), np.nan)
        """The latest reading of each host's meter."""
        self._answers: dict[int, tuple[float, Power]] = {}
        self._polled_at: Floats = np.array([-np.inf if name in operations.drivers else np.inf for name in self._names])
        self._next_poll = -np.inf
        self._unchanged: tuple[Hosts, Ledger] | None = None
        for row, name in enumerate(self._names):
            if name not in operations.drivers and editor.host(row).wakeable:
                editor.edit(row, wakeable=False)
        self.restart_clock(now)

    def restart_clock(self, now: float) -> None:
        self.watching_since, self._next_poll = now, -np.inf
        self._polled_at[np.isfinite(self._polled_at)] = -np.inf
        self._answers.clear()
        for row in range(len(self._names)):
            record = self._editor.host(row)
            if max(record.since, record.switched_at) > now:  # stored by a clock that was ahead of this one
                self._editor.edit(row, since=min(record.since, now), switched_at=min(record.switched_at, now))

    def reconcile(self, snapshot: Snapshot) -> None:
        """Moves each host on by what the snapshot and the BMCs say, and starts the checks that are due."""
        if snapshot.time >= self._next_poll:
            self._poll_settled(snapshot.time)
        for row in self._editor.ledger.with_losses:
            if not all(vm.id for vm in self._editor.host(row).ran_vms):
                on_host = _refs(snapshot.vms, snapshot.vms.host == row)
                self._editor.write(row, state_machine.with_vm_ids(self._editor.host(row), on_host))
        if self._stored_vms:
            self._follow_stored_moves(snapshot)
            self._find_unwatched_losses(snapshot)
        self._follow_unsettled(snapshot)
        if self._editor.ledger.with_losses:
            self._follow_losses(snapshot)
        self._before, self._stored_vms = snapshot, {}

    def _follow_unsettled(self, snapshot: Snapshot) -> None:
        hosts, now = snapshot.hosts, snapshot.time
        ledger = self._editor.ledger
        if self._unchanged == (hosts, ledger):
            return
        self._remember_sizes(hosts, ledger)
        up, down = ledger.hosts_in(HostState.ON), ledger.hosts_in(HostState.ASLEEP)
        silent = ~hosts.readable & ~self._before.hosts.readable if self._before else ~hosts.readable
        settled = (hosts.readable & up) | (silent & down)
        if waking := list(hosts.waking):
            # The platform times a boot of its own, so there is nothing to follow until the host answers.
            booting = ledger.hosts_in(HostState.BOOTING) & (ledger.column("asked") > 0)
            settled[waking] = (silent & booting)[waking] & bool(self._before)
        rows = (~settled).nonzero()[0].tolist()
        for row in rows:
            self._follow(row, snapshot)
        closed = self._editor.ledger.left_closed.nonzero()[0].tolist()
        for row in closed:
            if not self._any_pending(row, TaskKind.CLEAR_DRAIN, TaskKind.CLOSE):  # which may yet close it
                work = partial(self._operations.open, self._names[row], self._editor.host(row))
                self._tasks.start(TaskKind.OPEN, row, now, work)
        self._unchanged = None if rows or closed else (hosts, ledger)

    def close_drained(self, now: float) -> None:
        """Also those that are down, since a platform may start a host by itself, or send it work once it is up."""
        for row in self._editor.ledger.maintenance:
            record = self._editor.host(row)
            busy = self._any_pending(row, TaskKind.OPEN, TaskKind.READY, TaskKind.CLEAR_DRAIN, TaskKind.SLEEP)
            if not (record.is_closed_for_maintenance or busy or record.state is HostState.STOPPING):
                self._editor.write(row, record if record.closed else record.updated(closed=True))
                work = partial(self._operations.close_for_maintenance, self._names[row])
                self._tasks.start(TaskKind.CLOSE, row, now, work)

    def _any_pending(self, row: int, *task_kinds: TaskKind) -> bool:
        return any(self._tasks.is_pending(task_kind, row) for task_kind in task_kinds)

    def _follow_stored_moves(self, snapshot: Snapshot) -> None:
        """A VM that has left the source of its move ran on the target."""
        vms, row_of = snapshot.vms, self._names.index
        for move in self._editor.ledger.moves.values() if self._settings.mode == "live" else ():
            ran, at = self._stored_vms.get(move.source, []), vms.row_of.get(move.vm_id)
            left = snapshot.hosts.readable[row_of(move.source)] if at is None else vms.host[at] == row_of(move.target)
            for vm in [vm for vm in ran if left and vm.id == move.vm_id]:
                ran.remove(vm)
                self._stored_vms.setdefault(move.target, []).append(vm)

    def _find_unwatched_losses(self, snapshot: Snapshot) -> None:
        """A power dip may take the controller down too, and the hosts may be back before it is."""
        vms, now, stopped = snapshot.vms, snapshot.time, {}
        running = {vms.ids[vm] for vm in np.flatnonzero(vms.active)}
        for row in np.flatnonzero(snapshot.hosts.readable).tolist():
            record, ran = self._editor.host(row), self._stored_vms.get(self._names[row], [])
            boot = timeouts.shortest_boot(self._settings, row, record.boot_seconds)
            # A configured boot time may be far too long, and only a quick restart has to be ruled out.
            unwatched = record.state is not HostState.UNKNOWN and abs(now - self._stored_at) > boot / 4
            known = () if record.state in (HostState.STOPPING, HostState.STUCK) else record.ran_vms
            down = [vm for vm in ran if vm.id not in running and vm not in known]
            if down and unwatched and set(ran).isdisjoint(_survivors(vms, row)):
                stopped[row] = down
        silent = np.flatnonzero(self._editor.ledger.hosts_in(HostState.ON) & ~snapshot.hosts.readable)
        missing = sum(map(len, [*stopped.values(), *(self._stored_vms.get(self._names[row], []) for row in silent)]))
        for row, down in stopped.items():
            observed = HostObservation(self._settings, row, now, self.watching_since)
            if missing > 1:
                self._editor.write(row, *state_machine.lose_vms(self._editor.host(row), observed, down))
            else:  # one VM alone was more likely stopped by a person
                template = "{vm} stopped on {host} while powerd was not watching"
                self._editor.events.append(observed.event("noticed", "vm-stopped", template, vm=down[0].name))

    def _follow_losses(self, snapshot: Snapshot) -> None:
        vms = snapshot.vms
        seen = snapshot.hosts.readable[vms.host]
        if vms.real_host is not None:  # a move in a dry-run saves no VM from the loss of its real host
            seen &= ~np.isin(vms.real_host, list(snapshot.hosts.problems))
        for row in self._editor.ledger.with_losses:
            record = self._editor.host(row)
            listed = {vm: at for vm in record.ran_vms if (at := vms.row_of.get(vm.id)) is not None and seen[at]}
            running = {vm for vm, at in listed.items() if vms.active[at]}
            observed = HostObservation(self._settings, row, snapshot.time, self.watching_since)
            self._editor.write(row, *state_machine.follow_loss(record, observed, listed.keys() - running, running))

    def check_switches(self, now: float) -> None:
        """Call once all pools have been read, since a host of another may have the same UUID."""
        if self._proofs is None:
            return
        evidence = self._proofs.evidence()
        for row, host in enumerate(self._settings.hosts):
            record = self._editor.host(row)
            if host.name not in self._operations.drivers or host.always_on:
                ownership = Ownership("")
            elif record.state in (HostState.ON, HostState.DRAINING):
                ownership = evidence.ownership(host, record)
                if ownership.cycled:
                    record = state_machine.with_uuids(record, *evidence.checksums(host.name))
            else:
                continue
            observed = HostObservation(self._settings, row, now, self.watching_since)
            self._editor.write(row, *state_machine.with_ownership(record, observed, ownership))

    def _follow(self, row: int, snapshot: Snapshot) -> None:
        observed, before, now = self._observed(row, snapshot), self._editor.host(row), snapshot.time
        self._editor.write(row, *state_machine.advance(before, observed))
        record = self._editor.host(row)
        if record.state is not before.state:
            if state_machine.went_off_with_work(record):
                self._editor.write(row, *state_machine.report_loss(record, observed))
            observed = self._observed(row, snapshot)
        if state_machine.awaits_check(record, observed) and not self._commanded(row):
            if not self._tasks.is_pending(TaskKind.CLOSE, row):
                check = partial(self._operations.confirm_ready, self._names[row], record)
                self._tasks.start(TaskKind.READY, row, now, check)
        elif record.state is HostState.BOOTING and not record.asked and self._names[row] in self._operations.drivers:
            # The intent was stored, but a crash may have come before the command. Powering on twice is harmless.
            self._tasks.start(TaskKind.WAKE, row, now, partial(self._operations.wake, self._names[row]))
        elif record.state is HostState.DRAINING and not record.asked:  # as after a restart
            queued = [move for move in self._editor.ledger.moves.values() if move.source == self._names[row]]
            work = partial(self._operations.clear_drain, self._settings.hosts[row], record, queued)
            self._tasks.start(TaskKind.CLEAR_DRAIN, row, snapshot.time, work)
        elif record.state in _UNSETTLED and not observed.readable and self._polled_at[row] < now:
            self._poll(row, now)

    def _commanded(self, row: int) -> bool:
        return self._any_pending(row, TaskKind.SLEEP, TaskKind.WAKE)

    def _observed(self, row: int, snapshot: Snapshot) -> HostObservation:
        record, hosts, now, before = self._editor.host(row), snapshot.hosts, snapshot.time, self._before
        asked_at, power = self._answers.get(row, (-np.inf, None))
        busy = self._commanded(row)
        if record.state is HostState.DRAINING:
            moving = any(move.started is not None for move in self._editor.ledger.moves.values())
            busy = moving or self._tasks.is_pending(TaskKind.CLEAR_DRAIN, row)
        return HostObservation(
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
            vms=self._running_vms(row, snapshot),
            survivors=_outlasting(snapshot.vms, row) if record.state is HostState.UNKNOWN else (),
            # A scheduler ends the jobs of a node by the time that it shows the node as down.
            jobs=int(max(hosts.jobs[row], before.hosts.jobs[row] if before else 0)),
            watched=before is not None and bool(before.hosts.readable[row]),
        )

    def _running_vms(self, row: int, snapshot: Snapshot) -> tuple[VmRef, ...]:
        state, vms = self._editor.host(row).state, snapshot.vms
        if state in (HostState.STOPPING, HostState.STUCK):
            return vms.active_on(row)
        if state is HostState.UNKNOWN and snapshot.hosts.readable[row] and self._before:
            return self._before.vms.active_on(row, really=True)
        just_seen = self._before is None or self._before.hosts.readable[row]
        # In a dry-run such a host is really on, and `Alarms` watches it.
        starting = state in state_machine.NOT_YET_IN_SERVICE and just_seen and self._settings.mode == "live"
        if state not in (HostState.ON, HostState.DRAINING) and not starting:
            return ()
        stored = self._stored_vms.get(self._names[row], ())
        return vms.active_on(row, really=True) or tuple(vm for vm in stored if vm.id not in vms.row_of)

    def _remember_sizes(self, hosts: Hosts, ledger: Ledger) -> None:
        sizes = {"cores": hosts.cores, "memory_mib": hosts.memory_mib, "huge_mib": hosts.huge_mib}
        for name, column in sizes.items():
            for row in (hosts.readable & (column != ledger.column(name))).nonzero()[0].tolist():
                self._editor.edit(row, **{name: float(column[row])})

    def _poll_settled(self, now: float) -> None:
        """Meters and failing BMCs are asked at every step, the others now and then."""
        step = self._settings.forecast.step
        often = np.isfinite(self.watts) | (self._editor.ledger.column("wakeable") == 0)
        for row in (self._polled_at <= now - np.where(often, step, self._poll_period)).nonzero()[0].tolist():
            self._poll(row, now)
        self._next_poll = now + step

    def _poll(self, row: int, now: float) -> None:
        self._polled_at[row] = now
        self._tasks.start(TaskKind.POLL, row, now, partial(self._ask_switch, self._names[row], self._editor.host(row)))

    def _ask_switch(self, name: str, record: HostRecord) -> tuple[Power, float | None]:
        """Runs in a worker."""
        running, proofs = record.state is HostState.ON, self._proofs
        answer = self._operations.poll(name, metered=running)
        if proofs and (name not in proofs.reported or (running and record.unproved)):
            try:
                proofs.ask(name, self._operations.drivers[name])
            except PowerdError:  # its power state still counts, and it is asked again
                proofs.reported.setdefault(name, frozenset())
        return answer

    def apply(self, outcome: Outcome, now: float) -> None:
        row, result = outcome.subject, outcome.result
        record, observed = self._editor.host(row), HostObservation(self._settings, row, now, self.watching_since)
        failed = isinstance(result, Exception)
        match outcome.task_kind, record.state:
            case TaskKind.POLL, _:
                self._apply_poll(outcome, observed)
            case TaskKind.WAKE, HostState.BOOTING if failed:
                self._editor.write(row, *state_machine.wake_failed(record, observed, str(result)))
            case TaskKind.CLEAR_DRAIN, HostState.DRAINING if outcome.started >= record.since:
                cleared = record.updated(asked=True, since=now), None
                self._editor.write(row, *(state_machine.set_back(record, observed, str(result)) if failed else cleared))
            case TaskKind.SLEEP, HostState.STOPPING if isinstance(result, NotAttemptedError) and not record.asked:
                record = state_machine.failed_to_sleep(record, now) if isinstance(result, RefusedError) else record
                self._editor.write(row, *state_machine.set_back(record, observed, str(result)))
            case TaskKind.SLEEP, HostState.STOPPING if failed:
                # The command may have arrived all the same, so the host gets no work until its time-out.
                template = "the command to power off {host} failed: {problem}"
                self._editor.events.append(observed.event("failure", "shutdown-failed", template, problem=str(result)))
                self._editor.edit(row, problem=f"the command to shut it down failed ({result})")
            case (TaskKind.WAKE, HostState.BOOTING) | (TaskKind.SLEEP, HostState.STOPPING):
                self._editor.edit(row, asked=True)
                if result:
                    late = (VmRef("", name) for name in result)
                    self._editor.write(row, *state_machine.lose_vms(self._editor.host(row), observed, late))
            case TaskKind.CLOSE, state if record.maintenance and outcome.started >= record.since:
                if isinstance(result, NotAttemptedError):
                    return
                if failed and state is HostState.ON:  # no platform need be able to close a host that is down
                    self._editor.write(row, record.with_maintenance(close_error=str(result) or repr(result)))
                else:
                    self._editor.write(row, record.with_maintenance(closed_in=record.since, close_error=""))
            case TaskKind.OPEN, _ if not failed:
                self._editor.edit(row, closed=False, resumed_early=False, open_error="")
            case TaskKind.OPEN, HostState.ON if record.open_error != (error := str(result) or repr(result)):
                self._editor.edit(row, open_error=error)
                template = "{host} stays on, and could not be opened to work again: {problem}"
                self._editor.events.append(observed.event("failure", "open-failed", template, problem=error))
            case TaskKind.READY, HostState.BOOTING | HostState.QUARANTINED | HostState.STUCK:
                if failed and record.problem != str(result):
                    event = observed.event(
                        "noticed", "not-ready", "{host} is not ready yet: {problem}", problem=str(result)
                    )
                    self._editor.write(row, record.updated(problem=str(result)), event)
                elif not failed and (outcome.started >= record.since or record.state is HostState.QUARANTINED):
                    opened = record.updated(closed=False, resumed_early=False, open_error="") if result else record
                    self._editor.write(row, *state_machine.passed_check(opened, observed, outcome.started))

    def _apply_poll(self, outcome: Outcome, observed: HostObservation) -> None:
        row, record = observed.row, self._editor.host(observed.row)
        answer, watts = (outcome.result, None) if isinstance(outcome.result, Exception) else outcome.result
        self.watts[row] = np.nan if watts is None else watts
        asked_at, before = self._answers.get(row, (-np.inf, None))
        went_off = (before, answer) == (Power.ON, Power.OFF) and asked_at >= record.since
        if went_off and record.state is HostState.QUARANTINED:
            self._editor.write(row, *state_machine.switched_off_in_quarantine(record, observed))
            record = self._editor.host(row)
        if isinstance(answer, Power):
            self._answers[row] = outcome.started, answer
        else:
            self._answers.pop(row, None)
        if outcome.started >= record.since:
            self._editor.write(row, *state_machine.polled(record, observed, answer))
        else:
            self._polled_at[row] = -np.inf


def _refs(vms: Vms, chosen: Mask) -> tuple[VmRef, ...]:
    return tuple(VmRef(vms.ids[row], vms.names[row]) for row in np.flatnonzero(chosen).tolist())


def _outlasting(vms: Vms, host: int) -> tuple[VmRef, ...]:
    """The survivors, and the VMs whose orderly end their host remembers, as it would not after a boot."""
    stopped = np.isin(np.arange(len(vms)), list(vms.stopped)) & (vms.really_on == host) & ~vms.autostart
    return (*_survivors(vms, host), *_refs(vms, stopped))


def _survivors(vms: Vms, host: int) -> tuple[VmRef, ...]:
    """A VM with autostart runs again after a boot, so it is no sign that its host stayed up."""
    return tuple(vm for vm in vms.active_on(host, really=True) if not vms.autostart[vms.row_of[vm.id]])
