"""Batch jobs as they reach a scheduler."""

from typing import NamedTuple


class Arrival(NamedTuple):
    """A job that became ready to run."""

    cores: float
    total_cores: float
    """What the pool's running and waiting jobs wanted at that moment, this one included."""
