"""How each VM is expected to use CPU."""

from dataclasses import dataclass

import numpy as np

from powerd.cluster.columns import Floats


@dataclass(frozen=True, eq=False)
class VmUsage:
    """A few futures for the whole pool: a row for each, and a column for each of the snapshot's VMs.

    Within one future the VMs vary independently. What they do together is in the differences between futures.
    The first future is the next step's.
    """

    mean: Floats
    variance: Floats
    chance: Floats
    """Of each future. They add up to 1."""
    repeated_moves: float = 0.0
    """How often, in about the last 288 steps, a VM changed host that had already done so not long before."""

    @property
    def usual(self) -> int:
        """The row of the usual load."""
        return min(1, len(self.chance) - 1)


def steady(cores: Floats) -> VmUsage:
    """VMs that are certain to use just this much."""
    return VmUsage(cores[None], np.zeros((1, len(cores))), np.ones(1))
