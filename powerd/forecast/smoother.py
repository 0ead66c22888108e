"""The additive Holt-Winters filter for one season, kept up to date between fits."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from powerd.cluster.columns import Floats, Ints
from powerd.forecast.fitting import Fit, History

HOUR, DAY, WEEK = 3600, 86400, 604800


@dataclass(frozen=True)
class Season:
    """A cycle of the local clock, cut into slots of at least one step."""

    name: str
    seconds: float
    slots: int
    window: int
    """How many slots a fit looks back."""

    @classmethod
    def of(cls, name: str, seconds: float, step: float, most_slots: int, cycles: int = 0) -> "Season":
        slots = max(1, min(most_slots, int(seconds // step)))
        return cls(name, seconds, slots, slots * cycles)


class Smoother:
    """Times are seconds on the local clock, at the middle of a step."""

    def __init__(self, season: Season, step: float, horizons: Ints, alpha: float = 0.0, gamma: float = 0.0) -> None:
        self.season = season
        self.alpha, self.gamma = alpha, gamma
        self.level = 0.0
        self.profile: Floats = np.zeros(season.slots)
        self.closed = 0
        """How many slots it has seen."""
        self._step = step
        self._slot_seconds = season.seconds / season.slots
        self._history: deque[tuple[int, float]] = deque(maxlen=season.window)
        self._open_slot, self._sum, self._samples = 0, 0.0, 0
        self._distances: Ints = np.array([0, *horizons])
        self._in_slots: Floats = self._distances * step / self._slot_seconds
        self._centres = np.arange(-1, season.slots + 1) + 0.5
        self._wrapped = np.arange(-1, season.slots + 1) % season.slots

    @property
    def fitted(self) -> bool:
        return self.alpha > 0

    def add(self, time: float, value: float) -> None:
        slot = int(time // self._slot_seconds)
        if self._samples and slot != self._open_slot:
            self._close()
        self._open_slot = slot
        self._sum += value
        self._samples += 1
        if (time + self._step) // self._slot_seconds != slot:
            self._close()

    def restart(self, time: float, value: float) -> None:
        """After a long gap the old level says nothing, and its error must not be taken for a season."""
        if self._samples:
            self._close()
        self.level = value - self.ahead(time).item(0)

    def ahead(self, time: float) -> Floats:
        """The seasonal term now, and then at each horizon."""
        position = time % self.season.seconds / self._slot_seconds
        if self._slot_seconds == self._step:
            return self.profile.take(self._distances + int(position), mode="wrap")
        positions: Floats = (self._in_slots + position) % self.season.slots
        return np.interp(positions, self._centres, self.profile[self._wrapped])

    def history(self) -> History:
        return History(self.season.slots, self.season.window, tuple(self._history), self.closed)

    def adopt(self, fit: Fit) -> None:
        """Takes over a fit's state, and runs it over the slots that closed while the fit was being made."""
        self.alpha, self.gamma, self.level, self.profile = fit.alpha, fit.gamma, fit.level, fit.profile.copy()
        for back in range(min(self.closed - fit.closed, len(self._history)), 0, -1):
            self._filter(*self._history[-back])

    def _close(self) -> None:
        mean = self._sum / self._samples
        self._sum, self._samples = 0.0, 0
        self._history.append((self._open_slot, mean))
        self.closed += 1
        self._filter(self._open_slot, mean)

    def _filter(self, slot: int, value: float) -> None:
        phase = slot % self.season.slots
        seasonal = self.profile.item(phase)
        error = value - self.level - seasonal
        self.level += self.alpha * error
        self.profile[phase] = seasonal + self.gamma * error
