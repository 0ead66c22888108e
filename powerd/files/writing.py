"""Writes tables as Parquet, or as CSV that is safe to open in a spreadsheet."""

import csv
import math
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from powerd.cluster.records import Sample
from powerd.errors import BadInputError, require_extra, writing
from powerd.files.demand import VmTrace

_FORMULA_SIGNS = ("=", "+", "-", "@")
_ROWS_A_BATCH = 200_000

Row = Sequence[str | float | None]


def iso(time: float) -> str:
    """Epoch seconds as in 2024-01-31T14:05:00Z, with a fraction only if there is one."""
    return datetime.fromtimestamp(time, UTC).isoformat().replace("+00:00", "Z")


def write_table(path: Path, header: Sequence[str], rows: Iterable[Row]) -> None:
    """Parquet if the name says so, and otherwise CSV."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):  # a spreadsheet would call such a file damaged
        raise BadInputError(f"powerd writes no workbook; end {path} in .csv, which spreadsheets open too")
    if path.suffix.lower() != ".parquet":
        write_csv(path, header, rows)
        return
    require_extra("parquet", f"writing {path}", BadInputError)
    import pyarrow as pa
    import pyarrow.parquet as pq

    parts, rest = [], iter(rows)
    while batch := list(islice(rest, _ROWS_A_BATCH)):
        columns: dict[str, Any] = dict(zip(header, zip(*batch, strict=True), strict=True))
        arrays = {name: pa.array(values, from_pandas=True) for name, values in columns.items()}  # NaN becomes null
        arrays["timestamp"] = pa.array([round(time * 1000) for time in columns["timestamp"]], pa.timestamp("ms", "UTC"))
        parts.append(pa.table(arrays))
    with writing(path), path.open("wb") as file:
        pq.write_table(pa.concat_tables(parts, promote_options="default"), file)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Row]) -> None:
    with writing(path), path.open("w", encoding="utf-8", newline="") as file:
        write_rows(file, header, rows)


def write_rows(file: TextIO, header: Sequence[str], rows: Iterable[Row]) -> None:
    """Numbers under `timestamp` are epoch seconds, and are written in ISO form. None and NaN are left blank."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_cell, header))
    stamped = [title == "timestamp" for title in header]
    writer.writerows(map(_cell, row, stamped) for row in rows)


def _cell(value: str | float | None, stamped: bool = False) -> str | float:
    if isinstance(value, str):
        value = value.replace("\r", "\n")
        return f"'{value}" if value.lstrip().startswith(_FORMULA_SIGNS) else value
    if value is None or value != value:
        return ""
    return iso(value) if stamped else value


def unescaped(cell: str) -> str:
    """Takes off the mark that keeps a spreadsheet from running a name."""
    return cell[1:] if cell.startswith("'") and cell[1:].lstrip().startswith(_FORMULA_SIGNS) else cell


def vms_as_table(trace: VmTrace) -> tuple[list[str], Iterator[Row]]:
    """The header, and a row for each VM in each step in which it ran."""
    titles = ("cpu", "vcpus", "memory_mib", "resident_mib")
    known = {title: values for title, values in zip(titles, trace.figures, strict=True) if values is not None}
    rows = (
        (time, trace.names[vm], *figures)
        for time, readings in zip(trace.times.tolist(), trace.by_row(), strict=True)
        for vm, *figures in zip(*(values[readings].tolist() for values in (trace.vm, *known.values())), strict=True)
    )
    return ["timestamp", "vm", *known], rows


def as_table(samples: Sequence[Sample]) -> tuple[list[str], list[tuple[float, ...]]]:
    """The header and the rows. A column that no sample knows is left out."""
    times, *figures = zip(*samples, strict=True)
    known = {
        name: [round(value, 6) for value in values]
        for name, values in zip(Sample._fields[1:], figures, strict=True)
        if not all(map(math.isnan, values))
    }
    return ["timestamp", *known], list(zip(times, *known.values(), strict=True))
