"""Everything that can go wrong, in any order."""

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from powerd.cluster.states import OURS
from tests.faults.drill import SIZES, Drill, reckless_planner
from tests.faults.room import HOST_FAULTS

HOSTS = st.sampled_from(list(SIZES))
CPU = st.sampled_from([0.0, 0.2, 1.0, 4.0])
RARELY = st.sampled_from([False, False, False, True])
GUESTS = st.fixed_dictionaries(
    {
        "host": HOSTS,
        "memory_mib": st.sampled_from([2048, 8192, 12288]),
        "cpu": CPU,
        "running": RARELY.map(lambda rare: not rare),
        "blocked": RARELY,
        "barred_from": st.none() | HOSTS,
        "never_converges": RARELY,
    }
)
STRATEGIES = ("forecast", "forecast", "threshold", "n-backup", "just-in-time", "always-on")


class FaultyRoom(RuleBasedStateMachine):
    modes = ("live", "live", "live", "dry-run")
    recklessness = (False, True)
    ticks = 0

    @initialize(data=st.data(), guests=st.lists(GUESTS, min_size=2, max_size=7), seed=st.integers(0, 10**6))
    def build(self, data, guests, seed):
        policy = {
            "strategy": data.draw(st.sampled_from(STRATEGIES)),
            "selector": data.draw(st.sampled_from(["efficiency", "best-fit", "round-robin", "random"])),
            "min_hosts": data.draw(st.integers(1, 3)),
            "spare_hosts": data.draw(st.integers(0, 1)),
            "min_off": 60,
        }
        self.drill = Drill(
            data.draw(st.sampled_from(self.modes)),
            reckless_planner(seed) if data.draw(st.sampled_from(self.recklessness)) else None,
            always_on=data.draw(st.sets(HOSTS, max_size=1)),
            force_off=data.draw(st.sets(HOSTS, max_size=2)),
            policy=policy,
        )
        self.drill.room.runs_powerd = data.draw(st.none() | HOSTS)
        for guest in guests:
            self.drill.start_guest(**guest)
        self.drill.run(data.draw(st.sampled_from([12, 9, 1])))

    def _guest(self, index):
        guests = list(self.drill.room.guests.values())
        return guests[index % len(guests)] if guests else None

    @rule(ticks=st.sampled_from([1, 3, 10, 40]))
    def time_passes(self, ticks):
        self.drill.run(ticks)

    @rule(ticks=st.integers(1, 15), crash=st.booleans(), sent=st.booleans())
    def something_comes_between_a_plan_and_its_commands(self, ticks, crash, sent):
        drill = self.drill
        for _ in range(ticks):
            drill.tick()
            if leaving := drill.hosts_in("stopping") + drill.hosts_in("draining"):
                if not crash:
                    drill.start_guest(leaving[0])
                break
        if crash:
            if sent:
                drill.runner.let_go()
            drill.restart()

    @rule(host=HOSTS, fault=st.sampled_from(HOST_FAULTS), ticks=st.sampled_from([0, 2, 15]))
    def a_fault_comes_or_goes(self, host, fault, ticks):
        self.drill.room.machines[host].faults ^= {fault}
        self.drill.run(ticks)

    @rule(fault=st.sampled_from(HOST_FAULTS), ticks=st.sampled_from([1, 4, 15]))
    def every_host_has_a_fault_for_a_while(self, fault, ticks):
        for machine in self.drill.room.machines.values():
            machine.faults.add(fault)
        self.drill.run(ticks)
        for machine in self.drill.room.machines.values():
            machine.faults.discard(fault)

    @rule(interruption=st.sampled_from(["vm", "pause", None]))
    def shutdowns_are_ignored(self, interruption):
        drill = self.drill
        for machine in drill.room.machines.values():
            machine.faults.add("ignores shutdown")
        drill.run(6)
        if interruption == "pause":
            drill.request("pause")
        for host in drill.hosts_in("stopping") if interruption == "vm" else ():
            drill.start_guest(host)
        drill.run(10)
        drill.request("resume")
        for machine in drill.room.machines.values():
            machine.faults.discard("ignores shutdown")

    @rule(guest=GUESTS)
    def a_vm_appears(self, guest):
        self.drill.start_guest(**guest)

    @rule(full=st.sets(HOSTS, min_size=1, max_size=3), ticks=st.sampled_from([30, 10]))
    def some_hosts_fill_up(self, full, ticks):
        for host in sorted(full) if len(self.drill.room.guests) < 12 else ():
            for _ in range(4):
                self.drill.start_guest(host, memory_mib=4096)
        self.drill.run(ticks)

    @rule(index=st.integers(0, 20), host=st.none() | HOSTS)
    def a_person_deletes_or_moves_a_vm(self, index, host):
        room = self.drill.room
        if (guest := self._guest(index)) and room.machines[guest.host].answers:
            if host is None:
                del room.guests[guest.name]
            elif room.machines[host].answers and room.free_mib(host) >= guest.memory_mib:
                guest.host = host

    @rule(cpu=CPU)
    def demand_changes(self, cpu):
        for guest in self.drill.room.guests.values():
            guest.cpu = cpu

    @rule(host=HOSTS, on=st.booleans())
    def a_person_presses_a_button(self, host, on):
        if on:
            self.drill.room.gain_power(self.drill.room.machines[host])
        else:
            self.drill.switch_off_by_hand(host)

    @rule(kind=st.sampled_from(["pause", "resume", "resume", "wake"]), host=st.none() | HOSTS)
    def an_operator_types(self, kind, host):
        self.drill.request(kind, host)

    @rule(ticks=st.integers(1, 8), crash=RARELY)
    def the_database_fails(self, ticks, crash):
        self.drill.runner.let_go()
        self.drill.store.failing = True
        self.drill.run(ticks)
        self.drill.runner.let_go()
        self.drill.store.failing = False
        if crash:
            self.drill.restart()

    @rule(ticks=st.integers(1, 3))
    def the_lock_is_lost(self, ticks):
        self.drill.tick()
        self.drill.store.leading = False
        self.drill.run(ticks)
        self.drill.store.leading = True
        self.drill.store.term += 1

    @rule(seconds=st.sampled_from([-3600, 3600, 86400 * 30]))
    def the_clock_jumps(self, seconds):
        self.drill.tick()
        self.drill.set_clock(seconds)
        self.drill.run(1)

    def teardown(self):
        if not hasattr(self, "drill"):
            return
        drill = self.drill
        try:
            if not drill.inspector.broken:
                for machine in drill.room.machines.values():
                    machine.faults.clear()
                drill.run(3)
                for machine, record in zip(drill.room.machines.values(), drill.store.saved.hosts, strict=True):
                    asleep = machine.phase == "off" and machine.off_by == "powerd"
                    assert not asleep or record.state in OURS, "\n".join(
                        [f"{machine.name} is forgotten", *drill.log[-40:]]
                    )
        finally:
            FaultyRoom.ticks += drill.ticks
