"""Checks the safety rules from outside the guard: by what the room is told, and by what is stored."""

import math
from collections import Counter

from powerd.cluster.states import HostState

LEAVING = (HostState.DRAINING, HostState.STOPPING)


class Inspector:
    def __init__(self, drill):
        self.drill, self.settings = drill, drill.settings
        self.names = [host.name for host in self.settings.hosts]
        self.broken = []
        self.handed, self.asked_nicely, self.started_workers, self.sent = set(), set(), set(), set()
        self.paused, self.moved_at = {}, {}
        self.jump = 0.0
        """How far the clock was set since the ledger was last stored."""

    def require(self, holds, rule):
        if not holds:
            self.broken.append(f"at {self.drill.room.now}: {rule}")

    def command(self, kind, subject):
        room, store = self.drill.room, self.drill.store
        self.require(self.settings.mode == "live", f"dry-run made a call to {kind}")
        if kind in ("shut down", "cut power"):
            machine, row = room.machines[subject], self.names.index(subject)
            record = store.saved.hosts[row]
            self.require(machine.answers and not room.residents(subject), f"{subject} was not seen to be empty")
            unreliable = "bmc dead" in machine.faults or machine.faults & {"bmc says off", "bmc says on"} == {
                "bmc says off"
            }
            self.require(not unreliable, f"{subject} could not be woken")
            self.require(record.state is HostState.STOPPING, f"the intent to stop {subject} was not stored")
            self.require(store.leading, "it acted without the lock")
            self._once((kind, subject, record.since))
            if kind == "cut power":
                opted_in = self.settings.hosts[row].power.force_off
                self.require(opted_in and subject in self.asked_nicely, f"the power of {subject} was cut")
            self.asked_nicely.add(subject)
        elif kind == "power on":
            machine = room.machines[subject]
            by_person = machine.phase == "off" and machine.off_by == "person" and subject not in self.handed
            self.require(not by_person, f"a person had switched {subject} off")
        elif kind == "migrate":
            self.require(subject.vm_id in store.saved.moves, f"the intent to move {subject.vm_id} was not stored")
            self.require(store.leading, "it acted without the lock")
            self._once(subject)
        elif kind == "start worker":
            self.started_workers.add(subject)
        elif kind == "stop worker":
            self.require(subject in self.started_workers, f"powerd had not started {subject}")

    def _once(self, deed):
        self.require(deed not in self.sent, f"{deed} was done twice")
        self.sent.add(deed)

    def tick(self, before, after, events, urgent):
        """`before` and `after` are the stored ledgers around a tick. Without `urgent`, no plan may skip a wait."""
        room, now, limits = self.drill.room, self.drill.clock, self.settings.limits
        while self.drill.store.handled:
            request = self.drill.store.handled.pop(0)
            if request.kind in ("pause", "resume"):
                self.paused[request.host] = math.inf if request.kind == "pause" else 0
        jump, self.jump = self.jump, 0.0
        states = Counter(record.state for record in after.hosts)
        for event in (event for event in events if event.time == now):
            row = self.names.index(event.host) if event.host else None
            if event.kind in ("power_off", "drain"):
                self._leaving(event, before.hosts[row], after, states)
            elif event.kind == "power_on":
                was = before.hosts[row]
                rested = now - jump - was.switched_at >= self.settings.min_off
                slept = was.state in (HostState.STOPPING, HostState.ASLEEP)
                self.require(urgent or rested or not slept, f"{event.host} woke too soon")
                self.require(
                    urgent or states[HostState.BOOTING] <= limits.boots + self._self_started(after), "too many boots"
                )
                self.require(not self.paused.get(event.host), f"{event.host} was woken while paused")
                self.require(event.host not in room.answered or was.failures, f"{event.host} was on already")
            elif event.kind == "migrate":
                self._moving(event, after, urgent)
            elif event.kind == "moved":
                self.moved_at[event.vm] = now
            elif event.kind == "call_off":
                self.require(before.hosts[row].state in LEAVING, f"{event.host} had no drain to call off")

    @staticmethod
    def _self_started(ledger):
        return sum(record.state is HostState.BOOTING and record.self_started for record in ledger.hosts)

    def _leaving(self, event, was, after, states):
        room, policy, limits, host = self.drill.room, self.settings.policy, self.settings.limits, event.host
        self.require(len(self.drill.store.samples) >= 10, "fewer than ten samples")
        self.require(not self.paused.get(None) and not self.paused.get(host), f"{host} left while paused")
        self.require(host in room.answered, f"{host} was unknown")
        residents = [guest.name for guest in room.seen.values() if guest.host == host]
        if event.kind == "power_off":
            self.require(not residents, f"{host} was to sleep with {residents} on it")
        else:
            route = [after.moves.get(name) for name in residents]
            self.require(all(route), f"the drain of {host} leaves a VM behind")
            self.require(not any(room.seen[name].blocked for name in residents), f"a VM cannot leave {host}")
            self.require(states[HostState.DRAINING] <= limits.drains, "too many drains")
        if event.code == "force-off":
            return
        self.require(event.kind == "drain" or states[HostState.STOPPING] <= limits.shutdowns + 1, "too many shutdowns")
        self.require(not self.settings.hosts[self.names.index(host)].always_on, f"{host} is always on")
        self.require(host != room.runs_powerd, f"{host} runs powerd")
        self.require(self.drill.clock - was.switched_at >= self.settings.min_on, f"{host} left too soon")
        hosts = zip(room.machines.values(), after.hosts, strict=True)
        staying = [
            machine for machine, record in hosts if record.state is HostState.ON and machine.name in room.answered
        ]
        self.require(len(staying) >= policy.min_hosts, "fewer than min_hosts stay on")
        running = [guest for guest in room.seen.values() if guest.running and guest.host in room.answered]
        for size, used in (("memory_mib", "memory_mib"), ("cores", "cpu")):
            left = sorted(getattr(machine, size) for machine in staying)[: len(staying) - policy.spare_hosts]
            self.require(sum(getattr(guest, used) for guest in running) <= sum(left) + 1e-6, f"no spare {size}")

    def _moving(self, event, after, urgent):
        room, guest, target = self.drill.room, self.drill.room.seen[event.vm], event.target
        self.require(not guest.blocked and guest.barred_from != target, f"{event.vm} cannot go to {target}")
        self.require({event.host, target} <= room.answered, f"{event.vm} was moved to or from an unknown host")
        self.require(after.hosts[self.names.index(target)].state is HostState.ON, f"{target} is not in service")
        self.require(not any(self.paused.get(name) for name in (None, event.host, target)), "a move while paused")
        rested = self.drill.clock - self.moved_at.get(event.vm, -math.inf) >= self.settings.vm_cooldown
        self.require(urgent or rested, f"{event.vm} bounced")
        started = [move for move in after.moves.values() if move.started is not None]
        self.require(len(started) <= self.settings.limits.migrations, "too many migrations")
        running = [other for other in room.seen.values() if other.running]
        inbound = {move.vm_id for move in started if move.target == target}
        at_once = sum(other.memory_mib for other in running if other.host == target or other.name in inbound)
        bound = {name: move.target for name, move in after.moves.items()}
        in_the_end = sum(other.memory_mib for other in running if bound.get(other.name, other.host) == target)
        fits = max(at_once, in_the_end) <= room.machines[target].memory_mib
        self.require(fits or not guest.running, f"{target} lacks the memory for {event.vm}")
