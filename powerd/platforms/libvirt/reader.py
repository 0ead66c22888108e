"""Reads one host. Counters and states come with every read; definitions are looked at again in turn."""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from heapq import nsmallest
from typing import Any

from powerd.cluster.reasons import Reason
from powerd.cluster.snapshot import VmState
from powerd.platforms.libvirt.activity import running_job, unsettled, vm_state
from powerd.platforms.libvirt.connection import Connection, Domain, api, close, connect, translated, unless
from powerd.platforms.libvirt.definition import Definition, parse_definition
from powerd.platforms.libvirt.host import Host, active_services, describe_host, interned, model_features
from powerd.platforms.libvirt.identity import Identity
from powerd.platforms.libvirt.mobility import Mobility, mobility
from powerd.platforms.readings import CpuCounter, HostReading, VmReading
from powerd.settings.hosts import HostSettings
from powerd.settings.root import Settings

# How much a pool looks at again in one read, without a sign of change. A small one sees everything every time.
_VMS_A_READ = 400
_HOSTS_A_READ = 20

_STATS = api.VIR_DOMAIN_STATS_STATE | api.VIR_DOMAIN_STATS_CPU_TOTAL | api.VIR_DOMAIN_STATS_VCPU
_MARKS = {
    api.VIR_CONNECT_LIST_DOMAINS_MANAGEDSAVE: Reason("managed_save", "it has a managed save, which would stay behind"),
    api.VIR_CONNECT_LIST_DOMAINS_HAS_SNAPSHOT: Reason("snapshots", "it has snapshots"),
    api.VIR_CONNECT_LIST_DOMAINS_HAS_CHECKPOINT: Reason("checkpoints", "it has backup checkpoints"),
}
_RUNS_POWERD = Reason("runs_powerd", "powerd runs in it")


@dataclass(slots=True)
class Inspection:
    signs: tuple[object, ...]
    """What every read shows of the VM. When that changes, it is inspected at once."""
    time: float
    xml_hash: int
    definition: Definition
    host: Host
    mobility: Mobility
    job: Reason | None
    own_blocker: Reason | None


class HostReader:
    def __init__(self, configured: HostSettings, settings: Settings, me: Identity, outdated: threading.Event) -> None:
        """Setting `outdated` makes the next read look at everything again."""
        self._configured, self._settings, self._me, self._outdated = configured, settings, me, outdated
        self._connection: Connection | None = None
        self._host: Host | None = None
        self._host_every = 1 + (len(settings.hosts) - 1) // _HOSTS_A_READ
        self._reads = hash(configured.name)  # so that hosts take turns
        self._inspections: dict[str, Inspection] = {}

    def read(self) -> HostReading:
        with translated():
            if self._connection is not None:
                with suppress(api.libvirtError):  # the daemon may have restarted, or a pool may have just stopped
                    return self._read(self._connection)
                self.close()
            self._connection = connect(self._configured.uri, read_only=True, silence=self._settings.timeouts.read)
            self._host = None
            return self._read(self._connection)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            close(connection)

    def _read(self, connection: Connection) -> HostReading:
        began = time.monotonic()
        stats = connection.getAllDomainStats(_STATS, api.VIR_CONNECT_GET_ALL_DOMAINS_STATS_NOWAIT)
        clock = time.monotonic()
        everything = self._outdated.is_set()
        self._outdated.clear()
        self._reads += 1
        listed = {domain.UUIDString(): (domain, figures) for domain, figures in stats}
        known = {vm_id: seen for vm_id, seen in self._inspections.items() if vm_id in listed}
        self._inspections = known
        services = active_services(connection)
        is_due = everything or self._reads % self._host_every == 0 or len(known) < len(listed)
        if self._host is None or is_due or services.names != self._host.facts.services:
            self._host = describe_host(connection, services, self._configured, self._settings.libvirt, self._me)
        if not listed:
            return HostReading(self._host.facts, (), clock)
        turn = len(known) if everything else max(1, _VMS_A_READ // len(self._settings.hosts))
        for vm_id, (domain, figures) in listed.items():
            if vm_id not in known or known[vm_id].job or known[vm_id].signs != _signs(domain, figures):
                self._inspect(self._host, vm_id, domain, figures)
        for vm_id in nsmallest(turn, known, key=lambda vm_id: known[vm_id].time):
            if known[vm_id].time < began and time.monotonic() - began < self._settings.timeouts.read / 4:
                self._inspect(self._host, vm_id, *listed[vm_id])
        autostart, marks = _ids(connection, api.VIR_CONNECT_LIST_DOMAINS_AUTOSTART), marked(connection)
        vms = [self._reading(self._host, vm_id, *listed[vm_id], vm_id in autostart, marks) for vm_id in known]
        return HostReading(self._host.facts, tuple(vms), clock)

    def _inspect(self, host: Host, vm_id: str, domain: Domain, figures: Mapping[str, Any]) -> None:
        before = self._inspections.get(vm_id)
        seen = unless(api.VIR_ERR_NO_DOMAIN, lambda: inspect(domain, figures, host, self._settings, self._me, before))
        if seen:
            self._inspections[vm_id] = seen

    def _reading(
        self,
        host: Host,
        vm_id: str,
        domain: Domain,
        figures: Mapping[str, Any],
        autostart: bool,
        marks: Mapping[str, Reason],
    ) -> VmReading:
        seen, state = self._inspections[vm_id], vm_state(figures["state.state"])
        if seen.host is not host:
            if seen.host.facts.offers != host.facts.offers:
                seen.mobility = _mobility(domain, seen.definition, state != VmState.SHUT_OFF, host, self._settings)
            seen.host = host
        return VmReading(
            id=vm_id,
            name=domain.name(),
            state=state,
            vcpus=seen.definition.vcpus,
            memory_mib=seen.definition.memory_mib,
            huge=seen.definition.huge,
            autostart=autostart,
            counter=_counter(domain, figures),
            needs=seen.mobility.needs,
            volumes=seen.mobility.volumes,
            blocker=blocker(seen, marks.get(vm_id)),
            is_powerd=seen.own_blocker is _RUNS_POWERD and state != VmState.SHUT_OFF,
        )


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
    if before and before.xml_hash == hash(texts):
        definition = before.definition
    else:
        definition = parse_definition(texts[0])
        definition = definition.with_next_boot(parse_definition(texts[1])) if active else definition
    vm_id, name = domain.UUIDString(), domain.name()
    pin = next((pattern for pattern in settings.placement.pinned if is_named(vm_id, name, pattern)), None)
    own_blocker = Reason("pinned", "it is pinned by placement.pinned ({pattern})", pattern=pin) if pin else None
    return Inspection(
        signs=_signs(domain, figures),
        time=time.monotonic(),
        xml_hash=hash(texts),
        definition=definition,
        host=host,
        mobility=_mobility(domain, definition, active, host, settings),
        job=(unsettled(state, cause) or running_job(domain, definition.drives)) if active else None,
        own_blocker=_RUNS_POWERD if me.matches(vm_id, name, definition.macs) else own_blocker,
    )


def blocker(seen: Inspection, mark: Reason | None) -> Reason | None:
    return seen.own_blocker or seen.job or mark or seen.mobility.blocker


def marked(connection: Connection) -> dict[str, Reason]:
    """The VMs for which libvirt keeps something on the host that it does not migrate, by id."""
    return {vm_id: reason for flag, reason in _MARKS.items() for vm_id in _ids(connection, flag)}


def _ids(connection: Connection, flag: int) -> set[str]:
    return {domain.UUIDString() for domain in connection.listAllDomains(flag)}


def is_named(vm_id: str, name: str, pattern: str) -> bool:
    return pattern in (vm_id, name) or fnmatchcase(name, pattern)


def _mobility(domain: Domain, definition: Definition, active: bool, host: Host, settings: Settings) -> Mobility:
    features = model_features(domain.connect(), definition.arch, definition.cpu.model if definition.cpu else "")
    found = mobility(definition, active, host, features, settings.libvirt.portable_networks)
    return found._replace(needs=interned(found.needs))


def _signs(domain: Domain, figures: Mapping[str, Any]) -> tuple[object, ...]:
    return domain.ID(), domain.name(), figures["state.state"], figures["state.reason"], figures.get("vcpu.current")


def _counter(domain: Domain, figures: Mapping[str, Any]) -> CpuCounter | None:
    if "cpu.time" not in figures:
        return None
    waited = sum(figures.get(f"vcpu.{vcpu}.delay", 0) for vcpu in range(figures.get("vcpu.maximum", 0)))
    return CpuCounter(domain.ID(), figures["cpu.time"] / 1e9, waited / 1e9)
