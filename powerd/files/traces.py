"""Reads a trace of totals or of VMs: in what unit its columns are, and what each row adds."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, tzinfo
from pathlib import Path

import numpy as np

from powerd.cluster.columns import Floats, Ints
from powerd.cluster.reasons import some_names
from powerd.errors import BadInputError
from powerd.files.cells import Codes, Texts
from powerd.files.columns import CORES, TraceColumns, title_unit
from powerd.files.demand import (
    TotalsTrace,
    VmTrace,
    by_arrival,
    carried_forward,
    check_readings,
    completed,
    slots,
    usual_step,
)
from powerd.files.numbers import LARGEST, read_figures, read_memory, unit_words
from powerd.files.roles import KNOWN_TITLES, Roles, check_roles, find_roles, some_vms
from powerd.files.series import slowest_polling, sum_of_the_rest
from powerd.files.tables import Table, read_table
from powerd.files.timestamps import read_timestamps
from powerd.files.writing import unescaped
from powerd.units import MEBIBYTES

_AS_WRITTEN = {"": 1, "%": 1, "mhz": 1, "k": 1e3, "ghz": 1e3}
_CPU_ADVICE = (
    "; say with --cpu-unit how many cores 1 stands for (3.2 for a percentage of 320 cores), "
    "or give --cpu-unit percent for a percentage of the row's vCPUs"
)
# What sar and Windows call the series of all CPUs together.
_OF_ALL = {"-1", "all", "_Total"}
_COUNTS_TWICE = "stands for all the others, so they would count twice; keep either its rows or theirs"
_SHARES_OF_MAXCPU = "shares of maxcpu"
_AS_FOUND = TraceColumns()
_ONE_TIME = "a trace needs figures for at least two different times"


def read_trace(path: Path, columns: TraceColumns = _AS_FOUND, zone: tzinfo = UTC) -> TotalsTrace | VmTrace:
    """Times without an offset are in `zone`. Raises BadInputError."""
    if columns.vm_columns and (columns.cpu or columns.vm or columns.vcpus or columns.memory):
        raise BadInputError("with --vm-columns every column is one VM's CPU, so only --time-column goes with it")
    named = filter(None, (columns.time, *columns.cpu, columns.vm, columns.vcpus, columns.memory))
    table = read_table(path, [*named, *KNOWN_TITLES])
    roles = find_roles(table, columns, zone)
    trace: TotalsTrace | VmTrace
    if columns.vm_columns:
        trace = _read_vm_columns(table, roles, columns, zone)
    elif roles.vm is None:
        trace = _read_totals(table, roles, columns, zone)
    else:
        trace = _read_vms(table, roles, roles.vm, columns, zone)
    return replace(trace, read_as=_read_as(table, roles, columns, zone))


def _read_as(table: Table, roles: Roles, columns: TraceColumns, zone: tzinfo) -> dict[str, str]:
    def titles(*indexes: int) -> str:
        return some_names([repr(table.header[index]) for index in indexes], 12)

    first, found = roles.cpu[0], {"table": table.source}
    found["time"] = f"{titles(roles.time)}, in {zone} unless it says otherwise"
    if roles.vm is not None:
        found["vm"] = titles(roles.vm)
    several = ", each a VM," if columns.vm_columns else ", added up," * (len(roles.cpu) > 1)
    unit = unit_words(table, first, _cpu_unit(table, first, columns), "cores (assumed; see --cpu-unit)")
    found["cpu"] = f"{titles(*roles.cpu)}{several} {cpu_unit_words(columns.cpu_unit) if columns.cpu_unit else unit}"
    if roles.vcpus is not None:
        found["vcpus"] = titles(roles.vcpus)
    for figure, index in (("memory", roles.memory), ("resident", roles.resident if roles.vm is not None else None)):
        if index is not None:
            found[figure] = f"{titles(index)} {unit_words(table, index, columns.memory_unit, 'no unit')}"
    if roles.passed_over:
        found["nothing"] = titles(*roles.passed_over)
    return found


def _read_demand(
    table: Table, roles: Roles, columns: TraceColumns, stamps: Floats, vm: Codes
) -> tuple[Floats, Floats | None, Floats | None]:
    """Each row's cores, vCPUs and MiB, NaN where blank. A column that is missing or all blank is None."""
    vcpus = memory = None
    if roles.vcpus is not None:
        vcpus = _if_any(read_figures(table, roles.vcpus, CORES, columns.decimal))
    if roles.memory is not None:
        unit = memory_unit(columns.memory_unit) if columns.memory_unit else None
        memory = _if_any(read_memory(table, roles.memory, columns.decimal, unit))
    parts = _read_parts(table, roles, columns, vcpus)
    if roles.vm is None:
        parts = _side_by_side(stamps, parts)
    cpu = parts[0] if len(parts) == 1 else np.where(np.isnan(parts).all(axis=0), np.nan, np.nansum(parts, axis=0))
    check_roles(table, roles, columns, stamps, cpu, vm)
    return cpu, vcpus, memory


def _read_parts(table: Table, roles: Roles, columns: TraceColumns, vcpus: Floats | None) -> list[Floats]:
    parts = [_read_cpu(table, index, columns, vcpus) for index in roles.cpu]
    total = sum_of_the_rest(parts, [table.header[index] for index in roles.cpu])
    if total is not None and table.header[roles.cpu[total]] not in (*columns.cpu, *columns.vm_columns):
        problem = "is the sum of the others, so they would count twice; remove it, or give it alone as --cpu-column"
        raise table.column_error(roles.cpu[total], problem)
    return parts


def _side_by_side(stamps: Floats, parts: list[Floats]) -> list[Floats]:
    """A dashboard that joins series with stamps of their own leaves each blank in the others' rows.

    The first row of each step then gets every column's mean, and the rest become blank.
    """
    if not any(np.isnan(part).any() for part in parts) or len(parts) == 1:
        return parts
    filled = np.flatnonzero(~np.isnan(parts).all(axis=0))
    times, first, moment = np.unique(stamps[filled], return_index=True, return_inverse=True)
    own = [np.unique(moment[~np.isnan(part[filled])]) for part in parts]
    skips = np.hstack([np.diff(moments) > 1 for moments in own])
    intervals = [np.diff(times[moments]) for moments in own]
    step = slowest_polling(np.hstack(intervals), np.repeat(np.arange(len(own)), list(map(len, intervals))))
    # Beside a column that has nearly every row, any other blank is a VM that is not running.
    if 10 * skips.sum() > len(skips) and max(map(len, own)) <= 0.9 * len(times):
        step = max(step, usual_step(np.hstack(intervals)))
    elif len(times) < 2 or step < 1.25 * usual_step(np.diff(times)):
        return parts
    if np.diff(times).min() > 0.75 * step:
        return parts
    _, starts, slot = np.unique(slots(times, step), return_index=True, return_inverse=True)
    import pandas as pd

    means = pd.DataFrame(np.stack(parts, axis=1)[filled]).groupby(filled[first[starts]][slot[moment]]).mean()
    return list(means.reindex(range(len(stamps))).to_numpy(np.float64).T)


def _cpu_unit(table: Table, index: int, columns: TraceColumns) -> str:
    """The one that the title names, or else a column of units or metrics. A VM's name is no more than that."""
    if columns.vm_columns:
        return ""
    if table.header[index] == "cpu" and table.find("maxcpu") is not None:  # from Proxmox
        return _SHARES_OF_MAXCPU
    column = table.find("unit", "units", "unit name", "counter name", "metric name")
    cells = table.column(column) if column is not None else None
    stated = map(title_unit, cells.distinct if isinstance(cells, Texts) else ())
    return title_unit(table.header[index]) or next(filter(None, stated), "")


def _read_cpu(table: Table, index: int, columns: TraceColumns, vcpus: Floats | None) -> Floats:
    if columns.cpu_unit is None:
        unit = _cpu_unit(table, index, columns)
        advice = "; give --cpu-unit the figure in maxcpu" if unit == _SHARES_OF_MAXCPU else _CPU_ADVICE
        return read_figures(table, index, CORES, columns.decimal, unit=unit, advice=advice)
    figures = read_figures(table, index, _AS_WRITTEN, columns.decimal, unit="")
    return in_cores(figures, columns.cpu_unit, vcpus)


def in_cores(figures: Floats, unit: str, vcpus: Floats | None) -> Floats:
    if unit.lower() in ("percent", "%"):
        if vcpus is None:
            raise BadInputError(f"a percentage needs vCPUs, and there are none (see --vcpus-column){_CPU_ADVICE}")
        return figures * vcpus / 100
    try:
        cores = CORES.get(unit.lower()) or float(unit)
    except ValueError:
        cores = 0
    if not 0 < cores < LARGEST:
        raise BadInputError(f"--cpu-unit {unit!r} is not cores, millicores, percent or a number above 0")
    return figures * cores


def cpu_unit_words(unit: str) -> str:
    if unit.lower() in ("percent", "%"):
        return "in percent of the vCPUs"
    return f"in {unit.lower()}" if unit.lower() in CORES else f"times {unit} cores"


def memory_unit(name: str) -> str:
    if name.lower() not in MEBIBYTES:
        raise BadInputError(f"--memory-unit {name!r} is not bytes, KiB, MiB, GiB or TiB")
    return name.lower()


def _if_any(values: Floats) -> Floats | None:
    return None if np.isnan(values).all() else values


def _read_totals(table: Table, roles: Roles, columns: TraceColumns, zone: tzinfo) -> TotalsTrace:
    stamps = read_timestamps(table, roles.time, zone, columns.dates, None)
    cpu, vcpus, memory = figures = _read_demand(table, roles, columns, stamps, np.zeros(table.length, np.int32))
    rows = np.flatnonzero(~np.isnan(cpu))
    advice = (
        "remove one, or name a column of VMs with --vm-column, or the zone of a clock change with --set timezone=..."
    )
    rows = _without_repeats(table, rows[np.argsort(stamps[rows], kind="stable")], stamps, figures, advice)
    if len(rows) < 2:
        raise table.error(_ONE_TIME)
    return TotalsTrace(stamps, usual_step(np.diff(stamps[rows])), cpu, vcpus, memory).rows(rows)


def _without_repeats(
    table: Table, rows: Ints, keys: Floats | Ints, figures: tuple[Floats | None, ...], advice: str
) -> Ints:
    """One of each key from `rows`, which are sorted by it. Rows with one key must agree."""
    again = np.flatnonzero(np.diff(keys[rows]) == 0)
    for values in figures:
        if values is not None:
            differ = ~np.isclose(values[rows[again]], values[rows[again + 1]], rtol=1e-9, atol=0, equal_nan=True)
            if differ.any():
                first, second = rows[again[differ.argmax()] :][:2]
                problem = f"{values[second]:g} contradicts {values[first]:g} for the same time in {table.place(first)}"
                raise table.error(f"{problem}; {advice}", second)
    return np.delete(rows, again + 1)


def _read_vms(table: Table, roles: Roles, vm_column: int, columns: TraceColumns, zone: tzinfo) -> VmTrace:
    listed, codes = _vm_names(table, vm_column)
    stamps = read_timestamps(table, roles.time, zone, columns.dates, codes)
    times, step, row = _rows_in_time(table, stamps, codes)
    names, vm = by_arrival(listed, row, codes)
    figures = _read_demand(table, roles, columns, stamps, codes)
    if (blank := np.isnan(figures[0])).any():
        problem = "the VM has no figure for CPU; give one, or remove the row if it was not running"
        raise table.error(problem, int(blank.argmax()))
    cell = row * len(names) + vm
    rows = np.argsort(cell, kind="stable")
    cpu = figures[0][rows]
    if not np.diff(cell[rows]).all():
        # Where one VM has several stamps in a step, their mean CPU counts, and their last sizes.
        rows = np.lexsort((stamps, cell))
        moment = np.searchsorted(np.unique(stamps), stamps) * len(names) + vm
        rows = _without_repeats(table, rows, moment, figures, "remove one, or give the two VMs different names")
        _, first, counts = np.unique(cell[rows], return_index=True, return_counts=True)
        cpu, rows = np.add.reduceat(figures[0][rows], first) / counts, rows[first + counts - 1]
    row, vm = row[rows], vm[rows]
    if (total := _sum_of_other_vms(names, row, vm, cpu)) is not None:
        raise table.cell_error(vm_column, int(rows[np.argmax(vm == total)]), _COUNTS_TWICE)
    sizes = [None if values is None else carried_forward(values[rows], vm) for values in figures[1:]]
    for size, index in zip(sizes, (roles.vcpus, roles.memory), strict=True):
        if size is not None and index is not None and (unknown := np.isnan(size)).any():
            problem = f"the VM has no {table.header[index]!r} here or earlier; give it for all VMs or for none"
            raise table.error(problem, rows[unknown.argmax()])
    if roles.resident is not None:
        unit = memory_unit(columns.memory_unit) if columns.memory_unit else None
        sizes.append(_if_any(read_memory(table, roles.resident, columns.decimal, unit)[rows]))
    return VmTrace(times, step, names, row, vm, cpu, *sizes)


def _sum_of_other_vms(names: Sequence[str], row: Ints, vm: Ints, cpu: Floats) -> int | None:
    """The two largest are judged beside the sum of the rest, so that the work follows the rows."""
    if len(names) < 3:
        return None
    second, first = np.argsort(np.bincount(vm, cpu), kind="stable")[-2:].tolist()
    of_first, of_second = (np.bincount(row[vm == one], cpu[vm == one], row.max() + 1) for one in (first, second))
    series = np.array([of_first, of_second, np.bincount(row, cpu) - of_first - of_second], np.float64)
    return first if sum_of_the_rest(list(series), [names[first], "", ""]) == 0 else None


def _read_vm_columns(table: Table, roles: Roles, columns: TraceColumns, zone: tzinfo) -> VmTrace:
    """A title is a VM's name and nothing else, whatever unit or other column it may look like."""
    names = [unescaped(table.header[index]) for index in roles.cpu]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise table.error(f"two columns are called {twice[0]!r}; give the VMs different names")
    check_readings(len(names) * table.length)
    stamps = read_timestamps(table, roles.time, zone, columns.dates, None)
    parts = tuple(_side_by_side(stamps, _read_parts(table, roles, columns, None)))
    cpu = np.stack(parts, axis=1)
    check_roles(table, roles, columns, stamps, np.fmax.reduce(parts), np.zeros(table.length, np.int32))
    rows = np.flatnonzero(~np.isnan(cpu).all(axis=1))
    rows = _without_repeats(table, rows[np.argsort(stamps[rows], kind="stable")], stamps, parts, "remove one")
    if len(rows) < 2:
        raise table.error(_ONE_TIME)
    return completed(VmTrace.from_grids(stamps[rows], usual_step(np.diff(stamps[rows])), names, cpu[rows]))


def _vm_names(table: Table, index: int) -> tuple[list[str], Codes]:
    """The names in order, and each row's place among them."""
    column = table.texts(index)
    distinct = list(map(unescaped, column.distinct))
    names = sorted({distinct[code] for code in np.flatnonzero(np.bincount(column.codes))})
    place = {name: number for number, name in enumerate(names)}
    vm = np.array([place.get(name, 0) for name in distinct], np.int32)[column.codes]
    if not names[0]:
        raise table.error("the VM has no name", int(vm.argmin()))
    if len(names) > 1 and (of_all := _OF_ALL & place.keys()):
        raise table.cell_error(index, int(np.argmax(vm == place[min(of_all)])), _COUNTS_TWICE)
    return names, vm


def _rows_in_time(table: Table, stamps: Floats, vm: Codes) -> tuple[Floats, float, Ints]:
    """The trace's times and step, and each row's place among those times."""
    times = np.unique(stamps)
    if len(times) < 2:
        raise table.error(_ONE_TIME)
    row = np.searchsorted(times, stamps)
    # VMs may be read one after another, each with stamps of its own, so the step is what single VMs show.
    some = some_vms(stamps, vm)
    intervals = np.diff(stamps[some])
    own = (np.diff(vm[some]) == 0) & (intervals > 0)
    step = usual_step(intervals[own] if own.any() else np.diff(times))
    if (slowest := slowest_polling(intervals[own], vm[some][1:][own].astype(np.int64))) > 1.25 * step:
        step = slowest  # or that VM would seem to stop between its readings
    if np.diff(times).min() > step / 2:
        return times, step, row
    _, first, merged = np.unique(slots(times, step), return_index=True, return_inverse=True)
    return times[first], step, merged[row]
