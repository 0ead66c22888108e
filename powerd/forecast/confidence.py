"""How sure it is that demand stays under a figure for a whole boot."""

from bisect import bisect_right, insort
from collections import deque

_KEPT = 2016
_HIGHEST = 0.95
_ROUNDING = 1e-9


class PeakRecord:
    """How far recent peaks were from the forecast, each in units of the band at the time."""

    def __init__(self) -> None:
        self._open: deque[tuple[int, float, float]] = deque()
        self._latest: deque[tuple[int, float]] = deque()  # each one higher than all after it
        self._scores: deque[float] = deque()
        self._sorted: list[float] = []

    def add(self, index: int, load: float, until: int, forecast: float, width: float) -> None:
        """Takes a step's load, and the highest forecast and widest band from the next step to step `until`."""
        while self._latest and self._latest[-1][1] <= load:
            self._latest.pop()
        self._latest.append((index, load))
        while self._open and self._open[0][0] <= index:
            end, expected, unit = self._open.popleft()
            if end == index:
                self._keep(_score(self._latest[0][1], expected, unit))
        self._open.append((until, forecast, width))
        while self._latest and self._latest[0][0] <= self._open[0][0] - (until - index):
            self._latest.popleft()

    def chance(self, cores: float, forecast: float, width: float) -> float:
        """That the coming peak is at most `cores`. A short record claims less."""
        below = bisect_right(self._sorted, _score(cores * (1 + _ROUNDING), forecast, width))
        return min(_HIGHEST, below / (len(self._sorted) + 1))

    def _keep(self, score: float) -> None:
        if len(self._scores) == _KEPT:
            del self._sorted[bisect_right(self._sorted, self._scores.popleft()) - 1]
        self._scores.append(score)
        insort(self._sorted, score)


def _score(cores: float, forecast: float, width: float) -> float:
    return (cores - forecast) / (width + _ROUNDING * (1 + forecast))
