import os
import pwd
import shlex
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from inspect import Parameter, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from powerd import plugins
from powerd.cli.options import DEFAULT_CONFIG, Decimal
from powerd.cli.output import print_aside, print_lines, print_read_as, writable
from powerd.cluster.reasons import counted, printable, some_names
from powerd.errors import BadInputError
from powerd.platforms.setup import Draft, Setup

if TYPE_CHECKING:
    from powerd.settings.root import Settings

_QUESTION = """\
powerd saves most by live-migrating VMs off hosts, which it then powers off. Terraform, Ansible and
per-host backups may expect VMs to stay put. Without moves, only hosts that are already empty sleep.
May powerd move VMs?"""


def _setups() -> dict[str, type[Setup]]:
    found = {}
    for name in plugins.names("platform_setup"):
        with suppress(Exception):  # a broken plug-in must not take `--help` with it; choosing its platform shows why
            found[name] = plugins.load("platform_setup", name)
    return found


def _with_platform_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of each platform's `Setup`, in place of `**options`."""
    own = [parameter for parameter in signature(command).parameters.values() if parameter.name != "options"]
    fields = {name: field for setup in _setups().values() for name, field in signature(setup).parameters.items()}
    added = [field.replace(kind=Parameter.KEYWORD_ONLY) for field in fields.values()]
    command.__signature__ = signature(command).replace(parameters=own + added)  # type: ignore[attr-defined]
    return command


@_with_platform_options
def init(
    context: typer.Context,
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="[URI_OR_FILE]...", help="The hosts' URIs, a file of them, or a sheet of hosts."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Where to write; - prints.", show_default="the file of --config"),
    ] = None,
    migrate: Annotated[
        bool | None,
        typer.Option("--migrate/--no-migrate", help="Whether VMs may be moved.", show_default="ask, or else yes"),
    ] = None,
    bmc: Annotated[str | None, typer.Option(help="For hosts that have no BMC address, as in {name}-bmc.")] = None,
    driver: Annotated[str, typer.Option(help="How to talk to the BMCs: ipmi or redfish.")] = "ipmi",
    username: Annotated[str, typer.Option(help="The account on the BMCs.")] = "powerd",
    password_file: Annotated[
        Path | None, typer.Option(help="Holds its password.", show_default="bmc-password, beside the configuration")
    ] = None,
    password_stdin: Annotated[
        bool, typer.Option("--password-stdin", help="Read missing passwords from standard input, one a line.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing file, and keep it as FILE.bak.")] = False,
    decimal: Decimal = None,
    **options: Any,
) -> None:
    """Write a first configuration, and set up its logins. Without hosts: add the logins that an existing one lacks."""
    from powerd.files.host_lists import read_hosts
    from powerd.settings.loading import load_settings
    from powerd.settings.starter import starter_text

    if driver.lower() not in (bmc_drivers := sorted(set(plugins.names("power")) - {"wol", "proxmox", "command"})):
        raise BadInputError(f"--driver must be {' or '.join(bmc_drivers)}; hosts without a BMC are set up in the file")
    path: Path = output or context.obj.config or DEFAULT_CONFIG
    printing = str(path) == "-"
    draft = Draft(path.absolute().parent, _service_account(path), password_stdin)
    chosen = [f"platform={name}" for name in plugins.names("platform_setup") if options.get(name)]
    if not sources and not chosen:
        if not path.exists():
            raise BadInputError(f"there is no {path} yet, so name the hosts; see `powerd init --help`")
        settings = load_settings(path, context.obj.overrides)
        _ask_for_passwords(draft, settings)
        draft.write_files()
        print_lines([f"Left {path} as it is. Next:", *_next_steps(path, draft, settings, options)])
        return
    if not printing and path.exists() and not (force and path.is_file()):
        raise BadInputError(f"{path} exists; name another file with --output, or replace it with --force")
    listed = read_hosts(sources or [], decimal)
    draft.hosts = listed.entries
    changes = [*chosen, *context.obj.overrides]
    setup = _setup(_platform(changes), options)
    setup.complete(draft)
    login = {"username": username, "password_file": str(password_file.absolute() if password_file else "bmc-password")}
    for host, _, _ in draft.hosts:
        _add_power(host, {"driver": driver} | ({"address": bmc} if bmc else {}) | login)
        if host["name"] in draft.switches:
            host.setdefault("power", draft.switches[host["name"]])
    settings = _settings(draft, changes)
    if setup.migrates:
        if migrate is None and "migrate" not in settings.policy.model_fields_set:
            migrate = draft.confirm(_QUESTION, settings.policy.migrate)
        overcommit = f"placement.memory_overcommit={settings.placement.memory_overcommit}"
        settings = _settings(draft, [*changes, overcommit, *([] if migrate is None else [f"policy.migrate={migrate}"])])
    for read_as in listed.read_as:
        print_read_as(read_as)
    for note in listed.notes:
        print_aside(note)
    if printing:
        sys.stdout.buffer.write(starter_text(settings).encode())
        return
    _ask_for_passwords(draft, settings)
    _write(path, starter_text(settings), draft, [Path(source) for source in sources or () if "://" not in source])
    print_lines([f"Wrote {path}: {counted(len(settings.hosts), 'host')}, in {settings.mode} mode."])
    print_lines(["Next:", *_next_steps(path, draft, settings, options)])


def _service_account(path: Path) -> pwd.struct_passwd | None:
    from powerd.daemon.sandbox import InstalledService

    with suppress(KeyError):
        if os.geteuid() == 0 and path.absolute() == DEFAULT_CONFIG:
            service = InstalledService.find()
            return pwd.getpwnam(service.user if service else "powerd")
    return None


def _platform(changes: list[str]) -> str:
    from powerd.settings.loading import load_settings

    return load_settings(None, [change for change in changes if change.lower().startswith("platform")]).platform


def _setup(platform: str, options: dict[str, Any]) -> Setup:
    kind = plugins.load("platform_setup", platform) if platform in plugins.names("platform_setup") else Setup
    return kind(**{name: options[name] for name in signature(kind).parameters})


def _settings(draft: Draft, changes: list[str]) -> "Settings":
    from powerd.settings.loading import settings_from
    from powerd.settings.starter import starter_tree

    return settings_from(starter_tree(draft.hosts, draft.sections), Path(), changes)


def _add_power(host: dict[str, Any], usual_power: dict[str, str]) -> None:
    own = host.pop("power", {})
    power = own if own.get("driver") == "wol" else usual_power | own
    if {"password_env", "password_credential"} & own.keys() and "password_file" not in own:
        del power["password_file"]
    if "address" in power or own.get("driver") == "wol":
        host["power"] = power


def _password_files(draft: Draft, settings: "Settings") -> list[Path]:
    """Those of the BMCs that are still missing."""
    files = (getattr(host.power, "password_file", None) for host in settings.hosts)
    return [draft.folder / file for file in dict.fromkeys(files) if file and not (draft.folder / file).exists()]


def _ask_for_passwords(draft: Draft, settings: "Settings") -> None:
    for file in _password_files(draft, settings):
        draft.secret(file, f"the BMC password, to be kept in {file}")


def _write(path: Path, text: str, draft: Draft, inputs: list[Path]) -> None:
    try:
        if draft.service:
            os.umask(0o022)  # root's own may keep the service out
        path.parent.mkdir(parents=True, exist_ok=True)
        writable(path, *inputs)
        draft.write_files()
        if path.exists():
            names = (f"{path.name}.bak{number or ''}" for number in range(sys.maxsize))
            backup = next(other for other in map(path.with_name, names) if not other.exists())
            print(f"Kept the old file as {printable(str(shutil.copy2(path, backup)))}.")
        path.write_text(text, "utf-8")
    except OSError as error:
        fix = "name another file with --output"
        raise BadInputError(f"cannot write {error.filename or path}: {error.strerror}; {fix}") from None


def _next_steps(path: Path, draft: Draft, settings: "Settings", options: dict[str, Any]) -> list[str]:
    platforms = dict.fromkeys(settings.for_pool(pool).platform for pool in settings.pool_names)
    missing = [str(file) for file in _password_files(draft, settings)]
    unmanaged = [host.name for host in settings.hosts if host.power is None and not host.always_on]
    command = "powerd" if path == DEFAULT_CONFIG else f"powerd --config {shlex.quote(str(path))}"
    steps = [
        *(step for platform in platforms for step in _setup(platform, options).grant_access(draft, settings)),
        missing and f"give the BMC password, for {some_names(missing)}: {command} init",
        unmanaged and f"add a `power` section for {some_names(unmanaged)}; a host without one never sleeps",
        f"check it: {command} doctor",
        "start it: systemctl enable --now powerd" if draft.service else f"watch it: {command} run",
    ]
    return [line for step in steps if step for line in f"  - {step}".splitlines()]
