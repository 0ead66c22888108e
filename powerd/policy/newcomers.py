"""Where a VM that does not exist yet should start."""

from dataclasses import dataclass

import numpy as np

from powerd.cluster.situation import Situation
from powerd.cluster.states import HostState
from powerd.placement.choice import Choice
from powerd.placement.filters import fitting
from powerd.placement.guest import Guest
from powerd.placement.layout import Layout
from powerd.placement.ranking import Ranking, rank
from powerd.policy import rules
from powerd.policy.plugins import Plugins


@dataclass(frozen=True, slots=True)
class Advice:
    ranking: Ranking
    """Of the running hosts."""
    to_wake: int | None
    """A host that would have room, if no running one has."""


def advise(situation: Situation, plugins: Plugins, guest: Guest) -> Advice:
    layout = Layout(situation)
    ranking = rank(layout, guest, plugins.scorers)
    if ranking.ranked and ranking.ranked[0].safe:
        return Advice(ranking, None)
    ledger = situation.ledger
    fits = fitting(layout, guest) & ~situation.paused & ~situation.snapshot.hosts.closed
    safe = Choice(layout, guest, np.arange(len(fits))).cpu_risk.accepted
    soonest_first = (
        ledger.hosts_in(HostState.DRAINING),
        ledger.hosts_in(HostState.BOOTING) & situation.staying,
        rules.may_wake(situation, urgent=True),
        ledger.hosts_in(HostState.STOPPING),
    )
    # A host that is no safer than a running one is not worth waking.
    for wanted in (fits & safe,) if ranking.ranked else (fits & safe, fits):
        for state in soonest_first:
            if len(hosts := np.flatnonzero(wanted & state)):
                order = np.asarray(plugins.selector.to_wake(situation, hosts, float(guest.mean[0])))
                # A selector may leave hosts out, but cannot add any.
                if len(offered := order[np.isin(order, hosts)]):
                    return Advice(ranking, int(offered[0]))
    return Advice(ranking, None)
