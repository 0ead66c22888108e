"""The built-in strategies. Each says how much capacity it wants, and always covers the present demand."""

import math

import numpy as np

from powerd.cluster.columns import Floats
from powerd.cluster.reasons import Reason
from powerd.cluster.situation import Situation
from powerd.policy.capacity import forecast_need, round_up
from powerd.policy.need import Need

# VMware DPM's published defaults: a band of utilisation, and 40 minutes' look-back at the usual step.
WAKE_ABOVE = 0.81
SLEEP_BELOW = 0.45
SUSTAINED_STEPS = 8


class FollowForecast:
    """Keeps what the forecast says is worth its price."""

    def need(self, situation: Situation) -> Need:
        load, mib = situation.load, situation.snapshot.demand[2]
        demand = situation.outlook.demand
        if given := demand.capacity:
            return Need(
                max(load, given.cores),
                max(load, given.keep_cores),
                max(mib, given.memory_mib),
                max(mib, given.keep_mib),
                _at_most(situation, given.cores, given.until, given.confidence),
                keep_reason=_at_most(
                    situation, given.keep_cores, given.until, given.keep_confidence or given.confidence
                ),
            )
        if demand.cpu:
            return forecast_need(situation, demand.cpu)
        everything = float(situation.snapshot.hosts.cores.sum())
        reason = Reason("no_forecast", "{load:cores} in use and no forecast yet", load=load)
        return Need(load, max(load, everything), mib, mib, reason)


class Threshold:
    """DPM-like: wakes hosts above one utilisation, and sheds them while it has stayed below another."""

    def need(self, situation: Situation) -> Need:
        demand, step = situation.outlook.demand, situation.settings.forecast.step
        load, mib = situation.load, situation.snapshot.demand[2]
        first = int(demand.recent_times.searchsorted(situation.now - (SUSTAINED_STEPS + 0.5) * step))
        sustained = _sustained(load, demand.recent_cpu[first:])
        # The thresholds are shares of whole hosts, and a need is in usable cores.
        usable = situation.max_cpu
        cores = load * max(1.0, usable / WAKE_ABOVE)
        # Shedding ends with the host whose sleep lifts utilisation over the lower threshold.
        last_host = float(situation.usable_cores.max(initial=0))
        keep_cores = max(sustained * max(1.0, usable / WAKE_ABOVE), sustained * usable / SLEEP_BELOW - last_host)
        reason = Reason(
            "threshold",
            "{load:cores} in use and {sustained:cores} sustained, to be {low:.0%} to {high:.0%} of capacity",
            load=load,
            sustained=sustained,
            low=SLEEP_BELOW,
            high=WAKE_ABOVE,
        )
        return Need(cores, keep_cores, mib, _sustained(mib, demand.recent_mib[first:]), reason, weigh_moves=False)


class NBackup:
    """Keeps a set number of empty hosts on. It moves no VM to empty one."""

    def need(self, situation: Situation) -> Need:
        hosts = situation.settings.policy.backup_hosts
        reason = Reason(
            "n_backup", "{load:cores} in use and {hosts:count empty host} wanted", load=situation.load, hosts=hosts
        )
        return _present_demand(situation, reason, empty_hosts=hosts)


class JustInTime:
    """Puts every empty host to sleep, and wakes one when demand no longer fits."""

    def need(self, situation: Situation) -> Need:
        reason = Reason("just_in_time", "{load:cores} in use and no empty host wanted", load=situation.load)
        return _present_demand(situation, reason, empty_hosts=0)


class AlwaysOn:
    """Wakes every host that powerd may wake."""

    def need(self, situation: Situation) -> Need:
        cores = max(situation.load, float(situation.usable_cores.sum()))
        mib = max(situation.snapshot.demand[2], float(situation.usable_mib.sum()))
        reason = Reason("always_on", "the always-on strategy wants every host on")
        return Need(cores, cores, mib, mib, reason, consolidate=False)


def _at_most(situation: Situation, cores: float, until: float, confidence: float) -> Reason:
    return Reason(
        "forecast",
        "at most {cores:cores} needed until {until:clock} ({confidence:.0%})",
        cores=round_up(max(situation.load, cores)),
        until=until,
        confidence=math.floor(20 * confidence) / 20,  # an estimate: down to the nearest 5%
    )


def _present_demand(situation: Situation, reason: Reason, empty_hosts: int) -> Need:
    load, mib = situation.load, situation.snapshot.demand[2]
    return Need(load, load, mib, mib, reason, empty_hosts, consolidate=False)


def _sustained(now: float, recent: Floats) -> float:
    return max(now, float(np.add.reduce(recent)) / len(recent)) if len(recent) else now
