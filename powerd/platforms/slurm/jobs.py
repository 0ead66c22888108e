"""Jobs, as squeue shows them."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from powerd.cluster.snapshot import Arrival
from powerd.platforms.slurm.commands import Slurm
from powerd.platforms.slurm.nodes import NodeType
from powerd.platforms.slurm.notation import gpus_in, host_list, memory_in, moment, release_in, satisfies, time_limit

_FIELDS = (
    *("ArrayJobID", "ArrayTaskID", "State", "Reason", "Dependency", "Reservation", "PriorityLong", "Partition"),
    *("NumNodes", "NumCPUs", "NumTasks", "OverSubscribe", "Feature", "NodeList", "ReqNodes"),
    *("tres-alloc", "tres-per-job", "tres-per-node", "tres-per-socket", "tres-per-task"),
    *("TimeLimit", "EligibleTime", "StartTime", "EndTime"),
)
# Any other reason is a hold, a dependency, a limit or a fault, which no further node would lift.
_WANTS_NODES = re.compile(r"(None|Resources|Priority|BeginTime|WaitingForScheduling|NodeDown)$|Nodes required for job")
_NAMED_NODE_IS_OUT = "ReqNodeNotAvail, UnavailableNodes"
_ENDED = frozenset(
    {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}
)


@dataclass(frozen=True, slots=True)
class SlurmJob:
    id: str
    """Shared by the tasks of an array."""
    partitions: frozenset[str]
    node_count: int
    cpus: int
    memory_mib: float = 0.0
    gpus: int = 0
    gpu_models: frozenset[str] = frozenset()
    exclusive: bool = False
    constraint: str = ""
    required_nodes: tuple[str, ...] = ()
    copies: int = 1
    """How many tasks of a pending array may run at once."""
    limit: float = math.inf
    eligible: float = 0.0
    priority: int = 0
    wants_nodes: bool = False
    """It is pending, and nothing but nodes or its begin time keeps it so."""
    nodes: tuple[str, ...] = ()
    """Where it runs, is suspended, or ran."""
    starting: bool = False
    """It has its nodes, and waits for them to be ready."""
    ended: bool = False
    end: float = math.inf
    """When it ended, or when its time limit will end it."""

    def share(self, node: NodeType) -> float:
        """How much it takes of each of its nodes."""
        if self.exclusive:
            return 1.0
        return min(1.0, node.share(self.cpus, self.memory_mib, self.gpus) / self.node_count)

    def nodes_needed(self, node: NodeType) -> int:
        """A job that asks only for CPUs or GPUs spreads over as many nodes as they take."""
        return max(self.node_count, math.ceil(node.share(self.cpus, 0.0, self.gpus) - 1e-9))

    def runs_on(self, node: NodeType) -> bool:
        return (
            not self.partitions.isdisjoint(node.partitions)
            and (node.gpus > 0 or not self.gpus)
            and self.gpu_models <= node.gpu_models
            and self.memory_mib <= node.memory_mib * self.nodes_needed(node)
            and satisfies(self.constraint, node.features)
        )


def read_jobs(slurm: Slurm, deadline: float) -> tuple[SlurmJob, ...]:
    """With those that ended in the last few minutes, so that a job shorter than a tick is seen too."""
    release = release_in(slurm.run(["squeue", "--version"], deadline))
    fields = (*_FIELDS, "Exclusive") if release and release >= (26, 5) else _FIELDS
    return tuple(_job(row) for row in slurm.table(["squeue", "--states=all"], fields, deadline))


def read_reboots(slurm: Slurm, deadline: float) -> frozenset[str]:
    """The nodes that a job with `--reboot` waits for."""
    rows = slurm.table(["squeue", "--states=configuring"], ("Reboot", "NodeList"), deadline)
    return frozenset(name for row in rows if row["Reboot"] == "1" for name in host_list(row["NodeList"]))


def _job(row: Mapping[str, str]) -> SlurmJob:
    pending, ended = row["State"] == "PENDING", row["State"] in _ENDED
    node_count, limit = max(1, _count(row["NumNodes"])), time_limit(row["TimeLimit"])
    eligible, end = moment(row["EligibleTime"]), moment(row["EndTime"])
    priority = _count(row["PriorityLong"])
    free_to_start = priority > 0 and eligible is not None and not row["Dependency"] and not row["Reservation"]
    gpus, models = _gpus(row, node_count)
    return SlurmJob(
        id=row["ArrayJobID"],
        partitions=frozenset(row["Partition"].split(",")),
        node_count=node_count,
        cpus=_count(row["NumCPUs"]),
        memory_mib=memory_in(row["tres-alloc"]),
        gpus=gpus,
        gpu_models=models,
        exclusive=_is_exclusive(row),
        constraint=row["Feature"],
        required_nodes=host_list(row["ReqNodes"]),
        copies=_array_size(row["ArrayTaskID"]),
        limit=limit,
        eligible=eligible or 0.0,
        priority=priority,
        wants_nodes=pending and free_to_start and _lacks_nodes(row),
        nodes=() if pending else host_list(row["NodeList"]),
        starting=row["State"] == "CONFIGURING",
        ended=ended,
        end=end if end and not pending and (ended or limit < math.inf) else math.inf,
    )


def _is_exclusive(row: Mapping[str, str]) -> bool:
    return row["Exclusive"] in ("NODE", "TOPO") if "Exclusive" in row else row["OverSubscribe"] in ("NO", "TOPO")


def _lacks_nodes(row: Mapping[str, str]) -> bool:
    reason = row["Reason"]
    return bool(_WANTS_NODES.match(reason) or (row["ReqNodes"] and reason.startswith(_NAMED_NODE_IS_OUT)))


def _gpus(row: Mapping[str, str], node_count: int) -> tuple[int, frozenset[str]]:
    """`tres-alloc` counts GPUs only where they are accounted for, so what the job asked for is read too."""
    times = {
        "tres-alloc": 1,
        "tres-per-job": 1,
        "tres-per-node": node_count,
        "tres-per-socket": node_count,
        "tres-per-task": max(1, _count(row["NumTasks"])),
    }
    count, models = 0, frozenset[str]()
    for field, factor in times.items():
        each, named = gpus_in(row[field])
        count, models = max(count, each * factor), models | named
    return count, models


@lru_cache(maxsize=1024)
def _count(text: str) -> int:
    """The least of `4`, `2-8` or `1.50K`."""
    found = re.match(r"([\d.]+)([KM]?)", text)
    return round(float(found[1]) * {"": 1, "K": 1024, "M": 1024**2}[found[2]]) if found else 0


@lru_cache(maxsize=1024)
def _array_size(tasks: str) -> int:
    """Of `1-9:2,20%4`, where 4 is the most that run at once."""
    ranges, _, at_once = tasks.partition("%")
    spans = re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", ranges)
    count = sum(len(range(int(first), int(last or first) + 1, int(step or 1))) for first, last, step in spans)
    return max(1, min(count, _count(at_once) or count))


class ArrivalTracker:
    def __init__(self) -> None:
        self._seen: set[str] | None = None
        self._looked_at = 0.0

    def observe(
        self, jobs: Sequence[SlurmJob], pool: Mapping[str, tuple[NodeType, float]], now: float
    ) -> tuple[Arrival, ...]:
        """`pool` has each node's type and cores. An array arrives once, and the first read finds no arrivals."""
        types = dict(pool.values())
        present = [(job, cores) for job in jobs if (cores := _cores_in(pool, types.items(), job, now))]
        seen, since = self._seen, self._looked_at
        self._seen = {job.id for job, _ in present} | (seen or set()) & {job.id for job in jobs}
        self._looked_at = now
        if seen is None or self._seen <= seen:
            return ()
        starts = np.array([min(now, max(since, job.eligible)) for job, _ in present])
        ends = np.maximum([job.end if job.ended else np.inf for job, _ in present], starts + 1e-3)
        sizes = np.array([cores for _, cores in present])
        moments = np.concatenate([starts, ends])
        order = moments.argsort(kind="stable")
        wanted = np.concatenate([sizes, -sizes])[order].cumsum()
        totals = wanted[moments[order].searchsorted(starts, "right") - 1]
        arrivals: dict[str, Arrival] = {}
        for (job, cores), total in zip(present, totals.tolist(), strict=True):
            if job.id not in seen:
                earlier = arrivals.get(job.id, Arrival(0.0, 0.0))
                arrivals[job.id] = Arrival(earlier.cores + cores, max(earlier.total_cores, total))
        return tuple(arrivals.values())


def _cores_in(
    pool: Mapping[str, tuple[NodeType, float]], types: Collection[tuple[NodeType, float]], job: SlurmJob, now: float
) -> float:
    """What a job has or had of the pool or, while it waits for nodes, would take of it."""
    if job.nodes:
        return sum(job.share(pool[name][0]) * pool[name][1] for name in job.nodes if name in pool)
    if job.wants_nodes and job.eligible <= now and all(name in pool for name in job.required_nodes):
        for node_type, cores in types:
            if job.runs_on(node_type):
                return job.copies * job.nodes_needed(node_type) * job.share(node_type) * cores
    return 0.0
