"""The room to lose a host, when one VM is so large that few hosts could restart it."""

from dataclasses import replace

from powerd.cluster.actions import Drain, Move, Sleep, Wake
from powerd.cluster.reasons import Reason
from powerd.control.failures import unmet_floor
from powerd.policy.floor import floor_breach
from powerd.policy.guard import release
from powerd.policy.initial_placement import admit
from powerd.policy.plan_builder import load_plugins
from tests.policy.pools import NO_SPARE, Vm, actions, asleep, hosts_of, on, planned, pool, waiting
from tests.policy.test_properties import carry_out

GIANT = Vm("giant", 0, gib=127)
PINNED = Reason("pinned", "it is pinned")
ANY = Reason("test", "a faulty planner asks for it")


def settled(hosts, vms):
    """The pool after its plans, as far as the guard releases them, have come to rest."""
    for _ in range(20):
        situation = pool(hosts, vms)
        if not (released := release(situation, planned(situation).actions).released):
            return situation
        carry_out(hosts, vms, released)
    raise AssertionError(f"it never rests: {released}")


def breach(situation):
    return floor_breach(situation, situation.serving, situation.destination)


def refusals(situation, *asked):
    return [why.words() for _, why in release(situation, asked).refused]


def test_after_a_failure_the_survivors_may_run_full_and_no_fuller():
    assert not refusals(pool(on(4), load=32), Sleep(3, ANY))
    assert refusals(pool(on(4), load=33), Sleep(3, ANY)) == [
        "demand is 33 cores, and 32 would be left after losing 1 host"
    ]


def test_a_host_that_could_restart_it_is_woken():
    hosts = [*on(gib=128), *on(3), *asleep(), *asleep(gib=128)]
    assert hosts_of(pool(hosts, [GIANT]), Wake) == [5]


def test_other_vms_move_out_of_its_way_and_that_is_no_failure():
    hosts = [*on(2, gib=128), *on(2)]
    vms = [GIANT, *(Vm(f"vm{n}", 1, gib=8) for n in range(5)), *(Vm(f"fixed{n}", n, blocker=PINNED) for n in (2, 3))]
    situation = pool(hosts, vms)
    moves = actions(situation, Move)
    assert [move.vm for move in moves] == [1, 2, 3, 4, 5]
    assert moves[0].reason.words() == "to make room on h1, as giant would fit nowhere if h0 failed"
    assert unmet_floor(situation) is None
    assert breach(settled(hosts, vms)) is None


def test_a_host_wakes_for_the_vms_that_are_in_its_way():
    hosts = [*on(2, gib=128), *on(4, gib=40), *asleep()]
    vms = [GIANT, Vm("large", 1, gib=50), *(Vm(f"fixed{n}", n, gib=1, blocker=PINNED) for n in range(2, 6))]
    assert hosts_of(pool(hosts, vms), Wake) == [6]
    assert breach(settled(hosts, vms)) is None


def test_its_room_is_given_to_no_vm_that_can_go_elsewhere():
    hosts, busy = [*on(2, gib=128), *on(2)], [Vm(f"busy{n}", 2, cpu=6) for n in range(3)]
    situation = pool(hosts, [GIANT, *busy, Vm("other", 3, cpu=2), waiting("new", cpu=2)])
    assert [move.target for move in actions(situation, Move)] == [3]
    assert [host for _, host in admit(situation, load_plugins(situation.settings))] == [3]


def test_relief_takes_no_room_that_a_smaller_vm_needs_either():
    busy = [Vm(f"busy{n}", 2, cpu=6, gib=18) for n in range(3)]
    hosts = [*on(gib=65), *on(cores=32), *on(), *on(4, gib=16)]
    vms = [Vm("half", 0, gib=32), Vm("fixed", 0, gib=30, blocker=PINNED), Vm("other", 1, gib=20, blocker=PINNED), *busy]
    assert [move.target for move in actions(pool(hosts, vms, policy=NO_SPARE), Move)] == [1]
    assert not actions(pool(hosts, vms), Move)


def beyond_mending():
    return [*on(2, gib=128), *on(4)], [GIANT, Vm("fixed", 1, blocker=PINNED), Vm("a", 2), Vm("b", 3)]


def test_what_cannot_be_mended_is_reported_and_hosts_that_would_not_help_sleep():
    hosts, vms = beyond_mending()
    after = settled(hosts, vms)
    assert unmet_floor(after).words() == "giant would fit nowhere if h0 failed"
    assert after.serving.tolist().count(True) == 3


def test_a_vm_that_no_other_host_is_large_enough_for_is_reported_unless_it_is_pinned():
    hosts = [*on(gib=128), *on(3)]
    assert unmet_floor(pool(hosts, [GIANT])).code == "floor-fit"
    assert unmet_floor(pool(hosts, [replace(GIANT, blocker=PINNED)])) is None


def test_the_guard_allows_sleeps_and_drains_that_leave_it_no_worse():
    situation = pool(*beyond_mending())
    assert not refusals(situation, Sleep(5, ANY), Drain(3, {3: 2}, ANY))


def test_the_guard_keeps_the_one_host_that_could_restart_it():
    situation = pool([*on(2, gib=128), *on(4)], [GIANT, Vm("a", 2)])
    assert refusals(situation, Sleep(1, ANY)) == ["giant would fit nowhere if h0 failed"]
    assert refusals(situation, Drain(2, {1: 1}, ANY)) == ["giant would fit nowhere if h0 failed"]


def test_a_stranded_vm_does_not_hide_the_next_largest():
    hosts = [*on(4, gib=128), *on(4, gib=40)]
    vms = [GIANT, Vm("large", 1, gib=90), Vm("some", 2, gib=8, blocker=PINNED), Vm("most", 3, gib=60, blocker=PINNED)]
    situation = pool(hosts, [*vms, Vm("small", 4, gib=36)])
    assert not refusals(situation, Sleep(7, ANY))
    assert refusals(situation, Drain(4, {4: 2}, ANY)) == ["large would fit nowhere if h1 failed"]
