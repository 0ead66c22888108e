"""Errors that reach the user as a sentence, not as a traceback, and help with a wrong name or a missing extra."""

import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module

# The module that each extra brings, and the name that pip knows it by.
EXTRAS = {
    "dashboard": ("plotly", "plotly"),
    "libvirt": ("libvirt", "libvirt-python"),
    "notify": ("apprise", "apprise"),
    "parquet": ("pyarrow", "pyarrow"),
    "plots": ("matplotlib", "matplotlib"),
    "postgresql": ("psycopg", "psycopg[binary]"),
}


class PowerdError(Exception):
    """Something failed. The message names the cause and holds no secret."""

    exit_status = 1


class BadInputError(PowerdError):
    """A file, setting or argument is wrong."""

    exit_status = 2


class PlatformError(PowerdError):
    """A host or scheduler did not answer, or refused."""


class UnsettledMoveError(PlatformError):
    """A move failed, and where the VM is cannot be told yet. The platform's `recover` has to be called until it can."""


class VmLostError(PlatformError):
    """A live move failed, and the VM runs on neither host."""


class PowerError(PowerdError):
    """A power driver did not answer, or refused."""


class StoreError(PowerdError):
    """The database cannot be read or written."""


class AlreadyRunningError(StoreError):
    """Another daemon has the database."""


@contextmanager
def writing(path: object, kind: type[PowerdError] = BadInputError) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise kind(f"cannot write {path}: {error.strerror or error}") from error


def is_bug(error: BaseException) -> bool:
    """Whether it is a fault in powerd or a plug-in, which only its traceback can explain."""
    return not isinstance(error, PowerdError)


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """The end of an error message: the nearest valid name."""
    names = {loose_name(name): name for name in sorted(valid)}
    nearest = get_close_matches(loose_name(wrong), names, n=1, cutoff=0)
    return f"the nearest valid name is {names[nearest[0]]!r}" if nearest else "there is none to choose from"


def loose_name(name: str) -> str:
    """Without what people leave out or add: capitals, outer spaces, and the zeros that pad a number."""
    return re.sub(r"(?<!\d)0+(?=\d)", "", name.strip().lower())


def require_extra(extra: str, purpose: str, kind: type[PowerdError] = PowerdError) -> None:
    """Raises `kind` unless the extra's library can be imported. `purpose` starts the sentence: "a Parquet file"."""
    module, library = EXTRAS[extra]
    try:
        import_module(module)
    except ImportError as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == module
        cause = "" if absent else f" ({' '.join(str(error).split())})"
        first = "install libvirt-dev, pkg-config and a C compiler, then " if extra == "libvirt" else ""
        # Not `powerd[extra]`, which pip finds only in a checkout.
        command = shlex.join([sys.executable, "-m", "pip", "install", library])
        raise kind(f"{purpose} needs the {extra} extra{cause}; {first}run: {command}") from None
