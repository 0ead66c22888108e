"""Wall-clock time, and windows of it such as `mon-fri 08:00-18:00` or `last 3 days of the month`."""

import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import lru_cache
from typing import Annotated

from pydantic import PlainSerializer, PlainValidator

from powerd.settings.recurrence import falls_on, rule_for, weekdays

_TIMES = re.compile(r"(?:^|,? )(?:from |at )?(\d{1,2}):([0-5]\d) ?(?:-|to) ?(\d{1,2}):([0-5]\d)$")
_EXAMPLES = "'22:00-06:00', 'mon-fri 08:00-18:00' or 'last 3 days of the month'"
_DAY, _DAY_MINUTES = timedelta(1), 24 * 60
_LONGEST_TEXT = 300
_MOST_DAYS_JOINED = 31


@dataclass(frozen=True)
class Window:
    """A stretch of wall-clock time that opens on certain days. It may run past midnight."""

    text: str
    days: frozenset[int] | str
    """Weekdays, or an RRULE."""
    opens_minute: int
    minutes: int

    @staticmethod
    def parse(text: object) -> "Window":
        return text if isinstance(text, Window) else _parse(str(text))

    def spans(self, start: float, end: float, zone: tzinfo) -> list[tuple[float, float]]:
        """Each opening that overlaps `start` to `end`, as epoch seconds. A rule's whole days in a row are one."""
        first, last = (datetime.fromtimestamp(moment, zone).date() for moment in (start, end))
        joins = isinstance(self.days, str) and self.minutes == _DAY_MINUTES
        spans, day = list[tuple[float, float]](), first - _DAY
        while day <= last:
            if self._opens_on(day):
                since = self._end_of_run(day, -_DAY) if joins and not spans else day
                day = self._end_of_run(day, _DAY) if joins else day
                spans.append((self._moment(since, 0, zone), self._moment(day, self.minutes, zone)))
            day += _DAY
        # One that lies in the hour that the clocks skip closes as it opens.
        return [(opens, closes) for opens, closes in spans if opens <= end and max(start, opens) < closes]

    def _opens_on(self, day: date) -> bool:
        return falls_on(self.days, day) if isinstance(self.days, str) else day.weekday() in self.days

    def _end_of_run(self, day: date, direction: timedelta) -> date:
        for _ in range(_MOST_DAYS_JOINED):
            if not self._opens_on(day + direction):
                break
            day += direction
        return day

    def _moment(self, day: date, minutes: int, zone: tzinfo) -> float:
        moment = datetime.combine(day, time(), zone) + timedelta(minutes=self.opens_minute + minutes)
        while moment.utcoffset() != moment.astimezone(UTC).astimezone(zone).utcoffset():  # the clocks skip it
            moment += timedelta(minutes=1)
        return moment.astimezone(UTC).timestamp()


@lru_cache(maxsize=4096)
def _parse(written: str) -> Window:
    """Cached, since each tick asks for the window of each reservation."""
    text = " ".join(written.lower().replace("\N{EN DASH}", "-").split()).removeprefix("every ")
    if len(text) > _LONGEST_TEXT:
        raise ValueError(f"a window has at most {_LONGEST_TEXT} characters")
    times, opens, closes = _TIMES.search(text), 0, _DAY_MINUTES
    if times:
        opens, closes = int(times[1]) * 60 + int(times[2]), int(times[3]) * 60 + int(times[4])
    if opens >= _DAY_MINUTES or closes > _DAY_MINUTES or opens == closes:
        raise ValueError(f"{written!r} needs two different times of day; a whole day is 00:00-24:00")
    days = text[: times.start()] if times else text
    try:
        if re.search(r"\d:\d|\d ?[ap]m", days) and "dtstart" not in days:
            raise ValueError(f"write it like {_EXAMPLES}")
        rule = rule_for(days)
    except ValueError as error:
        raise ValueError(f"{written!r} is not a window: {error}") from None
    if not rule and not times:
        raise ValueError(f"{written!r} is not a window such as {_EXAMPLES}")
    text = text.upper() if "=" in text else text
    return Window(text, rule or weekdays(days or "daily"), opens, (closes - opens) % _DAY_MINUTES or _DAY_MINUTES)


def epoch_seconds(moment: datetime, zone: tzinfo) -> float:
    """A time without an offset is in `zone`. Raises ValueError if the clocks there skip or repeat it."""
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=zone)
        if moment.utcoffset() != moment.replace(fold=1).utcoffset():
            exact = moment.isoformat(timespec="minutes")
            raise ValueError(f"the clocks change at {moment:%F %R} in {zone}; give the offset too, as in {exact}")
    return moment.timestamp()


WindowSetting = Annotated[Window, PlainValidator(Window.parse), PlainSerializer(lambda window: window.text)]
