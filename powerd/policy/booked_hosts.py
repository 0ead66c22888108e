"""Empties running hosts for a booking of whole hosts, when there is none left to wake."""

import numpy as np

from powerd.cluster.actions import Move
from powerd.cluster.columns import Mask
from powerd.cluster.reasons import Reason
from powerd.placement.affinity import bundles, tied
from powerd.placement.ranking import assign, hardest_first
from powerd.policy import costs, eligibility
from powerd.policy.failover import keep_room
from powerd.policy.plan_builder import PlanBuilder

# This bounds the search. Hosts with more VMs than these are harder still to empty.
_HOSTS_TRIED = 4


def empty_booked_host(builder: PlanBuilder) -> None:
    """One host in a tick. The guard holds some moves back, and the host then has the fewest VMs at the next."""
    situation, layout, need = builder.situation, builder.layout, builder.need
    if not (need.empty_hosts and need.consolidate) or eligibility.freeze(situation):
        return
    occupied, snapshot = layout.occupied(), situation.snapshot
    if (missing := need.empty_hosts - np.count_nonzero(builder.staying & ~occupied)) <= 0:
        return
    in_use = builder.serving & situation.drain_targets & occupied
    settled = builder.movable & (layout.destination == snapshot.vms.host) & ~tied(situation, layout.destination)
    held = snapshot.hosts.jobs + layout.held_mib + layout.held_huge_mib > 0
    hosts = np.flatnonzero(in_use & ~held & (snapshot.per_host(settled) == layout.population))
    queue = hosts[np.argsort(layout.population[hosts], kind="stable")].tolist()
    # If it can be helped, no VM goes to a host that is next in line.
    for avoided in (missing, 0) if missing > 1 else (0,):
        targets = in_use.copy()
        targets[queue[:avoided]] = False
        if any(_empty(builder, host, targets) for host in queue[:_HOSTS_TRIED]):
            return


def _empty(builder: PlanBuilder, host: int, targets: Mask) -> bool:
    situation, layout = builder.situation, builder.layout
    rows, trial = layout.residents(host).tolist(), layout.fork()
    trial.open = layout.open & targets
    trial.open[host] = False
    keep_room(trial, builder.serving)
    if assign(trial, hardest_first(trial, bundles(situation, rows)), builder.plugins.scorers):
        return False
    # No more shortfall than a drain would accept, or relief would move the VMs back.
    added = (trial.shortfall() - layout.shortfall()).sum()
    if added >= costs.running_watts(situation, layout.cpu())[host] or builder.strands_a_vm(trial.destination):
        return False
    why = Reason("booked", "to empty {host} for a booking of whole hosts", host=situation.fleet.names[host])
    builder.actions.extend(Move(vm, int(trial.destination[vm]), why) for vm in rows)
    trial.open, builder.layout = layout.open, trial
    return True
