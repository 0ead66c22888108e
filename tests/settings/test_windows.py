from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from dateutil.rrule import rrulestr

from powerd.settings.recurrence import falls_on
from powerd.settings.root import Settings
from powerd.settings.windows import Window

BERLIN = ZoneInfo("Europe/Berlin")


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=BERLIN).timestamp()


def spans(text, start, end):
    found = Window.parse(text).spans(at(start), at(end), BERLIN)
    return [(f"{datetime.fromtimestamp(opens, BERLIN):%F %R}", (closes - opens) / 3600) for opens, closes in found]


@pytest.mark.parametrize(
    ("text", "days"),
    [
        ("the last three days of a month", [26, 27, 28]),
        ("Last 3 Days", [26, 27, 28]),
        ("last day of every month", [28]),
        ("second to last day", [27]),
        ("first 2 days of the month", [1, 2]),
        ("the 1st to the 3rd", [1, 2, 3]),
        ("1st\N{EN DASH}3rd", [1, 2, 3]),
        ("days 1-3", [1, 2, 3]),
        ("monthly on the 1st, 10th and 15th", [1, 10, 15]),
        ("every month on the 15th", [15]),
        ("27th to 2nd", [1, 2, 27, 28]),
        ("25th to the last day", [25, 26, 27, 28]),
        ("last day to 1st", [1, 28]),
        ("last 2 days and first day", [1, 27, 28]),
        ("31st", []),
        ("every first Monday", [1]),
        ("2nd and 4th tue", [9, 23]),
        ("first monday and last friday of the month", [1, 26]),
        ("last 2 fridays", [19, 26]),
        ("the last working day", [26]),
        ("last 3 business days", [24, 25, 26]),
        ("5th to 6th workday", [5, 8]),
        ("RRULE:FREQ=MONTHLY;INTERVAL=1;BYDAY=MO,TU,WE,TH,FR;BYSETPOS=-1", [26]),
        ("freq=weekly;byday=su", [7, 14, 21, 28]),
        ("FREQ=YEARLY;BYMONTH=2;BYMONTHDAY=-1", [28]),
    ],
)
def test_the_days_of_a_short_month_that_ends_on_a_sunday(text, days):
    window = Settings(quiet_windows=[text]).quiet_windows[0]
    noons = {day: at(f"2027-02-{day:02} 12:00") for day in range(1, 29)}
    assert [day for day, noon in noons.items() if window.spans(noon, noon, BERLIN)] == days
    assert Window.parse(window.text) == window
    assert spans(f"{text} 08:00-09:00", "2027-02-01", "2027-03-01") == [(f"2027-02-{day:02} 08:00", 1) for day in days]


def test_whole_days_are_one_window_from_wherever_it_is_seen_and_follow_the_clocks():
    for seen in ("2027-10-29 00:00", "2027-10-31 23:59"):
        assert spans("last 3 days", seen, seen) == [("2027-10-29 00:00", 73)]
    assert spans("last 4 days", "2027-03-01", "2027-04-01") == [("2027-03-28 00:00", 95)]
    assert spans("last 3 days", "2028-02-01", "2028-03-01") == [("2028-02-27 00:00", 72)]
    assert spans("30th to 2nd", "2028-01-01", "2028-01-01") == [("2027-12-30 00:00", 96)]
    assert spans("last day 22:00-06:00", "2028-01-01 05:00", "2028-01-02") == [("2027-12-31 22:00", 8)]
    assert spans("last sunday 02:30-03:00", "2027-03-01", "2027-05-01") == [("2027-04-25 02:30", 0.5)]


@pytest.mark.parametrize(
    ("times", "opens", "hours"),
    [("02:30-06:00", "03:00", 3), ("02:30-03:15", "03:00", 0.25), ("01:00-02:30", "01:00", 1)],
)
def test_a_time_that_the_clocks_skip_comes_when_they_jump(times, opens, hours):
    assert spans(f"last sunday {times}", "2027-03-01", "2027-04-01") == [(f"2027-03-28 {opens}", hours)]


@pytest.mark.parametrize("text", ["sat,sun 00:00-24:00", "sat - sun  0:00 - 24:00", "sunday saturday 00:00-24:00"])
def test_a_weekly_window_opens_each_day_anew(text):
    assert spans(text, "2027-03-26", "2027-03-30") == [("2027-03-27 00:00", 24), ("2027-03-28 00:00", 23)]


@pytest.mark.parametrize(
    "rule", ["FREQ=MONTHLY;BYDAY=5FR,-5MO", "FREQ=YEARLY;BYYEARDAY=60,-1", "FREQ=WEEKLY;BYDAY=TU;BYMONTH=2,12"]
)
def test_a_rule_gives_the_days_that_dateutil_does_in_every_kind_of_year(rule):
    first, days = datetime(2080, 1, 1, tzinfo=BERLIN), Window.parse(rule).days
    expected = [day.date() for day in rrulestr(rule, dtstart=first).between(first, first + timedelta(11000), inc=True)]
    assert [day for n in range(11001) if falls_on(days, day := date(2080, 1, 1) + timedelta(n))] == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("FREQ=YEARLY;BYMONTH=2;BYMONTHDAY=30", "no date fits it"),
        ("FREQ=DAILY;BYMONTH=4;BYMONTHDAY=31", "no date fits it"),
        ("FREQ=MONTHLY;BYDAY=MO;BYSETPOS=9", "no date fits it"),
        ("24th working day", "no date fits it"),
        ("FREQ=MONTHLY;BYDAY=40MO", "no date fits BYDAY=40MO"),
        ("FREQ=MONTHLY;BYMONTHDAY=0", "no date fits"),
        ("FREQ=MONTHLY;BYDAY=MO,1TU", "on each weekday or on none"),
        ("FREQ=SECONDLY;BYMONTH=2;BYMONTHDAY=30", "FREQ must be"),
        ("FREQ=MONTHLY", "names no day"),
        ("FREQ=MONTHLY;INTERVAL=3;BYMONTHDAY=1", "BYMONTH=3,6,9,12"),
        ("FREQ=DAILY;COUNT=1000000000", "COUNT cannot"),
        ("DTSTART:20270101T000000\nRRULE:FREQ=DAILY", "DTSTART cannot"),
        ("FREQ=DAILY;BYHOUR=3", "after the rule"),
        ("FREQ=WEEKLY;BYDAY=1MO", "needs FREQ=MONTHLY"),
        ("FREQ=MONTHLY;BYMONTHDAY=1;BYMONTHDAY=2", "twice"),
        ("6th monday", "no date fits"),
        ("32nd", "its days must be"),
        ("last 0 days", "its days must be"),
        ("every 3 days", "no first date"),
        ("2 mondays 08:00-12:00", "no first date"),
        ("every second day", "no first date"),
        ("monthly", "its days must be"),
        ("1-5 08:00-18:00", "its days must be"),
        ("first monday and last day", "two windows"),
        ("last fortnight", "not a weekday"),
        ("last day 22:00", "write it like"),
        ("mon-fri", "is not a window"),
        ("1st, " * 999, "at most"),
    ],
    ids=lambda value: value[:40],
)
def test_a_window_that_is_unclear_or_never_opens_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        Window.parse(text)
