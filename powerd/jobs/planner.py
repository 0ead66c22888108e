"""List scheduling: find each ready task's best option, pick one task, book it, and repeat."""

from bisect import insort
from collections.abc import Sequence
from typing import Literal

import numpy as np

from powerd.cluster.columns import Floats, Ints
from powerd.jobs.availability import Availability
from powerd.jobs.graph import build_graph, successors
from powerd.jobs.model import TOLERANCE, Node, Schedule, Slot, Task
from powerd.settings.jobs import Heuristic

Rule = Heuristic | Literal["in-order"]
"""`in-order` takes ready tasks as they are listed, like a queue with priorities."""


def plan_tasks(tasks: Sequence[Task], nodes: Sequence[Node], heuristic: Rule = "minmin") -> Schedule:
    """Ties go to the earlier task, option and node."""
    graph = build_graph(tasks, nodes)
    return Schedule(book_all(graph.tasks, nodes, heuristic, urgent=False), graph.unplanned)


def book_all(tasks: Sequence[Task], nodes: Sequence[Node], rule: Rule, urgent: bool) -> tuple[Slot, ...]:
    """`tasks` are those of a `Graph`, so all of them can be planned."""
    if not tasks:
        return ()
    availability = Availability(nodes, [option for task in tasks for option in task.options], urgent)
    positions, seconds = _option_table(tasks, availability)
    following, waiting = successors(tasks), [len(set(task.after)) for task in tasks]
    release = np.array([task.release for task in tasks], np.float64)
    ready = [row for row, count in enumerate(waiting) if not count]
    is_ready = np.array(waiting) == 0
    slots = []
    while ready:
        pick = 0
        if rule != "in-order" and len(ready) > 1:
            rows = np.flatnonzero(is_ready)
            at, lengths = positions.take(rows, axis=1), seconds.take(rows, axis=1)
            pick = _pick(rule, availability.ranked, at, lengths, release[rows])
        row = ready.pop(pick)
        is_ready[row] = False
        starts = np.maximum(availability.ranked[positions[:, row]], release[row])
        best = _first_lowest(starts + seconds[:, row])
        slots.append(availability.book(tasks[row].name, tasks[row].options[best], float(starts[best])))
        for later in following[row]:
            release[later] = max(release[later], slots[-1].finish)
            waiting[later] -= 1
            if not waiting[later]:
                insort(ready, later)
                is_ready[later] = True
    return tuple(slots)


def _option_table(tasks: Sequence[Task], availability: Availability) -> tuple[Ints, Floats]:
    """A column for each task. One with fewer options is padded with options that never finish."""
    shape = (max(len(task.options) for task in tasks), len(tasks))
    positions, seconds = np.zeros(shape, np.int64), np.full(shape, np.inf)
    for column, task in enumerate(tasks):
        for row, option in enumerate(task.options):
            positions[row, column], seconds[row, column] = availability.position(option), option.seconds
    return positions, seconds


def _pick(rule: Heuristic, ranked: Floats, positions: Ints, seconds: Floats, release: Floats) -> int:
    finishes = np.maximum(ranked.take(positions), release) + seconds
    best = finishes.min(axis=0)
    if rule == "minmin":
        return _first_lowest(best)
    if rule == "maxmin":
        return _first_lowest(-best)
    # The second best is another option, or the best one with its last node swapped for the next.
    cell = finishes.argmin(axis=0), np.arange(len(best))
    finishes[cell] = np.maximum(ranked.take(positions[cell] + 1), release) + seconds[cell]
    return _first_lowest(best - finishes.min(axis=0))


def _first_lowest(values: Floats) -> int:
    return int((values <= values.min() + TOLERANCE).argmax())
