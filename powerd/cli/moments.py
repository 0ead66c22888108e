"""Moments as people type them."""

import re
from datetime import date, datetime, time, timedelta, tzinfo

from powerd.settings.units import parse_duration
from powerd.settings.windows import WEEKDAYS, epoch_seconds

_DAYS_AHEAD = {"today": 0, "tomorrow": 1}
_CLOCK = re.compile(r"(?:([a-z]{3,}|\d{4}-\d\d-\d\d)\s+)?(\d{1,2}):([0-5]\d)(?::([0-5]\d))?")
_FORMS = "now, +2h, 22:00, 'tomorrow 09:00', 'fri 18:00' or '2027-03-01 14:00'"


def parse_moment(text: str, now: float, zone: tzinfo, not_before: float) -> float:
    """Epoch seconds. A time without a date is the first from `not_before` on. Raises ValueError."""
    words = text.strip().lower()
    if words == "now":
        return now
    if words.startswith("+"):
        return now + parse_length(words[1:])
    try:
        found = _CLOCK.fullmatch(words)
        moment = _on_its_day(found, now, zone, not_before) if found else datetime.fromisoformat(words.upper())
    except (ValueError, OverflowError):
        raise ValueError(f"{text!r} is not a time such as {_FORMS}") from None
    return epoch_seconds(moment, zone)


def parse_length(text: str) -> float:
    """Seconds. A bare number is refused, as people mean minutes and hours by it too."""
    if re.fullmatch(r"[\d.\s]+", text):
        raise ValueError(f"{text!r} needs a unit, as in 30m, 2h or 1d")
    return parse_duration(text)


def show_moment(moment: float, zone: tzinfo, seconds: bool = False) -> str:
    return datetime.fromtimestamp(moment, zone).strftime("%a %Y-%m-%d %H:%M" + ":%S" * seconds)


def _on_its_day(found: re.Match[str], now: float, zone: tzinfo, not_before: float) -> datetime:
    day, clock = found[1] or "", timedelta(hours=int(found[2]), minutes=int(found[3]), seconds=int(found[4] or 0))
    if clock > timedelta(days=1):
        raise ValueError(found[0])
    if day[:1].isdigit():
        return datetime.combine(date.fromisoformat(day), time()) + clock
    if day in _DAYS_AHEAD:
        return datetime.combine(datetime.fromtimestamp(now, zone), time()) + timedelta(_DAYS_AHEAD[day]) + clock
    first = datetime.combine(datetime.fromtimestamp(not_before, zone), time())
    for midnight in (first + timedelta(ahead) for ahead in range(8)):
        moment = midnight + clock
        if WEEKDAYS[midnight.weekday()].startswith(day) and moment.replace(tzinfo=zone).timestamp() >= not_before:
            return moment
    raise ValueError(found[0])
