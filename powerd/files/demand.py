"""Demand over time. A row stamped t covers the step that begins at t; a missing row is a gap."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, repeat
from typing import Self

import numpy as np

from powerd.cluster.columns import Floats, Ints, Mask
from powerd.cluster.reasons import span
from powerd.cluster.records import Sample, VmSample
from powerd.errors import BadInputError
from powerd.files.cells import Codes

MAX_STEPS = 2_000_000
MAX_READINGS = 100_000_000
COARSEST_STEP = 6 * 3600

_USUAL_STEPS = np.array([1, 2, 5, 10, 15, 20, 30, 60, 120, 180, 300, 600, 900, 1200, 1800, 3600, 7200, 21600, 86400])


@dataclass(frozen=True, eq=False)
class TotalsTrace:
    times: Floats
    """The file's own stamps in epoch seconds, sorted and unique."""
    step: float
    cpu: Floats
    vcpus: Floats | None = None
    """None if the file has none, and NaN in a row that leaves it blank. So is `memory_mib`."""
    memory_mib: Floats | None = None
    caveat: str | None = field(default=None, kw_only=True)
    """What makes savings on it look larger than they are."""
    read_as: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """For each figure, the columns or the query that it came from, and in what unit."""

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
    """A reading for each VM in each row in which it runs, by row and then by VM. Rows without any cost nothing."""

    times: Floats
    step: float
    names: tuple[str, ...]
    """By first appearance and then by name, so that cutting off the future changes no earlier reading."""
    row: Ints
    """Each reading's place in `times`."""
    vm: Ints
    """Each reading's place in `names`."""
    cpu: Floats
    vcpus: Floats | None = None
    memory_mib: Floats | None = None
    resident_mib: Floats | None = None
    """NaN where it is not known."""
    homes: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """By VM, the host on which it starts if it runs in the first row."""
    caveat: str | None = field(default=None, kw_only=True)
    read_as: Mapping[str, str] = field(default_factory=dict, kw_only=True)

    @classmethod
    def from_grids(cls, times: Floats, step: float, names: Sequence[str], cpu: Floats, *sizes: Floats | None) -> Self:
        """The grids are [row, VM], and `cpu` is NaN where a VM is not running."""
        row, vm = np.nonzero(~np.isnan(cpu))
        known = (None if size is None else size[row, vm] for size in sizes)
        return cls(times, step, tuple(names), row, vm, cpu[row, vm], *known)

    @property
    def figures(self) -> tuple[Floats, Floats | None, Floats | None, Floats | None]:
        """In the order of a `VmSample`'s."""
        return self.cpu, self.vcpus, self.memory_mib, self.resident_mib

    def by_row(self) -> list[slice]:
        """Each row's readings."""
        return [slice(*ends) for ends in pairwise(np.searchsorted(self.row, np.arange(len(self.times) + 1)).tolist())]

    def row_sums(self, figures: Floats) -> Floats:
        # One VM after another, so that not even rounding depends on how many VMs come later.
        return np.bincount(self.row, figures, len(self.times)).astype(np.float64, copy=False)

    def totals(self) -> TotalsTrace:
        vcpus, memory = (None if size is None else self.row_sums(size) for size in (self.vcpus, self.memory_mib))
        return TotalsTrace(self.times, self.step, self.row_sums(self.cpu), vcpus, memory)


def check_readings(count: int) -> None:
    if count > MAX_READINGS:
        raise BadInputError(
            f"that is past the limit of {MAX_READINGS:,} readings of VMs; use a shorter period, or totals"
        )


def by_arrival(names: Sequence[str], row: Ints, vm: Ints | Codes) -> tuple[tuple[str, ...], Ints]:
    """The names that have readings, in a trace's order, and each reading's place among them."""
    never = int(row.max(initial=0)) + 1
    arrivals = np.full(len(names), never)
    np.minimum.at(arrivals, vm, row)
    keys = list(zip(arrivals.tolist(), names, strict=True))
    order = sorted(range(len(names)), key=keys.__getitem__)
    return tuple(names[index] for index in order[: np.count_nonzero(arrivals < never)]), np.argsort(order)[vm]


def completed(trace: VmTrace) -> VmTrace:
    """Sorts readings that are in any order. An unknown size becomes the VM's last, or else its first."""
    names, vm = by_arrival(trace.names, trace.row, trace.vm)
    order = np.argsort(trace.row * len(names) + vm, kind="stable")
    vm, cpu = vm[order], trace.cpu[order]
    vcpus, memory, resident = (None if s is None or np.isnan(s).all() else s[order] for s in trace.figures[1:])
    if vcpus is not None:
        peaks = np.ones(len(names))
        np.maximum.at(peaks, vm, np.ceil(cpu))
        vcpus = _filled(vcpus, vm, peaks[vm])
    if memory is not None:
        memory = _filled(memory, vm, 0.0)  # a simulation then says that its result is only an upper bound
    trace = replace(trace, names=names, row=trace.row[order], vm=vm)
    return replace(trace, cpu=cpu, vcpus=vcpus, memory_mib=memory, resident_mib=resident)


def _filled(size: Floats, vm: Ints, otherwise: Floats | float) -> Floats:
    size = carried_forward(carried_forward(size, vm)[::-1], vm[::-1])[::-1]
    return np.where(np.isnan(size), otherwise, size)


def carried_forward(size: Floats, vm: Ints) -> Floats:
    """Gives a blank size the VM's last one, if it has had any."""
    if not np.isnan(size).any():
        return size
    import pandas as pd

    return np.array(pd.Series(size).groupby(vm).ffill(), np.float64)


def usual_step(intervals: Floats) -> float:
    """The step that most of these intervals, all above zero, stand for."""
    typical = float(np.quantile(intervals, 0.5, method="lower"))
    if (intervals == typical).mean() > 0.9:
        return round(typical, 3) or typical
    mean = float(intervals[np.abs(intervals - typical) < typical / 2].mean())
    nearest = float(_USUAL_STEPS[np.abs(_USUAL_STEPS - mean).argmin()])
    return nearest if abs(nearest - mean) < 0.05 * mean else float(f"{mean:.4g}")


def slots(times: Floats, step: float) -> Ints:
    """Numbers the steps that these sorted stamps fall in, cutting where the stamps are sparsest."""
    phases = np.sort(times % step)
    spaces = np.diff(phases, append=phases[0] + step)
    cuts = (phases + spaces / 2)[spaces >= 0.9 * spaces.max()]
    # Of equally good ones, that which leaves the first step whole.
    cut = float(cuts[((times[0] - cuts) % step).argmin()])
    return np.floor((times - cut) / step).astype(np.int64)


def resample(trace: TotalsTrace, step: float) -> TotalsTrace:
    """The mean over each multiple of `step` since 1970 that the rows cover at least half of. Gaps stay gaps."""
    if trace.step > COARSEST_STEP:
        raise BadInputError(
            f"the rows are {span(trace.step)} apart, which hides the daily cycle; the limit is {span(COARSEST_STEP)}"
        )
    if not len(trace.times):
        return TotalsTrace(trace.times, step, trace.cpu)
    row, number, share = _pieces(trace, step)
    numbers, piece_of = np.unique(number, return_inverse=True)

    def means(values: Floats) -> Floats:
        known = np.bincount(piece_of, share * ~np.isnan(values[row]))
        total = np.bincount(piece_of, share * np.nan_to_num(values[row]))
        return total / np.where(known >= 0.5, known, np.nan)

    cpu = means(trace.cpu)
    sizes = (None if size is None else means(size) for size in (trace.vcpus, trace.memory_mib))
    return TotalsTrace(numbers.astype(np.float64) * step, step, cpu, *sizes).rows(~np.isnan(cpu))


def resample_vms(trace: VmTrace, kept: Mask, times: Floats, step: float) -> Iterator[VmSample]:
    """The steps at these `times`, which `resample` made of the `kept` rows. A size is the largest within its step."""
    rows: Ints = np.flatnonzero(kept)
    row, number, share = _pieces(TotalsTrace(trace.times[rows], trace.step, np.zeros(len(rows))), step)
    by_row = trace.by_row()
    for time in times.tolist():
        pieces = slice(*np.searchsorted(number, [round(time / step), round(time / step) + 1]))
        within, shares = rows[row[pieces]], share[pieces]
        readings = slice(by_row[within[0]].start, by_row[within[-1]].stop)
        ran, vm = np.unique(trace.vm[readings], return_inverse=True)
        weights = np.bincount(within - within[0], shares)[trace.row[readings] - within[0]]
        figures = np.full((len(trace.figures), len(ran)), np.nan)
        figures[0] = np.bincount(vm, weights * trace.cpu[readings]) / shares.sum()
        for largest, size in zip(figures[1:], trace.figures[1:], strict=True):
            if size is not None:
                np.fmax.at(largest, vm, size[readings])
        yield VmSample(time, tuple(map(trace.names.__getitem__, ran.tolist())), figures)


def _pieces(trace: TotalsTrace, step: float) -> tuple[Ints, Ints, Floats]:
    """One for each step that each row touches, in order: the row, the step's number, and the share that is covered."""
    starts, ends = _covered(trace, step)
    check_steps((ends - starts).sum(), step)
    first = np.floor(starts / step).astype(np.int64)
    touched = np.ceil(ends / step).astype(np.int64) - first
    row = np.repeat(np.arange(len(starts)), touched)
    number = first[row] + np.arange(len(row)) - (np.cumsum(touched) - touched)[row]
    return row, number, (np.minimum(ends[row], (number + 1) * step) - np.maximum(starts[row], number * step)) / step


def check_steps(seconds: float, step: float) -> None:
    if seconds / step > MAX_STEPS:
        raise BadInputError(f"that is more than the limit of {MAX_STEPS:,} steps of {span(step)}; give a later --since")


def _covered(trace: TotalsTrace, step: float) -> tuple[Floats, Floats]:
    """Each row lasts until the next, unless that is so late that one is missing."""
    starts = trace.times
    if trace.step == step:
        # Blending neighbours would flatten the peaks, so rows that are merely offset from the steps move onto them.
        numbers = slots(starts, step)
        starts = (numbers + np.round(np.median(starts / step - numbers))) * step
        return starts, starts + step
    following = np.append(starts[1:], np.inf)
    return starts, np.where(following - starts < 1.5 * trace.step, following, starts + trace.step)
