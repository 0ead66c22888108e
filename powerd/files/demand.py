"""Demand over time. A row stamped t covers the step that begins at t; a missing row is a gap."""

from dataclasses import dataclass
from itertools import repeat

import numpy as np

from powerd.cluster.columns import Floats, Ints, Mask
from powerd.cluster.records import Sample


@dataclass(frozen=True, eq=False)
class TotalsTrace:
    times: Floats
    """The file's own stamps in epoch seconds, sorted and unique."""
    step: float
    cpu: Floats
    vcpus: Floats | None = None
    """None if the file has none, and NaN in a row that leaves it blank. So is `memory_mib`."""
    memory_mib: Floats | None = None

    def samples(self) -> list[Sample]:
        """A figure that is not known is NaN."""
        sizes = (repeat(np.nan) if size is None else size.tolist() for size in (self.vcpus, self.memory_mib))
        return list(map(Sample, self.times.tolist(), self.cpu.tolist(), *sizes))

    def rows(self, kept: Mask | Ints | slice) -> "TotalsTrace":
        sizes = (None if size is None else size[kept] for size in (self.vcpus, self.memory_mib))
        return TotalsTrace(self.times[kept], self.step, self.cpu[kept], *sizes)

    def totals(self) -> "TotalsTrace":
        return self


@dataclass(frozen=True, eq=False)
class VmTrace:
    """The figures are [row, VM], and NaN just where a VM is not running."""

    times: Floats
    step: float
    names: tuple[str, ...]
    """By first appearance and then by name, so that cutting off the future changes no earlier column."""
    cpu: Floats
    vcpus: Floats | None = None
    memory_mib: Floats | None = None

    def totals(self) -> TotalsTrace:
        vcpus, memory = (None if size is None else _row_sums(size) for size in (self.vcpus, self.memory_mib))
        return TotalsTrace(self.times, self.step, _row_sums(self.cpu), vcpus, memory)


def _row_sums(grid: Floats) -> Floats:
    # One VM after another, so that not even rounding depends on how many VMs come later.
    return np.array([np.nancumsum(row)[-1] for row in grid])
