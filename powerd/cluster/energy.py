"""What a pool draws and fails to serve, by its hosts' power curves."""

from typing import NamedTuple

import numpy as np

from powerd.cluster.columns import Floats, Mask
from powerd.cluster.fleet import Fleet


class Draw(NamedTuple):
    watts: Floats
    always_on_watts: Floats
    """If no host slept, and the load were spread evenly."""
    unserved: Floats
    """Cores wanted and not given."""


def draw(
    fleet: Fleet,
    cores: Floats,
    placed: Floats,
    divisible: Floats,
    homeless: Floats,
    serving: Mask,
    on: Mask,
    owned: Mask,
) -> Draw:
    """Hosts are the last axis of every argument, so this works on one moment or on many.

    `placed` is each host's own load. `divisible` load spreads over the `serving` hosts; `homeless` load gets
    nothing. Hosts that are `on` draw power, and those that are `owned` would without powerd.
    """
    cores = np.maximum(cores, 1e-9)
    room = np.maximum(cores - placed, 0) * serving
    all_room = room.sum(-1, keepdims=True)
    load = placed + room * np.minimum(1, divisible / np.maximum(all_room, 1e-9))
    total = placed.sum(-1, keepdims=True) + divisible + homeless
    even = total / np.maximum((cores * owned).sum(-1, keepdims=True), 1e-9)
    excess = np.maximum(placed - cores, 0).sum(-1, keepdims=True) + np.maximum(divisible - all_room, 0) + homeless
    return Draw(
        np.where(on, fleet.watts(load / cores), fleet.off_watts),
        np.where(owned, fleet.watts(np.broadcast_to(even, load.shape)), fleet.off_watts),
        excess[..., 0],
    )
