"""Watches for hosts to answer, for commands that wait without the daemon."""

import time
from collections.abc import Collection
from contextlib import suppress
from threading import Condition, Event, Thread

from powerd import plugins
from powerd.cluster.ports import Platform
from powerd.errors import PowerdError
from powerd.settings.root import Settings


class Lookout:
    """Reads some hosts of one pool, for any number of waiting threads. A platform that fails is never an error here."""

    def __init__(self, pool: Settings, names: Collection[str]) -> None:
        hosts = tuple(host for host in pool.hosts if host.name in names)
        self._pause = min(5.0, min(host.boot_time for host in hosts) / 20)
        self._platform: Platform | None = None
        self._problems = {host.name: "it has not been read" for host in hosts}
        try:
            platform = plugins.load("platforms", pool.platform)
            self._platform = platform(pool.model_copy(update={"hosts": hosts}), read_only=False)
        except (PowerdError, ImportError) as error:
            self._problems = dict.fromkeys(self._problems, str(error))
        self._looked_at = 0.0
        self._news, self._closed = Condition(), Event()
        self._thread: Thread | None = None

    @property
    def is_blind(self) -> bool:
        return self._platform is None

    def before_wake(self, host: str) -> None:
        if self._platform:
            with suppress(PowerdError):
                self._platform.before_wake(host)

    def problem(self, host: str) -> str:
        return self._problems.get(host, "")

    def answers_within(self, host: str, seconds: float) -> bool:
        """Only a look that begins after this call counts."""
        asked = self._start()
        with self._news:
            return self._news.wait_for(lambda: self._looked_at >= asked and host not in self._problems, seconds)

    def answers_now(self, host: str) -> bool:
        asked = self._start()
        with self._news:
            self._news.wait_for(lambda: self.is_blind or self._looked_at >= asked)
            return host not in self._problems

    def close(self) -> None:
        self._closed.set()

    def _start(self) -> float:
        with self._news:
            asked = time.monotonic()
            if self._platform and not self._thread:
                self._thread = Thread(target=self._watch, args=(self._platform,), daemon=True)
                self._thread.start()
        return asked

    def _watch(self, platform: Platform) -> None:
        try:
            while not self._closed.is_set():
                began, hosts = time.monotonic(), platform.observe(time.time()).hosts
                silent = (row for row in range(len(hosts)) if not hosts.readable[row])
                with self._news:
                    self._problems = {hosts.names[row]: hosts.problems.get(row, "it does not answer") for row in silent}
                    self._looked_at = began
                    self._news.notify_all()
                self._closed.wait(self._pause)
        finally:
            with self._news:
                self._platform = None
                self._news.notify_all()
            platform.disconnect()
