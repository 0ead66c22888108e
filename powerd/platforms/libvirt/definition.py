"""What a domain's XML says about where it can run."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self
from xml.etree.ElementTree import Element, fromstring

from powerd.cluster.reasons import Reason
from powerd.platforms.readings import Feature

_PASSTHROUGH = {
    "devices/hostdev": "a host device",
    "devices/interface[@type='hostdev']": "a network card",
    "devices/interface[@type='vdpa']": "a vDPA network card",
    "devices/interface[@type='vhostuser']": "a vhost-user socket",
    "devices/disk[@type='nvme']": "an NVMe drive",
    "devices/disk[@type='vhostuser']": "a vhost-user disk",
    "devices/disk[@type='vhostvdpa']": "a vDPA disk",
    "devices/disk[@type='dir']": "a host folder",
    "devices/filesystem": "a host folder",
    "devices/tpm/backend[@type='passthrough']": "the host's TPM",
    "devices/tpm/backend[@type='external']": "an external TPM",
    "devices/input[@type='passthrough']": "an input device",
    "devices/input[@type='evdev']": "an input device",
    "devices/serial[@type='dev']": "a serial port",
    "devices/parallel[@type='dev']": "a parallel port",
    "devices/smartcard[@mode='host']": "a smartcard",
    "devices/shmem": "shared memory",
    "devices/memory/source/path": "persistent memory",
    "devices/video/model/acceleration[@accel3d='yes']": "the host's GPU",
}
_PINS = ("cputune/vcpupin", "vcpu[@cpuset]", "numatune/memory[@nodeset]", "numatune/memnode")


class Disk(NamedTuple):
    path: str
    """For a volume of a named pool, the volume's name; for a network disk, its name on the server."""
    writable: bool
    pool: str = ""
    remote: bool = False
    """QEMU itself fetches it from another machine."""


class GuestCpu(NamedTuple):
    mode: str = ""
    model: str = ""
    added: frozenset[str] = frozenset()
    removed: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class Definition:
    vcpus: int
    memory_mib: float
    huge: bool
    arch: str
    cpu: GuestCpu | None
    """None if the CPU is emulated, and so the same everywhere."""
    disks: tuple[Disk, ...]
    drives: tuple[str, ...]
    """The targets, such as vda, on which a block job could run."""
    boot_files: tuple[Disk, ...]
    """What it needs to start, and carries in memory once it runs."""
    has_tpm_state: bool
    networks: tuple[str, ...]
    needs: frozenset[Feature]
    macs: tuple[str, ...]
    tie: Reason | None
    """What binds it to its host, whatever other hosts offer."""

    def with_next_boot(self, stored: Self) -> Self:
        """A running VM's stored definition moves with it, and may name devices that it does not use yet."""
        return replace(
            self,
            disks=tuple(dict.fromkeys(self.disks + stored.disks)),
            networks=tuple(dict.fromkeys(self.networks + stored.networks)),
            needs=self.needs | stored.needs,
            tie=self.tie or stored.tie,
        )


def parse_definition(xml: str) -> Definition:
    domain = fromstring(xml)
    drives = [disk for disk in domain.iterfind("devices/disk") if disk.find("source") is not None]
    os_type = attributes(domain, "os/type")
    return Definition(
        vcpus=int(attributes(domain, "vcpu").get("current") or domain.findtext("vcpu", "1")),
        memory_mib=int(domain.findtext("memory", "0")) / 1024,  # libvirt always writes KiB
        huge=domain.find("memoryBacking/hugepages") is not None,
        arch=os_type.get("arch", ""),
        cpu=_cpu(domain) if domain.get("type") != "qemu" else None,
        disks=tuple(disk for drive in drives for disk in _disks(drive)),
        drives=tuple(attributes(drive, "target").get("dev", "") for drive in drives),
        boot_files=tuple(_boot_files(domain)),
        has_tpm_state=domain.find("devices/tpm/backend[@type='emulator']") is not None,
        networks=tuple(values(domain, "devices/interface/source", "network")),
        needs=frozenset(_needs(domain, os_type)),
        macs=tuple(values(domain, "devices/interface/mac", "address")),
        tie=_tie(domain),
    )


def attributes(parent: Element, path: str) -> dict[str, str]:
    found = parent.find(path)
    return {} if found is None else found.attrib


def values(parent: Element, path: str, attribute: str) -> list[str]:
    return [element.attrib[attribute] for element in parent.iterfind(path) if attribute in element.attrib]


def machine_type(virtualisation: str, arch: str, machine: str) -> Feature:
    return Feature("machine type", f"{machine} ({arch}, {virtualisation})")


def is_loopback(server: str) -> bool:
    return server in ("", "localhost", "::1") or server.startswith("127.")


def _disks(drive: Element) -> list[Disk]:
    """The image itself and, as qcow2 can keep its data apart, its data file. Backing files are only read."""
    writable = drive.find("readonly") is None
    sources = [*drive.iterfind("source"), *drive.iterfind("source/dataStore/source")]
    backing = drive.iterfind(".//backingStore/source")
    disks = [*(_disk(source, writable) for source in sources), *(_disk(source, False) for source in backing)]
    return [disk for disk in disks if disk.path]


def _disk(source: Element, writable: bool) -> Disk:
    if protocol := source.get("protocol"):
        servers = [host.get("name", "") for host in source.iterfind("host")]
        return Disk(source.get("name", protocol), writable, remote=not servers or not all(map(is_loopback, servers)))
    path = source.get("volume") or source.get("file") or source.get("dev") or ""
    return Disk(path, writable, source.get("pool", ""))


def _boot_files(domain: Element) -> list[Disk]:
    files = [Disk(path, False) for tag in ("kernel", "initrd", "dtb") if (path := domain.findtext(f"os/{tag}"))]
    if path := domain.findtext("os/nvram", "").strip():
        files.append(Disk(path, True))
    return files + [_disk(source, True) for source in domain.iterfind("os/nvram/source")]


def _cpu(domain: Element) -> GuestCpu:
    features = {feature.get("name", ""): feature.get("policy", "require") for feature in domain.iterfind("cpu/feature")}
    return GuestCpu(
        mode=attributes(domain, "cpu").get("mode", "custom"),
        model=domain.findtext("cpu/model", ""),
        added=frozenset(name for name, policy in features.items() if policy in ("require", "force")),
        removed=frozenset(name for name, policy in features.items() if policy in ("disable", "forbid")),
    )


def _needs(domain: Element, os_type: dict[str, str]) -> list[Feature]:
    needs = [Feature("network filter", name) for name in values(domain, "devices/interface/filterref", "filter")]
    if "machine" in os_type:
        needs.append(machine_type(domain.get("type", ""), os_type.get("arch", ""), os_type["machine"]))
    for source in domain.iterfind("devices/interface/source"):
        if "network" not in source.attrib and (device := source.get("bridge") or source.get("dev")):
            needs.append(Feature("network interface", device))
    needs += [Feature("secret", uuid) for uuid in values(domain, "devices//secret", "uuid")]
    needs += [Feature("secret", usage) for usage in values(domain, "devices//secret", "usage")]
    needs += [Feature("secret", uuid) for uuid in values(domain, "devices/tpm/backend/encryption", "secret")]
    needs += [huge_pages(size) for size in values(domain, "memoryBacking/hugepages/page", "size")]
    labels = [label for label in domain.iterfind("seclabel") if label.get("type") != "none"]
    models = {label.get("model") for label in labels} & {"selinux", "apparmor"}
    return needs + [Feature("security driver", str(model)) for model in models]


def huge_pages(kib: str) -> Feature:
    return Feature("huge pages", f"of {kib} KiB")


def _tie(domain: Element) -> Reason | None:
    for path, device in _PASSTHROUGH.items():
        if domain.find(path) is not None:
            return Reason("passthrough", "it has passthrough of {device}", device=device)
    if any(domain.find(path) is not None for path in _PINS):
        return Reason("cpu_pinned", "it is pinned to CPUs or NUMA nodes of its host")
    if domain.find("launchSecurity") is not None:
        return Reason("encrypted_memory", "its memory is encrypted by its host's CPU")
    if attributes(domain, "cpu").get("migratable") == "off":
        return Reason("cpu_not_migratable", "its CPU is set to migratable='off'")
    if "invtsc" in _cpu(domain).added and domain.find("clock/timer[@name='tsc'][@frequency]") is None:
        return Reason("cpu_not_migratable", "its CPU has invtsc without a fixed TSC frequency")
    return None
