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
_MOST_DISPLACED = 4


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
    while moves_left > 0 and sources.any():
        shortfall = draft.layout.shortfall()
        worst = _worst(shortfall, sources)
        options = _options(draft.layout, shortfall, movable & worst[vms.host])
        moves: list[Move] = []
        for option in options:
            urgent = bool(short[vms.host[option.vm]])
            if option.fits:
                moves = _move(draft, option, urgent)
                movable[option.vm] = False
            elif moves := _exchange(draft, option, movable & draft.movable, urgent, options[-1].net * options[-1].fits):
                break
        if not moves and not (options and options[-1].fits):
            # Hosts that are better off will find no more, but one that is short now gets its turn.
            sources &= short & ~worst
        movable[[move.vm for move in moves]] = False
        draft.actions += moves
        moves_left -= len(moves)


def present_load(layout: Layout) -> Floats:
    """What each host is asked for right now, after the moves planned so far."""
    situation = layout.situation
    load = np.bincount(layout.destination - NOWHERE, situation.vm_load, len(layout.open) + 1)[1:]
    return load + situation.snapshot.hosts.fixed_cpu


def overloaded_now(layout: Layout) -> Mask:
    return layout.situation.serving & (present_load(layout) > layout.situation.usable_cores)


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


class _Option(NamedTuple):
    vm: int
    target: int
    limit: float
    """The most that it may add to its target's shortfall for the move to pay."""
    net: float
    fits: bool
    """The target has the memory free."""


def _options(layout: Layout, shortfall: Floats, candidates: Mask) -> list[_Option]:
    """The best move for which memory is free and, if it is far better, the best for which it is not."""
    situation = layout.situation
    vms, usage = situation.snapshot.vms, situation.outlook.vms
    rows = np.flatnonzero(candidates)
    limits = _gains(layout, shortfall, rows) - prices.move_price(vms.memory_mib[rows]) / prices.MOVE_HORIZON
    paying = np.flatnonzero(limits > 0)
    if not len(paying) or not len(targets := np.flatnonzero(layout.open)):
        return []
    if len(paying) > _VMS_WEIGHED:
        # The VMs that gain most are the hardest to house, so smaller ones are weighed too.
        spread = np.geomspace(1, len(paying), _VMS_WEIGHED).astype(np.int64) - 1
        spread = np.maximum(spread, np.arange(_VMS_WEIGHED))
        paying = paying[np.argsort(-limits[paying], kind="stable")[spread]]
    rows, limits = rows[paying], limits[paying]
    if len(targets) > _TARGETS:
        room = (situation.usable_cores - layout.cpu()) * (layout.free_mib >= np.median(vms.memory_mib[rows]))
        targets = targets[np.argpartition(-room[targets], _TARGETS)[:_TARGETS]]
    net = limits[:, None] - layout.added_shortfall(usage.mean.T[rows], usage.variance.T[rows], targets)
    net[vms.host[rows, None] == targets] = 0
    free = np.where(vms.huge[rows, None], layout.free_huge_mib[targets], layout.free_mib[targets])
    fits = vms.memory_mib[rows, None] <= free
    options: list[_Option] = []
    least = 0.0
    for possible in (fits, ~fits & ~vms.huge[rows, None]):
        row, column = divmod(int((net * possible).argmax()), len(targets))
        if possible[row, column] and (gain := float(net[row, column])) > least:
            options.append(_Option(int(rows[row]), int(targets[column]), limits[row], gain, possible is fits))
            least = gain + prices.LEAST_MOVE_PRICE / prices.MOVE_HORIZON
        least = max(least, prices.LEAST_MOVE_PRICE / prices.MOVE_HORIZON)
    return options[::-1]


def _exchange(draft: Draft, option: _Option, movable: Mask, urgent: bool, to_beat: float) -> list[Move]:
    """Makes room on a host that has CPU to spare and no memory, by first moving quiet VMs off it."""
    situation, layout, host = draft.situation, draft.layout, option.target
    vms, usage = situation.snapshot.vms, situation.outlook.vms
    guest, trial = existing_guest(situation, option.vm), layout.fork()
    here = vms.active & ~vms.huge & (vms.host == host)
    leaving = float(vms.memory_mib @ (here & (layout.destination != host)))
    missing = guest.memory_mib - layout.free_mib[host] - leaving
    reason = _why(layout, int(vms.host[option.vm]), urgent)
    trial.lift(guest)
    trial.open[host] = False
    rows = np.flatnonzero(here & movable)
    burden = prices.move_price(vms.memory_mib[rows]) / prices.MOVE_HORIZON
    burden = (
        burden + layout.added_shortfall(usage.mean.T[rows], usage.variance.T[rows], vms.host[[option.vm]])[:, 0] / 4
    )
    moves: list[Move] = []
    while missing > 0:
        size = vms.memory_mib[rows]
        freed = np.minimum(size, missing) * (size <= trial.free_mib.max(where=trial.open, initial=0))
        if len(moves) == _MOST_DISPLACED or freed.max(initial=0) * (_MOST_DISPLACED - len(moves)) < missing:
            return []
        index = int((freed / burden).argmax())
        quiet = existing_guest(situation, int(rows[index]))
        rows, burden = np.delete(rows, index), np.delete(burden, index)
        hosts = np.flatnonzero(trial.open & fitting(trial, quiet, urgent=urgent))
        if (target := choose(trial, quiet, draft.plugins.scorers, hosts, safe=False)) is None:
            return []
        trial.lift(quiet)
        trial.put(quiet, target)
        why = Reason("make-room", "to make room for {vm}, as {why}", vm=guest.name, why=reason)
        moves.append(Move(quiet.rows[0], target, why))
        missing, leaving = missing - quiet.memory_mib, leaving + quiet.memory_mib
    trial.free_mib[host] += leaving
    if not fitting(trial, guest, urgent=urgent)[host]:
        return []
    trial.free_mib[host] -= leaving
    trial.put(guest, host)
    trial.open[host] = True
    moves.append(Move(option.vm, host, reason, urgent))
    price = prices.move_price(vms.memory_mib[[move.vm for move in moves]]).sum() / prices.MOVE_HORIZON
    if (layout.shortfall() - trial.shortfall()).sum() - price <= to_beat:
        return []
    draft.layout = trial
    return moves


def _move(draft: Draft, option: _Option, urgent: bool) -> list[Move]:
    layout, guest = draft.layout, existing_guest(draft.situation, option.vm)
    source = int(layout.destination[option.vm])
    allowed = layout.open & fitting(layout, guest, urgent=urgent)
    allowed[source] = False
    hosts = np.flatnonzero(allowed)
    hosts = hosts[layout.added_shortfall(guest.mean, guest.variance, hosts) < option.limit]
    if (target := choose(layout, guest, draft.plugins.scorers, hosts, safe=False)) is None:
        return []
    reason = _why(layout, source, urgent)
    layout.lift(guest)
    layout.put(guest, target)
    return [Move(option.vm, target, reason, urgent)]


def _why(layout: Layout, host: int, urgent: bool) -> Reason:
    situation = layout.situation
    if urgent:
        text, load = "{host} is asked for {load:n} cores and has {cores:n} to give", present_load(layout)[host]
    else:
        text = "{host} may be asked for {load:n} cores and has {cores:n} to give"
        load = (layout.mean[:, host] + 2 * np.sqrt(np.abs(layout.variance[:, host]))).max()
    return Reason("relief", text, host=situation.fleet.names[host], load=load, cores=situation.usable_cores[host])
