"""Recognises the machine that powerd runs on, be it a host or a VM."""

import socket
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from ipaddress import ip_address
from pathlib import Path
from typing import Self


@cache
def short_name(name: str) -> str:
    """A host name without its domain. An address stays whole."""
    with suppress(ValueError):
        return str(ip_address(name))
    return name.lower().partition(".")[0]


def own_name() -> str:
    return short_name(socket.gethostname())


@dataclass(frozen=True)
class Identity:
    name: str
    uuids: frozenset[str]
    macs: frozenset[str]

    @classmethod
    def of_this_machine(cls) -> Self:
        """Only root may read the firmware's UUID. In a KVM guest, systemd takes the machine id from it."""
        uuids = _contents([Path("/sys/class/dmi/id/product_uuid"), Path("/etc/machine-id")])
        # A host's macvtap device has the address of the guest behind it.
        cards = (card for card in Path("/sys/class/net").glob("*") if not any(card.glob("macvtap")))
        macs = _contents(card / "address" for card in cards)
        return cls(own_name(), frozenset(uuid.replace("-", "") for uuid in uuids), macs)

    def matches(self, uuid: str, name: str, macs: Iterable[str] = ()) -> bool:
        return uuid.replace("-", "") in self.uuids or short_name(name) == self.name or not self.macs.isdisjoint(macs)


def _contents(paths: Iterable[Path]) -> frozenset[str]:
    found = set()
    for path in paths:
        with suppress(OSError):
            found.add(path.read_text().strip().lower())
    return frozenset(found - {""})
