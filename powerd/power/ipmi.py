"""IPMI 2.0 over LAN, through ipmitool. Unlike a library call, a process that hangs can be killed."""

import re
from math import ceil
from shutil import which
from typing import Literal
from uuid import UUID

from pydantic import Field

from powerd.cluster.states import Power
from powerd.errors import PowerError
from powerd.power.errors import LoginError, TransientError, UnsettledError, UnsupportedError
from powerd.power.fields import Address, BmcSettings, Port, endpoint, metered
from powerd.power.programs import Finished, run_program
from powerd.settings.hosts import HostSettings
from powerd.settings.section import Seconds

# A session is five exchanges to open, one for the command and one to close, and ipmitool probes for extensions.
_EXCHANGES = 10
_BAD_LOGIN = re.compile(r"rakp 2 hmac is invalid|unauthorized name|invalid name length|invalid integrity check value")
_BAD_ROLE = re.compile(r"(unauthorized|invalid) role|set session privilege level to \w+ failed: \w")
_BAD_CIPHER = re.compile(
    r"(invalid|no matching|unsupported) (\w+ (algorithm|payload)|cipher suite)|algorithm \w+ is not what we requested"
)
_SILENT = re.compile(r"no (valid )?response|unable to [gs]et (chassis|dcmi)|unable to send raw command [^:]*$")
_BUSY = re.compile(
    r"insufficient resources|node busy|out of space|timeout|in present state|initialization in progress|update mode"
    r"|duplicated request|failed: (command response could not|destination unavailable)"
)
_UNSUPPORTED = re.compile(r"invalid command|invalid data field|not supported|command disabled")
_TOO_LONG = re.compile(r"too long|longer than")
_SESSION_STEP = re.compile(r"rakp|open session|session privilege level to \w+ failed|auth capabilities error: \w")
_LOST_IN_LOGIN = re.compile(r"no response from rakp|timeout in open session")
_UNSETTLED = re.compile(r"power control.*in present state")
# ipmitool tidies up after a failure, and complains of that too.
_TIDYING = re.compile(r"(?i)close session|iana pen")
_OUTCOME = re.compile(r"unable to establish|chassis power|raw command|dcmi request")


class IpmiSettings(BmcSettings):
    address: Address = Field(examples=["{name}-bmc.example.com"])
    """The BMC's host name or IP address."""

    port: Port = 623
    """Its UDP port."""

    cipher: int | None = Field(default=None, ge=1, le=17)
    """The cipher suite. Unset: 17, or 3 if the BMC refuses that."""

    privilege: Literal["operator", "administrator"] = "operator"
    """The level to log in at. The account needs at least this."""

    timeout: Seconds = Field(default=2, gt=0, le=60)
    """How long to wait for each reply."""

    @property
    def switch(self) -> str:
        return f"the BMC at {endpoint(self.address, self.port)}"


class _CipherError(PowerError):
    pass


class _UnopenedError(TransientError):
    """The BMC opened no session, which is also how some refuse a cipher suite."""


class _RoleError(PowerError):
    """The privilege level was refused. A BMC sets its limit for each cipher suite."""


class _RefusalError(PowerError):
    """It answered the command with a completion code that means nothing more to powerd."""


_MAY_BE_THE_CIPHER = (_CipherError, _UnopenedError, _RoleError)


class Ipmi:
    settings_model = IpmiSettings

    def __init__(self, host: HostSettings) -> None:
        self._settings = IpmiSettings.of(host.power)
        self._cipher = self._settings.cipher or 17
        self._has_meter, self._has_logged_in = True, False

    def status(self) -> Power:
        found = re.search(r"Chassis Power is (on|off)", self._ask("chassis", "power", "status"))
        if not found:
            raise TransientError(f"{self._settings.switch} did not say whether the power is on")
        return Power(found[1])

    def power_on(self) -> None:
        self._ask("chassis", "power", "on")

    def shut_down(self) -> None:
        self._ask("chassis", "power", "soft")

    def cut_power(self) -> None:
        self._ask("chassis", "power", "off")

    def watts(self) -> float | None:
        if not self._has_meter:
            return None
        try:
            reading = self._ask("dcmi", "power", "reading")
        except UnsupportedError:
            self._has_meter = False
            return None
        found = re.search(r"Instantaneous power reading:\s*(\d+) Watts", reading)
        return metered(int(found[1])) if found and "deactivated" not in reading else None

    def system_uuids(self) -> frozenset[str]:
        """Get System GUID. BMCs send it in the byte order of IPMI, of SMBIOS or of RFC 4122, so these are all three."""
        try:
            guid = bytes.fromhex(self._ask("raw", "0x06", "0x37"))
            readings = (UUID(bytes=guid[::-1]), UUID(bytes_le=guid), UUID(bytes=guid))
        except (UnsupportedError, _RefusalError, ValueError):
            return frozenset()
        return frozenset(map(str, readings)) if len(set(guid)) > 1 else frozenset()

    def _ask(self, *command: str) -> str:
        try:
            return self._run(self._cipher, command)
        except _MAY_BE_THE_CIPHER as error:
            if self._settings.cipher:
                raise
            first = error
        try:
            return self._run(3 if self._cipher == 17 else 17, command)
        except _MAY_BE_THE_CIPHER as second:
            raise first if self._has_logged_in or isinstance(second, _CipherError) else second from None

    def _run(self, cipher: int, command: tuple[str, ...]) -> str:
        settings = self._settings
        password = settings.read_password(PowerError)
        if password is None:
            raise PowerError(
                f"{settings.switch} needs a password; set password_file, password_env or password_credential"
            )
        if not which("ipmitool"):
            raise PowerError("ipmitool is not installed; install the package of that name")
        wait = ceil(settings.timeout)
        # Only with -v does a wrong password look different from a dead BMC. The gateway does the retrying.
        arguments = ["ipmitool", "-v", "-I", "lanplus", "-E", "-N", str(wait), "-R", "1", "-C", str(cipher)]
        arguments += ["-H", settings.address, "-p", str(settings.port), "-L", settings.privilege.upper()]
        arguments += ["-U", settings.username] if settings.username else []
        variables = {"IPMI_PASSWORD": password, "IPMITOOL_PASSWORD": password, "LC_ALL": "C"}
        finished = run_program([*arguments, *command], _EXCHANGES * wait, variables)
        if finished.status:
            raise self._failure(finished, cipher)
        self._cipher, self._has_logged_in = cipher, True
        return finished.output

    def _failure(self, finished: Finished, cipher: int) -> PowerError:
        settings, bmc = self._settings, self._settings.switch
        lines = [line for line in finished.lines if not _TIDYING.search(line)] or finished.lines
        complaint = _last(_OUTCOME, lines) or lines[-1]
        everything, last = "\n".join(lines).lower(), complaint.lower()
        if _BAD_LOGIN.search(everything):
            return LoginError(f"{bmc} refused the user name or password")
        if _BAD_CIPHER.search(everything):
            return _CipherError(
                f"{bmc} refused cipher suite {cipher}; set `cipher` to one that it offers, usually 3 or 17"
            )
        if "address lookup" in everything:
            return TransientError(f"{bmc} cannot be found: its name does not resolve")
        if cause := _last(_TOO_LONG, lines):
            return PowerError(f"{bmc} cannot be logged in to: {cause}")
        if finished.status < 0:  # its assertions fail on replies that come out of order
            return TransientError(f"ipmitool crashed while it talked to {bmc}: {finished.complaint}")
        if "unable to establish" in last:
            return self._failed_login(lines)
        if _SILENT.search(last):
            return self._silence()
        if "insufficient privilege" in last:
            return UnsupportedError(f"{bmc} wants more than {settings.privilege}; set `privilege: administrator`")
        if _UNSETTLED.search(last):
            return UnsettledError(f"{bmc} failed: {complaint}")
        other = _RefusalError if "rsp=0x" in last else PowerError
        kind = TransientError if _BUSY.search(last) else UnsupportedError if _UNSUPPORTED.search(last) else other
        return kind(f"{bmc} failed: {complaint}")

    def _failed_login(self, lines: list[str]) -> PowerError:
        bmc, privilege = self._settings.switch, self._settings.privilege
        # ipmitool asks again without the bit for 2.0 when its first question is lost, and believes the answer.
        if any("does not support IPMI" in line for line in lines):
            return TransientError(f"{bmc} does not support IPMI 2.0, or its first reply was lost")
        # After a lost reply ipmitool may go on, and is then refused for want of a login.
        lost = _last(_LOST_IN_LOGIN, lines)
        if not lost and (busy := _last(_BUSY, lines)):
            return _UnopenedError(f"{bmc} has no session free: {busy}")
        if not lost and (role := _last(_BAD_ROLE, lines)):
            return _RoleError(f"{bmc} does not let this account log in as {privilege} ({role}); raise its privilege")
        if step := next((line for line in lines if _SESSION_STEP.search(line.lower())), None):
            kind = _UnopenedError if "open session" in step.lower() else TransientError
            return kind(f"{bmc} did not complete the login: {step}")
        return self._silence()

    def _silence(self) -> PowerError:
        advice = "check its address, and that IPMI over LAN is enabled"
        return TransientError(f"{self._settings.switch} does not answer; {advice}")


def _last(sign: re.Pattern[str], lines: list[str]) -> str | None:
    return next((line for line in reversed(lines) if sign.search(line.lower())), None)
