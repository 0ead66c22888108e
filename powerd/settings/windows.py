"""Wall-clock time, and weekly windows of it such as `mon-fri 08:00-18:00`."""

import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import Annotated, Self

from pydantic import PlainSerializer, PlainValidator

WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_FORM = re.compile(r"(?:([a-z][a-z, -]*?)\s+)?(\d{1,2}):([0-5]\d)\s*-\s*(\d{1,2}):([0-5]\d)")
_DAY_MINUTES = 24 * 60


@dataclass(frozen=True)
class Window:
    """A stretch of wall-clock time that opens on certain weekdays. It may run past midnight."""

    text: str
    days: frozenset[int]
    opens_minute: int
    minutes: int

    @classmethod
    def parse(cls, text: object) -> Self:
        if isinstance(text, cls):
            return text
        found = _FORM.fullmatch(str(text).strip().lower().replace("\N{EN DASH}", "-"))
        if not found:
            raise ValueError(f"{text!r} is not a window such as '22:00-06:00' or 'mon-fri 08:00-18:00'")
        opens, closes = int(found[2]) * 60 + int(found[3]), int(found[4]) * 60 + int(found[5])
        if opens >= _DAY_MINUTES or closes > _DAY_MINUTES or opens == closes:
            raise ValueError(f"{text!r} needs two different times of day; a whole day is 00:00-24:00")
        return cls(found[0], _weekdays(found[1] or "daily"), opens, (closes - opens) % _DAY_MINUTES or _DAY_MINUTES)

    def spans(self, start: float, end: float, zone: tzinfo) -> list[tuple[float, float]]:
        """Each opening that overlaps `start` to `end`, as epoch seconds."""
        first, last = (datetime.fromtimestamp(moment, zone).date() for moment in (start, end))
        days = (first + timedelta(offset) for offset in range(-1, (last - first).days + 1))
        spans = (self._span(day, zone) for day in days if day.weekday() in self.days)
        return [(opens, closes) for opens, closes in spans if opens <= end and start < closes]

    def _span(self, day: date, zone: tzinfo) -> tuple[float, float]:
        opens = datetime.combine(day, time(), zone) + timedelta(minutes=self.opens_minute)
        return opens.astimezone(UTC).timestamp(), (opens + timedelta(minutes=self.minutes)).timestamp()


def epoch_seconds(moment: datetime, zone: tzinfo) -> float:
    """A time without an offset is in `zone`. Raises ValueError if the clocks there skip or repeat it."""
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=zone)
        if moment.utcoffset() != moment.replace(fold=1).utcoffset():
            exact = moment.isoformat(timespec="minutes")
            raise ValueError(f"the clocks change at {moment:%F %R} in {zone}; give the offset too, as in {exact}")
    return moment.timestamp()


def _weekdays(text: str) -> frozenset[int]:
    if text == "daily":
        return frozenset(range(7))
    days: set[int] = set()
    for part in re.split(r"[, ]+", re.sub(r"\s*-\s*", "-", text)):
        first, _, last = part.partition("-")
        start = _weekday(first)
        days.update((start + offset) % 7 for offset in range((_weekday(last or first) - start) % 7 + 1))
    return frozenset(days)


def _weekday(name: str) -> int:
    for number, day in enumerate(WEEKDAYS):
        if len(name) >= 3 and day.startswith(name):
            return number
    raise ValueError(f"{name!r} is not a weekday such as mon or friday")


WindowSetting = Annotated[Window, PlainValidator(Window.parse), PlainSerializer(lambda window: window.text)]
