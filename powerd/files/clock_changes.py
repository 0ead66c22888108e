"""From what a wall clock showed to when it was."""

from datetime import UTC, datetime, tzinfo

import numpy as np

from powerd.cluster.columns import Floats, Ints, Mask
from powerd.files.table import Codes, Table

# Clocks change on a quarter of an hour, so one look-up serves all times within it.
_QUARTER = 900


def from_wall_clock(
    table: Table, index: int, wall: Floats, local: Mask | bool, zone: tzinfo, series: Codes | None
) -> Floats:
    """Epoch seconds for the rows that are `local`. The order of the rows tells the two passes of a repeated hour."""
    if (fixed := zone.utcoffset(None)) is not None:
        return wall - np.where(local, fixed.total_seconds(), 0.0)
    quarters, quarter = np.unique(wall // _QUARTER, return_inverse=True)
    before, after = (_offsets(quarters, zone, fold)[quarter] * local for fold in (0, 1))
    if (skipped := before < after).any():
        problem = f"was skipped by the clocks in {zone}; name the file's zone, as in --set timezone=UTC"
        raise table.cell_error(index, int(skipped.argmax()), problem)
    seconds: Floats = wall - before
    twice = np.flatnonzero(before > after)
    if not len(twice):
        return seconds
    if np.sign(np.diff(wall)).sum() < 0:
        twice = twice[::-1]
    certain = np.unique(seconds[before == after])
    nights: dict[tuple[int, int], list[int]] = {}
    for row in twice.tolist():
        nights.setdefault((0 if series is None else series[row], round(wall[row] / 86400 / 7)), []).append(row)
    for rows in map(np.array, nights.values()):
        second = _second_pass(wall[rows])
        if second is None:
            problem = f"came twice in {zone}, and the rows' order does not tell which is meant; add offsets, or use UTC"
            raise table.cell_error(index, rows[0], problem)
        if not len(second) and _fit_better_later(seconds[rows], certain, before[rows[0]] - after[rows[0]]):
            second = np.arange(len(rows))
        seconds[rows[second]] = wall[rows[second]] - after[rows[0]]
    return seconds


def _offsets(quarters: Floats, zone: tzinfo, fold: int) -> Floats:
    walls = (datetime.fromtimestamp(quarter * _QUARTER, UTC) for quarter in quarters.tolist())
    return np.array([wall.timestamp() - wall.replace(tzinfo=zone, fold=fold).timestamp() for wall in walls])


def _fit_better_later(seconds: Floats, certain: Floats, shift: float) -> bool:
    """For a trace with just one of the two passes, as when it begins in the second: which leaves the smaller gaps."""
    place = np.searchsorted(certain, seconds[0])
    gaps = [
        np.append(seconds.min() + by - certain[:place][-1:], certain[place:][:1] - seconds.max() - by)
        for by in (0, shift)
    ]
    return bool(gaps[1].max(initial=0) < gaps[0].max(initial=0))


def _second_pass(wall: Floats) -> Ints | None:
    """Which of one night's rows came after the clocks went back."""
    back = np.flatnonzero(np.diff(wall) < 0)
    if len(back) == 1:
        return np.arange(back[0] + 1, len(wall))
    if len(back):
        return None
    if len(wall) % 2 == 0 and (wall[::2] == wall[1::2]).all():
        return np.arange(1, len(wall), 2)
    return np.arange(0)
