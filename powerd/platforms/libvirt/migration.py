"""Takes a last look at a VM and both hosts, moves it, and works out afterwards where it is."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from xml.etree.ElementTree import fromstring, tostring

from powerd.cluster.reasons import Reason
from powerd.cluster.states import MoveRecord
from powerd.errors import PlatformError, UnsettledMoveError, VmLostError
from powerd.platforms.identity import Identity
from powerd.platforms.libvirt.connection import Connection, Domain, api, find, translated, unless
from powerd.platforms.libvirt.definition import Definition, attributes
from powerd.platforms.libvirt.host import Host, active_services, describe_host
from powerd.platforms.libvirt.inspection import blocker, inspect, marked, mobility_on
from powerd.platforms.libvirt.settings import LibvirtSettings
from powerd.platforms.libvirt.storage import may_have_data_file, refresh, stamp, with_backing_files
from powerd.platforms.polling import in_background, within
from powerd.platforms.readings import lack, name_taken
from powerd.settings.root import Settings

_POLL_SECONDS = 0.2
_KEEP_TPM = 64  # VIR_DOMAIN_UNDEFINE_KEEP_TPM, which a binding built against libvirt before 8.9 lacks
_CRASHES = [(api.VIR_DOMAIN_SHUTOFF, why) for why in (api.VIR_DOMAIN_SHUTOFF_CRASHED, api.VIR_DOMAIN_SHUTOFF_FAILED)]
_CARRY_DEFINITION = api.VIR_MIGRATE_PERSIST_DEST | api.VIR_MIGRATE_UNDEFINE_SOURCE
_LIVE = api.VIR_MIGRATE_LIVE | api.VIR_MIGRATE_AUTO_CONVERGE | api.VIR_MIGRATE_ABORT_ON_ERROR


def _objection(
    move: MoveRecord,
    domain: Domain,
    target: Connection,
    settings: Settings,
    me: Identity,
    refuse: Callable[[Reason], None],
) -> Reason | None:
    """Judges as a read does, and then looks at what a read cannot see. `refuse` is told what it finds there."""
    source = domain.connect()
    configured = {host.name: host for host in settings.hosts}
    here, there = (
        describe_host(connection, active_services(connection), configured[name], settings.section(LibvirtSettings), me)
        for name, connection in ((move.source, source), (move.target, target))
    )
    state, cause = domain.state()
    if move.live == (state == api.VIR_DOMAIN_SHUTOFF):
        return Reason("state_changed", "it has {what} since", what="shut down" if move.live else "started")
    seen = inspect(domain, {"state.state": state, "state.reason": cause}, here, settings, me)
    if not move.live:
        disks = with_backing_files(source, here.storage, seen.definition.disks)
        refresh(source, here.storage, [here.storage.path(disk) for disk in disks if disk.format != "raw"])
        seen.mobility = mobility_on(domain, seen.definition, False, here, settings)
    if reason := blocker(seen, marked(source, settings).get(move.vm_id)):
        return reason
    if find(target, move.vm_id) is not None:
        return Reason("defined_twice", "it is also defined on {host}", host=move.target)
    if unless(api.VIR_ERR_NO_DOMAIN, lambda: target.lookupByName(domain.name())) is not None:
        reason = name_taken(domain.name())
    elif lacking := seen.mobility.needs - there.facts.offers:
        reason = lack(min(lacking), there.facts.offers)
    else:
        reason = _cpu_objection(domain, target) if seen.definition.cpu else None
        if reason := reason or _disk_objection(seen.definition, move.live, (source, here), (target, there)):
            refuse(reason)
    return Reason(reason.code, "{host} cannot take it: {why}", host=move.target, why=reason) if reason else None


def _cpu_objection(domain: Domain, target: Connection) -> Reason | None:
    """What the hypervisor can give a guest may be less than the CPU has. Only a read-write client may ask."""
    xml = fromstring(domain.XMLDesc())
    cpu, os_type = xml.find("cpu[@mode='custom']"), attributes(xml, "os/type")
    if cpu is None or cpu.find("model") is None:
        return None
    platform = xml.findtext("devices/emulator"), os_type.get("arch"), os_type.get("machine"), xml.get("type")

    def refuses(host: Connection) -> bool:
        verdict = unless(api.VIR_ERR_NO_SUPPORT, lambda: host.compareHypervisorCPU(*platform, tostring(cpu, "unicode")))
        return bool(verdict == api.VIR_CPU_COMPARE_INCOMPATIBLE)

    # The comparison says nothing if it also rules out the guest's own host.
    if refuses(target) and not refuses(domain.connect()):
        return Reason("lacks_cpu", "its hypervisor cannot provide the VM's CPU")
    return None


def _disk_objection(
    vm: Definition, live: bool, ours: tuple[Connection, Host], theirs: tuple[Connection, Host]
) -> Reason | None:
    """Both hosts must see the same size and age of each file that is at rest and could differ."""
    source, storage = ours[0], ours[1].storage
    for disk in with_backing_files(source, storage, vm.disks if live else vm.disks + vm.nvram):
        path = storage.path(disk)
        if not live or not (disk.remote or storage.proof_of_sharing(path) or storage.is_declared_shared(path)):
            first, second = (stamp(connection, host.storage, path) for connection, host in (ours, theirs))
            if first is None or first != second:
                return Reason("disk_differs", "it does not have the same {path}", path=path)
        could_hide = disk.format == "qcow2" and not disk.shows_data_file and not disk.remote
        if could_hide and may_have_data_file(source, storage, path):
            text = "{path} cannot be read, or keeps its data in a file that libvirt does not show"
            return Reason("hidden_data_file", text, path=path)
    return None


class Migration:
    def __init__(
        self, move: MoveRecord, settings: Settings, connected: Callable[[str], AbstractContextManager[Connection]]
    ) -> None:
        self._move, self._settings, self._connected = move, settings, connected
        self._read_timeout = settings.timeouts.read
        self._hosts = f"{move.source} or {move.target}"
        self._cancelled = False
        self._begun = False

    def run(self, timeout: float, me: Identity, refuse: Callable[[Reason], None]) -> None:
        transfer = in_background(lambda: self._transfer(me, refuse))
        failure = self._outcome(transfer, timeout)
        if not failure and self._move.live:
            return
        if failure and not self._begun:
            raise PlatformError(failure)
        try:
            arrived = self.settle()
        except PlatformError as error:
            raise UnsettledMoveError(f"{failure}; {error}" if failure else str(error)) from None
        if self._move.live and self._is_lost(self._move.target if arrived else self._move.source):
            raise VmLostError(f"it crashed: {failure}")
        if not arrived:
            raise PlatformError(failure or f"it did not end up on {self._move.target}")

    def _transfer(self, me: Identity, refuse: Callable[[Reason], None]) -> None:
        move = self._move
        with self._connected(move.target) as target, self._connected(move.source) as source, translated():
            domain = find(source, move.vm_id)
            if domain is None:
                raise PlatformError(f"it is no longer on {move.source}")
            if reason := _objection(move, domain, target, self._settings, me, refuse):
                raise PlatformError(reason.words())
            self._move = replace(move, autostart=bool(domain.autostart()))
            flags = _LIVE if move.live else api.VIR_MIGRATE_OFFLINE
            flags |= _CARRY_DEFINITION if domain.isPersistent() else 0
            # Set before the other is read, so that this thread and the one that cancels it cannot miss each other.
            self._begun = True
            if not self._cancelled:
                self._restore_autostart(domain.migrate3(target, {}, flags))

    def _outcome(self, transfer: Future[None], timeout: float) -> str | None:
        """What went wrong, if anything."""
        deadline = time.monotonic() + timeout
        # libvirt's open() has no time-out, and a host that hangs there must not cost the whole of a migration's.
        if not wait([transfer], min(timeout, 3 * self._read_timeout)).done and self._begun:
            wait([transfer], max(0.0, deadline - time.monotonic()))
        if transfer.done():
            error = transfer.exception()
            return str(error) if error else None
        self._cancelled = True
        if not self._begun:
            return f"{self._hosts} did not answer in time"
        within_grace = time.monotonic() + 3 * self._read_timeout
        while not transfer.done() and time.monotonic() < within_grace:
            with suppress(PlatformError):  # too early or too late to abort; `settle` sees what came of it
                within(self._read_timeout, self._move.source, self._abort)
            wait([transfer], _POLL_SECONDS)
        return f"it did not finish within {timeout:g} s and was aborted"

    def _is_lost(self, home: str) -> bool:
        """One that has gone altogether was transient, or a person removed it."""

        def crashed() -> bool:
            with self._connected(home) as connection:
                domain = find(connection, self._move.vm_id)
                return domain is not None and tuple(domain.state()) in _CRASHES

        with suppress(PlatformError):  # a host that is silent is reported with all its VMs
            return within(self._read_timeout, home, crashed)
        return False

    def _abort(self) -> None:
        with self._connected(self._move.source) as source:
            if (domain := find(source, self._move.vm_id)) is not None and _is_leaving(domain):
                domain.abortJob()

    def settle(self) -> bool:
        """Leaves the VM on one host, and says whether that is the target. Raises while that cannot be told."""
        deadline = time.monotonic() + self._read_timeout
        while (arrived := within(2 * self._read_timeout, self._hosts, self._settle_once)) is None:
            if time.monotonic() > deadline:
                raise PlatformError(f"libvirt is still busy with the move of {self._move.vm_name}")
            time.sleep(_POLL_SECONDS)
        return arrived

    def _settle_once(self) -> bool | None:
        """None while libvirt is still at it."""
        move = self._move
        with self._connected(move.source) as source:
            old = find(source, move.vm_id)
            if old is not None and _is_leaving(old):
                with suppress(api.libvirtError):
                    old.abortJob()
                return None
            if move.live and old is not None and old.state()[0] == api.VIR_DOMAIN_RUNNING:
                return False
            with self._connected(move.target) as target:
                new = find(target, move.vm_id)
                return self._settle_live(old, new) if move.live else self._settle_offline(old, new)

    def _settle_live(self, old: Domain | None, new: Domain | None) -> bool | None:
        """The VM is not running on the source: it is gone, shut off or paused."""
        if new is not None and new.isActive():
            return self._finish(old, new) if _has_control(new) else None
        if old is None or not old.isActive():
            return new is not None and self._finish(old, new)
        if _has_control(old):
            return False
        # libvirt defines a VM on the target before it lets it run there. So if it is not there, it has not run.
        if new is not None or not old.isPersistent():
            raise PlatformError(
                f"{self._move.vm_name} is paused on {self._move.source} and may have run on {self._move.target} "
                "since: resume or destroy it by hand"
            )
        old.resume()
        return False

    def _settle_offline(self, old: Domain | None, new: Domain | None) -> bool:
        if new is not None and old is not None and old.isActive():
            if not new.isActive():  # someone started it at the last moment
                _undefine(new)
            return False
        return new is not None and self._finish(old, new)

    def _restore_autostart(self, new: Domain) -> None:
        if self._move.autostart and new.isPersistent():
            new.setAutostart(1)

    def _finish(self, old: Domain | None, new: Domain) -> bool:
        self._restore_autostart(new)
        if old is not None:
            if old.isPersistent() and new.isPersistent():
                _undefine(old)
            if (left := find(old.connect(), self._move.vm_id)) is not None and left.isActive():
                left.destroy()
        return True


def _is_leaving(domain: Domain) -> bool:
    try:
        return bool(domain.jobStats().get("operation") == api.VIR_DOMAIN_JOB_OPERATION_MIGRATION_OUT)
    except api.libvirtError as error:
        if error.get_error_code() not in (api.VIR_ERR_OPERATION_INVALID, api.VIR_ERR_NO_DOMAIN):
            raise
        return False


def _has_control(domain: Domain) -> bool:
    """Whether this copy is the one that the guest lives in."""
    state, cause = domain.state()
    in_hand_over = cause in (api.VIR_DOMAIN_PAUSED_MIGRATION, api.VIR_DOMAIN_PAUSED_STARTING_UP)
    return bool(state != api.VIR_DOMAIN_SHUTOFF and not (state == api.VIR_DOMAIN_PAUSED and in_hand_over))


def _undefine(domain: Domain) -> None:
    """NVRAM and TPM state may be on shared storage, where the other copy uses them."""
    keep_tpm = _KEEP_TPM if domain.connect().getLibVersion() >= 8_009_000 else 0
    domain.undefineFlags(api.VIR_DOMAIN_UNDEFINE_KEEP_NVRAM | keep_tpm)
