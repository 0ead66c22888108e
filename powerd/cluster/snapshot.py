"""One pool as its platform saw it, in read-only columns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache, cached_property
from itertools import compress, count
from operator import ne
from typing import NamedTuple, Self

import numpy as np

from powerd.cluster.columns import NOWHERE, Floats, Ints, Mask, lock_columns
from powerd.cluster.reasons import Reason
from powerd.cluster.records import Booking
from powerd.cluster.states import VmRef


class Arrival(NamedTuple):
    """A job that became ready to run."""

    cores: float
    total_cores: float
    """What the pool's running and waiting jobs wanted at that moment, this one included."""


class VmState(IntEnum):
    ABSENT = 0  # a free row
    WAITING = 1  # wants to run and has no host yet
    RUNNING = 2
    PAUSED = 3
    SHUT_OFF = 4


class Quorum(NamedTuple):
    """A floor of the platform's own: the hosts in service must have so many votes."""

    name: str
    """Such as "the cluster's quorum"."""
    votes: Mapping[int, int]
    """By row. With one vote each, this is a least number of hosts among a set."""
    least: int
    spares: int = 0
    """It must still hold after so many of the largest voters fail."""
    fewest_spares: int | None = None
    """Set if `spares` is the larger of this and `policy.spare_hosts`, so that a simulation can try another."""


class Hold(NamedTuple):
    """The platform's own reason why nothing in the pool may move or sleep now. Hosts still wake."""

    why: Reason
    allows_moves: bool = False
    """Drains go on, and only their shutdowns wait."""
    is_failure: bool = False
    """It lasts until someone mends its cause."""


class VmGroup(NamedTuple):
    """An affinity rule of the platform's own."""

    together: bool
    """Its VMs stay on one host. Otherwise no two may share one."""
    rows: Ints


@dataclass(frozen=True, eq=False)
class Hosts:
    """A row for each host of the pool, in the configured order. An unreadable host keeps its last figures."""

    names: tuple[str, ...]
    readable: Mask
    """The platform answered for this host in this tick."""
    cores: Floats
    """0 for a host that has never been seen and has no configured size."""
    memory_mib: Floats
    """What VMs may use, after the host's reserve and without its huge pages."""
    huge_mib: Floats
    fixed_cpu: Floats
    """Load that is not a listed VM's and cannot move: jobs, or the host's own work."""
    fixed_mib: Floats
    jobs: Ints
    """Pieces of work other than listed VMs. A host with any is not empty."""
    closed: Mask
    """Someone other than powerd closed it to new work."""
    runs_powerd: Mask
    """The daemon runs on this host, or in one of its VMs. The controller adds the hosts of its standbys."""
    services: tuple[frozenset[str], ...]
    """Its active storage pools and networks, which must be back before a woken host is ready."""
    problems: Mapping[int, str] = field(default_factory=dict)
    """Why a host is unreadable."""
    resting: frozenset[int] = frozenset()
    """Hosts that the platform itself holds powered down. That hands them to powerd."""
    waking: frozenset[int] = frozenset()
    """Hosts that the platform itself is powering up."""
    keep_on: Mapping[int, Reason] = field(default_factory=dict)
    """Hosts that must stay on even if they are empty, such as storage servers, with the cause."""
    quorums: tuple[Quorum, ...] = ()
    hold: Hold | None = None
    out_of_service: Mapping[int, Reason] = field(default_factory=dict)
    """Why the platform gives a host no work, for one that it can say more of than `closed`."""

    @classmethod
    def idle(cls, names: tuple[str, ...], cores: Floats, memory_mib: Floats) -> Self:
        """Hosts of these sizes that answer, and have nothing on them."""
        zero, no, no_jobs = np.zeros(len(names)), np.zeros(len(names), np.bool_), np.zeros(len(names), np.int64)
        return cls(names, ~no, cores, memory_mib, zero, zero, zero, no_jobs, no, no, (frozenset(),) * len(names))

    def __post_init__(self) -> None:
        lock_columns(self)

    def __len__(self) -> int:
        return len(self.names)


@dataclass(frozen=True, eq=False)
class Vms:
    """A row for each VM. It keeps its row while it exists; a row that is ABSENT may later go to another VM.

    VMs of an unreadable host stay listed with their last figures. `ids` and `names` are the same objects from
    one snapshot to the next for as long as they do not change.
    """

    ids: tuple[str, ...]
    names: tuple[str, ...]
    state: Ints
    host: Ints
    """NOWHERE while ABSENT or WAITING."""
    vcpus: Floats
    memory_mib: Floats
    """As configured, not as resident."""
    huge: Mask
    """Its memory comes from huge pages."""
    cpu: Floats
    """Cores in use plus cores waited for; 0 unless it is RUNNING or WAITING. Always finite."""
    autostart: Mask
    kind: Ints
    """VMs of one kind can run on the same hosts: the row of `barred` that applies."""
    barred: tuple[Mapping[int, Reason], ...] = ({},)
    """For each kind, the hosts that cannot take it and why: CPU model, storage, networks, a name in use."""
    blockers: Mapping[int, Reason] = field(default_factory=dict)
    """The VMs that cannot leave their host at all, with the cause."""
    incoming: Mapping[int, int] = field(default_factory=dict)
    """The other host on which a VM is also active, because it is migrating there."""
    copies: Mapping[int, tuple[int, ...]] = field(default_factory=dict)
    """Further hosts on which a VM is defined and shut off. Such a host is not empty."""
    real_host: Ints | None = None
    """In dry-run, where `host` is the simulated placement."""
    resident_mib: Floats | None = None
    """The host memory that each VM really holds, NaN where unknown. It is recorded, and decides nothing."""
    groups: tuple[VmGroup, ...] = ()
    stopped: frozenset[int] = frozenset()
    """Shut-off VMs that are known to have been shut down or destroyed since their host last booted."""

    def __post_init__(self) -> None:
        lock_columns(self)

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def row_of(self) -> dict[str, int]:
        return {self.ids[row]: row for row in np.flatnonzero(self.state != VmState.ABSENT).tolist()}

    @cached_property
    def active(self) -> Mask:
        """Holding memory on a host."""
        return np.asarray((self.state == VmState.RUNNING.value) | (self.state == VmState.PAUSED.value))

    @cached_property
    def waiting(self) -> Mask:
        return np.asarray(self.state == VmState.WAITING.value)

    @property
    def really_on(self) -> Ints:
        """Each VM's real host, in either mode."""
        return self.host if self.real_host is None else self.real_host

    def active_on(self, host: int, really: bool = False) -> tuple[VmRef, ...]:
        """`really` looks past the placement of a dry-run."""
        if not self.ids:
            return ()
        rows = np.flatnonzero(self.active & ((self.really_on if really else self.host) == host)).tolist()
        return tuple(VmRef(self.ids[row], self.names[row]) for row in rows)


def rows_among(before: tuple[str, ...], ids: tuple[str, ...]) -> Ints:
    """The row that each id had, or NOWHERE. Most keep theirs, so only the others are looked up."""
    differing = list(compress(count(), map(ne, before, ids)))
    known = {before[row]: row for row in (*differing, *range(len(ids), len(before)))}
    changed, rows = [*differing, *range(len(before), len(ids))], np.arange(len(ids))
    rows[changed] = [known.get(ids[row], NOWHERE) for row in changed]
    return rows


@cache
def no_vms() -> Vms:
    ints, floats, mask = np.zeros(0, np.int64), np.zeros(0), np.zeros(0, np.bool_)
    return Vms((), (), ints, ints, floats, floats, mask, floats, mask, ints)


@dataclass(frozen=True, eq=False)
class Snapshot:
    time: float
    hosts: Hosts
    vms: Vms = field(default_factory=no_vms)
    divisible_cpu: float = 0.0
    """Demand that spreads freely over the serving hosts, as in a trace of totals."""
    divisible_mib: float = 0.0
    bookings: tuple[Booking, ...] = ()
    """Work that the platform knows is coming, such as queued jobs."""
    arrivals: tuple[Arrival, ...] = ()
    """Jobs submitted to a batch scheduler since the last snapshot."""
    measured: bool = True
    """False while CPU figures are placeholders, as on a first read of counters. No sample is recorded then."""

    def per_host(self, values: Floats | Mask) -> Floats:
        """Sums a VM column by host."""
        return np.bincount(self.vms.host - NOWHERE, values, len(self.hosts) + 1)[1:].astype(np.float64, copy=False)

    @cached_property
    def host_cpu(self) -> Floats:
        """Demand on each host, without divisible load."""
        return self.hosts.fixed_cpu + self.per_host(self.vms.cpu) if len(self.vms) else self.hosts.fixed_cpu

    @cached_property
    def host_mib(self) -> Floats:
        """Memory in use on each host, huge pages included."""
        if not len(self.vms):
            return self.hosts.fixed_mib
        return self.hosts.fixed_mib + self.per_host(self.vms.memory_mib * self.vms.active)

    @cached_property
    def occupants(self) -> Ints:
        """How many VMs, in any state, and jobs each host has. Only a host with none is empty."""
        if not len(self.vms):
            return self.hosts.jobs
        counts = self.hosts.jobs + np.bincount(self.vms.host - NOWHERE, minlength=len(self.hosts) + 1)[1:]
        for host in (*self.vms.incoming.values(), *(host for hosts in self.vms.copies.values() for host in hosts)):
            counts[host] += 1
        return counts

    @cached_property
    def demand(self) -> tuple[float, float, float]:
        """The pool's total CPU, allocated vCPUs and memory. Waiting VMs and those of unreadable hosts count."""
        cpu = self.divisible_cpu + float(self.hosts.fixed_cpu.sum())
        mib = self.divisible_mib + float(self.hosts.fixed_mib.sum())
        if not len(self.vms):
            return cpu, cpu, mib
        counted = self.vms.active | self.vms.waiting
        vms = self.vms
        return cpu + float(vms.cpu.sum()), cpu + float(vms.vcpus @ counted), mib + float(vms.memory_mib @ counted)
