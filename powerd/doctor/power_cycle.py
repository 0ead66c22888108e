"""Proves that one host sleeps and wakes, and measures its boot."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np

from powerd.admin.drain import DrainOrder, Preview, drain, give_back, present_breach, preview
from powerd.admin.live_state import read_live_state
from powerd.cluster.ports import Platform
from powerd.cluster.reasons import Reason, some_names, span
from powerd.cluster.records import Request
from powerd.cluster.snapshot import Hosts
from powerd.cluster.states import OURS, HostRecord, HostState, Power
from powerd.control import timeouts
from powerd.control.hooks import Hooks
from powerd.control.operations import HostOperations, NotAttemptedError
from powerd.control.pool import real_adapters
from powerd.control.switch_proof import SwitchProofs, how_to_prove, shutdown_path
from powerd.doctor.checks import ask_switches, recalled_adapters
from powerd.errors import BadInputError, PowerdError, PowerError, StoreError
from powerd.policy.floor import quorum_breach, without_spare_votes
from powerd.settings.root import Settings
from powerd.store.client import Client

_PAUSE_SLACK = 300.0


@dataclass(frozen=True)
class Proof:
    host: str
    shutdown_seconds: float | None
    """None if its power driver cannot tell when it is off."""
    boot_seconds: float


class NoSwitchError(BadInputError):
    """By its settings, the host is never switched off."""


class NeededError(PowerdError):
    """powerd or the platform needs the host, so it would not sleep either."""


class Cycle:
    """`question` only reads, and raises if the cycle would not be safe. `run` acts in either mode."""

    def __init__(
        self, settings: Settings, name: str, trust_bmc: bool, use_spare: bool, tell: Callable[[str], None]
    ) -> None:
        self._settings, self._name, self._trust_bmc, self._tell = settings, name, trust_bmc, tell
        self._host = next(host for host in settings.hosts if host.name == name)
        if self._host.power is None:
            raise NoSwitchError(f"{name} has no `power` section, so it is never switched off")
        if self._host.always_on:
            raise NoSwitchError(f"{name} is set to always_on, so it is never switched off")
        if self._host.sleep_obstacle:
            raise NoSwitchError(f"{name} is never switched off, since {self._host.sleep_obstacle}")
        self._order = DrainOrder([name], use_spare=use_spare)
        self._drain: Preview | None = None
        """If the host has to be emptied or replaced first."""
        self._fingerprint = self._host.power.fingerprint
        self._proves_cut = trust_bmc and self._host.power.cuts != "never"
        self._poll = min(2.0, max(0.1, self._host.boot_time / 50))
        # Only this host is read, and it is probed often enough to time its boot.
        self._own = settings.for_pool(self._host.pool).model_copy(
            update={"hosts": (self._host,), "interval": self._poll}
        )
        if use_spare:  # a platform may count its own floor again
            self._own = self._own.changed("policy", spare_hosts=0)
        adapters = real_adapters(self._own, read_only=False)
        pools = {pool: recalled_adapters(settings.for_pool(pool), pool) for pool in settings.pool_names}
        self._platforms = {pool: each.platform for pool, each in pools.items()}
        self._others = {
            host: driver for each in pools.values() for host, driver in each.drivers.items() if host != name
        }
        self._proofs = SwitchProofs([*self._platforms.values(), adapters.platform])
        self._operations = HostOperations(
            adapters.platform, adapters.drivers, Hooks(settings), self._proofs, objection=self._objection
        )
        self._driver, self._client = adapters.drivers[name], Client.for_settings(settings)
        self._boot_timeout = timeouts.boot_timeout(self._own, 0, 0.0)
        self._shutdown_timeout = timeouts.shutdown_timeout(self._own, 0)
        # Longer than a restart takes, or a host that comes back by itself would seem to have been woken.
        self._silence = 2 * self._host.shutdown_seconds + self._host.boot_time
        self._starts_off = self._was_surveyed = self._runs_here = self._kept_on = self._closed = False
        self._needed: Reason | None = None
        # What `HostOperations` is shown in place of a stored proof, once there are other grounds to use the switch.
        self._on_trial = HostRecord(proved_with=self._fingerprint, proved_cut=True)
        self._evidence = HostRecord()

    def question(self) -> str:
        name, hosts, power = self._name, self._survey(self._platforms), self._driver.status()
        self._evidence = self._stored()
        self._proofs.ask(name, self._driver)
        owner = self._proofs.evidence().ownership(self._host, self._evidence)
        if not (owner.doubt or owner.cycled):  # all rests on a UUID, which another BMC may report too
            ask_switches(self._others, self._proofs)
            owner = self._proofs.evidence().ownership(self._host, self._evidence)
        self._proves_cut |= owner.cycled and self._evidence.proved_cut
        if owner.other_host:
            raise PowerdError(f"{name} was not cycled: {owner.advice(name)}")
        self._starts_off = not hosts.readable[0]
        if self._starts_off and power is not Power.OFF:
            problem = hosts.problems.get(0, "it does not answer")
            raise PowerdError(f"{name} cannot be read, so it is not known to be empty: {problem}")
        occupants = []
        if not self._starts_off:
            try:
                self._operations.check_sleep(self._host, self._on_trial)
                occupants = self._operations.platform.occupants(name)
            except PowerdError as error:
                failure = NeededError if self._kept_on or self._runs_powerd() else PowerdError
                raise failure(f"{name} was not cycled: {error}") from None
        path = shutdown_path(self._host, self._operations.platform)
        if not owner.doubt:
            grounds = "its switch has been proved before" if owner.cycled else "its BMC reports its UUID"
        elif path == "uri":
            grounds = "its shutdown goes to the address in its `uri`"
        elif path == "platform":
            grounds = "its platform shuts it down by name; if the wake fails, you must switch it on by hand"
        elif path == "switch" and self._starts_off:
            grounds = "waking it will prove its switch"
        elif self._trust_bmc:
            grounds = "only you know that its `power` section is right"
        else:
            raise PowerdError(
                f"{name} was not cycled, since that might switch another machine off: {owner.doubt}.\n"
                f"To prove its switch: {how_to_prove(path, power, name)}."
            )
        if owner.doubt:
            self._evidence = self._on_trial
        if self._starts_off:
            return f"{name} is off, and {grounds}. Power it on and, if it is empty, off and on again?"
        if occupants or self._floor_breach():
            use = "in use" if occupants else "needed for the floor"
            self._drain = self._preview(use)
            return f"{name} is {use}, and {grounds}. Drain it, shut it down, power it on again and give it back?"
        return f"{name} is empty, and {grounds}. Shut it down and power it on again?"

    def _stored(self) -> HostRecord:
        return read_live_state(self._settings, time.time()).records[self._name]

    def _floor_breach(self) -> Reason | None:
        """A host that was off has given nothing to the floor, and a drain has seen to it."""
        stored = self._stored()
        return None if self._starts_off or stored.is_drained else present_breach(self._settings, self._order)

    def _preview(self, use: str) -> Preview:
        stored = self._stored()
        found = preview(self._settings, self._order)
        problems = [*found.refusals, *found.hosts[0].obstacles]
        if stored.maintenance or stored.paused_until > time.time():
            problems = [f"it is {use}, and an operator has {'drained' if stored.maintenance else 'paused'} it"]
        if problems:
            raise PowerdError("\n".join(f"{self._name} was not cycled: {problem}" for problem in problems))
        return found

    def run(self) -> Proof:
        """A host that this drains is given back, whatever comes of the cycle."""
        if not self._drain:
            return self._prove()
        for line in self._drain.lines():
            self._tell(line)
        try:
            (result,) = drain(self._settings, self._order, self._drain, wait=True, tell=self._tell)
            if not result.drained:
                raise PowerdError("\n".join(f"{self._name} was not cycled: {why}" for why in result.obstacles))
            proof = self._prove()
        except BaseException:
            try:
                give_back(self._settings, [self._name], wait=False, tell=self._tell)
            except PowerdError as error:
                self._tell(str(error))
            raise
        give_back(self._settings, [self._name], wait=True, tell=self._tell)
        return proof

    def _prove(self) -> Proof:
        # A drained host stays closed to work throughout.
        maintenance = self._stored().maintenance
        self._evidence = replace(self._evidence, maintenance=maintenance)
        try:
            with self._paused():
                if self._starts_off:
                    self._boot(frozenset())
                pool = self._host.pool  # read again, since other hosts may have slept while the question stood
                self._survey({pool: recalled_adapters(self._settings.for_pool(pool), pool).platform})
                if breach := self._floor_breach():
                    raise PowerdError(f"{self._name} was not cycled: the floor now needs it, since {breach.words()}")
                proof = self._cycle()
                uuid, host_uuid = self._proofs.evidence().checksums(self._name)
                facts = {"fingerprint": self._fingerprint, "uuid": uuid, "host_uuid": host_uuid}
                self._record({"boot_seconds": proof.boot_seconds, "cut": int(self._proves_cut), **facts})
                return proof
        finally:
            self._operations.platform.disconnect()
            if self._closed and not maintenance:
                self._tell(f"{self._name} may stay closed to work until a live daemon finds it ready")
                self._tell(f"without one, run `powerd wake {self._name} --wait`")
                self._client.add_request(Request("reopen", time.time(), self._name))

    def _record(self, facts: Mapping[str, float]) -> None:
        """Without facts, it withdraws any earlier proof."""
        self._client.add_request(Request("proved", time.time(), self._name, facts=facts))

    def _survey(self, platforms: Mapping[str, Platform]) -> Hosts:
        """Reads whole pools, for their UUIDs and for what else needs this host, such as storage or a quorum."""
        for pool, platform in platforms.items():
            hosts = platform.observe(time.time()).hosts
            platform.disconnect()
            if pool == self._host.pool:
                row = hosts.names.index(self._name)
                self._needed, self._was_surveyed = self._why_needed(hosts, row), bool(hosts.readable[row])
                self._kept_on = row in hosts.keep_on
        own = self._read_host()
        self._runs_here = bool(own.runs_powerd[0])
        return own

    def _why_needed(self, hosts: Hosts, row: int) -> Reason | None:
        if self._order.use_spare:
            hosts = without_spare_votes(hosts)
        records = read_live_state(self._settings, time.time()).records
        out = {name for name, r in records.items() if r.maintenance or r.state in (*OURS, HostState.DRAINING)}
        leaving = [name == self._name or name in out for name in hosts.names]
        return hosts.keep_on.get(row) or quorum_breach(hosts, hosts.readable & ~hosts.closed & ~np.array(leaving))

    def _runs_powerd(self) -> bool:
        return self._runs_here or self._name in read_live_state(self._settings, time.time()).controller_hosts

    def _objection(self, name: str) -> str | None:
        if self._runs_powerd():
            return "this command runs on it" if self._runs_here else "powerd's daemon or a standby runs on it"
        if not self._was_surveyed:
            return "it did not answer when its pool was read"
        return self._needed.words() if self._needed else None

    def _cycle(self) -> Proof:
        name, services, began = self._name, self._read_host().services[0], time.monotonic()
        self._tell(f"shutting {name} down")
        self._closed = True
        try:
            try:
                if late := self._operations.sleep(self._host, self._evidence):
                    self._tell(f"{some_names(late)} appeared on {name} during the shutdown, and may need a start")
                shutdown_seconds = self._await_off(began)
                self._notify("after_sleep")
            except NotAttemptedError:
                raise
            except BaseException:
                self._undo()
                raise
            return Proof(name, shutdown_seconds, self._boot(services))
        except NotAttemptedError as error:
            with suppress(PowerdError):
                self._open()
            raise PowerdError(f"{name} was not shut down: {error}") from None
        except PowerdError:
            with suppress(StoreError):
                self._record({})
            raise

    def _await_off(self, began: float) -> float | None:
        name, answered_after, fell_silent = self._name, 0.0, False
        while True:
            power, answers, waited = self._power(), self._read_host().readable[0], time.monotonic() - began
            if power is Power.OFF and answers:
                raise PowerdError(
                    f"the switch configured for {name} switched another machine off, since {name} still answers. "
                    "Correct its `power` section, and see to that machine"
                )
            if power is Power.OFF:
                return round(waited, 1)
            if power is Power.UNKNOWN and self._host.may_lack_bmc and not answers:
                if not fell_silent:
                    self._tell(f"{name} is silent; waiting {span(self._silence)} to see that it stays so")
                fell_silent = True
                if waited - answered_after >= self._silence:
                    return None
            elif waited > self._shutdown_timeout:
                state = "is not seen off"
                if answers:
                    state = "still answers: check that no other machine went down, and that its power button works"
                if answers and fell_silent:
                    state = "is back by itself: check what wakes it, in its firmware and on its network card"
                raise PowerdError(f"{span(waited)} after the shutdown, {name} {state}")
            if answers:
                answered_after = waited
            time.sleep(self._poll)

    def _undo(self) -> None:
        """After a failure or an interruption. Powering on a machine that is on does nothing."""
        self._tell(f"asking for power-on. If {self._name} goes down later, run `powerd wake {self._name}`")
        with suppress(PowerdError):
            self._operations.wake(self._name)
            self._open()

    def _open(self) -> None:
        if not self._evidence.maintenance:
            self._operations.platform.open_host(self._name)
        self._closed = False

    def _boot(self, services: frozenset[str]) -> float:
        name, began = self._name, time.monotonic()
        self._tell(f"powering {name} on")
        self._operations.wake(name)
        while problem := self._unready(services):
            if time.monotonic() - began > self._boot_timeout:
                raise PowerdError(f"{name} is not ready {span(self._boot_timeout)} after power-on: {problem}")
            time.sleep(self._poll)
        self._closed = False
        seconds = max(0.1, round(time.monotonic() - began, 1))
        self._notify("after_wake")
        return seconds

    def _unready(self, services: frozenset[str]) -> str | None:
        hosts = self._read_host()
        if not hosts.readable[0]:
            return hosts.problems.get(0, "it does not answer")
        if missing := services - hosts.services[0]:
            return f"{some_names(sorted(missing))} did not come back"
        try:
            self._operations.confirm_ready(self._name, self._evidence)
        except PowerdError as error:
            return str(error)
        return None

    def _read_host(self) -> Hosts:
        return self._operations.platform.observe(time.time()).hosts

    def _power(self) -> Power | None:
        with suppress(PowerError):  # some BMCs refuse for a while around a power change
            return self._driver.status()
        return None

    def _notify(self, moment: str) -> None:
        try:
            self._operations.run_hooks(moment, {"host": self._name})
        except PowerdError as error:
            self._tell(str(error))

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """The pause ends by itself if this process dies, and one that the operator had set is put back."""
        before = read_live_state(self._settings, time.time(), mode=self._settings.mode).records[self._name].paused_until
        longest = 2 * self._boot_timeout + self._shutdown_timeout + self._silence + 3 * self._settings.interval
        request = self._pause(max(before, time.time() + longest + _PAUSE_SLACK))
        try:
            self._await_daemon(request)
            yield
        finally:
            self._pause(max(before, time.time()))

    def _pause(self, until: float) -> Request:
        return self._client.add_request(Request("pause", time.time(), self._name, None if math.isinf(until) else until))

    def _await_daemon(self, pause: Request) -> None:
        """Until it has taken the pause, it may send a VM to the host."""
        if not self._client.daemon_runs():
            return
        self._tell(f"waiting for the daemon to pause {self._name}")
        deadline = time.monotonic() + 3 * (self._settings.interval + self._settings.timeouts.read)
        while any(request.id == pause.id for request in self._client.requests()):
            if time.monotonic() > deadline:
                raise PowerdError(f"{self._name} was not cycled: the daemon did not take the pause")
            time.sleep(self._poll)
        moves = self._client.in_mode("live").ledger(self._host.pool, [self._name]).moves.values()
        if arriving := [move.vm_name for move in moves if move.target == self._name and move.started is not None]:
            raise PowerdError(f"{self._name} is not empty: {some_names(arriving)} is on its way there")
