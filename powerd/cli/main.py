"""The `powerd` command. Each command imports what is slow only when it runs."""

import atexit
import gc
import os
import sys
from collections import Counter
from collections.abc import Callable
from functools import wraps
from io import TextIOWrapper
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand, TyperGroup

from powerd.cli.options import DEFAULT_CONFIG, Invocation
from powerd.cluster.reasons import printable
from powerd.errors import BadInputError, PowerdError, suggest

# The module and function of each command.
COMMANDS = {
    "demo": "demo:demo",
    "init": "init:init",
    "doctor": "doctor:doctor",
    "run": "run:run",
    "status": "status:status",
    "explain": "explain:explain",
    "report": "report:report",
    "wake": "wake:wake",
    "drain": "drain:drain",
    "pause": "pause:pause",
    "resume": "pause:resume",
    "place": "place:place",
    "reserve": "reserve:reserve",
    "simulate": "simulate:simulate",
    "backtest": "backtest:backtest",
    "tune": "tune:tune",
    "import": "history:import_history",
    "export": "history:export_history",
}
# These reach hosts and BMCs, so they need the service's keys and passwords. Root's own may differ.
_AS_THE_SERVICE = ("doctor", "run", "wake", "drain", "resume", "place")


def _choose_config(context: typer.Context, config: Path | None) -> None:
    invocation, source = context.ensure_object(Invocation), context.find_root().get_parameter_source("config")
    if config and invocation.config and source and source.name == "COMMANDLINE":
        context.fail("--config is given more than once; give it once")
    invocation.config = config or invocation.config


def _add_overrides(context: typer.Context, overrides: list[str] | None) -> None:
    """A script may give its own settings first, and then its caller's."""
    invocation = context.ensure_object(Invocation)
    for override in overrides or ():
        key = _key_of(override)
        if any(earlier != override and _key_of(earlier).startswith(key) for earlier in invocation.overrides):
            from powerd.cli.output import print_aside

            print_aside(f"--set {key[:-1][:80]} takes the place of an earlier --set")
        invocation.overrides += (override,)


def _key_of(override: str) -> str:
    from powerd.settings.yaml_reader import folded

    return "".join(f"{folded(part)}." for part in override.partition("=")[0].strip().split("."))


def _refuse_repeats(command: Any, context: Any, arguments: list[str]) -> None:
    """Of an option that takes one value, the parser would keep only the last. One that takes a list adds them up."""
    for option, count in Counter(command.make_parser(context).parse_args(list(arguments))[2]).items():
        if count > 1 and not option.multiple and (option.secondary_opts or not option.is_flag):
            context.fail(
                f"{' or '.join([option.opts[0], *option.secondary_opts])} is given more than once; give it once"
            )


class StrictCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _refuse_repeats(self, ctx, args)
        return super().parse_args(ctx, args)


Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Override a setting, as in policy.risk=2.",
        callback=_add_overrides,
        expose_value=False,
    ),
]


def _shared_options(
    overrides: Overrides = None,
    config: Annotated[
        Path | None, typer.Option(help="The configuration.", callback=_choose_config, expose_value=False)
    ] = None,
) -> None:
    """Every command gets these, since people type them after its name as often as before it."""


def _as_command(function: Callable[..., None]) -> Any:
    single = typer.Typer(add_completion=False)
    single.command(cls=StrictCommand)(function)
    return typer.main.get_command(single)


def _as_the_service(function: Callable[..., None]) -> Callable[..., None]:
    @wraps(function)
    def command(context: typer.Context, **arguments: Any) -> None:
        from powerd.daemon import sandbox

        config = context.obj.config or DEFAULT_CONFIG
        # A daemon that some other unit starts must stay in that unit, which watches it.
        stays = sandbox.is_inside() or (context.info_name == "run" and "INVOCATION_ID" in os.environ)
        service = None if stays or os.environ.get("POWERD_SANDBOX") == "no" else sandbox.InstalledService.find()
        if service and service.should_run(config) and config.exists():
            try:
                status = service.run_powerd(sys.argv[1:], config)
                if status == PowerdError.exit_status and context.info_name == "wake":
                    print("powerd: to try with root's rights, put POWERD_SANDBOX=no before it", file=sys.stderr)
                sys.exit(status)
            except PowerdError as error:  # a wake must still be tried
                print(f"powerd: going on as root: {printable(str(error))}", file=sys.stderr)
        function(context, **arguments)

    return command


def _hide_flag_types(parameters: list[Any]) -> list[Any]:
    """Typer's help would put `<bool>` after each flag, as if it took a value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


class LazyCommands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _refuse_repeats(self, ctx, args)
        return super().parse_args(ctx, args)

    def get_params(self, ctx: Any) -> list[Any]:
        return _hide_flag_types(super().get_params(ctx))

    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in COMMANDS:
            return None
        function = resolve_name(f"powerd.cli.{COMMANDS[cmd_name]}")
        command = _as_command(_as_the_service(function) if cmd_name in _AS_THE_SERVICE else function)
        command.name = cmd_name
        command.params += _as_command(_shared_options).params
        _hide_flag_types(command.get_params(ctx))
        return command

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] not in COMMANDS:
            ctx.fail(f"there is no command {args[0]!r}; {suggest(args[0], COMMANDS)}")
        return super().resolve_command(ctx, args)


app = typer.Typer(cls=LazyCommands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("powerd", version("powerd"))
        raise typer.Exit


@app.callback()
def options(
    context: typer.Context,
    config: Annotated[
        Path | None, typer.Option(envvar="POWERD_CONFIG", help="The configuration.", show_default=str(DEFAULT_CONFIG))
    ] = None,
    overrides: Overrides = None,
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Saves electricity by powering idle hosts off, and back on in time."""
    _choose_config(context, config)


def main() -> None:
    # The matrices are small, and threads that spin beside them only waste CPU.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Collecting garbage at exit would take a fifth of a short command's time, and no file or lock waits for it.
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            app(prog_name="powerd")
        finally:
            _flush_output()
    except BrokenPipeError:
        sys.exit(1)
    except OSError as error:
        _fail(BadInputError(f"{error.filename}: {error.strerror}") if error.filename else PowerdError(error))
    except PowerdError as error:
        _fail(error)


def _flush_output() -> None:
    """Left to Python's exit, a closed pipe or a full disk would print an ignored exception."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _fail(error: PowerdError) -> NoReturn:
    print("powerd:", "\n".join(map(printable, str(error).splitlines())), file=sys.stderr)
    sys.exit(error.exit_status)
