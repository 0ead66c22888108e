"""Hosts that an operator drains, under the default policy."""

import pytest

from powerd.cluster.states import HostState
from powerd.errors import PlatformError
from tests.faults.drill import Drill, one_pool

HOUR = 360


def packed(**settings):
    """Two pools that have gone to sleep as far as they can. Gives the drill, and a host of `main` that has VMs."""
    drill = Drill(**{"forecast": {"step": 50, "model": "simple"}} | settings)
    for host in "aabg":
        drill.start_guest(host, memory_mib=4096)
    drill.import_history(samples=10)
    drill.run_until(lambda: len(drill.hosts_in("asleep")) == 6, 200)
    return drill, drill.room.guests["vm001"].host


def shown(drill, host):
    return next(each for each in drill.store.statuses[drill.pool_of[host]].hosts if each.name == host)


def drain(drill, *hosts, ticks=60, **facts):
    for host in hosts:
        drill.request("drain", host, **facts)
    drill.run_until(lambda: all(drill.record(host).is_drained for host in hosts), ticks)


def stall(drill, host, **facts):
    drill.request("drain", host, **facts)
    drill.run_until(lambda: drill.record(host).maintenance.stalled)
    return "\n".join(drill.record(host).maintenance.obstacles)


def fresh(hosts="aab", **settings):
    drill = one_pool(**{"policy": {}} | settings)
    guests = [drill.start_guest(host) for host in hosts]
    drill.run(2)
    return drill, guests


def test_hosts_of_two_pools_are_replaced_and_emptied_and_may_then_do_anything():
    drill, host = packed()
    other = drill.room.guests["vm004"].host
    asked_at = drill.clock
    drain(drill, host, other, ticks=20)
    assert not drill.room.residents(host) + drill.room.residents(other)
    assert len(drill.sent("power on")) >= 2
    parts = drill.store.statuses["main"].breakdown.parts
    assert [part.hosts for part in parts if part.cause == "drained"] == [1]
    demand, machine = drill.store.statuses["main"].memory_mib, drill.room.machines[host]

    for upset in (lambda: drill.dip_power(host), lambda: machine.faults.update(["hung", "bmc dead"]), drill.restart):
        upset()
        drill.run(HOUR // 3)
        assert (shown(drill, host).state, drill.store.statuses["main"].memory_mib) == ("drained", demand)
    machine.faults.clear()
    drill.switch_off_by_hand(host)
    drill.run(20)

    assert (shown(drill, host).state, machine.phase, drill.failures) == ("drained", "off", [])
    assert drill.room.machines[other].phase == "up"
    assert (shown(drill, host).expected_down, shown(drill, other).since > asked_at) == (True, True)
    drill.request("resume", host)
    drill.run_until(lambda: drill.state(host) == "on")
    assert not drill.record(host).closed


def test_a_sleeping_host_is_woken_and_held_or_else_kept_off_whatever_the_demand():
    drill, _ = packed()
    woken, kept_off = drill.hosts_in("asleep", "main")[:2]
    drain(drill, woken, ticks=10)
    drain(drill, kept_off, off=1)
    drill.request("wake")
    drill.run(60)
    assert (drill.room.machines[woken].phase, drill.room.machines[kept_off].phase) == ("up", "off")


def test_a_host_that_was_drained_off_stays_on_once_its_operator_switches_it_on():
    drill, _ = fresh()
    drain(drill, "a", off=1)
    assert drill.sent("shut down") == ["a"]
    drill.room.gain_power(drill.room.machines["a"])
    drill.run(30)
    assert (drill.room.machines["a"].phase, shown(drill, "a").state, shown(drill, "a").drain) == ("up", "drained", "on")


@pytest.mark.parametrize("comes_up", [True, False])
def test_a_host_that_was_drained_off_is_known_as_asleep_until_a_wake_by_name_brings_it_up(comes_up):
    drill, _ = fresh()
    drain(drill, "a", off=1)
    drill.request("wake", "a")
    if comes_up:  # the command powers it on, not the daemon
        drill.room.gain_power(drill.room.machines["a"])
    drill.run(30)
    assert (drill.sent("shut down").count("a"), shown(drill, "a").state, drill.failures) == (1, "drained", [])
    assert drill.record("a").state is (HostState.ON if comes_up else HostState.ASLEEP)
    drill.request("resume", "a")
    drill.run_until(lambda: drill.state("a") == "on")


def test_an_unproved_switch_is_not_used():
    drill = one_pool(policy={})
    drill.room.machines["a"].bmc_tells_uuid = False
    drill.run(3)
    assert "its switch is not proved" in stall(drill, "a", off=1)
    drill.run(5)
    assert "a" not in drill.sent("shut down")


@pytest.mark.parametrize(
    ("traits", "why"),
    [({"blocked": True}, "it has a GPU"), ({"never_converges": True}, "its move failed: aborted"), ({}, "fits on no")],
)
def test_a_vm_that_cannot_leave_is_named_and_the_others_go(traits, why):
    drill, _ = fresh("b", policy={"spare_hosts": 0})
    stays = drill.start_guest("a", 2048 if traits else 24576, **traits)
    drill.start_guest("b", 8192)
    drill.start_guest("a", running=False)
    assert f"{stays.name} cannot leave" in (said := stall(drill, "a"))
    assert why in said
    assert drill.room.residents("a") == [stays]
    assert (shown(drill, "a").state, why in shown(drill, "a").why) == ("draining", True)


def test_a_failed_move_is_tried_again_only_when_the_drain_is_repeated():
    drill, (guest,) = fresh("a")
    guest.never_converges = True
    stall(drill, "a")
    guest.never_converges = False
    drill.run(5)
    assert guest.host == "a"
    drain(drill, "a")


@pytest.mark.parametrize("ticks", range(1, 5))
@pytest.mark.parametrize("upset", ["crash", "takeover"])
def test_a_drain_goes_on_after_a_change_of_controller(ticks, upset):
    drill, _ = fresh("aaa")
    drill.request("drain", "a")
    drill.run(ticks)
    if upset == "takeover":
        drill.store.leading = False
        drill.run(1)
        drill.store.leading, drill.store.term = True, drill.store.term + 1
    drill.restart()
    drill.run_until(lambda: drill.record("a").is_drained, 15)
    assert not drill.failures


def test_vms_that_belong_together_leave_together_and_a_new_one_follows():
    drill, guests = fresh("aaa", placement={"affinity": [["vm001", "vm002", "vm003"]]})
    drain(drill, "a")
    assert len({guest.host for guest in guests}) == 1
    late = drill.start_guest("a")
    drill.run(1)
    assert shown(drill, "a").state == "draining"
    drill.run_until(lambda: drill.record("a").is_drained)
    assert late.host != "a"


def test_the_only_spare_is_given_up_only_when_asked_and_that_is_no_failure():
    drill, (guest,) = fresh("a", pools={"main": "ab"})
    assert "the floor cannot be kept without it" in stall(drill, "a")
    drill.run(3)
    assert (guest.host, [event.code for event in drill.failures]) == ("a", ["floor-unmet"])
    drain(drill, "a", use_spare=1, off=1)
    status = drill.store.statuses["main"]
    assert not status.failures
    assert "no host is spare while a is drained" in status.notices[0]


def test_giving_up_the_spare_powers_nothing_off_below_the_margin_that_the_platform_needs():
    drill = one_pool(policy={}, pools={"main": "abc"})
    platform, guest = drill.platforms["main"], drill.start_guest("a")
    platform.quorum, platform.margin = 2, 1
    drill.run(2)
    drill.request("drain", "a", use_spare=1, off=1)
    drill.run(30)
    assert (guest.host != "a", drill.state("a"), drill.sent("shut down")) == (True, "on", [])
    assert "it cannot be powered off: the quorum needs" in stall(drill, "a", use_spare=1, off=1)


def test_a_drained_host_has_no_vote():
    drill = one_pool(policy={})
    drill.platforms["main"].quorum = 4
    drill.run_until(lambda: len(drill.hosts_in("asleep")) == 2, 200)
    first, second, third = drill.hosts_in("on")[:3]
    drain(drill, first, second)
    assert len(drill.hosts_in("on")) == 6
    assert "the quorum needs 4 votes" in stall(drill, third)


def test_a_host_is_closed_throughout_and_opened_only_once_it_is_ready():
    drill, closed = fresh()[0], set()
    platform, machine = drill.platforms["main"], drill.room.machines["a"]

    def refuse(_):
        raise PlatformError("no quorum")

    platform.close_host, platform.open_host = refuse, closed.discard
    assert "it cannot be closed to work: no quorum" in stall(drill, "a")
    assert not drill.sent("migrate")
    platform.close_host = closed.add
    drill.run_until(lambda: drill.record("a").is_drained)
    drill.dip_power("a")
    machine.faults.add("no storage")
    drill.run(1)
    drill.request("resume", "a")
    drill.run(4)
    assert (drill.state("a"), "a" in closed) == ("booting", True)
    machine.faults.clear()
    drill.run_until(lambda: drill.state("a") == "on")
    assert "a" not in closed


def test_a_vm_that_goes_down_with_a_draining_host_is_still_a_loss():
    drill, (guest,) = fresh("a")
    guest.blocked = True
    stall(drill, "a")
    drill.switch_off_by_hand("a")
    drill.run(3)
    assert [failure.vms for failure in drill.store.statuses["main"].failures] == [(guest.name,)]
    assert shown(drill, "a").state == "off"


@pytest.mark.parametrize("state", ["on", "asleep"])
def test_the_shadow_does_without_a_drained_host_and_shows_it_as_it_is(state):
    drill, _ = packed(mode="dry-run")
    host = drill.hosts_in(state, "main")[0]
    drill.request("drain", host)
    drill.run(2)
    for guest in drill.room.residents(host):  # as the command does
        guest.host = "b" if host == "a" else "a"
    drill.run(20)
    drill.dip_power(host)
    drill.run(20)
    assert (shown(drill, host).state, shown(drill, host).vms, drill.failures) == ("drained", 0, [])
    assert len(set(drill.hosts_in("on", "main")) - {host}) >= 2
    assert not drill.said("someone else moved")


def test_every_platform_is_told_of_the_drains_of_all_pools_before_it_is_read():
    drill, told = Drill(), []
    drill.platforms["edge"].note_drained = told.append
    drill.run(2)
    drill.request("drain", "c")
    drill.tick()
    drill.restart()
    drill.tick()
    drill.request("resume", "c")
    drill.tick()
    assert told == [set(), set(), {"c"}, {"c"}, set()]
