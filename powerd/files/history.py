"""How history looks as a trace."""

import math
from collections.abc import Sequence

from powerd.cluster.records import Sample


def as_table(samples: Sequence[Sample]) -> tuple[list[str], list[tuple[float, ...]]]:
    """The header and the rows. A column that no sample knows is left out."""
    times, *figures = zip(*samples, strict=True)
    known = {
        name: [round(value, 6) for value in values]
        for name, values in zip(Sample._fields[1:], figures, strict=True)
        if not all(map(math.isnan, values))
    }
    return ["timestamp", *known], list(zip(times, *known.values(), strict=True))
