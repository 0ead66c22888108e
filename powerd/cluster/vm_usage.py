"""How each VM has used CPU."""

from dataclasses import dataclass

from powerd.cluster.columns import Floats


@dataclass(frozen=True, eq=False)
class VmUsage:
    """Columns in the order of the snapshot's VMs."""

    mean: Floats
    deviation: Floats
