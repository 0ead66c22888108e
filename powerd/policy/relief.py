"""Moves that lower the expected shortage of CPU by more than they cost."""

from typing import NamedTuple

import numpy as np

from powerd.cluster.actions import Move
from powerd.cluster.columns import NOWHERE, Floats, Ints, Mask
from powerd.cluster.reasons import Reason
from powerd.placement import prices
from powerd.placement.filters import fitting
from powerd.placement.guest import existing_guest
from powerd.placement.layout import Layout
from powerd.placement.ranking import choose
from powerd.policy import rules
from powerd.policy.draft import Draft

# These bound the search, so that a plan takes time in proportion to the pool.
_SOURCES = 16
_VMS_WEIGHED = 24
_TARGETS = 96
_MOST_MOVES = 48


class Relief(NamedTuple):
    layout: Layout
    sources: list[int]
    cores: float
    """The expected shortage that it removes."""


def relieve(draft: Draft) -> None:
    """Takes the move that gains most, for as long as one pays."""
    situation, layout = draft.situation, draft.layout
    vms = situation.snapshot.vms
    sources = situation.serving & (layout.shortfall() * prices.MOVE_HORIZON > prices.LEAST_MOVE_PRICE)
    if not sources.any() or not (moves_left := min(_MOST_MOVES, rules.free_slots(situation).migrations)):
        return
    short = overloaded_now(layout)
    movable = (draft.movable_in_shortage & short[vms.host]) | draft.movable if short.any() else draft.movable
    movable = movable & (layout.destination == vms.host)
    while moves_left and sources.any():
        shortfall = layout.shortfall()
        worst = _worst(shortfall, sources)
        if not (found := _best_move(layout, shortfall, movable & worst[vms.host])):
            # Hosts that are better off will find no more, but one that is short now gets its turn.
            sources &= short & ~worst
            continue
        vm, limit = found
        movable[vm] = False
        if move := _move(draft, vm, limit, bool(short[vms.host[vm]])):
            draft.actions.append(move)
            moves_left -= 1


def overloaded_now(layout: Layout) -> Mask:
    """Running hosts that are still above `max_cpu` after the moves planned so far."""
    situation = layout.situation
    load = np.bincount(layout.destination - NOWHERE, situation.vm_load, len(layout.open) + 1)[1:]
    return situation.serving & (load + situation.snapshot.hosts.fixed_cpu > situation.usable_cores)


def unload_onto(layout: Layout, host: int, movable: Mask, cost: float) -> Relief | None:
    """What moving VMs to a host that is not up yet would gain, if more than `cost` a step. Unmarks those VMs."""
    situation = layout.situation
    vms, shortfall = situation.snapshot.vms, layout.shortfall()
    allowed = np.array([host not in barred for barred in vms.barred])[vms.kind]
    room = np.where(vms.huge, layout.free_huge_mib[host], layout.free_mib[host])
    candidates = movable & vms.active & allowed & (vms.memory_mib <= room) & (layout.destination == vms.host)
    rows = _worth_unloading(
        layout, shortfall, np.flatnonzero(candidates & _worst(shortfall, situation.serving, 4)[vms.host]), host, cost
    )
    if not len(rows):
        return None
    trial, moved = layout.fork(), []
    for vm in rows.tolist():
        if fitting(trial, guest := existing_guest(situation, vm), urgent=True)[host]:
            trial.lift(guest)
            trial.put(guest, host)
            moved.append(vm)
    gain = float((shortfall - trial.shortfall()).sum())
    if gain - prices.move_price(vms.memory_mib[moved]).sum() / prices.SWITCH_HORIZON <= cost:
        return None
    movable[moved] = False
    return Relief(trial, list(dict.fromkeys(vms.host[moved].tolist())), gain / layout.core_price)


def _worth_unloading(layout: Layout, shortfall: Floats, rows: Ints, host: int, cost: float) -> Ints:
    """Those of the VMs that gain most for the room they take, for as long as the empty host has room."""
    situation = layout.situation
    vms, usage = situation.snapshot.vms, situation.outlook.vms
    gains, price = _gains(layout, shortfall, rows), prices.move_price(vms.memory_mib[rows])
    paying = gains * prices.MOVE_HORIZON > price
    rows, gains, price = rows[paying], gains[paying], price[paying]
    if gains.sum() <= cost:
        return rows[:0]
    # A VM gains less once others have left its host, so take each host's VMs in turn.
    order = np.lexsort((-gains / price, vms.host[rows]))
    rows, price = rows[order], price[order]
    homes = vms.host[rows]
    first = np.searchsorted(homes, homes)
    loads = np.array([usage.mean[:, rows], usage.variance[:, rows]])
    before = loads.cumsum(axis=2) - loads
    before -= before[:, :, first]
    gains = layout.shortfall_with(*-before, homes) - layout.shortfall_with(*-(before + loads), homes)
    paying = np.flatnonzero(gains * prices.MOVE_HORIZON > price)
    net = gains - price / prices.SWITCH_HORIZON
    size = (usage.chance @ (loads[0] + np.sqrt(loads[1])))[paying] + 1e-9
    order = paying[np.argsort(-net[paying] / size, kind="stable")]
    totals = net[order].cumsum() - layout.shortfall_with(*loads[:, :, order].cumsum(axis=2), np.full(len(order), host))
    return rows[order[: totals.argmax() + 1]] if totals.max(initial=0) > cost else rows[:0]


def _worst(shortfall: Floats, sources: Mask, times: int = 1) -> Mask:
    if np.count_nonzero(sources) <= times * _SOURCES:
        return sources.copy()
    worst = np.zeros(len(sources), np.bool_)
    worst[np.argsort(np.where(sources, -shortfall, np.inf), kind="stable")[: times * _SOURCES]] = True
    return worst


def _gains(layout: Layout, shortfall: Floats, rows: Ints) -> Floats:
    """By how much each VM's host is better off without it."""
    usage, homes = layout.situation.outlook.vms, layout.destination[rows]
    mean, variance = usage.mean.take(rows, axis=1), usage.variance.take(rows, axis=1)
    return shortfall[homes] - layout.shortfall_with(-mean, -variance, homes)


def _best_move(layout: Layout, shortfall: Floats, candidates: Mask) -> tuple[int, float] | None:
    """A VM, and the most that it may add to its target's shortfall for the move to pay."""
    situation = layout.situation
    vms, usage = situation.snapshot.vms, situation.outlook.vms
    rows = np.flatnonzero(candidates)
    limits = _gains(layout, shortfall, rows) - prices.move_price(vms.memory_mib[rows]) / prices.MOVE_HORIZON
    paying = np.flatnonzero(limits > 0)
    if not len(paying) or not len(targets := np.flatnonzero(layout.open)):
        return None
    if len(paying) > _VMS_WEIGHED:
        # The VMs that gain most are the hardest to house, so smaller ones are weighed too.
        spread = np.geomspace(1, len(paying), _VMS_WEIGHED).astype(np.int64) - 1
        spread = np.maximum(spread, np.arange(_VMS_WEIGHED))
        paying = paying[np.argsort(-limits[paying], kind="stable")[spread]]
    rows, limits = rows[paying], limits[paying]
    if len(targets) > _TARGETS:
        room = (situation.usable_cores - layout.cpu()) * (layout.free_mib >= np.median(vms.memory_mib[rows]))
        targets = targets[np.argpartition(-room[targets], _TARGETS)[:_TARGETS]]
    added = layout.added_shortfall(usage.mean.T[rows], usage.variance.T[rows], targets)
    free = np.where(vms.huge[rows, None], layout.free_huge_mib[targets], layout.free_mib[targets])
    added[(vms.memory_mib[rows, None] > free) | (vms.host[rows, None] == targets)] = np.inf
    net = limits - added.min(axis=1)
    best = net.argmax()
    return (int(rows[best]), float(limits[best])) if net[best] > 0 else None


def _move(draft: Draft, vm: int, limit: float, urgent: bool) -> Move | None:
    situation, layout = draft.situation, draft.layout
    guest, source = existing_guest(situation, vm), int(layout.destination[vm])
    allowed = layout.open & fitting(layout, guest, urgent=urgent)
    allowed[source] = False
    hosts = np.flatnonzero(allowed)
    hosts = hosts[layout.added_shortfall(guest.mean, guest.variance, hosts) < limit]
    if (target := choose(layout, guest, draft.plugins.scorers, hosts, safe=False)) is None:
        return None
    if urgent:
        text, load = "{host} is asked for {load:n} cores and has {cores:n} to give", situation.snapshot.host_cpu[source]
        if situation.settings.forecast.follow == "vcpus":
            load = layout.mean[0, source]
    else:
        text = "{host} may be asked for {load:n} cores and has {cores:n} to give"
        load = (layout.mean[:, source] + 2 * np.sqrt(np.abs(layout.variance[:, source]))).max()
    reason = Reason("relief", text, host=situation.fleet.names[source], load=load, cores=situation.usable_cores[source])
    layout.lift(guest)
    layout.put(guest, target)
    return Move(vm, target, reason, urgent)
