"""The options of commands that work on one pool's history."""

from typing import Annotated

import typer

Pool = Annotated[str | None, typer.Option(metavar="NAME", help="The pool, if there are several.")]
Since = Annotated[str | None, typer.Option(metavar="WHEN", help="From this time, as in 2024-01-31, or age, as in 30d.")]
Until = Annotated[str | None, typer.Option(metavar="WHEN", help="Up to this time or age.")]
