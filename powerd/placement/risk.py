"""The chance that a resource is overloaded, from a beta law with the mean and deviation of its utilisation."""

from dataclasses import dataclass
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from powerd.cluster.columns import Floats, Mask

_STEADY = 1e-9
# With both shapes above this, a beta law is normal to within 1e-6, and the incomplete beta function gets slow.
_NORMAL_SHAPE = 1e11


@overload
def overload_risk(mu: float, sigma: float, threshold: float) -> float: ...
@overload
def overload_risk(mu: NDArray[Any], sigma: ArrayLike, threshold: ArrayLike) -> Floats: ...
@overload
def overload_risk(mu: ArrayLike, sigma: ArrayLike, threshold: ArrayLike) -> float | Floats: ...
def overload_risk(mu: ArrayLike, sigma: ArrayLike, threshold: ArrayLike) -> float | Floats:
    """P(utilisation > threshold). All three are shares of capacity, as scalars or arrays that broadcast.

    A mean above 1 gives 1, and so does input that is not finite or a negative deviation: neither is safe.
    """
    from scipy.special import betainc, ndtr

    mean, deviation, limit = (np.asarray(value, np.float64) for value in (mu, sigma, threshold))
    with np.errstate(all="ignore"):
        valid = np.isfinite(mean + deviation + limit) & (deviation >= 0) & (mean <= 1) & (limit >= 0)
        varies = valid & (deviation >= _STEADY) & (mean > 0) & (limit < 1)
        concentration = mean * (1 - mean) / (deviation * deviation) - 1
        alpha, beta = mean * concentration, (1 - mean) * concentration
        # Where no beta law has these moments, their limit is all or nothing: full with a chance of `mean`.
        risk = np.where(varies, mean, (mean > limit) | ~valid)
        fits = varies & (concentration > 0)
        normal = fits & (np.minimum(alpha, beta) > _NORMAL_SHAPE)
        if normal.any():
            risk = np.where(normal, ndtr((mean - limit) / deviation), risk)
            fits = fits & ~normal
    if alpha.shape != risk.shape or limit.ndim:
        alpha, beta, limit = np.broadcast_arrays(alpha, beta, limit)
        limit = limit[fits]
    # The mirrored law gives the upper tail without subtracting from 1.
    risk[fits] = betainc(beta[fits], alpha[fits], 1 - limit)
    return risk if risk.ndim else float(risk)


def blend(mean: Floats, forecast: Floats, weight: float) -> Floats:
    """Moves the mean towards the forecast, except where that is NaN."""
    return np.where(np.isnan(forecast), mean, mean + weight * (forecast - mean))


def overload_priority(risk: Floats, tolerated: float) -> Floats:
    """1 without risk, falling to 0 at the tolerated risk."""
    if tolerated <= 0:
        return np.where(risk <= 0, 1.0, 0.0)
    return 1 - np.sqrt(np.minimum(risk / tolerated, 1.0))


def balance_priority(mu: Floats, sigma: Floats) -> Floats:
    """1 for an idle and steady resource, falling with both load and spread."""
    return 1 - (_share(mu) + np.sqrt(_share(sigma))) / 2


def _share(values: Floats) -> Floats:
    """Within 0..1, and the worst where it is NaN."""
    return np.maximum(np.fmin(values, 1.0), 0.0)


@dataclass(frozen=True, eq=False)
class Assessment:
    """One resource on each host, after an addition."""

    mu: Floats
    """Above 1 where it is overcommitted."""
    sigma: Floats
    risk: Floats
    tolerated: float

    @property
    def accepted(self) -> Mask:
        return (self.risk <= self.tolerated) & (self.mu <= 1)

    @property
    def overload(self) -> Floats:
        return overload_priority(self.risk, self.tolerated)

    @property
    def balance(self) -> Floats:
        return balance_priority(self.mu, self.sigma)


def assess(
    capacity: Floats,
    used: Floats,
    deviation: Floats | float,
    added: Floats | float,
    *,
    forecast: Floats | None = None,
    threshold: float = 0.9,
    tolerated: float = 0.3,
    forecast_weight: float = 0.2,
) -> Assessment:
    """`used`, `deviation` and `forecast` describe use, in the unit of `capacity`.

    A host without capacity, or with a figure that is NaN, is not accepted.
    """
    if not (0 <= threshold <= 1 and 0 <= tolerated <= 1 and 0 <= forecast_weight <= 1):
        raise ValueError("the threshold, the tolerated risk and the forecast's weight must be between 0 and 1")
    expected = used if forecast is None else blend(used, forecast, forecast_weight)
    size = np.where(capacity > 0, capacity, np.nan)
    mu, sigma = (np.maximum(expected, 0.0) + added) / size, deviation / size
    return Assessment(mu, sigma, overload_risk(mu, sigma, threshold), tolerated)
