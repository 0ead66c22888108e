"""TOPSIS: ranks alternatives by how near they are to the best in every criterion, and how far from the worst."""

import numpy as np
from numpy.typing import ArrayLike

from powerd.cluster.columns import Floats


def topsis(matrix: ArrayLike, weights: ArrayLike) -> Floats:
    """A score in 0..1 for each row. Columns are criteria, and a negative weight minimises.

    Scores are relative to the other rows: a single row, or equal rows, score 0.
    """
    rows, signed = np.asarray(matrix, np.float64), np.asarray(weights, np.float64)
    if signed.ndim != 1 or not np.isfinite(signed).all() or not signed.any():
        raise ValueError("the weights must be a list of finite numbers that are not all 0")
    if rows.ndim and not len(rows):
        return np.zeros(0)
    if rows.ndim != 2 or rows.shape[1] != len(signed):
        raise ValueError(f"the matrix needs one column for each of the {len(signed)} weights")
    criteria = np.ascontiguousarray(rows.T)
    largest = np.abs(criteria).max(axis=1, keepdims=True)
    if not np.isfinite(largest).all():
        raise ValueError("the matrix must hold only finite numbers")
    # Scaling by a power of two is exact, and keeps the squares from overflowing or vanishing.
    return closeness(np.ldexp(criteria, -np.frexp(largest)[1]), signed / np.abs(signed).max())


def closeness(criteria: Floats, weights: Floats) -> Floats:
    """`topsis` without its checks, on one row for each criterion. It overwrites `criteria`."""
    norms = np.sqrt(np.einsum("ij,ij->i", criteria, criteria))
    scale = weights / np.where(norms > 0, norms, 1.0)
    criteria -= np.where(weights > 0, criteria.min(axis=1), criteria.max(axis=1))[:, None]
    criteria *= scale[:, None]
    to_worst = _lengths(criteria)
    criteria -= criteria.max(axis=1, keepdims=True)
    return to_worst / np.maximum(_lengths(criteria) + to_worst, np.finfo(np.float64).tiny)


def _lengths(columns: Floats) -> Floats:
    # No matrix product: its rounding depends on the position, and equal alternatives must score the same.
    lengths: Floats = np.sqrt(np.einsum("ij,ij->j", columns, columns))
    return lengths
