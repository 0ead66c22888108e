"""No wrong machine goes off, no claim of urgency is believed, and no pool takes another down with it."""

import pytest

from powerd.cluster.actions import Plan, Sleep, Wake
from powerd.cluster.reasons import Reason
from powerd.policy.need import Need
from powerd.policy.strategies import FollowForecast
from tests.faults.drill import POOLS, STEP, STRANGER, Drill
from tests.faults.room import BUGS, PLACEHOLDERS


def loaded(**settings):
    """Two hosts of each pool are enough. Their VMs cannot move."""
    drill = Drill(**settings)
    for host in ("a", "b", "g", "h", STRANGER):
        drill.start_guest(host, blocked=True)
    return drill


def at_rest(**settings):
    drill = loaded(**settings)
    drill.run_until(lambda: drill.hosts_in("asleep") == list("cdefij"))
    drill.run(10)
    return drill


def surge(drill, hosts):
    """More CPU than those hosts have, in VMs that can move."""
    for host in hosts:
        for _ in range(int(drill.room.machines[host].cores / 4) + 1):
            drill.start_guest(host, cpu=4.0)


def why_on(drill, host):
    return next(shown.unproved for shown in drill.store.statuses[drill.pool_of[host]].hosts if shown.name == host)


@pytest.mark.parametrize("unreadable", [False, True])
@pytest.mark.parametrize("victim", ["a", "g", STRANGER], ids=["same pool", "other pool", "not configured"])
def test_a_mistyped_address_shuts_down_no_machine(victim, unreadable):
    drill = loaded()
    drill.addresses["c"] = victim
    if unreadable:
        drill.room.machines[victim].faults.add("hung")
    drill.restart()
    drill.run(60)
    assert all(guest.running for guest in drill.room.guests.values())
    assert (drill.state("c"), drill.state("f")) == ("on", "asleep")
    known = victim != STRANGER and not unreadable
    assert ("correct the address" if known else "powerd doctor --cycle c") in why_on(drill, "c")
    drill.room.machines[victim].faults.clear()
    drill.addresses["c"] = "c"
    drill.restart()
    drill.run_until(lambda: drill.state("c") == "asleep")


def test_a_uuid_that_two_bmcs_report_proves_neither():
    drill = loaded()
    drill.room.machines[STRANGER].uuid = drill.room.machines["c"].uuid
    drill.addresses |= {"c": STRANGER, "d": "c"}
    drill.restart()
    drill.run(60)
    assert all(guest.running for guest in drill.room.guests.values())
    assert drill.hosts_in("asleep", "main") == ["e", "f"]
    assert "the same system UUID as that of d" in why_on(drill, "c")


def spoil_uuid(drill, fault):
    machines = drill.room.machines
    if fault == "missing":
        machines["c"].bmc_tells_uuid = False
    elif fault in PLACEHOLDERS:
        machines["c"].uuid = machines[STRANGER].uuid = fault
    else:
        machines["c"].uuid = machines["g"].uuid
        machines["g"].faults |= {"hung"} if fault == "duplicate of an unreadable host" else set()


@pytest.mark.parametrize("fault", ["missing", *PLACEHOLDERS, "duplicate", "duplicate of an unreadable host"])
def test_a_uuid_that_proves_nothing_keeps_a_host_on_until_a_cycle_proves_its_switch(fault):
    drill = loaded()
    spoil_uuid(drill, fault)
    drill.run(40)
    assert (drill.state("c"), drill.state("f")) == ("on", "asleep")
    assert "powerd doctor --cycle c" in why_on(drill, "c")
    drill.prove("c")
    drill.tick()
    drill.restart()
    drill.run_until(lambda: drill.state("c") == "asleep")


@pytest.mark.parametrize("fault", ["missing", PLACEHOLDERS[0]])
def test_a_stored_proof_is_for_one_address(fault):
    drill = loaded()
    spoil_uuid(drill, fault)
    drill.prove("c")
    drill.run(2)
    drill.addresses["c"] = STRANGER
    drill.restart()
    drill.run(40)
    assert (drill.state("c"), drill.room.machines[STRANGER].phase) == ("on", "up")


def test_a_stored_proof_ends_when_its_address_passes_to_another_bmc():
    drill = loaded()
    drill.prove("c")
    drill.run(2)
    drill.room.at_address["c"] = STRANGER
    drill.inspector.redirected.add("c")
    drill.run(60)
    assert (drill.state("c"), drill.room.machines[STRANGER].phase) == ("on", "up")


def test_dry_run_goes_on_estimating_and_names_the_hosts_that_need_a_proof():
    drill = loaded(mode="dry-run")
    spoil_uuid(drill, "missing")
    drill.run_until(lambda: drill.hosts_in("asleep") == list("cdefij"))
    assert [event.host for event in drill.events if "doctor --cycle" in event.text] == ["c"]


def test_a_planner_that_says_a_booking_opens_wakes_no_host_early():
    why = Reason("booking-opens", "a booking of {n} cores opens", n=1000)

    def flap(situation):
        hosts = range(len(situation.fleet.names))
        return Plan(tuple(action(host, why) for host in hosts for action in (Sleep, Wake)), why)

    drill = loaded(planner=flap, policy={"min_off": 30 * STEP})
    drill.run_until(lambda: drill.hosts_in("asleep") == list("cdefij"))
    assert not drill.sent("power on")
    drill.run_until(lambda: drill.sent("power on"), 30)


def test_a_strategy_that_says_a_booking_opens_wakes_no_host_early(monkeypatch):
    drill = loaded(policy={"min_off": 30 * STEP})
    drill.run_until(lambda: drill.hosts_in("asleep") == list("cdefij"))
    need = Need(1000, 1000, 0, 0, Reason("booking-opens", "a booking of {n} cores opens", n=1000))
    monkeypatch.setattr(FollowForecast, "need", lambda *_: need)
    drill.run(15)
    assert not drill.sent("power on")
    drill.run_until(lambda: drill.sent("power on"), 30)


def test_a_real_shortage_overrides_the_wait_and_the_limit_on_boots():
    drill = at_rest(policy={"min_off": 1000 * STEP})
    surge(drill, "aabb")
    drill.run_until(lambda: len(drill.hosts_in("booting", "main")) > 1, 3)
    assert not drill.hosts_in("booting", "edge")


@pytest.mark.parametrize("asked_for", ["c", "f"])
def test_a_wake_by_hand_does_not_wait_for_the_limit_on_boots_and_lets_no_other_past_it(asked_for):
    eager, why = [], Reason("relief", "on a whim, with {n} to come", n=0)

    def planner(situation):
        hosts = range(len(situation.fleet.names))
        return Plan(tuple((Wake if eager else Sleep)(host, why) for host in hosts), why)

    drill = loaded(planner=planner, policy={"min_off": STEP})
    drill.run_until(lambda: drill.hosts_in("asleep") == list("cdefij"))
    drill.run(2)
    eager.append(True)
    drill.request("wake", asked_for)
    drill.tick()
    assert drill.hosts_in("booting", "main") == sorted({"c", asked_for})


def test_hosts_without_a_rack_boot_in_waves_across_pools_even_in_a_shortage():
    drill = at_rest(limits={"boots_per_rack": 2})
    assert not any(host.rack for host in drill.hosts.values())
    drill.request("wake")
    at_once = []
    for _ in range(15):
        drill.tick()
        at_once.append(sum(machine.phase == "booting" for machine in drill.room.machines.values()))
    assert max(at_once) == 2
    assert sorted(drill.sent("power on")) == list("cdefij")


@pytest.mark.parametrize("bug", BUGS)
@pytest.mark.parametrize("faulty", POOLS)
def test_a_pool_that_raises_leaves_the_other_to_its_work(faulty, bug, caplog):
    drill = loaded()
    drill.run(9)
    drill.platforms[faulty].bugs.add(bug)
    drill.run(30)
    assert drill.hosts_in("asleep") == [host for host in "cdefij" if host not in POOLS[faulty]]
    assert [event.pool for event in drill.failures if f"a bug in {bug}" in event.text] == [faulty]
    assert "Traceback" in caplog.text
    drill.platforms[faulty].bugs.clear()
    drill.run_until(lambda: drill.hosts_in("asleep") == list("cdefij"))
    assert not drill.said("did not power off")


def test_a_pool_whose_planner_raises_still_wakes_for_a_shortage():
    drill = at_rest()
    drill.platforms["main"].bugs.add("planner")
    drill.run(5)
    assert not drill.sent("power on")
    surge(drill, "ab")
    drill.run_until(lambda: len(drill.hosts_in("on", "main")) > 2, 8)
    assert not drill.sent("migrate")


def test_a_pool_that_cannot_be_read_wakes_hosts_for_its_last_known_demand():
    drill = at_rest()
    drill.platforms["main"].bugs.add("observe")
    drill.run_until(lambda: drill.sent("power on"), 3)
    assert set(drill.sent("power on")) <= set("cdef")


@pytest.mark.parametrize("call", ["open_host", "before_wake"])
def test_a_platform_that_fails_around_a_wake_is_heard(call, caplog):
    def fail(host):
        raise RuntimeError(f"a bug in {call}")

    drill = at_rest()
    setattr(drill.platforms["main"], call, fail)
    drill.request("wake", "c")
    drill.run(6)
    assert drill.room.machines["c"].phase == "up"
    assert f"RuntimeError: a bug in {call}" in caplog.text


@pytest.mark.parametrize("proof", ["with UUIDs", "without"])
@pytest.mark.parametrize("bmc_tells_uuid", [True, False])
def test_a_stored_proof_ends_when_its_host_is_replaced(bmc_tells_uuid, proof):
    drill = loaded()
    drill.room.machines["c"].bmc_tells_uuid = bmc_tells_uuid
    if proof == "without":
        drill.request("proved", "c", fingerprint=drill.hosts["c"].power.fingerprint)
    else:
        drill.prove("c")
    drill.run(3)
    with drill.replaced("c"):
        drill.restart()
        drill.run(60)
        assert (drill.state("c"), drill.room.machines[STRANGER].phase) == ("on", "up")
        assert "the host has another system UUID" in why_on(drill, "c")
    drill.run_until(lambda: drill.state("c") == "asleep")


def test_a_proof_without_uuids_is_bound_to_the_first_bmc_that_answers():
    drill = loaded()
    drill.request("proved", "c", fingerprint=drill.hosts["c"].power.fingerprint)
    drill.run(3)
    drill.room.at_address["c"] = STRANGER
    drill.restart()
    drill.run(60)
    assert (drill.state("c"), drill.room.machines[STRANGER].phase) == ("on", "up")


def test_a_separate_outlet_is_cut_only_with_a_proof_from_when_force_off_was_set():
    drill = loaded()
    drill.outlets["c"] = "c"
    drill.room.machines["c"].faults.add("ignores shutdown")
    drill.restart()
    drill.prove("c")
    drill.tick()
    drill.force_off.add("c")
    drill.restart()
    drill.run_until(lambda: drill.state("c") == "stuck")
    drill.run(3)
    assert not drill.sent("cut power")
    assert drill.said("run `powerd doctor --cycle c --trust-bmc`")
    drill.prove("c")
    drill.run_until(lambda: drill.sent("cut power") == ["c"])


@pytest.mark.parametrize("bug", ["observe", "migrates"])
def test_the_controller_fails_only_when_every_pool_does(bug):
    drill = at_rest()
    for pool, working in (("main", ["edge"]), ("edge", [])):
        drill.platforms[pool].bugs.add(bug)
        drill.run(2)
        assert (drill.controller.working_pools, drill.controller.failing) == (working, not working)


@pytest.mark.parametrize("address", ["c", STRANGER])
def test_a_drained_host_is_not_stopped_after_a_restart_before_its_switch_has_answered(address):
    drill = loaded()
    drill.start_guest("c")
    drill.run_until(lambda: any(move.started for move in drill.store.ledgers["main"].moves.values()))
    drill.runner.let_go()
    drill.addresses["c"] = address
    drill.restart()
    drill.tick()
    assert drill.state("c") == "draining"
    drill.run(5)
    assert drill.state("c") == ("asleep" if address == "c" else "on")


@pytest.mark.parametrize("mode", ["live", "dry-run"])
def test_a_reason_changes_as_soon_as_the_switch_has_answered_and_not_only_at_the_next_sample(mode):
    drill = loaded(mode=mode, forecast={"step": 30 * STEP})
    drill.import_history(20)
    drill.tick()
    assert "has not answered yet" in drill.store.statuses["main"].hosts[-1].why
    drill.run(2)
    assert "has not answered yet" not in drill.store.statuses["main"].hosts[-1].why
