"""Where the answers come from."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from powerd.reports.daemon import Published, read_published
from powerd.settings.root import Settings
from powerd.store.client import Client


@dataclass(frozen=True)
class Source:
    settings: Settings
    client: Client
    clock: Callable[[], float]
    demo: bool = False

    @classmethod
    def of_daemon(cls, settings: Settings) -> Self:
        return cls(settings, Client.for_settings(settings), time.time)

    @classmethod
    def of_demo(cls, settings: Settings) -> Self:
        """Shows a finished simulation as it stood at its last tick."""
        client = _Simulated.for_settings(settings)
        end = max(status.time for status in client.statuses())
        return cls(settings, client, lambda: end, demo=True)

    def published(self, now: float) -> Published:
        return read_published(self.client, self.settings, now)


class _Simulated(Client):
    def daemon_runs(self) -> bool:
        return True
