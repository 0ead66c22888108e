"""`powerd-slurm-suspend` and `powerd-slurm-resume`, for SuspendProgram and ResumeProgram in slurm.conf."""

import fcntl
import math
import os
import sys
import syslog
import time
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from threading import Lock, Semaphore
from typing import Annotated, Literal

import typer

from powerd.admin.live_state import LiveState, read_live_state
from powerd.admin.wake import CALLS_AT_ONCE
from powerd.cli.options import DEFAULT_CONFIG
from powerd.cluster.fleet import Fleet
from powerd.cluster.reasons import printable
from powerd.cluster.states import HostRecord, Power
from powerd.control.hooks import Hooks
from powerd.control.operations import HostOperations, NotAttemptedError, last_checks
from powerd.control.requests import objection
from powerd.control.switch_proof import SwitchProofs
from powerd.errors import BadInputError, PlatformError, PowerdError, PowerError, StoreError
from powerd.platforms.polling import in_background
from powerd.platforms.slurm.commands import slurm_for
from powerd.platforms.slurm.configuration import read_conf
from powerd.platforms.slurm.jobs import read_reboots
from powerd.platforms.slurm.nodes import SHUT_DOWN_REASON, WAKE_FAILED_REASON, SlurmNode, node_named, read_nodes
from powerd.platforms.slurm.notation import host_list
from powerd.platforms.slurm.platform import PowerSavingPlatform, RebootPlatform
from powerd.power.gateway import connect
from powerd.settings.hosts import HostSettings
from powerd.settings.loading import load_settings
from powerd.settings.root import Settings

Nodes = Annotated[str, typer.Argument(help="A Slurm host list, such as node[01-04,09].")]
Config = Annotated[Path, typer.Option(envvar="POWERD_CONFIG", help="The configuration.")]


def suspend() -> None:
    _main("suspend", "Shuts down nodes that Slurm has put into power saving. Slurm runs it as SuspendProgram.")


def resume() -> None:
    _main("resume", "Powers on or reboots nodes that Slurm waits for, as its ResumeProgram or RebootProgram.")


def _main(request: Literal["suspend", "resume"], purpose: str) -> None:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    program = f"powerd-slurm-{request}"
    act = SlurmRequests.resume if request == "resume" else SlurmRequests.suspend

    def tell(text: str) -> None:
        """slurmctld throws away what its programs print."""
        syslog.syslog(printable(text))
        print(f"{program}: {printable(text)}", file=sys.stderr)

    @app.command(help=purpose)
    def carry_out(nodes: Nodes, config: Config = DEFAULT_CONFIG) -> None:
        try:
            names = list(dict.fromkeys(host_list(nodes)))
        except ValueError as error:
            raise BadInputError(f"the host list {nodes!r}: {error}") from None
        try:
            settings = load_settings(config)
        except PowerdError:
            with suppress(PowerdError):  # with no hosts it refuses every node, which leaves those usable that run
                act(SlurmRequests(Settings(), lambda _: None), names)
            raise
        if not act(SlurmRequests(settings, tell), names):
            raise typer.Exit(1)

    syslog.openlog(program, facility=syslog.LOG_DAEMON)
    try:
        app(prog_name=program)
    except PowerdError as error:
        tell(str(error))
        sys.exit(error.exit_status)


def _file_safe(name: str) -> str:
    return sha256(name.encode()).hexdigest()[:16]


@contextmanager
def boot_slot(folder: Path, rack: str, slots: int, pause: float) -> Iterator[None]:
    """Waits for one of the rack's lock files. The kernel frees it if this process dies."""
    stem = f"powerd-boot-{_file_safe(rack)}"
    while True:
        for slot in range(slots):
            path = folder / f"{stem}-{slot}"
            with path.open("a") as file:
                with suppress(OSError):  # a run by root must not lock SlurmUser out
                    os.lchown(path, folder.stat().st_uid, -1)
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                yield
                return
        time.sleep(pause)


class _StoredPool:
    """What the database says about one pool's hosts right now. Threads that ask at the same time share one read."""

    def __init__(self, name: str, settings: Settings) -> None:
        self._name, self._settings, self._fleet = name, settings, Fleet(settings.hosts)
        self._lock, self._read_at = Lock(), float("-inf")
        self._answer: Future[LiveState] = Future()

    def record(self, host: str) -> HostRecord:
        return self._fresh().records[host]

    def objection(self, host: str) -> str | None:
        stored = self._fresh()
        if host in stored.controller_hosts:
            return "powerd itself runs on it, or its standby does"
        return objection(stored.ledger, self._settings, self._fleet.row_of[host], time.time())

    def _fresh(self) -> LiveState:
        asked_at, timeout = time.monotonic(), self._settings.timeouts.read
        with self._lock:
            if self._read_at < asked_at:
                self._read_at, self._answer = time.monotonic(), in_background(self._read)
                wait([self._answer], timeout)
            answer = self._answer
        try:
            return answer.result(0)
        except (PowerdError, TimeoutError) as error:
            cause = str(error) or f"no answer within {timeout:g} s"
            raise StoreError(f"SlurmUser must be able to read its proof and any pause: {cause}") from None

    def _read(self) -> LiveState:
        return read_live_state(self._settings, time.time(), self._name, self._settings.mode)


class SlurmRequests:
    """Each method says what it did through `tell`, and returns whether all went well."""

    def __init__(self, settings: Settings, tell: Callable[[str], None]) -> None:
        self._settings, self._tell = settings, tell
        self._hosts = {host.name: host for host in settings.hosts}
        self._slurm = slurm_for(settings)
        self._platform = PowerSavingPlatform(settings, read_only=False)
        self._reboot_platform = RebootPlatform(settings, read_only=False)
        self._run_hooks = Hooks(settings)
        self._stored = {pool: _StoredPool(pool, settings.for_pool(pool)) for pool in settings.pool_names}
        self._calls = Semaphore(CALLS_AT_ONCE)

    def resume(self, names: Sequence[str]) -> bool:
        reboots = frozenset[str]()
        with suppress(PlatformError):  # which must not hold up a wake
            reboots = self._slurm.ask(read_reboots, time.monotonic(), self._deadline())
            nodes = self._slurm.ask(read_nodes, time.monotonic(), self._deadline())
            reboots |= {name for name, node in nodes.items() if node.rebooting_by_hand}
        return self._for_each(names, partial(self._resume, reboots), threads=len(names))

    def suspend(self, names: Sequence[str]) -> bool:
        at_start = self._slurm.ask(read_nodes, time.monotonic(), self._deadline())
        return self._for_each(names, partial(self._suspend, at_start), threads=CALLS_AT_ONCE)

    def _for_each(self, names: Sequence[str], act: Callable[[str], None], threads: int) -> bool:
        def attempt(name: str) -> bool:
            try:
                act(name)
            except (PowerdError, OSError) as error:
                self._tell(f"{name} was not switched: {error}")
                return False
            return True

        with ThreadPoolExecutor(max(1, threads)) as pool:
            return all(list(pool.map(attempt, names)))

    def _host(self, name: str) -> HostSettings:
        if name not in self._hosts:
            raise PowerdError("it is not among powerd's hosts")
        return self._hosts[name]

    def _operations(self, host: HostSettings, platform: PowerSavingPlatform) -> HostOperations:
        """One for each host, so that a driver that cannot be loaded holds up no other."""
        drivers, proofs = {host.name: connect(host, platform, read_only=False)}, SwitchProofs([platform])
        return HostOperations(platform, drivers, self._run_hooks, proofs, objection=self._stored[host.pool].objection)

    def _resume(self, reboots: Container[str], name: str) -> None:
        stayed_on = self._forget_refusal(name) and name not in reboots
        with self._kept_in_service(name, stayed_on or name in reboots), last_checks():
            host = self._host(name)
        pause = min(5.0, host.boot_time / 20)
        with self._place_in_rack(host, pause):
            try:
                if name in reboots:
                    with self._kept_in_service(name, True):
                        self._start_reboot(host, pause)
                operations = self._operations(host, self._platform)
                was_on = self._power_on(host, operations)
            except NotAttemptedError:
                raise
            except PowerdError:
                # As Slurm asks of a ResumeProgram, so that the job is requeued now and not after ResumeTimeout.
                with suppress(PlatformError):
                    if self._node(name, pause).waking:
                        self._slurm.update(name, "DOWN", self._deadline(), WAKE_FAILED_REASON)
                raise
            if stayed_on and was_on:
                self._platform.open_host(name)
                self._tell(f"{name} never went off, so it is back in service without a boot")
                return
            until = time.monotonic() + host.boot_time
            while time.monotonic() < until and self._is_awaited(name, pause):
                time.sleep(pause)
                # Either the daemon has just started it, or it is still shutting down and must be started again.
                if was_on and not (was_on := self._power_on(host, operations)):
                    until = time.monotonic() + host.boot_time

    def _start_reboot(self, host: HostSettings, pause: float) -> None:
        """Shuts the node down unless it is off, and waits for that."""
        name = host.name
        with self._calls:
            with last_checks():
                operations = self._operations(host, self._reboot_platform)
                if (power := operations.poll(name, metered=False)[0]) is Power.OFF:
                    return
                record = self._stored[host.pool].record(name)
            with suppress(PowerError) if power is Power.UNKNOWN else nullcontext():  # it may be off already
                operations.sleep(host, record)
        self._tell(f"powered off {name}: Slurm asked for a reboot")
        # Without a BMC, only time says that it is off. With one, Slurm's ResumeTimeout ends the wait.
        until = time.monotonic() + (2 * host.shutdown_seconds if power is Power.UNKNOWN else math.inf)
        while time.monotonic() < until and self._is_awaited(name, pause):
            time.sleep(pause)
            with self._calls, suppress(PowerError):  # some BMCs refuse for a while around a power change
                if operations.poll(name, metered=False)[0] is Power.OFF:
                    return

    def _power_on(self, host: HostSettings, operations: HostOperations) -> bool:
        """Returns whether it was on already."""
        with self._calls:
            if operations.poll(host.name, metered=False)[0] is Power.ON:
                return True
            # Asked after the switch, since the node may meanwhile have come up and been put to sleep again.
            if not self._is_awaited(host.name, 0.0):
                raise NotAttemptedError("Slurm no longer waits for it")
            operations.wake(host.name)
        self._tell(f"powered on {host.name}: Slurm asked for it")
        return False

    def _place_in_rack(self, host: HostSettings, pause: float) -> AbstractContextManager[None]:
        try:
            conf = self._slurm.ask(read_conf, 0.0, self._deadline())
        except PlatformError:  # all nodes share one answer, and one failure must not keep them all off
            conf = self._slurm.ask(read_conf, time.monotonic(), self._deadline())
        return boot_slot(conf.state_folder, host.rack or "", self._settings.limits.boots_per_rack, pause)

    def _suspend(self, at_start: Mapping[str, SlurmNode], name: str) -> None:
        node = at_start.get(name)
        self._forget_refusal(name)
        if node and node.reason == SHUT_DOWN_REASON:  # the daemon has sent the shutdown itself
            self._platform.after_shutdown(name)
            return
        with self._kept_in_service(name, bool(node and node.suspended)):
            try:
                self._shut_down(name)
            except NotAttemptedError:
                with suppress(PlatformError, OSError):
                    if node and node.suspended:
                        self._refusal_file(name).touch()
                raise

    def _refusal_file(self, name: str) -> Path:
        """Slurm 22.05 may later ask for a boot of a node that stayed on, and would wait for it until ResumeTimeout."""
        folder = self._slurm.ask(read_conf, 0.0, self._deadline()).state_folder
        return folder / f"powerd-stayed-on-{_file_safe(name)}"

    def _forget_refusal(self, name: str) -> bool:
        """Returns whether the node's last suspension was refused."""
        with suppress(PlatformError, OSError):
            self._refusal_file(name).unlink()
            return True
        return False

    @contextmanager
    def _kept_in_service(self, name: str, taken_out: bool) -> Iterator[None]:
        """After a refusal, tells Slurm that a node that it has taken out of service stays on."""
        try:
            yield
        except NotAttemptedError as refusal:
            if taken_out:
                try:
                    self._platform.open_host(name)
                except PlatformError as error:
                    raise PowerdError(f"{refusal}; and Slurm could not be told that it stays on: {error}") from None
            raise

    def _shut_down(self, name: str) -> None:
        with last_checks():
            host = self._host(name)
            operations, record = self._operations(host, self._platform), self._stored[host.pool].record(name)
            # Slurm also suspends nodes that are off. Only a node's own switch can tell that.
            if host.is_proved_by(record.proved_with) and operations.poll(name, metered=False)[0] is Power.OFF:
                return
        operations.sleep(host, record)
        self._tell(f"powered off {name}: Slurm asked for it")

    def _is_awaited(self, name: str, age: float) -> bool:
        """While Slurm does not answer, its request stands."""
        with suppress(PlatformError):
            node = self._node(name, age)
            return node.waking or node.rebooting_by_hand
        return True

    def _node(self, name: str, age: float) -> SlurmNode:
        return node_named(self._slurm, name, time.monotonic() - age, self._deadline())

    def _deadline(self) -> float:
        return time.monotonic() + self._settings.timeouts.read
