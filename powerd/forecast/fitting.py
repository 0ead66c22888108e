"""Fits Holt-Winters with statsmodels. Pure, and slow enough to belong in a worker thread."""

import warnings
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from powerd.cluster.columns import Floats

# A fit judges one step ahead, from a profile that has seen the whole window. Left free, it would let the level
# swallow the season and freeze the profile. The blend has fast levels of its own.
_ALPHA_BOUNDS = (0.01, 0.08)
_GAMMA_BOUNDS = (0.1, 0.5)
_LEVEL_ONLY_BOUNDS = (0.05, 1.0)

FIRST_ALPHA = 0.5
"""Of the model without a season, until there is something to fit."""


@dataclass(frozen=True)
class History:
    slots: int
    """In one season; 1 for none."""
    window: int
    means: tuple[tuple[int, float], ...]
    """Slot numbers with their mean demand. Numbers skip in a gap, and repeat when the clock goes back."""
    closed: int


@dataclass(frozen=True, eq=False)
class Fit:
    alpha: float
    gamma: float
    level: float
    profile: Floats
    """By slot number modulo the season's length."""
    closed: int
    """That of the history which it rests on."""


def fit_holt_winters(history: History) -> Fit:
    first, values = _with_gaps(history)
    slots = history.slots
    centre, spread = float(np.nanmean(values)), float(np.nanstd(values))
    if spread <= 1e-9 * abs(centre):
        alpha, gamma = (_ALPHA_BOUNDS[1], _GAMMA_BOUNDS[0]) if slots > 1 else (FIRST_ALPHA, 0.0)
        return Fit(alpha, gamma, centre, np.zeros(slots), history.closed)

    # In standard units, so that the optimiser's tolerances suit cores and MiB alike.
    values = (values - centre) / spread
    profile = _typical_profile(values, slots)
    seasonal = np.resize(profile, len(values))
    levels = _bridged(values - seasonal)
    result = _optimise(levels + seasonal, float(levels[:slots].mean()), profile)
    alpha, gamma = float(result.params["smoothing_level"]), 0.0
    if slots > 1:
        gamma = float(result.params["smoothing_seasonal"])
        profile = np.roll(result.season[-slots:], first + len(values))
    level = centre + spread * float(result.level[-1])
    if not np.isfinite(alpha + gamma + level + profile.sum()):
        raise ArithmeticError("the fitted model is not finite")
    return Fit(alpha, gamma, level, spread * profile, history.closed)


def _optimise(values: Floats, level: float, profile: Floats) -> Any:
    options: dict[str, Any] = {"bounds": {"smoothing_level": _LEVEL_ONLY_BOUNDS}}
    start = [0.2]
    if len(profile) > 1:
        bounds = {"smoothing_level": _ALPHA_BOUNDS, "smoothing_seasonal": _GAMMA_BOUNDS}
        options = {"seasonal": "add", "seasonal_periods": len(profile), "initial_seasonal": profile, "bounds": bounds}
        start = [0.05, 0.2]
    model = _model_class()(values, initialization_method="known", initial_level=level, **options)
    with np.errstate(all="ignore"):  # the information criteria of a perfect fit take the logarithm of 0
        return model.fit(start_params=start, use_brute=False)


@cache
def _model_class() -> Any:
    from statsmodels.tools.sm_exceptions import ConvergenceWarning
    from statsmodels.tsa.holtwinters import ExponentialSmoothing

    # Any rates within the bounds make a stable filter, and the blend judges it by its errors.
    warnings.filterwarnings("ignore", category=ConvergenceWarning)
    return ExponentialSmoothing


def _with_gaps(history: History) -> tuple[int, Floats]:
    """The first slot's number, and a value for each slot from there: NaN where there is none."""
    numbers, means = np.array(history.means).T
    numbers = numbers.astype(np.int64)
    # Whole seasons are cut out of a long gap, which keeps the phase and bounds the length.
    skipped = np.maximum(np.diff(numbers, prepend=numbers[0]) - 1, 0) // history.slots * history.slots
    numbers -= skipped.cumsum()
    kept = numbers > numbers.max() - 4 * history.window
    first = int(numbers[kept].min())
    values = np.full(max(numbers.max() - first + 1, 2 * history.slots), np.nan)
    values[numbers[kept] - first] = means[kept]
    return first, values


def _bridged(values: Floats) -> Floats:
    known = np.flatnonzero(~np.isnan(values))
    return np.interp(np.arange(len(values)), known, values[known])


def _typical_profile(values: Floats, slots: int) -> Floats:
    """Each slot's usual distance from the moving average of one season."""
    if slots == 1:
        return np.zeros(1)
    average = np.convolve(_bridged(values), np.full(slots, 1 / slots), "valid")
    distances = values - np.pad(average, (slots // 2, (slots - 1) // 2), "edge")
    whole = np.pad(distances, (0, -len(values) % slots), constant_values=np.nan)
    cycles = np.ma.masked_invalid(whole.reshape(-1, slots))
    # Clipping keeps a one-off spike from coming back every season.
    usual = np.ma.median(cycles, axis=0)  # type: ignore[no-untyped-call]
    limit = 4 * np.ma.mean(np.abs(cycles - usual))
    profile: Floats = (usual + (cycles - usual).clip(-limit, limit).mean(axis=0)).filled(0.0)
    return profile
