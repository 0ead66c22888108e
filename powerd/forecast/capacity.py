"""Turns a forecast into the capacity that is worth its price."""

import math
from collections import deque
from statistics import fmean

import numpy as np

from powerd.cluster.columns import Floats
from powerd.cluster.demand import SHORTAGE_PRICE
from powerd.forecast.prediction import FORECAST, HIGH95, Prediction
from powerd.forecast.recent import Recent
from powerd.forecast.rules import FIRST_TRUST, RULES, Clues, Prices, Shadows
from powerd.settings.root import Settings

_WEAR_STEPS, _WEAR_BOOTS = 6, 3
"""A boot's wear is priced as running for this many steps or this many boot times, whichever is longer."""
_LONGEST_WEAR_STEP = 300
"""Longer steps do not make a boot any dearer."""

# In holds.
_PEAK_WINDOWS = (6, 16, 48)
_HALF_LIFE = 170

_BLOCK, _BACKLOG = 24, 4032
_DECISIVENESS = 5.0
_WIDTH_RATE = 0.004
_OVERHANG = np.array([0.6, 0.3])
"""The share of a host by which the wake and keep levels may exceed whole hosts before one more pays."""


def lead_steps(lead_seconds: float, step: float) -> int:
    """The first step that a host woken at the end of this one can serve in full."""
    return math.ceil(lead_seconds / step - 1e-9) + 1


def hold_steps(lead: int) -> int:
    """About the shortest sleep that pays."""
    return max(_WEAR_STEPS, _WEAR_BOOTS * (lead - 1))


def margin_factor(risk: float) -> float:
    """How `policy.risk` scales a band's width, if the chance of exceeding it falls exponentially."""
    return max(0.0, 1 - math.log(risk) / math.log(SHORTAGE_PRICE / 2))


def memory_levels(prediction: Prediction, recent: Floats, lead: int, risk: float) -> tuple[float, float]:
    """The memory to wake hosts for, and that to keep on.

    Allocated memory moves in steps, and each of them, even a fall, widens its band. So the margin is at most the
    largest rise during a boot of late.
    """
    hold = hold_steps(lead)
    forecast, high = prediction.first(lead + hold)[[FORECAST, HIGH95]]
    recent = recent[-_PEAK_WINDOWS[-1] * hold :]
    rise = (recent[lead:] - recent[:-lead]).max(initial=0.0)
    margin = margin_factor(risk) * min(rise, (high - forecast)[:lead].max() - prediction.doubt)
    tops = (forecast + margin).tolist()
    return max(0.0, *tops[:lead]), max(float(recent[-2 * hold :].max()), *tops)


class CapacityPolicy:
    """Runs many rules in shadow on the real demand, and follows those that have lately cost the least."""

    def __init__(self, settings: Settings, lead: int) -> None:
        self._shortage = SHORTAGE_PRICE / settings.policy.risk
        self._extra_margin = margin_factor(settings.policy.risk) - 1
        self._step = settings.forecast.step
        self._shutdown_seconds = fmean([host.shutdown_seconds for host in settings.hosts] or [0])
        self._windows = [multiple * hold_steps(lead) for multiple in _PEAK_WINDOWS]
        self._half_life = _HALF_LIFE * hold_steps(lead)
        self._loads = Recent(1, self._windows[-1])
        self._usual_width = 0.0
        self._count = 0
        self._clues = Clues()
        self._near_peak = 0.0
        self.top = 0.0
        """The highest point of the 95% band until a host woken now can serve."""
        self._untried: deque[tuple[float, ...]] = deque(maxlen=_BACKLOG)
        self._shadows = Shadows()
        self._regret: Floats = np.zeros(len(FIRST_TRUST))
        self._noise = 0.0
        self._weights: Floats = np.average(RULES, axis=1, weights=FIRST_TRUST)

    def add(self, load: float, prediction: Prediction, lead: int, copied: bool) -> None:
        self._count += 1
        # A strategy covers a one-off for as long as it lasts, so no rule need hold capacity for it.
        usual_load = load - prediction.doubt
        self._loads.add(usual_load)
        self.look_ahead(prediction, lead)
        self._usual_width = self._clues.usual_width
        if not copied:
            self._untried.append((usual_load, *self._clues))

    def look_ahead(self, prediction: Prediction, lead: int) -> None:
        """Reads the latest prediction for this boot time."""
        near = prediction.first(lead)
        forecasts, highs = near[FORECAST].tolist(), near[HIGH95].tolist()
        then, width = forecasts[-1], highs[-1] - prediction.doubt - forecasts[-1]
        later = prediction.rows[FORECAST, prediction.horizons.searchsorted(lead) :].tolist() or [then]
        rate = max(_WIDTH_RATE, 1 / self._count)
        usual_width = self._usual_width + rate * (width - self._usual_width)
        loads = self._loads.rows[0]
        peaks = [(recent := loads[-window:]).item(recent.argmax()) for window in self._windows]
        self._clues = Clues(then, width, usual_width, sum(later) / len(later) - then, *peaks)
        self._near_peak, self.top = max(forecasts), max(highs)

    def levels(self, boot_seconds: float, host_cores: float) -> tuple[float, float]:
        """The cores to wake hosts for, and those to keep on."""
        if len(self._untried) >= _BLOCK:
            self._learn(self._prices(boot_seconds), host_cores)
        wake, keep = (self._weights @ self._clues + self._shift(self._clues.usual_width, host_cores)).tolist()
        wake = max(wake, self._clues.forecast, 0.0)
        return wake, max(keep, wake, self._near_peak)

    def _prices(self, boot_seconds: float) -> Prices:
        wear = max(_WEAR_STEPS * min(self._step, _LONGEST_WEAR_STEP), _WEAR_BOOTS * boot_seconds)
        return Prices(
            lead_steps(boot_seconds, self._step), self._shortage, (wear + self._shutdown_seconds) / self._step
        )

    def _shift(self, usual_width: float | Floats, host_cores: float) -> Floats:
        """What all rules add to their two levels. Steady demand gets no overhang: it would go unserved for sure."""
        overhang = usual_width * host_cores / (usual_width + host_cores)
        shift: Floats = self._extra_margin * usual_width - overhang * _OVERHANG
        return shift

    def _learn(self, prices: Prices, host_cores: float) -> None:
        untried = np.array(self._untried)
        self._untried.clear()
        for block in np.array_split(untried, len(untried) // _BLOCK):
            load, clues = block[:, 0], block[:, 1:]
            forecast, usual_width = (clues[:, [Clues._fields.index(name)]] for name in ("forecast", "usual_width"))
            wake, keep = clues @ RULES.swapaxes(1, 2) + self._shift(usual_width, host_cores).T[..., None]
            wake = np.maximum(np.maximum(wake, forecast) / host_cores, 1)
            costs = self._shadows.run(load / host_cores, wake, keep / host_cores, prices)
            fading = 0.5 ** (len(block) / self._half_life)
            self._regret = fading * self._regret + costs - costs.min()
            self._noise = fading**2 * self._noise + float(costs.var())
        # A lead counts for as much as it stands out from the luck of single blocks.
        behind = (self._regret - self._regret.min()) / (math.sqrt(self._noise) + 1e-9)
        trust = FIRST_TRUST * np.exp(-_DECISIVENESS * behind)
        self._weights = trust @ RULES / trust.sum()
