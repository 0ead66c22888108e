"""Names for the NumPy columns that snapshots are made of."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

NOWHERE = -1


def lock_columns(holder: object) -> None:
    """Make every array attribute read-only, so that no plug-in can change what the guard sees."""
    for value in vars(holder).values():
        if isinstance(value, np.ndarray):
            value.setflags(write=False)
