"""The online forecaster of one pool's demand."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from powerd.cluster.columns import Floats
from powerd.cluster.demand import Bands, Capacity, DemandOutlook
from powerd.cluster.records import Sample
from powerd.settings.root import Settings

_KEPT = 4096
_ALPHA = 0.5


class DemandForecaster:
    def __init__(self, settings: Settings, lead_seconds: float) -> None:
        self._step = settings.forecast.step
        self._follows_cpu = settings.forecast.follow == "cpu"
        self.history_seconds = _KEPT * self._step
        self._rows = np.zeros((5, 2 * _KEPT))  # time, load, memory and the two errors
        self._count = self._end = 0
        self._level = np.zeros(2)
        self._spread = np.zeros(2)

    def warm(self, samples: Iterable[Sample]) -> None:
        for sample in samples:
            self.add(sample)

    def add(self, sample: Sample) -> None:
        if self._count and sample.time <= self._rows[0, self._end - 1]:
            return
        if self._end == 2 * _KEPT:
            self._rows, self._end = np.roll(self._rows, _KEPT, axis=1), _KEPT
        values = np.array([sample.cpu if self._follows_cpu else sample.vcpus, sample.memory_mib])
        error = values - self._level if self._count else np.zeros(2)
        self._level = values - (1 - _ALPHA) * error
        self._spread += 0.05 * (error**2 - self._spread)
        self._rows[:, self._end] = sample.time, *values, *error
        self._count += 1
        self._end += 1

    def refit_due(self) -> Callable[[], object] | None:
        return None

    def adopt(self, result: object) -> None:
        """Takes what a refit returned or raised."""

    def outlook(self, lead_seconds: float, host_cores: float) -> DemandOutlook:
        times, load, memory = self._rows[:3, : self._end]
        if not self._count:
            return DemandOutlook(0, 0.0, "none", None, None, None, times, load, memory)
        newest = times[-1] + self._step
        steps = math.ceil(lead_seconds / self._step) + 1
        widening = np.sqrt(1 + _ALPHA**2 * np.arange(steps))
        cpu, mib = (_bands(newest, self._level[i], math.sqrt(self._spread[i]) * widening) for i in range(2))
        cores, memory_mib = float(cpu.high95[-1]), float(mib.high95[-1])
        hold = slice(-10 * steps, None)
        capacity = Capacity(
            cores,
            max(cores, float(load[hold].max())),
            memory_mib,
            max(memory_mib, float(memory[hold].max())),
            newest + steps * self._step,
            0.95,
        )
        return DemandOutlook(self._count, newest, "simple smoothing", None, cpu, mib, times, load, memory, capacity)


def _bands(start: float, level: float, deviation: Floats) -> Bands:
    return Bands(start, *(np.maximum(level + z * deviation, 0) for z in (0, -1.281552, 1.281552, -1.959964, 1.959964)))
