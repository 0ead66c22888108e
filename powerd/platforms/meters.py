"""Turns VMs' CPU counters, which restart with their processes, into cores."""

from collections.abc import Set

from powerd.cluster.snapshot import VmState
from powerd.platforms.readings import CpuCounter, HostReading, VmReading

# Kernels count in steps of 10 ms, so a shorter stretch would mostly show rounding.
_SHORTEST_SECONDS = 0.2


class CpuMeter:
    def __init__(self) -> None:
        self.cores: dict[str, float] = {}
        """The latest figure of each VM, by id. It outlasts a move, after which the first count is useless."""
        self._baselines: dict[str, tuple[float, dict[str, CpuCounter]]] = {}

    def add(self, host: str, reading: HostReading) -> bool:
        """Says whether every running VM of the host now has a real figure."""
        running = [vm for vm in reading.vms if vm.state == VmState.RUNNING]
        if host in self._baselines:
            clock, counters = self._baselines[host]
            if reading.clock - clock < _SHORTEST_SECONDS:
                return all(vm.id in self.cores for vm in running)
            for vm in running:
                self._measure(vm, counters.get(vm.id), reading.clock - clock)
        self._baselines[host] = reading.clock, {vm.id: vm.counter for vm in reading.vms if vm.counter}
        return all(vm.id in self.cores for vm in running)

    def _measure(self, vm: VmReading, before: CpuCounter | None, seconds: float) -> None:
        now = vm.counter
        if now is None:
            # Without a counter its use is unknown, which must not pass for idle.
            self.cores.setdefault(vm.id, vm.vcpus)
        elif before and before.run == now.run and before.used_seconds <= now.used_seconds:
            used = (now.used_seconds - before.used_seconds) / seconds
            waited = max(0.0, now.waited_seconds - before.waited_seconds) / seconds
            self.cores[vm.id] = min(used + waited, max(used, vm.vcpus))
        elif vm.id not in self.cores:
            # It started after the last read, so all that it has used lies in this stretch.
            self.cores[vm.id] = min((now.used_seconds + now.waited_seconds) / seconds, vm.vcpus)

    def cores_of(self, vm: VmReading) -> float:
        return self.cores.get(vm.id, 0.0) if vm.state == VmState.RUNNING else 0.0

    def keep(self, vm_ids: Set[str]) -> None:
        """Forget the VMs that are no longer active anywhere."""
        for vm_id in self.cores.keys() - vm_ids:
            del self.cores[vm_id]
