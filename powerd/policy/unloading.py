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
    homes, mean, variance = vms.host[rows], usage.mean[:, rows], usage.variance[:, rows]
    gone_mean, gone_variance = _earlier_on_host(mean, homes), _earlier_on_host(variance, homes)
    gains = layout.shortfall_with(-gone_mean, -gone_variance, homes)
    gains -= layout.shortfall_with(-gone_mean - mean, -gone_variance - variance, homes)
    net = gains - price / prices.SWITCH_HORIZON
    order = np.argsort(-net / (usage.chance @ (mean + np.sqrt(variance)) + 1e-9), kind="stable")
    order = order[(gains * prices.MOVE_HORIZON > price)[order]]
    filling = mean[:, order].cumsum(axis=1), variance[:, order].cumsum(axis=1)
    totals = net[order].cumsum() - layout.shortfall_with(*filling, np.full(len(order), host))
    return rows[order[: totals.argmax() + 1]] if totals.max(initial=0) > cost else rows[:0]


def _earlier_on_host(loads: Floats, homes: Ints) -> Floats:
    """For each column, the sum of those before it that have the same host. `homes` is sorted."""
    earlier: Floats = loads.cumsum(axis=1) - loads
    earlier -= earlier[:, homes.searchsorted(homes)]
    return earlier
