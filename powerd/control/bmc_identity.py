"""Whether the BMC that is configured for a host is its own. If it is not, a shutdown hits another machine."""

from collections.abc import Mapping, Set
from typing import NamedTuple

from powerd.cluster.ports import Platform, PowerDriver


class Ownership(NamedTuple):
    proved: bool
    """The BMC reports the UUID of this host, and of no other."""
    other_host: str | None
    """The BMC reports the UUID of that host, and not of this one."""
    doubt: str
    """Why it is not proved."""


def host_uuids(platform: Platform) -> Mapping[str, str]:
    """Of the hosts that it has read, if it can tell."""
    uuids: Mapping[str, str] = getattr(platform, "system_uuids", dict)()
    return uuids


def bmc_uuids(driver: PowerDriver) -> Set[str]:
    """Each UUID that its answer could mean, if it can tell."""
    uuids: Set[str] = getattr(driver, "system_uuids", frozenset)()
    return uuids


def ownership(host: str, reported: Set[str], uuids: Mapping[str, str]) -> Ownership:
    owners = [name for name, uuid in uuids.items() if uuid.lower() in reported]
    if owners == [host]:
        return Ownership(True, None, "")
    if owners and host not in owners:
        return Ownership(False, owners[0], f"its BMC is that of {owners[0]}, whose system UUID it reports")
    if owners:
        return Ownership(False, None, "its BMC reports a system UUID that several hosts have")
    if reported and host in uuids:
        return Ownership(False, None, f"its BMC reports another system UUID than the host's own, {uuids[host]}")
    return Ownership(False, None, f"its {'platform' if reported else 'power driver'} reports no system UUID to compare")
