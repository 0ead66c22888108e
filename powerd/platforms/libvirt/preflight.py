"""The last look at a VM and both hosts before it moves. Nothing here comes from an earlier read."""

from xml.etree.ElementTree import fromstring, tostring

from powerd.cluster.reasons import Reason
from powerd.cluster.states import MoveRecord
from powerd.platforms.identity import Identity
from powerd.platforms.libvirt.connection import Connection, Domain, api, find, unless
from powerd.platforms.libvirt.definition import Disk, attributes
from powerd.platforms.libvirt.host import Host, active_services, describe_host
from powerd.platforms.libvirt.inspection import blocker, inspect, marked
from powerd.platforms.libvirt.storage import Pool
from powerd.platforms.readings import name_taken
from powerd.settings.root import Settings


def objection(move: MoveRecord, domain: Domain, target: Connection, settings: Settings, me: Identity) -> Reason | None:
    source = domain.connect()
    configured = {host.name: host for host in settings.hosts}
    here, there = (
        describe_host(connection, active_services(connection), configured[name], settings.libvirt, me)
        for name, connection in ((move.source, source), (move.target, target))
    )
    state, cause = domain.state()
    if move.live == (state == api.VIR_DOMAIN_SHUTOFF):
        return Reason("state_changed", "it has {what} since", what="shut down" if move.live else "started")
    seen = inspect(domain, {"state.state": state, "state.reason": cause}, here, settings, me)
    if reason := blocker(seen, marked(source).get(move.vm_id)):
        return reason
    if find(target, move.vm_id) is not None:
        return Reason("defined_twice", "it is also defined on {host}", host=move.target)
    if unless(api.VIR_ERR_NO_DOMAIN, lambda: target.lookupByName(domain.name())) is not None:
        reason = name_taken(domain.name())
    elif lacking := seen.mobility.needs - there.facts.offers:
        reason = min(lacking).missing()
    elif move.live:
        reason = _cpu_objection(domain, target) if seen.definition.cpu else None
    else:
        disks = seen.definition.disks + seen.definition.boot_files
        reason = next(filter(None, (_disk_objection(disk, here, source, target) for disk in disks)), None)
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

    # The comparison says nothing if it also rules out the host that the guest is running on.
    if refuses(target) and not refuses(domain.connect()):
        return Reason("lacks_cpu", "its hypervisor cannot provide the VM's CPU")
    return None


def _disk_objection(disk: Disk, here: Host, source: Connection, target: Connection) -> Reason | None:
    """A shut-off VM's disk is at rest, so both hosts must see the same size and, if it is writable, the same age."""
    path = here.storage.path(disk)
    ours, theirs = (_volume_facts(connection, path, disk.writable) for connection in (source, target))
    if ours is None or ours != theirs:
        return Reason("disk_unverified", "its storage pools do not show the same {path}", path=path)
    return None


def _volume_facts(connection: Connection, path: str, with_age: bool) -> tuple[str | None, ...] | None:
    def look() -> str | None:
        return unless(api.VIR_ERR_NO_STORAGE_VOL, lambda: str(connection.storageVolLookupByPath(path).XMLDesc()))

    if (xml := look()) is None:
        # A pool lists only what it found at its last refresh, and so nothing that another host has made since.
        for pool in active_services(connection).pools:
            if path.startswith(Pool.parse(pool.XMLDesc()).root):
                pool.refresh()
        xml = look()
    if xml is None:
        return None
    volume = fromstring(xml)
    is_file = volume.get("type") == "file"  # a device node's age is its host's own
    return volume.findtext("capacity"), volume.findtext("target/timestamps/mtime") if with_age and is_file else None
