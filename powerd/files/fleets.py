"""Reads a fleet to simulate, one host a row."""

import re
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np

from powerd.cluster.columns import Floats
from powerd.files.figures import CORES, MEBIBYTES, SECONDS, WATTS, Units, read_figures, read_memory
from powerd.files.options import DecimalMark
from powerd.files.table import Table, bare, plain
from powerd.files.tables import read_table
from powerd.files.trace_columns import MEMORY_NAMES
from powerd.settings.hosts import HostSettings

MAX_FLEET_BYTES = 16 * 1024**2

_NAME = ("name", "host", "hostname", "server", "node")
_FIGURES: dict[str, tuple[tuple[str, ...], Units]] = {
    "cores": (("cores", "cpu cores", "cpus", "cpu"), CORES),
    "memory_mib": (MEMORY_NAMES, MEBIBYTES),
    "boot_time": (("boot_seconds", "boot time", "boot minutes", "boot"), SECONDS),
    "shutdown_time": (("shutdown_seconds", "shutdown time", "shutdown minutes", "shutdown"), SECONDS),
    "off_watts": (("off_watts",), WATTS),
}
_ABOVE_ZERO = ("cores", "memory_mib", "boot_time")
_IDLE, _PEAK = (
    ("idle_watts", "idle w", "idle power", "idle"),
    ("peak_watts", "peak w", "max watts", "peak power", "peak"),
)
_YES, _NO = ("true", "yes", "y", "1", "x"), ("false", "no", "n", "0", "")
FLEET_COLUMNS = (
    *_NAME,
    *_IDLE,
    *_PEAK,
    "pool",
    "rack",
    "always_on",
    *(n for names, _ in _FIGURES.values() for n in names),
)


def read_fleet(path: Path, decimal: DecimalMark | None = None) -> tuple[HostSettings, ...]:
    """Every host has a name and cores. What its row leaves out is at the default. Raises BadInputError."""
    table = read_table(path, FLEET_COLUMNS, MAX_FLEET_BYTES)
    hosts = host_rows(table, decimal)
    for row, host in enumerate(hosts):
        if "cores" not in host:
            raise table.error(f"host {host['name']!r} has no figure in a column 'cores'", row)
    return tuple(HostSettings(**host) for host in hosts)


def host_rows(table: Table, decimal: DecimalMark | None = None) -> list[dict[str, Any]]:
    """For each row, the fields of `HostSettings` that it gives."""
    _refuse_near_misses(table)
    columns = {"name": _names(table), **_figures(table, decimal), **_labels(table), "watts": _curves(table, decimal)}
    rows = (zip(columns, row, strict=True) for row in zip(*columns.values(), strict=True))
    return [{key: value for key, value in row if value is not None} for row in rows]


def _refuse_near_misses(table: Table) -> None:
    """Other columns are ignored, but one that was meant to count must not quietly give way to a default."""
    if (index := table.find("count", "quantity", "qty")) is not None:
        raise table.error(f"column {table.header[index]!r} is not supported; give each host a row of its own")
    missing = [names for names in (_IDLE, _PEAK, *(n for n, _ in _FIGURES.values())) if table.find(*names) is None]
    used = {table.find(name) for name in FLEET_COLUMNS}
    for index, title in enumerate(table.header):
        if index in used or not any(cell[:1].isdigit() for cell in table.texts(index).distinct):
            continue
        for usual, *_ in missing:
            if plain(title).startswith(plain(usual)[:4]) or get_close_matches(plain(title), [plain(usual)], cutoff=0.8):
                raise table.error(f"column {title!r} is not known; call it {usual!r} if it is that, or remove it")


def _names(table: Table) -> list[str]:
    index = table.find(*_NAME)
    if index is None:
        raise table.error(f"no column is called 'name'; there are {table.listed()}")
    names = table.cells(index)
    first: dict[str, int] = {}
    for row, name in enumerate(names):
        if not name:
            raise table.error("the host has no name", row)
        if first.setdefault(name, row) != row:
            raise table.error(f"host {name!r} is also in {table.place(first[name])}; remove or rename one", row)
    return names


def _figures(table: Table, decimal: DecimalMark | None) -> dict[str, list[Any]]:
    found = {}
    for key, (names, units) in _FIGURES.items():
        if (index := table.find(*names)) is None:
            continue
        values = (
            read_memory(table, index, decimal) if units is MEBIBYTES else read_figures(table, index, units, decimal)
        )
        if key in _ABOVE_ZERO and (values == 0).any():
            raise table.cell_error(index, int(np.argmax(values == 0)), "must be above 0")
        found[key] = [None if np.isnan(value) else value for value in values.tolist()]
    return found


def _labels(table: Table) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for key in ("pool", "rack"):
        if (index := table.find(key)) is not None:
            found[key] = [cell or None for cell in table.cells(index)]
    if (index := table.find("always_on")) is not None:
        answers = [cell.lower() for cell in table.cells(index)]
        for row, answer in enumerate(answers):
            if answer not in _YES + _NO:
                raise table.cell_error(index, row, "is neither yes nor no")
        found["always_on"] = [answer in _YES for answer in answers]
    return found


def _curves(table: Table, decimal: DecimalMark | None) -> list[tuple[float, ...] | None]:
    """Watts at evenly spaced loads, from whichever loads a row gives."""
    at_load = {
        int(found[1]): index
        for index, title in enumerate(table.header)
        if (found := re.fullmatch(r"watts(100|\d\d?)%?", bare(title)))
    }
    ends = [(load, index) for load, names in ((0, _IDLE), (100, _PEAK)) if (index := table.find(*names)) is not None]
    columns: list[tuple[int, Floats]] = [
        *((load, read_figures(table, index, WATTS, decimal)) for load, index in ends),
        *((load, read_figures(table, index, WATTS, decimal, unit="")) for load, index in at_load.items()),
    ]
    return [
        _curve(table, row, {load: float(watts[row]) for load, watts in columns if not np.isnan(watts[row])})
        for row in range(table.length)
    ]


def _curve(table: Table, row: int, watts: dict[int, float]) -> tuple[float, ...] | None:
    if not watts:
        return None
    if 0 not in watts or 100 not in watts:
        raise table.error("give both idle_watts and peak_watts (or watts_0 and watts_100), or neither", row)
    if watts[100] < watts[0]:
        raise table.error(f"the peak of {watts[100]:g} W is below the {watts[0]:g} W at idle", row)
    loads = sorted(watts)
    even = np.arange(0, 101, np.gcd.reduce(loads))
    return tuple(np.interp(even, loads, [watts[load] for load in loads]).tolist())
