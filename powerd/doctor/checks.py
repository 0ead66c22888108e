"""Checks the configuration against the real cluster. It changes nothing."""

import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from threading import Semaphore

from powerd.admin.live_state import read_live_state
from powerd.admin.place import read_whole
from powerd.cluster.ports import Capabilities, Finding, Platform, PowerDriver
from powerd.cluster.reasons import counted, some_names
from powerd.cluster.snapshot import Snapshot
from powerd.cluster.states import OURS, HostRecord, Power
from powerd.cluster.status import Survey
from powerd.control.last_known_state import with_standbys
from powerd.control.pool import Adapters, real_adapters
from powerd.control.recorder import load_checkpoints
from powerd.control.status import inventory, platform_floor
from powerd.control.switch_proof import UNPROVED_CUT, Ownership, SwitchProofs, how_to_prove, shutdown_path
from powerd.doctor.migration import check_migration, check_pins, check_sleep
from powerd.doctor.receivers import check_receivers
from powerd.errors import PlatformError, PowerdError, StoreError, is_bug
from powerd.platforms.polling import in_background
from powerd.policy.eligibility import with_pins
from powerd.policy.plan_builder import load_plugins
from powerd.reports.savings import stored_fits
from powerd.settings.hosts import GUESSED_WATTS, HostSettings
from powerd.settings.root import Settings
from powerd.store.address import Address
from powerd.store.client import Client

_BMCS_AT_ONCE = 64


@dataclass(frozen=True)
class Examination:
    findings: list[Finding]
    can_sleep: dict[str, int]
    """By pool, the most hosts that could be asleep at once."""
    unproved_hosts: list[str]
    """Those that stay on until their switch is proved to be their own."""
    conclusions: list[Finding] = field(default_factory=list)
    """The findings that say how many hosts can sleep, and what would allow more."""


@dataclass(frozen=True)
class _Switch:
    """What a host's power driver said."""

    power: Power | None = None
    problem: str = ""


def examine(settings: Settings) -> Examination:
    findings, can_sleep = [*_check_configuration(settings), *check_receivers(settings, send_test=False)], {}
    try:
        _, records, controllers = read_live_state(settings, time.time())
        findings += _check_database(settings)
        findings += _check_watts(settings)
    except StoreError as error:
        records, controllers = {}, frozenset()
        findings.append(Finding("failure", "database", str(error), "check `database`, and run doctor as root"))
    pools, adapters_by_pool = {name: settings.for_pool(name) for name in settings.pool_names}, {}
    for name, pool in pools.items():
        try:
            load_plugins(pool)
            adapters_by_pool[name] = recalled_adapters(pool, name)
        except PowerdError as error:
            findings.append(Finding("failure", f"pool {name}", str(error), "install it, or change the configuration"))
    proofs = SwitchProofs(adapters.platform for adapters in adapters_by_pool.values())
    drivers = {host: driver for adapters in adapters_by_pool.values() for host, driver in adapters.drivers.items()}
    asked = in_background(partial(ask_switches, drivers, proofs))
    reads = {name: in_background(partial(read_whole, adapters.platform)) for name, adapters in adapters_by_pool.items()}
    snapshots = {name: read.result() for name, read in reads.items()}
    switches = asked.result()
    evidence, conclusions = proofs.evidence(), []
    owners = {host.name: evidence.ownership(host, records.get(host.name, HostRecord())) for host in settings.hosts}
    for name, adapters in adapters_by_pool.items():
        pool, platform, can = pools[name], adapters.platform, Capabilities.of(adapters.platform)
        snapshot = with_pins(with_standbys(snapshots[name], controllers), pool.placement.pinned)
        unfit = _check_hosts(findings, pool, platform, snapshot, switches, records, owners)
        if can.has_checks:
            findings += platform.checks(snapshot)
        platform.disconnect()
        stuck = check_migration(findings, name, pool, snapshot, can.advice) if can.migrates else set()
        can_sleep[name], conclusion = check_sleep(findings, name, pool, snapshot, unfit, stuck, can.advice)
        conclusions.append(conclusion)
    findings += check_pins(settings.placement.pinned, snapshots.values())
    may_sleep = (host.name for host in settings.hosts if host.name in drivers and not host.always_on)
    unproved = [name for name in may_sleep if owners[name].doubt and not switches[name].problem]
    return Examination([*findings, *conclusions], can_sleep, unproved, conclusions)


def recalled_adapters(pool: Settings, name: str) -> Adapters:
    """Read-only, and knowing what the daemon remembers of sleeping hosts."""
    adapters = real_adapters(pool, read_only=True)
    with suppress(StoreError):
        load_checkpoints(adapters.memories, name, Client.for_settings(pool).checkpoint)
    return adapters


def survey(pool: Settings, name: str, row_seconds: float) -> Survey:
    """Switches are left out, so that an estimate can come before they are set up."""
    pool = pool.with_hosts(host.model_copy(update={"power": None}) for host in pool.hosts)
    platform = recalled_adapters(pool, name).platform
    snapshot = read_whole(platform)
    platform.disconnect()
    hosts = snapshot.hosts
    if not hosts.readable.any():
        raise PlatformError(hosts.problems[0])
    figures = zip(hosts.names, hosts.cores.tolist(), (hosts.memory_mib + hosts.huge_mib).tolist(), strict=True)
    sizes = {host: (cores, mib) for host, cores, mib in figures if cores}
    tied = tuple(vm for vm in inventory(snapshot) if vm.stays)
    return Survey(snapshot.time, sizes, platform_floor(hosts), tied, row_seconds)


def _check_configuration(settings: Settings) -> Iterator[Finding]:
    if not settings.hosts:
        yield Finding("failure", "configuration", "it lists no hosts", "add `hosts`, or write one with `powerd init`")
        return
    effect = "so powerd only logs what it would do" if settings.mode == "dry-run" else "so powerd acts"
    yield Finding("ok", "configuration", f"it is valid; the mode is {settings.mode}, {effect}")
    for moment, hooks in settings.hooks:
        for program in (hook.command[0] for hook in hooks if not shutil.which(hook.command[0])):
            text = f"{program} is missing or not executable, so this hook always fails"
            yield Finding("failure", f"hooks.{moment}", text, "give the program's full path, and check its mode")


def _check_database(settings: Settings) -> Iterator[Finding]:
    file = Address(settings.database, settings.database_login).file
    nearest = next(path for path in (file, *file.parents) if os.path.lexists(path)) if file else None
    if not Client.for_settings(settings).may_migrate():
        fix = "make it the owner, as in ALTER DATABASE powerd OWNER TO powerd"
        yield Finding("failure", "database", "its role may not create tables", fix)
    elif nearest and not os.access(nearest, os.W_OK):
        fix = "give it to the user who runs powerd; outside /var/lib/powerd, the units need ReadWritePaths= too"
        yield Finding("warning", "database", f"this user cannot write to {nearest}", fix)
    else:
        yield Finding("ok", "database", "it can be read" if nearest == file else "it will be made at the first run")


def _check_watts(settings: Settings) -> Iterator[Finding]:
    fits = stored_fits(Client.for_settings(settings), settings)
    unset = [host.name for host in settings.hosts if host.guesses_watts]
    fitted = {name: curve for name in unset if name in fits and (curve := fits[name].curve)}
    for name, (idle, peak) in fitted.items():
        yield Finding("ok", name, f"its BMC's readings fit `watts: [{idle:.0f}, {peak:.0f}]`")
    if guessed := [name for name in unset if name not in fitted]:
        text = "savings rest on a guessed power curve, of {} to {} W".format(*GUESSED_WATTS)
        fix = "set `watts: [IDLE, PEAK]` and `off_watts`; or let the daemon run, if the BMC reports watts"
        yield Finding("warning", some_names(guessed, 3), text, fix)


def ask_switches(drivers: Mapping[str, PowerDriver], proofs: SwitchProofs) -> dict[str, _Switch]:
    turns = Semaphore(_BMCS_AT_ONCE)
    asked = {host: in_background(partial(_ask, host, driver, proofs, turns)) for host, driver in drivers.items()}
    return {host: answer.result() for host, answer in asked.items()}


def _ask(host: str, driver: PowerDriver, proofs: SwitchProofs, turns: Semaphore) -> _Switch:
    with turns:
        try:
            power = driver.status()
            proofs.ask(host, driver)
            return _Switch(power)
        except Exception as error:  # a plug-in may raise anything
            return _Switch(problem=repr(error) if is_bug(error) else str(error))


def _check_hosts(
    findings: list[Finding],
    pool: Settings,
    platform: Platform,
    snapshot: Snapshot,
    switches: Mapping[str, _Switch],
    records: Mapping[str, HostRecord],
    owners: Mapping[str, Ownership],
) -> set[int]:
    """Adds to the findings, and returns the hosts that could not be switched safely."""
    unfit, answering, verified = set(), [], []
    for row, host in enumerate(pool.hosts):
        switch, readable = switches.get(host.name, _Switch()), bool(snapshot.hosts.readable[row])
        record = records.get(host.name, HostRecord())
        if readable:
            answering.append(host.name)
        elif record.maintenance and record.maintenance.vacated:
            findings.append(Finding("ok", host.name, "drained and down, and so not checked"))
        else:
            asleep = record.state in OURS or row in snapshot.hosts.resting
            problem = snapshot.hosts.problems.get(row, "no answer")
            findings.append(_unreadable(host, platform, problem, switch.power, asleep))
        trouble, usable = _check_switch(host, platform, switch, readable, owners[host.name])
        if not trouble and host.power and host.power.force_off and not host.power.may_cut(record.proved_cut):
            fix = how_to_prove("separate", switch.power)
            trouble = Finding("warning", host.name, f"force_off is not used, since {UNPROVED_CUT}", fix)
        if trouble:
            findings.append(trouble)
        elif usable:
            verified.append(host.name)
        if not usable:
            unfit.add(row)
    for names, result in ((answering, "answered"), (verified, "can be switched")):
        if names:
            findings.append(Finding("ok", some_names(names, 3), f"{counted(len(names), 'host')} {result}"))
    return unfit


def _unreadable(host: HostSettings, platform: Platform, problem: str, power: Power | None, asleep: bool) -> Finding:
    if asleep and power is not Power.ON:
        return Finding("ok", host.name, "put to sleep by powerd, and so not checked")
    if power is Power.OFF:
        fix = "switch it on with `powerd wake HOST`, or hand it over with `powerd resume HOST`"
        return Finding("warning", host.name, "it is off and powerd did not switch it off, so it stays off", fix)
    fix = Capabilities.of(platform).advice.get("unreadable", "as powerd's user, check that its platform lists it")
    return Finding("failure", host.name, f"it cannot be read: {problem}", fix.replace("{uri}", host.uri or "URI"))


def _check_switch(
    host: HostSettings, platform: Platform, switch: _Switch, readable: bool, owner: Ownership
) -> tuple[Finding | None, bool]:
    """What is wrong, if anything, and whether the daemon would use the power driver."""
    name = host.name
    if host.power is None:
        fix = "add one, or set always_on if that is meant"
        return None if host.always_on else Finding("warning", name, "it has no `power` section", fix), False
    if switch.problem:
        fix = "check the address and login in its `power` section, and the network to its BMC"
        return Finding("failure", name, f"its power driver fails: {switch.problem}", fix), False
    readdress = "correct the address in its `power` section"
    if owner.other_host:
        return Finding("failure", name, owner.doubt, readdress), False
    if readable and switch.power is Power.OFF:
        return Finding("failure", name, "it answers while its BMC says off: that is another's BMC", readdress), False
    if (remedy := host.power.sleep_obstacle) and not host.always_on:
        return Finding("warning", name, "its `power` section cannot shut it down, so it never sleeps", remedy), False
    if not owner.doubt or host.always_on:
        return None, True
    if not readable and switch.power is Power.ON:  # its UUID may well prove it, once it answers
        return None, False
    path = shutdown_path(host, platform)
    text = f"its switch is not proved to be its own: {owner.doubt}"
    if path == "uri":
        text = "it has no BMC to ask, and has not been proved to wake"
    elif path == "platform":
        text = "it has not been proved to wake"
    return Finding("warning", name, text, how_to_prove(path, switch.power)), False
