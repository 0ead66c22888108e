"""Times as people and programs write them, in any zone and over a change of the clocks."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from itertools import pairwise

import numpy as np

from powerd.cluster.columns import Floats, Ints, Mask
from powerd.files.cells import Codes, Figures, Texts
from powerd.files.columns import SECONDS, DateOrder
from powerd.files.numbers import read_figures
from powerd.files.tables import Table

# Clocks change on a quarter of an hour, so one look-up serves all times within it.
_QUARTER = 900
_LATEST = datetime(2200, 1, 1, tzinfo=UTC).timestamp()
_EARLIEST_EPOCH = 1e8
_ELAPSED_UNITS = {**SECONDS, "hours": 3600, "ms": 1e-3, "us": 1e-6}
_SPREADSHEET_DAY_OF_1970 = 25569
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_WALL_EPOCH = _EPOCH.replace(tzinfo=None)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NUMBER = re.compile(r"[-+]?\d[\d\s,']*(\.\d*)?(e[-+]?\d+)?|\d{1,3}(\.\d{3})+(,\d+)?", re.IGNORECASE)
_COMPACT = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d([0-2]\d[0-5]\d([0-5]\d)?)?")
_CLOCK = re.compile(r"[0-2]?\d:[0-5]\d(:[0-5]\d)?( ?[ap]m)?", re.IGNORECASE)
_ISO = re.compile(r"\d{4}-?\d\d-?\d\d($|[T ]\d)")
# dateutil's parser would guess instead: it swaps a day and month that do not fit, and takes GMT+1 to be west of UTC.
_STAMP = re.compile(
    r"""(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?\s+)?
    (?P<a>\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?(?P<mark>[-/.\s])\s*
    (?P<b>\d{1,2}|[a-z]{3,9})(?:st|nd|rd|th)?[-/.,\s]\s*(?P<c>\d{1,4})\.?
    (?:(?:t|,?\s+(?:(?:at|@)\s+)?|[_:])(?P<hour>\d{1,2})[:.](?P<minute>\d\d)(?:[:.](?P<second>\d\d(?:[.,]\d+)?))?
    \s*(?:(?P<half>[ap])\.?m\.?)?)?
    \s*(?P<name>[a-z]{1,5})?\s*(?:(?P<sign>[-+])(?P<hours>\d\d?):?(?P<minutes>\d\d)?(?:\s+[a-z]+|\s+\(.*\))?)?""",
    re.VERBOSE,
)


def read_timestamps(table: Table, index: int, zone: tzinfo, dates: DateOrder | None, series: Codes | None) -> Floats:
    """Epoch seconds. `series` tells apart the VMs, each of which lives through a repeated hour once."""
    column = table.column(index)
    local: Mask | bool
    if isinstance(column, Figures) and column.kind != "number":
        seconds, local = column.values, column.kind == "local"
    elif isinstance(column, Figures) or _are_counts(column.distinct):
        seconds, local = _from_counts(table, index, column)
    else:
        seconds, local = _from_texts(table, index, _with_time_of_day(table, index, column), zone, dates)
    wrong = ~((seconds >= 0) & (seconds < _LATEST))
    if wrong.any():
        raise table.cell_error(index, int(wrong.argmax()), "is not a time between 1970 and 2200")
    if re.search(r"(?<![a-z])(utc|gmt)(?![-+\w])", table.header[index].lower()) or not np.any(local):
        return seconds
    return _from_wall_clock(table, index, seconds, local, zone, series)


def looks_like_a_date(text: str) -> bool:
    return bool(_match_stamp(text))


def _match_stamp(text: str) -> re.Match[str] | None:
    """`date` and ctime put the year last, and a spreadsheet marks text with an apostrophe."""
    return _STAMP.fullmatch(
        re.sub(r"^([a-z]{3} .*\d) (\d\d?:\d\d.*) (\d{4})$", r"\1 \3 \2", text.lower().removeprefix("'"))
    )


def _parse_stamp(text: str, zone: tzinfo, order: DateOrder | None = None) -> datetime:
    """A time, naive unless the text has a zone. Raises ValueError."""
    if _ISO.match(text):
        with suppress(ValueError):
            return datetime.fromisoformat(text)
    if _COMPACT.fullmatch(text):
        return datetime.fromisoformat(f"{text[:8]}T{text[8:] or '00'}")
    found = _match_stamp(text)
    if not found:
        raise ValueError("write it as 2024-01-31 14:05:00")
    hour = int(found["hour"] or 0)
    if found["half"]:
        hour = hour % 12 + (12 if found["half"] == "p" else 0)
    second = float((found["second"] or "0").replace(",", "."))
    if hour > 24 or second >= 61:
        raise ValueError("there is no such time of day")
    wall = datetime(*_date(found, order), minute=int(found["minute"] or 0))  # noqa: DTZ001
    return _in_named_zone(wall + timedelta(hours=hour, seconds=second), found, zone)


def _date(found: re.Match[str], order: DateOrder | None) -> tuple[int, int, int]:
    first, second, third = found.group("a", "b", "c")
    if len(first) == 4 and first.isdigit():
        year, month, day = first, second, third
    elif first.isalpha() or (second.isdigit() and order == "month-first"):
        month, day, year = first, second, third
    else:
        day, month, year = first, second, third
    if not (day.isdigit() and (month.isdigit() or month[:3] in _MONTHS)):
        raise ValueError("write the month as a number or in English")
    century = 0 if len(year) > 2 else 2000 if int(year) < 70 else 1900
    return int(year) + century, int(month) if month.isdigit() else _MONTHS.index(month[:3]) + 1, int(day)


def _in_named_zone(wall: datetime, found: re.Match[str], zone: tzinfo) -> datetime:
    if found["sign"]:
        offset = timedelta(hours=int(found["hours"]), minutes=int(found["minutes"] or 0))
        return wall.replace(tzinfo=timezone(-offset if found["sign"] == "-" else offset))
    if not found["name"]:
        return wall
    name = found["name"].upper()
    if name in ("Z", "UTC", "GMT"):
        return wall.replace(tzinfo=UTC)
    for fold in (0, 1):
        if (moment := wall.replace(tzinfo=zone, fold=fold)).tzname() == name:
            return moment
    raise ValueError(f"{name} is not the time in {zone} then; name the file's zone with --set timezone=Area/City")


def _are_counts(texts: list[str]) -> bool:
    return bool(_NUMBER.fullmatch(texts[0])) and not all(map(_COMPACT.fullmatch, texts))


def _from_counts(table: Table, index: int, column: Texts | Figures) -> tuple[Floats, bool]:
    """Seconds, and whether they are local.

    The size of an epoch time tells its unit more reliably than a title does. Small counts are time since a start.
    """
    if isinstance(column, Figures):
        counts = column.values
    else:
        for code, text in enumerate(column.distinct):
            if re.fullmatch(r"\d([.,]\d{0,6})?E\+\d+", text):
                problem = "was rounded by a spreadsheet; format the column as a number and save it again"
                raise table.cell_error(index, column.first_row(code), problem)
        # Nanoseconds would be past the limit on figures.
        counts = read_figures(table, index, {"": 2**-20}, unit="", whole=True) * 2**20
    if 20_000 < counts.min() <= counts.max() < 80_000 and np.diff(np.unique(counts)).min(initial=2) <= 1:
        return np.round((counts - _SPREADSHEET_DAY_OF_1970) * 86400), True
    if counts.min() < _EARLIEST_EPOCH:
        if np.diff(np.unique(counts)).max(initial=0) > 10 * _EARLIEST_EPOCH:
            raise table.cell_error(index, int(counts.argmin()), "is decades before the other times; remove the row")
        unit = re.findall(r"[^\W_]+", table.header[index].lower())[-1:]
        return counts * _ELAPSED_UNITS.get("".join(unit), 1), False
    return counts / np.select([counts >= 1e17, counts >= 1e14, counts >= 1e11], [1e9, 1e6, 1e3], 1), False


def _with_time_of_day(table: Table, index: int, days: Texts) -> Texts:
    """Joins a column of dates to the column of clock times, if the file has them apart."""
    if ":" in days.distinct[0] or (clocks := _times_of_day(table, index)) is None:
        return days
    pairs, codes = np.unique(days.codes.astype(np.int64) * len(clocks.distinct) + clocks.codes, return_inverse=True)
    parts = (divmod(pair, len(clocks.distinct)) for pair in pairs.tolist())
    return Texts([f"{days.distinct[day]} {clocks.distinct[time]}" for day, time in parts], codes.astype(np.int32))


def _times_of_day(table: Table, dates: int) -> Texts | None:
    """Told by its title, or else as the only column that holds such times."""
    if (clock := table.find("time", "time of day")) is not None and clock != dates:
        return table.texts(clock)
    columns = (table.column(index) for index in range(len(table.header)))
    found = [each for each in columns if isinstance(each, Texts) and all(map(_CLOCK.fullmatch, each.distinct))]
    if not found and (hour := table.find("hour")) is not None and table.find("minute") is None:
        hours = table.texts(hour)
        return Texts([f"{text}:00" for text in hours.distinct], hours.codes)
    return found[0] if len(found) == 1 else None


def _from_texts(table: Table, index: int, column: Texts, zone: tzinfo, dates: DateOrder | None) -> tuple[Floats, Mask]:
    order = dates or _date_order(table, index, column)
    seconds, local = [], []
    for code, text in enumerate(column.distinct):
        try:
            moment = _parse_stamp(text, zone, order)
        except (ValueError, OverflowError) as error:
            raise table.cell_error(index, column.first_row(code), f"is not a time: {error}") from error
        seconds.append((moment - (_EPOCH if moment.tzinfo else _WALL_EPOCH)).total_seconds())
        local.append(moment.tzinfo is None)
    return np.array(seconds)[column.codes], np.array(local)[column.codes]


def _date_order(table: Table, index: int, column: Texts) -> DateOrder | None:
    """What the dates themselves prove, by a day past the 12th or by running on over midnight."""
    doubtful = {
        code: found
        for code, text in enumerate(column.distinct)
        if not text.lstrip("'")[:4].isdigit() and (found := _match_stamp(text)) and (found["a"] + found["b"]).isdigit()
    }
    years = {found["c"] for found in doubtful.values()}
    if years and max(map(len, years)) < 4 and len(years) > len({found.group("a", "b") for found in doubtful.values()}):
        problem = "seems to begin with its year; write years with four digits"
        raise table.cell_error(index, column.first_row(next(iter(doubtful))), problem)
    for found in doubtful.values():
        if int(found["a"]) > 12 or found["mark"] == ".":
            return "day-first"
        if int(found["b"]) > 12:
            return "month-first"
    differing = [code for code, found in doubtful.items() if int(found["a"]) != int(found["b"])]
    if not differing:
        return None
    orders: tuple[DateOrder, ...] = ("day-first", "month-first")
    unbroken = [order for order in orders if _run_on(_date(found, order) for found in doubtful.values())]
    if len(unbroken) == 1:
        return unbroken[0]
    problem = "could have the day or the month first; give --dates day-first or --dates month-first"
    raise table.cell_error(index, column.first_row(differing[0]), problem)


def _run_on(dates: Iterable[tuple[int, int, int]]) -> bool:
    return all((year, month, day + 1) == after for (year, month, day), after in pairwise(sorted(set(dates))))


def _from_wall_clock(
    table: Table, index: int, wall: Floats, local: Mask | bool, zone: tzinfo, series: Codes | None
) -> Floats:
    """Epoch seconds for the rows that are `local`. The order of the rows tells the two passes of a repeated hour."""
    if (fixed := zone.utcoffset(None)) is not None:
        return wall - np.where(local, fixed.total_seconds(), 0.0)
    before, after = np.where(local, _offsets(wall, zone), 0.0)
    if (skipped := np.isnan(before)).any():
        problem = f"was skipped by the clocks in {zone}; name the file's zone, as in --set timezone=UTC"
        raise table.cell_error(index, int(skipped.argmax()), problem)
    seconds: Floats = wall - before
    twice = np.flatnonzero(before > after)
    if not len(twice):
        return seconds
    if np.sign(np.diff(wall)).sum() < 0:
        twice = twice[::-1]
    certain = np.unique(seconds[before == after])
    nights: dict[tuple[int, int], list[int]] = {}
    for row in twice.tolist():
        nights.setdefault((0 if series is None else series[row], round(wall[row] / 86400 / 7)), []).append(row)
    for rows in map(np.array, nights.values()):
        second = _second_pass(wall[rows])
        if second is None:
            problem = f"came twice in {zone}, and the rows' order does not tell which is meant; add offsets, or use UTC"
            raise table.cell_error(index, rows[0], problem)
        if not len(second) and _fit_better_later(seconds[rows], certain, before[rows[0]] - after[rows[0]]):
            second = np.arange(len(rows))
        seconds[rows[second]] = wall[rows[second]] - after[rows[0]]
    return seconds


def _offsets(wall: Floats, zone: tzinfo) -> Floats:
    """Seconds ahead of UTC, in the first pass and in the second. NaN for a time that the clocks skipped."""
    import pandas as pd

    quarter, quarters = pd.factorize(wall // _QUARTER * _QUARTER)
    times = pd.to_datetime(quarters, unit="s")
    passes = (times.tz_localize(zone, np.full(len(times), summer), nonexistent="NaT") for summer in (True, False))
    offsets = np.array([(times - moments.tz_convert(None)).total_seconds() for moments in passes])
    return np.array([offsets.max(axis=0), offsets.min(axis=0)])[:, quarter]


def _fit_better_later(seconds: Floats, certain: Floats, change: float) -> bool:
    """For a trace with just one of the two passes, as when it begins in the second: which leaves the smaller gaps."""
    place = np.searchsorted(certain, seconds[0])
    gaps = [
        np.append(seconds.min() + by - certain[:place][-1:], certain[place:][:1] - seconds.max() - by)
        for by in (0, change)
    ]
    return bool(gaps[1].max(initial=0) < gaps[0].max(initial=0))


def _second_pass(wall: Floats) -> Ints | None:
    """Which of one night's rows came after the clocks went back."""
    back = np.flatnonzero(np.diff(wall) < 0)
    if len(back) == 1:
        return np.arange(back[0] + 1, len(wall))
    if len(back):
        return None
    if len(wall) % 2 == 0 and (wall[::2] == wall[1::2]).all():
        return np.arange(1, len(wall), 2)
    return np.arange(0)
