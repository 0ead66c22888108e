"""Whether a domain can leave its host, and what another host must offer to take it."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from powerd.cluster.reasons import Reason
from powerd.cluster.snapshot import VmState
from powerd.platforms.identity import Identity
from powerd.platforms.libvirt.connection import Connection, Domain, api, unless
from powerd.platforms.libvirt.definition import Definition, Disk, GuestCpu, Role, listening_tie, parse_definition
from powerd.platforms.libvirt.host import Host, model_features
from powerd.platforms.libvirt.settings import LibvirtSettings
from powerd.platforms.libvirt.storage import is_file, with_backing_files
from powerd.platforms.readings import Feature, interned, local_disk
from powerd.settings.root import Settings

_STUCK_MILLISECONDS = 1000
_OPERATIONS = {
    api.VIR_DOMAIN_JOB_OPERATION_BACKUP: Reason("backup_running", "a backup of it is running"),
    api.VIR_DOMAIN_JOB_OPERATION_MIGRATION_IN: Reason("migrating", "it is still arriving on its host"),
    api.VIR_DOMAIN_JOB_OPERATION_MIGRATION_OUT: Reason("migrating", "someone is migrating it"),
}
_BUSY = Reason("busy", "libvirt is busy with it")
_UNSETTLED = {
    api.VIR_DOMAIN_SHUTDOWN: "shutting down",
    api.VIR_DOMAIN_CRASHED: "crashed",
    api.VIR_DOMAIN_PMSUSPENDED: "suspended to memory",
    api.VIR_DOMAIN_NOSTATE: "in an unknown state",
}
_PAUSES = {
    api.VIR_DOMAIN_PAUSED_IOERROR: "paused after an I/O error",
    api.VIR_DOMAIN_PAUSED_MIGRATION: "paused by a migration",
    api.VIR_DOMAIN_PAUSED_STARTING_UP: "starting",
}
_PAUSES_BY_HAND = (api.VIR_DOMAIN_PAUSED_USER, api.VIR_DOMAIN_PAUSED_FROM_SNAPSHOT)
# QEMU 7.2 aborts if it migrates a VM that arrived paused and has not run since, and libvirt does not tell which did.
_PAUSED = Reason("vm_paused", "it is paused, and a migration could crash it")
_MARKS = {
    api.VIR_CONNECT_LIST_DOMAINS_MANAGEDSAVE: Reason("managed_save", "it has a managed save, which would stay behind"),
    api.VIR_CONNECT_LIST_DOMAINS_HAS_SNAPSHOT: Reason("snapshots", "it has snapshots"),
    api.VIR_CONNECT_LIST_DOMAINS_HAS_CHECKPOINT: Reason("checkpoints", "it has backup checkpoints"),
}
_TRANSIENT = Reason("transient", "it is transient, so whatever started it may start it again")
RUNS_POWERD = Reason("runs_powerd", "powerd runs in it")


def vm_state(state: int) -> VmState:
    """Whatever is neither running nor shut off still holds memory."""
    if state in (api.VIR_DOMAIN_RUNNING, api.VIR_DOMAIN_BLOCKED, api.VIR_DOMAIN_SHUTDOWN):
        return VmState.RUNNING
    return VmState.SHUT_OFF if state == api.VIR_DOMAIN_SHUTOFF else VmState.PAUSED


def unsettled(state: int, cause: int) -> Reason | None:
    if state == api.VIR_DOMAIN_PAUSED and cause in _PAUSES_BY_HAND:
        return _PAUSED
    what = _PAUSES.get(cause, "paused by libvirt") if state == api.VIR_DOMAIN_PAUSED else _UNSETTLED.get(state)
    return Reason("unsettled", "it is {what}", what=what) if what else None


def _running_job(domain: Domain, drives: Sequence[str]) -> Reason | None:
    """For an active domain."""
    control, _, milliseconds = domain.controlInfo()
    # The calls below queue behind whatever holds QEMU's monitor.
    if control == api.VIR_DOMAIN_CONTROL_ERROR or milliseconds > _STUCK_MILLISECONDS:
        return _BUSY
    try:
        job = unless(api.VIR_ERR_NO_SUPPORT, domain.jobStats)
        if job and job["type"] != api.VIR_DOMAIN_JOB_NONE:
            return _OPERATIONS.get(job.get("operation"), _BUSY)
        for drive in drives if job else ():
            if domain.blockJobInfo(drive):
                return Reason("block_job", "a block job is running on its disk {drive}", drive=drive)
    except api.libvirtError:
        # It has just stopped or lost a disk, or it is an incoming migration, of which libvirt gives no figures.
        if not domain.connect().isAlive():
            raise
        return _BUSY
    return None


class Mobility(NamedTuple):
    blocker: Reason | None
    needs: frozenset[Feature] = frozenset()
    volumes: tuple[Feature, ...] = ()


def mobility(
    vm: Definition,
    active: bool,
    host: Host,
    model_features: Mapping[str, frozenset[str] | None],
    portable_networks: tuple[str, ...],
) -> Mobility:
    """`model_features` are those that each of the VM's CPU models stands for."""
    if tie := vm.tie or listening_tie(vm.console_addresses):
        return Mobility(tie)
    if not active and vm.has_tpm_state:
        return Mobility(Reason("local_tpm", "it is shut off, and its TPM state would stay behind"))
    network_needs = _network_needs(vm, host, portable_networks)
    if isinstance(network_needs, Reason):
        return Mobility(network_needs)
    needs, volumes = {*vm.needs, *network_needs}, []
    for disk in vm.disks if active else vm.disks + vm.nvram:
        proof = _disk_proof(disk, active, host)
        if isinstance(proof, Reason):
            return Mobility(proof)
        if disk.open_ended:
            text = "no storage pool of its host shows whether {path} has a backing file"
            return Mobility(Reason("chain_unverified", text, path=host.storage.path(disk)))
        if proof:
            needs.add(proof)
            if disk.writable and proof.kind == "volume":
                volumes.append(proof)
        if disk.pool:
            needs.add(host.storage.named(disk.pool))
    for cpu, running in ((vm.cpu, active), (vm.next_cpu, False)):
        if cpu:
            needs.update(_cpu_needs(cpu, running, host, model_features[cpu.model]))
    return Mobility(None, frozenset(needs), tuple(volumes))


def _network_needs(vm: Definition, host: Host, portable: tuple[str, ...]) -> list[Feature] | Reason:
    """A card may name a network's bridge in place of the network."""
    owners = {network.bridge.name: (name, network.bridge) for name, network in host.networks.items() if network.bridge}
    needs = [owners[name][1] if name in owners else Feature("network interface", name) for name in vm.bridges]
    joined = [*vm.networks, *(owners[name][0] for name in vm.bridges if name in owners)]
    for name in (*joined, *vm.console_networks):
        network = host.networks.get(name)
        if network is None:
            return Reason("network_down", "its network {name} is not active on its host", name=name)
        if network.host_local and name in joined and name not in portable:
            return Reason("host_network", "its network {name} exists only inside its host", name=name)
        needs.append(network.feature)
    return needs


def _disk_proof(disk: Disk, active: bool, host: Host) -> Feature | Reason | None:
    """A live migration fails harmlessly if the target cannot open a disk. An offline one checks nothing."""
    path = host.storage.path(disk)
    if active and disk.remote:
        return None
    if shared := host.storage.proof_of_sharing(path):
        return shared
    if disk.remote or host.storage.is_declared_shared(path):
        if active:
            return None
    elif disk.writable:
        return local_disk(path)
    elif disk.role is Role.BACKING:
        return Reason("local_backing", "its disk is built on a local file, {path}", path=path)
    elif copy := host.storage.proof_of_copy(path):
        return copy
    elif disk.role is Role.MEDIUM or not is_file(path):
        return Reason("local_medium", "it uses a local file that no storage pool shows, {path}", path=path)
    elif active:
        return None  # both hosts' files are compared just before the move
    return Reason("disk_unverified", "it is shut off, and no storage pool shows {path} on other hosts", path=path)


def _cpu_needs(cpu: GuestCpu, running: bool, host: Host, model_features: frozenset[str] | None) -> list[Feature]:
    """A running guest keeps the CPU that it booted with, while at a boot only a named model and added features bind.
    Features that its own host lacks are emulated."""
    if cpu.mode != "custom":
        if running:
            return [host.exact_cpu]
        model_features = frozenset()
    if model_features is None:
        return [host.exact_cpu]
    features = ((model_features | cpu.added) - cpu.removed) & host.cpu_features
    return [*([host.cpu_vendor] if running else []), *(Feature("CPU feature", name) for name in features)]


@dataclass(slots=True)
class Inspection:
    fingerprint: tuple[object, ...]
    """What every read shows of the VM. When that changes, it is inspected at once."""
    time: float
    xml_hash: int
    definition: Definition
    host: Host
    mobility: Mobility
    job: Reason | None
    own_blocker: Reason | None


def inspect(
    domain: Domain,
    figures: Mapping[str, Any],
    host: Host,
    settings: Settings,
    me: Identity,
    before: Inspection | None = None,
) -> Inspection:
    """`figures` needs the domain's state. An earlier inspection saves parsing what has not changed."""
    state, cause = figures["state.state"], figures["state.reason"]
    active = state != api.VIR_DOMAIN_SHUTOFF
    texts = (domain.XMLDesc(), *([domain.XMLDesc(api.VIR_DOMAIN_XML_INACTIVE)] if active else []))
    unchanged = before and before.xml_hash == hash(texts) and before.host.facts.offers is host.facts.offers
    if before and unchanged:
        definition = before.definition
    else:
        definition = parse_definition(texts[0])
        definition = definition.with_next_boot(parse_definition(texts[1])) if active else definition
    vm_id, name = domain.UUIDString(), domain.name()
    manager = definition.manager
    own_blocker = Reason("other_manager", "{manager} manages it", manager=manager) if manager else None
    # A backing file can change while the XML does not.
    unchanged = unchanged and not any(disk.open_ended for disk in definition.disks)
    return Inspection(
        fingerprint=fingerprint(domain, figures),
        time=time.monotonic(),
        xml_hash=hash(texts),
        definition=definition,
        host=host,
        mobility=before.mobility if before and unchanged else mobility_on(domain, definition, active, host, settings),
        job=(unsettled(state, cause) or _running_job(domain, definition.drives)) if active else None,
        own_blocker=RUNS_POWERD if me.matches(vm_id, name, definition.macs) else own_blocker,
    )


def blocker(seen: Inspection, mark: Reason | None) -> Reason | None:
    return seen.own_blocker or seen.job or mark or seen.mobility.blocker


def marked(connection: Connection, settings: Settings) -> dict[str, Reason]:
    """The VMs that are transient, or for which libvirt keeps something on the host that it does not migrate, by id."""
    transient = {api.VIR_CONNECT_LIST_DOMAINS_TRANSIENT: _TRANSIENT}
    marks = _MARKS if settings.section(LibvirtSettings).move_transient else _MARKS | transient
    return {vm_id: reason for flag, reason in marks.items() for vm_id in ids_with(connection, flag)}


def ids_with(connection: Connection, flag: int) -> set[str]:
    return {domain.UUIDString() for domain in connection.listAllDomains(flag)}


def mobility_on(domain: Domain, definition: Definition, active: bool, host: Host, settings: Settings) -> Mobility:
    connection, cpus = domain.connect(), (definition.cpu, definition.next_cpu)
    features = {cpu.model: model_features(connection, definition.arch, cpu.model) for cpu in cpus if cpu}
    whole = replace(definition, disks=with_backing_files(connection, host.storage, definition.disks))
    found = mobility(whole, active, host, features, settings.section(LibvirtSettings).portable_networks)
    return found._replace(needs=interned(found.needs))


def fingerprint(domain: Domain, figures: Mapping[str, Any]) -> tuple[object, ...]:
    return domain.ID(), domain.name(), figures["state.state"], figures["state.reason"], figures.get("vcpu.current")
