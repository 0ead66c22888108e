"""What `powerd doctor` asks of libvirt hosts, beyond what a snapshot shows."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial

from powerd.cluster.ports import Finding
from powerd.cluster.reasons import size, some_names
from powerd.cluster.snapshot import Snapshot
from powerd.errors import PlatformError
from powerd.platforms.identity import short_name
from powerd.platforms.inventory import Inventory
from powerd.platforms.libvirt.connection import Connection, connected
from powerd.platforms.libvirt.host import active_services
from powerd.platforms.polling import in_background, within
from powerd.platforms.readings import HostFacts
from powerd.settings.hosts import HostSettings
from powerd.settings.root import Settings

_WAIT = "nothing, if it passes; run doctor again"
_SHARE = "move it to shared storage; if it is on a shared mount already, name that in libvirt.shared_paths"
ADVICE = {
    "local_disk": _SHARE,
    "disk_unverified": "put its disks in a storage pool that every host has, or start or undefine it",
    "local_backing": "move that file to shared storage and run qemu-img rebase -u, or merge it with virsh blockpull",
    "chain_unverified": "run virsh pool-refresh on its host; if no pool holds that image, add one, or start the VM",
    "local_medium": "eject it with virsh change-media, or put it in a storage pool that every host has",
    "lacks_copy": "eject it, or copy it there with rsync -a and run virsh pool-refresh",
    "other_manager": "take that manager's hosts out of powerd; if it has let the VM go, remove its metadata",
    "transient": "make it persistent with virsh define; if no cluster manager starts it, set libvirt.move_transient",
    "host_address": "let it listen on 0.0.0.0 or 127.0.0.1, then shut it down and start it",
    "listing_failed": "enable the sockets of virtinterfaced, virtsecretd and virtnwfilterd there",
    "lacks_cpu_feature": "give it a CPU model that every host has, or put unlike hosts in pools of their own",
    "local_tpm": "start it, since a live migration carries TPM state",
    "vm_paused": "resume it, or shut it down",
    "managed_save": "start it, or run virsh managedsave-remove",
    "snapshots": "delete them with virsh snapshot-delete",
    "checkpoints": "delete them with virsh checkpoint-delete, if your backups can do without",
    "unreadable": "`powerd init` sets up SSH; as powerd's user, `virsh --readonly -c '{uri}' list` must ask nothing",
    "cpu_pinned": "remove its cpuset, vcpupin and numatune settings",
    "cpu_not_migratable": "give it a named CPU model, or host-model",
    "host_network": "use a bridge to a real network, or name the network in libvirt.portable_networks",
    "network_down": "start that network",
    "defined_twice": "run virsh undefine where it does not belong: two copies could start on one disk",
    "name_taken": "rename one of the two",
    **dict.fromkeys(("backup_running", "block_job", "busy", "migrating", "on_two_hosts", "unsettled"), _WAIT),
    "host_unknown": "run doctor again when the other hosts answer",
    "uninspected": "raise timeouts.read",
}


def check_pool(settings: Settings, snapshot: Snapshot, inventory: Inventory) -> Iterator[Finding]:
    hosts = [host for host, readable in zip(settings.hosts, snapshot.hosts.readable, strict=True) if readable]
    facts = {host.name: inventory.readings[host.name].facts for host in hosts}
    checks = [in_background(partial(_check_host, host, settings)) for host in hosts]
    for host, check in zip(hosts, checks, strict=True):
        yield from check.result()
        yield from _check_sizes(host, facts[host.name])
    if settings.policy.migrate:
        yield from _check_uuids(facts)
    for address in inventory.nameless_servers():
        text = "this storage server has no name, so powerd cannot tell whether it is one of the hosts"
        fix = "name it in DNS or /etc/hosts, by the host's own name if it is one"
        yield Finding("warning", address, text, fix)


def _check_host(host: HostSettings, settings: Settings) -> list[Finding]:
    seconds = settings.timeouts.read
    connect = partial(connected, host.name, host.uri, silence=seconds)
    try:
        findings = within(seconds, host.name, lambda: list(_check_set_up(host.name, connect, settings.policy.migrate)))
    except PlatformError as error:
        return [Finding("failure", host.name, f"it stopped answering ({error})", "run doctor again")]
    try:
        within(seconds, host.name, partial(_open_for_writing, connect))
    except PlatformError as error:
        text = f"this user may only read it, so no VM could move ({error})"
        fix = "add the user that powerd logs in as to the host's libvirt group"
        needed = settings.mode == "live" and settings.policy.migrate
        findings.append(Finding("failure" if needed else "warning", host.name, text, fix))
    return findings


def _open_for_writing(connect: Callable[..., AbstractContextManager[Connection]]) -> None:
    with connect(read_only=False):
        pass


def _check_set_up(
    name: str, connect: Callable[..., AbstractContextManager[Connection]], migrates: bool
) -> Iterator[Finding]:
    with connect(read_only=True) as connection:
        if migrates and short_name(connection.getHostname()) == "localhost":
            text = "it calls itself localhost, so no other host could send it a VM"
            yield Finding("failure", name, text, "give it a host name that the other hosts resolve")
        services = active_services(connection)
        for kind, command, items in (("storage pool", "pool", services.pools), ("network", "net", services.networks)):
            for item in items:
                if not item.autostart():
                    text = f"its {kind} {item.name()} would not start after a wake, so the host would never be ready"
                    define = "" if item.isPersistent() else f"make it persistent with virsh {command}-define, then "
                    yield Finding("failure", name, text, f"{define}run virsh {command}-autostart {item.name()} on it")


def _check_sizes(host: HostSettings, facts: HostFacts) -> Iterator[Finding]:
    if host.memory_mib and host.memory_mib > facts.memory_mib:
        text = f"memory_mib is {size(host.memory_mib)}, but it has only {size(facts.memory_mib)}"
        yield Finding("failure", host.name, text, "lower memory_mib, or leave it unset")
    if host.cores and host.cores > facts.cores:
        text = f"cores is {host.cores:g}, but it has only {facts.cores:g} logical CPUs"
        yield Finding("warning", host.name, text, "lower cores, or leave it unset")


def _check_uuids(facts: Mapping[str, HostFacts]) -> Iterator[Finding]:
    names_by_uuid = defaultdict(list)
    for name, seen in facts.items():
        names_by_uuid[seen.uuid].append(name)
    for names in names_by_uuid.values():
        if len(names) > 1:
            text = "they have the same host UUID, so libvirt refuses to migrate between them"
            fix = "give each its own host_uuid in libvirtd.conf"
            yield Finding("failure", some_names(names), text, fix)
