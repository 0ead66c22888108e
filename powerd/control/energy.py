"""Adds up the energy that a pool uses, and would have used with every host on, and fits curves to the readings."""

import json
from collections import defaultdict
from statistics import median

import numpy as np

from powerd.cluster.columns import NOWHERE, Floats, Mask
from powerd.cluster.curves import READINGS_A_POINT, CurveFit, read_fits
from powerd.cluster.fleet import Fleet, draw
from powerd.cluster.ledger import Ledger
from powerd.cluster.records import Energy
from powerd.cluster.snapshot import Snapshot
from powerd.cluster.states import HostState
from powerd.units import HOUR

# BMCs without a working meter answer 0 or 65,535.
_LEAST_WATTS, _MOST_WATTS = 1, 30_000
_WILD_RATIO = 3


class EnergyMeter:
    def __init__(self, fleet: Fleet) -> None:
        self._configured = self._fleet = fleet
        self.expected = fleet
        """For decisions. A guess beside measured curves would pass for a real difference, so it takes their median."""
        self._fits: defaultdict[str, CurveFit] = defaultdict(CurveFit)
        self._guessed_at: Floats = np.zeros(len(fleet.names))
        self._readings: Floats = np.full(len(fleet.names), np.nan)
        self._load_when_read: Floats = np.zeros(len(fleet.names))
        self._unfitted: defaultdict[int, list[tuple[float, float]]] = defaultdict(list)
        self._hour = 0.0
        self._sums = np.zeros((5, len(fleet.names)))
        self._scale = np.ones(len(fleet.names))
        self._rows: list[Energy] = []
        self.watts: Floats = np.zeros(len(fleet.names))
        self.saved_wh = 0.0

    def add(self, snapshot: Snapshot, ledger: Ledger, readings: Floats, seconds: float) -> list[float]:
        """Counts the last `seconds`, and returns the cores that served, the hosts on and the cores unserved."""
        hosts, vms = snapshot.hosts, snapshot.vms
        owned = ~ledger.hosts_in(HostState.OFF) & ~(ledger.kept_off & ledger.hosts_in(HostState.ASLEEP))
        on = owned & ~ledger.hosts_in(HostState.ASLEEP)
        unplaced, divisible = np.array([vms.cpu @ vms.waiting]), np.array([snapshot.divisible_cpu])
        model = draw(self._fleet, hosts.cores, snapshot.host_cpu, divisible, unplaced, hosts.readable, on, owned)
        measured = self._take_readings(snapshot, ledger, readings, model.load)
        self._guessed_at[self._fleet.guessed] = snapshot.time
        self.watts = np.where(on, model.watts * self._scale, model.watts)
        always_on = np.where(owned, model.always_on_watts * self._scale, model.always_on_watts)
        hour = (snapshot.time - seconds) // HOUR * HOUR
        if hour != self._hour:
            self._close()
            self._hour = hour
        self._sums += seconds * np.stack([self.watts / HOUR, always_on / HOUR, np.ones(len(on)), on, measured])
        self.saved_wh += float((always_on - self.watts).sum()) * seconds / HOUR
        return [float(hosts.cores @ hosts.readable), float(on.sum()), float(model.unserved)]

    def assume_idle(self, ledger: Ledger) -> None:
        """For the status of a tick that has measured no load yet."""
        if not self.watts.any():
            off = ledger.hosts_in(HostState.OFF) | ledger.hosts_in(HostState.ASLEEP)
            self.watts = np.where(off, self._fleet.off_watts, self._fleet.idle_watts)

    def _take_readings(self, snapshot: Snapshot, ledger: Ledger, readings: Floats, cpu: Floats) -> Mask:
        """Returns the hosts whose readings count."""
        hosts, fitted = snapshot.hosts, self._configured.guessed & ~self._fleet.guessed
        read = (readings >= _LEAST_WATTS) & (readings <= _MOST_WATTS) & ledger.hosts_in(HostState.ON) & hosts.readable
        earlier, self._readings = self._readings, np.where(read, readings, np.nan)
        self._scale[fitted] = 1  # a fit says more about a sleeping host than its last reading does
        if not read.any():
            return read
        load = np.clip((cpu + _really_elsewhere(snapshot)) / np.maximum(hosts.cores, 1e-9), 0, 1)
        self._load_when_read = np.where(readings != earlier, load, self._load_when_read)
        expected = self._fleet.watts(load)
        wild = fitted & ((readings > _WILD_RATIO * expected) | (readings < expected / _WILD_RATIO))
        measured: Mask = read & (expected > 0) & ~wild
        # A meter also corrects that host's curve, or a wrong curve would pass for savings.
        self._scale[measured] = readings[measured] / expected[measured]
        return measured

    @property
    def guesses(self) -> bool:
        return bool(self._fleet.guessed.any())

    def fit(self) -> None:
        """Takes the latest readings, once in each step. Only medians are fitted, so a wild reading changes nothing."""
        changed = False
        for row in np.flatnonzero(np.isfinite(self._readings)).tolist():
            self._unfitted[row].append((float(self._load_when_read[row]), float(self._readings[row])))
            if len(self._unfitted[row]) == READINGS_A_POINT:
                name, (loads, watts) = self._fleet.names[row], zip(*self._unfitted.pop(row), strict=True)
                self._fits[name], changed = self._fits[name].plus(median(loads), median(watts)), True
        if changed:
            self._use_fits()

    def _use_fits(self) -> None:
        rows = self._fleet.row_of
        curves = {rows[name]: curve for name, fit in self._fits.items() if (curve := fit.curve)}
        self.expected = self._fleet = self._configured.with_fitted(curves)
        if fitted := [curve for row, curve in curves.items() if self._configured.guessed[row]]:
            idle, peak = map(median, zip(*fitted, strict=True))
            self.expected = self._fleet.with_fitted(dict.fromkeys(rows.values(), (idle, peak)))

    def dump(self) -> bytes:
        times = zip(self._fleet.names, self._guessed_at.tolist(), strict=True)
        return json.dumps({name: self._fits[name]._replace(guessed_at=time) for name, time in times}).encode()

    def load(self, checkpoint: bytes) -> None:
        self._fits.update({name: fit for name, fit in read_fits(checkpoint).items() if name in self._fleet.row_of})
        self._guessed_at = np.array([self._fits[name].guessed_at for name in self._fleet.names])
        self._use_fits()

    def take(self) -> list[Energy]:
        """All that was counted since the last call."""
        self._close()
        rows, self._rows = self._rows, []
        return rows

    def _close(self) -> None:
        if self._sums.any():
            columns = zip(self._fleet.names, self._sums.T.tolist(), strict=True)
            self._rows += [Energy(self._hour, name, *sums) for name, sums in columns]
            self._sums[:] = 0


def _really_elsewhere(snapshot: Snapshot) -> Floats:
    """In dry-run a BMC measures the real placement: the cores by which that differs from the simulated one."""
    vms = snapshot.vms
    return np.bincount(vms.really_on - NOWHERE, vms.cpu, len(snapshot.hosts) + 1)[1:] - snapshot.per_host(vms.cpu)
