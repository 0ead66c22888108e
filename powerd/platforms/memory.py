"""Carries what is known about hosts that cannot be asked over a restart or a reload."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from pydantic import BaseModel, ValidationError

from powerd.cluster.reasons import Reason
from powerd.cluster.snapshot import VmState
from powerd.platforms.inventory import Inventory
from powerd.platforms.readings import Feature, HostFacts, HostReading, VmReading

_UNREAD = Reason("host_unreadable", "its host does not answer")


class _Vm(BaseModel):
    id: str
    name: str
    state: VmState
    vcpus: float
    memory_mib: float
    huge: bool
    autostart: bool
    is_powerd: bool


class _Host(BaseModel):
    facts: HostFacts
    offer: int
    vms: list[_Vm]


class _Memory(BaseModel):
    offers: list[frozenset[Feature]]
    """Hosts that are alike share one."""
    hosts: dict[str, _Host]
    cores: dict[str, float]


def dump(inventory: Inventory, silent: Collection[str]) -> bytes:
    """Only the VMs of silent hosts are kept, so the result seldom changes."""
    offers: dict[frozenset[Feature], int] = {}
    hosts = {
        name: _Host(
            facts=replace(reading.facts, offers=frozenset()),
            offer=offers.setdefault(reading.facts.offers, len(offers)),
            vms=[_Vm.model_validate(vm._asdict()) for vm in reading.vms] if name in silent else [],
        )
        for name, reading in inventory.readings.items()
    }
    known = inventory.meter.cores
    cores = {vm.id: known[vm.id] for host in hosts.values() for vm in host.vms if vm.id in known}
    return _Memory(offers=list(offers), hosts=hosts, cores=cores).model_dump_json().encode()


def load(inventory: Inventory, dumped: bytes, hosts: Collection[str]) -> None:
    with suppress(ValidationError):  # it is only a cache: without it, hosts are unknown until they answer
        memory = _Memory.model_validate_json(dumped)
        inventory.meter.cores.update(memory.cores)
        for name, host in memory.hosts.items():
            if name in hosts:
                vms = tuple(VmReading(**dict(vm), blocker=_UNREAD) for vm in host.vms)
                inventory.readings[name] = HostReading(replace(host.facts, offers=memory.offers[host.offer]), vms, 0.0)
