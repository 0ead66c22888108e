"""The `powerd` command. Each command is a module that imports what is slow only when it runs."""

import sys
from importlib import import_module
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from powerd.cli.context import DEFAULT_CONFIG, Invocation, Overrides
from powerd.cluster.reasons import printable
from powerd.errors import PowerdError

# Each command's module has a `typer.Typer` named `app`.
COMMANDS = {
    "demo": "demo",
    "init": "init",
    "doctor": "doctor",
    "run": "run",
    "status": "status",
    "explain": "explain",
    "report": "report",
    "wake": "wake",
    "pause": "pause",
    "resume": "resume",
    "place": "place",
    "reserve": "reserve",
    "simulate": "simulate",
    "backtest": "backtest",
    "tune": "tune",
    "import": "import_history",
    "export": "export_history",
}


class LazyCommands(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in COMMANDS:
            return None
        command = typer.main.get_command(import_module(f"powerd.cli.{COMMANDS[cmd_name]}").app)
        command.name = cmd_name
        return command


app = typer.Typer(cls=LazyCommands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def options(
    context: typer.Context,
    config: Annotated[
        Path | None, typer.Option(envvar="POWERD_CONFIG", help="The configuration.", show_default=str(DEFAULT_CONFIG))
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Saves electricity by powering idle hosts off, and back on in time."""
    context.obj = Invocation(config, tuple(overrides or ()))


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="powerd")
    except PowerdError as error:
        print("powerd:", "\n".join(map(printable, str(error).splitlines())), file=sys.stderr)
        sys.exit(error.exit_status)
