"""The parameters of the current request. Each function raises BadInputError for a wrong one."""

import re

from flask import request

from powerd.errors import BadInputError
from powerd.reports.moments import parse_moment
from powerd.settings.root import Settings
from powerd.spelling import suggest

_LONGEST_VALUE = 500


def only(*names: str) -> None:
    """A misspelt filter must not pass for no filter."""
    for name in request.args.keys() - set(names):
        raise BadInputError(f"there is no parameter {name[:80]!r}; {suggest(name[:80], names)}")


def text(name: str) -> str | None:
    value = request.args.get(name, "")
    if len(value) > _LONGEST_VALUE or "\0" in value:
        raise BadInputError(f"{name} must be text of at most {_LONGEST_VALUE} characters")
    return value or None


def one_of(name: str, value: str, valid: tuple[str, ...]) -> str:
    if value not in valid:
        raise BadInputError(f"there is no {name} {value[:80]!r}; {suggest(value[:80], valid)}")
    return value


def count(name: str, default: int, most: int) -> int:
    value = text(name) or str(default)
    if not (re.fullmatch("[0-9]+", value) and 1 <= int(value) <= most):
        raise BadInputError(f"{name} must be a whole number from 1 to {most:,}")
    return int(value)


def pool(settings: Settings) -> str | None:
    name = text("pool")
    return name and one_of("pool", name, tuple(settings.pool_names))


def moment(name: str, settings: Settings, now: float, *, day_ends: bool = False) -> float | None:
    value = text(name)
    return None if value is None else parse_moment(value, settings.zone, now, day_ends=day_ends)


def period(settings: Settings, now: float, default: str) -> tuple[float, float]:
    start = parse_moment(text("since") or default, settings.zone, now)
    end = parse_moment(text("until") or "now", settings.zone, now, day_ends=True)
    if start >= min(end, now):
        raise BadInputError("since must be before until, and in the past")
    return start, min(end, now)
