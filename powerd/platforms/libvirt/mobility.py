"""Decides whether a VM can leave its host, and what another host must offer to take it."""

from typing import NamedTuple

from powerd.cluster.reasons import Reason
from powerd.platforms.libvirt.definition import Definition, Disk
from powerd.platforms.libvirt.host import Host
from powerd.platforms.readings import Feature, local_disk


class Mobility(NamedTuple):
    blocker: Reason | None
    needs: frozenset[Feature] = frozenset()
    volumes: tuple[Feature, ...] = ()


def mobility(
    vm: Definition, active: bool, host: Host, model_features: frozenset[str], portable_networks: tuple[str, ...]
) -> Mobility:
    """`model_features` are those that the VM's CPU model stands for."""
    if vm.tie:
        return Mobility(vm.tie)
    if not active and vm.has_tpm_state:
        return Mobility(Reason("local_tpm", "it is shut off, and its TPM state would stay behind"))
    needs, volumes = set(vm.needs), []
    for name in vm.networks:
        network = host.networks.get(name)
        if network is None:
            return Mobility(Reason("network_down", "its network {name} is not active on its host", name=name))
        if network.host_is_gateway and name not in portable_networks:
            return Mobility(Reason("host_network", "its host is the gateway of its network {name}", name=name))
        needs.add(network.feature)
    for disk in vm.disks if active else vm.disks + vm.boot_files:
        proof = _disk_proof(disk, active, host)
        if isinstance(proof, Reason):
            return Mobility(proof)
        if proof:
            needs.add(proof)
            if disk.writable and proof.kind == "volume":
                volumes.append(proof)
        if disk.pool:
            needs.add(host.storage.named(disk.pool))
    if active:
        needs.update(_cpu_needs(vm, host, model_features))
    return Mobility(None, frozenset(needs), tuple(volumes))


def _disk_proof(disk: Disk, active: bool, host: Host) -> Feature | Reason | None:
    """A live migration fails harmlessly if the target cannot open a disk. An offline one checks nothing."""
    path = host.storage.path(disk)
    if active and disk.remote:
        return None
    if shared := host.storage.proof_of_sharing(path):
        return shared
    reachable = disk.remote or host.storage.is_declared_shared(path)
    if disk.writable and not reachable:
        return local_disk(path)
    if active:
        return None
    copy = None if disk.writable else host.storage.proof_of_copy(path)
    return copy or Reason(
        "disk_unverified", "it is shut off, and no storage pool shows {path} on other hosts", path=path
    )


def _cpu_needs(vm: Definition, host: Host, model_features: frozenset[str]) -> list[Feature]:
    """A running guest keeps the CPU that it booted with. Features that its own host lacks are emulated."""
    if vm.cpu is None:
        return []
    if vm.cpu.mode != "custom":
        return [host.exact_cpu]
    features = ((model_features | vm.cpu.added) - vm.cpu.removed) & host.cpu_features
    return [host.cpu_vendor, *(Feature("CPU feature", name) for name in features)]
