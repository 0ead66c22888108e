"""Plans a workflow around what is booked already, and turns the plan into reservations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import cast

from powerd.cluster.bookings import Booking
from powerd.cluster.records import Reservation
from powerd.errors import BadInputError
from powerd.jobs.model import Node, Running, Schedule, Slot
from powerd.jobs.planner import plan_tasks
from powerd.jobs.site import Machine, Site
from powerd.jobs.urgent import plan_urgent
from powerd.jobs.workflow import Workflow, tasks_of
from powerd.settings.jobs import Heuristic, UrgentHeuristic
from powerd.settings.root import Settings
from powerd.settings.windows import epoch_seconds

# After this many plans that ran into a later booking, each further one looks twice as far ahead.
_CAREFUL_ROUNDS = 8
_ROUNDING = 1e-3  # of epoch seconds


@dataclass(frozen=True)
class Proposal:
    heuristic: str
    start: float
    """The epoch time from which the schedule counts."""
    schedule: Schedule
    reservations: tuple[Reservation, ...]
    delays: tuple[str, ...]
    """Booked work that has not begun, and that would have to wait for an urgent workflow."""


def propose(workflow: Workflow, site: Site, booked: Sequence[Booking], settings: Settings, start: float) -> Proposal:
    """A node is free once the bookings that name it have ended. Later bookings count only if the plan meets one."""
    default = settings.jobs.urgent_heuristic if workflow.urgent else settings.jobs.heuristic
    heuristic = workflow.heuristic or default
    booked = [booking for booking in booked if booking.end > start]
    binding = [booking for booking in booked if not workflow.urgent or booking.urgent or booking.start <= start]
    horizon, rounds = start, 0
    while True:
        nodes = _nodes(site, [booking for booking in binding if booking.start <= horizon], start)
        schedule = _schedule(workflow, site, nodes, heuristic, settings, start)
        clashes = _clashes(schedule, start, [booking for booking in binding if booking.start > horizon])
        if not clashes:
            break
        rounds += 1
        horizon = max(booking.start for booking in clashes)
        if rounds >= _CAREFUL_ROUNDS:
            horizon += horizon - start
    waiting = [booking for booking in booked if not booking.urgent and booking.start > start]
    delays = tuple(dict.fromkeys(booking.label for booking in _clashes(schedule, start, waiting)))
    machines = {machine.node.name: machine for machine in site.machines}
    fill = {pool: settings.for_pool(pool).policy.max_cpu for pool in settings.pool_names}
    reservations = [
        reservation
        for slot in schedule.slots
        for reservation in _reservations(workflow, slot, [machines[name] for name in slot.nodes], fill, start)
    ]
    return Proposal(heuristic, start, schedule, tuple(reservations), delays)


def _schedule(
    workflow: Workflow, site: Site, nodes: Sequence[Node], heuristic: str, settings: Settings, start: float
) -> Schedule:
    resources = {name: [node for node in nodes if node.resource == name] for name in site.resources}
    tasks = tasks_of(workflow, resources, settings.jobs.latency)
    if (urgent := workflow.urgent) is None:
        return plan_tasks(tasks, nodes, cast(Heuristic, heuristic))
    try:
        since = epoch_seconds(urgent.since, settings.zone) if urgent.since else start
    except ValueError as error:
        raise BadInputError(f"urgent.since: {error}") from None
    return plan_urgent(tasks, nodes, urgent.earliest, urgent.deadline, cast(UrgentHeuristic, heuristic), start - since)


def _nodes(site: Site, bookings: Sequence[Booking], start: float) -> list[Node]:
    nodes = []
    by_node = _by_node(bookings)
    for machine in site.machines:
        node, own = machine.node, by_node.get(machine.node.name, [])
        running = [Running(b.label, b.end - start) for b in own if b.start <= start and not b.urgent]
        firm = [booking.end for booking in own if booking.start > start or booking.urgent]
        # What a booked task uses is free again when it ends. What VMs use is not.
        cores = node.cores - (0 if any(booking.start <= start for booking in own) else round(machine.used_cores))
        if cores > 0:
            available = max([start, node.available, *firm]) - start
            longest = max(running, key=lambda work: work.until, default=None)
            nodes.append(
                replace(node, cores=cores, available=available, running=longest, asleep=node.asleep and not own)
            )
    return nodes


def _by_node(bookings: Sequence[Booking]) -> dict[str, list[Booking]]:
    found: dict[str, list[Booking]] = {}
    for booking in bookings:
        for name in (*booking.named_hosts, *booking.workers):
            found.setdefault(name, []).append(booking)
    return found


def _clashes(schedule: Schedule, start: float, bookings: Sequence[Booking]) -> list[Booking]:
    by_node = _by_node(bookings)
    return [
        booking
        for slot in schedule.slots
        for name in slot.nodes
        for booking in by_node.get(name, ())
        if max(booking.start, start + slot.start) < min(booking.end, start + slot.finish) - _ROUNDING
    ]


def _reservations(
    workflow: Workflow, slot: Slot, machines: Sequence[Machine], fill: dict[str, float], start: float
) -> list[Reservation]:
    """One for each pool, as a group of workers may span several."""
    reservations = []
    for pool in dict.fromkeys(machine.pool for machine in machines):
        own = [machine for machine in machines if machine.pool == pool]
        booking = Booking(
            f"{workflow.name}/{slot.task}",
            start + slot.start,
            start + slot.finish,
            # More than the share of a host that powerd plans to fill would wake a further host.
            cores=sum(min(slot.option.cores, inf if m.is_worker else m.node.cores * fill[pool]) for m in own),
            named_hosts=tuple(machine.node.name for machine in own if not machine.is_worker),
            workers=tuple(machine.node.name for machine in own if machine.is_worker),
            urgent=workflow.urgent is not None,
        )
        reservations.append(Reservation(pool, booking))
    return reservations
