"""Learns how wide the 95% band must be on each side, by quantile regression on out-of-sample errors."""

from collections.abc import Sequence

import numpy as np

from powerd.cluster.columns import Floats
from powerd.forecast.prediction import CHANCES, HIGH95
from powerd.forecast.signals import FIRST_WIDTH_WEIGHTS

_CAUTION = 60
"""How many samples the first weights are worth."""
_HALF_LIFE = 4000
_ROUNDS = 2
_SOFTNESS = 0.1
"""Within this share of the width, the kink of the quantile loss is rounded off."""
_NEGLIGIBLE = 1e-4
_HEAVIEST = 1.0 + 4 * FIRST_WIDTH_WEIGHTS
"""A surprise after a calm spell is explained by no signal, and must not blow up the weights of tiny ones."""


def fit_widths(evidence: Sequence[Floats], weights: Floats) -> Floats:
    """Improves `weights`, which are [above or below, horizon, signal], by reweighted least squares.

    Each block of evidence is [horizon, sample, signal], with the error as one more signal, and all zero where
    nothing was predicted.
    """
    records = np.concatenate(evidence, axis=1)
    size = np.abs(records).mean(axis=(1, 2), keepdims=True)
    records = (records / np.where(size > 0, size, 1)).astype(np.float32)
    signals, errors = np.ascontiguousarray(records[..., :-1]), records[..., -1]
    transposed = np.ascontiguousarray(signals.swapaxes(1, 2))
    first = FIRST_WIDTH_WEIGHTS.astype(np.float32)
    kink = np.maximum(_SOFTNESS * (signals @ first), _NEGLIGIBLE)
    count = errors.shape[1]
    importance = (0.5 ** (np.arange(count)[::-1] / _HALF_LIFE)).astype(np.float32)
    pull = (2 * CHANCES[HIGH95] - 1) * (transposed @ importance)

    def improved(excess: Floats, weights: Floats) -> Floats:
        for _ in range(_ROUNDS):
            residuals = excess - (signals @ weights.astype(np.float32)[..., None])[..., 0]
            weighted = transposed * (importance / np.maximum(np.abs(residuals), kink))[:, None]
            gram = (weighted @ signals).astype(np.float64)
            caution = _CAUTION / count * np.diagonal(gram, axis1=1, axis2=2) + _NEGLIGIBLE
            right = weighted @ excess[..., None] + (pull + caution * first)[..., None]
            weights = np.linalg.solve(gram + caution[..., None] * np.eye(len(first)), right)[..., 0]
            weights = weights.clip(-_HEAVIEST, _HEAVIEST)
        return weights

    fitted = np.array([improved(errors, weights[0]), improved(-errors, weights[1])])
    if not np.isfinite(fitted).all():
        raise ArithmeticError("the fitted bands are not finite")
    return fitted
