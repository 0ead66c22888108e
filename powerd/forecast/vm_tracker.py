"""Learns how each VM uses CPU."""

import io

import numpy as np

from powerd.cluster.columns import Floats
from powerd.cluster.snapshot import Vms, VmState
from powerd.cluster.vm_usage import VmUsage, steady
from powerd.settings.root import Settings

_COUNT, _MEAN, _VARIANCE, _BURST, _BURST_WEIGHT = range(5)
_CHANCES = np.array([0.3, 0.69, 0.01])


class VmTracker:
    def __init__(self, settings: Settings) -> None:
        self._follows_cpu = settings.forecast.follow == "cpu"
        self._ids: tuple[str, ...] = ()
        self._table = np.zeros((5, 0))

    def add(self, vms: Vms, mean_cpu: Floats) -> None:
        """Take in one forecast step's mean CPU, by row."""
        if not len(vms):
            return
        self._align(vms)
        count, mean, variance, burst, burst_weight = self._table
        running = vms.state == VmState.RUNNING.value
        count += running
        rate = running / np.clip(count, 1, 48)
        error = mean_cpu - mean
        mean += rate * error
        variance += rate * ((1 - rate) * error**2 - variance)
        weight = running * float(mean_cpu.sum()) ** 4
        burst_weight += weight - burst_weight / 2016
        burst += weight / np.maximum(burst_weight, 1e-12) * (mean_cpu - burst)

    def usage(self, vms: Vms) -> VmUsage:
        counted = vms.active | vms.waiting
        if not len(vms) or not self._follows_cpu:
            return steady(vms.vcpus * counted)
        self._align(vms)
        count, mean, variance, burst, _ = self._table
        doubt = 1 / (1 + count)
        usual = mean + doubt * (vms.cpu - mean)
        spread = (variance + doubt * (0.1 * vms.vcpus) ** 2) * counted
        means = np.array([(vms.cpu + usual) / 2, usual, np.maximum(burst, usual)]) * counted
        return VmUsage(means, np.array([spread, spread, spread]), _CHANCES)

    def dump(self) -> bytes:
        buffer = io.BytesIO()
        np.savez_compressed(buffer, ids=np.array(self._ids, np.str_), table=self._table.astype(np.float32))
        return buffer.getvalue()

    def load(self, checkpoint: bytes) -> None:
        with np.load(io.BytesIO(checkpoint)) as saved:
            self._ids, self._table = tuple(saved["ids"].tolist()), saved["table"].astype(np.float64)

    def _align(self, vms: Vms) -> None:
        """Statistics follow a VM's id, whichever row it has."""
        if vms.ids is not self._ids and vms.ids != self._ids:
            known = {vm_id: row for row, vm_id in enumerate(self._ids)}
            with_blank = np.pad(self._table, ((0, 0), (0, 1)))
            self._table = with_blank.take([known.get(vm_id, -1) for vm_id in vms.ids], axis=1)
        self._ids = vms.ids
