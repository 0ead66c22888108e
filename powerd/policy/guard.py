"""The last word on every plan. Whatever a strategy, selector or scorer asks for, only what passes here is done."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from powerd.cluster.actions import Action, CancelDrain, CutPower, Drain, Move, Sleep, SwitchWorker, Wake
from powerd.cluster.columns import NOWHERE
from powerd.cluster.reasons import Reason
from powerd.cluster.situation import Situation
from powerd.cluster.snapshot import VmState
from powerd.cluster.states import HostState
from powerd.placement.filters import broken_rule
from powerd.policy import eligibility
from powerd.policy.floor import breach_without, maintenance_breach
from powerd.policy.guard_state import GuardState


@dataclass(frozen=True, slots=True)
class Ruling:
    released: tuple[Action, ...] = ()
    refused: tuple[tuple[Action, Reason], ...] = ()


def release(situation: Situation, actions: Iterable[Action]) -> Ruling:
    """Each action is judged as if those released before it had been done."""
    queue = [*_lapsed_drains(situation), *actions]
    if not queue:
        return Ruling()
    state = GuardState(situation)
    released: list[Action] = []
    refused: list[tuple[Action, Reason]] = []
    for action in queue:
        if objection := next(filter(None, (check(state, action) for check in CHECKS[type(action)])), None):
            refused.append((action, objection))
            continue
        state.count(action)
        released.append(action)
    return Ruling(tuple(released), tuple(refused))


def _lapsed_drains(situation: Situation) -> list[CancelDrain]:
    """A drain ends as soon as it could no longer begin, whether or not the planner notices."""
    draining = situation.ledger.hosts_in(HostState.DRAINING).nonzero()[0].tolist()
    obstacles = (
        (host, eligibility.freeze(situation) or eligibility.sleep_obstacle(situation, host)) for host in draining
    )
    # After a restart a drain goes on, and only its shutdown waits for the switch to answer.
    return [CancelDrain(host, obstacle) for host, obstacle in obstacles if obstacle and obstacle.code != "unasked"]


def _unless(holds: object, code: str, words: str) -> Reason | None:
    return None if holds else Reason(code, words)


def pool_not_frozen(state: GuardState, action: Sleep | Drain | CutPower) -> Reason | None:
    """A sleep that an operator asked for rests on no forecast."""
    return eligibility.halt(state.situation) if state.situation.ledger.kept_off[action.host] else state.freeze


def host_may_sleep(state: GuardState, action: Sleep | Drain) -> Reason | None:
    if action.host in state.switched or state.arrivals[action.host]:
        return Reason("taken", "it has just been given something else to do")
    return None if state.may_sleep[action.host] else eligibility.sleep_obstacle(state.situation, action.host)


def host_is_empty(state: GuardState, action: Sleep | CutPower) -> Reason | None:
    situation = state.situation
    if situation.snapshot.occupants[action.host]:
        return Reason("not-empty", "it is not empty")
    if hold := situation.snapshot.hosts.hold:  # a VM may be arriving unseen
        return hold.why
    # A move that is still being settled needs its source to answer.
    settling = any(move.source == situation.fleet.names[action.host] for move in situation.ledger.moves.values())
    return _unless(not settling, "limit", "its last move has yet to be confirmed")


def floor_holds(state: GuardState, action: Sleep | Drain) -> Reason | None:
    staying, destination = state.serving.copy(), state.destination
    staying[action.host] = False
    if state.situation.ledger.kept_off[action.host]:
        return maintenance_breach(state.situation, action.host, staying, destination)
    if isinstance(action, Drain):
        destination = destination.copy()
        destination[list(action.route)] = list(action.route.values())
    return breach_without(state.situation, action.host, staying, state.destination, destination)


def quorums_hold(state: GuardState, action: Sleep | Drain | CutPower) -> Reason | None:
    """Counted here afresh, since a lost quorum can reset every host."""
    voting, asked = state.serving & ~state.situation.paused, state.situation.ledger.hosts[action.host].maintenance
    for quorum in state.situation.snapshot.hosts.quorums:
        votes = sorted((n for host, n in quorum.votes.items() if voting[host] and host != action.host), reverse=True)
        spares = (quorum.fewest_spares or 0) if asked and asked.uses_spare else quorum.spares
        if sum(votes[spares:]) < quorum.least:
            return Reason("quorum", "{name} needs {least:count vote}", name=quorum.name, least=quorum.least)
    return None


def cut_is_allowed(state: GuardState, action: CutPower) -> Reason | None:
    situation, host = state.situation, action.host
    record, power = situation.ledger.hosts[host], situation.settings.hosts[host].power
    ignored = record.state is HostState.STUCK and record.asked and host not in state.switched
    known = situation.snapshot.hosts.readable[host] and not situation.paused[host]
    wanted = any(hosts[host] for hosts, _ in eligibility.must_be_on(situation))
    allowed = power and power.force_off and power.may_cut(record.proved_cut) and ignored and known and not wanted
    return _unless(allowed, "no-cut", "its power may not be cut")


def shutdown_slot(state: GuardState, _: Sleep) -> Reason | None:
    return _unless(state.free.shutdowns > 0, "limit", "too many hosts are shutting down")


def drain_slot(state: GuardState, action: Drain) -> Reason | None:
    return _unless(state.free.drains > 0 and state.serving[action.host], "limit", "too many hosts are draining")


def drain_may_pay(state: GuardState, action: Drain) -> Reason | None:
    return eligibility.drain_obstacle(state.situation, action.host)


def every_vm_can_go(state: GuardState, action: Drain) -> Reason | None:
    snapshot = state.situation.snapshot
    residents = np.flatnonzero(snapshot.vms.host == action.host).tolist()
    if sorted(action.route) != residents or snapshot.occupants[action.host] != len(residents):
        return Reason("partial-drain", "not everything on it has somewhere to go")
    if not state.situation.drain_targets[list(action.route.values())].all():
        return Reason("target-closed", "a host on its route takes no VMs")
    trial = state.trial()
    moves = [Move(vm, target, action.reason) for vm, target in action.route.items()]
    # The whole route comes first, since VMs that belong together move together.
    for move in moves:
        trial.reroute(move.vm, move.target)
    checks = (vm_may_move, target_takes_vm, memory_fits)
    return next(filter(None, (check(trial, move) for move in moves for check in checks)), None)


def drain_is_cleared(state: GuardState, action: Move) -> Reason | None:
    source = int(state.situation.snapshot.vms.host[action.vm])
    record = state.situation.ledger.hosts[source]
    unasked = source in state.draining or (record.state is HostState.DRAINING and not record.asked)
    return _unless(not unasked, "limit", "the hooks and the switch of its host have yet to agree to the drain")


def source_can_be_spared(state: GuardState, action: Move) -> Reason | None:
    """VMs leave a host that an operator drains once it is closed, and the floor holds without it."""
    source = int(state.situation.snapshot.vms.host[action.vm])
    if not (record := state.situation.ledger.hosts[source]).maintenance:
        return None
    unclosed = _unless(record.is_closed_for_maintenance, "limit", "its host has yet to be closed")
    return unclosed or maintenance_breach(state.situation, source, state.serving)


def vm_may_move(state: GuardState, action: Move) -> Reason | None:
    if state.situation.snapshot.vms.host[action.vm] in state.called_off:
        return Reason("no-drain", "the drain of its host has just been called off")
    vm = action.vm
    if vm not in state.moving and (state.may_move(False)[vm] or (state.may_move(True)[vm] and state.relieves(vm))):
        return None
    cause = "it is moving" if vm in state.moving else eligibility.move_obstacle(state.situation, vm)
    return Reason("cannot-move", "{vm} cannot move: {cause}", vm=state.situation.snapshot.vms.names[vm], cause=cause)


def target_takes_vm(state: GuardState, action: Move) -> Reason | None:
    situation, vms = state.situation, state.situation.snapshot.vms
    if action.target == vms.host[action.vm] or not (situation.receiving & state.serving)[action.target]:
        return Reason("target-closed", "{host} takes no VMs", host=situation.fleet.names[action.target])
    barred = vms.barred[vms.kind[action.vm]].get(action.target)
    destination = state.destination
    if situation.ledger.in_maintenance[source := vms.host[action.vm]]:  # the rest of its group leaves too
        destination = np.where((destination == source) & state.may_move(False), NOWHERE, destination)
    return barred or broken_rule(situation, destination, action.vm, action.target)


def memory_fits(state: GuardState, action: Move) -> Reason | None:
    return _unless(state.fits_in_the_end(action.vm, action.target), "no-memory", "the target lacks the memory")


def memory_is_free_now(state: GuardState, action: Move) -> Reason | None:
    return _unless(state.fits_now(action.vm, action.target), "limit", "a VM has yet to leave the target")


def migration_slot(state: GuardState, action: Move) -> Reason | None:
    busiest = max(state.traffic[int(state.situation.snapshot.vms.host[action.vm])], state.traffic[action.target])
    free = state.free.migrations > 0 and busiest < state.situation.settings.limits.migrations_per_host
    return _unless(free, "limit", "too many VMs are moving")


def host_is_ours(state: GuardState, action: Wake) -> Reason | None:
    record = state.situation.ledger.hosts[action.host]
    ours = record.state in (HostState.ASLEEP, HostState.QUARANTINED) and action.host not in state.switched
    left_alone = state.situation.paused[action.host] or state.situation.snapshot.hosts.closed[action.host]
    left_alone |= state.situation.ledger.kept_off[action.host]
    return _unless(ours and not left_alone, "not-ours", "it is not powerd's to wake")


def host_has_rested(state: GuardState, action: Wake) -> Reason | None:
    situation, record = state.situation, state.situation.ledger.hosts[action.host]
    if record.state is HostState.QUARANTINED:
        due = record.retry_at <= situation.now
        allowed = due or (eligibility.last_resorts(situation)[action.host] and state.shortage.remedies()[action.host])
        return _unless(allowed, "quarantined", "it is in quarantine")
    rested = record.switched_at <= situation.now - situation.settings.min_off
    return _unless(rested or state.shortage.remedies()[action.host], "min-off", "it has only just gone off")


def boot_slot(state: GuardState, action: Wake) -> Reason | None:
    rack = state.situation.fleet.racks[action.host]
    if rack is not None and state.rack_boots[rack] >= state.situation.settings.limits.boots_per_rack:
        return Reason("limit", "too many hosts of rack {rack} are booting", rack=rack)
    free = state.free.boots > 0 or state.shortage.remedies()[action.host]
    return _unless(free, "limit", "too many hosts are booting")


def drain_is_under_way(state: GuardState, action: CancelDrain) -> Reason | None:
    draining = state.situation.ledger.hosts[action.host].state is HostState.DRAINING
    return _unless(draining and action.host not in state.switched, "no-drain", "it is not draining")


def worker_may_switch(state: GuardState, action: SwitchWorker) -> Reason | None:
    situation, vms = state.situation, state.situation.snapshot.vms
    host = int(vms.host[action.vm])
    if situation.trouble or action.vm in state.moving or vms.ids[action.vm] in situation.ledger.moves:
        return situation.trouble or Reason("moving", "it is moving")
    if not situation.switches_workers:
        return Reason("no-workers", "its platform cannot start or stop VMs")
    if not action.on:
        started_here = vms.ids[action.vm] in situation.ledger.started_workers
        return eligibility.halt(situation) or _unless(started_here, "not-ours", "powerd did not start it")
    if vms.state[action.vm] == VmState.RUNNING:
        return Reason("running", "it is running already")
    if action.vm in vms.copies or not (situation.receiving & state.serving)[host]:
        return Reason("target-closed", "its host takes no VMs, or it is also defined on another")
    return _unless(vms.active[action.vm] or state.has_room_to_start(action.vm), "no-memory", "its host is full")


CHECKS: dict[type, tuple[Callable[[GuardState, Any], Reason | None], ...]] = {
    Sleep: (pool_not_frozen, host_may_sleep, host_is_empty, shutdown_slot, floor_holds, quorums_hold),
    CutPower: (pool_not_frozen, cut_is_allowed, host_is_empty, quorums_hold),
    Drain: (pool_not_frozen, host_may_sleep, drain_slot, drain_may_pay, every_vm_can_go, floor_holds, quorums_hold),
    Move: (
        migration_slot,
        drain_is_cleared,
        source_can_be_spared,
        vm_may_move,
        target_takes_vm,
        memory_fits,
        memory_is_free_now,
    ),
    Wake: (host_is_ours, host_has_rested, boot_slot),
    CancelDrain: (drain_is_under_way,),
    SwitchWorker: (worker_may_switch,),
}
