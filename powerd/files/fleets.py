"""Reads a sheet of hosts, one a row: their names, sizes, watts and times."""

import re
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np

from powerd.cluster.columns import Floats
from powerd.files.columns import (
    BLANKS,
    CORES,
    MEMORY_NAMES,
    SECONDS,
    WATTS,
    DecimalMark,
    bare,
    plain,
    suggests_a_total,
    title_unit,
)
from powerd.files.numbers import holds_figures, read_figures, read_memory, unit_words
from powerd.files.tables import Table, read_table
from powerd.files.timestamps import looks_like_a_date
from powerd.settings.hosts import HostSettings
from powerd.units import MEBIBYTES, Units

MAX_FLEET_BYTES = 16 * 1024**2

_NAME = ("name", "host", "hostname", "server", "node", "device name", "dns name", "vHostName")
_NOT_OF_HOSTS = ("vm",)
_MEMORY_SIZES = tuple(
    f"{name} {unit}"
    for name in ("memory size", "memory total", "total memory", "physical memory", "installed memory", "installed ram")
    for unit in ("mb", "gb", "mib", "gib", "")
)
# RVTools and Proxmox do not name them.
_UNSAID_UNITS = {"#memory": "mib", "vhostmemorysize": "mib", "maxmem": "bytes"}
_SOCKETS, _CORES_EACH = ("sockets", "cpu sockets", "cpus", "cpu"), ("cores per cpu", "cores per socket", "cores/socket")
# Beside these, `CPUs` counts sockets.
_OF_VCENTER = ("consumed cpu %", "ha state", "memory size (mb)")
_IN_USE = re.compile(r"%|usage|used|free", re.IGNORECASE)
_MOMENT = re.compile(r"\d{5,}([.,]\d+)?|(?=.*\d{4}).*\d:\d\d.*")
_USUAL_UNITS = {"cores": "cores", "off_watts": "watts"}
_FIGURES: dict[str, tuple[tuple[str, ...], Units]] = {
    "cores": (
        ("cores", "cpu cores", "total cores", "num cpu cores", "num cpu", "vHostNumCpuCores", "maxcpu", "cpus", "cpu"),
        CORES,
    ),
    "memory_mib": (("vHostMemorySize", "maxmem", *MEMORY_NAMES, *_MEMORY_SIZES), MEBIBYTES),
    "boot_time": (("boot_seconds", "boot time", "boot minutes", "boot"), SECONDS),
    "shutdown_time": (("shutdown_seconds", "shutdown time", "shutdown minutes", "shutdown"), SECONDS),
    "off_watts": (("off_watts",), WATTS),
}
_ABOVE_ZERO = ("cores", "memory_mib", "boot_time")
_IDLE, _PEAK = (
    ("idle_watts", "idle w", "idle power", "power idle", "idle"),
    ("peak_watts", "peak w", "max watts", "max w", "peak power", "max power", "power max", "peak"),
)
_YES, _NO = ("true", "yes", "y", "1", "x"), ("false", "no", "n", "0", "")
_FLEET_COLUMNS = (
    *_NAME,
    *_IDLE,
    *_PEAK,
    "pool",
    "rack",
    "always_on",
    *(n for names, _ in _FIGURES.values() for n in names),
)

_Used = dict[str, tuple[int, str]]
"""By a host's key, its column and how that was read."""


def read_fleet(
    path: Path, decimal: DecimalMark | None = None, tell: Callable[[dict[str, str]], None] = lambda read_as: None
) -> tuple[HostSettings, ...]:
    """Every host has a name and cores. What its row leaves out is at the default. Raises BadInputError.

    `tell` is given the column and unit of each figure.
    """
    table = read_sheet(path)
    hosts, read_as = host_rows(table, decimal)
    for row, host in enumerate(hosts):
        if "cores" not in host:
            raise table.error(
                f"host {host['name']!r} has no figure in a column 'cores'; give its cores, not sockets", row
            )
    tell({"fleet": table.source} | {key: words for key, (_, words) in read_as.items()})
    return tuple(HostSettings(**host) for host in hosts)


def read_sheet(path: Path, more_titles: Iterable[str] = ()) -> Table:
    return read_table(path, [*_FLEET_COLUMNS, *more_titles], MAX_FLEET_BYTES, _NOT_OF_HOSTS)


def host_rows(table: Table, decimal: DecimalMark | None) -> tuple[list[dict[str, Any]], _Used]:
    """For each row, the fields of `HostSettings` that it gives. For each field, its column and how that was read."""
    used: _Used = {}
    columns = {"name": _names(table, used), **_figures(table, decimal, used), **_labels(table, used)}
    columns["watts"] = _curves(table, decimal, used)
    _refuse_near_misses(table, used)
    rows = (zip(columns, row, strict=True) for row in zip(*columns.values(), strict=True))
    hosts = [{key: value for key, value in row if value is not None} for row in rows]
    return hosts[:-1] if _ends_in_a_total(table, hosts) else hosts, used


def _ends_in_a_total(table: Table, hosts: list[dict[str, Any]]) -> bool:
    """A large host may equal the others together, so the name must be no host's either."""
    *others, last = hosts
    if len(others) < 2 or not np.isclose(last.get("cores", np.nan), sum(host.get("cores", 0) for host in others)):
        return False
    if suggests_a_total(last["name"]):
        return True
    if " " in last["name"] and not any(" " in host["name"] for host in others):
        problem = f"{last['name']!r} has as many cores as the others together"
        raise table.error(f"{problem}; remove it if it is their total, or else move it up a row", len(others))
    return False


def _refuse_near_misses(table: Table, used: _Used) -> None:
    """Other columns are ignored, but one that was meant to count must not quietly give way to a default."""
    if (index := table.find("count", "quantity", "qty")) is not None:
        raise table.column_error(index, "is not supported; give each host a row of its own")
    roles = ((_IDLE, WATTS), (_PEAK, WATTS), *_FIGURES.values())
    missing = [(names[0], units) for names, units in roles if table.find(*names) is None]
    known = {*map(table.find, _FLEET_COLUMNS), *(index for index, _ in used.values())}
    for index, title in enumerate(table.header):
        if index in known or not holds_figures(table, index) or _IN_USE.search(title):
            continue
        unit = title_unit(title) or title_unit(max(table.texts(index).distinct, key=len))
        for usual in (usual for usual, units in missing if unit in units):
            if plain(title).startswith(plain(usual)[:4]) or get_close_matches(plain(title), [plain(usual)], cutoff=0.8):
                raise table.column_error(index, f"is not known; call it {usual!r} if it is that, or remove it")


def _names(table: Table, used: _Used) -> list[str]:
    index = table.find(*_NAME)
    if index is None:
        raise table.error(f"no column is called 'name'; rename one of {table.listed()}, or add a header above them")
    if table.find("vm") is not None and table.find("powerstate") is not None:
        raise table.error("this lists VMs, not hosts; from RVTools, give the workbook or its sheet vHost")
    use_column(table, used, "name", index)
    names = table.cells(index)
    first: dict[str, int] = {}
    for row, name in enumerate(names):
        if not name:
            raise table.error("the host has no name", row)
        if first.setdefault(name, row) != row:
            raise table.error(f"host {name!r} is also in {table.place(first[name])}; remove or rename one", row)
    return names


def _figures(table: Table, decimal: DecimalMark | None, used: _Used) -> dict[str, list[Any]]:
    found = {}
    for key, (names, units) in _FIGURES.items():
        indexes = (index for name in names if (index := table.find(name)) is not None)
        if (index := next((i for i in indexes if not _is_something_else(table, i, key, names[0])), None)) is None:
            continue
        unit = _UNSAID_UNITS.get("".join(table.header[index].lower().split()))
        if units is MEBIBYTES:
            values = read_memory(table, index, decimal, unit)
        else:
            values = read_figures(table, index, units, decimal)
        if key in _ABOVE_ZERO and (values == 0).any():
            raise table.cell_error(index, int(np.argmax(values == 0)), "must be above 0")
        use_column(table, used, key, index, unit_words(table, index, unit, _USUAL_UNITS.get(key, "seconds")))
        found[key] = values
    sockets, each = table.find(*_SOCKETS), table.find(*_CORES_EACH)
    if "cores" not in found and sockets is not None and each is not None:
        found["cores"] = read_figures(table, sockets, CORES, decimal) * read_figures(table, each, CORES, decimal)
        use_column(table, used, "cores", each, f"times {table.header[sockets]!r}")
    elif "cores" in found and sockets is not None and (threads := table.find("threads")) is not None:
        _refuse_cores_of_one_socket(table, used["cores"][0], found["cores"], sockets, threads)
    return {key: [None if np.isnan(value) else value for value in values.tolist()] for key, values in found.items()}


def _refuse_cores_of_one_socket(table: Table, index: int, cores: Floats, sockets: int, threads: int) -> None:
    if holds_figures(table, sockets, all) and holds_figures(table, threads, all) and index != sockets:
        count, all_threads = (read_figures(table, each, CORES, unit="") for each in (sockets, threads))
        if ((count > 1) & (all_threads == 2 * count * cores)).any():
            problem = "seems to count one socket's cores; call it 'Cores per socket' or, if not, remove the threads"
            raise table.column_error(index, problem)


def _is_something_else(table: Table, index: int, key: str, own_title: str) -> bool:
    """In inventories, `Boot time` is when a host last started, and `CPU` is a model, a share or counts sockets."""
    title, cells = table.header[index], [cell for cell in table.texts(index).distinct if cell.lower() not in BLANKS]
    if plain(title) == plain(own_title) or not cells:
        return False
    if key == "cores" and plain(title) in ("cpu", "cpus"):
        few_of_a_model = table.find("cpu model", "cpu type", "processor") is not None and set(cells) <= {"1", "2", "4"}
        counts_sockets = title.startswith("#") or table.find(*_CORES_EACH, *_OF_VCENTER) is not None or few_of_a_model
        is_share = all(re.fullmatch(r"0([.,]\d+)?", cell) for cell in cells)
        return counts_sockets or is_share or not holds_figures(table, index)
    cells = [cell for cell in cells if re.search(r"\d", cell)]
    if _FIGURES[key][1] is SECONDS and all(looks_like_a_date(cell) or _MOMENT.fullmatch(cell) for cell in cells):
        return True
    return title_unit(title) == "%" or not cells


def use_column(table: Table, used: _Used, key: str, index: int, how: str = "") -> None:
    used[key] = index, f"{table.header[index]!r} {how}".strip()


def _labels(table: Table, used: _Used) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for key in ("pool", "rack"):
        if (index := table.find(key)) is not None:
            found[key] = [unless_blank(cell) for cell in table.cells(index)]
            use_column(table, used, key, index)
    if (index := table.find("always_on")) is not None:
        answers = [cell.lower() for cell in table.cells(index)]
        for row, answer in enumerate(answers):
            if answer not in _YES + _NO:
                raise table.cell_error(index, row, "is neither yes nor no")
        found["always_on"] = [answer in _YES for answer in answers]
        use_column(table, used, "always_on", index)
    return found


def unless_blank(cell: str) -> str | None:
    """Of words, only dashes and "n/a" are blank: a rack may be called NA."""
    return None if cell.lower() in BLANKS and not cell.isalpha() else cell


def _curves(table: Table, decimal: DecimalMark | None, used: _Used) -> list[tuple[float, ...] | None]:
    """Watts at evenly spaced loads, from whichever loads a row gives."""
    at_load = {
        int(found[1]): index
        for index, title in enumerate(table.header)
        if (found := re.fullmatch(r"watts(100|\d\d?)%?", bare(title)))
    }
    ends = [(load, index) for load, names in ((0, _IDLE), (100, _PEAK)) if (index := table.find(*names)) is not None]
    for load, index in (*ends, *at_load.items()):
        use_column(
            table, used, f"watts_{load}", index, unit_words(table, index, "" if load in at_load else None, "watts")
        )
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
