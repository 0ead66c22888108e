"""Picks out the jobs that have reached one pool since the last look."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from powerd.cluster.arrivals import Arrival
from powerd.platforms.slurm.jobs import SlurmJob
from powerd.platforms.slurm.nodes import NodeType


class ArrivalWatch:
    def __init__(self) -> None:
        self._seen: set[str] | None = None
        self._looked_at = 0.0

    def look(
        self, jobs: Sequence[SlurmJob], pool: Mapping[str, tuple[NodeType, float]], now: float
    ) -> tuple[Arrival, ...]:
        """`pool` has each node's type and cores. An array arrives once, and the first look finds no arrivals."""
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
