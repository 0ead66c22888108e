"""The beat of stamps that may jitter and have gaps."""

import numpy as np

from powerd.cluster.columns import Floats, Ints

_USUAL_STEPS = np.array([1, 2, 5, 10, 15, 20, 30, 60, 120, 180, 300, 600, 900, 1200, 1800, 3600, 7200, 21600, 86400])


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
    widest = spaces.argmax()
    cut = float(phases[widest] + spaces[widest] / 2)
    return np.floor((times - cut) / step).astype(np.int64)
