"""The daemon's work under one version of its settings."""

import math
import shlex
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from powerd.cluster.reasons import span
from powerd.cluster.states import OURS
from powerd.control.controller import Controller
from powerd.control.pool import Adapters
from powerd.control.tasks import ThreadRunner
from powerd.daemon.logs import log, log_events, log_tick
from powerd.daemon.systemd import report_tick
from powerd.errors import StoreError
from powerd.notify.notifier import Notifier
from powerd.settings.root import Settings
from powerd.store.client import Client
from powerd.store.database import DaemonStore

_CLOCK_JUMP_SECONDS = 10


class Leadership:
    def __init__(
        self,
        settings: Settings,
        adapters_by_pool: Mapping[str, Adapters],
        store: DaemonStore,
        nudge: Callable[[], None],
        notifier: Notifier,
    ) -> None:
        self.settings, self.store, self._adapters_by_pool = settings, store, adapters_by_pool
        self.controller = Controller(settings, adapters_by_pool, store, ThreadRunner(), nudge)
        self._notifier, self._stood_by = notifier, False
        self._clock_offset = time.time() - time.monotonic()

    def log_start(self) -> None:
        settings = self.settings
        meaning = "only logging what it would do" if settings.mode == "dry-run" else "moving VMs and switching hosts"
        log.info(
            "watching %d hosts every %g s in %s mode: %s",
            len(settings.hosts),
            settings.interval,
            settings.mode,
            meaning,
        )
        for host in settings.hosts:
            if host.sleep_obstacle:
                log.warning("%s never sleeps, since %s", host.name, host.sleep_obstacle)
        if settings.mode == "dry-run":
            with suppress(StoreError):
                _log_asleep(sorted(Client.for_settings(settings).in_mode("live").sleepers()), settings)

    def tick(self) -> None:
        # The monotonic clock stands still in a suspend, so that shows as a jump too.
        now = time.time()
        offset = now - time.monotonic()
        jump, self._clock_offset = offset - self._clock_offset, offset
        if abs(jump) > _CLOCK_JUMP_SECONDS:
            self.controller.clock_jumped(jump, now)
        led = self._sleepers() if self.controller.pools else None
        decisions = self.controller.tick(now)
        if decisions and self._stood_by:
            log.warning("taking over, as no other powerd is in charge")
        self._stood_by = not self.controller.pools
        for decision in decisions:
            log_tick(decision, name_pool=len(decisions) > 1)
        self._notifier.after_tick(self.controller, decisions, self.store, now)
        if self.controller.failing:
            return  # the watchdog is not notified, so systemd steps in if this goes on
        if not decisions:
            if led is not None:
                log.warning("no longer in charge: unless a standby takes over, no host will be woken")
                _log_asleep(led, self.settings)
            log.info("standing by: %s", self.store.standby_reason)
        status = decisions[0].sentence if decisions else f"standing by: {self.store.standby_reason}"
        report_tick(f"{self.settings.mode}: {status}", self.settings.interval)

    def end(self) -> None:
        decisions = self.controller.finish(time.time())
        for decision in decisions:
            log_events(decision, name_pool=len(decisions) > 1)
        if decisions:
            self._notifier.after_tick(self.controller, decisions, self.store, time.time())

    def warn_of_sleepers(self) -> None:
        _log_asleep(self._sleepers(), self.settings)

    def _sleepers(self) -> list[str]:
        """The hosts that may really be down because of this controller."""
        pools = self.controller.pools.values() if self.settings.mode == "live" else ()
        hosts = (pair for pool in pools for pair in zip(pool.fleet.names, pool.editor.ledger.hosts, strict=True))
        return [name for name, record in hosts if record.state in OURS and not record.maintenance]

    def disconnect(self) -> None:
        for adapters in self._adapters_by_pool.values():
            adapters.disconnect()


def _log_asleep(names: list[str], settings: Settings) -> None:
    if names:
        rescue = "Nothing else will, as rescue_after is never"
        if math.isfinite(settings.rescue_wait):
            rescue = f"Otherwise powerd-rescue.timer does, {span(settings.rescue_wait)} after the last live tick"
        log.warning(
            "left asleep: %s. Wake them with `powerd wake --all`, or one with `powerd wake %s`. %s",
            ", ".join(names),
            shlex.quote(names[0]),
            rescue,
        )
