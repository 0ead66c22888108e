"""Filters and scorers that rank hosts, and the mathematics behind them."""

from powerd.placement.balance import balance_scores
from powerd.placement.risk import overload_risk
from powerd.placement.topsis import topsis

__all__ = ["balance_scores", "overload_risk", "topsis"]
