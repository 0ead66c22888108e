"""What to do next in one pool. It is pure, and the guard has the last word."""

from functools import partial

import numpy as np

from powerd.cluster.actions import Plan
from powerd.cluster.reasons import Reason
from powerd.cluster.situation import Situation
from powerd.cluster.states import HostState
from powerd.policy import rules
from powerd.policy.bookings import with_bookings
from powerd.policy.draft import Draft
from powerd.policy.duties import due_wakes
from powerd.policy.plugins import Plugins
from powerd.policy.rebalancing import rebalance
from powerd.policy.relief import relieve
from powerd.policy.routes import find_route, immovable
from powerd.policy.sleeping import follow_drains, sleep_surplus, without
from powerd.policy.waking import wake_for_need, wake_for_relief, wake_for_waiting_vms
from powerd.policy.workers import worker_actions

# Finding a route is costly, so in a large pool only so many verdicts rest on one.
_ROUTES_EXPLAINED = 8


def plan(situation: Situation, plugins: Plugins) -> Plan:
    draft = Draft(situation, plugins, with_bookings(plugins.strategy.need(situation), situation))
    for wake in due_wakes(situation):
        draft.actions.append(wake)
        # A host that has failed to wake is not counted on until it is up.
        draft.staying[wake.host] = not situation.ledger.hosts[wake.host].failures
    follow_drains(draft)
    expected = np.count_nonzero(draft.staying)
    wake_for_need(draft)
    if draft.has_vms:
        wake_for_waiting_vms(draft)
        if situation.migrates and situation.snapshot.measured:
            relieve(draft)
            wake_for_relief(draft)
    if np.count_nonzero(draft.staying) == expected:
        sleep_surplus(draft)
    if situation.settings.placement.rebalance and not draft.actions:
        rebalance(draft)
    return Plan((*draft.actions, *worker_actions(situation)), _summary(draft), partial(_verdicts, draft))


def _summary(draft: Draft) -> Reason:
    serving = draft.situation.serving
    need, count = draft.need.reason, int(np.count_nonzero(serving))
    text = "{need}, {cores:n} usable cores on {count:count host} are on"
    return Reason(need.code, text, need=need, cores=draft.cores(serving), count=count)


def _verdicts(draft: Draft) -> dict[int, Reason]:
    """What lasts comes first, so that a verdict changes only when there is news."""
    situation = draft.situation
    frozen, may_sleep = rules.freeze(situation), rules.may_sleep(situation)
    verdicts: dict[int, Reason] = {}
    undecided = []
    for host in np.flatnonzero(draft.staying & situation.ledger.hosts_in(HostState.ON)).tolist():
        obstacle = None if may_sleep[host] else rules.sleep_obstacle(situation, host)
        occupied = situation.snapshot.occupants[host]
        blocked = immovable(draft, host, draft.layout.residents(host)) if occupied else None
        lasting = blocked if blocked and blocked.code != "needed" else None
        if (
            verdict := lasting
            or obstacle
            or frozen
            or _needed(draft.lack_of_capacity(without(draft, host), keep=True))
            or blocked
        ):
            verdicts[host] = verdict
        else:
            undecided.append(host)
    for number, host in enumerate(undecided):
        verdicts[host] = _searched_verdict(draft, host) if number < _ROUTES_EXPLAINED else _WAITS
    return verdicts


_WAITS = Reason("needed", "other hosts are considered for sleep before it")


def _searched_verdict(draft: Draft, host: int) -> Reason:
    layout = None
    if draft.situation.snapshot.occupants[host]:
        if not draft.need.consolidate:
            return Reason("not-empty", "it is not empty, and this strategy empties no host")
        if isinstance(route := find_route(draft, host), Reason):
            return route
        layout = route.layout
    return _needed(draft.lack(without(draft, host), keep=True, layout=layout)) or _WAITS


def _needed(lack: Reason | None) -> Reason | None:
    """Which of these binds changes with every ripple in demand, so they share a code."""
    return lack and Reason("needed", "it is needed: {lack}", lack=lack)
