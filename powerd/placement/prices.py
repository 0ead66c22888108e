"""What things cost. The unit is a typical host kept on for one forecast step."""

import numpy as np

from powerd.cluster.columns import Floats
from powerd.cluster.situation import Situation

# A host's worth of unserved CPU. At this price the top of a 95% band is about the right capacity.
UNSERVED = 40.0
# The steps within which a move must pay for itself, and those within which a sleep or a wake must.
MOVE_HORIZON = 12.0
SWITCH_HORIZON = 36.0

LEAST_MOVE_PRICE = 0.6
# A migration lasts as long as its memory takes to copy. This much doubles the price.
_MOVE_MIB = 64 * 1024
# The wear of a power cycle, in boot times, on top of the power that it draws.
_WEAR = 3.0
# Real load has longer tails than a normal law, so it is taken as logistic, with this scale per deviation.
_TAIL = 0.6


def move_price(memory_mib: Floats) -> Floats:
    return LEAST_MOVE_PRICE * (1 + memory_mib / _MOVE_MIB)


def cycle_price(situation: Situation, host: int) -> float:
    seconds = (1 + _WEAR) * situation.boot_seconds[host] + situation.fleet.shutdown_seconds[host]
    return float(seconds / situation.settings.forecast.step)


def switch_horizon(situation: Situation, host: int) -> float:
    """Longer for a host that is slow to boot, or it would never be worth switching."""
    return max(SWITCH_HORIZON, 4 * cycle_price(situation, host))


def expected_excess(over: Floats, variance: Floats) -> Floats:
    """The mean of the positive part of a quantity with mean `over`."""
    scale = _TAIL * np.sqrt(np.abs(variance)) + 1e-9
    excess: Floats = scale * np.logaddexp(0.0, over / scale)
    return excess
