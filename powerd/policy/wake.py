"""Which hosts to wake, and why."""

import numpy as np

from powerd.cluster.actions import CutPower, Move, Wake
from powerd.cluster.columns import Mask
from powerd.cluster.reasons import Reason
from powerd.cluster.situation import Situation
from powerd.cluster.states import HostState
from powerd.placement.affinity import tied
from powerd.placement.filters import fitting
from powerd.placement.layout import existing_guest
from powerd.policy import costs, eligibility
from powerd.policy.eligibility import freeze, must_be_on
from powerd.policy.failover import room_for
from powerd.policy.floor import missing_votes, quorum_breach
from powerd.policy.overload import Leaver, may_be_over, rehouse, unload_onto
from powerd.policy.plan_builder import PlanBuilder
from powerd.policy.shortage import overloaded_now

# What a host of any size mends, or none does.
_ABOUT_ONE_VM = ("floor-fit", "room-to-start")
_KINDS_TRIED = 4
# With this many hosts on their way up, it is soon enough to look for more when they have taken their load.
_MOST_AWAITED = 16
# The selector is asked again for each host only once the need is within this many hosts of being met.
_LAST_HOSTS = 16


def wake_for_quorums(builder: PlanBuilder) -> None:
    """The hosts with the most votes first."""
    while lack := quorum_breach(builder.situation.snapshot.hosts, builder.staying & ~builder.situation.paused):
        votes = missing_votes(builder.situation, builder.staying)
        if not (hosts := builder.wake_order(_wakeable(builder) & (votes > 0))):
            return
        _wake(builder, max(hosts, key=lambda host: votes[host]), lack)


def wake_for_need(builder: PlanBuilder) -> None:
    """For the strategy's need, the floor and the memory headroom. A failed wake leaves a lack, so another follows."""
    while lack := builder.lack(builder.staying):
        short = builder.is_short_now()
        if not (hosts := builder.wake_order(_wakeable(builder))):
            return
        if lack.code in _ABOUT_ONE_VM:
            if _still_lacks(builder, hosts, lack):
                return
            mending = (host for host in _one_of_each_kind(builder, hosts) if not _still_lacks(builder, [host], lack))
            hosts = [next(mending, hosts[0])]
        spare = (
            builder.cores(builder.staying) - builder.situation.load
            if short
            else builder.spare_cores(builder.staying, keep=False)
        )
        covering = int(np.cumsum([builder.size(host)[0] for host in hosts]).searchsorted(-spare))
        rested = eligibility.may_wake(builder.situation, False)
        for host in hosts[: max(1, covering - _LAST_HOSTS)]:
            if rested[host] or builder.shortage.remedies()[host]:
                _wake(builder, host, lack)


def make_failover_room(builder: PlanBuilder) -> None:
    """For a VM that would fit nowhere if its host failed, when no wake alone mends that."""
    situation = builder.situation
    if not situation.migrates or not (stranded := builder.stranded):
        return
    awaited = builder.staying & ~situation.serving
    movable = builder.movable & (builder.layout.destination == situation.snapshot.vms.host)
    for vm, why in stranded.items():
        if found := room_for(builder.layout, builder.staying, movable, vm):
            builder.layout, host, moved = found
            reason = Reason(
                "failover-room", "to make room on {host}, as {why}", host=situation.fleet.names[host], why=why
            )
            builder.actions += (Move(row, int(builder.layout.destination[row]), reason) for row in moved)
            return
        if awaited.any() or not builder.thorough:
            continue
        for host in _one_of_each_kind(builder, builder.wake_order(_wakeable(builder))):
            trial, staying = builder.layout.fork(), builder.staying.copy()
            trial.open[host] = staying[host] = True
            if room_for(trial, staying, movable, vm):
                _wake(builder, host, why)
                return


def wake_for_waiting_vms(builder: PlanBuilder) -> None:
    vms = builder.situation.snapshot.vms
    waiting = np.flatnonzero(vms.waiting)
    for vm in waiting[np.argsort(-vms.memory_mib[waiting], kind="stable")].tolist():
        layout, guest = builder.layout, existing_guest(builder.situation, vm)
        fits = fitting(layout, guest, urgent=True)
        if (ready := fits & (layout.open | (builder.staying & ~builder.situation.serving))).any():
            layout.put(guest, int(np.where(ready, layout.free_mib, np.inf).argmin()))
        elif hosts := builder.wake_order(fits & _wakeable(builder)):
            text = "{vm} waits for {wanted:mib} of memory, which no running host has free"
            _wake(builder, hosts[0], Reason("vm-waiting", text, vm=guest.name, wanted=vms.memory_mib[vm]))
            layout.put(guest, hosts[0])


def wake_for_memory(builder: PlanBuilder) -> None:
    """For hosts that will still be over their memory when the running ones have taken what they can."""
    if not may_be_over(builder.layout):
        return
    situation, trial = builder.situation, builder.layout.fork()

    def find_host(leaver: Leaver) -> int | None:
        fits = fitting(trial, leaver.guest, urgent=True)
        if (ready := fits & (trial.open | (builder.staying & ~situation.serving))).any():
            return int(ready.argmax())
        return wake_one(
            builder, fits, Reason("memory-relief", "{why}, and no running host has room", why=leaver.reason)
        )

    rehouse(builder, trial, builder.staying | _wakeable(builder), find_host)


def wake_for_relief(builder: PlanBuilder) -> None:
    """For hosts that are about to saturate, when moves among the running ones cannot help."""
    situation = builder.situation
    if builder.layout.shortfall().dot(situation.serving) <= costs.typical_watts(situation) / 2:
        return
    urgent = bool(overloaded_now(builder.layout).any())
    if not urgent and not (builder.thorough and builder.need.weigh_moves):
        return
    awaited = np.flatnonzero(builder.staying & ~situation.serving).tolist()
    if len(awaited) >= _MOST_AWAITED or not _wakeable(builder).any():
        return
    trial, movable = builder.layout, builder.movable_in_shortage & ~tied(situation, builder.layout.destination)
    for host in awaited:
        if relief := unload_onto(trial, host, movable, 0.0):
            trial = relief.layout
    idle_watts = costs.running_watts(situation, np.zeros(len(builder.staying)))
    for _ in range(_MOST_AWAITED - len(awaited)):
        for host in _one_of_each_kind(builder, builder.wake_order(_wakeable(builder))):
            cost = idle_watts[host] + costs.cycle_wh(situation, host) / costs.awake_hours(situation)
            if relief := unload_onto(trial, host, movable, cost):
                break
        else:
            return
        trial = relief.layout
        text = "{hosts:names} may run {cores:cores} short, and no running host has room"
        names = [situation.fleet.names[source] for source in relief.sources]
        _wake(builder, host, Reason("saturation", text, hosts=names, cores=relief.cores))


def wake_one(builder: PlanBuilder, candidates: Mask, why: Reason) -> int | None:
    if not (hosts := builder.wake_order(candidates & _wakeable(builder))):
        return None
    _wake(builder, hosts[0], why)
    return hosts[0]


def _one_of_each_kind(builder: PlanBuilder, hosts: list[int]) -> list[int]:
    """Hosts of one size that the same VMs are barred from would all give the same answer."""
    situation = builder.situation
    kinds: dict[object, int] = {}
    for host in hosts[: 16 * _KINDS_TRIED]:
        bars = tuple(host in barred for barred in situation.snapshot.vms.barred)
        kinds.setdefault((builder.size(host), bars), host)
    return list(kinds.values())[:_KINDS_TRIED]


def _still_lacks(builder: PlanBuilder, woken: list[int], lack: Reason) -> bool:
    staying = builder.staying.copy()
    staying[woken] = True
    left = builder.lack(staying)
    return left is not None and left.code == lack.code


def _wakeable(builder: PlanBuilder) -> Mask:
    """The hosts that have had their rest, and those for which the guard would find a shortage."""
    rested, at_all = (eligibility.may_wake(builder.situation, urgent) & ~builder.staying for urgent in (False, True))
    if (early := at_all & ~rested).any() and (early := early & builder.shortage.remedies()).any():
        return early | (rested & at_all)
    return rested


def _wake(builder: PlanBuilder, host: int, why: Reason) -> None:
    builder.staying[host], builder.woken[host] = True, why
    builder.actions.append(Wake(host, why))
    builder.shortage.count(host)


_ROTATION_STEPS = 2016


def due_wakes(situation: Situation) -> list[Wake]:
    ledger, now = situation.ledger, situation.now
    asleep = ledger.hosts_in(HostState.ASLEEP) & ~situation.paused & ~situation.snapshot.hosts.closed
    asleep &= ~ledger.kept_off
    wakes = _retries(situation)
    for wanted, why in must_be_on(situation):
        for host in (asleep & wanted).nonzero()[0].tolist():
            wakes.append(Wake(host, why(host)))
            asleep[host] = False
    if wakes:
        return wakes
    longest = situation.settings.in_steps(situation.settings.rotate_after, _ROTATION_STEPS)
    since = ledger.column("since")
    overdue = asleep & (since < now - longest)
    # One at a time, and only while it can go back to sleep afterwards.
    if overdue.any() and not ledger.hosts_in(HostState.BOOTING).any() and not freeze(situation):
        host = int(np.where(overdue, since, np.inf).argmin())
        template = "it has slept for {slept:span}, so this checks that it still wakes"
        return [Wake(host, Reason("rotation", template, slept=now - since[host]))]
    return []


def due_cuts(situation: Situation) -> list[CutPower]:
    stuck = situation.ledger.hosts_in(HostState.STUCK).nonzero()[0].tolist()
    reason = Reason("force-off", "it ignored a graceful shutdown, and force_off is set")
    return [
        CutPower(host, reason) for host in stuck if (power := situation.settings.hosts[host].power) and power.force_off
    ]


def _retries(situation: Situation) -> list[Wake]:
    ledger = situation.ledger
    if not (quarantined := ledger.hosts_in(HostState.QUARANTINED)).any():
        return []
    due = quarantined & ~situation.paused & ~ledger.kept_off & (ledger.column("retry_at") <= situation.now)
    return [
        Wake(host, Reason("retry", "its wait after {n:count failure} is over", n=ledger.hosts[host].failures))
        for host in np.flatnonzero(due).tolist()
    ]
