"""Finds room for a new VM on the real cluster, and holds it. It acts in either mode, with or without the daemon."""

import fcntl
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from powerd.admin.live_state import read_live_state
from powerd.admin.wake import WakeResult, request_wakes, wake_hosts
from powerd.cluster.fleet import Fleet
from powerd.cluster.ledger import Ledger
from powerd.cluster.outlook import Outlook
from powerd.cluster.ports import Capabilities, Platform
from powerd.cluster.records import Request
from powerd.cluster.situation import Situation
from powerd.cluster.snapshot import Snapshot
from powerd.cluster.states import HostRecord, HostState
from powerd.control.last_known_state import complete
from powerd.control.ledger_editor import LedgerEditor
from powerd.control.pool import Adapters, real_adapters
from powerd.control.recorder import CHECKPOINT_STEPS, load_checkpoints
from powerd.errors import PowerdError, StoreError
from powerd.forecast.demand import DemandForecaster
from powerd.forecast.vm_tracker import VmTracker
from powerd.placement.layout import Guest, new_guest
from powerd.platforms.readings import UNINSPECTED
from powerd.policy.eligibility import with_pins
from powerd.policy.initial_placement import PlacementAdvice, advise, already_kept
from powerd.policy.plan_builder import load_plugins
from powerd.settings.root import Settings
from powerd.store.client import Client

HOLD_SECONDS = 300.0
_MEASURING_SECONDS = 1.0


@dataclass(frozen=True)
class NewVm:
    vcpus: int
    memory_mib: float
    name: str
    huge_pages: bool
    profile: str | None


@dataclass(frozen=True)
class PlacementResult:
    situation: Situation
    guest: Guest
    advice: PlacementAdvice

    @property
    def host(self) -> int | None:
        """Where the VM should start, if need be after a wake."""
        if self.advice.to_wake is not None:
            return self.advice.to_wake
        return next((entry.host for entry in self.advice.ranking.ranked), None)


def find_room(settings: Settings, pool: str, wanted: NewVm) -> PlacementResult:
    own = settings.for_pool(pool)
    plugins, situation = load_plugins(own), read_situation(settings, pool, real_adapters(own, read_only=True))
    guest = new_guest(situation, wanted.vcpus, wanted.memory_mib, name=wanted.name, huge=wanted.huge_pages)
    return PlacementResult(situation, guest, advise(situation, plugins, guest))


def take_room(
    settings: Settings, pool: str, wanted: NewVm, config: Path, tell: Callable[[str], None]
) -> tuple[PlacementResult, float | None]:
    """Returns once the chosen host answers, with the time until which the room is held, if it could be."""
    with _one_at_a_time(config):
        found = find_room(settings, pool, wanted)
        if (host := found.host) is None:
            return found, None
        waking = found.advice.to_wake is not None
        now = time.time()
        until = now + HOLD_SECONDS + waking * float(found.situation.boot_seconds[host])
        held = _hold(settings, found, wanted, (now, until), tell)
    if waking:
        _wake(settings, found, host, tell)
        if held and (now := time.time()) > until - HOLD_SECONDS / 2:  # the boot was slow
            start, until = max(until, now), now + HOLD_SECONDS
            held = _hold(settings, found, wanted, (start, until), tell)
    return found, until if held else None


def read_whole(platform: Platform) -> Snapshot:
    """One read may be too short to inspect every VM of a large pool."""
    before = math.inf
    while True:
        snapshot = platform.observe(time.time())
        left = sum(reason is UNINSPECTED for reason in snapshot.vms.blockers.values())
        if not 0 < left < before:
            return snapshot
        before = left


def read_situation(settings: Settings, pool: str, adapters: Adapters, whole: bool = False) -> Situation:
    """Its outlook has the VMs' statistics, and no forecast of demand."""
    own, now = settings.for_pool(pool), time.time()
    fleet, tracker = Fleet(own.hosts), VmTracker(own)
    editor = LedgerEditor(Ledger((HostRecord(),) * len(fleet.names)))
    with suppress(StoreError):  # the hosts alone still give a useful answer
        # The shadow says nothing of real hosts, but what dry-run learnt about VMs and hardware is real.
        editor.ledger = read_live_state(own, now, pool).ledger
        load_checkpoints({"vms": tracker, **adapters.memories}, pool, Client.for_settings(settings).checkpoint)
    try:
        snapshot = read_whole(adapters.platform) if whole else adapters.platform.observe(now)
        if not snapshot.measured:
            time.sleep(_MEASURING_SECONDS)
            snapshot = adapters.platform.observe(time.time())
    finally:
        adapters.platform.disconnect()
    leaving = (HostState.DRAINING, HostState.STOPPING, HostState.STUCK)
    for row in np.flatnonzero(snapshot.hosts.readable).tolist():
        record = editor.host(row)
        if record.state not in leaving and record.services <= snapshot.hosts.services[row]:
            editor.write(row, replace(record, state=HostState.ON))
    editor.amend(holds=tuple(hold for hold in editor.ledger.holds if hold.end > now))
    ledger = editor.ledger
    snapshot = with_pins(complete(snapshot, ledger, {}), own.placement.pinned)
    boot_seconds = ledger.boot_seconds(fleet.boot_seconds)
    demand = DemandForecaster(own, float(boot_seconds.max())).outlook()
    counters = {}
    if own.placement.interference:
        from powerd.platforms.influx import CounterReader

        counters = dict(CounterReader(own).read(now))
    long_off = tracker.long_off(snapshot, CHECKPOINT_STEPS * own.forecast.step)
    outlook = Outlook(demand, tracker.usage(snapshot.vms), ledger.holds, counters, long_off)
    can = Capabilities.of(adapters.platform)
    migrates = own.policy.migrate and can.migrates
    return Situation(snapshot, outlook, ledger, own, fleet, boot_seconds, migrates, is_batch=can.batch)


@contextmanager
def _one_at_a_time(config: Path) -> Iterator[None]:
    """Commands started side by side must see one another's holds. Whoever can run one can lock its configuration."""
    descriptor = os.open(config, os.O_RDONLY | os.O_NONBLOCK)
    try:
        with suppress(OSError):  # NFS locks only files that are open for writing
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _hold(
    settings: Settings, found: PlacementResult, wanted: NewVm, span: tuple[float, float], tell: Callable[[str], None]
) -> bool:
    assert found.host is not None
    name = found.situation.fleet.names[found.host]
    # A hold of no memory would not hold its cores and profile either.
    mib = max(1.0, wanted.memory_mib - already_kept(found.situation, found.guest, found.host))
    facts = {"cores": float(found.guest.mean[0]), "memory_mib": mib, "huge": float(wanted.huge_pages)}
    try:
        client = Client.for_settings(settings).in_mode("live")
        client.add_request(Request("hold_room", span[0], name, span[1], facts, profile=wanted.profile))
        if found.advice.to_wake is not None:
            request_wakes(settings, [name], span[1])
    except StoreError as error:
        tell(f"the room on {name} is not held, so start the VM at once: {error}")
        return False
    return True


def _wake(settings: Settings, found: PlacementResult, host: int, tell: Callable[[str], None]) -> None:
    names = found.situation.fleet.names

    def pass_on(progress: WakeResult) -> None:
        if progress.outcome != "failed":
            tell(f"{progress.host}: {progress.outcome}")

    tell(f"no running host has room; waiting for {names[host]}")
    records = dict(zip(names, found.situation.ledger.hosts, strict=True))
    (result,) = wake_hosts(settings, [names[host]], records, wait=True, tell=pass_on)
    if result.outcome == "failed":
        raise PowerdError(f"{result.host} could not be woken: {result.detail}")
