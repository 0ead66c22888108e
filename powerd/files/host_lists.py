"""The hosts that `powerd init` starts from: libvirt URIs, a file of them, or a spreadsheet."""

import re
import socket
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from powerd.errors import BadInputError
from powerd.files.fleets import FLEET_COLUMNS, MAX_FLEET_BYTES, host_rows
from powerd.files.options import DecimalMark
from powerd.files.table import Table, bare
from powerd.files.tables import read_table
from powerd.settings.host_ranges import expand_names
from powerd.settings.hosts import HostSettings
from powerd.settings.passwords import without_passwords

_URI = re.compile(r"[A-Za-z][\w+]*://[^\s,;]*")
_URI_TITLES = ("uri", "libvirt uri", "libvirt", "connection uri", "libvirt url", "url")
_BMCS = ("bmc", "ipmi", "redfish", "idrac", "ilo", "oob")
_POWER_TITLES = {
    "driver": ("driver", "power driver", "bmc driver", "bmc type", "bmc protocol", "protocol"),
    "address": tuple(f"{bmc} {word}" for bmc in _BMCS for word in ("address", "ip", "ip address", "host", "url", "")),
    "port": (*(f"{bmc} port" for bmc in _BMCS), "port"),
    "username": tuple(f"{bmc} {word}" for bmc in (*_BMCS, "") for word in ("username", "user", "login")),
    "cipher": ("cipher", "cipher suite"),
    "mac": ("mac", "mac address"),
    **{
        key: (key, f"bmc {key}")
        for key in ("password_file", "password_env", "password_credential", "ca_file", "system")
    },
}
_ONLY_FOR = {"cipher": "ipmi", "ca_file": "redfish", "system": "redfish", "mac": "wol"}


@dataclass
class HostList:
    entries: list[tuple[dict[str, Any], str, int | None]] = field(default_factory=list)
    """The keys of each host, with the file and line that they came from."""
    notes: list[str] = field(default_factory=list)


def read_hosts(sources: list[str], decimal: DecimalMark | None) -> HostList:
    """Each source is a URI, which may hold a range, or a file."""
    found = HostList()
    for source in sources:
        if "://" in source:
            found.entries += _from_uri(source.strip(), "the command line", None)
        elif listed := _listed_uris(Path(source)):
            found.entries += (entry for line, uri in listed for entry in _from_uri(uri, source, line))
        else:
            _add_sheet(found, Path(source), decimal)
    _name_after_uris([host for host, _, _ in found.entries if "name" not in host])
    return found


def _from_uri(uri: str, source: str, line: int | None) -> list[tuple[dict[str, Any], str, int | None]]:
    try:
        uris = [uri] if re.search(r"\[[^]]*:[^]]*:", uri) else [text for text, _ in expand_names(uri)]
        urlsplit(uris[0])
    except ValueError:
        raise BadInputError(
            f"{without_passwords(uri)} is not a URI such as qemu+ssh://powerd@kvm[01-40]/system"
        ) from None
    return [({"uri": text}, source, line) for text in uris]


def _listed_uris(path: Path) -> list[tuple[int, str]]:
    """With their lines. Empty if the file is anything but a plain list; the table reader then says what is wrong."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_FLEET_BYTES:
            return []
        lines = [line.partition("#")[0].strip(' \t",;') for line in path.read_text("utf-8-sig").splitlines()]
    except (OSError, ValueError):
        return []
    listed = [(number, line) for number, line in enumerate(lines, 1) if line and line.lower() not in _URI_TITLES]
    return listed if all(_URI.fullmatch(re.sub(r"\[[^]]*\]", "", line)) for _, line in listed) else []


def _name_after_uris(hosts: list[dict[str, Any]]) -> None:
    """By the short host name where that is unique, else the full one, else by position."""
    full = [_host_of(host["uri"]) for host in hosts]
    short = [name if re.fullmatch(r"[\d.]+", name) else name.partition(".")[0] for name in full]
    short_counts, full_counts = Counter(short), Counter(full)
    for position, (host, name, long_name) in enumerate(zip(hosts, short, full, strict=True), 1):
        unique = name if short_counts[name] == 1 else long_name if full_counts[long_name] == 1 else ""
        host["name"] = unique or f"host{position}"


def _host_of(uri: str) -> str:
    parts = urlsplit(uri)
    return parts.hostname or (socket.gethostname() if (parts.scheme, parts.query) == ("qemu", "") else "")


def _add_sheet(found: HostList, path: Path, decimal: DecimalMark | None) -> None:
    known = [*FLEET_COLUMNS, *_URI_TITLES, *(title for titles in _POWER_TITLES.values() for title in titles)]
    table = read_table(path, known, MAX_FLEET_BYTES)
    columns = {key: table.find(*titles) for key, titles in {"uri": _URI_TITLES, **_POWER_TITLES}.items()}
    cells = {key: table.cells(index) for key, index in columns.items() if index is not None}
    address = columns["address"]
    redfish = address is not None and "redfish" in bare(table.header[address])
    for row, host in enumerate(host_rows(table, decimal)):
        given = {key: column[row] for key, column in cells.items() if column[row]}
        if "uri" in given:
            host["uri"] = given.pop("uri")
        if "memory_mib" in host:  # an inventory lists the memory that is fitted, and the host needs some itself
            host["reserved_mib"] = round(host["memory_mib"] - HostSettings(name="-").usable_mib(host["memory_mib"]))
        if power := _power(given, redfish):
            host["power"] = power
        found.entries.append((host, str(path), None if table.lines is None else int(table.lines[row])))
    found.notes += _unused(table, {*columns.values(), *map(table.find, FLEET_COLUMNS)})


def _power(given: dict[str, str], redfish: bool) -> dict[str, str]:
    """An inventory may list a MAC address for any reason, so Wake-on-LAN is used only where a row asks for it."""
    driver = given.pop("driver", "").lower()
    if driver in ("wol", "wake-on-lan"):
        return {"driver": "wol", **({"mac": given["mac"]} if "mac" in given else {})}
    if not driver and (redfish or "://" in given.get("address", "")):
        driver = "redfish"
    keys = {key: cell for key, cell in given.items() if _ONLY_FOR.get(key) in (None, driver or "ipmi")}
    return ({"driver": driver} if driver else {}) | keys


def _unused(table: Table, used: set[int | None]) -> list[str]:
    titles = [t for i, t in enumerate(table.header) if t and i not in used and not re.match(r"watts\d", bare(t))]
    secret = [title for title in titles if re.search(r"pass|secret|pwd", title, re.IGNORECASE)]
    others = [title for title in titles if title not in secret]
    return [
        *(f"the column {title!r} was not copied: passwords do not belong in the configuration" for title in secret),
        *([f"columns that were not used: {', '.join(others)}"] if others else []),
    ]
