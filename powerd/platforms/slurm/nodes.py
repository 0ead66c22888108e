"""Nodes as sinfo shows them, and Slurm's advance reservations of them."""

import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from powerd.cluster.records import Booking
from powerd.errors import PlatformError
from powerd.platforms.identity import own_name, short_name
from powerd.platforms.slurm.commands import Slurm
from powerd.platforms.slurm.notation import gpus_in, host_list

# The reasons by which powerd knows its own work.
DRAINED_REASON = "powerd: going to sleep"
SHUT_DOWN_REASON = "powerd: shutting down"
ASLEEP_REASON = "powerd: asleep"
MAINTENANCE_REASON = "powerd: drained until `powerd resume`"
WAKE_FAILED_REASON = "powerd: could not be powered on"
# What sinfo shows for no reason. A reason cannot be removed, only overwritten.
NO_REASON = "none"
# Slurm's own reasons for a wake that came too late, for one that it had not asked for, and for a node that is off.
_LATE, _UNANNOUNCED, _NO_ANSWER = "ResumeTimeout reached", "Node unexpectedly rebooted", "Not responding"
_SLEEP_REASONS = (DRAINED_REASON, SHUT_DOWN_REASON, ASLEEP_REASON)
_MARKS = (*_SLEEP_REASONS, MAINTENANCE_REASON)
POWER_REASONS = frozenset({*_MARKS, WAKE_FAILED_REASON, _LATE, _UNANNOUNCED})

_FIELDS = (
    *("NodeList", "NodeHost", "PartitionName", "StateComplete", "Reason"),
    *("CPUsState", "Memory", "AllocMem", "Gres", "GresUsed", "Features"),
)
_OUT_OF_SERVICE = frozenset({"down", "drain", "drained", "draining", "fail", "failing", "error"})
_LEFT_ALONE = frozenset({"maint", "maintenance", "reboot_requested", "reboot_issued", "future", "inval", "invalid_reg"})
_SILENT = frozenset(
    {"not_responding", "powering_up", "powered_down", "powering_down", "unknown", "future", "reboot_issued"}
)
_BASE_STATES = frozenset({"idle", "mixed", "allocated", "completing", "down"})
_RESERVATION = re.compile(r"^ReservationName=(.*) StartTime=(\d+) EndTime=(\w+) .*? Nodes=(\S*) .*? Flags=(\S*)", re.M)


class NodeType(NamedTuple):
    """Nodes of one type can stand in for one another."""

    partitions: frozenset[str]
    cpus: int
    memory_mib: float
    gpus: int = 0
    gpu_models: frozenset[str] = frozenset()
    features: frozenset[str] = frozenset()

    def share(self, cpus: float, memory_mib: float, gpus: float) -> float:
        """How much of a node that takes: its share of whichever resource it takes most of."""
        return max(cpus / self.cpus, memory_mib / self.memory_mib, gpus / self.gpus if self.gpus else 0.0)


@dataclass(frozen=True)
class SlurmNode:
    name: str
    type: NodeType
    states: frozenset[str] = frozenset({"idle"})
    """The base state and its flags, in lower case."""
    reason: str = ""
    hostname: str = ""
    used_cpus: int = 0
    used_mib: float = 0.0
    used_gpus: int = 0

    @cached_property
    def up(self) -> bool:
        """Really running and answering. A state that is new to powerd is neither up nor asleep."""
        return self.states.isdisjoint(_SILENT) and not self.states.isdisjoint(_BASE_STATES) and not self.handing_over

    @property
    def handing_over(self) -> bool:
        """powerd has shut it down, and Slurm's power saving has yet to take it."""
        return {"power_down", "drain"} <= self.states and self.reason in (SHUT_DOWN_REASON, ASLEEP_REASON)

    @cached_property
    def waking(self) -> bool:
        """Slurm waits for it to boot. A node that was up before Slurm acted on `power_up` may keep that flag."""
        asked = "powering_up" in self.states or {"power_up", "powered_down"} <= self.states
        return (asked or ("reboot_issued" in self.states and self.busy)) and not self.failed_to_wake

    @property
    def rebooting_by_hand(self) -> bool:
        """`scontrol reboot` has handed it to RebootProgram."""
        return "reboot_issued" in self.states and not self.waking

    @property
    def resting(self) -> bool:
        return "powered_down" in self.states and not self.waking and not self.failed_to_wake

    @property
    def suspended(self) -> bool:
        """Slurm's power saving has it, whether or not it is really off."""
        return not self.states.isdisjoint({"powering_down", "powered_down"}) and not self.waking

    @property
    def marked(self) -> bool:
        """powerd has closed it. On a node that is in service, a reason is only left over."""
        return self.reason in _MARKS and (self.out_of_service or self.suspended)

    @property
    def out_of_service(self) -> bool:
        return not self.states.isdisjoint(_OUT_OF_SERVICE)

    @cached_property
    def failed_to_wake(self) -> bool:
        return "down" in self.states and "drain" not in self.states and self.reason in (_LATE, WAKE_FAILED_REASON)

    @property
    def woke_unannounced(self) -> bool:
        return "down" in self.states and "drain" not in self.states and self.reason == _UNANNOUNCED

    @property
    def closed(self) -> bool:
        """Someone else has taken it out of service."""
        if not self.states.isdisjoint(_LEFT_ALONE):
            return True
        if self.marked or (self.failed_to_wake and not self.up):
            return False
        return self.out_of_service or "power_down" in self.states

    @cached_property
    def takes_any_job(self) -> bool:
        """Now, or once it is woken."""
        drained = self.marked and self.reason == MAINTENANCE_REASON
        if self.closed or drained or self.failed_to_wake or "reserved" in self.states:
            return False
        return self.up or self.waking or self.marked or self.suspended

    @property
    def busy(self) -> bool:
        return bool(self.used_cpus) or not self.states.isdisjoint({"allocated", "mixed", "completing"})

    @property
    def used_share(self) -> float:
        """A node whose GPUs are all taken is full, however many CPUs are idle. So is a reserved one in service."""
        if "allocated" in self.states or ("reserved" in self.states and not (self.closed or self.out_of_service)):
            return 1.0
        return min(1.0, self.type.share(self.used_cpus, self.used_mib, self.used_gpus))

    @property
    def short_names(self) -> tuple[str, str]:
        return short_name(self.name), short_name(self.hostname)

    @property
    def is_this_machine(self) -> bool:
        return own_name() in self.short_names

    def describe(self) -> str:
        return "+".join(sorted(self.states)) + (f" ({self.reason})" if self.reason else "")


def read_nodes(slurm: Slurm, deadline: float) -> Mapping[str, SlurmNode]:
    rows: dict[str, dict[str, str]] = {}
    partitions: dict[str, set[str]] = {}
    for row in slurm.table(["sinfo", "--Node"], _FIELDS, deadline):  # a row for each node in each of its partitions
        rows[row["NodeList"]] = row
        partitions.setdefault(row["NodeList"], set()).add(row["PartitionName"])
    return {name: _node(row, frozenset(partitions[name])) for name, row in rows.items() if name}


def _node(row: Mapping[str, str], partitions: frozenset[str]) -> SlurmNode:
    used_cpus, _, _, cpus = map(int, row["CPUsState"].split("/"))
    features = frozenset(filter(None, row["Features"].split(",")))
    states = frozenset(row["StateComplete"].lower().split("+"))
    return SlurmNode(
        row["NodeList"],
        NodeType(partitions, max(1, cpus), max(1.0, float(row["Memory"])), *gpus_in(row["Gres"]), features),
        states,
        _reason_in_force(row["Reason"], states),
        row["NodeHost"],
        used_cpus,
        float(row["AllocMem"] or 0),
        gpus_in(row["GresUsed"])[0],
    )


def _reason_in_force(text: str, states: frozenset[str]) -> str:
    """From 23.11, without slurmdbd, a reason outlasts its cause, and Slurm adds its own after ` : ` or not at all."""
    parts = [part for part in text.split(" : ") if part != NO_REASON] or [""]
    if "drain" in states and parts[0] in _MARKS and {_LATE, _UNANNOUNCED, _NO_ANSWER}.issuperset(parts[1:]):
        return parts[0]
    if "drain" not in states and parts[-1] == _LATE:
        return _LATE
    while len(parts) > 1 and parts[0] in POWER_REASONS:
        del parts[0]
    if "down" in states and states.isdisjoint(_SILENT | {"drain"}) and parts[0] in ("", *_SLEEP_REASONS):
        return _UNANNOUNCED
    return " : ".join(parts)


def node_named(slurm: Slurm, name: str, since: float, deadline: float) -> SlurmNode:
    nodes = slurm.ask(read_nodes, since, deadline)
    if name not in nodes:
        raise PlatformError(f"Slurm lists no node named {name}")
    return nodes[name]


def read_reservations(slurm: Slurm, deadline: float) -> tuple[Booking, ...]:
    """Maintenance wakes nothing, and a floating reservation never opens. Slurm itself moves a recurring one on."""
    text = slurm.run(["scontrol", "--oneliner", "show", "reservation"], deadline)
    return tuple(
        Booking(
            f"reservation {name}", float(start), float(end if end.isdecimal() else "inf"), named_hosts=host_list(nodes)
        )
        for name, start, end, nodes, flags in _RESERVATION.findall(text)
        if nodes != "(null)" and {"MAINT", "TIME_FLOAT"}.isdisjoint(flags.split(","))
    )


def within(bookings: Iterable[Booking], names: Container[str], now: float) -> tuple[Booking, ...]:
    """The parts that fall on these nodes, of the bookings that are open now or open within a day."""
    parts = (
        replace(booking, named_hosts=tuple(name for name in booking.named_hosts if name in names))
        for booking in bookings
        if booking.start - 86400 <= now < booking.end
    )
    return tuple(part for part in parts if part.named_hosts)
