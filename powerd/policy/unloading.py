"""What the hosts that are short of CPU would gain from one more host."""

from typing import NamedTuple

import numpy as np

from powerd.cluster.columns import Floats, Ints, Mask
from powerd.placement import prices
from powerd.placement.filters import fitting
from powerd.placement.guest import existing_guest
from powerd.placement.layout import Layout
from powerd.policy.pressure import gains_by_leaving, worst_off

_SOURCES = 64


class Relief(NamedTuple):
    layout: Layout
    sources: list[int]
    cores: float
    """The expected shortage that it removes."""


def unload_onto(layout: Layout, host: int, movable: Mask, cost: float) -> Relief | None:
    """What moving VMs to a host that is not up yet would gain, if more than `cost` a step. Unmarks those VMs."""
    situation = layout.situation
    vms, shortfall = situation.snapshot.vms, layout.shortfall()
    allowed = np.array([host not in barred for barred in vms.barred])[vms.kind]
    room = np.where(vms.huge, layout.free_huge_mib[host], layout.free_mib[host])
    candidates = movable & vms.active & allowed & (vms.memory_mib <= room) & (layout.destination == vms.host)
    candidates &= worst_off(shortfall, situation.serving, _SOURCES)[vms.host]
    rows = _worth_unloading(layout, shortfall, np.flatnonzero(candidates), host, cost)
    if not len(rows):
        return None
    trial, moved = layout.fork(), []
    for vm in rows.tolist():
        if fitting(trial, guest := existing_guest(situation, vm), urgent=True)[host]:
            trial.lift(guest)
            trial.put(guest, host)
            moved.append(vm)
    gain = float((shortfall - trial.shortfall()).sum())
    if gain - prices.move_price(situation, vms.memory_mib[moved]).sum() / prices.SWITCH_HORIZON <= cost:
        return None
    movable[moved] = False
    return Relief(trial, list(dict.fromkeys(vms.host[moved].tolist())), gain / layout.core_price)


def _worth_unloading(layout: Layout, shortfall: Floats, rows: Ints, host: int, cost: float) -> Ints:
    """Those of the VMs that gain most for the room they take, for as long as the empty host has room."""
    situation = layout.situation
    vms, usage = situation.snapshot.vms, situation.outlook.vms
    gains, price = gains_by_leaving(layout, shortfall, rows), prices.move_price(situation, vms.memory_mib[rows])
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
