"""The options of commands that work on one pool's history."""

import math
from datetime import tzinfo
from typing import Annotated

import typer

from powerd.errors import BadInputError

Pool = Annotated[str | None, typer.Option(metavar="NAME", help="The pool, if there are several.")]
Since = Annotated[str | None, typer.Option(metavar="WHEN", help="From this time, as in 2024-01-31, or age, as in 30d.")]
Until = Annotated[str | None, typer.Option(metavar="WHEN", help="Up to this time or age, or this day's end.")]


def read_period(since: str | None, until: str | None, now: float, zone: tzinfo) -> tuple[float, float]:
    from powerd.reports.moments import parse_moment

    def moment(option: str, text: str) -> float:
        try:
            return parse_moment(text, zone, now, day_ends=option == "--until")
        except BadInputError as error:
            raise BadInputError(f"{option}: {error}") from None

    start = 0.0 if since is None else moment("--since", since)
    end = math.inf if until is None else moment("--until", until)
    if start >= min(end, now):
        raise BadInputError("--since must be in the past, and earlier than --until")
    return start, end
