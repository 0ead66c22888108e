"""Carries out what slurmctld asks of its SuspendProgram and ResumeProgram, without the daemon."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from threading import Semaphore

from powerd.cluster.states import Power
from powerd.control.hooks import Hooks
from powerd.control.manual_wake import CALLS_AT_ONCE, live_records
from powerd.errors import PlatformError, PowerdError
from powerd.platforms.slurm.boot_slots import boot_slot
from powerd.platforms.slurm.commands import slurm_for
from powerd.platforms.slurm.configuration import read_conf
from powerd.platforms.slurm.jobs import read_jobs
from powerd.platforms.slurm.nodes import ASLEEP_REASON, WAKE_FAILED_REASON, SlurmNode, node_named
from powerd.power.gateway import Gateway, connect
from powerd.settings.hosts import HostSettings
from powerd.settings.root import Settings


class SlurmRequests:
    """Each method says what it did through `tell`, and returns whether all went well."""

    def __init__(self, settings: Settings, tell: Callable[[str], None]) -> None:
        self._settings, self._tell = settings, tell
        self._hosts = {host.name: host for host in settings.hosts}
        self._slurm = slurm_for(settings.slurm)
        self._run_hooks = Hooks(settings)
        self._calls = Semaphore(CALLS_AT_ONCE)

    def resume(self, names: Sequence[str]) -> bool:
        return self._for_each(names, self._resume, threads=len(names))

    def suspend(self, names: Sequence[str]) -> bool:
        return self._for_each(names, self._suspend, threads=CALLS_AT_ONCE)

    def _for_each(self, names: Sequence[str], act: Callable[[HostSettings], None], threads: int) -> bool:
        def attempt(name: str) -> bool:
            try:
                if name not in self._hosts:
                    raise PowerdError("it is not among powerd's hosts")
                act(self._hosts[name])
            except (PowerdError, OSError) as error:
                self._tell(f"{name} was not switched: {error}")
                return False
            return True

        with ThreadPoolExecutor(max(1, threads)) as pool:
            return all(list(pool.map(attempt, names)))

    def _resume(self, host: HostSettings) -> None:
        pause = min(5.0, host.boot_time / 20)
        with self._place_in_rack(host, pause):
            try:
                gateway = connect(host, read_only=False)
                was_on = self._power_on(host, gateway)
            except PowerdError:
                # As Slurm asks of a ResumeProgram, so that the job is requeued now and not after ResumeTimeout.
                with suppress(PlatformError):
                    if self._node(host.name, pause).waking:
                        self._slurm.update(host.name, "DOWN", self._deadline(), WAKE_FAILED_REASON)
                raise
            until = time.monotonic() + host.boot_time
            while (host.rack or was_on) and time.monotonic() < until and not self._is_up(host.name, pause):
                time.sleep(pause)
                # Either the daemon has just started it, or it is still shutting down and must be started again.
                if was_on and not (was_on := self._power_on(host, gateway)):
                    until = time.monotonic() + host.boot_time

    def _power_on(self, host: HostSettings, gateway: Gateway) -> bool:
        """Returns whether it was on already."""
        with self._calls:
            if gateway.status() is Power.ON:
                return True
            gateway.power_on()
        self._tell(f"powered on {host.name}: Slurm asked for it")
        return False

    def _place_in_rack(self, host: HostSettings, pause: float) -> AbstractContextManager[None]:
        if not host.rack:
            return nullcontext()
        try:
            conf = self._slurm.ask(read_conf, 0.0, self._deadline())
        except PlatformError:  # all nodes share one answer, and one failure must not keep them all off
            conf = self._slurm.ask(read_conf, time.monotonic(), self._deadline())
        return boot_slot(conf.state_folder, host.rack, self._settings.limits.boots_per_rack, pause)

    def _suspend(self, host: HostSettings) -> None:
        node = self._node(host.name, 0.0)
        if node.reason == ASLEEP_REASON:
            return  # the daemon has sent the shutdown itself
        conf = self._slurm.ask(read_conf, 0.0, self._deadline())
        if host.always_on or node.is_this_machine or conf.runs_slurmctld(node):
            raise PowerdError("it must stay on; add it to SuspendExcNodes")
        gateway = connect(host, read_only=False)
        power = gateway.status()
        if power is Power.OFF:
            return
        if power is Power.UNKNOWN and not self._is_proved(host):
            raise PowerdError("it has no BMC to ask, and `powerd doctor --cycle` has not proved that it wakes")
        self._run_hooks("before_sleep", {"host": host.name})
        jobs = self._slurm.ask(read_jobs, time.monotonic(), self._deadline())
        node = self._node(host.name, 0.0)
        if node.up or node.waking or any(host.name in job.nodes for job in jobs if not job.ended):
            raise PowerdError(f"Slurm has not powered it down, or has work for it: it is {node.describe()}")
        gateway.shut_down()
        self._tell(f"powered off {host.name}: Slurm asked for it")

    def _is_proved(self, host: HostSettings) -> bool:
        record = live_records(self._settings).get(host.name)
        return record is not None and host.is_proved_by(record.proved_with)

    def _is_up(self, name: str, age: float) -> bool:
        with suppress(PlatformError):
            return self._node(name, age).up
        return False

    def _node(self, name: str, age: float) -> SlurmNode:
        return node_named(self._slurm, name, time.monotonic() - age, self._deadline())

    def _deadline(self) -> float:
        return time.monotonic() + self._settings.timeouts.read
