"""Runs Slurm's commands. Pools and threads that ask the same question at the same time share one answer."""

import os
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from threading import Lock
from typing import Any, TypeVar

from powerd.errors import PlatformError
from powerd.platforms.slurm.settings import SlurmSettings
from powerd.settings.root import Settings

Answer = TypeVar("Answer")

# Control characters, because reasons and constraints may hold any printable one.
_FIELD_END, _ROW_END = "\x1f", "\x1e"
_MOST_COMPLAINTS = 6
_NOTHING = frozenset({"(null)", "N/A"})
# An operator's own defaults for these commands would hide jobs or nodes.
_PREFERENCES = ("SQUEUE_", "SINFO_", "SCONTROL_", "SLURM_CLUSTERS")


@dataclass
class _Shared:
    lock: Lock = field(default_factory=Lock)
    asked_at: float = float("-inf")
    answer: Any = None


class Slurm:
    """One cluster. Deadlines and other moments are on the monotonic clock."""

    def __init__(self, settings: SlurmSettings) -> None:
        self.settings = settings
        self._shared: dict[Callable[..., Any], _Shared] = {}
        self.changed_at = float("-inf")
        """When this process last updated a node."""

    def ask(self, question: Callable[["Slurm", float], Answer], since: float, deadline: float) -> Answer:
        """The answer to `question`, from a command that began no earlier than `since`. Failures are shared too."""
        shared = self._shared.setdefault(question, _Shared())
        if not shared.lock.acquire(timeout=max(0.0, deadline - time.monotonic())):
            raise PlatformError("Slurm did not answer in time")
        try:
            if shared.asked_at < since:
                asked_at = time.monotonic()
                try:
                    shared.answer = question(self, deadline)
                except (ValueError, LookupError) as error:
                    shared.answer = PlatformError(f"Slurm's answer was not understood: {error}")
                except PlatformError as error:
                    shared.answer, asked_at = error, time.monotonic()
                shared.asked_at = asked_at
            answer: Answer = shared.answer
        finally:
            shared.lock.release()
        if isinstance(answer, PlatformError):
            raise PlatformError(str(answer))
        return answer

    def forget(self, question: Callable[..., Any]) -> None:
        self._shared.pop(question, None)

    def update(self, node: str, state: str | None, deadline: float, reason: str | None = None) -> None:
        changes = {"NodeName": node, "State": state, "Reason": reason}
        words = [f"{key}={value}" for key, value in changes.items() if value]
        try:
            self.run(["scontrol", "update", *words], deadline)
        finally:
            self.changed_at = time.monotonic()

    def table(self, command: Sequence[str], fields: Sequence[str], deadline: float) -> Iterator[dict[str, str]]:
        """The rows of sinfo or squeue. Their text is stable across releases, and their JSON is not."""
        layout = f":{_FIELD_END},".join(fields) + f":{_ROW_END}"
        for row in self.run([*command, "--all", "--noheader", f"--Format={layout}"], deadline).split(_ROW_END)[:-1]:
            values = ["" if text in _NOTHING else text for text in row.strip("\n ").split(_FIELD_END)]
            yield dict(zip(fields, values, strict=True))

    def run(self, command: Sequence[str], deadline: float) -> str:
        name, folder = command[0], self.settings.bin_folder
        environment = {key: value for key, value in os.environ.items() if not key.startswith(_PREFERENCES)}
        environment |= {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}
        if conf := self.settings.conf:
            environment["SLURM_CONF"] = str(conf)
            if not os.path.exists(conf):  # noqa: PTH110 (Slurm would retry for a minute)
                raise PlatformError(f"slurm.conf names {conf}, which does not exist")
        try:
            done = subprocess.run(
                [folder / name if folder else name, *command[1:]],
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=max(0.0, deadline - time.monotonic()),
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise PlatformError(f"{name} got no answer from slurmctld in time") from None
        except OSError as error:
            fix = "install Slurm's client commands, or set slurm.bin_folder"
            raise PlatformError(f"cannot run {name}: {error.strerror}; {fix}") from error
        if done.returncode:
            said = (done.stderr.strip() or done.stdout.strip() or f"status {done.returncode}").splitlines()
            # Its last line is a summary, such as "Protocol authentication error", with the cause above it.
            raise PlatformError(f"{name} failed: {'; '.join(list(dict.fromkeys(said))[-_MOST_COMPLAINTS:])}")
        return done.stdout


_one_for_each_cluster = cache(Slurm)


def slurm_for(settings: Settings) -> Slurm:
    return _one_for_each_cluster(settings.section(SlurmSettings))
