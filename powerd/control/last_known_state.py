"""Fills in what a platform cannot know about the hosts that it cannot read."""

from collections.abc import Mapping, Set
from dataclasses import replace

import numpy as np

from powerd.cluster.columns import Floats
from powerd.cluster.ledger import Ledger
from powerd.cluster.snapshot import Hosts, Snapshot, VmState
from powerd.cluster.states import HostState
from powerd.cluster.status import PoolStatus

Loads = Mapping[int, tuple[float, float]]
"""CPU and memory in use, by the host's row."""


def stored_loads(status: PoolStatus | None, row_of: Mapping[str, int]) -> Loads:
    hosts = status.hosts if status else ()
    return {row_of[h.name]: (h.cpu, h.used_mib) for h in hosts if h.name in row_of and (h.cpu or h.used_mib)}


def unread(names: tuple[str, ...], last: Snapshot | None, problem: str, now: float) -> Snapshot:
    """In place of a read that failed as a whole."""
    zero, no = np.zeros(len(names)), np.zeros(len(names), np.bool_)
    last = last or Snapshot(now, Hosts.idle(names, zero, zero))
    problems = dict.fromkeys(range(len(names)), problem)
    hosts = replace(last.hosts, readable=no, problems=problems, resting=frozenset(), waking=frozenset())
    return replace(last, time=now, hosts=hosts, arrivals=(), measured=False)


def with_standbys(snapshot: Snapshot, standby_hosts: Set[str]) -> Snapshot:
    if not standby_hosts:
        return snapshot
    runs_powerd = snapshot.hosts.runs_powerd | np.isin(snapshot.hosts.names, list(standby_hosts))
    return replace(snapshot, hosts=replace(snapshot.hosts, runs_powerd=runs_powerd))


def complete(snapshot: Snapshot, ledger: Ledger, unseen: Loads) -> Snapshot:
    """`unseen` holds the last known load of hosts that have not answered since the daemon started."""
    if snapshot.hosts.readable.all():
        return snapshot
    return _without_dead_load(_with_stored_load(_with_stored_sizes(snapshot, ledger), unseen), ledger)


def _with_stored_sizes(snapshot: Snapshot, ledger: Ledger) -> Snapshot:
    hosts = snapshot.hosts
    if hosts.cores.all() and (hosts.memory_mib.all() or not ledger.column("memory_mib").any()):
        return snapshot

    def stored(name: str) -> Floats:
        return np.where(hosts.readable | (getattr(hosts, name) > 0), getattr(hosts, name), ledger.column(name))

    sized = replace(hosts, cores=stored("cores"), memory_mib=stored("memory_mib"), huge_mib=stored("huge_mib"))
    return replace(snapshot, hosts=sized)


def _with_stored_load(snapshot: Snapshot, unseen: Loads) -> Snapshot:
    if not unseen:
        return snapshot
    hosts = snapshot.hosts
    cpu, mib = np.array([unseen.get(row, (0.0, 0.0)) for row in range(len(hosts.names))]).T
    # The platform may remember some of it by itself.
    cpu, mib = np.maximum(cpu - snapshot.host_cpu, 0), np.maximum(mib - snapshot.host_mib, 0)
    return replace(snapshot, hosts=replace(hosts, fixed_cpu=hosts.fixed_cpu + cpu, fixed_mib=hosts.fixed_mib + mib))


def _without_dead_load(snapshot: Snapshot, ledger: Ledger) -> Snapshot:
    """A host that is known to be off, or was drained, runs nothing, whatever is remembered of it."""
    hosts, vms = snapshot.hosts, snapshot.vms
    if not len(vms) and not hosts.fixed_cpu.any():
        return snapshot
    off = (ledger.hosts_in(HostState.OFF) | ledger.hosts_in(HostState.ASLEEP) | ledger.vacated) & ~hosts.readable
    dead = off[vms.host] & vms.active
    if not dead.any() and not (hosts.fixed_cpu + hosts.fixed_mib)[off].any():
        return snapshot
    return replace(
        snapshot,
        hosts=replace(hosts, fixed_cpu=hosts.fixed_cpu * ~off, fixed_mib=hosts.fixed_mib * ~off),
        vms=replace(vms, state=np.where(dead, VmState.SHUT_OFF.value, vms.state), cpu=vms.cpu * ~dead),
    )
