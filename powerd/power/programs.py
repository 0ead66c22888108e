"""Runs the programs that drivers depend on."""

import os
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from powerd.errors import PowerError
from powerd.power.errors import TransientError

_WENT_DOWN = re.compile(r"Connection to \S+ closed by remote host|Timeout, server \S+ not responding")


@dataclass(frozen=True)
class Finished:
    status: int
    output: str
    errors: str

    @property
    def lines(self) -> list[str]:
        """What it said about its failure. Never empty."""
        lines = map(str.strip, (self.errors.strip() or self.output).splitlines())
        return list(filter(None, lines)) or [f"exit status {self.status}"]

    @property
    def complaint(self) -> str:
        """The last thing that it said."""
        return self.lines[-1]

    @property
    def last_words(self) -> str:
        """The very last line is often only advice, or about tidying up."""
        return "; ".join(self.lines[-4:])

    @property
    def lost_its_host(self) -> bool:
        """SSH had logged in, and then the host went away: a shutdown may well end so."""
        return bool(_WENT_DOWN.search(self.errors))


def run_program(arguments: Sequence[str], timeout: float, variables: Mapping[str, str], given: str = "") -> Finished:
    """No shell and no terminal. After `timeout` the program is killed, with its children. `given` is its input."""
    # With NOTIFY_SOCKET, systemctl and its kin would report to systemd in the daemon's name.
    inherited = {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
    try:
        process = subprocess.Popen(
            arguments,
            stdin=subprocess.PIPE if given else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=inherited | dict(variables),
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        raise PowerError(f"cannot run {arguments[0]}: {error.strerror}") from None
    except ValueError:
        raise PowerError(f"cannot run {arguments[0]!r}: an argument holds a NUL character") from None
    with process:
        try:
            output, errors = process.communicate(given or None, timeout)
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise TransientError(f"{arguments[0]} did not finish within {timeout:g} s") from None
    return Finished(process.returncode, output, errors)
