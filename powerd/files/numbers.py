"""Numbers as they are written around the world, with or without a unit."""

import re
from collections.abc import Callable, Iterable

import numpy as np

from powerd.cluster.columns import Floats
from powerd.files.cells import EITHER_WAY, Figures, Texts, plainly_written
from powerd.files.columns import BLANKS, DecimalMark, title_unit
from powerd.files.tables import Table
from powerd.units import MEBIBYTES, Units

LARGEST = 1e15
CELLS_JUDGED = 1000

_CELL = re.compile(r"([-+]?[\d.,][\d.,\s'\u2019]*(?:e[-+]?\d+)?)\s*([a-z%]*)")
_WRITTEN = {
    mark: re.compile(
        rf"[-+]?(\d*|[1-9]\d{{0,2}}([{group}\s'\u2019]\d{{2,3}})*[{group}\s'\u2019]\d{{3}})([{point}]\d*)?(e.*)?"
    )
    for mark, point, group in (("point", ".", ","), ("comma", ",", "."))
}
_TO_PYTHON = {
    mark: str.maketrans(point, ".", group + " '\u2019\u00a0\u202f\u2009")
    for mark, point, group in (("point", ".", ","), ("comma", ",", "."))
}


def holds_figures(table: Table, index: int, which: Callable[[Iterable[bool]], bool] = any) -> bool:
    """Whether `any`, or `all`, of the cells that are not blank read as figures. A blank column holds none."""
    if isinstance(column := table.column(index), Figures):
        return column.kind == "number" and not column.blank.all()
    texts = [text for text in map(_cleaned, column.distinct[:CELLS_JUDGED]) if text not in BLANKS]
    cells = map(_CELL.fullmatch, texts)
    return bool(texts) and which(
        bool(c and any(way.fullmatch(c[1].strip()) for way in _WRITTEN.values())) for c in cells
    )


def holds_only_whole_numbers(table: Table, index: int) -> bool:
    if isinstance(column := table.column(index), Figures):
        return column.kind == "number" and bool((column.values % 1 == 0).all())
    return all(re.fullmatch(r"-?\d+(\.0)?", text) for text in column.distinct[:CELLS_JUDGED])


def _cleaned(cell: str) -> str:
    return cell.lower().replace("\u2212", "-").removeprefix("'")


def read_figures(
    table: Table,
    index: int,
    units: Units,
    decimal: DecimalMark | None = None,
    *,
    unit: str | None = None,
    whole: bool = False,
    advice: str = "",
) -> Floats:
    """A column of figures that are finite and not negative, NaN where it is blank.

    A figure is in the unit that its cell names, or else `unit`, or else the title's. `whole` says that the figures
    are mostly whole, so that 1,024 is more likely above a thousand. `advice` ends the message about a wrong unit.
    """
    unit = title_unit(table.header[index]) if unit is None else unit
    if unit and unit not in units:
        raise table.column_error(index, f"is in {unit}, which does not fit{advice}")
    column = table.column(index)
    if isinstance(column, Texts):
        column = _parse(table, index, column, {**units, "": units[unit]} if unit else units, decimal, whole, advice)
    elif column.kind != "number":
        raise table.column_error(index, "holds times, not figures")
    elif unit not in units:
        raise table.column_error(index, f"has no unit{advice}")
    elif units[unit] != 1:
        column = Figures(column.values * units[unit], column.blank)
    values = column.values
    wrong = ~((values >= 0) & (values <= LARGEST) | column.blank)
    if wrong.any():
        row = int(wrong.argmax())
        finite = "is negative" if values[row] < 0 else f"is above the limit of {LARGEST:g}"
        raise table.cell_error(index, row, finite if np.isfinite(values[row]) else "is not a finite number")
    return values


def read_memory(table: Table, index: int, decimal: DecimalMark | None = None, unit: str | None = None) -> Floats:
    """In MiB. The title or the cells must name the unit: a bare 256 is as likely GiB as MiB."""
    unit = unit or title_unit(table.header[index])
    units = {name: worth for name, worth in MEBIBYTES.items() if name}
    units |= {f"{prefix}i": MEBIBYTES[prefix] for prefix in "kmgt"}  # as Kubernetes writes them
    advice = "; name the unit in the header, as in memory_mib or memory_gib"
    return read_figures(table, index, units, decimal, unit=unit, whole=units.get(unit, 2) <= 1, advice=advice)


def unit_words(table: Table, index: int, unit: str | None, otherwise: str) -> str:
    """How `read_figures` took the column, as in "in GiB"."""
    unit = title_unit(table.header[index]) if unit is None else unit
    column = table.column(index)
    cells = map(_CELL.fullmatch, map(_cleaned, column.distinct[:CELLS_JUDGED] if isinstance(column, Texts) else [""]))
    units = dict.fromkeys(cell[2] or unit or otherwise for cell in cells if cell) or [unit or otherwise]
    return "in " + " and ".join(
        re.sub(r"^([kmgtp])i?b$", lambda b: f"{b[1].upper()}iB", name.lower()) for name in units
    )


def _parse(
    table: Table, index: int, column: Texts, units: Units, decimal: DecimalMark | None, whole: bool, advice: str
) -> Figures:
    if decimal != "comma" and "" in units and (values := plainly_written(column.distinct)) is not None:
        return Figures((values * units[""])[column.codes], np.zeros(table.length, np.bool_))
    values = np.full(len(column.distinct), np.nan)
    blank = np.zeros(len(values), np.bool_)
    written: dict[int, str] = {}
    for code, text in enumerate(column.distinct):
        text = _cleaned(text)
        if text in BLANKS:
            blank[code] = True
        elif (cell := _CELL.fullmatch(text)) and cell[2] in units:
            written[code], values[code] = cell[1].strip(), units[cell[2]]
        elif text.lstrip("+-") not in ("nan", "inf", "infinity", "\u221e"):
            problem = f"has no unit that fits{advice}" if cell else "is not a number"
            raise table.cell_error(index, column.first_row(code), problem)
    mark = decimal or _decimal_mark(table, index, column, written, whole)
    for code, text in written.items():
        try:
            if not _WRITTEN[mark].fullmatch(text):
                raise ValueError(text)
            values[code] = values.item(code) * float(text.translate(_TO_PYTHON[mark]))
        except ValueError:
            problem = f"is not a number with a decimal {mark}; write all of the column's figures one way"
            raise table.cell_error(index, column.first_row(code), problem) from None
    return Figures(values[column.codes], blank[column.codes])


def _shown_mark(text: str) -> DecimalMark | None:
    """The decimal mark, if this number can be read with only one."""
    point, comma = (bool(_WRITTEN[mark].fullmatch(text)) for mark in ("point", "comma"))
    return None if point == comma else "point" if point else "comma"


def _decimal_mark(table: Table, index: int, column: Texts, written: dict[int, str], whole: bool) -> DecimalMark:
    if shown := next(filter(None, map(_shown_mark, written.values())), None):
        return shown
    doubtful = {code: text for code, text in written.items() if EITHER_WAY.fullmatch(text)}
    if not doubtful:
        return "point"
    code, text = next(iter(doubtful.items()))
    as_decimal: DecimalMark = "point" if "." in text else "comma"
    if len(elsewhere := _marks_shown(table)) == 1:
        return elsewhere.pop()
    # Spreadsheets separate by semicolons just where the comma is their decimal mark.
    if (as_decimal == "comma") == (table.delimiter == ";"):
        mixed = any(other.isdigit() and other != "0" for other in written.values())
        if table.delimiter == "," or not (whole or mixed):
            return as_decimal
    elif whole:
        return "comma" if as_decimal == "point" else "point"
    digits = re.sub("[.,]", "", text)
    raise table.cell_error(
        index,
        column.first_row(code),
        f"could be {text.replace(',', '.')} or {digits}; give --decimal point or --decimal comma, "
        "or save the file without thousands separators",
    )


def _marks_shown(table: Table) -> set[DecimalMark]:
    columns = map(table.column, range(len(table.header)))
    cells = (text for column in columns if isinstance(column, Texts) for text in column.distinct[:CELLS_JUDGED])
    fractions = (text for text in cells if text.count(".") < 2 and text.count(",") < 2)
    return set(filter(None, map(_shown_mark, fractions)))
