"""What the running slurmctld has made of slurm.conf."""

import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from powerd.cluster.reasons import some_names
from powerd.platforms.identity import short_name
from powerd.platforms.slurm.commands import Slurm
from powerd.platforms.slurm.nodes import SlurmNode, read_nodes
from powerd.platforms.slurm.notation import host_list, release_in, satisfies

_NEWEST = (99, 0)
# The other states in SuspendExcStates already keep powerd off a node.
_STATES_IN_SERVICE = frozenset({"cloud", "dynamic_future", "dynamic_norm", "perfctrs", "planned"})


class NodeSet(NamedTuple):
    names: frozenset[str]
    feature: str

    def holds(self, node: SlurmNode) -> bool:
        by_feature = bool(self.feature) and satisfies(self.feature, node.type.features)
        return by_feature or node.name in self.names or "ALL" in self.names


@dataclass(frozen=True)
class SlurmConf:
    values: Mapping[str, str]
    partitions: Mapping[str, Mapping[str, str]]
    suspend_times: Mapping[str, str] = field(default_factory=dict)
    """From 26.05, each node's SuspendTime."""
    node_sets: Mapping[str, NodeSet] = field(default_factory=dict)
    unknown_sets: str = ""
    """Why it is not known which nodes SuspendExcNodes means."""

    def text(self, key: str) -> str:
        value = self.values.get(key, "")
        return "" if value == "(null)" else value

    def seconds(self, key: str, node: SlurmNode) -> float:
        """A time that partitions may override. Of a node's partitions, the highest counts."""
        overrides = (self.partitions.get(name, {}).get(key, "GLOBAL") for name in node.type.partitions)
        return max((_seconds(text) for text in overrides if text != "GLOBAL"), default=_seconds(self.text(key)))

    def suspend_time(self, node: SlurmNode) -> float:
        own = self.suspend_times.get(node.name)
        return _seconds(own) if own else self.seconds("SuspendTime", node)

    @cached_property
    def saves_power(self) -> bool:
        """Without a SuspendTime somewhere, Slurm runs neither program, even when it is asked to."""
        times = [self.text("SuspendTime"), *(entry.get("SuspendTime", "") for entry in self.partitions.values())]
        programs = self.text("SuspendProgram") and self.text("ResumeProgram")
        return bool(programs) and min(map(_seconds, [*times, *self.suspend_times.values()])) < math.inf

    @property
    def allocates_memory(self) -> bool:
        return "MEMORY" in self.text("SelectTypeParameters").upper()

    @property
    def allocates_whole_nodes(self) -> bool:
        return self.text("SelectType") == "select/linear"

    @property
    def state_folder(self) -> Path:
        return Path(self.text("StateSaveLocation"))

    @property
    def release(self) -> tuple[int, int]:
        return release_in(self.text("SLURM_VERSION")) or _NEWEST

    @cached_property
    def excluded_sets(self) -> list[tuple[frozenset[str], int | None]]:
        """The names of nodes or NodeSets in SuspendExcNodes, each group with its count, as in `n[1-9]:2`."""
        text = self.text("SuspendExcNodes")
        # Before 23.02, a count applied to all names since the last count.
        pattern = r"((?:\[[^]]*\]|[^,:])+)(?::(\d+))?" if self.release >= (23, 2) else r"([^:]+)(?::(\d+))?"
        return [(frozenset(host_list(names)), int(n) if n else None) for names, n in re.findall(pattern, text)]

    def excludes(self, node: SlurmNode) -> bool:
        """A group with a count excludes none by name."""
        return (
            any(count is None and self._is_among(node, names) for names, count in self.excluded_sets)
            or (self.saves_power and self.suspend_time(node) == math.inf)
            or not node.type.partitions.isdisjoint(self.text("SuspendExcParts").split(","))
            or not (node.states & _STATES_IN_SERVICE).isdisjoint(self.text("SuspendExcStates").lower().split(","))
        )

    def kept_up(self, nodes: Iterable[SlurmNode]) -> set[str]:
        """The running nodes that must stay so. A count is filled by name, so that every pool picks the same."""
        usable = sorted((n for n in nodes if n.up and not (n.closed or n.marked)), key=lambda n: n.name)
        kept = {node.name for node in usable if self.excludes(node)}
        for names, count in self.excluded_sets:
            if count:
                kept.update([node.name for node in usable if self._is_among(node, names)][:count])
        return kept

    def _is_among(self, node: SlurmNode, names: frozenset[str]) -> bool:
        return (
            node.name in names
            or "ALL" in names
            or any(name in names and node_set.holds(node) for name, node_set in self.node_sets.items())
        )

    @property
    def controllers(self) -> set[str]:
        hosts = (value for key, value in self.values.items() if key.startswith("SlurmctldHost["))
        return {short_name(host.partition("(")[0]) for host in hosts}

    def runs_slurmctld(self, node: SlurmNode) -> bool:
        return not self.controllers.isdisjoint(node.short_names)


def read_conf(slurm: Slurm, deadline: float) -> SlurmConf:
    values = re.findall(r"^(\S+) *= (.*)$", slurm.run(["scontrol", "show", "config"], deadline), re.M)
    lines = slurm.run(["scontrol", "--all", "--oneliner", "show", "partition"], deadline).splitlines()
    partitions = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines if line.startswith("PartitionName=")]
    conf = SlurmConf(dict(values), {entry["PartitionName"]: entry for entry in partitions})
    if conf.release >= (26, 5):
        nodes = slurm.run(["scontrol", "--all", "--oneliner", "show", "node"], deadline)
        conf = replace(conf, suspend_times=dict(re.findall(r"^NodeName=(\S+) .*? SuspendTime=(\S+)", nodes, re.M)))
    return _with_node_sets(conf, slurm, deadline) if conf.excluded_sets and conf.release >= (24, 5) else conf


def _with_node_sets(conf: SlurmConf, slurm: Slurm, deadline: float) -> SlurmConf:
    """No command shows NodeSets, so they are read from the file."""
    nodes = slurm.ask(read_nodes, time.monotonic() - 60, deadline)
    if not (others := {name for names, _ in conf.excluded_sets for name in names} - {"ALL", *nodes}):
        return conf
    file, node_sets = slurm.settings.conf or Path(conf.text("SLURM_CONF")), {}
    try:
        for line in _lines(file, file.parent, conf.text("ClusterName")):
            entry = {key.lower(): value for key, value in re.findall(r'(\w+)\s*=\s*"?([^\s"]*)', line)}
            if "nodeset" in entry:
                names = frozenset(host_list(entry.get("nodes", "")))
                node_sets[entry["nodeset"]] = NodeSet(names, entry.get("feature", ""))
    except OSError as error:
        problem = f"{some_names(sorted(others))} may be a NodeSet, and {error.filename} cannot be read"
        return replace(conf, unknown_sets=f"{problem} ({error.strerror})")
    return replace(conf, node_sets=node_sets)


def _lines(file: Path, folder: Path, cluster: str) -> Iterator[str]:
    """Without comments, with continued lines joined, and with those of included files."""
    text = re.sub(r"(?<!\\)#.*", "", file.read_text(errors="replace"))
    for line in re.sub(r"\\[ \t]*\n", "", text).splitlines():
        if included := re.match(r"\s*include\s+(\S+)", line, re.I):
            path = folder / included[1].replace("%c", cluster)
            for each in sorted(path.parent.glob(path.name)) if "*" in path.name else [path]:
                yield from _lines(each, folder, cluster)
        else:
            yield line


def _seconds(text: str) -> float:
    found = re.match(r"\d+", text)
    return float(found[0]) if found else math.inf
