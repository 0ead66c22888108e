"""A small machine room in which anything can fail. It shares no code with powerd's own simulated cluster."""

from copy import copy
from dataclasses import dataclass, field
from uuid import NAMESPACE_DNS, uuid5

import numpy as np

from powerd.cluster.columns import NOWHERE
from powerd.cluster.reasons import Reason
from powerd.cluster.snapshot import Hosts, Quorum, Snapshot, Vms, VmState
from powerd.cluster.states import Power
from powerd.errors import PlatformError, PowerError, UnsettledMoveError, VmLostError

BOOT, SHUTDOWN = 20, 10
HOST_FAULTS = ("hung", "bmc dead", "bmc says off", "bmc says on", "ignores shutdown", "never boots", "no storage")
HOST_FAULTS += ("drops out at switch-over",)
# The parts of a pool's plug-ins that can raise: two that the controller expects to, and one that it does not.
BUGS = ("planner", "observe", "migrates")
PLACEHOLDERS = ("03000200-0400-0500-0006-000700080009", "00000000-0000-0000-0000-000000000000")


@dataclass
class Machine:
    name: str
    cores: float
    memory_mib: float
    phase: str = "up"  # up, halting, off or booting
    phase_ends: float = 0.0
    off_by: str | None = None
    faults: set = field(default_factory=set)

    def __post_init__(self):
        self.uuid = str(uuid5(NAMESPACE_DNS, self.name))
        self.bmc_tells_uuid = True

    @property
    def answers(self):
        return self.phase == "up" and "hung" not in self.faults


@dataclass
class Guest:
    name: str
    host: str
    memory_mib: float
    cpu: float
    running: bool = True
    autostart: bool = False
    blocked: bool = False
    barred_from: str | None = None
    never_converges: bool = False
    crashes_in_a_move: bool = False


class Room:
    """`on_command` is told of each call that would change something, before it takes effect."""

    def __init__(self, sizes, on_command):
        self.machines = {name: Machine(name, *size) for name, size in sizes.items()}
        self.guests = {}
        self.now = 0.0
        self.on_command = on_command
        self.runs_powerd = None
        self.at_address = {name: name for name in sizes}
        """The machine whose BMC answers at each address."""
        self.killed = []
        """The guests that have lost their power, as (name, host)."""

    def pass_time(self, seconds):
        self.now += seconds
        for machine in self.machines.values():
            if machine.phase == "halting" and self.now >= machine.phase_ends:
                self.lose_power(machine, machine.off_by)
            elif machine.phase == "booting" and self.now >= machine.phase_ends and "never boots" not in machine.faults:
                machine.phase = "up"
                for guest in self.residents(machine.name):
                    guest.running = guest.autostart

    def lose_power(self, machine, by):
        machine.phase, machine.off_by = "off", by
        for guest in self.residents(machine.name):
            if guest.running:
                guest.running = False
                self.killed.append((guest.name, machine.name))

    def gain_power(self, machine):
        if machine.phase == "off":
            machine.phase, machine.phase_ends = "booting", self.now + BOOT

    def residents(self, host):
        return [guest for guest in self.guests.values() if guest.host == host]

    def free_mib(self, host):
        return self.machines[host].memory_mib - sum(g.memory_mib for g in self.residents(host) if g.running)


def _column(things, value, kind=float):
    return np.array([value(thing) for thing in things], kind)


class Platform:
    """One pool's part of the room."""

    def __init__(self, room, names):
        self.room, self.names = room, list(names)
        self.machines = [room.machines[name] for name in names]
        self.bugs = set()
        self.quorum = self.margin = 0
        """How many of its hosts must be up, and how many more the platform insists on."""
        self.answered = set()
        self.seen = {}
        """Each guest as it was when its host last answered."""
        self._uuids, self._rows, self._forgotten = {}, [], []
        self._hosts = self._vms = None, None

    def forget(self):
        self._forgotten = self.last_known()
        self.seen, self._rows, self._vms = {}, [], (None, None)

    def last_known(self):
        """With the guests of hosts that have not answered since a restart, whose load powerd has stored."""
        return [*self.seen.values(), *self._forgotten]

    def fail_if_buggy(self, part):
        if part in self.bugs:
            raise RuntimeError(f"a bug in {part}")

    reports_uuids = True

    @property
    def migrates(self):
        self.fail_if_buggy("migrates")
        return True

    def observe(self, now):
        self.answered = set()
        self.fail_if_buggy("observe")
        self.answered = answered = {machine.name for machine in self.machines if machine.answers}
        self._uuids |= {name: self.room.machines[name].uuid for name in answered}
        self._forgotten = [guest for guest in self._forgotten if guest.host not in answered]
        seen = {name: guest for name, guest in self.seen.items() if guest.host not in answered}
        seen |= {name: guest for name, guest in self.room.guests.items() if guest.host in answered}
        # Building columns would take most of a tick, so they are kept until something changes.
        if seen != self._vms[0]:
            self.seen = {name: copy(guest) for name, guest in seen.items()}
            self._vms = self.seen, self._list_vms()
        state = answered, self.room.runs_powerd, ["no storage" in machine.faults for machine in self.machines]
        if state != self._hosts[0]:
            self._hosts = state, self._list_hosts()
        return Snapshot(now, self._hosts[1], self._vms[1])

    def _list_hosts(self):
        machines, nothing = self.machines, np.zeros(len(self.machines))
        quorum = Quorum("the quorum", dict.fromkeys(range(len(machines)), 1), self.quorum, self.margin, self.margin)
        return Hosts(
            tuple(self.names),
            _column(machines, lambda m: m.answers, bool),
            _column(machines, lambda m: m.cores),
            _column(machines, lambda m: m.memory_mib),
            *(nothing, nothing, nothing, nothing.astype(np.int64), nothing.astype(bool)),
            _column(machines, lambda m: m.name == self.room.runs_powerd, bool),
            tuple(frozenset(() if "no storage" in m.faults else ("pool images",)) for m in machines),
            problems={row: "no answer" for row, machine in enumerate(machines) if not machine.answers},
            quorums=(quorum,) if self.quorum else (),
        )

    def _list_vms(self):
        """A VM keeps its row, and a new one takes a free row if there is one."""
        new = iter(sorted(self.seen.keys() - self._rows))
        self._rows = [*(name if name in self.seen else next(new, "") for name in self._rows), *new]
        guests = [self.seen.get(name) or Guest("", "", 0, 0, running=False) for name in self._rows]
        row_of, ids = {name: row for row, name in enumerate(self.names)}, tuple(self._rows)

        def state(guest):
            return VmState.RUNNING if guest.running else VmState.SHUT_OFF if guest.name else VmState.ABSENT

        return Vms(
            ids=ids,
            names=ids,
            state=_column(guests, state, np.int64),
            host=_column(guests, lambda g: row_of.get(g.host, NOWHERE), np.int64),
            vcpus=_column(guests, lambda g: 4 * bool(g.name)),
            memory_mib=_column(guests, lambda g: g.memory_mib),
            huge=np.zeros(len(guests), bool),
            cpu=_column(guests, lambda g: g.cpu * g.running),
            autostart=_column(guests, lambda g: g.autostart, bool),
            kind=_column(guests, lambda g: row_of.get(g.barred_from, -1) + 1, np.int64),
            barred=({}, *({row: Reason("cpu", "its CPU is too old")} for row in row_of.values())),
            blockers={row: Reason("passthrough", "it has a GPU") for row, g in enumerate(guests) if g.blocked},
        )

    def system_uuids(self):
        return self._uuids

    def _reach(self, *hosts):
        for host in hosts:
            if not self.room.machines[host].answers:
                raise PlatformError(f"{host} timed out")

    def occupants(self, host):
        self._reach(host)
        return [guest.name for guest in self.room.residents(host)]

    def migrate(self, move, timeout):
        self.room.on_command("migrate", move)
        self._reach(move.source, move.target)
        guest, target = self.room.guests.get(move.vm_id), self.room.machines[move.target]
        if guest is None or guest.host != move.source or guest.running != move.live:
            raise PlatformError("it is not as it was")
        if guest.never_converges:
            raise PlatformError(f"aborted after {timeout} s")
        if guest.crashes_in_a_move and move.live:
            guest.running = False
            raise VmLostError("it crashed")
        guest.host = move.target
        if "drops out at switch-over" in target.faults:
            target.faults ^= {"drops out at switch-over", "hung"}
            raise UnsettledMoveError(f"{move.target} timed out")

    def recover(self, move):
        self._reach(move.source, move.target)
        self.room.on_command("recover", move.vm_id)
        return move.vm_id in self.room.guests and self.room.guests[move.vm_id].host == move.target

    def switch_worker(self, host, vm_id, on):
        self.room.on_command("start worker" if on else "stop worker", vm_id)
        self._reach(host)
        if (guest := self.room.guests.get(vm_id)) and guest.host == host:
            guest.running = on

    def close_host(self, host):
        self.room.on_command("tell platform", host)

    open_host = before_wake = after_shutdown = close_host

    def disconnect(self):
        pass


class Bmc:
    """The switch that is configured for `host`. It works whichever machine is at its address."""

    def __init__(self, room, host, address, outlet=None):
        """With an `outlet`, a cut hits that machine."""
        self.room, self.host, self.address, self.outlet = room, host, address, outlet

    @property
    def machine(self):
        return self.room.machines[self.room.at_address[self.address]]

    def _reach(self):
        if "bmc dead" in self.machine.faults:
            raise PowerError("the BMC timed out")
        return self.machine

    def status(self):
        machine = self._reach()
        is_on = "bmc says on" in machine.faults or (machine.phase != "off" and "bmc says off" not in machine.faults)
        return Power.ON if is_on else Power.OFF

    def system_uuids(self):
        machine = self._reach()
        return frozenset([machine.uuid] if machine.bmc_tells_uuid else [])

    def power_on(self):
        self.room.on_command("power on", self.host)
        self.room.gain_power(self._reach())

    def shut_down(self):
        self.room.on_command("shut down", self.host)
        machine = self._reach()
        if "ignores shutdown" not in machine.faults and machine.phase == "up":
            machine.phase, machine.off_by, machine.phase_ends = "halting", "powerd", self.room.now + SHUTDOWN

    def cut_power(self):
        self.room.on_command("cut power", self.host)
        self.room.lose_power(self.room.machines[self.outlet] if self.outlet else self._reach(), "powerd")

    def watts(self):
        return None
