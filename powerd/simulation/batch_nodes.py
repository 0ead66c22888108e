"""The power states of a simulated batch cluster's nodes, and what they cost."""

import heapq
import math
from collections.abc import Sequence

import numpy as np

from powerd.cluster.columns import Floats, Ints
from powerd.settings.hosts import HostSettings

# In the order in which the scheduler prefers them. A node that is shutting down takes no job.
UP, BOOTING, OFF, STOPPING = range(4)


class BatchNodes:
    def __init__(self, hosts: Sequence[HostSettings], boots_per_rack: int, now: float) -> None:
        self._hosts = hosts
        self.cores: Floats = np.array([host.cores for host in hosts], np.float64)
        self.state: Ints = np.full(len(hosts), UP)
        self.settles_at: Floats = np.full(len(hosts), math.inf)
        """When a boot or shutdown ends."""
        self.next_change = math.inf
        self.boots = self.switches = 0
        self._racks = {host.rack: [now] * boots_per_rack for host in hosts if host.rack}
        self._on_since: Floats = np.full(len(hosts), now)
        self._powered_seconds = 0.0

    def power_on(self, row: int, now: float) -> None:
        if self.state[row] != OFF:
            return
        host, start = self._hosts[row], now
        if host.rack:
            start = max(now, self._racks[host.rack][0])
            heapq.heapreplace(self._racks[host.rack], start + host.boot_time)
        self._on_since[row] = start
        self.boots += 1
        self._change(row, BOOTING, start + host.boot_time)

    def shut_down(self, row: int, now: float) -> None:
        if self.state[row] == UP:
            self._change(row, STOPPING, now + self._hosts[row].shutdown_seconds)

    def settle(self, now: float) -> Ints:
        """Ends the boots and shutdowns that are due, and returns those nodes."""
        rows = np.flatnonzero(self.settles_at <= now)
        stopped = rows[self.state[rows] == STOPPING]
        self._powered_seconds += float((now - self._on_since[stopped]).sum())
        self.state[rows] = UP
        self.state[stopped] = OFF
        self.settles_at[rows] = math.inf
        self.next_change = float(self.settles_at.min())
        return rows

    def powered_seconds(self, now: float) -> float:
        """Boots and shutdowns included."""
        return self._powered_seconds + float(np.maximum(now - self._on_since[self.state != OFF], 0).sum())

    def _change(self, row: int, state: int, until: float) -> None:
        self.state[row], self.settles_at[row] = state, until
        self.switches += 1
        self.next_change = min(self.next_change, until)
