"""How many nodes are worth having on for batch jobs that nobody has submitted yet.

Mean load says little about that: a job of a minute barely moves a sample, and still waits a whole boot if one of its
nodes is off. So this estimates how often jobs arrive that need each number of nodes to be on.
"""

import io
import math
from collections.abc import Iterable
from datetime import datetime

import numpy as np

from powerd.cluster.arrivals import Arrival
from powerd.cluster.columns import Floats
from powerd.cluster.demand import Capacity
from powerd.cluster.snapshot import Snapshot
from powerd.settings.root import Settings

# At `policy.risk` 1, a minute of one job's wait is worth this many minutes of one idle node.
WAIT_PRICE = 20.0
# A node woken ahead still pays for its boot, so it saves only part of the price of a boot on demand.
_BOOT_SHARE = 0.2
# A running node stays on until it is this much less useful than one that is worth waking.
_KEEP_FACTOR = 3.0
_RECENT_BOOTS = 6
_AHEAD_BOOTS = 3
_MEMORY_SECONDS = 28 * 86400.0
_HOUR = 3600.0
_LONGEST_GAP_TICKS = 10


class ArrivalForecaster:
    """Arrays are indexed by a number of nodes, from none to the whole pool."""

    def __init__(self, settings: Settings, boot_seconds: float) -> None:
        self._zone, self._step = settings.zone, settings.forecast.step
        self._longest_gap = _LONGEST_GAP_TICKS * max(settings.interval, self._step)
        self._boot = boot_seconds
        self._cycle = boot_seconds + max(host.shutdown_seconds for host in settings.hosts)
        self._price = WAIT_PRICE / settings.policy.risk
        self._nodes = np.arange(len(settings.hosts) + 1.0)
        self._recent = np.zeros_like(self._nodes)  # arrivals a second, by the nodes that had to be on
        self._sizes = np.zeros_like(self._nodes)  # arrivals, by their own size
        self._by_hour = np.zeros((48, len(self._nodes)))  # arrivals, by hour of a weekday or of a weekend day
        self._watched = np.zeros(48)  # the seconds in which those were counted
        self._all_hours = np.zeros_like(self._nodes)
        self._time = self._faded = 0.0

    def add(self, snapshot: Snapshot) -> None:
        """Takes every tick's snapshot."""
        elapsed = max(0.0, snapshot.time - self._time)
        self._time = snapshot.time
        hour, recent_seconds = self._hour(snapshot.time), _RECENT_BOOTS * self._boot
        self._recent *= math.exp(-elapsed / recent_seconds)
        # Time in which the daemon was down is not time without jobs.
        if elapsed <= self._longest_gap:
            self._watched[hour] += elapsed
        self._fade()
        for size, level in self._in_nodes(snapshot.arrivals or (), snapshot):
            self._recent[level] += 1 / recent_seconds
            self._sizes[size] += 1
            self._by_hour[hour, level] += 1
            self._all_hours[level] += 1

    def capacity(self, snapshot: Snapshot) -> Capacity:
        """The numbers of nodes at which idling, boots and the expected wait cost least together."""
        node_cores = float(snapshot.hosts.cores.max())
        busy = self._whole_nodes(snapshot.demand[0], node_cores)
        rate = self._rate(busy)
        # With k nodes on: the jobs a second that have to wait, and the nodes a second that boot for them.
        waiting = np.maximum(rate.sum() - rate.cumsum(), 0.0)
        booting = waiting[::-1].cumsum()[::-1]
        loss = (self._price * self._boot * waiting + _BOOT_SHARE * self._cycle * booting)[busy:]
        wake = busy + int((self._nodes[busy:] + loss).argmin())
        keep = busy + int((self._nodes[busy:] + _KEEP_FACTOR * loss).argmin())
        confidence = math.exp(-float(waiting[wake]) * self._step)
        return Capacity(wake * node_cores, keep * node_cores, 0.0, 0.0, snapshot.time + self._boot, confidence)

    def dump(self) -> bytes:
        saved = io.BytesIO()
        np.savez_compressed(saved, *self._arrays(), np.array([self._time, self._faded]))
        return saved.getvalue()

    def load(self, checkpoint: bytes) -> None:
        """Carries on from `dump`. If the pool has shrunk, what needed more nodes now needs all of them."""
        *arrays, times = np.load(io.BytesIO(checkpoint)).values()
        for mine, saved in zip(self._arrays(), arrays, strict=True):
            shared = min(mine.shape[-1], saved.shape[-1])
            mine[..., :shared] = saved[..., :shared]
            mine[..., -1] += saved[..., shared:].sum(axis=-1)
        self._time, self._faded = times.tolist()

    def _arrays(self) -> tuple[Floats, ...]:
        return self._recent, self._sizes, self._by_hour, self._watched, self._all_hours

    def _rate(self, busy: int) -> Floats:
        """The mean of three guesses: as lately, as usual at this hour, and jobs of the usual sizes on today's load."""
        hour = self._hour(self._time + _AHEAD_BOOTS * self._boot)
        # An hour that has hardly been watched leans on the mean of all hours.
        prior = self._all_hours * (_HOUR / max(_HOUR, float(self._watched.sum())))
        rate: Floats = self._recent + (self._by_hour[hour] + prior) / (self._watched[hour] + _HOUR)
        if jobs := self._sizes.sum():
            on_top, room = self._sizes * (self._recent.sum() / jobs), len(rate) - busy
            rate[busy:] += on_top[:room]
            rate[-1] += on_top[room:].sum()
        return rate / 3

    def _fade(self) -> None:
        if abs(self._time - self._faded) >= _HOUR:
            kept = math.exp(-_HOUR / _MEMORY_SECONDS)
            for counts in (self._sizes, self._by_hour, self._watched, self._all_hours):
                counts *= kept
            self._faded = self._time

    def _hour(self, time: float) -> int:
        local = datetime.fromtimestamp(time, self._zone)
        return local.hour + 24 * (local.weekday() >= 5)

    def _in_nodes(self, arrivals: Iterable[Arrival], snapshot: Snapshot) -> Iterable[tuple[int, int]]:
        for arrival in arrivals:
            node_cores = float(snapshot.hosts.cores.max())
            yield self._whole_nodes(arrival.cores, node_cores), self._whole_nodes(arrival.total_cores, node_cores)

    def _whole_nodes(self, cores: float, node_cores: float) -> int:
        return min(len(self._nodes) - 1, math.ceil(cores / node_cores - 1e-9)) if node_cores else 0
