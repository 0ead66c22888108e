"""Checks the safety rules from outside the guard: by what the room is told, and by what is stored."""

import math

from powerd.cluster.states import HostState
from tests.faults.room import PLACEHOLDERS

LEAVING = (HostState.DRAINING, HostState.STOPPING)
ROUNDING = 1e-6
TICKS_TO_REPORT_A_LOSS = 3


class Inspector:
    """Judges each command as it is sent, and hands each stored tick to the inspector of its pool."""

    def __init__(self, drill):
        self.drill, self.room, self.store = drill, drill.room, drill.store
        self.pools = {pool: PoolInspector(self, pool) for pool in drill.pools}
        self.broken = []
        self.handed, self.asked_nicely, self.started_workers, self.sent = set(), set(), set(), set()
        self.paused, self.held, self.proofs = {}, {}, {}
        self.redirected = set()
        """Hosts whose address has passed to another BMC, which powerd learns only when it next asks."""
        self.unrecorded_wakes, self.just_resumed = set(), set()
        self.drained = {}
        """What an operator asked for each host that they have drained."""
        self.jump = 0.0
        """How far the clock was set since the last tick."""

    def require(self, holds, rule):
        if not holds:
            self.broken.append(f"at {self.room.now}: {rule}")

    def typed(self, request):
        until, host = request.until or math.inf, request.host
        if request.kind == "pause":
            self.paused[host] = until
        elif request.kind == "drain":
            self.paused.pop(host, None)
            self.drained[host] = request.facts
            self.held[host] = True
        elif request.kind == "resume":
            self.drained.pop(host, None)
            self.paused.pop(host, None)
            self.handed.add(host)
            self.just_resumed.add(host)
        elif request.kind == "wake":
            self.held |= dict.fromkeys([host] if host else self.drill.hosts, True)
        elif request.kind == "proved":
            self.proofs[host] = self.drill.bmcs[host].address

    def clock_was_set(self, seconds):
        """A pause keeps its length, so one that is over stays over."""
        self.jump += seconds
        self.sent.clear()  # commands are told apart by their times, which may now come again
        self.paused = {host: until + seconds for host, until in self.paused.items()}

    def is_paused(self, *hosts):
        return any(self.paused.get(host, 0) > self.drill.clock for host in hosts)

    def forgive_the_unstored(self):
        self.unrecorded_wakes.clear()

    def owns_switch(self, host):
        return host in self.drill.bmcs and self.drill.bmcs[host].machine.name == host

    def is_proved(self, host):
        if not self.owns_switch(host):
            return False
        machine = self.room.machines[host]
        twins = [
            other for other in self.drill.hosts if other != host and self.room.machines[other].uuid == machine.uuid
        ]
        by_uuid = machine.bmc_tells_uuid and machine.uuid not in PLACEHOLDERS and not twins
        return by_uuid or self.proofs.get(host) == self.drill.bmcs[host].address

    def command(self, kind, subject):
        self.require(self.drill.settings.mode == "live", f"dry-run made a call to {kind}")
        if kind in ("shut down", "cut power", "migrate"):
            self.require(self.store.leads(), "it acted without the lock")
        if kind in ("shut down", "cut power"):
            self._switching_off(kind, subject)
        elif kind == "power on":
            machine = self.room.machines[subject]
            by_person = machine.phase == "off" and machine.off_by == "person" and subject not in self.handed
            self.require(not by_person, f"a person had switched {subject} off")
            if self.drill.record(subject).state is not HostState.BOOTING and not self.store.works:
                self.unrecorded_wakes.add(subject)
        elif kind == "migrate":
            stored = self.store.ledgers[self.drill.pool_of[subject.source]].moves
            self.require(subject.vm_id in stored, f"the intent to move {subject.vm_id} was not stored")
            self.require(not self.drill.settings.hooks.before_move, f"the move of {subject.vm_id} was vetoed")
            self._once(subject)
        elif kind == "start worker":
            self.started_workers.add(subject)
        elif kind == "stop worker":
            self.require(subject in self.started_workers, f"powerd had not started {subject}")

    def _switching_off(self, kind, host):
        machine, record = self.drill.bmcs[host].machine, self.drill.record(host)
        self.require(machine.name == host, f"{machine.name} was switched off in place of {host}")
        self.require(self.is_proved(host), f"the switch of {host} was used without a proof")
        self.require(machine.answers and not self.room.residents(host), f"{host} was not seen to be empty")
        says_off = "bmc says off" in machine.faults and "bmc says on" not in machine.faults
        self.require(not says_off and "bmc dead" not in machine.faults, f"{host} could not be woken")
        self.require(record.state is HostState.STOPPING, f"the intent to stop {host} was not stored")
        self.require(not self.is_paused(None, host), f"{host} was switched off after a pause")
        self.require(self.drained.get(host, {"off": 1}).get("off"), f"{host} was switched off while drained")
        self.require(not self.drill.settings.hooks.before_sleep, f"the sleep of {host} was vetoed")
        self._once((kind, host, record.since))
        if kind == "cut power":
            opted_in = self.drill.hosts[host].power.force_off
            self.require(opted_in and host in self.asked_nicely, f"the power of {host} was cut")
            self.require(self.drill.outlets.get(host, host) == host, f"the mistyped outlet of {host} was cut")
        self.asked_nicely.add(host)

    def _once(self, taken):
        self.require(taken not in self.sent, f"{taken} was done twice")
        self.sent.add(taken)

    def tick(self, before, decided):
        """`before` has the stored ledgers from before the tick, and `decided` the pools that got a decision."""
        stored = self.store.works and self.store.leading
        killed, self.room.killed = self.room.killed, []
        for name, pool in self.pools.items():
            sound = "migrates" not in pool.platform.bugs
            self.require(name in decided or not (stored and sound), f"pool {name} was left out")
            events = [event for event in self.store.events if event.pool == name]
            pool.tick(before[name], events, killed, watching=stored and name in decided)
        if stored and self.unrecorded_wakes:
            self.unrecorded_wakes -= {event.host for event in self.store.events if event.kind == "power_on"}
            self.require(not self.unrecorded_wakes, f"the wakes of {self.unrecorded_wakes} were forgotten")
        self.jump = 0.0


class PoolInspector:
    """Judges a pool's decisions by what its platform showed when they were made."""

    def __init__(self, inspector, name):
        self.inspector, self.require, self.name = inspector, inspector.require, name
        self.drill, self.room, self.platform = inspector.drill, inspector.room, inspector.drill.platforms[name]
        self.sent_at, self.moved_at, self.ran_at = {}, {}, {}
        self.emptied, self.in_vain = set(), set()
        """Hosts that were told to sleep after a drain, and those of them that ignored it."""
        self.running, self.reported, self.unreported = {}, set(), {}
        self.up_to_date = True
        """The stored ledger holds all that the controller knew before this tick."""

    def tick(self, before, events, killed, watching):
        now, jump = self.drill.clock, self.inspector.jump
        for times in (self.sent_at, self.moved_at) if jump else ():
            times.update({name: at + jump for name, at in times.items()})
        self.ran_at |= {guest.name: self.room.now for guest in self.platform.seen.values() if guest.running}
        self._follow_losses(events, killed, watching)
        self._follow_sleeps(events)
        if watching and any(event.code == "floor-unmet" and event.time == now for event in events):
            all_on = self._in_service(self.platform.names) == self.platform.names
            self.require(not all_on, "the floor is a failure although every host is in service")
        if watching and events:
            self.settings, self.after = self.drill.settings.for_pool(self.name), self.drill.store.ledgers[self.name]
            self.was = dict(zip(self.platform.names, before.hosts, strict=True))
            self.states = {name: self.drill.record(name).state for name in self.platform.names}
            self.events = [event for event in events if event.time == now]
            for event in self.events:
                self._judge(event)
        if watching:
            self.inspector.just_resumed.difference_update(self.platform.names)
        self.up_to_date = watching

    def _in_service(self, hosts):
        return [host for host in hosts if self.drill.state(host) == "on" and host not in self.inspector.drained]

    def _follow_sleeps(self, events):
        for event in events:
            if event.code == "shutdown-failed" and "ignored" in event.text and event.host in self.emptied:
                self.in_vain.add(event.host)
            if event.kind in ("asleep", "call_off") or event.code == "shutdown-failed":
                self.emptied.discard(event.host)
            if event.kind == "asleep":
                self.in_vain.discard(event.host)
        self.in_vain -= self.inspector.just_resumed

    def _follow_losses(self, events, killed, watching):
        """Each VM that powerd saw running, and that went down with its host, must be named in a failure."""
        answered, guests = self.platform.answered, self.room.guests
        if not watching or self.platform.bugs:
            self.running, self.unreported = {}, {}
            return
        self.unreported |= {vm: (host, self.drill.ticks) for vm, host in killed if self.running.get(vm) == host}
        self.running = {vm: host for vm, host in self.running.items() if host not in answered}
        for guest in self.platform.seen.values():
            if guest.running and guest.host in answered:
                self.running[guest.name] = guest.host
                self.reported.discard(guest.name)
        for event in events:
            # Nothing tells a pool's only stopped VM from one that a person stopped while powerd was down.
            if event.kind == "failure" or event.code == "vm-stopped":
                self.reported |= {vm for vm in self.running.keys() | self.unreported if vm in event.text}
        for vm, (host, tick) in list(self.unreported.items()):
            as_it_fell = vm in guests and guests[vm].host == host and not guests[vm].running
            if vm in self.reported or not as_it_fell:
                del self.unreported[vm]
            else:
                self.require(self.drill.ticks - tick < TICKS_TO_REPORT_A_LOSS, f"no failure names {vm}, lost on {host}")

    def _judge(self, event):
        if event.kind in ("power_off", "drain", "migrate"):
            self.require(not self.platform.bugs, f"a pool that fails went on to {event.kind}")
        if event.kind in ("power_off", "drain"):
            self._leaving(event, event.host)
        elif event.kind == "power_on":
            self._waking(event.host)
        elif event.kind == "migrate":
            self._moving(self.platform.seen[event.vm], event.target)
        elif event.kind == "moved":
            self.moved_at[event.vm] = self.sent_at.get(event.vm, -math.inf)
        elif event.kind == "call_off":
            self.require(self.was[event.host].state in LEAVING, f"{event.host} had no drain to call off")
        elif event.code == "vacated" and event.host in self.platform.answered:
            left = [guest.name for guest in self.platform.seen.values() if guest.host == event.host]
            self.require(not left, f"{event.host} was called empty with {left} on it")
            self._floor_holds(event.host)

    def _count(self, state):
        return list(self.states.values()).count(state)

    def _limit(self, name):
        return getattr(self.settings.limits, name) or max(2, len(self.states) // (10 if name == "drains" else 2))

    def _may_start(self, guest):
        recently = self.room.now - self.ran_at.get(guest.name, -math.inf) < self.settings.placement.keep_memory_for
        return guest.running or guest.autostart or recently

    def _excess(self, hosts, guests):
        """By how much the running `guests` exceed those hosts: in cores under the ceiling, and in MiB."""
        machines, running = [self.room.machines[host] for host in hosts], [guest for guest in guests if guest.running]
        return (
            sum(guest.cpu for guest in running) - self.settings.policy.max_cpu * sum(m.cores for m in machines),
            sum(guest.memory_mib for guest in running) - sum(m.memory_mib for m in machines),
        )

    def _excess_on(self, host):
        """Now, or once the VMs that are on their way have arrived."""
        bound = {name for name, move in self.after.moves.items() if move.target == host}
        return self._excess([host], [g for g in self.platform.seen.values() if g.host == host or g.name in bound])

    def _is_short(self, woken):
        """Whether demand exceeds what is up without that host. A host that has just been woken may not count yet."""
        if self.drill.hosts[woken].always_on or woken in self.inspector.held:
            return True
        if self.drill.record(woken).held_until > self.drill.clock:
            return True
        if any(not self.drill.record(host).is_drained for host in self.inspector.drained.keys() & self.states):
            return True
        up = [host for host in self.platform.answered if self.states[host] in (HostState.ON, HostState.DRAINING)]
        up = [host for host in up if host not in self.inspector.drained]
        if any(max(self._excess_on(host)) > ROUNDING for host in up):
            return True
        booting = (host for host, state in self.states.items() if state is HostState.BOOTING)
        fresh = {event.host for event in self.events if event.kind == "power_on"}
        up += [
            host
            for host in booting
            if host not in {*fresh, *self.inspector.drained} and not self.drill.record(host).failures
        ]
        return max(self._excess(up, self.platform.last_known())) > ROUNDING

    def _waking(self, host):
        was, limits = self.was[host], self.settings.limits
        rested = self.drill.clock - self.inspector.jump - was.switched_at >= self.settings.min_off
        slept = was.state in (HostState.STOPPING, HostState.ASLEEP)
        self.require(rested or not slept or self._is_short(host), f"{host} woke too soon")
        booting = [name for name in self.drill.hosts_in("booting") if not self.drill.record(name).self_started]
        # A later wake of this tick is judged in its turn, and may be one that the limit does not hold.
        woken = [event.host for event in self.events if event.kind == "power_on"]
        in_pool = sum(name in self.states and name not in woken[woken.index(host) + 1 :] for name in booting)
        self.require(in_pool <= self._limit("boots") or self._is_short(host), "too many boots")
        self.require(len(booting) <= limits.boots_per_rack, "too many boots in the rack")
        self.require(not self.inspector.is_paused(host), f"{host} was woken while paused")
        asked = self.drill.record(host).maintenance
        self.require(not (asked and asked.off), f"{host} was woken although it is to stay off")
        self.require(
            host not in self.platform.answered or was.failures or not self.up_to_date, f"{host} was on already"
        )

    def _leaving(self, event, host):
        inspector, seen = self.inspector, self.platform.seen
        asked = host in inspector.drained
        self.require(asked or len(self.drill.store.samples[self.name]) >= 10, "fewer than ten samples")
        self.require(not inspector.is_paused(None, host), f"{host} left while paused")
        self.require(host in self.platform.answered, f"{host} was unknown")
        residents = [guest.name for guest in seen.values() if guest.host == host]
        if event.kind == "power_off":
            self.require(not residents, f"{host} was to sleep with {residents} on it")
            drained = self.was[host].state is HostState.DRAINING and self.up_to_date
            (self.emptied.add if drained else self.emptied.discard)(host)
        else:
            self.require(host not in self.in_vain, f"{host} was drained in vain before")
            self.require(all(map(self.after.moves.get, residents)), f"the drain of {host} leaves a VM behind")
            self.require(not any(seen[name].blocked for name in residents), f"a VM cannot leave {host}")
            self.require(self._count(HostState.DRAINING) <= self._limit("drains"), "too many drains")
        voting = len(self._in_service(self.platform.answered))
        self.require(voting >= self.platform.quorum + self.platform.margin, f"no quorum is left without {host}")
        if event.code == "force-off":
            return
        stopping = self._count(HostState.STOPPING)
        self.require(event.kind == "drain" or stopping <= self._limit("shutdowns") + 1, "too many shutdowns")
        self.require(inspector.is_proved(host) or host in inspector.redirected, f"{host} left without a proof")
        self.require(not self.drill.hosts[host].always_on, f"{host} is always on")
        self.require(host not in (self.room.runs_powerd, self.drill.standby_host), f"{host} runs powerd")
        on_for = self.drill.clock - inspector.jump - self.was[host].switched_at
        self.require(asked or on_for >= self.settings.min_on, f"{host} left too soon")
        self._floor_holds(host)

    def _floor_holds(self, without):
        policy, answered = self.settings.policy, self.platform.answered
        staying = [self.room.machines[host] for host in self._in_service(answered)]
        spares = 0 if self.inspector.drained.get(without, {}).get("use_spare") else policy.spare_hosts
        self.require(len(staying) >= policy.min_hosts, "fewer than min_hosts stay on")
        guests = [guest for guest in self.platform.seen.values() if guest.host in answered]

        def left(sizes):
            return sum(sorted(sizes)[: max(0, len(staying) - spares)]) + ROUNDING

        cpu, mib = sum(g.cpu for g in guests if g.running), sum(g.memory_mib for g in guests if self._may_start(g))
        self.require(cpu <= left(machine.cores for machine in staying), "no spare cores")
        self.require(mib <= left(machine.memory_mib for machine in staying), "no spare memory")

    def _moving(self, guest, target):
        vm, source, moves = guest.name, guest.host, self.after.moves
        self.require(not guest.blocked and guest.barred_from != target, f"{vm} cannot go to {target}")
        self.require({source, target} <= self.platform.answered, f"{vm} was moved to or from an unknown host")
        self.require(self._in_service([target]), f"{target} is not in service")
        if asked := source in self.inspector.drained:
            self._floor_holds(source)
        self.require(not self.inspector.is_paused(None, source, target), "a move while paused")
        self.sent_at[vm] = self.drill.clock
        vetoed = self.states[source] is HostState.DRAINING and self.settings.hooks.before_sleep
        self.require(not vetoed, f"{vm} moved for a sleep that is vetoed")
        cores_short, mib_short = (guest.running and excess > ROUNDING for excess in self._excess_on(source))
        rested = self.drill.clock - self.moved_at.get(vm, -math.inf) >= self.settings.vm_cooldown
        self.require(asked or rested or cores_short or mib_short, f"{vm} bounced")
        started = [move for move in moves.values() if move.started is not None]
        self.require(len(started) <= self._limit("migrations"), "too many migrations")
        # A VM that is short of memory now comes before those that may yet start.
        counted = [g for g in self.platform.seen.values() if g.running or (self._may_start(g) and not mib_short)]
        inbound = {move.vm_id for move in started if move.target == target}
        later = {e.vm for e in self.events[[e.vm for e in self.events].index(vm) + 1 :] if e.kind == "migrate"}
        counted = [g for g in counted if g.name not in later or g.host == target or g is guest]
        at_once = sum(g.memory_mib for g in counted if g.host == target or g.name in inbound)
        in_the_end = sum(
            g.memory_mib for g in counted if (moves[g.name].target if g.name in moves else g.host) == target
        )
        fits = max(at_once, in_the_end) <= self.room.machines[target].memory_mib
        self.require(fits or guest not in counted, f"{target} lacks the memory for {vm}")
