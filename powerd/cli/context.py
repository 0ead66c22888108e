"""The options that all commands share."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from powerd.errors import BadInputError

if TYPE_CHECKING:
    from powerd.settings.root import Settings

T = TypeVar("T")

DEFAULT_CONFIG = Path("/etc/powerd/config.yaml")

Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, as in policy.risk=2.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@dataclass(frozen=True)
class Invocation:
    """`typer.Context.obj` of every command."""

    config: Path | None
    overrides: tuple[str, ...]


def cluster_settings(context: typer.Context, overrides: list[str] | None) -> "Settings":
    """For commands about the real cluster, which need a configuration file."""
    return _load(context.obj.config or DEFAULT_CONFIG, context, overrides)


def optional_settings(context: typer.Context, overrides: list[str] | None) -> "Settings":
    """For commands that work on defaults unless a file is named."""
    return _load(context.obj.config, context, overrides)


def settings_for_replay(context: typer.Context, overrides: list[str] | None, fleet: Path | None) -> "Settings":
    """Without a fleet the hosts are the configured ones, so the usual file counts if there is one."""
    return (cluster_settings if not fleet and DEFAULT_CONFIG.exists() else optional_settings)(context, overrides)


def _load(path: Path | None, context: typer.Context, overrides: list[str] | None) -> "Settings":
    from powerd.settings.loading import load_settings

    return load_settings(path, [*context.obj.overrides, *(overrides or ())])


def parse_option(option: str, parse: Callable[[str], T], text: str) -> T:
    """`parse` raises ValueError, which becomes an error that names the option."""
    try:
        return parse(text)
    except ValueError as error:
        raise BadInputError(f"{option}: {error}") from None
