"""The daemon's work under one version of its settings."""

import shlex
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from powerd.cluster.states import OURS
from powerd.control.controller import Controller
from powerd.control.journal import log, log_events, log_tick
from powerd.control.pool import Wiring
from powerd.control.runner import ThreadRunner
from powerd.control.systemd import notify
from powerd.errors import StoreError
from powerd.settings.root import Settings
from powerd.store.client import Client
from powerd.store.database import DaemonStore

_CLOCK_JUMP_SECONDS = 10


class Shift:
    def __init__(
        self, settings: Settings, wirings: Mapping[str, Wiring], store: DaemonStore, nudge: Callable[[], None]
    ) -> None:
        self.settings, self.store, self._wirings = settings, store, wirings
        self.controller = Controller(settings, wirings, store, ThreadRunner(), nudge)
        self._clock_offset = time.time() - time.monotonic()

    def announce(self) -> None:
        settings = self.settings
        meaning = "only logging what it would do" if settings.mode == "dry-run" else "moving VMs and switching hosts"
        log.info(
            "watching %d hosts every %g s in %s mode: %s",
            len(settings.hosts),
            settings.interval,
            settings.mode,
            meaning,
        )
        if settings.mode == "dry-run":
            with suppress(StoreError):
                records = Client(settings.database, "live", settings.database_login).host_records()
                _log_asleep(
                    [host.name for host in settings.hosts if host.name in records and records[host.name].state in OURS]
                )

    def tick(self) -> None:
        # The monotonic clock stands still in a suspend, so that shows as a jump too.
        now = time.time()
        offset = now - time.monotonic()
        jump, self._clock_offset = offset - self._clock_offset, offset
        if abs(jump) > _CLOCK_JUMP_SECONDS:
            self.controller.clock_jumped(jump, now)
        decisions = self.controller.tick(now)
        for decision in decisions:
            log_tick(decision, name_pool=len(decisions) > 1)
        if not decisions:
            log.info("standing by: %s", self.store.standby_reason)
        notify("WATCHDOG=1", f"STATUS={self.settings.mode}: {decisions[0].sentence if decisions else 'standing by'}")

    def end(self, leaving_hosts: bool) -> None:
        """`leaving_hosts` means that no one will look after the sleeping ones."""
        decisions = self.controller.finish(time.time())
        for decision in decisions:
            log_events(decision, name_pool=len(decisions) > 1)
        if leaving_hosts and self.settings.mode == "live":
            pools = self.controller.pools.values()
            hosts = (pair for pool in pools for pair in zip(pool.fleet.names, pool.books.ledger.hosts, strict=True))
            _log_asleep([name for name, record in hosts if record.state in OURS])

    def disconnect(self) -> None:
        for wiring in self._wirings.values():
            wiring.platform.disconnect()


def _log_asleep(names: list[str]) -> None:
    if names:
        log.warning(
            "left asleep: %s. Wake them with `powerd wake --all`, or one with `powerd wake %s`",
            ", ".join(names),
            shlex.quote(names[0]),
        )
