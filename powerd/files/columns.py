"""What a file's columns are: the names and units in their titles, and what a user may say about them.

Every command imports this for its options, so it imports nothing slow.
"""

import re
from collections.abc import Iterable, Set
from dataclasses import dataclass
from typing import Literal

from powerd.units import MEBIBYTES, Units

DecimalMark = Literal["point", "comma"]
DateOrder = Literal["day-first", "month-first"]

CORES: Units = {"": 1, "core": 1, "cores": 1, "vcpu": 1, "vcpus": 1, "millicores": 1e-3, "m": 1e-3, "k": 1e3}
WATTS: Units = {"": 1, "w": 1, "watts": 1, "kw": 1e3}
SECONDS: Units = {"": 1, "s": 1, "sec": 1, "seconds": 1, "m": 60, "min": 60, "minutes": 60, "h": 3600}

BLANKS = frozenset({"", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "null", "none", "undefined", "\\n"})

HEADER_WITHIN_LINES = 50

_SHARES = ("%", "percent", "pct", "percentage", "mhz", "ghz")
_TITLE_UNITS = {unit for unit in (*CORES, *WATTS, *SECONDS, *MEBIBYTES) if len(unit) > 1} | {*_SHARES}
UNIT_NAMES = {*_TITLE_UNITS, "s", "w", "h", "ms", "utc"}
_SIZE_UNITS = ("mib", "gib", "mb", "gb", "kib", "kb", "bytes", "")
MEMORY_NAMES = tuple(f"{name} {unit}" for name in ("memory", "mem", "ram") for unit in _SIZE_UNITS)
RESIDENT_NAMES = tuple(f"resident {unit}" for unit in _SIZE_UNITS)
_PLURAL = re.compile(r"(?:(?<=socket|thread)|(?<=core)|(?<=cpu))\(s\)")
_TOTAL = re.compile(r"(?<![a-z])(all|sum|summe|(sub)?totaa?l\w*|gesamt\w*|overall|^cluster$)(?![-\w])", re.IGNORECASE)
_BRACKETED = re.compile(r"\s*[\[(]([^\[\]()]*)[\])]\s*$")


@dataclass(frozen=True)
class TraceColumns:
    """Whatever is None is worked out from the file. An empty name says that there is no such column."""

    time: str | None = None
    cpu: tuple[str, ...] = ()
    """Titles or patterns, of columns that are added up."""
    vm: str | None = None
    vcpus: str | None = None
    memory: str | None = None
    cpu_unit: str | None = None
    """`cores`, `millicores`, `percent` of the row's vCPUs, or the number of cores that 1 stands for."""
    memory_unit: str | None = None
    decimal: DecimalMark | None = None
    dates: DateOrder | None = None
    vm_columns: tuple[str, ...] = ()
    """Patterns for the titles of columns that each hold one VM's CPU."""


def plain(title: str) -> str:
    """`Memory (MiB)` and `memory_mib` are one name."""
    return re.sub(r"[^\w%]|_", "", title.casefold())


def bare(title: str) -> str:
    """The name without a closing remark in brackets, which is mostly a unit."""
    return plain(_BRACKETED.sub("", title))


def suggests_a_total(name: str) -> bool:
    """It may still be a host's or a VM's name, so the figures must add up too."""
    return bool(_TOTAL.search(name))


def count_known(titles: Iterable[str], known: Set[str]) -> int:
    """`known` are plain names."""
    return sum(plain(title) in known or bare(title) in known for title in titles if title)


def title_unit(title: str) -> str:
    """The unit in `Memory [KB]`, `memory_gib`, `Boot (h)` or `% CPU`. A query used as a title has none."""
    if "\\%" in title or title.startswith("Usage for "):  # Windows' counters and esxtop; vCenter's charts
        return "%"
    if re.search(r"\w\(.*[(\[{_]|\{", title):
        return ""
    if re.search(r"%|util(i[sz]ation|\b)", title, re.IGNORECASE):
        return "%"
    if letter := re.search(r"[\[(]([bmgtwsh])[\])]$", _PLURAL.sub("s", title.lower())):
        return letter[1]
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", title).lower())
    return next((word for word in reversed(words) if word in _TITLE_UNITS), "")
