"""What to do next in one pool. It is pure, and the guard has the last word."""

from dataclasses import replace

import numpy as np

from powerd.cluster.actions import CancelDrain, Plan
from powerd.cluster.reasons import Reason
from powerd.cluster.situation import Situation
from powerd.cluster.states import HostState
from powerd.policy.booked_hosts import empty_booked_host
from powerd.policy.bookings import with_bookings
from powerd.policy.consolidation import follow_drains, replace_hungry, sleep_surplus
from powerd.policy.explanations import explained_plan
from powerd.policy.maintenance import evacuate
from powerd.policy.need import Need
from powerd.policy.overload import relieve, relieve_memory
from powerd.policy.plan_builder import PlanBuilder, Plugins
from powerd.policy.rebalancing import rebalance
from powerd.policy.wake import (
    due_wakes,
    make_failover_room,
    wake_for_memory,
    wake_for_need,
    wake_for_quorums,
    wake_for_relief,
    wake_for_waiting_vms,
)
from powerd.policy.workers import worker_actions


def plan(situation: Situation, plugins: Plugins) -> Plan:
    need = plugins.strategy.need(situation)
    builder = PlanBuilder(situation, plugins, with_bookings(need, situation))
    _wake_due(builder)
    if builder.has_vms:
        relieve_memory(builder)
    follow_drains(builder)
    expected = np.count_nonzero(builder.staying)
    wake_for_quorums(builder)
    wake_for_need(builder)
    evacuations = evacuate(builder)
    may_shrink = not any(left.route and not left.stalled for left in evacuations.values())
    if builder.has_vms:
        wake_for_waiting_vms(builder)
        wake_for_memory(builder)
        make_failover_room(builder)
        if situation.migrates and situation.snapshot.measured:
            relieve(builder)
            wake_for_relief(builder)
            if may_shrink:
                empty_booked_host(builder)
    if may_shrink and np.count_nonzero(builder.staying) == expected:
        replace_hungry(builder, wake=False)
    if may_shrink and np.count_nonzero(builder.staying) == expected:
        sleep_surplus(builder)
    if not builder.actions:
        replace_hungry(builder, wake=True)
    if situation.settings.placement.rebalance and not builder.actions:
        rebalance(builder)
    planned = explained_plan(builder, need, [*builder.actions, *worker_actions(situation)])
    return replace(planned, evacuations=evacuations) if evacuations else planned


def plan_drains(situation: Situation, plugins: Plugins) -> Plan:
    """Only what operators have asked for, and the wakes that the floor needs. It needs no forecast."""
    load, mib = situation.load, situation.snapshot.demand[2]
    why = Reason("present", "{load:cores} in use", load=load)
    builder = PlanBuilder(situation, plugins, Need(load, load, mib, mib, why))
    _wake_due(builder)
    for host in np.flatnonzero(situation.ledger.hosts_in(HostState.DRAINING)).tolist():
        builder.actions.append(CancelDrain(host, Reason("no-daemon", "no live daemon is there to put it to sleep")))
    wake_for_quorums(builder)
    wake_for_need(builder)
    evacuations = evacuate(builder)
    return Plan(tuple(builder.actions), why, evacuations=evacuations)


def _wake_due(builder: PlanBuilder) -> None:
    for wake in due_wakes(builder.situation):
        builder.actions.append(wake)
        builder.shortage.count(wake.host)
        # A host that has failed to wake is not counted on until it is up.
        record = builder.situation.ledger.hosts[wake.host]
        builder.staying[wake.host] = not (record.failures or record.maintenance)
