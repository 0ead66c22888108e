"""CSV as spreadsheets, dashboards and people save it. The header is searched for, and pandas splits what is below."""

import csv
import re
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from io import BytesIO, StringIO, TextIOBase
from itertools import chain, islice, repeat
from typing import TextIO, cast

import numpy as np
import pandas as pd

from powerd.cluster.columns import Ints, Mask
from powerd.errors import BadInputError
from powerd.files.cells import Figures, Texts, joined, plainly_written
from powerd.files.columns import BLANKS, HEADER_WITHIN_LINES, UNIT_NAMES, count_known
from powerd.text import NOT_TEXT

_MAX_COLUMNS = 10_000
_MAX_CELLS = 300_000_000
_BLOCK_CHARACTERS, _BLOCK_CHARACTERS_A_COLUMN = 2**23, 20_000
_MANY_DISTINCT = 10_000
_DELIMITERS = ",;\t|"
_LONGEST_OPENING_LINE = 1024**2
_NO_DATA = re.compile(r"\x1a*$|#(\s|#|$)|```")
_SUMMARY = re.compile(r"((grand )?totals?|sum|average|mean|summe|gesamt):?", re.IGNORECASE)
_FIGURE = re.compile(r"[-+]?\d[\d\s.,:/TZ+-]*([eE][-+]\d+)?( ?(%|[AP]M|UTC|[KMGT]i?B))?")
_TIME_WITH_WORDS = re.compile(r"\s\d\d?:\d\d\b|^\d\d?[- ][A-Za-z]{3}[- ]\d\d")
# Under these, an interval of -1 marks a restart or a comment.
_SADF_TITLES = ["# hostname", "interval"]
_OTHER_FORMATS = {
    "JSON": re.compile(r'\s*(\{\s*(["}]|\w+\s*:)|\[\s*([\[{"\]]|([-+\d.eE]+|null)\s*,))'),
    "sar's report (see `sadf -d`)": re.compile(r"Linux \d.*\(\d+ CPU\)"),
    "XML or HTML": re.compile(r"\s*<(\?xml|!doctype|html)", re.IGNORECASE),
}
_TOO_LARGE = f"is past the limit of {_MAX_COLUMNS:,} columns or {_MAX_CELLS:,} cells"
_NOT_TEXT = f"{NOT_TEXT}, Parquet or .xlsx; save it as CSV UTF-8"


@dataclass(frozen=True)
class Header:
    line: int
    """Its last line."""
    delimiter: str
    titles: list[str]


def read_delimited(source: str, file: TextIO, known: Set[str]) -> tuple[Header, list[Texts | Figures], Ints]:
    """The header, its columns, and the line on which each row of data begins. `source` names the file in errors."""
    try:
        header = _find_header(source, file, known)
        file.seek(0)
        for _ in range(header.line):
            file.readline()
        parts, lines = _read_body(source, file, header)
    except UnicodeError as error:
        raise BadInputError(f"{source} {_NOT_TEXT}") from error
    return header, [joined(parts.pop(0)) for _ in header.titles] if len(lines) else [], lines


def _find_header(source: str, file: TextIO, known: Set[str]) -> Header:
    """The first of the opening lines that, split by one of the delimiters, has the most known names."""
    opening = [file.readline(_LONGEST_OPENING_LINE) for _ in range(HEADER_WITHIN_LINES)]
    if not (text := "".join(opening)).strip():
        raise BadInputError(f"{source} is empty")
    if "\0" in text:
        raise BadInputError(f"{source} {_NOT_TEXT}")
    for name, beginning in _OTHER_FORMATS.items():
        if beginning.match(text):
            raise BadInputError(f"{source} is {name}, and powerd reads tables; export it as CSV")
    declared = re.match(r'"?sep=(.)"?\W*$', opening[0], re.IGNORECASE)
    candidates = [
        Header(number, delimiter, titles)
        for number, line in enumerate(opening, 1)
        for delimiter in (declared[1] if declared else _DELIMITERS)
        if any(titles := _titles(source, line, delimiter)) and not all(map(_FIGURE.fullmatch, filter(None, titles)))
    ]

    def below(header: Header) -> list[list[str]]:
        lines = islice(filter(str.strip, opening[header.line :]), 2)
        return [_titles(source, line, header.delimiter) for line in lines]

    def likeness(header: Header) -> tuple[int, bool, bool, bool, int]:
        titles = list(filter(None, header.titles))
        worded, above_data = not any(map(_is_value, titles)), all(any(map(_is_value, row)) for row in below(header))
        return count_known(titles, known), any(header.titles[1:]), worded, above_data, len(titles)

    header = max(candidates, key=likeness, default=None)
    if header is None or _is_data(header, below(header), known):
        raise BadInputError(
            f"{source} has no header; add a first line that names the columns, with commas, semicolons or tabs between"
        )
    above = _titles(source, opening[header.line - 2], header.delimiter)
    if above[:1] == ["Full label"]:  # CloudWatch's short labels may leave out the metric, and so the unit
        return Header(header.line, header.delimiter, above)
    return _with_units(header, _titles(source, "".join(opening[header.line :][:1]), header.delimiter))


def _is_data(header: Header, below: list[list[str]], known: Set[str]) -> bool:
    """Whether the likeliest header has figures or times wherever the rows below it have, or nothing splits it."""
    values = list(map(_is_value, header.titles))
    if not count_known(header.titles, known) and (len(values) == 1 or (any(values) and not below)):
        return True
    columns = zip(header.titles, values, *below, strict=False)
    alike = [value for title, value, *cells in columns if title and all(map(_is_value, cells))]
    return bool(below and alike) and all(alike)


def _is_value(cell: str) -> bool:
    return bool(cell.lower() in ("nan", "null") or _FIGURE.fullmatch(cell) or _TIME_WITH_WORDS.search(cell))


def _with_units(header: Header, below: list[str]) -> Header:
    """Takes a row of units below the header into the titles."""
    units = [cell.strip("[]()").lower() for cell in below]
    units += [""] * (len(header.titles) - len(units))
    if len(units) != len(header.titles) or not all(unit in BLANKS or unit in UNIT_NAMES for unit in units):
        return header
    titles = [t if unit in BLANKS else f"{t} [{unit}]" for t, unit in zip(header.titles, units, strict=True)]
    return Header(header.line + 1, header.delimiter, titles)


def _titles(source: str, line: str, delimiter: str) -> list[str]:
    if line.count(delimiter) >= _MAX_COLUMNS or len(line) >= _LONGEST_OPENING_LINE:
        raise BadInputError(f"{source} has a line past the limit of {_MAX_COLUMNS:,} columns or 1 MiB")
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return []


def _read_body(source: str, file: TextIO, header: Header) -> tuple[list[list[Texts | Figures]], Ints]:
    """Each column in parts, since a large file takes many times its size in memory while it is split."""
    width, line = len(header.titles), header.line
    parts: list[list[Texts | Figures]] = [[] for _ in header.titles]
    numbers = [np.zeros(0, np.int64)]
    for columns, last in _blocks(source, file, header):
        lines = line + _line_offsets(source, columns, header, line)
        line, lines = int(lines[-1]) - 1, lines[:-1]
        columns = [Texts(list(map(str.strip, column.distinct)), column.codes) for column in columns]
        repeats = _repeats_header(columns, header.titles)
        is_data = ~(_first_cell_is(_NO_DATA.match, columns) | repeats)
        if header.titles[:2] == _SADF_TITLES:
            if (other := columns[0].by_row(_SADF_TITLES[0].__eq__) & ~repeats).any():
                raise BadInputError(f"{source}, line {lines[other][0]}: another table begins; use `sadf -d -- -u`")
            is_data &= columns[1].by_row("-1".__ne__)
        cells = np.max([column.by_row(bool) * np.int16(n) for n, column in enumerate(columns[width:], width + 1)], 0)
        if len(too_wide := np.flatnonzero(is_data & (cells > width))):
            raise BadInputError(
                f"{source}, line {lines[too_wide[0]]}: {cells[too_wide[0]]} cells under a header of {width}; "
                f"put quotation marks around any cell that holds {header.delimiter!r}"
            )
        # A spreadsheet's closing rows, such as "Total", are dropped. Further up, that is a name like any other.
        if last:
            ordinary = np.flatnonzero(is_data & ~_first_cell_is(_SUMMARY.fullmatch, columns))
            is_data[ordinary.max(initial=-1) + 1 :] = False
        numbers.append(lines[is_data])
        for earlier, column in zip(parts, columns, strict=False):
            earlier.append(_compact(column.rows(is_data), earlier))
    return parts, np.hstack(numbers)


def _compact(column: Texts, earlier: list[Texts | Figures]) -> Texts | Figures:
    """Millions of different figures would take gigabytes as text. What may be a name or a compact date stays text."""
    if not (isinstance(earlier[-1], Figures) if earlier else len(column.distinct) > _MANY_DISTINCT):
        return column
    cells = [cell or "nan" for cell in column.distinct]
    values = plainly_written(cells)
    if values is None or (np.abs(values) > 1e11).any() or re.search(r" 0\d", " ".join(["", *cells])):
        return column
    return Figures(values[column.codes], ~column.by_row(bool, np.bool_))


def _blocks(source: str, file: TextIO, header: Header) -> Iterator[tuple[list[Texts], bool]]:
    """The columns of some whole rows at a time, and whether those are the last. Row 0 of each is blank."""
    size = max(_BLOCK_CHARACTERS, _BLOCK_CHARACTERS_A_COLUMN * len(header.titles))
    text, cells, varied = file.read(size), 0, set[int]()
    while text:
        # The last block is never so short that it could hold only some of the closing rows.
        if len(following := file.read(size)) < size:
            text, following = text + following + file.read(), ""
        else:
            rest, ending, following = following.partition("\n")
            text, following = text + rest + ending, following or file.read(size)
        if "\0" in text:  # pandas would cut the cell short
            raise BadInputError(f"{source} {_NOT_TEXT}")
        if (columns := _split(source, text, header, varied, _MAX_CELLS - cells, last=not following)) is None:
            text, size = text + following, 2 * size
            continue
        cells += len(columns) * len(columns[0].codes)
        varied = {index for index, column in enumerate(columns) if len(column.distinct) > _MANY_DISTINCT}
        yield columns, not following
        text = following


class _LineByLine(TextIOBase):
    """Before 3.1, many short rows of a wide table at once overflow pandas' buffer."""

    def __init__(self, text: str) -> None:
        self._lines = StringIO(text)

    def read(self, size: int | None = -1) -> str:
        return self._lines.readline()


def _split(source: str, text: str, header: Header, varied: Set[int], most_cells: int, last: bool) -> list[Texts] | None:
    """As many columns as the widest row needs, and more than the header has. None if a quoted cell goes on."""
    delimiter = header.delimiter if header.delimiter.isascii() else "\x1f"  # pandas splits at single bytes
    # The blank row keeps pandas from taking a first row that is too wide to begin with an index.
    text = "\n" + text.replace(header.delimiter, delimiter)
    width, by_line, closed = len(header.titles) + 1, False, False
    while True:
        if width > _MAX_COLUMNS + 1 or width * text.count("\n") > most_cells:
            raise BadInputError(f"{source} {_TOO_LARGE}")
        try:
            frame = pd.read_csv(
                cast(TextIO, _LineByLine(text)) if by_line else BytesIO(text.encode()),
                sep=delimiter,
                names=range(width),
                dtype={index: object if index in varied else "category" for index in range(width)},  # the quicker
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,
            )
            return [_distinct(frame[index], delimiter, header.delimiter) for index in frame]
        except pd.errors.ParserError as error:
            if wider := re.search(r"fields in line \d+, saw (\d+)", str(error)):
                width = max(int(wider[1]), min(2 * width, _MAX_COLUMNS))
            elif "EOF inside string" in str(error) and not closed:
                if not last:
                    return None
                text, closed = text + '"', True  # `_line_offsets` says where it opened
            elif not by_line:
                by_line = True
            else:
                raise BadInputError(f"cannot read {source} as CSV: {error}") from error


def _distinct(cells: "pd.Series[str]", split_at: str, delimiter: str) -> Texts:
    """With the file's own delimiter, where a quoted cell holds it."""
    codes, distinct = (cells.cat.codes, cells.cat.categories) if cells.dtype == "category" else pd.factorize(cells)
    texts = distinct.tolist() if split_at == delimiter else [cell.replace(split_at, delimiter) for cell in distinct]
    return Texts(texts, np.asarray(codes, np.int32))


def _line_offsets(source: str, columns: list[Texts], header: Header, first: int) -> Ints:
    """Of each row and of the end, from the `first` line. A quoted cell may hold line breaks, but no further rows."""
    width = len(header.titles)
    heights = np.ones(len(columns[0].codes), np.int64)
    swallows = np.zeros(len(heights), np.bool_)
    for column in columns:
        if "\n" in "".join(column.distinct):
            heights += column.by_row(lambda cell: cell.count("\n"))
            swallows |= column.by_row(lambda cell: "\n" in cell[:-1] and cell.count(header.delimiter) + 1 >= width)
    offsets: Ints = np.append(0, heights.cumsum())
    if swallows.any():
        line = first + offsets[swallows.argmax()]
        raise BadInputError(f"{source}, line {line}: a quotation mark opens here and swallows the next rows")
    return offsets


def _first_cell_is(matches: Callable[[str], object], columns: list[Texts]) -> Mask:
    """Judges each row by its first cell that is not blank."""
    found = np.zeros(len(columns[0].codes), np.bool_)
    blank = ~found
    for column in columns:
        cells = column if blank.all() else column.rows(blank)
        found[blank] = cells.by_row(lambda cell: bool(matches(cell)))
        blank[blank] = ~cells.by_row(bool)
        if not blank.any():
            break
    return found


def _repeats_header(columns: list[Texts], titles: list[str]) -> Mask:
    """As where files were joined."""
    same = np.ones(len(columns[0].codes), np.bool_)
    for column, title in zip(columns, chain(titles, repeat("")), strict=False):
        same &= np.take([cell.strip("\ufeff ") == title for cell in column.distinct], column.codes)
        if not same.any():
            break
    return same
