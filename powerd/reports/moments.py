"""Times as people type and read them, in the configured zone."""

import math
import re
from datetime import date, datetime, timedelta, tzinfo

from powerd.errors import BadInputError
from powerd.settings.units import parse_duration
from powerd.settings.windows import epoch_seconds

_CLOCK = r"(\d{1,2}):(\d\d)(?::(\d\d))?"
_EXAMPLES = "write 2026-01-31 14:05, 2026-01-31, 14:05, yesterday 14:05 or 2h ago"
_LATEST = 7e9


def when(time: float, zone: tzinfo, now: float | None = None) -> str:
    """The date is left out on the day of `now`."""
    moment = datetime.fromtimestamp(time, zone)
    today = now is not None and moment.date() == datetime.fromtimestamp(now, zone).date()
    return f"{moment:%H:%M}" if today else f"{moment:%Y-%m-%d %H:%M}"


def until_when(end: float | None, zone: tzinfo, now: float) -> str:
    return "until resumed" if end is None or math.isinf(end) else f"until {when(end, zone, now)}"


def parse_moment(text: str, zone: tzinfo, now: float, *, day_ends: bool = False) -> float:
    """A time in the past. A day without a time means its start or, with `day_ends`, its end."""
    try:
        time = _parse(" ".join(text.lower().split()), zone, now, day_ends)
    except (ValueError, OverflowError):
        raise BadInputError(f"{text[:80]!r} is not a time; {_EXAMPLES}") from None
    if not 0 <= time < _LATEST:
        raise BadInputError(f"{text[:80]!r} is before 1970 or far in the future")
    return time


def _parse(text: str, zone: tzinfo, now: float, day_ends: bool) -> float:
    if text == "now":
        return now
    if re.fullmatch(r"@?\d{10}(\.\d+)?", text):
        return float(text.removeprefix("@"))
    # Only a unit's first letter counts, but "months" must not pass for minutes.
    short = re.sub(r"(?<![a-z])(second|minute|hour|day|week)s?\b", lambda unit: unit[0][0], text)
    if ago := re.fullmatch(r"-?(\d[\d. a-z]*?[smnhdw])( ago)?", short):
        return now - parse_duration(ago[1])
    today = datetime.fromtimestamp(now, zone).date()
    if re.fullmatch(_CLOCK, text):
        time = _parse(f"today {text}", zone, now, day_ends)
        return time if time <= now else _parse(f"yesterday {text}", zone, now, day_ends)
    text = text.replace("yesterday", str(today - timedelta(1))).replace("today", str(today))
    if re.fullmatch(r"\d{4}-\d\d(-\d\d)?", text):
        return _calendar_edge(text, zone, day_ends)
    if not re.match(rf"\d{{4}}-\d\d-\d\d[ t]{_CLOCK}", text):
        raise ValueError(text)
    moment = datetime.fromisoformat(re.sub(r" (\d):", r" 0\1:", text).upper().replace(" UTC", "Z"))
    try:
        return epoch_seconds(moment, zone)
    except ValueError as error:
        raise BadInputError(str(error)) from None


def _calendar_edge(text: str, zone: tzinfo, end: bool) -> float:
    """Of a day or a whole month."""
    whole_month = text.count("-") == 1
    day = date.fromisoformat(f"{text}-01" if whole_month else text)
    if end:
        day = (day + timedelta(31)).replace(day=1) if whole_month else day + timedelta(1)
    return datetime(day.year, day.month, day.day, tzinfo=zone).timestamp()
