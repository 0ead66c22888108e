"""Checks tasks against one another and against the nodes, and says which of them cannot be planned."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import inf

from powerd.cluster.reasons import Reason
from powerd.errors import BadInputError
from powerd.jobs.model import Node, Option, Task


@dataclass(frozen=True)
class Graph:
    tasks: tuple[Task, ...]
    """Those that can be planned, in their given order, with only the options that fit."""
    depth: dict[str, int]
    """The longest chain of predecessors of each."""
    unplanned: dict[str, Reason]


def build_graph(tasks: Sequence[Task], nodes: Sequence[Node]) -> Graph:
    _validate(tasks, nodes)

    @cache
    def nodes_with(resource: str, cores: float) -> int:
        return sum(node.resource == resource and node.cores >= cores for node in nodes)

    fitting, unplanned = {}, {}
    for task in tasks:
        options = tuple(dict.fromkeys(o for o in task.options if o.nodes <= nodes_with(o.resource, o.cores)))
        fitting[task.name] = task if options == task.options else replace(task, options=options)
        if not task.options:
            unplanned[task.name] = Reason("fits-nowhere", "fits nowhere: none of its resources has a node")
        elif not options:
            nearest = min(task.options, key=lambda o: (o.nodes - nodes_with(o.resource, o.cores), o.cores))
            unplanned[task.name] = _fits_nowhere(nearest, nodes_with(nearest.resource, nearest.cores))
    depth = _depths(tasks, unplanned)
    if len(depth) + len(unplanned) < len(tasks):
        unplanned = _blocked([task for task in tasks if task.name not in depth], unplanned)
    return Graph(tuple(task for task in fitting.values() if task.name in depth), depth, unplanned)


def successors(tasks: Sequence[Task]) -> list[list[int]]:
    """For each task, the rows of those that wait for it."""
    following: dict[str, list[int]] = {task.name: [] for task in tasks}
    for row, task in enumerate(tasks):
        for name in set(task.after):
            if name in following:
                following[name].append(row)
    return list(following.values())


def _validate(tasks: Sequence[Task], nodes: Sequence[Node]) -> None:
    names = Counter(task.name for task in tasks)
    for kind, counts in (("task", names), ("node", Counter(node.name for node in nodes))):
        for name, count in counts.most_common(1):
            if count > 1:
                raise BadInputError(f"there are {count} {kind}s named {name!r}")
    for task in tasks:
        if unknown := [name for name in task.after if name not in names]:
            raise BadInputError(f"task {task.name!r} comes after {unknown[0]!r}, which is not a task")
        if not all(option.nodes >= 1 and 0 <= option.seconds + task.release < inf for option in task.options):
            raise BadInputError(f"task {task.name!r} needs at least one node and a finite time")
    for node in nodes:
        if not -inf < node.available + (node.running.until if node.running else 0) < inf:
            raise BadInputError(f"node {node.name!r} is never available")


def _fits_nowhere(option: Option, found: int) -> Reason:
    return Reason(
        "fits-nowhere",
        "fits nowhere: it needs {nodes:count node} with {cores:n} or more cores, and {resource} has {found}",
        nodes=option.nodes,
        cores=option.cores,
        resource=option.resource,
        found=found,
    )


def _depths(tasks: Sequence[Task], unplanned: dict[str, Reason]) -> dict[str, int]:
    """Leaves out the unplanned tasks, cycles, and all that waits for either."""
    following, waiting = successors(tasks), [len(set(task.after)) for task in tasks]
    ready = [row for row, count in enumerate(waiting) if not count]
    depth: dict[str, int] = {}
    while ready:
        row = ready.pop()
        if tasks[row].name in unplanned:
            continue
        depth[tasks[row].name] = max((depth[name] + 1 for name in tasks[row].after), default=0)
        for later in following[row]:
            waiting[later] -= 1
            if not waiting[later]:
                ready.append(later)
    return depth


def _blocked(tasks: Sequence[Task], unfit: dict[str, Reason]) -> dict[str, Reason]:
    """Why each task is left over: it fits nowhere, is in a cycle, or waits for one that does or is."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    edges = [(row, later) for row, rows in enumerate(successors(tasks)) for later in rows]
    links = coo_array(([1] * len(edges), tuple(zip(*edges, strict=True))), shape=(len(tasks), len(tasks)))
    groups = connected_components(links, connection="strong")[1].tolist()
    members: dict[int, list[str]] = {}
    for task, group in zip(tasks, groups, strict=True):
        members.setdefault(group, []).append(task.name)
    left, reasons = {task.name for task in tasks}, {}
    for task, group in zip(tasks, groups, strict=True):
        if len(members[group]) > 1 or task.name in task.after:
            reasons[task.name] = Reason("cycle", "is in a cycle: {tasks:names}", tasks=members[group])
        elif task.name in unfit:
            reasons[task.name] = unfit[task.name]
        else:
            awaited = [name for name in task.after if name in left]
            reasons[task.name] = Reason("blocked", "waits for {tasks:names}, which cannot be planned", tasks=awaited)
    return reasons
