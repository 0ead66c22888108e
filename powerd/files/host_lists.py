"""Reads the list that `powerd init` starts from: URIs, or a fleet's sheet with its URIs and BMCs."""

import re
import socket
from collections import Counter
from dataclasses import dataclass, field
from ipaddress import ip_interface
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from powerd.errors import BadInputError
from powerd.files.columns import DecimalMark, bare, plain
from powerd.files.fleets import MAX_FLEET_BYTES, host_rows, read_sheet, unless_blank, use_column
from powerd.files.numbers import holds_figures
from powerd.files.tables import Table
from powerd.settings.hosts import HostSettings, expand_names
from powerd.settings.passwords import without_passwords
from powerd.text import as_text

_URI = re.compile(r"[A-Za-z][\w+]*://[^\s,;]*")
_URI_TITLES = ("uri", "libvirt uri", "libvirt", "connection uri", "libvirt url", "url")
_BMCS = ("bmc", "ipmi", "redfish", "idrac", "ilo", "oob", "imm", "xcc", "irmc", "cimc")
_ADDRESSES = ("address", "ip", "ip address", "ipv4", "ipv4 address", "host", "hostname", "url", "")
_POWER_TITLES = {
    "driver": ("driver", "power driver", "bmc driver", "bmc type", "bmc protocol", "protocol"),
    "address": tuple(f"{bmc} {word}" for bmc in _BMCS for word in _ADDRESSES),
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
    read_as: list[dict[str, str]] = field(default_factory=list)
    """For each sheet, the column and unit of each key."""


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
        with as_text(path.open("rb")) as file:
            lines = [line.partition("#")[0].strip(' \t",;\n') for line in file]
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
    table = read_sheet(path, [*_URI_TITLES, *(title for titles in _POWER_TITLES.values() for title in titles)])
    (hosts, used), cells = host_rows(table, decimal), {}
    for key, titles in {"uri": _URI_TITLES, **_POWER_TITLES}.items():
        if (index := table.find(*titles)) is not None and not _is_of_the_inventory(table, index):
            cells[key] = _addresses(table, index) if key == "address" else table.cells(index)
            use_column(table, used, key, index)
    redfish = "address" in used and "redfish" in bare(table.header[used["address"][0]])
    for row, host in enumerate(hosts):
        given = {key: column[row] for key, column in cells.items() if unless_blank(column[row])}
        if "uri" in given:
            host["uri"] = given.pop("uri")
        if "memory_mib" in host:  # an inventory lists the memory that is fitted, and the host needs some itself
            host["reserved_mib"] = round(host["memory_mib"] - HostSettings(name="-").usable_mib(host["memory_mib"]))
        if power := _power(given, redfish):
            host["power"] = power
        found.entries.append((host, str(path), None if table.lines is None else int(table.lines[row])))
    found.read_as.append({"hosts": table.source} | {key: words for key, (_, words) in used.items()})
    found.notes += _unused(table, {index for index, _ in used.values()})


def _is_of_the_inventory(table: Table, index: int) -> bool:
    """Its `url` is the host's page there, and its `port` is on a switch."""
    title, cells = plain(table.header[index]), table.texts(index).distinct
    if title == "port":
        return table.find("switch", "device", "ip state") is not None or not holds_figures(table, index)
    return title == "url" and any(cell.startswith("http") for cell in cells)


def _addresses(table: Table, index: int) -> list[str]:
    """IP inventories add a prefix, a mask or a remark, and may pad every number to three digits so that they sort."""
    addresses = table.cells(index)
    for row, cell in enumerate(addresses):
        text = re.sub(r"^(\d{3}\.){3}\d{3}", lambda padded: re.sub(r"\b0+\B", "", padded[0]), cell)
        try:
            interface = ip_interface(
                re.sub(r"\s*/\s*|\s+(?=255\.)", "/", re.sub(r"\s+\(.*\)$|^\[|\](?=/|$)", "", text))
            )
        except ValueError:
            continue  # a name or a URL, which the settings check
        if interface.network.num_addresses > 2 and interface.ip == interface.network.network_address:
            raise table.cell_error(index, row, "is a network, not the address of one BMC")
        addresses[row] = str(interface.ip)
    return addresses


def _power(given: dict[str, str], redfish: bool) -> dict[str, str]:
    """An inventory may list a MAC address for any reason, so Wake-on-LAN is used only where a row asks for it."""
    driver = given.pop("driver", "").lower()
    if driver in ("wol", "wake-on-lan"):
        return {"driver": "wol", **({"mac": given["mac"]} if "mac" in given else {})}
    if not driver and (redfish or "://" in given.get("address", "")):
        driver = "redfish"
    keys = {key: cell for key, cell in given.items() if _ONLY_FOR.get(key) in (None, driver or "ipmi")}
    return ({"driver": driver} if driver else {}) | keys


def _unused(table: Table, used: set[int]) -> list[str]:
    titles = [title for index, title in enumerate(table.header) if title and index not in used]
    secret = [title for title in titles if re.search(r"pass|secret|pwd", title, re.IGNORECASE)]
    others = [title for title in titles if title not in secret]
    return [
        *(f"the column {title!r} was not copied: passwords do not belong in the configuration" for title in secret),
        *([f"columns that were not used: {', '.join(others)}"] if others else []),
    ]
