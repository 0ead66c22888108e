"""Whether the switch that is configured for a host is its own. If it is not, a shutdown hits another machine."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from functools import cache
from typing import NamedTuple
from zlib import crc32

from powerd.cluster.ports import Capabilities, Platform, PowerDriver
from powerd.cluster.states import UNASKED, HostRecord, Power
from powerd.power.gateway import shuts_down_through
from powerd.settings.hosts import HostSettings
from powerd.settings.power import ShutdownPath

# What firmware reports when the maker set no UUID: AMI's, Dell's without a service tag, and counting patterns.
# Sorted digits, so that each stands for all of its byte orders.
_PLACEHOLDERS = frozenset(
    "".join(sorted(uuid.replace("-", "")))
    for uuid in (
        "03000200-0400-0500-0006-000700080009",
        "4c4c4544-0000-2010-8020-80c04f202020",
        "12345678-1234-5678-90ab-cddeefaabbcc",
        "12345678-1234-5678-1234-567812345678",
        "12345678-1234-1234-1234-123456789012",
        "12345678-1234-1234-1234-123456789abc",
        "01234567-89ab-cdef-0123-456789abcdef",
        "00112233-4455-6677-8899-aabbccddeeff",
        "00010203-0405-0607-0809-0a0b0c0d0e0f",
        "01020304-0506-0708-090a-0b0c0d0e0f10",
        "11111111-2222-3333-4444-555555555555",
    )
)
# A UUID that is only a MAC address after zeros has more different bytes than this.
_FEWEST_BYTES = 4
UNPROVED_CUT = "no one has vouched for the outlet that its `off` command cuts"


class Ownership(NamedTuple):
    doubt: str
    """Why the switch is not known to be the host's own. Empty if it is."""
    other_host: str | None = None
    """The host whose UUID the switch reports instead."""
    cycled: bool = False
    """A stored proof holds, which also shows that the host wakes."""

    def advice(self, host: str) -> str:
        if self.other_host:
            return f"{self.doubt}; correct the address in its `power` section"
        if self.doubt == UNPROVED_CUT:
            return f"{self.doubt}; check it, and run `powerd doctor --cycle {shlex.quote(host)} --trust-bmc`"
        return f"{self.doubt}; prove it with `powerd doctor --cycle {shlex.quote(host)}`"


class Evidence:
    """The UUIDs of all pools' hosts, and those that their switches report, by host name."""

    def __init__(self, of_hosts: Mapping[str, str], of_switches: Mapping[str, Set[str]]) -> None:
        self._of_hosts, self._of_switches = of_hosts, of_switches
        self._owners: dict[str, list[str]] = defaultdict(list)
        self._reporters: dict[str, list[str]] = defaultdict(list)
        for name, uuid in of_hosts.items():
            self._owners[uuid.lower()].append(name)
        for name, uuids in of_switches.items():
            for uuid in uuids:
                self._reporters[uuid].append(name)

    def ownership(self, host: HostSettings, record: HostRecord, cut: bool = False) -> Ownership:
        """For a sleep, or with `cut` for cutting the power after one that was ignored."""
        found, power = self._of_switch(host, record), host.power
        if found.doubt or not power or not (cut or power.cuts == "always"):
            return found
        return found if power.may_cut(found.cycled and record.proved_cut) else Ownership(UNPROVED_CUT)

    def checksums(self, name: str) -> tuple[int, int]:
        """Of the UUIDs that its switch and the host itself report. A proof ends when either changes."""
        own = {self._of_hosts[name].lower()} if name in self._of_hosts else set()
        return uuid_checksum(self._of_switches.get(name, frozenset())), uuid_checksum(own)

    def _of_switch(self, host: HostSettings, record: HostRecord) -> Ownership:
        reported = self._of_switches.get(host.name)
        found = Ownership(UNASKED) if reported is None else self._by_uuid(host.name, reported)
        if found.other_host or not (record.proved_with and host.is_proved_by(record.proved_with)):
            return found
        of_switch, of_host = self.checksums(host.name)
        if of_host and record.proved_host_uuid not in (0, of_host):
            return Ownership(found.doubt and "the host has another system UUID than when its switch was proved")
        if reported is not None and record.proved_uuid not in (0, of_switch):
            return Ownership(found.doubt and "its BMC reports another system UUID than when it was proved")
        return Ownership("", cycled=True)

    def _by_uuid(self, name: str, reported: Set[str]) -> Ownership:
        if not reported:
            return Ownership("its power driver reports no system UUID to compare")
        if any(map(is_placeholder, reported)):
            return Ownership("its BMC reports a placeholder for a system UUID, as other machines may")
        owners = sorted({owner for uuid in reported for owner in self._owners.get(uuid, ())})
        if owners and name not in owners:
            return Ownership(f"its BMC is that of {owners[0]}, whose system UUID it reports", owners[0])
        if name not in self._of_hosts:
            return Ownership("its platform reports no system UUID to compare")
        if not owners:
            return Ownership(f"its BMC reports another system UUID than the host's own, {self._of_hosts[name]}")
        if len(owners) > 1:
            return Ownership("its BMC reports a system UUID that several hosts have")
        if others := {other for uuid in reported for other in self._reporters[uuid]} - {name}:
            return Ownership(f"its BMC reports the same system UUID as that of {min(others)}")
        return Ownership("")


class SwitchProofs:
    """Gathers the evidence. Any thread may call."""

    def __init__(self, platforms: Iterable[Platform]) -> None:
        """Those of every pool, since the machine behind a wrong address may be in any."""
        self._platforms = [platform for platform in platforms if Capabilities.declared(platform, "reports_uuids")]
        self.reported: dict[str, Set[str]] = {}
        """What each host's switch said when it was last asked: every UUID that its answer could mean."""

    def ask(self, host: str, driver: PowerDriver) -> None:
        self.reported[host] = frozenset(uuid.lower() for uuid in getattr(driver, "system_uuids", frozenset)())

    def evidence(self) -> Evidence:
        of_hosts: dict[str, str] = {}
        for platform in self._platforms:
            of_hosts |= platform.system_uuids()
        return Evidence({name: uuid for name, uuid in of_hosts.items() if uuid}, self.reported.copy())


def shutdown_path(host: HostSettings, platform: Platform) -> ShutdownPath:
    """A `uri` is known to be the host's own only where the platform reads the host through it."""
    if shuts_down_through(platform, host):
        return "platform"
    own_uri = host.uri if Capabilities.of(platform).reads_uri else None
    return host.power.shutdown_path(own_uri) if host.power else "separate"


def how_to_prove(path: ShutdownPath, power: Power | None, host: str = "HOST") -> str:
    cycle = f"powerd doctor --cycle {shlex.quote(host)}"
    if path in ("uri", "platform"):
        return f"run `{cycle}`"
    if path == "switch" and power is not Power.UNKNOWN:
        return (
            f"drain it, shut it down by hand, and run `{cycle}`, which wakes it first; "
            "or check the BMC yourself, as by its serial number, and add --trust-bmc"
        )
    return (
        "powerd cannot tell which machine its commands reach, so check every address and outlet in its `power` "
        f"section yourself; then run `{cycle} --trust-bmc`"
    )


@cache
def is_placeholder(uuid: str) -> bool:
    digits = uuid.lower().replace("-", "")
    different_bytes = {digits[at : at + 2] for at in range(0, len(digits), 2)}
    return len(different_bytes) < _FEWEST_BYTES or "".join(sorted(digits)) in _PLACEHOLDERS


def uuid_checksum(reported: Set[str]) -> int:
    """0 if there is no UUID."""
    return 1 + crc32(" ".join(sorted(reported)).encode()) if reported else 0
