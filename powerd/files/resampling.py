"""Puts a trace on the steps in which the daemon records demand."""

import numpy as np

from powerd.cluster.columns import Floats
from powerd.cluster.reasons import span
from powerd.errors import BadInputError
from powerd.files.demand import TotalsTrace
from powerd.files.steps import slots

MAX_STEPS = 2_000_000
COARSEST_STEP = 6 * 3600


def resample(trace: TotalsTrace, step: float) -> TotalsTrace:
    """The mean over each multiple of `step` since 1970 that the rows cover at least half of. Gaps stay gaps."""
    if trace.step > COARSEST_STEP:
        raise BadInputError(
            f"the rows are {span(trace.step)} apart, which hides the daily cycle; the limit is {span(COARSEST_STEP)}"
        )
    if not len(trace.times):
        return TotalsTrace(trace.times, step, trace.cpu)
    starts, ends = _covered(trace, step)
    check_steps((ends - starts).sum(), step)
    first = np.floor(starts / step).astype(np.int64)
    touched = np.ceil(ends / step).astype(np.int64) - first
    # One piece for each step that each row touches.
    row = np.repeat(np.arange(len(starts)), touched)
    number = first[row] + np.arange(len(row)) - (np.cumsum(touched) - touched)[row]
    share = (np.minimum(ends[row], (number + 1) * step) - np.maximum(starts[row], number * step)) / step
    numbers, piece_of = np.unique(number, return_inverse=True)

    def means(values: Floats) -> Floats:
        known = np.bincount(piece_of, share * ~np.isnan(values[row]))
        total = np.bincount(piece_of, share * np.nan_to_num(values[row]))
        return total / np.where(known >= 0.5, known, np.nan)

    cpu = means(trace.cpu)
    sizes = (None if size is None else means(size) for size in (trace.vcpus, trace.memory_mib))
    return TotalsTrace(numbers * float(step), step, cpu, *sizes).rows(~np.isnan(cpu))


def check_steps(seconds: float, step: float) -> None:
    if seconds / step > MAX_STEPS:
        raise BadInputError(f"that is more than the limit of {MAX_STEPS:,} steps of {span(step)}; give a later --since")


def _covered(trace: TotalsTrace, step: float) -> tuple[Floats, Floats]:
    """Each row lasts until the next, unless that is so late that one is missing."""
    starts = trace.times
    if trace.step == step:
        # Blending neighbours would flatten the peaks, so rows that are merely off the beat move onto it.
        numbers = slots(starts, step)
        starts = (numbers + np.round(np.median(starts / step - numbers))) * step
        return starts, starts + step
    following = np.append(starts[1:], np.inf)
    return starts, np.where(following - starts < 1.5 * trace.step, following, starts + trace.step)
