"""The latest entries of a few series."""

import numpy as np

from powerd.cluster.columns import Floats


class Recent:
    """Adding never overwrites an entry, so a view that was handed out stays as it was."""

    def __init__(self, series: int, length: int) -> None:
        self._length = length
        self._buffer = np.zeros((series, 2 * length))
        self._end = 0
        self.rows: Floats = self._buffer[:, :0]
        """[series, entry], oldest first."""

    def add(self, *values: float) -> None:
        if self._end == self._buffer.shape[1]:
            self._buffer, self._end = np.roll(self._buffer, self._length, axis=1), self._length
        self._buffer[:, self._end] = values
        self._end += 1
        self.rows = self._buffer[:, max(0, self._end - self._length) : self._end]
