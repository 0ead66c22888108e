"""The steps of each change to a host or VM. They run in workers, and touch none of the controller's state."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import count

from powerd.cluster.ports import Platform, PowerDriver
from powerd.cluster.reasons import some_names
from powerd.cluster.states import MoveRecord, Power
from powerd.control.bmc_identity import bmc_uuids, host_uuids, ownership
from powerd.errors import PlatformError, PowerdError
from powerd.power.gateway import Gateway

RunHooks = Callable[[str, Mapping[str, str]], None]


class NotAttemptedError(PowerdError):
    """A last check failed, so the command was certainly not sent."""


@contextmanager
def _last_checks() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise NotAttemptedError(str(error)) from error


@dataclass(frozen=True)
class Hands:
    platform: Platform
    drivers: Mapping[str, PowerDriver]
    run_hooks: RunHooks
    in_charge: Callable[[], bool]

    def poll(self, host: str, metered: bool) -> tuple[Power, float | None]:
        driver = self.drivers[host]
        power = driver.status()
        if metered and power is Power.ON:
            with suppress(PowerdError):
                return power, driver.watts()
        return power, None

    def wake(self, host: str) -> None:
        if host not in self.drivers:
            raise PowerdError("it has no `power` section any more")
        with suppress(PlatformError):
            self.platform.before_wake(host)
        self.drivers[host].power_on()

    def confirm_ready(self, host: str) -> None:
        self.run_hooks("ready", {"host": host})
        self.platform.open_host(host)

    def sleep(self, host: str, proved: bool, cut: bool) -> None:
        driver = self.drivers[host]
        with _last_checks():
            self.platform.close_host(host)
            self.run_hooks("before_sleep", {"host": host})
            self._require_wakeable(driver, proved)
            self._require_own_bmc(host)
        attempts = count()

        def last_check() -> None:
            with nullcontext() if next(attempts) else _last_checks():  # an earlier attempt may have arrived
                self._require_in_charge()
                self._require_empty(host)

        if isinstance(driver, Gateway):
            driver.switch_off(cut, last_check)
        else:
            last_check()
            (driver.cut_power if cut else driver.shut_down)()
        with suppress(PlatformError):  # repeated once the host is off
            self.platform.after_shutdown(host)

    def move(self, move: MoveRecord, timeout: float) -> None:
        with _last_checks():
            self.run_hooks("before_move", {"vm": move.vm_name, "host": move.source, "target": move.target})
            self._require_in_charge()
        self.platform.migrate(move, timeout)

    @staticmethod
    def _require_wakeable(driver: PowerDriver, proved: bool) -> None:
        power = driver.status()
        if power is Power.OFF:
            raise PowerdError("its BMC says off while the host answers, so it may be another host's BMC")
        if power is Power.UNKNOWN and not proved:
            raise PowerdError("its power driver cannot tell that it is on")

    def _require_own_bmc(self, host: str) -> None:
        if uuids := host_uuids(self.platform):
            owner = ownership(host, bmc_uuids(self.drivers[host]), uuids)
            if owner.other_host:
                raise PowerdError(owner.doubt)

    def _require_in_charge(self) -> None:
        if not self.in_charge():
            raise PowerdError("this controller is stopping, or has lost its lock")

    def _require_empty(self, host: str) -> None:
        if occupants := self.platform.occupants(host):
            raise PowerdError(f"a last look found {some_names(occupants)} on it")
