"""Turns the forecast's bands into the capacity to have on. docs/forecast.md has it in five sentences."""

import math
from typing import NamedTuple

import numpy as np

from powerd.cluster.columns import Floats
from powerd.cluster.outlook import Bands
from powerd.cluster.reasons import Reason
from powerd.cluster.situation import Situation
from powerd.forecast.prediction import lead_steps
from powerd.policy import costs
from powerd.policy.need import Need

# A margin as narrow as this share of a host counts half, since a burst would use little of one more host. Without it,
# a pool of five hosts misses a quarter more of the possible saving. With more, pools lack their spare more often.
_NARROW = 1 / 3
# This gives back to wide bands about what that takes from them. 0.1 either way changes the waste by 1% to 2%.
_KEEP_SHARE = 1.2
# A rise that comes before a sleep has paid undoes only the rest of it. With 0 or 1 the waste is 1% more.
_RISE = 0.5
# Where memory binds, 0.1 more misses 3% more of the possible saving, and lacks the spare a fifth less often.
_MEMORY_SHARE = 0.9
# The chance of a shortage falls about this many times with each width of the 95% band: from a half to 2.5%.
_RARER = 20.0
# These bound how far it looks ahead for waves of boots, and back for rises.
_WAVES = 4
_WEEK_STEPS = 2016


class Levels(NamedTuple):
    wake: float
    keep: float
    """At least `wake`."""


class _Steps(NamedTuple):
    lead: int
    """A host that is woken now serves from this one."""
    sleep: int
    """By this one, a sleep that begins now has paid."""
    at_once: int
    """How many hosts may boot at a time."""


def forecast_need(situation: Situation, cpu: Bands) -> Need:
    demand, lead, used = situation.outlook.demand, _lead(situation), situation.snapshot.demand[2]
    sleep = max(lead, round(costs.shortest_sleep(situation) / situation.settings.forecast.step))
    steps = _Steps(lead, sleep, _boots_at_once(situation))
    scale = max(0.0, 1 - math.log(situation.settings.policy.risk, _RARER))
    host_cores, host_mib = situation.typical_size
    cores, mib = _levels(cpu, demand.recent_cpu, steps, scale, host_cores, situation.load), Levels(used, used)
    if demand.memory:
        mib = _levels(demand.memory, demand.recent_mib, steps, scale * _MEMORY_SHARE, host_mib, used)
    return Need(
        *cores,
        *mib,
        reason=_reason(situation, cpu, lead, cores.wake, "worth waking for"),
        keep_reason=_reason(situation, cpu, sleep, cores.keep, "worth keeping"),
    )


def _lead(situation: Situation) -> int:
    return lead_steps(max(situation.boot_seconds.tolist()), situation.settings.forecast.step)


def _boots_at_once(situation: Situation) -> int:
    limits, fleet = situation.settings.limits, situation.fleet
    return min(limits.boots_in(len(fleet.names)), limits.boots_per_rack * fleet.rack_count)


def _levels(bands: Bands, recent: Floats, steps: _Steps, scale: float, host: float, present: float) -> Levels:
    lead, sleep, at_once = steps
    boot = max(1, lead - 1)
    forecast, recent = bands.forecast[: sleep + _WAVES * boot].tolist(), recent[-_WEEK_STEPS:]
    # A fall widens the bands too, and is no reason to expect a rise that has never been seen.
    widest = float((recent[lead:] - recent[:-lead]).max(initial=0.0))

    def margin(width: float) -> float:
        width = scale * min(width, widest)
        return width * width / (width + _NARROW * host) if width > 0 else 0.0

    wakes = [
        middle + margin(high - middle) for middle, high in zip(forecast, bands.high80[:lead].tolist(), strict=False)
    ]
    # What later waves of boots could not bring in time must start that much earlier.
    due = list(forecast)
    for step in reversed(range(len(due) - boot)):
        due[step] = max(due[step], due[step + boot] - at_once * host)
    wake, forecast = max(present, wakes[-1], *due[lead - 1 : lead]), forecast[:sleep]
    mean, peak = sum(forecast) / len(forecast), max(forecast)
    top = mean + _KEEP_SHARE * margin(sum(bands.high95[:sleep].tolist()) / len(forecast) - mean)
    # A sleep that the forecast ends just as it has paid gains nothing, and leaves the pool short if the rise is early.
    return Levels(wake, max(wake, *wakes, *due[: sleep + lead], top + _RISE * (peak - mean)))


def _reason(situation: Situation, cpu: Bands, steps: int, level: float, worth: str) -> Reason:
    """The band and the forecast over the steps that a level is for."""
    # An early wave of boots is for a rise that comes later.
    later = cpu.forecast[: steps + _WAVES * max(1, _lead(situation) - 1)]
    if level > max(situation.load, cpu.high95[:steps].max()) and later.max() >= level:
        steps = max(steps, int(later.argmax()) + 1)
    expected, top = (max(situation.load, *band[:steps].tolist()) for band in (cpu.forecast, cpu.high95))
    return Reason(
        "forecast",
        "at most {top:cores} needed until {until:clock} (95%) and {expected:cores} expected, so {level:cores} {worth}",
        top=round_up(top),
        until=cpu.start + steps * situation.settings.forecast.step,
        expected=expected,
        level=round_up(level),
        worth=worth,
    )


def round_up(cores: float) -> float:
    """To the digits that are printed, so that "at most" stays true."""
    return math.ceil(cores) if cores >= 10 else math.ceil(10 * cores) / 10


def coming_levels(situation: Situation, need: Need, *, cautious: bool) -> Floats | None:
    """The cores and the memory that hosts will be woken for at each coming step: the forecast with today's margin.

    If `cautious`, the margin grows as the 80% band does, since a rise that nobody expected also ends a sleep.
    """
    demand, step = situation.outlook.demand, situation.settings.forecast.step
    if not (cpu := demand.cpu):
        return None
    then = min(_lead(situation), len(cpu.forecast)) - 1
    levels = np.zeros((2, len(cpu.forecast)))
    for row, (bands, level) in enumerate(((cpu, need.cores), (demand.memory, need.memory_mib))):
        if bands is None:
            levels[row] = level
        else:
            course = bands.high80 if cautious else bands.forecast
            levels[row] = course + (level - course[then])
    for booking in situation.outlook.bookings:
        first, last = (math.ceil(min((at - cpu.start) / step, levels.shape[1])) for at in (booking.start, booking.end))
        if first > then + 1:  # earlier ones are in the need
            whole_hosts = booking.whole_hosts * np.array(situation.typical_size)
            levels[:, first:last] += (whole_hosts + np.array([booking.cores, booking.memory_mib]))[:, None]
    return levels
