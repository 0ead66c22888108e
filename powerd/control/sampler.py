"""Turns what ticks see, whenever they come, into means over forecast steps."""

import math
from typing import NamedTuple

import numpy as np

from powerd.cluster.columns import Floats

_ROUNDING = 1e-6


class StepMeans(NamedTuple):
    time: float
    figures: list[float]
    vm_cpu: Floats


class Sampler:
    def __init__(self, step: float, interval: float, origin: float) -> None:
        """Steps begin at `origin` plus whole steps."""
        self._step, self._interval, self._origin = step, interval, origin
        self._last = -math.inf
        self._open: int | None = None
        self._seconds = 0.0
        self._means: list[float] = []
        self._vm_cpu: Floats = np.zeros(0)

    def covered(self, now: float) -> float:
        """The seconds that a reading at `now` speaks for: since the one before, unless there was a gap."""
        elapsed = now - self._last
        return max(0.0, elapsed) if elapsed < 1.5 * self._interval + min(self._step / 4, 30) else self._interval

    def add(self, now: float, figures: list[float], vm_cpu: Floats) -> list[StepMeans]:
        """The steps that have ended. A step in which nothing was seen is a gap, and is left out."""
        start, ended = now - self.covered(now), []
        self._last = now
        while start < now - _ROUNDING:
            index = math.floor((start - self._origin + _ROUNDING) / self._step)
            if self._open is not None and self._open != index:
                ended.append(self._close(self._open))
            step_end = self._origin + (index + 1) * self._step
            self._blend(index, min(now, step_end) - start, figures, vm_cpu)
            if now >= step_end - _ROUNDING:
                ended.append(self._close(index))
            start = step_end
        return ended

    def _blend(self, index: int, seconds: float, figures: list[float], vm_cpu: Floats) -> None:
        if self._open is None:
            self._open, self._seconds, self._means, self._vm_cpu = index, seconds, figures, vm_cpu
            return
        self._seconds += seconds
        share = seconds / self._seconds
        self._means = [mean + share * (figure - mean) for mean, figure in zip(self._means, figures, strict=True)]
        known = min(len(self._vm_cpu), len(vm_cpu))
        blended = vm_cpu.copy()
        blended[:known] = self._vm_cpu[:known] + share * (vm_cpu[:known] - self._vm_cpu[:known])
        self._vm_cpu = blended

    def _close(self, index: int) -> StepMeans:
        self._open = None
        return StepMeans(self._origin + index * self._step, self._means, self._vm_cpu)
