"""The real controller in the faulty room."""

import random
from contextlib import suppress

from powerd.cluster.actions import CallOff, CutPower, Drain, Move, Plan, Sleep, SwitchWorker, Wake
from powerd.cluster.fleet import Fleet
from powerd.cluster.reasons import Reason
from powerd.cluster.records import Request
from powerd.cluster.states import OURS
from powerd.control.controller import Controller
from powerd.control.pool import Wiring
from powerd.errors import StoreError
from powerd.settings.hosts import HostSettings
from powerd.settings.power import PowerSettings
from powerd.settings.root import Settings
from powerd.simulation.shadow import shadow_of
from tests.faults.inspector import Inspector
from tests.faults.memory_store import MemoryStore
from tests.faults.room import BOOT, SHUTDOWN, Bmc, Guest, Room

STEP = 10
START = 1_800_000_000.0
SIZES = {"a": (16, 32768), "b": (16, 32768), "c": (8, 16384), "d": (8, 16384), "e": (8, 16384), "f": (8, 16384)}


class HeldRunner:
    """Work waits until it is let go, so that things can happen between a plan and its commands."""

    def __init__(self):
        self.held = []

    def start(self, work, chore):
        self.held.append(work)

    def gather(self, reads):
        return [read() for read in reads]

    def let_go(self):
        held, self.held = self.held, []
        for work in held:
            work()


def reckless_planner(seed):
    """Asks for anything at all, as a faulty plug-in might."""
    dice, why = random.Random(seed), Reason("whim", "on a whim, with {n} to come", n=0)

    def plan(situation):
        vms, size = situation.snapshot.vms, len(situation.fleet.names)
        actions = []
        for _ in range(dice.randrange(12)):
            host, other = dice.randrange(size), dice.randrange(size)
            route = {vm: dice.choice((other, dice.randrange(size))) for vm in (vms.host == host).nonzero()[0].tolist()}
            choices = [Wake(host, why), Sleep(host, why), Drain(host, route, why)] * 2
            choices += [CallOff(host, why), CutPower(host, why)]
            if len(vms):
                vm = dice.randrange(len(vms))
                choices += [Move(vm, host, why)] * 3 + [SwitchWorker(vm, dice.random() < 0.5, why)]
            actions.append(dice.choice(choices))
        return Plan(tuple(actions), why)

    return plan


class Drill:
    def __init__(self, mode="live", planner=None, always_on=(), force_off=(), **sections):
        hosts = [
            HostSettings(
                name=name,
                boot_time=BOOT,
                shutdown_time=SHUTDOWN,
                always_on=name in always_on,
                power=PowerSettings(driver="faulty", force_off=name in force_off),
            )
            for name in SIZES
        ]
        limits = {"boots": 1, "drains": 1, "shutdowns": 1, "migrations": 2}
        defaults = {"forecast": {"step": STEP}, "limits": limits, "policy": {"spare_hosts": 0}}
        self.settings = Settings(mode=mode, interval=STEP, hosts=hosts, **(defaults | sections))
        self.inspector = Inspector(self)
        self.room = Room(SIZES, self._on_command)
        self.store = MemoryStore(len(SIZES))
        self.clock, self.ticks, self.commands, self.log = START, 0, [], []
        self._planner, self._named, self.switchable = planner, 0, set(SIZES)
        self.restart()

    def _on_command(self, kind, subject):
        self.commands.append((kind, subject))
        self.inspector.command(kind, subject)

    def restart(self, platform_remembers=False):
        """As after kill -9: work that had not begun is lost, and so is all that was not stored."""
        self.runner, self.room.seen = HeldRunner(), self.room.seen if platform_remembers else {}
        wiring = Wiring(
            self.room, {name: Bmc(self.room, name) for name in self.switchable}, runs_hooks=True, planner=self._planner
        )
        if self.settings.mode == "dry-run":
            wiring = shadow_of(wiring, Fleet(self.settings.hosts))
        self.controller = Controller(self.settings, {"default": wiring}, self.store, self.runner)

    def tick(self):
        """Its commands are sent at the start of the next, or by `runner.let_go`."""
        self.runner.let_go()
        self.room.pass_time(STEP)
        self.clock += STEP
        self.ticks += 1
        before, self.store.events = self.store.saved, []
        with suppress(StoreError):  # at start-up, when there is nothing to act on
            for decision in self.controller.tick(self.clock):
                self.inspector.require(any(map(str.isdigit, decision.sentence)) or decision.done, "no sentence")
                self.log += [event.text for event in decision.events]
                self.sentence = decision.sentence
        if self.settings.mode == "live" and not self.store.failing:
            self.inspector.tick(before, self.store.saved, self.store.events, urgent=self._planner is None)
        assert not self.inspector.broken, "\n".join([*self.inspector.broken, "after:", *self.log[-30:]])

    def run(self, ticks):
        for _ in range(ticks):
            self.tick()

    def run_until(self, condition, ticks=60):
        for _ in range(ticks):
            self.tick()
            if condition():
                return
        raise AssertionError("\n".join(["it never happened:", *self.log[-30:], self.sentence]))

    def start_guest(self, host, memory_mib=2048, cpu=0.2, **traits):
        """Does nothing where a person could not."""
        if self.room.machines[host].answers and self.room.free_mib(host) >= memory_mib:
            self._named += 1
            guest = Guest(f"vm{self._named:03}", host, memory_mib, cpu, **traits)
            self.room.guests[guest.name] = guest
            return guest
        return None

    def switch_off_by_hand(self, host):
        # No one could tell a person's button from powerd's own command, if both came between two ticks.
        self.runner.let_go()
        known = self.controller.pools["default"].books.ledger if self.controller.pools else self.store.saved
        row = list(SIZES).index(host)
        ours = known.hosts[row].state in OURS or self.store.saved.hosts[row].state in OURS
        if self.room.machines[host].phase != "off":
            self.room.lose_power(self.room.machines[host], "either" if ours else "person")

    def request(self, kind, host=None, until=None):
        self.store.add_request(Request(kind, self.clock, host, until))
        if kind == "resume" and host:
            self.inspector.handed.add(host)

    def set_clock(self, seconds):
        self.runner.let_go()
        self.clock += seconds
        self.controller.clock_jumped(seconds, self.clock + STEP)
        self.inspector.jump = seconds
        self.inspector.moved_at = {name: at + seconds for name, at in self.inspector.moved_at.items()}

    def state(self, host):
        return self.store.saved.hosts[list(SIZES).index(host)].state.label

    def hosts_in(self, state):
        return [name for name in SIZES if self.state(name) == state]

    def sent(self, kind):
        return [subject for other, subject in self.commands if other == kind]

    def said(self, words):
        return any(words in line for line in self.log)
