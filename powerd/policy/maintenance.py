"""Empties the hosts that an operator has drained, and says what stands in the way."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from powerd.cluster.actions import Evacuation, Move, Sleep
from powerd.cluster.reasons import Reason
from powerd.cluster.situation import Situation
from powerd.cluster.states import HostState
from powerd.placement.affinity import bundles
from powerd.placement.choice import Choice
from powerd.placement.filters import fitting
from powerd.placement.layout import Guest
from powerd.placement.ranking import choose, hardest_first, why_unplaced
from powerd.policy import eligibility
from powerd.policy.floor import maintenance_breach, quorum_breach
from powerd.policy.plan_builder import PlanBuilder
from powerd.policy.wake import wake_for_need, wake_one

_DOWN = (HostState.UNKNOWN, HostState.OFF)


def evacuate(builder: PlanBuilder) -> dict[int, Evacuation]:
    """In dry-run the command itself does this, on the real cluster, and the shadow follows."""
    situation, ledger = builder.situation, builder.situation.ledger
    hosts = [host for host in ledger.maintenance if not ledger.hosts[host].is_drained]
    if not hosts or situation.settings.mode == "dry-run":
        return {}
    routes = {host: _route(builder, host) for host in hosts}
    wake_for_need(builder)  # the VMs may be harder to restart from where they go
    return {host: _carry_on(builder, host, *routes[host]) for host in hosts}


def is_vacated(situation: Situation, host: int) -> bool:
    """Whether an operator may now do as they like with it."""
    record, snapshot, name = situation.ledger.hosts[host], situation.snapshot, situation.fleet.names[host]
    assert record.maintenance
    if record.ran_jobs or (snapshot.occupants[host] and (record.state is not HostState.ASLEEP or record.ran_vms)):
        return False
    if any(name in (move.source, move.target) for move in situation.ledger.moves.values()):
        return False
    if record.maintenance.vacated or record.state is HostState.OFF or situation.settings.mode == "dry-run":
        return True
    seen = record.state is HostState.ON or (record.state is HostState.ASLEEP and record.maintenance.off)
    awaits_vm = any(name in hold.named_hosts and hold.end > situation.now for hold in situation.ledger.holds)
    unsure = snapshot.hosts.hold or not snapshot.measured  # under a hold, a VM may be arriving unseen
    if not seen or awaits_vm or unsure or not record.is_closed_for_maintenance:
        return False
    return not maintenance_breach(situation, host, situation.serving, situation.destination)


def _route(builder: PlanBuilder, host: int) -> tuple[dict[int, int], dict[int, Reason]]:
    """The target of each VM that can leave, and why each other cannot."""
    situation, vms = builder.situation, builder.situation.snapshot.vms
    if not builder.has_vms or not situation.snapshot.hosts.readable[host]:
        return {}, {}
    layout, route, stuck = builder.layout, dict[int, int](), dict[int, Reason]()
    rows = np.flatnonzero((layout.destination == host) & (vms.host == host)).tolist()
    if eligibility.halt(situation) or situation.paused[host] or situation.ledger.hosts[host].state is not HostState.ON:
        return {}, {vm: vms.blockers[vm] for vm in rows if vm in vms.blockers}
    if situation.ledger.maintenance[host].uses_spare:
        layout.failover_mib = np.zeros(len(layout.open))
    for guest in hardest_first(layout, bundles(situation, rows)):
        if fixed := [vm for vm in guest.rows if not builder.movable[vm]]:
            stuck |= dict.fromkeys(guest.rows, Reason("affinity", "it must stay with {vm}", vm=vms.names[fixed[0]]))
            stuck |= {vm: eligibility.move_obstacle(situation, vm) for vm in fixed}
            continue
        layout.lift(guest)
        target = _target(builder, guest, host)
        if isinstance(target, Reason):
            stuck |= dict.fromkeys(guest.rows, target)
            layout.put(guest, host)
        else:
            route |= dict.fromkeys(guest.rows, target)
            layout.put(guest, target)
    return route, stuck


def _target(builder: PlanBuilder, guest: Guest, source: int) -> int | Reason:
    """A host that runs, else one that soon will. The risk of overload is taken only if no host is free of it."""
    situation, layout = builder.situation, builder.layout
    later = eligibility.within_reach(situation) & ~situation.ledger.hosts_in(HostState.ON)
    fits = fitting(layout, guest, urgent=True) & (layout.open | later)
    has_cores = (layout.mean[0] + guest.mean[0] <= situation.snapshot.hosts.cores) | (not guest.mean[0])
    safe = Choice(layout, guest, np.arange(len(fits))).cpu_risk.accepted | guest.shut_off
    why = Reason("drain-room", "{vm} needs room to leave {host}", vm=guest.name, host=situation.fleet.names[source])
    for able in (fits & safe & fitting(layout, guest), fits & has_cores):
        target = choose(layout, guest, builder.plugins.scorers, np.flatnonzero(able & layout.open), safe=False)
        if target is None and not (able & builder.staying).any():
            target = wake_one(builder, able, why)
        if target is None and able.any():
            target = int(np.where(able, 1 + builder.staying, 0).argmax())
        if target is not None:
            return target
    if fits.any():
        return Reason("overload-risk", "no other host has the {cores:cores} that it uses", cores=guest.mean[0])
    trial = layout.fork()
    trial.open |= later
    return why_unplaced(trial, guest)


def _carry_on(builder: PlanBuilder, host: int, route: dict[int, int], stuck: dict[int, Reason]) -> Evacuation:
    situation, vms = builder.situation, builder.situation.snapshot.vms
    record, name = situation.ledger.hosts[host], situation.fleet.names[host]
    assert record.maintenance
    after = builder.layout.destination if builder.has_vms else situation.destination
    reach = eligibility.within_reach(situation)
    breach = None if record.state in _DOWN else maintenance_breach(situation, host, reach, after)
    if not breach and situation.snapshot.measured:
        why = Reason("drain", "to empty {host}, as an operator asked", host=name)
        builder.actions += (Move(vm, target, why) for vm, target in route.items() if situation.serving[target])
    if record.maintenance.off and record.maintenance.vacated and record.state is HostState.ON:
        builder.actions.append(Sleep(host, Reason("drain", "an operator drained it with --off")))
    obstacles = list(_host_obstacles(situation, host))
    if breach:
        obstacles.insert(0, Reason("floor", "the floor cannot be kept without it: {why}", why=breach))
    blocked = bool(breach or record.maintenance.close_error) or not (route or _passing_halt(situation))
    obstacles += (Reason(why.code, "{vm} cannot leave: {why}", vm=vms.names[vm], why=why) for vm, why in stuck.items())
    moving = any(name in (move.source, move.target) for move in situation.ledger.moves.values())
    return Evacuation(route, stuck, breach, tuple(obstacles), bool(obstacles) and blocked and not moving)


def _host_obstacles(situation: Situation, host: int) -> Iterator[Reason]:
    record, snapshot = situation.ledger.hosts[host], situation.snapshot
    assert record.maintenance
    if record.state in _DOWN:
        problem = snapshot.hosts.problems.get(host, "no answer")
        yield Reason("unreadable", "it does not answer, and is not known to be empty: {problem}", problem=problem)
    elif record.state in (HostState.QUARANTINED, HostState.STUCK):
        yield Reason("failed", "it is {state}: {problem}", state=record.state.label, problem=record.problem)
    elif record.state is HostState.ASLEEP and (situation.paused | snapshot.hosts.closed)[host]:
        yield Reason("not-ours", "it is asleep, and someone has paused or closed it")
    if record.state is not HostState.ON:
        return
    if record.maintenance.close_error:
        yield Reason("close-failed", "it cannot be closed to work: {problem}", problem=record.maintenance.close_error)
    halt, hold = eligibility.halt(situation), snapshot.hosts.hold
    if hold and hold.is_failure and halt is not hold.why:
        yield hold.why
    if hold or record.maintenance.off or snapshot.occupants[host] > snapshot.hosts.jobs[host]:
        if situation.paused[host] or (halt and not _passing_halt(situation)):
            yield halt or Reason("paused", "it is paused")
        elif record.maintenance.off and (why := off_obstacle(situation, host)):
            yield why
    for vm, others in snapshot.vms.copies.items():
        if host in others:
            yield Reason("copies", "it holds a second definition of {vm}", vm=snapshot.vms.names[vm])


def _passing_halt(situation: Situation) -> bool:
    """Nothing may move, for a cause that needs no one's help."""
    halt, hold = eligibility.halt(situation), situation.snapshot.hosts.hold
    return bool(situation.trouble or (hold and halt is hold.why and not hold.is_failure))


def off_obstacle(situation: Situation, host: int) -> Reason | None:
    """Why a running host may not be powered off even when it is empty."""
    hosts, others = situation.snapshot.hosts, eligibility.within_reach(situation).copy()
    others[host] = False
    # An operator may give up the spare, but not a margin that the platform itself needs.
    insisted = tuple(each._replace(spares=each.fewest_spares) for each in hosts.quorums if each.fewest_spares)
    why = eligibility.sleep_obstacle(situation, host) or quorum_breach(replace(hosts, quorums=insisted), others)
    lasting = why and why.code not in (*eligibility.FLEETING, "not-running")
    return Reason("stays-on", "it cannot be powered off: {why}", why=why) if lasting else None
