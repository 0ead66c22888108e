"""The guard's own account of a pool as actions are released. It shares no arithmetic with the planner."""

from collections import Counter
from copy import copy
from functools import cached_property
from typing import Self

import numpy as np

from powerd.cluster.actions import Action, CallOff, Drain, Move, Sleep, SwitchWorker, Wake
from powerd.cluster.columns import NOWHERE, Floats, Ints, Mask
from powerd.cluster.reasons import Reason
from powerd.cluster.situation import Situation
from powerd.cluster.states import HostState
from powerd.policy import rules

_ROUNDING = 1e-6


class Tally:
    def __init__(self, situation: Situation) -> None:
        self.situation = situation
        self.serving = situation.serving.copy()
        self.destination = situation.destination.copy()
        self.free = rules.free_slots(situation)
        self.switched: set[int] = set()
        self.called_off: set[int] = set()
        self.moving: set[int] = set()
        self.arrivals: Counter[int] = Counter()
        self.traffic: Counter[int] = Counter()
        self._inbound = dict(situation.snapshot.vms.incoming)
        self._movable: dict[bool, Mask] = {}
        for move in situation.ledger.moves.values():
            if move.started is not None:
                source, target = situation.fleet.row_of[move.source], situation.fleet.row_of[move.target]
                self.traffic.update((source, target))
                vm = situation.snapshot.vms.row_of.get(move.vm_id)
                if vm is not None and situation.snapshot.vms.host[vm] != target:
                    self._inbound[vm] = target

    @cached_property
    def freeze(self) -> Reason | None:
        return rules.freeze(self.situation)

    @cached_property
    def may_sleep(self) -> Mask:
        return rules.may_sleep(self.situation)

    def may_move(self, urgent: bool) -> Mask:
        if urgent not in self._movable:
            self._movable[urgent] = rules.may_move(self.situation, urgent)
        return self._movable[urgent]

    @cached_property
    def rack_boots(self) -> Counter[str | None]:
        booting = np.flatnonzero(self.situation.ledger.hosts_in(HostState.BOOTING))
        boots = Counter(self.situation.fleet.racks[host] for host in booting)
        for rack, count in self.situation.other_boots.items():
            boots[rack] += count
        return boots

    @cached_property
    def _room_in_the_end(self) -> Floats:
        return self._room(self.destination)

    @cached_property
    def _room_now(self) -> Floats:
        """A VM holds memory on both hosts while it moves."""
        room = self._room(self.situation.snapshot.vms.host)
        for vm, target in self._inbound.items():
            room[self._pages(vm), target] -= self._mib(vm)
        return room

    def _room(self, host_of: Ints) -> Floats:
        """Free memory by host: ordinary pages in row 0, huge ones in row 1."""
        hosts, vms = self.situation.snapshot.hosts, self.situation.snapshot.vms
        cells = (host_of - NOWHERE) * 2 + vms.huge
        used = np.bincount(cells, vms.memory_mib * vms.active, 2 * len(hosts) + 2).reshape(-1, 2)[1:].T
        room: Floats = np.stack([self.situation.usable_mib - hosts.fixed_mib, hosts.huge_mib]) - used
        return room

    def _pages(self, vm: int) -> int:
        return int(self.situation.snapshot.vms.huge[vm])

    def _mib(self, vm: int) -> float:
        vms = self.situation.snapshot.vms
        return float(vms.memory_mib[vm]) if vms.active[vm] else 0.0

    def fits_in_the_end(self, vm: int, host: int) -> bool:
        extra = 0.0 if self.destination[vm] == host else self._mib(vm)
        return bool(self._room_in_the_end[self._pages(vm), host] + _ROUNDING >= extra)

    def fits_now(self, vm: int, host: int) -> bool:
        return bool(self._room_now[self._pages(vm), host] + _ROUNDING >= self._mib(vm))

    def has_room_to_start(self, vm: int) -> bool:
        vms = self.situation.snapshot.vms
        cell = self._pages(vm), vms.host[vm]
        return bool(min(self._room_now[cell], self._room_in_the_end[cell]) >= vms.memory_mib[vm])

    def trial(self) -> Self:
        """A copy on which VMs can be rerouted."""
        trial = copy(self)
        trial._room_in_the_end = self._room_in_the_end.copy()
        trial.destination, trial.arrivals = self.destination.copy(), Counter()
        return trial

    def reroute(self, vm: int, target: int) -> None:
        room = self._room_in_the_end[self._pages(vm)]
        room[self.destination[vm]] += self._mib(vm)
        room[target] -= self._mib(vm)
        self.destination[vm] = target
        self.arrivals[target] += 1

    def count(self, action: Action) -> None:
        vms = self.situation.snapshot.vms
        match action:
            case Move(vm, target):
                self.reroute(vm, target)
                self._room_now[self._pages(vm), target] -= self._mib(vm)
                self.moving.add(vm)
                self.traffic.update((int(vms.host[vm]), target))
                self.free = self.free._replace(migrations=self.free.migrations - 1)
            case SwitchWorker(vm, on):
                self.moving.add(vm)
                if on and not vms.active[vm]:
                    for room in (self._room_now, self._room_in_the_end):
                        room[self._pages(vm), vms.host[vm]] -= vms.memory_mib[vm]
            case _:
                self.switched.add(action.host)
                self.serving[action.host] = False
        match action:
            case Wake(host):
                self.rack_boots[self.situation.fleet.racks[host]] += 1
                self.free = self.free._replace(boots=self.free.boots - 1)
            case CallOff(host):
                self.called_off.add(host)
            case Sleep():
                self.free = self.free._replace(shutdowns=self.free.shutdowns - 1)
            case Drain(_, route):
                for vm, target in route.items():
                    self.reroute(vm, target)
                self.free = self.free._replace(drains=self.free.drains - 1)
