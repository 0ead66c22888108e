"""Candidate rules for capacity, and what each would have cost."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from powerd.cluster.columns import Floats


class Clues(NamedTuple):
    """What a rule may weigh, in cores. "Then" is the first step that a host woken now can serve."""

    forecast: float = 0.0
    """Demand then."""
    width: float = 0.0
    """From there to the top of the 95% band."""
    usual_width: float = 0.0
    drift: float = 0.0
    """How much higher demand is expected to be after that. It tells a short lull from a long one."""
    short_peak: float = 0.0
    middling_peak: float = 0.0
    long_peak: float = 0.0


def _candidates() -> tuple[Floats, Floats]:
    """Weights on the clues, [wake or keep, rule, clue], and the trust that each rule starts with."""
    banded = []
    for margin, hold, steadiness, pull in product((0.25, 0.5, 0.75, 1.0), (0.2, 0.45, 0.75), (0.0, 0.7), (0.0, 0.3)):
        levels = [Clues(1, share * (1 - steadiness), share * steadiness, 0.8) for share in (margin, margin + hold)]
        banded.append((1 - pull) * np.array(levels) + pull * np.array(Clues(middling_peak=1)))
    peaks = [
        np.array([Clues(usual_width=margin, **{peak: 1.0})] * 2)
        for peak, margin in product(("short_peak", "middling_peak", "long_peak"), (-0.3, 0.0, 0.3))
    ]
    return np.stack([*banded, *peaks], axis=1), np.array([1.0] * len(banded) + [0.3] * len(peaks))


RULES, FIRST_TRUST = _candidates()


@dataclass(frozen=True)
class Prices:
    """In steps of one running host."""

    lead: int
    """The first step that a host woken now can serve."""
    shortage: float
    """Of one host's worth of demand that goes unserved for a step."""
    cycle: float
    """Of one shutdown and the wear of one boot. The boot's own time is counted as it passes."""


class Shadows:
    """The hosts that every rule would have kept."""

    def __init__(self) -> None:
        self._awake: Floats | None = None  # [step, rule], for as long as a boot takes

    def run(self, demand: Floats, wake: Floats, keep: Floats, prices: Prices) -> Floats:
        """What some more steps cost each rule. All is in hosts: demand by step, the others by step and rule."""
        least = np.ceil(np.maximum(wake, demand[:, None]))
        most = np.maximum(least, np.ceil(keep))
        before = most[:1] if self._awake is None else self._awake[-prices.lead :]
        awake = np.concatenate([before[:1].repeat(prices.lead - len(before), axis=0), before, least])
        for step, limit in enumerate(most, prices.lead):
            np.maximum(awake[step], np.minimum(awake[step - 1], limit), out=awake[step])
        self._awake = awake[-prices.lead :]
        serving = sliding_window_view(awake[:-1], prices.lead, axis=0).min(axis=-1)
        powered = awake[prices.lead - 1 :]
        boots = np.maximum(powered[1:] - powered[:-1], 0)
        unserved = np.maximum(demand[:, None] - serving, 0)
        costs: Floats = (powered[:-1] + prices.cycle * boots + prices.shortage * unserved).sum(axis=0)
        return costs
