"""A site's own programs, for PDUs, smart plugs and whatever else switches a host."""

import re
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from powerd.cluster.states import Power
from powerd.errors import PowerError
from powerd.power.errors import TransientError
from powerd.power.fields import Arguments, BuiltInSettings, metered
from powerd.power.programs import run_program
from powerd.settings.hosts import HostSettings
from powerd.settings.passwords import PasswordSource, masked
from powerd.settings.power import ShutdownPath
from powerd.settings.section import Seconds, beside_configuration


class CommandSettings(PasswordSource, BuiltInSettings):
    on: Arguments = Field(examples=[["pdu", "cycle", "{n}"]])
    """The program and arguments that start the host. No shell reads them. Each program gets the host's name in
    POWERD_HOST and any password in POWERD_PASSWORD."""

    shutdown: Arguments | None = None
    """Shuts the host down gracefully. The host never sleeps without this, unless `always_cut_power` is set."""

    off: Arguments | None = None
    """Cuts the host's power. It runs only with `force_off` or `always_cut_power`."""

    always_cut_power: bool = False
    """For a host that has only a hard switch: every sleep runs `off`, and the host is never shut down gracefully."""

    status: Arguments | None = None
    """Prints whether the host is on or off. Unset: a host that stays silent after its shutdown counts as off."""

    on_pattern: str = r"\A(on|1|true)\Z"
    """A regular expression that finds, in any letter case, what `status` prints for on."""

    off_pattern: str = r"\A(off|0|false)\Z"
    """The same for off."""

    watts: Arguments | None = None
    """Prints the power that the host draws, as a number of watts."""

    pdu: str | None = None
    """A name for the device. Hosts that give the same name take turns, for a PDU that allows one login at a time."""

    timeout: Seconds = Field(default=30, gt=0, le=600)
    """When to kill a program and count it as failed."""

    @field_validator("on", "shutdown", "off", "status", "watts")
    @classmethod
    def _finds_program(cls, arguments: tuple[str, ...] | None, info: ValidationInfo) -> tuple[str, ...] | None:
        if arguments and "/" in arguments[0]:
            return (str(beside_configuration(Path(arguments[0]), info).absolute()), *arguments[1:])
        return arguments

    @field_validator("on_pattern", "off_pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"is not a regular expression: {error}") from None
        return pattern

    @model_validator(mode="after")
    def _is_graceful(self) -> Self:
        # A file with `force_off` alone was once valid, and its sleeping hosts must still be woken.
        if self.sleep_obstacle and not self.force_off:
            raise ValueError(self.sleep_obstacle)
        if self.shutdown and self.always_cut_power:
            raise ValueError("always_cut_power would never run `shutdown`; remove one of the two")
        if not self.off and (self.force_off or self.always_cut_power):
            raise ValueError(f"{'force_off' if self.force_off else 'always_cut_power'} needs an `off` command")
        return self

    @property
    def device(self) -> str | None:
        return self.pdu and f"the PDU {self.pdu}"

    @property
    def cuts(self) -> Literal["never", "if ignored", "always"]:
        return "always" if self.always_cut_power else super().cuts

    @property
    def sleep_obstacle(self) -> str | None:
        if self.shutdown or self.always_cut_power:
            return None
        return (
            "give a `shutdown` command that stops the host gracefully (`force_off` acts only if that is ignored), "
            "or set `always_cut_power: true` to let `off` cut the power of a running, empty host at every sleep"
        )

    def shutdown_path(self, uri: str | None) -> ShutdownPath:
        """Each program may reach a different machine, and even `on` may cut an outlet."""
        return "separate"


class Command:
    settings_model = CommandSettings

    def __init__(self, host: HostSettings) -> None:
        self._name, self._settings = host.name, CommandSettings.of(host.power)

    def status(self) -> Power:
        settings = self._settings
        if not settings.status:
            return Power.UNKNOWN
        output = self._run("status")
        on, off = (bool(re.search(pattern, output, re.I)) for pattern in (settings.on_pattern, settings.off_pattern))
        if on == off:
            matches = "both on_pattern and" if on else "neither on_pattern nor"
            printed = f"the status command of {self._name} printed {self._quoted(output)}"
            raise PowerError(f"{printed}, which matches {matches} off_pattern")
        return Power.ON if on else Power.OFF

    def power_on(self) -> None:
        self._run("on")

    def shut_down(self) -> None:
        self._run("off" if self._settings.always_cut_power else "shutdown")

    def cut_power(self) -> None:
        self._run("off")

    def watts(self) -> float | None:
        if not self._settings.watts:
            return None
        output = self._run("watts")
        if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)\s*(w|watts)?", output, re.I)):
            raise PowerError(f"the watts command of {self._name} printed {self._quoted(output)}, which is not a number")
        return metered(float(found[1]))

    def _run(self, key: str) -> str:
        settings = self._settings
        if not (arguments := getattr(settings, key)):
            raise PowerError(f"{self._name} has no `{key}` command")
        password = settings.read_password(PowerError)
        variables = {"POWERD_HOST": self._name} | ({"POWERD_PASSWORD": password} if password else {})
        # Without a status to check first, a second try might undo the first.
        failure = TransientError if settings.status else PowerError
        try:
            finished = run_program(arguments, settings.timeout, variables)
        except TransientError as error:
            raise failure(f"the {key} command of {self._name} failed: {error}") from None
        if finished.status and not (key == "shutdown" and finished.lost_its_host):
            raise failure(f"the {key} command of {self._name} failed: {masked(finished.last_words, password)[-400:]}")
        return finished.output.strip()

    def _quoted(self, output: str) -> str:
        return repr(masked(output, self._settings.read_password(PowerError))[:80])
