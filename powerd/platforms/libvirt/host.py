"""Asks a host what it has to offer to VMs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit
from xml.etree.ElementTree import Element, fromstring
from xml.sax.saxutils import escape

from powerd.platforms.identity import Identity, short_name
from powerd.platforms.libvirt.connection import Connection, api, unless
from powerd.platforms.libvirt.definition import attributes, huge_pages, machine_type, values
from powerd.platforms.libvirt.storage import Pool, Storage
from powerd.platforms.readings import Feature, HostFacts, interned
from powerd.settings.hosts import HostSettings
from powerd.settings.libvirt import LibvirtSettings

T = TypeVar("T")


class Network(NamedTuple):
    feature: Feature
    host_is_gateway: bool


@dataclass(frozen=True, eq=False)
class Host:
    facts: HostFacts
    storage: Storage
    networks: Mapping[str, Network]
    exact_cpu: Feature
    """Offered only by hosts between which a guest that sees the host's own CPU can move."""
    cpu_vendor: Feature
    cpu_features: frozenset[str]


class Services(NamedTuple):
    pools: list[Any]
    networks: list[Any]

    @property
    def names(self) -> frozenset[str]:
        pools = (f"pool {pool.name()}" for pool in self.pools)
        return frozenset([*pools, *(f"network {network.name()}" for network in self.networks)])


def _listed(connection: Connection, call: Callable[[], list[T]]) -> list[T]:
    """Each of libvirt's side drivers may be left out. Then the host offers nothing of that kind."""
    try:
        return call()
    except api.libvirtError:
        if not connection.isAlive():
            raise
        return []


def active_services(connection: Connection) -> Services:
    return Services(
        _listed(connection, lambda: connection.listAllStoragePools(api.VIR_CONNECT_LIST_STORAGE_POOLS_ACTIVE)),
        _listed(connection, lambda: connection.listAllNetworks(api.VIR_CONNECT_LIST_NETWORKS_ACTIVE)),
    )


_model_features: dict[tuple[str, str], frozenset[str]] = {}


def model_features(connection: Connection, arch: str, model: str) -> frozenset[str]:
    """libvirt never changes what a CPU model stands for, so any host's answer holds for all."""
    if (arch, model) not in _model_features:
        cpu = f"<cpu><arch>{escape(arch)}</arch><model>{escape(model)}</model></cpu>"
        expand = api.VIR_CONNECT_BASELINE_CPU_EXPAND_FEATURES
        for expanded in _listed(connection, lambda: [connection.baselineCPU([cpu], expand)] if model else []):
            _model_features[arch, model] = frozenset(values(fromstring(expanded), "feature[@policy='require']", "name"))
    return _model_features.get((arch, model), frozenset())


def describe_host(
    connection: Connection, services: Services, configured: HostSettings, settings: LibvirtSettings, me: Identity
) -> Host:
    capabilities = fromstring(connection.getCapabilities())
    _, memory_mib, cores, *_ = connection.getInfo()
    hostname, uuid = connection.getHostname(), capabilities.findtext("host/uuid", "")
    storage = _storage(services, settings)
    networks = {network.name(): _network(fromstring(network.XMLDesc())) for network in services.networks}
    arch, model, vendor = (capabilities.findtext(f"host/cpu/{tag}", "") for tag in ("arch", "model", "vendor"))
    features = model_features(connection, arch, model) | set(values(capabilities, "host/cpu/feature", "name"))
    build = [attributes(capabilities, f"host/cpu/{tag}") for tag in ("signature", "microcode")]
    exact_cpu = Feature(
        "CPU",
        "identical to that of the VM's host, with the same microcode and QEMU, as host-passthrough needs",
        repr((vendor, model, build, sorted(features), connection.getVersion())),
    )
    cpu_vendor = Feature("CPU", f"made by {vendor}")
    huge_kib = _huge_kib(capabilities)
    offers = [
        exact_cpu,
        cpu_vendor,
        *(Feature("CPU feature", name) for name in features),
        *_machine_types(capabilities),
        *(Feature("security driver", model.text or "") for model in capabilities.iterfind("host/secmodel/model")),
        *(huge_pages(size) for size, total in huge_kib.items() if total),
        *storage.offers(),
        *(network.feature for network in networks.values()),
        *_side_offers(connection),
    ]
    names = (configured.name, hostname, urlsplit(configured.uri or "").hostname)
    facts = HostFacts(
        cores=cores,
        memory_mib=memory_mib,
        huge_mib=sum(huge_kib.values()) / 1024,
        offers=interned(offers),
        services=services.names,
        aliases=frozenset(short_name(name) for name in names if name) - {"localhost"},
        storage_servers=frozenset(short_name(server) for pool in storage.pools.values() for server in pool.servers),
        uuid=uuid,
        hostname=hostname,
        is_powerd=me.matches(uuid, hostname),
    )
    return Host(facts, storage, networks, exact_cpu, cpu_vendor, features)


def _storage(services: Services, settings: LibvirtSettings) -> Storage:
    declared = Storage([], settings.shared_paths)
    pools = []
    for handle in services.pools:
        pool = Pool.parse(handle.XMLDesc())
        if not pool.share and not declared.is_declared_shared(pool.root):
            volumes = [(volume.name(), _path(volume), volume.key()) for volume in handle.listAllVolumes()]
            pool = replace(pool, volumes={name: (path, key) for name, path, key in volumes if path})
        pools.append(pool)
    return Storage(pools, settings.shared_paths)


def _path(volume: Any) -> str | None:
    key: str = volume.key()  # comes with the listing, while the path takes a call
    return key if key.startswith("/") else unless(api.VIR_ERR_NO_STORAGE_VOL, volume.path)


def _network(network: Element) -> Network:
    addresses = values(network, "ip", "address")
    forward = attributes(network, "forward").get("mode", "isolated")
    return Network(Feature("network", f"{network.findtext('name')} ({forward})"), host_is_gateway=bool(addresses))


def _huge_kib(capabilities: Element) -> dict[str, int]:
    """By page size. The smallest size is that of ordinary pages."""
    totals: dict[str, int] = {}
    for pages in capabilities.iterfind("host/topology/cells/cell/pages"):
        size = pages.attrib["size"]
        totals[size] = totals.get(size, 0) + int(size) * int(pages.text or 0)
    return {size: totals[size] for size in sorted(totals, key=int)[1:]}


def _machine_types(capabilities: Element) -> list[Feature]:
    return [
        machine_type(domain.attrib["type"], arch.attrib["name"], machine.text or "")
        for arch in capabilities.iterfind("guest/arch")
        for domain in arch.iterfind("domain")
        for machine in (*arch.iterfind("machine"), *domain.iterfind("machine"))
    ]


def _side_offers(connection: Connection) -> list[Feature]:
    interfaces = _listed(connection, lambda: connection.listAllInterfaces(api.VIR_CONNECT_LIST_INTERFACES_ACTIVE))
    secrets = _listed(connection, connection.listAllSecrets)
    return [
        # The ends of VMs' own cards come and go with them.
        *(Feature("network interface", i.name()) for i in interfaces if not i.name().startswith(("vnet", "macvtap"))),
        *(Feature("secret", name) for secret in secrets for name in (secret.UUIDString(), secret.usageID()) if name),
        *(Feature("network filter", rules.name()) for rules in _listed(connection, connection.listAllNWFilters)),
    ]
