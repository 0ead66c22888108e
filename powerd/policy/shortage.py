"""Real shortage, which overrides the waits. It is found from the pool as observed, never from a plan or a strategy."""

from functools import cached_property

import numpy as np

from powerd.cluster.columns import NOWHERE, Floats, Ints, Mask
from powerd.cluster.reasons import Reason
from powerd.cluster.situation import Situation
from powerd.cluster.states import HostState
from powerd.placement.affinity import tied
from powerd.placement.filters import fitting
from powerd.placement.layout import Layout, existing_guest
from powerd.policy import costs, eligibility
from powerd.policy.bookings import with_bookings
from powerd.policy.floor import maintenance_breach, missing_votes
from powerd.policy.need import Need


def present_load(layout: Layout) -> Floats:
    """What each host is asked for right now, after the moves planned so far."""
    situation = layout.situation
    load = np.bincount(layout.destination - NOWHERE, situation.vm_load, len(layout.open) + 1)[1:]
    return load + situation.snapshot.hosts.fixed_cpu


def excess_mib(layout: Layout, counted: Mask) -> Floats:
    """By how much these VMs exceed each host's memory, after the moves planned so far. Huge pages are in row 1."""
    situation, hosts = layout.situation, layout.situation.snapshot.hosts
    sizes: Floats = np.stack([situation.usable_mib - hosts.fixed_mib, hosts.huge_mib])
    return layout.memory_of(counted, layout.destination) - sizes


def overloaded_now(layout: Layout) -> Mask:
    """Running hosts that are above `max_cpu`, and not just for a moment: they are expected to stay there."""
    cores = layout.situation.usable_cores
    expected: Mask = layout.situation.serving & (layout.mean[0] > cores)
    return expected & (present_load(layout) > cores) if np.count_nonzero(expected) else expected


def worst_off(shortfall: Floats, sources: Mask, count: int) -> Mask:
    if np.count_nonzero(sources) <= count:
        return sources.copy()
    worst = np.zeros(len(sources), np.bool_)
    worst[np.argsort(np.where(sources, -shortfall, np.inf), kind="stable")[:count]] = True
    return worst


def gains_by_leaving(layout: Layout, shortfall: Floats, rows: Ints) -> Floats:
    """By how much each VM's host is better off without it."""
    usage, homes = layout.situation.outlook.vms, layout.destination[rows]
    mean, variance = usage.mean.take(rows, axis=1), usage.variance.take(rows, axis=1)
    return shortfall[homes] - layout.shortfall_with(-mean, -variance, homes)


def why_relieve(layout: Layout, host: int, urgent: bool) -> Reason:
    situation = layout.situation
    if urgent:
        text, load = "{host} is asked for {load:cores} and has {cores:n} to give", present_load(layout)[host]
    else:
        text = "{host} may be asked for {load:cores} and has {cores:n} to give"
        load = (layout.mean[:, host] + 2 * np.sqrt(np.abs(layout.variance[:, host]))).max()
    return Reason("relief", text, host=situation.fleet.names[host], load=load, cores=situation.usable_cores[host])


_ROUNDING = 1e-6


class Shortage:
    """What is left of it as hosts are woken, so that it justifies no more wakes than mend it."""

    def __init__(self, situation: Situation) -> None:
        self._situation = situation
        draining = situation.ledger.hosts_in(HostState.DRAINING) & situation.snapshot.hosts.readable
        self._up = situation.staying | draining
        self._for_vms: Mask | None = None

    def count(self, woken: int) -> None:
        record = self._situation.ledger.hosts[woken]
        # A routine retry of a host that failed to wake must not keep a sound one asleep.
        routine = record.state is HostState.QUARANTINED and record.retry_at <= self._situation.now
        if not (routine or record.maintenance):
            self._up[woken], self._for_vms = True, None

    def remedies(self) -> Mask:
        """The hosts whose wake would lessen it."""
        if self._lacks_capacity() or self._holds_up_a_drain():
            return ~self._up
        if self._for_vms is None:
            self._for_vms = self._hosts_for_vms()
        named = np.logical_or.reduce([hosts for hosts, _ in eligibility.must_be_on(self._situation)])
        remedies: Mask = (self._for_vms | named | (missing_votes(self._situation, self._up) > 0)) & ~self._up
        return remedies

    @cached_property
    def _need(self) -> Need:
        """The present demand and what is booked within the lead, without any margin."""
        load, mib = self._situation.load, self._situation.snapshot.demand[2]
        return with_bookings(Need(load, load, mib, mib, Reason("present", "in use")), self._situation)

    def _holds_up_a_drain(self) -> bool:
        """An operator waits for VMs to leave a host, or for the floor to hold without it."""
        situation = self._situation
        return any(
            maintenance_breach(situation, host, self._up, situation.destination)
            or eligibility.may_move(situation, False)[situation.destination == host].any()
            for host, asked in situation.ledger.maintenance.items()
            if not (asked.vacated or asked.stalled)
        )

    def _lacks_capacity(self) -> bool:
        need, up = self._need, self._up
        if need.empty_hosts > np.count_nonzero(up & (self._situation.snapshot.occupants == 0)):
            return True
        shared = np.count_nonzero(up) - need.empty_hosts
        cores, mib = (np.sort(sizes[up])[:shared].sum() for sizes in self._situation.expected_sizes)
        return bool(need.cores > cores + _ROUNDING or need.memory_mib > mib + _ROUNDING)

    @cached_property
    def _layout(self) -> Layout:
        return Layout(self._situation, costs.layout_prices(self._situation))

    @cached_property
    def _movable(self) -> Mask:
        situation, vms = self._situation, self._situation.snapshot.vms
        staying_put = vms.active & (situation.destination == vms.host) & situation.serving[vms.host]
        movable: Mask = staying_put & eligibility.may_move(situation, True) & ~tied(situation, situation.destination)
        return movable

    def _hosts_for_vms(self) -> Mask:
        """Houses on paper the VMs that wait or must leave their host. Gives the hosts that could take the rest."""
        situation, vms = self._situation, self._situation.snapshot.vms
        remedies = np.zeros(len(self._up), np.bool_)
        if not len(vms):
            return remedies
        layout, cores, pages = self._layout, situation.usable_cores, vms.huge.astype(np.int64)
        running = situation.ledger.hosts_in(HostState.ON) | situation.ledger.hosts_in(HostState.DRAINING)
        targets = self._up & (layout.open | ~running)
        cpu, mib = present_load(layout) - cores, excess_mib(layout, vms.active)
        short = (cpu[vms.host] > _ROUNDING) & (situation.vm_load > 0) | (mib[pages, vms.host] > _ROUNDING)
        rows = np.flatnonzero((vms.waiting | self._movable & short) & (layout.destination == vms.host))

        def takers(vm: int) -> Mask | None:
            """None once the VM need not go anywhere."""
            source, load = vms.host[vm], situation.vm_load[vm]
            if source == NOWHERE or mib[pages[vm], source] > _ROUNDING:
                return fitting(layout, existing_guest(situation, vm), urgent=True, before_promises=True)
            if min(load, cpu[source]) <= _ROUNDING:
                return None
            better_alone = (layout.population == 0) & (load + cpu < min(load, cpu[source]) - _ROUNDING)
            has_cpu: Mask = (load + cpu <= 0) | better_alone
            return fitting(layout, existing_guest(situation, vm), urgent=True) & has_cpu

        left = []
        for vm in rows[np.argsort(-vms.memory_mib[rows], kind="stable")].tolist():
            if (hosts := takers(vm)) is None:
                continue
            if not (hosts := hosts & targets).any():
                left.append(vm)
                continue
            guest, target = existing_guest(situation, vm), int(np.where(hosts, layout.free_mib, np.inf).argmin())
            if (source := vms.host[vm]) != NOWHERE:
                cpu[source] -= situation.vm_load[vm]
                mib[pages[vm], source] -= vms.memory_mib[vm]
            cpu[target] += situation.vm_load[vm]
            layout.lift(guest)
            layout.put(guest, target)
        for vm in left:
            if (hosts := takers(vm)) is not None:
                remedies |= hosts
        return remedies
