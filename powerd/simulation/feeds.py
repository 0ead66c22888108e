"""Turns a trace's rows into snapshots for the simulated cluster."""

from collections.abc import Iterator, Sequence

import numpy as np

from powerd.cluster.columns import NOWHERE, Floats
from powerd.cluster.snapshot import Hosts, Snapshot, Vms, VmState, no_vms
from powerd.errors import BadInputError
from powerd.files.demand import TotalsTrace, VmTrace
from powerd.settings.hosts import HostSettings
from powerd.settings.root import Settings


def idle_hosts(hosts: Sequence[HostSettings], needs_memory: bool) -> Hosts:
    for host in hosts:
        if host.cores is None or (needs_memory and host.memory_mib is None):
            missing = "cores" if host.cores is None else "memory_mib"
            raise BadInputError(f"host {host.name} has no {missing}, and the daemon has not seen it yet; set it")
    nothing, none = np.zeros(len(hosts)), np.zeros(len(hosts), np.bool_)
    return Hosts(
        names=tuple(host.name for host in hosts),
        readable=~none,
        cores=np.array([host.cores for host in hosts], np.float64),
        memory_mib=np.array([host.usable_mib(0) for host in hosts], np.float64),
        huge_mib=nothing,
        fixed_cpu=nothing,
        fixed_mib=nothing,
        jobs=np.zeros(len(hosts), np.int64),
        closed=none,
        runs_powerd=none,
        services=(frozenset(),) * len(hosts),
    )


def rows(trace: TotalsTrace | VmTrace, hosts: Hosts, settings: Settings) -> Iterator[Snapshot]:
    if settings.forecast.follow == "vcpus" and trace.vcpus is None:
        raise BadInputError("forecast.follow is vcpus, and the trace has no column of vCPUs")
    return _vm_rows(trace, hosts) if isinstance(trace, VmTrace) else _total_rows(trace, hosts, settings)


def _total_rows(trace: TotalsTrace, hosts: Hosts, settings: Settings) -> Iterator[Snapshot]:
    vms, follows_vcpus = no_vms(), settings.forecast.follow == "vcpus"
    load = trace.vcpus if follows_vcpus and trace.vcpus is not None else trace.cpu
    memory = np.zeros(len(load)) if trace.memory_mib is None else trace.memory_mib
    for time, cpu, mib in zip(trace.times.tolist(), _held(load).tolist(), _held(memory).tolist(), strict=True):
        yield Snapshot(time, hosts, vms, cpu, mib)


def _held(figures: Floats) -> Floats:
    """An unknown figure is the last known one."""
    last_known = np.maximum.accumulate(np.where(np.isnan(figures), 0, np.arange(len(figures))))
    held: Floats = np.nan_to_num(figures[last_known])
    return held


def _vm_rows(trace: VmTrace, hosts: Hosts) -> Iterator[Snapshot]:
    """Lists only the VMs seen so far, so that not even the length of a column depends on the future."""
    count, vms = 0, no_vms()
    for row, time in enumerate(trace.times.tolist()):
        running = ~np.isnan(trace.cpu[row])
        if running[count:].any():
            count = int(running.nonzero()[0][-1]) + 1
            names, no, zero = trace.names[:count], np.zeros(count, np.bool_), np.zeros(count, np.int64)
            vms = Vms(names, names, zero, zero + NOWHERE, vms.cpu, vms.cpu, no, vms.cpu, no, zero)
        running = running[:count]
        cpu = np.fmax(trace.cpu[row, :count], 0)
        vcpus = np.maximum(np.ceil(cpu), running) if trace.vcpus is None else np.fmax(trace.vcpus[row, :count], 0)
        memory = np.zeros(count) if trace.memory_mib is None else np.fmax(trace.memory_mib[row, :count], 0)
        state = running * VmState.WAITING.value
        vms = Vms(vms.ids, vms.names, state, vms.host, vcpus, memory, vms.huge, cpu, vms.autostart, vms.kind)
        yield Snapshot(time, hosts, vms)
