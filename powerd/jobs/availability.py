"""When each node is free, kept sorted so that the best k nodes for any option are one look-up."""

from collections.abc import Sequence

import numpy as np

from powerd.cluster.columns import Floats, Ints
from powerd.jobs.model import TOLERANCE, Node, Option, Slot


class Availability:
    """The scratch state of one plan."""

    def __init__(self, nodes: Sequence[Node], options: Sequence[Option], urgent: bool) -> None:
        self._nodes, self._urgent = nodes, urgent
        self._asleep = np.array([node.asleep for node in nodes], np.bool_)
        self._booked_until: Floats = np.array([max(0.0, node.available) for node in nodes], np.float64)
        self._running_until: Floats = np.array([node.running.until if node.running else 0 for node in nodes], float)
        self._queue_of, self._members, self._waits = self._queues(options)
        self._offsets = np.cumsum([0] + [len(members) + 1 for members in self._members]).tolist()
        self.ranked: Floats = np.full(self._offsets[-1], np.inf)
        """Each queue's free times in rising order, followed by infinity."""
        self._by_resource: dict[str, list[int]] = {}
        for queue, members in enumerate(self._members):
            self._by_resource.setdefault(nodes[members[0]].resource, []).append(queue)
            self._sort(queue)

    def _queues(self, options: Sequence[Option]) -> tuple[dict[tuple[str, float, bool], int], list[Ints], list[bool]]:
        """Options that can use the same nodes, and treat running work alike, share a queue."""
        cores = np.array([node.cores for node in self._nodes])
        resources = np.array([node.resource for node in self._nodes])
        queue_of, waits = {}, []
        members: list[Ints] = []
        known: dict[tuple[str, int, bool], int] = {}
        for resource, least, polite in dict.fromkeys((o.resource, o.cores, o.waits) for o in options):
            rows = np.flatnonzero((resources == resource) & (cores >= least))
            queue_of[resource, least, polite] = known.setdefault((resource, len(rows), polite), len(known))
            if len(known) > len(members):
                members.append(rows)
                waits.append(polite or not self._urgent)
        return queue_of, members, waits

    def position(self, option: Option) -> int:
        """Where in `ranked` the last of the option's best nodes is. The runner-up set ends one further on."""
        return int(self._offsets[self._queue_of[option.resource, option.cores, option.waits]]) + option.nodes - 1

    def book(self, task: str, option: Option, start: float) -> Slot:
        queue = self._queue_of[option.resource, option.cores, option.waits]
        free = self._free(queue)
        in_time = free <= start
        rows = self._members[queue][in_time]
        if len(rows) > option.nodes:
            # Any of these gives the same finish. Spare running work first, and sleeping nodes next. Then take
            # the running nodes that leave the least gap, or the sleeping ones that are up soonest.
            asleep, busy = self._asleep[rows], self._running_until[rows] > start + TOLERANCE
            order = np.lexsort((np.where(asleep, free[in_time], -free[in_time]), asleep, busy))
            rows = np.sort(rows[order[: option.nodes]])
        preempted = self._preempt(rows, start) if self._urgent else ()
        self._booked_until[rows], self._asleep[rows] = start + option.seconds, False
        for changed in range(len(self._members)) if preempted else self._by_resource[option.resource]:
            self._sort(changed)
        names = tuple(self._nodes[row].name for row in rows.tolist())
        return Slot(task, option, names, start, start + option.seconds, preempted)

    def _preempt(self, rows: Ints, start: float) -> tuple[str, ...]:
        """Work that stops on one node stops on all of its nodes."""
        hit = (self._nodes[row].running for row in rows[self._running_until[rows] > start + TOLERANCE].tolist())
        labels = dict.fromkeys(running.label for running in hit if running)
        if labels:
            freed = [row for row, node in enumerate(self._nodes) if node.running and node.running.label in labels]
            self._running_until[freed] = np.minimum(self._running_until[freed], start)
        return tuple(labels)

    def _free(self, queue: int) -> Floats:
        rows = self._members[queue]
        booked = self._booked_until[rows]
        return np.maximum(booked, self._running_until[rows]) if self._waits[queue] else booked

    def _sort(self, queue: int) -> None:
        self.ranked[self._offsets[queue] : self._offsets[queue + 1] - 1] = np.sort(self._free(queue))
