"""The hosts and worker VMs that tasks can be planned on, from what the daemon last published."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from math import inf
from typing import NamedTuple

from powerd.cluster.status import HostStatus, PoolStatus, VmStatus
from powerd.errors import BadInputError
from powerd.jobs.model import Node
from powerd.settings.hosts import HostSettings
from powerd.settings.root import Settings
from powerd.spelling import suggest

_UP = ("on", "draining")


class Machine(NamedTuple):
    """A host or a worker VM."""

    node: Node
    """Its `available` is the epoch time at which it can be up."""
    pool: str
    is_worker: bool = False
    used_cores: float = 0.0
    """By VMs or jobs that are on it now."""


class Site(NamedTuple):
    machines: tuple[Machine, ...]
    """Smallest first, so that a task takes no larger node than it must."""
    resources: tuple[str, ...]
    left_out: Mapping[str, str]
    """The hosts and workers that cannot be counted on, with their state."""


def survey(
    settings: Settings, statuses: Sequence[PoolStatus], inventories: Mapping[str, Sequence[VmStatus]], now: float
) -> Site:
    """A host that the daemon has not seen counts as asleep, if its cores are configured."""
    resources = _resources(settings)
    published = {host.name: host for status in statuses for host in status.hosts}
    machines, left_out = {}, {}
    for machine, state in _hosts(settings, published, now):
        if machine.node.cores > 0 and machine.node.available < inf:
            machines[machine.node.name] = machine
        else:
            left_out[machine.node.name] = state
    vms = {vm.name: vm for pool in settings.pool_names for vm in inventories.get(pool, ())}
    for worker in settings.jobs.workers:
        vm = vms.get(worker.name)
        host = machines.get(vm.shadow_host or vm.host or "") if vm else None
        if vm is None or host is None or host.is_worker:
            left_out[worker.name] = "its host is not available" if vm else "no such VM has been seen"
            continue
        boot = {"running": 0.0, "paused": settings.interval}.get(vm.state, settings.interval + worker.boot_time)
        speed = _performance(settings, worker.name, worker.resource, default=host.node.performance)
        node = Node(worker.name, worker.resource, vm.vcpus, host.node.available + boot, None, boot > 0, speed)
        machines[worker.name] = Machine(node, host.pool, is_worker=True)
    return Site(tuple(sorted(machines.values(), key=lambda machine: machine.node.cores)), resources, left_out)


def _hosts(settings: Settings, published: Mapping[str, HostStatus], now: float) -> Iterator[tuple[Machine, str]]:
    asleep_in_rack: Counter[str] = Counter()
    for host in settings.hosts:
        status = published.get(host.name)
        waves = 1
        if host.rack and (status is None or status.state in ("asleep", "stopping")):
            waves += asleep_in_rack[host.rack] // settings.limits.boots_per_rack
            asleep_in_rack[host.rack] += 1
        node = Node(
            host.name,
            host.pool,
            status.cores if status else host.cores or 0,
            _up_at(host, status, now, waves, settings.interval),
            asleep=status is None or status.state not in (*_UP, "booting"),
            performance=_performance(settings, host.name, host.pool),
        )
        used = status.cpu if status and status.vms else 0.0
        yield Machine(node, host.pool, used_cores=used), status.state if status and node.cores else "size unknown"


def _up_at(host: HostSettings, status: HostStatus | None, now: float, waves: int, tick: float) -> float:
    """Infinite for a host that powerd will not wake. A boot is asked for, and seen to end, only at a tick."""
    if status is None:
        return now + tick + waves * (host.boot_time + tick)
    if status.state in _UP:
        return now
    if status.state == "booting":
        return max(now, status.since + status.boot_seconds) + tick
    off_at = {"asleep": now, "stopping": status.since + host.shutdown_seconds + tick}.get(status.state, inf)
    return max(now, off_at, status.paused_until or 0.0) + tick + waves * (status.boot_seconds + tick)


def _performance(settings: Settings, name: str, resource: str, default: float = 1.0) -> float:
    return settings.jobs.performance.get(name, settings.jobs.performance.get(resource, default))


def _resources(settings: Settings) -> tuple[str, ...]:
    """Pools and groups of workers. Also checks the names in the `jobs` section against them."""
    jobs, hosts, pools = settings.jobs, {host.name for host in settings.hosts}, settings.pool_names
    for worker in jobs.workers:
        if worker.name in hosts or worker.resource in pools:
            raise BadInputError(f"jobs.workers: {worker.name!r} has the name of a host, or its group that of a pool")
    resources = (*pools, *dict.fromkeys(worker.resource for worker in jobs.workers))
    everything = {*resources, *hosts, *(worker.name for worker in jobs.workers)}
    for key, names, known in (("performance", jobs.performance, everything), ("latency", jobs.latency, resources)):
        for name in names:
            if name not in known:
                raise BadInputError(f"jobs.{key}: nothing is called {name!r}; {suggest(name, known)}")
    return resources
