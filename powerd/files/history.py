"""Which part of the history is meant, and how it looks as a trace."""

import math
from collections.abc import Sequence
from datetime import tzinfo

from powerd.cluster.reasons import some_names
from powerd.cluster.records import Sample
from powerd.errors import BadInputError
from powerd.files.stamps import parse_stamp
from powerd.settings.hosts import DEFAULT_POOL
from powerd.settings.units import parse_duration
from powerd.spelling import suggest


def choose_pool(asked: str | None, pools: list[str]) -> str:
    pools = pools or [DEFAULT_POOL]
    if asked is None and len(pools) > 1:
        raise BadInputError(f"each pool has its own history; name one of {some_names(pools)} with --pool")
    if asked is not None and asked not in pools:
        raise BadInputError(f"there is no pool {asked!r}; {suggest(asked, pools)}")
    return asked or pools[0]


def read_period(since: str | None, until: str | None, now: float, zone: tzinfo) -> tuple[float, float]:
    """Each end is a time, or how long ago it was."""
    start = 0.0 if since is None else _moment("--since", since, now, zone)
    end = math.inf if until is None else _moment("--until", until, now, zone)
    if start >= min(end, now):
        raise BadInputError("--since must be in the past, and earlier than --until")
    return start, end


def _moment(option: str, text: str, now: float, zone: tzinfo) -> float:
    try:
        if text[:4].isdigit() and text[4:5] == "-":
            moment = parse_stamp(text, zone)
            return max(0.0, moment.replace(tzinfo=moment.tzinfo or zone).timestamp())
        if text[-1:].isalpha():
            return max(0.0, now - parse_duration(text))
    except (ValueError, OverflowError):
        pass
    raise BadInputError(f"{option} {text!r} is neither a time such as 2024-01-31T14:00 nor an age such as 30d")


def as_table(samples: Sequence[Sample]) -> tuple[list[str], list[tuple[float, ...]]]:
    """The header and the rows. A column that no sample knows is left out."""
    times, *figures = zip(*samples, strict=True)
    known = {
        name: [round(value, 6) for value in values]
        for name, values in zip(Sample._fields[1:], figures, strict=True)
        if not all(map(math.isnan, values))
    }
    return ["timestamp", *known], list(zip(times, *known.values(), strict=True))
