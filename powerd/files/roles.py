"""Which of a trace's columns is which. A title only suggests a role: the values must fit it too."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import tzinfo
from fnmatch import fnmatchcase

import numpy as np

from powerd.cluster.columns import Floats, Ints
from powerd.files.cells import Codes, Figures, Texts, as_texts
from powerd.files.columns import BLANKS, MEMORY_NAMES, RESIDENT_NAMES, TraceColumns, plain, title_unit
from powerd.files.numbers import CELLS_JUDGED, holds_figures, holds_only_whole_numbers
from powerd.files.series import are_labels, closest_interval, sign_of_several, take_turns
from powerd.files.tables import Table
from powerd.files.timestamps import looks_like_a_date, read_timestamps

_TIME = ("timestamp", "datetime", "date", "time", "ts", "epoch", "clock", "timestamp utc", "time utc")
_PANDAS_INDEX = "__index_level_0__"
_VM = ("vm", "vm name", "vm id", "virtual machine", "domain", "guest")
_VCPUS = ("vcpus", "vcpu")
KNOWN_TITLES = ("cpu", "value", *_TIME, *_VM, *_VCPUS, *MEMORY_NAMES)

_SERIES = ("host", "hostname", "instance", "node", "server", "name", "series", "metric", "pool", "cluster")
_CPU_IN_USE = re.compile(r"(?=.*cpu).*(usage|used|demand|load|util|%)|(?=.*(cpu|cores)).*(busy|inuse|used)")
_OTHER_CPU_USE = re.compile(r"(%|pct|percent|avg)?((user|usr|system|sys|idle)%?$|usage|util|load|demand|used|busy)")
# Figures under such titles may well repeat in a cycle.
_NO_LABEL = re.compile(
    r"minute|second|quarter|interval|count|samples|cpus|cores|mem|load|temp|watt|power|%|guest|steal|nice|irq|wait|"
    r"user|system|idle|^(min|sec|vms|hosts|jobs)$"
)
_NUMBER = re.compile(r"[-+]?\d*([.,]\d+)?(e[-+]\d+)? ?%?")
_NOT_DEMAND = re.compile(r"mem|idle|free|watt|capacity|unused|avail|ready|wait|steal|limit|reserv|throttl")
# A query for idle time, unless it is taken from 1 or 100.
_IDLE_QUERY = re.compile(r"(?!.*\d\s*-).*\w=~?\W*idle")
_NO_PART = re.compile(
    r"(?<![a-z])((idle|memory|samplecount)(?![a-z\d])|(ram|mem)(?![-\w.]))|^time(stamp)?( \d+)?$", re.IGNORECASE
)
_STATISTIC = re.compile(r"(?<![a-z])(avg|average|mean|median|min|minimum|max|maximum|peak|p9\d)(?![a-z\d])")
_SUMMARY = re.compile(
    r"((grand|overall|cluster|pool|row) )?"
    r"((sub)?totals?|sum|all|average|avg|mean|median|min|max|minimum|maximum|summe|gesamt|mittelwert)"
    r"( of all)?([ _](cpu|cores|usage|vms))*( [\[(].*)?[:.]?|.*\(_Total\).*|_span(days)?|capacity|limit|threshold",
    re.IGNORECASE,
)
_ROWS_JUDGED = 200_000
_ONE_SERIES = "; if they are one series, give --vm-column ''"


@dataclass(frozen=True)
class Roles:
    """The index of each column that counts."""

    time: int
    cpu: list[int]
    vm: int | None = None
    vcpus: int | None = None
    memory: int | None = None
    resident: int | None = None
    passed_over: tuple[int, ...] = ()
    """Those that a title or a pattern suggested in vain."""


def find_roles(table: Table, columns: TraceColumns, zone: tzinfo) -> Roles:
    """Also tells the table which were guesses, so that its errors say so."""
    time = _time_column(table, columns.time)
    free = [i for i, title in enumerate(table.header) if title and i not in (time, table.find("time"))]
    if columns.vm_columns:
        chosen, passed_over = _chosen(table, "--vm-columns", columns.vm_columns, free)
        return Roles(time, chosen, passed_over=passed_over)
    named = {table.named(name) for name in (columns.vm, columns.vcpus, columns.memory) if name}
    named |= {table.named(name) for name in columns.cpu if "*" not in name}

    def find(asked: str | None, usual: Iterable[str], option: str) -> int | None:
        if asked is not None:
            return table.named(asked) if asked else None
        index = next((i for name in usual if (i := table.find(name)) is not None and i not in named), None)
        if index is not None:
            table.guesses[index] = f"{option} names another, or none with ''"
        return index

    vm, vcpus = find(columns.vm, _VM, "--vm-column"), find(columns.vcpus, _VCPUS, "--vcpus-column")
    memory, resident = find(columns.memory, MEMORY_NAMES, "--memory-column"), table.find(*RESIDENT_NAMES)
    unfit: tuple[int, ...] = ()
    if vm is not None and not columns.vm and not _holds_names(table, vm, time, columns, zone):
        unfit, vm = (vm,), None
    if (
        vcpus is not None
        and not columns.vcpus
        and plain(table.header[vcpus]) == "vcpu"
        and _holds_fractions(table, vcpus)
    ):
        unfit, vcpus = (*unfit, vcpus), None  # CPU time in vCPUs, and no count of them
    for index in unfit:
        del table.guesses[index]
    if vm is None:
        _refuse_titled_series(table)
    others = [index for index in free if index not in (vm, vcpus, memory, resident)]
    if memory is not None and not columns.memory and title_unit(table.header[memory]) == "%":
        memory = None  # a share in use says nothing about sizes
    if columns.cpu:
        cpu, passed_over = _chosen(table, "--cpu-column", columns.cpu, others)
    else:
        cpu, passed_over = [_guess_cpu(table, others)], ()
        table.guesses[cpu[0]] = "--cpu-column names another, and may be repeated to add up several"
    return Roles(time, cpu, vm, vcpus, memory, resident, tuple(sorted({*unfit, *passed_over} - {*cpu})))


def _time_column(table: Table, asked: str | None) -> int:
    if asked is not None:
        return table.named(asked)
    time = table.find(*_TIME, _PANDAS_INDEX)
    if time is None:
        dated = [index for index in range(len(table.header)) if _holds_dates(table, index)]
        time = dated[0] if dated[:1] == [0] or len(dated) == 1 else None
    if time is None:
        raise table.error(f"no column is called 'timestamp'; name one of {table.listed()} with --time-column")
    table.guesses[time] = "--time-column names another"
    return time


def _holds_dates(table: Table, index: int) -> bool:
    return isinstance(column := table.column(index), Texts) and looks_like_a_date(column.distinct[0])


def _some_cells(table: Table, index: int) -> list[str]:
    """The first different ones that are not blank, in lower case."""
    if isinstance(column := table.column(index), Figures):
        column = as_texts(Figures(column.values[:CELLS_JUDGED], column.blank[:CELLS_JUDGED]))
    return [cell for cell in map(str.lower, column.distinct[:CELLS_JUDGED]) if cell not in BLANKS and cell != "nan"]


def _is_fraction(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell) and re.search(r"[.,]\d*[1-9]|e-|%", cell))


def _holds_fractions(table: Table, index: int) -> bool:
    return any(map(_is_fraction, _some_cells(table, index)))


def _holds_names(table: Table, index: int, time: int, columns: TraceColumns, zone: tzinfo) -> bool:
    """`guest` may be CPU time, and `vm` a count. Numbers are names only if several are read at about one time."""
    title, cells = plain(table.header[index]), _some_cells(table, index)
    if title in ("vmname", "vmid"):
        return True
    if 2 * sum(map(_is_fraction, cells)) >= len(cells):
        return False
    if not all(map(_NUMBER.fullmatch, cells)):
        return True
    codes, surely_of_vms = table.texts(index).codes, title not in ("guest", "domain")
    if _holds_fractions(table, index) or codes.min() == codes.max():
        return surely_of_vms and len(cells) == 1
    stamps = read_timestamps(table, time, zone, columns.dates, codes)
    rows = np.argsort(stamps, kind="stable")[:_ROWS_JUDGED]
    times, names = stamps[rows], codes[rows].astype(np.int64)
    intervals = np.diff(times)
    if surely_of_vms and ((intervals == 0) & (np.diff(names) != 0)).mean() > 0.05:
        return True
    return closest_interval(intervals) is not None and take_turns(times, names, None)


def _guess_cpu(table: Table, others: list[int]) -> int:
    if (usual := table.find("cpu")) is not None:
        return usual
    possible = [index for index in others if _may_be_demand(table.header[index].lower())]
    likely = [index for index in possible if _CPU_IN_USE.match(plain(table.header[index]))]
    likely = likely or [index for index in others if holds_figures(table, index)] or others
    if len(likely) == 1 and likely[0] in possible:
        return likely[0]
    if not others:
        raise table.error(f"there is no column 'cpu' beside {table.listed()}")
    raise table.error(
        f"no column is called 'cpu'; name one of {table.listed()} with --cpu-column, or add up several with a "
        "pattern such as --cpu-column '*', or take each for a VM with --vm-columns '*'"
    )


def _may_be_demand(title: str) -> bool:
    return not (_NOT_DEMAND.search(re.sub(r"\{.*\}", "", title)) or _IDLE_QUERY.match(title))


def _chosen(table: Table, option: str, asked: Iterable[str], free: list[int]) -> tuple[list[int], tuple[int, ...]]:
    """The columns that these titles and patterns name, and those of text or of sums that a pattern leaves out."""
    chosen: set[int] = set()
    matched: set[int] = set()
    for name in asked:
        if name in table.header or not {"*", "?"} & set(name):
            chosen.add(table.named(name))
            continue
        pattern = name.casefold().replace("[", "[[]")
        matching = [index for index in free if fnmatchcase(table.header[index].casefold(), pattern)]
        figures = [index for index in matching if holds_figures(table, index)]
        if not figures:
            raise table.error(f"{option} {name!r} matches none of {table.listed()} that holds figures")
        if option == "--cpu-column":
            _check_parts(table, name, [table.header[index] for index in figures])
        figures = [index for index in figures if not _SUMMARY.fullmatch(table.header[index])] or figures
        _refuse_statistics(table, f"{option} {name!r}", [table.header[index] for index in figures])
        chosen.update(figures)
        matched.update(matching)
    return sorted(chosen), tuple(sorted(matched - chosen))


def _refuse_statistics(table: Table, asked: str, titles: list[str]) -> None:
    """The mean and the peak of one series would count it twice."""
    first: dict[str, str] = {}
    for title in titles:
        series, found = _STATISTIC.subn("", title.lower())
        if found and first.setdefault(series, title) != title:
            raise table.error(f"{asked} would count both {first[series]!r} and {title!r}; match only one of each")


def _check_parts(table: Table, pattern: str, titles: list[str]) -> None:
    """Refuses columns that make no sense in a sum of CPU."""
    advice = "give it for each column that is"
    if (wrong := next(filter(_NO_PART.search, titles), None)) and not _NO_PART.search(pattern):
        raise table.error(f"--cpu-column {pattern!r} would count {wrong!r} as demand; {advice}")
    by_unit = {title_unit(title): title for title in titles}
    if "%" in by_unit and (other := by_unit.get("mhz") or by_unit.get("ghz")):
        raise table.error(f"--cpu-column {pattern!r} would add {by_unit['%']!r} to {other!r}; {advice} in one unit")


def some_vms(stamps: Floats, vm: Codes) -> Ints:
    """The rows of as many VMs as are judged, by VM and then by time."""
    rows = np.flatnonzero((np.arange(vm.max() + 1) % max(1, len(vm) // _ROWS_JUDGED) == 0)[vm])
    return rows[np.lexsort((stamps[rows], vm[rows]))]


def check_roles(table: Table, roles: Roles, columns: TraceColumns, stamps: Floats, cpu: Floats, vm: Codes) -> None:
    """Of a large trace, only some VMs are judged, or the earliest rows."""
    rows = some_vms(stamps, vm)
    rows = rows[~np.isnan(cpu[rows])][: 2 * _ROWS_JUDGED]
    _check_guesses(table, roles, stamps, cpu[rows], vm[rows])
    _refuse_several_series(table, roles, rows, stamps[rows], cpu[rows], vm[rows], columns.vm == "")


def _check_guesses(table: Table, roles: Roles, stamps: Floats, cpu: Floats, vm: Codes) -> None:
    """Refuses a guessed column whose figures can be read, but cannot be what it was taken for."""
    others = [index for index in range(len(table.header)) if index not in (roles.time, *roles.cpu)]
    if roles.time in table.guesses and stamps.max() < 1e8 and any(_holds_dates(table, index) for index in others):
        raise table.column_error(roles.time, "holds small numbers, while another holds dates")
    if roles.cpu[0] not in table.guesses:
        return
    changes = np.diff(cpu)[np.diff(vm) == 0]
    titled_cpu = plain(table.header[roles.cpu[0]]) == "cpu"
    huge, for_long = len(changes) >= 10 and np.median(cpu) > 1e5, len(changes) >= 200 and not titled_cpu
    if (huge or for_long) and (changes > 0).mean() > 0.95:
        raise table.column_error(roles.cpu[0], "only rises, as a counter of CPU time does; export its rate")
    # A VM may be resized now and then.
    steady = len(changes) and np.count_nonzero(changes) <= len(changes) / 100
    if not (titled_cpu and steady and holds_only_whole_numbers(table, roles.cpu[0])):
        return
    for index in others:
        title = table.header[index]
        if (_CPU_IN_USE.match(plain(title)) or _OTHER_CPU_USE.match(plain(title))) and holds_figures(table, index):
            raise table.column_error(roles.cpu[0], f"hardly changes, so it may count or number the CPUs of {title!r}")


def _refuse_titled_series(table: Table) -> None:
    for index, title in enumerate(table.header):
        if plain(title) in _SERIES and not holds_figures(table, index, all):
            names = set(filter(None, table.texts(index).distinct))
            if len(names) > 1:
                raise table.error(_several_series(title, len(names), of_a_vm=False))


def _several_series(title: str, count: int, of_a_vm: bool) -> str:
    return (
        f"{'the rows of a VM' if of_a_vm else 'the rows'} are of {count:,} different series, which column {title!r} "
        f"tells apart; keep one, or give --vm-column {title!r} to take each for a VM and add them up"
    )


def _refuse_several_series(
    table: Table, roles: Roles, rows: Ints, times: Floats, cpu: Floats, vms: Codes, said_to_be_one: bool
) -> None:
    """Rows of several hosts would pass for one series, and be averaged where they should be added.

    The user's word that they are one outweighs only the signs that a single series can show too.
    """
    intervals = np.diff(times)[np.diff(vms) == 0]
    if len(intervals) < 2:
        return
    closest, found = closest_interval(intervals), []
    for index, title in enumerate(table.header):
        if index in (roles.time, roles.vm, *roles.cpu):
            continue
        # Figures may repeat in a cycle by chance, so they need a second sign that they are labels.
        words, is_id = not holds_figures(table, index, all), plain(title).endswith(("id", *_SERIES))
        measures = _NO_LABEL.search(plain(title))
        sure = words or ((is_id or (closest is not None and not measures)) and holds_only_whole_numbers(table, index))
        if (measures and not sure) or (said_to_be_one and not (sure and closest is not None)):
            continue
        column = table.column(index)
        cells = column.values if isinstance(column, Figures) else column.codes
        labels = np.unique(cells[rows], return_inverse=True)[1]
        series = vms.astype(np.int64) * len(rows) + labels
        if not take_turns(times, series, closest if sure else None) or _holds_minutes(table, index, rows, times):
            continue
        if sure or are_labels(series, cpu, _holds_fractions(table, index)):
            found.append((sure, int(labels.max()) + 1, words, is_id, -index))
    if found:
        sure, count, *_, place = max(found)
        problem = _several_series(table.header[-place] or f"#{1 - place}", count, roles.vm is not None)
        raise table.error(problem + _ONE_SERIES * (not (sure and closest is not None) and roles.vm is None))
    if roles.vm is None and not said_to_be_one and (sign := sign_of_several(rows, times, cpu)):
        raise table.error(
            f"{sign}, as from several series; "
            f"give --vm-column a column that tells them apart, or keep one series{_ONE_SERIES}"
        )


def _holds_minutes(table: Table, index: int, rows: Ints, times: Floats) -> bool:
    """Those of the stamps, in any zone."""
    if not holds_only_whole_numbers(table, index):
        return False
    minutes = table.texts(index).by_row(lambda cell: int(cell) if re.fullmatch(r"[0-5]?\d", cell) else -1)[rows]
    ahead = (minutes - times // 60) % 60
    return bool(minutes.min() >= 0 and ahead[0] % 15 == 0 and (ahead == ahead[0]).all())
