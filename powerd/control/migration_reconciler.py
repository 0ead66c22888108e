"""Follows a pool's VMs: the moves that powerd makes, those that people make, and the workers that it started."""

from functools import partial

from powerd.cluster.columns import NOWHERE
from powerd.cluster.fleet import Fleet
from powerd.cluster.reasons import Reason
from powerd.cluster.records import Booking
from powerd.cluster.snapshot import Vms, VmState
from powerd.cluster.states import Cooldown, HostState, MoveRecord, VmRef
from powerd.control import state_machine, timeouts
from powerd.control.events import PendingEvent
from powerd.control.ledger_editor import LedgerEditor
from powerd.control.operations import HostOperations, NotAttemptedError, RefusedError
from powerd.control.tasks import Outcome, TaskKind, TaskManager
from powerd.errors import UnsettledMoveError, VmLostError
from powerd.settings.root import Settings

_BUSY_WORKER_CORES = 0.1


class MigrationReconciler:
    def __init__(
        self, settings: Settings, fleet: Fleet, editor: LedgerEditor, tasks: TaskManager, operations: HostOperations
    ) -> None:
        self._settings, self._fleet, self._editor = settings, fleet, editor
        self._tasks, self._operations = tasks, operations
        # Hosts may have left the pool since the moves were stored.
        for name in ("moves", "unsettled"):
            stored = getattr(editor.ledger, name).items()
            editor.amend(**{name: {key: m for key, m in stored if {m.source, m.target} <= fleet.row_of.keys()}})
        self._previous: Vms | None = None
        self._expected: dict[str, int] = {}
        """Where powerd itself last sent a VM, until the VM is seen there."""

    def reconcile(self, vms: Vms, now: float, wakes_only: bool) -> None:
        self._notice_moves_by_hand(vms, now)
        if self._editor.ledger.holds and self._previous is not None:
            self._use_up_holds(self._previous, vms, now)
        self._previous = vms
        ledger = self._editor.ledger
        if wakes_only or not (ledger.moves or ledger.unsettled):
            return
        for move in (*ledger.moves.values(), *ledger.unsettled.values()):
            if move.started is not None and not self._tasks.is_pending(TaskKind.MOVE, move.vm_id):
                self._tasks.start(TaskKind.RECOVER, move.vm_id, now, partial(self._operations.platform.recover, move))
        kept = {vm_id: move for vm_id, move in ledger.moves.items() if self._still_stands(move, vms)}
        if len(kept) < len(ledger.moves):
            self._editor.amend(moves=kept)

    def _use_up_holds(self, before: Vms, vms: Vms, now: float) -> None:
        """Room is no longer held once a VM of that size has started in it."""
        were_active = {before.ids[row] for row in before.active.nonzero()[0].tolist()}
        holds = [hold for hold in self._editor.ledger.holds if hold.end > now]
        for row in vms.active.nonzero()[0].tolist():
            if vms.ids[row] not in were_active:
                here = [hold for hold in holds if hold.named_hosts == (self._fleet.names[vms.host[row]],)]
                if filled := [hold for hold in here if hold.memory_mib <= vms.memory_mib[row]]:
                    holds.remove(max(filled, key=lambda hold: hold.memory_mib))
        self._editor.amend(holds=tuple(holds))

    def _still_stands(self, move: MoveRecord, vms: Vms) -> bool:
        source, row = self._fleet.row_of[move.source], vms.row_of.get(move.vm_id)
        still_there = row is not None and vms.host[row] == source
        return move.started is not None or (still_there and self._editor.host(source).state is HostState.DRAINING)

    def _notice_moves_by_hand(self, vms: Vms, now: float) -> None:
        before = self._previous
        if before is None or before.host is vms.host:
            return
        known = min(len(before), len(vms))
        old, new = before.host[:known], vms.host[:known]
        step = self._settings.forecast.step
        for row in ((old != new) & (old != NOWHERE) & (new != NOWHERE)).nonzero()[0].tolist():
            vm_id, source, target = vms.ids[row], int(old[row]), int(new[row])
            ours = self._expected.pop(vm_id, None) == target
            if (move := self._editor.ledger.moves.get(vm_id)) and move.started is not None:
                ours = True
            # In dry-run a VM also returns to its real host when its simulated host is really switched off.
            if vms.real_host is not None and before.real_host is not None:
                was_on = int(before.real_host[row])
                ours = ours or vms.real_host[row] == was_on or bool(self._editor.host(was_on).maintenance)
            ambiguous = before.ids[row] != vm_id or row in before.copies or row in vms.copies
            if ours or ambiguous or vm_id in self._editor.ledger.unsettled:
                continue
            until = now + timeouts.MOVED_BY_HAND_STEPS * step
            self._set_cooldown(vm_id, Cooldown(until, firm=True), now)
            self._editor.edit(source, emptied_until=now + timeouts.EMPTIED_BY_HAND_STEPS * step)
            names = {"vm": vms.names[row], "host": self._fleet.names[source], "target": self._fleet.names[target]}
            template = "someone else moved {vm} from {host} to {target}; it stays there until at least {until:clock}"
            why = Reason("moved-by-hand", template, until=until, **names)
            self._editor.events.append(PendingEvent("noticed", why, **names))

    def _set_cooldown(self, vm_id: str, cooldown: Cooldown, now: float) -> None:
        running = {other: wait for other, wait in self._editor.ledger.cooldowns.items() if wait.until > now}
        self._editor.amend(cooldowns=running | {vm_id: cooldown})

    def apply(self, outcome: Outcome, now: float, watching_since: float) -> None:
        ledger, result = self._editor.ledger, outcome.result
        if outcome.subject not in ledger.moves:
            if not isinstance(result, Exception) and (settled := ledger.unsettled.get(outcome.subject)):
                self._apply_settled(settled, arrived=result)
            return
        move = ledger.moves[outcome.subject]
        unsure = outcome.task_kind is TaskKind.RECOVER and isinstance(result, Exception)
        if unsure and now - watching_since < timeouts.migration_timeout(self._settings, move.memory_mib):
            return
        self._editor.amend(
            moves={vm_id: other for vm_id, other in self._editor.ledger.moves.items() if other is not move}
        )
        source, target = self._fleet.row_of[move.source], self._fleet.row_of[move.target]
        draining = self._editor.host(source).state is HostState.DRAINING
        if not self._seen_on(move.vm_id, target):
            self._expected[move.vm_id] = target
        if result is None or result is True:
            self._set_cooldown(move.vm_id, Cooldown(now + self._settings.vm_cooldown), now)
            why = Reason("moved", "it took {took:span}", took=now - (move.started or now))
            self._editor.events.append(PendingEvent("moved", why, move.source, move.vm_name, move.target))
            if draining:
                self._editor.edit(source, since=now)
            return
        if unsure or isinstance(result, UnsettledMoveError):
            self._editor.amend(unsettled={**ledger.unsettled, move.vm_id: move})
        if isinstance(result, NotAttemptedError):
            self._expected.pop(move.vm_id, None)
        problem = "a restart interrupted it" if result is False else str(result)
        names = {"vm": move.vm_name, "host": move.source, "target": move.target}
        interrupted = result is False or (
            isinstance(result, NotAttemptedError) and not isinstance(result, RefusedError)
        )
        if interrupted and self._editor.host(source).maintenance:
            why = Reason("move-interrupted", "{vm} has not left {host} yet: {problem}", problem=problem, **names)
            self._editor.events.append(PendingEvent("noticed", why, **names))
            return
        until = now + timeouts.FAILED_MOVE_STEPS * self._settings.forecast.step
        self._set_cooldown(
            move.vm_id, Cooldown(until, firm=True, failed=True, source=move.source, problem=problem), now
        )
        template = "{vm} did not move from {host} to {target}, and is left alone until {until:clock}: {problem}"
        why = Reason("move-failed", template, until=until, problem=problem, **names)
        self._editor.events.append(
            PendingEvent("noticed" if isinstance(result, NotAttemptedError) else "failure", why, **names)
        )
        observed = state_machine.HostObservation(self._settings, source, now, watching_since)
        if isinstance(result, VmLostError):
            lost = [VmRef(move.vm_id, move.vm_name)]
            self._editor.write(source, *state_machine.lose_vms(self._editor.host(source), observed, lost))
        if draining:
            self._editor.write(
                source, *state_machine.set_back(self._editor.host(source), observed, f"{move.vm_name} did not move")
            )

    def _apply_settled(self, move: MoveRecord, arrived: bool) -> None:
        self._editor.amend(
            unsettled={key: other for key, other in self._editor.ledger.unsettled.items() if other != move}
        )
        template = "the failed move of {vm} is tidied up, and it is on {host}"
        why = Reason("settled", template, vm=move.vm_name, host=move.target if arrived else move.source)
        self._editor.events.append(PendingEvent("noticed", why, move.source, move.vm_name, move.target))

    def _seen_on(self, vm_id: str, host: int) -> bool:
        vms = self._previous
        return vms is not None and vm_id in vms.row_of and vms.host[vms.row_of[vm_id]] == host

    def follow_workers(self, vms: Vms, bookings: tuple[Booking, ...], now: float) -> None:
        """Keeps the time at which each worker that powerd started was last wanted, until it is shut off."""
        booked = {name for booking in bookings if booking.start <= now < booking.end for name in booking.workers}
        started = {}
        for vm_id, wanted_at in self._editor.ledger.started_workers.items():
            row = vms.row_of.get(vm_id)
            if row is None or (
                vms.state[row] == VmState.SHUT_OFF and not self._tasks.is_pending(TaskKind.WORKER, vm_id)
            ):
                continue
            busy = vms.cpu[row] > _BUSY_WORKER_CORES
            started[vm_id] = now if busy or vms.names[row] in booked else wanted_at
        self._editor.amend(started_workers=started)
