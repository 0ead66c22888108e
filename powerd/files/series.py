"""What stamps and figures show when rows are of several series. `times` are in order."""

from collections.abc import Sequence

import numpy as np

from powerd.cluster.columns import Floats, Ints, Mask
from powerd.cluster.reasons import span
from powerd.files.columns import suggests_a_total
from powerd.files.demand import COARSEST_STEP, usual_step

_POLLING_PERIODS = (10, 15, 20, 30, 60, 120, 180, 240, 300, 600, 900, 1800, 3600)
_JITTER_SECONDS = 2.5
# Real demand does alternate between rows that are 5 minutes apart, or in a longer cycle, as where cron drives it.
_CLOSE_SECONDS, _LONGEST_TURN = 290, 900
# Agents poll CPU at least this often. A VM with rarer rows may really run only now and then.
_SLOWEST_POLLING = 300
_FEWEST_SUMS, _SUMS_JUDGED = 10, 1000


def closest_interval(intervals: Floats) -> float | None:
    """How far apart the closest rows are, if the stamps are uneven."""
    closest = float(np.quantile(intervals, 0.2))
    return closest if closest <= intervals[intervals <= COARSEST_STEP].sum() / len(intervals) / 2 else None


def slowest_polling(intervals: Floats, series: Ints) -> float:
    """The longest period at which one of the series is steadily polled, or 0. Each interval has its series."""
    counts = np.bincount(series)
    shortest = np.full(len(counts), np.inf)
    np.minimum.at(shortest, series, intervals)
    on_time = intervals < 1.25 * shortest[series]
    polled = (counts >= 10) & (np.bincount(series, on_time) >= 0.8 * counts) & (shortest <= _SLOWEST_POLLING)
    return usual_step(intervals[on_time & (series == np.where(polled, shortest, 0).argmax())]) if polled.any() else 0.0


def sum_of_the_rest(columns: list[Floats], names: Sequence[str]) -> int | None:
    """Which column is the total of all the others, if one is."""
    if len(columns) < 3 or len(columns[0]) < _FEWEST_SUMS:
        return None
    some = np.nan_to_num([column[:: 1 + len(column) // _SUMS_JUDGED] for column in columns])
    *_, second, first = np.argsort(some.sum(axis=1), kind="stable").tolist()
    total, largest = some[first], some[second]
    rest = some.sum(axis=0) - total - largest
    # Columns that are multiples of one another add up by chance, so the rest must move in a way of their own.
    line = np.stack([largest, np.ones(len(largest))], axis=1)
    own = (rest - line @ np.linalg.lstsq(line, rest, rcond=None)[0]).std() - 1e-9 * total.mean()
    # So do two equal columns beside one that is mostly 0.
    evidence = min(own, np.abs(total - largest).mean())
    tolerance = min(np.inf if suggests_a_total(names[first]) else evidence / 4, total.mean() / 50)
    return first if np.abs(total - largest - rest).mean() < tolerance else None


def are_labels(series: Ints, cpu: Floats, fractions: bool) -> bool:
    """For figures that take turns. In a single series, a row is more like the next than like one a whole turn on."""
    order = np.argsort(series, kind="stable")
    again = np.diff(series[order]) == 0
    turns = again & (np.diff(order) > 1)
    if turns.sum() < 4:
        return False
    to_next = np.median(np.abs(np.diff(cpu))[np.diff(series) != 0])
    in_turn = np.median(np.abs(np.diff(cpu[order]))[turns])
    # Series that come and go take turns only for a while, and so may a count by chance.
    throughout = turns.sum() >= 0.6 * again.sum()
    return bool(to_next > 2 * in_turn or (throughout and not (fractions or 0 < to_next < 0.7 * in_turn)))


def take_turns(times: Floats, series: Ints, closest: float | None) -> bool:
    """Whether each series returns with rows of others between: at a steady interval or its multiples, or only after
    far longer than the `closest` rows of uneven stamps are apart. `times` are in order."""
    order = np.argsort(series, kind="stable")
    again = np.diff(series[order]) == 0
    intervals, between = np.diff(times[order])[again], np.diff(order)[again] > 1
    if len(intervals) < len(times) / 3 or between.sum() < max(2, min(len(intervals) / 5, 10)):
        return False
    # A series that misses polls mostly returns within a few. What repeats by chance does so after any time.
    soonest, usual = np.quantile(intervals, [0.05, 0.5])
    if closest is not None and 4 * closest < soonest <= COARSEST_STEP and usual < 3.5 * soonest:
        return True
    # Rows that are closer than that are of different series, unless the labels mean nothing.
    closer, alike = (int((1.5 * gaps < soonest).sum()) for gaps in (np.abs(np.diff(times)), intervals))
    if len(intervals) >= 20 and closer > max(len(times) / 20, 30 * alike) and soonest <= COARSEST_STEP:
        polls = intervals / np.median(intervals[intervals < 1.5 * soonest])
        if (np.abs(polls - polls.round()) < 0.1).mean() >= 0.9:
            return True
    beside = (np.roll(intervals, 1), np.roll(intervals, -1))
    steady = np.any([np.abs(intervals - other) <= 0.25 * intervals for other in beside], axis=0)
    return bool((steady & (intervals > 0) & (intervals <= COARSEST_STEP))[between].mean() >= 0.8)


def sign_of_several(rows: Ints, times: Floats, cpu: Floats) -> str | None:
    """In words, for series that no column tells apart. `rows` are the places in the file."""
    times, first = np.unique(times, return_index=True)
    if len(times) < 6:
        return None
    rows, cpu = rows[first], cpu[first]
    return _in_bunches(times) or _in_blocks(rows, times, cpu) or _on_own_beats(times) or _at_levels(times, cpu)


def _in_bunches(times: Floats) -> str | None:
    """Series that are polled one right after another. Where many miss polls, few intervals are short."""
    intervals = np.diff(times)
    for short in np.quantile(intervals, [0.4, 0.1]):
        starts = np.flatnonzero(intervals > 5 * short) + 1
        counts, periods = np.diff(starts), np.diff(times[starts])
        if np.count_nonzero(counts > 1) < max(2, len(counts) / 10) or 3 * counts.max() > 2 * len(times):
            continue
        period = float(np.median(periods[periods < 1.5 * np.quantile(periods, 0.1)]))
        on_time = np.abs(periods / period - np.maximum((periods / period).round(), 1)) < 0.1
        if period <= 3600 and on_time.mean() >= 0.8 and (len(periods) >= 10 or np.ptp(counts) == 0):
            return f"the rows come up to {counts.max():,} at a time, every {span(period)}"
    return None


def _in_blocks(rows: Ints, times: Floats, cpu: Floats) -> str | None:
    """One series below another, each from the beginning. Either may have its newest row first."""
    in_file = np.argsort(rows)
    if len(np.unique(np.sign(changes := np.diff(cpu[in_file]))[changes != 0])) == 1:
        return None  # sorted by demand
    onward = np.sign(np.diff(in_file))
    block = np.append(0, np.cumsum(onward * onward.sum() < 0))[np.argsort(in_file)]
    lengths = np.bincount(block)
    if np.median(lengths) >= 4 and take_turns(times, block, None):
        return f"the rows go over the same period {len(lengths):,} times"
    return None


def _rows_at(times: Floats, wanted: Floats, within: float) -> tuple[Ints, Mask]:
    """The row that is nearest to each time, and whether it is that near."""
    nearest = np.interp(wanted, times, np.arange(len(times))).round().astype(np.int64)
    return nearest, np.abs(times[nearest] - wanted) <= within


def _on_own_beats(times: Floats) -> str | None:
    """Series that are each polled at a second of their own. One series would go on as its last two rows did."""
    intervals = np.diff(times)
    for within in (0.5, _JITTER_SECONDS):
        goes_on = _rows_at(times, times[1:] + intervals, within + 1)[1]  # stamps may be cut to whole seconds
        for period in _POLLING_PERIODS:
            returns, close = _rows_at(times, times + period, within)[1], intervals < period - within
            pairs = np.count_nonzero(close & returns[:-1] & returns[1:])
            if pairs >= max(8, close.sum() / 20) and pairs > 3 * np.count_nonzero(close & goes_on):
                return f"the stamps are uneven in a pattern that repeats every {span(period)}"
    return None


def _at_levels(times: Floats, cpu: Floats) -> str | None:
    """Series whose stamps are evenly spread. A row is then unlike the next, and like the one a whole turn on."""
    intervals, to_next = np.diff(times), np.abs(np.diff(cpu))
    if not (close := intervals < _CLOSE_SECONDS).any():
        return None
    step = usual_step(intervals[close])
    # A ripple on one series is small beside its level.
    jumps = to_next > 0.15 * np.maximum(cpu[:-1], cpu[1:])
    for period in sorted(p for p in {*_POLLING_PERIODS, *(step * np.arange(2, 9))} if p <= _LONGEST_TURN):
        later, returns = _rows_at(times, times[:-1] + period, step / 4)
        judged = returns & close & (intervals < period - step / 4)
        turns = (jumps & (to_next > 2 * np.abs(cpu[later] - cpu[:-1])))[judged]
        # Noise gives about a third, and a burst in every fourth row half. Few rows must agree better.
        if len(turns) < max(8, len(times) / 20) or turns.mean() <= 0.55 + 1.5 / np.sqrt(len(turns)):
            continue
        # One series that rises and falls in a cycle moves in steps that are small beside its swing.
        rows, sums = np.flatnonzero(judged), np.cumsum(cpu)
        swing = np.abs(cpu[rows] - (sums[later[rows]] - sums[rows]) / (later[rows] - rows))
        if to_next[rows].mean() > 0.7 * swing.mean():
            return f"the figures jump from row to row between levels that return every {span(period)}"
    return None
