"""What the running slurmctld has made of slurm.conf."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from powerd.platforms.identity import short_name
from powerd.platforms.slurm.commands import Slurm
from powerd.platforms.slurm.nodes import SlurmNode
from powerd.platforms.slurm.notation import host_list


@dataclass(frozen=True)
class SlurmConf:
    values: Mapping[str, str]
    partitions: Mapping[str, Mapping[str, str]]

    def text(self, key: str) -> str:
        value = self.values.get(key, "")
        return "" if value == "(null)" else value

    def seconds(self, key: str, node: SlurmNode) -> float:
        """A time that partitions may override. Of a node's partitions, the highest counts."""
        overrides = (self.partitions.get(name, {}).get(key, "GLOBAL") for name in node.type.partitions)
        return max((_seconds(text) for text in overrides if text != "GLOBAL"), default=_seconds(self.text(key)))

    @property
    def saves_power(self) -> bool:
        """Without a SuspendTime somewhere, Slurm runs neither program, even when it is asked to."""
        times = [self.text("SuspendTime"), *(entry.get("SuspendTime", "") for entry in self.partitions.values())]
        programs = self.text("SuspendProgram") and self.text("ResumeProgram")
        return bool(programs) and min(map(_seconds, times)) < math.inf

    @property
    def allocates_memory(self) -> bool:
        return "MEMORY" in self.text("SelectTypeParameters").upper()

    @property
    def state_folder(self) -> Path:
        return Path(self.text("StateSaveLocation"))

    def excludes(self, node: SlurmNode) -> bool:
        """A set with a count, as in `n[1-9]:2`, keeps some of its nodes up and excludes none by name."""
        named = self.text("SuspendExcNodes").rpartition(":")
        nodes = named[2].partition(",")[2] if named[1] else named[2]
        partitions = self.text("SuspendExcParts").split(",")
        return node.name in host_list(nodes) or not node.type.partitions.isdisjoint(partitions)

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
    return SlurmConf(dict(values), {entry["PartitionName"]: entry for entry in partitions})


def _seconds(text: str) -> float:
    found = re.match(r"\d+", text)
    return float(found[0]) if found else math.inf
