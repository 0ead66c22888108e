"""Where slow work runs, so that the tick never waits for a boot, a migration or a fit."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

T = TypeVar("T")

_CONCURRENT_CHORES = 32


class Runner(Protocol):
    def start(self, work: Callable[[], None], chore: bool) -> None:
        """A chore, such as polling a BMC, may wait for other chores. Nothing else ever waits."""

    def gather(self, reads: Sequence[Callable[[], T]]) -> list[T]:
        """Runs calls that keep their own deadlines side by side."""


class InlineRunner:
    """For simulations, where nothing takes real time."""

    def start(self, work: Callable[[], None], chore: bool) -> None:
        work()

    def gather(self, reads: Sequence[Callable[[], T]]) -> list[T]:
        return [read() for read in reads]


class ThreadRunner:
    """A daemon thread for each piece of work, so that one that hangs holds up neither the others nor an exit."""

    def __init__(self) -> None:
        self._chores = threading.Semaphore(_CONCURRENT_CHORES)

    def start(self, work: Callable[[], None], chore: bool) -> None:
        threading.Thread(target=self._in_turn if chore else _call, args=(work,), daemon=True).start()

    def _in_turn(self, work: Callable[[], None]) -> None:
        with self._chores:
            work()

    def gather(self, reads: Sequence[Callable[[], T]]) -> list[T]:
        if len(reads) < 2:
            return [read() for read in reads]
        with ThreadPoolExecutor(len(reads)) as threads:
            return list(threads.map(_call, reads))


def _call(work: Callable[[], T]) -> T:
    return work()
