"""Shut-off VMs keep their memory, and no VM moves for nothing."""

import pytest

from powerd.cluster.records import Booking, Reservation
from tests.faults.drill import POOLS, STEP, Drill

DAY_STEP, DAY_TICKS = 300, 288
VETO = [{"command": ["false"]}]


def over_memory(drill):
    return [host for host in drill.pool_of if drill.room.free_mib(host) < 0]


def start_all(drill):
    for guest in drill.room.guests.values():
        guest.running = drill.room.machines[guest.host].answers
        assert guest.running


def half_full(drill, **traits):
    for host in drill.pool_of:
        for _ in range(drill.room.machines[host].memory_mib // 8192):
            drill.start_guest(host, memory_mib=4096, **traits)


@pytest.mark.parametrize("restart", [False, True])
def test_after_a_power_dip_all_vms_can_be_started_where_they_are(restart):
    drill = Drill()
    half_full(drill)
    drill.run(3)
    drill.dip_power(drill.pool_of)
    if restart:
        drill.restart()
    drill.run(4)
    for host in drill.pool_of:  # or they would stay on for their lost VMs
        drill.request("resume", host)
    drill.run(150)
    assert drill.hosts_in("asleep")
    start_all(drill)
    assert not over_memory(drill)


@pytest.mark.parametrize("autostart", [False, True])
def test_only_a_vm_without_autostart_that_stays_off_long_enough_gives_up_its_memory(autostart):
    drill = Drill(placement={"keep_memory_for": 100 * STEP})
    half_full(drill, running=False, autostart=autostart)
    drill.run(99)
    asleep = len(drill.hosts_in("asleep"))
    drill.run(100)
    assert (len(drill.hosts_in("asleep")) > asleep) != autostart
    start_all(drill)
    assert bool(over_memory(drill)) != autostart


def test_a_crash_does_not_forget_that_a_long_off_vm_has_just_run():
    drill = Drill(placement={"keep_memory_for": 5 * STEP})
    guests = [drill.start_guest("a", running=False) for _ in range(2)]
    drill.run(10)
    drill.controller.finish(drill.clock)
    drill.restart()
    guests[0].running = True
    drill.tick()
    guests[0].running = False
    drill.restart()
    drill.tick()
    pool = drill.controller.pools["main"]
    long_off, rows = pool.situation(pool.snapshot).outlook.long_off, pool.snapshot.vms.names
    assert [long_off[rows.index(guest.name)] for guest in guests] == [False, True]


def test_a_host_that_is_over_its_memory_gets_relief_although_its_cpu_is_idle():
    drill = Drill(placement={"keep_memory_for": STEP}, policy={"min_off": 1000 * STEP, "vm_cooldown": 1000 * STEP})
    half_full(drill, running=False, cpu=0.0)
    drill.run(100)
    start_all(drill)
    assert over_memory(drill)
    drill.run_until(lambda: not over_memory(drill), 30)


def steady(**settings):
    """18 VMs on six hosts, with the default step and limits."""
    drill = Drill(pools={"main": POOLS["main"]}, step=DAY_STEP, limits={}, **settings)
    for host in POOLS["main"] * 3:
        drill.start_guest(host, cpu=0.5)
    return drill


def test_steady_vms_are_packed_once():
    drill = steady()
    drill.run(DAY_TICKS)
    moved = [move.vm_id for move in drill.sent("migrate")]
    assert len(drill.hosts_in("asleep")) >= 2
    assert len(moved) <= 18


@pytest.mark.parametrize("moment", ["before_sleep", "before_move"])
def test_a_standing_veto_causes_no_move(moment):
    drill = steady(hooks={moment: VETO})
    drill.run(DAY_TICKS)
    assert drill.said(f"the {moment} hook false said no")
    assert not drill.said("moving")
    assert not drill.sent("migrate")


def test_ignored_buttons_cause_only_the_moves_of_the_first_few_drains():
    drill = steady()
    for machine in drill.room.machines.values():
        machine.faults.add("ignores shutdown")
    drill.run(DAY_TICKS // 4)
    moves = drill.sent("migrate")
    assert 0 < len({move.source for move in moves}) <= 4
    assert len(moves) <= 18
    drill.restart()
    drill.run(DAY_TICKS * 3 // 4)
    assert drill.sent("migrate") == moves
    assert "sleeps-failing" in [failure.code for failure in drill.store.statuses["main"].failures]
    for host in drill.pool_of:
        drill.room.machines[host].faults.clear()
        drill.request("resume", host)
    drill.run_until(lambda: len(drill.hosts_in("asleep")) >= 2)


def test_held_room_is_used_up_only_by_a_vm_of_its_size_that_starts_there():
    drill = Drill()
    drill.tick()
    for mib in (2048, 8192):
        drill.request("hold_room", "a", drill.clock + 300, memory_mib=mib)

    def held_after_a_start(host, mib):
        drill.start_guest(host, mib)
        drill.tick()
        return [hold.memory_mib for hold in drill.store.ledgers["main"].holds]

    assert held_after_a_start("a", 1024) == held_after_a_start("b", 8192) == [2048, 8192]
    assert held_after_a_start("a", 8192) == [2048]
    assert held_after_a_start("a", 4096) == []


def booked(hosts, vms_a_host, **traits):
    """Every host has VMs, and none has slept yet."""
    drill = Drill(pools={"main": "cdef"})
    for host in drill.pool_of:
        for _ in range(vms_a_host):
            drill.start_guest(host, **traits)
    drill.store.reserved = [Reservation("main", Booking("test", drill.clock, drill.clock + 86400, whole_hosts=hosts))]
    drill.run(120)
    return drill, [host for host in drill.hosts_in("on") if not drill.room.residents(host)]


@pytest.mark.parametrize("hosts", [1, 2])
def test_running_hosts_are_emptied_for_a_booking_of_whole_hosts_and_no_vm_moves_twice(hosts):
    drill, empty = booked(hosts, 3)
    moved = [move.vm_id for move in drill.sent("migrate")]
    assert len(empty) == hosts
    assert len(moved) == len(set(moved))


@pytest.mark.parametrize("traits", [{"memory_mib": 4096}, {"cpu": 1.7}, {"blocked": True}], ids=str)
def test_no_vm_moves_for_a_whole_host_that_cannot_be_had(traits):
    drill, empty = booked(1, 4, **traits)
    assert (empty, drill.sent("migrate")) == ([], [])


@pytest.mark.parametrize("drained_by", ["powerd", "an operator"])
def test_a_vm_that_crashes_in_its_move_is_a_failure_until_it_runs_again(drained_by):
    drill = Drill()
    guests = [drill.start_guest(host, crashes_in_a_move=True) for host in "abc"]
    if drained_by == "an operator":
        drill.request("drain", "c")
    drill.run_until(lambda: not all(guest.running for guest in guests))
    (crashed,) = (guest for guest in guests if not guest.running)
    for guest in guests:
        guest.crashes_in_a_move = False
    drill.run(20)
    assert [(each.code, each.vms) for each in drill.store.statuses["main"].failures] == [("vm-lost", (crashed.name,))]
    assert drill.room.machines[crashed.host].answers
    crashed.running = True
    drill.run(2)
    assert not drill.store.statuses["main"].failures
