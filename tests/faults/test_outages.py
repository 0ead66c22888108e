"""Bad news is loud, and hosts wake while the database is down."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from powerd.control.controller import Controller
from powerd.control.pool import Adapters
from tests.faults.drill import Drill
from tests.faults.room import Platform
from tests.faults.test_switching import at_rest, loaded, surge


def standing(drill, pool="main"):
    return drill.store.statuses[pool].failures


def named_in_a_failure(drill, *guests):
    return any(all(guest.name in event.text for guest in guests) for event in drill.failures)


@pytest.mark.parametrize("unseen", ["watched", "while powerd is down", "while the database is down"])
@pytest.mark.parametrize("death", ["off", "off with its BMC", "dip"])
def test_a_host_that_dies_with_running_vms_is_a_failure_that_names_them(death, unseen):
    drill = at_rest()
    guests = [*drill.room.residents("a"), drill.start_guest("a", blocked=True)]
    stopped = drill.start_guest("a", running=False, blocked=True)
    drill.run(2)
    if death == "dip":
        drill.dip_power("a")
    else:
        drill.switch_off_by_hand("a")
        drill.room.machines["a"].faults |= {"bmc dead"} if "BMC" in death else set()
    if "powerd" in unseen:
        drill.restart()
    elif "database" in unseen:
        drill.cut_off_database()
        drill.run(5)
        drill.reconnect_database()
    drill.run(20)
    assert named_in_a_failure(drill, *guests)
    assert not named_in_a_failure(drill, stopped)
    assert [failure.vms for failure in standing(drill) if failure.host == "a"] == [tuple(g.name for g in guests)]
    assert not standing(drill, "edge")
    assert not drill.said("someone else switched a off")
    assert not drill.sent("start worker")


def test_the_failure_runs_its_hook_and_stands_until_the_vms_run_again(tmp_path):
    told = tmp_path / "told"
    drill = at_rest(hooks={"on_failure": [{"command": ["sh", "-c", 'echo "$POWERD_REASON" >>"$0"', str(told)]}]})
    (guest,) = drill.room.residents("a")
    drill.dip_power("a")
    drill.run(30)
    assert guest.name in told.read_text()
    assert standing(drill)
    guest.running = True
    drill.run_until(lambda: not standing(drill), 3)


@pytest.mark.parametrize("seconds_down", [None, 0, 60])
def test_a_vm_that_started_during_a_shutdown_is_named_again_when_it_goes_down(seconds_down):
    drill = loaded()
    drill.room.machines["c"].faults.add("ignores shutdown")
    drill.run_until(lambda: "c" in drill.sent("shut down"))
    guests = [drill.start_guest("c"), drill.start_guest("c")]
    drill.run(2)
    assert "vm-in-shutdown" in [failure.code for failure in standing(drill)]
    drill.failures.clear()
    drill.dip_power("c")
    if seconds_down is not None:
        drill.stay_down(seconds_down)
    drill.run(2)
    assert named_in_a_failure(drill, *guests)


def test_a_second_loss_is_reported_while_the_first_still_stands():
    drill = at_rest()
    guest = drill.start_guest("a")
    drill.run(2)
    for _ in range(2):
        drill.failures.clear()
        drill.dip_power("a")
        drill.run(4)
        assert named_in_a_failure(drill, guest)
        guest.running = True
        drill.run(2)


@pytest.mark.parametrize("meanwhile", ["nothing", "a restart", "a resume before", "a resume after"])
@pytest.mark.parametrize("state", ["on", "booting", "quarantined"])
def test_a_loss_is_reported_once_whether_or_not_its_host_was_in_service(state, meanwhile):
    drill = at_rest()
    machine = drill.room.machines["c"]
    machine.faults |= set() if state == "on" else {"no storage"}
    drill.request("wake", "c")
    drill.run_until(lambda: machine.answers and drill.state("c") == state)
    guest = drill.start_guest("c", blocked=True)
    if meanwhile == "a resume before":
        drill.request("resume", "c")
    drill.tick()
    drill.dip_power("c")
    if meanwhile == "a restart":
        drill.restart()
    elif meanwhile == "a resume after":
        drill.request("resume", "c")
    machine.faults.clear()
    drill.run(10)
    assert sum(guest.name in event.text for event in drill.failures) == 1


def test_one_missed_read_neither_ends_a_standing_loss_nor_repeats_it():
    drill = at_rest()
    guest = drill.start_guest("a")
    drill.run(2)
    drill.dip_power("a")
    drill.run(4)
    guest.running = True
    drill.run(2)
    drill.failures.clear()
    for _ in range(4):
        drill.room.machines["a"].faults ^= {"hung"}
        drill.tick()
        assert [failure.host for failure in standing(drill)] == ["a"]
    assert not drill.failures


@pytest.mark.parametrize("booked", [False, True], ids=["killed", "stopped"])
@pytest.mark.parametrize("minutes", [1, 15])
def test_a_host_that_went_off_and_was_woken_while_powerd_was_down_is_not_blamed(minutes, booked):
    drill = loaded(force_off="cdefij")
    drill.run_until(lambda: drill.hosts_in("stopping"))
    host = drill.hosts_in("stopping")[0]
    drill.runner.let_go()
    if booked:
        drill.controller.finish(drill.clock)
    drill.room.pass_time(30)
    drill.room.gain_power(drill.room.machines[host])
    drill.room.pass_time(60 * minutes - 30)
    drill.clock += 60 * minutes
    drill.restart()
    drill.run_until(lambda: drill.state(host) == "on", 5)
    assert (drill.failures, drill.sent("cut power")) == ([], [])
    drill.run_until(lambda: drill.hosts_in("asleep") == list("cdefij"), 100)


def test_an_empty_host_that_is_switched_off_is_no_failure():
    drill = loaded(policy={"strategy": "always-on"})
    drill.run(2)
    drill.switch_off_by_hand("c")
    drill.run(10)
    assert (drill.state("c"), drill.failures, standing(drill)) == ("off", [], ())


def test_a_floor_that_cannot_be_met_is_a_failure_until_it_can():
    drill = loaded(policy={"min_hosts": 4})
    drill.run(2)
    drill.switch_off_by_hand("j")
    drill.run(20)
    assert [(event.pool, event.code) for event in drill.failures] == [("edge", "floor-unmet")]
    assert "min_hosts is 4" in standing(drill, "edge")[0].text
    drill.room.gain_power(drill.room.machines["j"])
    drill.run_until(lambda: not standing(drill, "edge"), 5)


def test_a_vm_that_starts_during_a_shutdown_is_a_failure_and_its_host_is_woken():
    drill = loaded()
    drill.run_until(lambda: drill.hosts_in("stopping"))
    host = drill.hosts_in("stopping")[0]
    bmc, guests = drill.bmcs[host], []
    shut_down = bmc.shut_down

    def too_late():
        faults = drill.room.machines[host].faults
        faults.add("ignores shutdown")
        shut_down()
        faults.clear()
        guests.append(drill.start_guest(host))

    bmc.shut_down = too_late
    drill.runner.let_go()
    drill.room.lose_power(bmc.machine, "powerd")
    drill.run_until(lambda: named_in_a_failure(drill, *guests), 3)
    drill.run_until(lambda: drill.state(host) == "on", 10)


def test_while_the_database_is_unreachable_the_last_leader_only_wakes_and_afterwards_it_remembers():
    drill = at_rest()
    drill.cut_off_database()
    drill.commands.clear()
    surge(drill, "ab")
    drill.run_until(lambda: drill.sent("power on"), 3)
    drill.run(10)
    for guest in drill.room.guests.values():
        guest.cpu = 0.1
    drill.run(60)
    woken = drill.sent("power on")
    assert {kind for kind, _ in drill.commands} == {"power on", "tell platform"}
    assert len(woken) == len(set(woken))
    drill.reconnect_database()
    drill.tick()
    assert [event.host for event in drill.store.events if event.kind == "power_on"] == woken
    assert len(drill.store.samples["main"]) == drill.ticks
    drill.restart()
    drill.run_until(lambda: drill.hosts_in("asleep") == list("cdefij"), 300)
    assert not drill.said("someone else")


def test_a_shutdown_that_was_planned_as_the_database_went_is_not_sent():
    drill = loaded()
    drill.run_until(lambda: drill.hosts_in("stopping"))
    drill.cut_off_database()
    drill.run(20)
    drill.reconnect_database()
    drill.tick()
    assert not drill.sent("shut down")
    assert not drill.said("did not power off")


def test_a_controller_that_lost_the_lock_to_another_wakes_nothing_when_the_database_goes():
    drill = at_rest()
    drill.store.leading = False
    drill.tick()
    drill.cut_off_database()
    surge(drill, "ab")
    drill.run(10)
    assert not drill.sent("power on")


def test_the_host_of_a_standby_stays_on_for_as_long_as_the_standby_lives():
    drill = Drill()
    store = SimpleNamespace(leads=lambda: False, unreachable=None, announce=drill.store.announce)
    its_view = SimpleNamespace(machines=drill.room.machines, guests={}, runs_powerd="j")
    adapters_by_pool = {pool: Adapters(Platform(its_view, names), {}) for pool, names in drill.pools.items()}
    standby = Controller(drill.settings, adapters_by_pool, store, drill.runner)
    for _ in range(60):
        standby.tick(drill.clock)
        drill.tick()
    assert len(drill.hosts_in("asleep", "edge")) >= 2
    assert drill.state("j") == "on"
    assert drill.said("j stays on: powerd itself runs on it, or its standby does")
    drill.start_guest("g", blocked=True)
    drill.request("wake", "g")
    drill.run_until(lambda: drill.state("j") == "asleep")


@pytest.mark.parametrize("mode", ["live", "dry-run"])
@pytest.mark.parametrize("hosts", ["a", "ab"])
def test_a_dip_is_reported_although_the_hosts_are_back_before_powerd(hosts, mode):
    drill = at_rest(mode=mode)
    back = drill.start_guest("a", autostart=True, blocked=True)
    if hosts == "a":
        drill.start_guest("a", blocked=True)
    drill.run(2)
    drill.dip_power(hosts)
    drill.stay_down(600)
    drill.run(20)
    down = [guest.name for guest in drill.room.guests.values() if not guest.running]
    assert len(down) == 2
    assert sorted(vm for failure in standing(drill) for vm in failure.vms) == down
    assert [event.code for event in drill.failures] == ["vm-lost"] * len(hosts)
    assert not named_in_a_failure(drill, back)


def test_one_stopped_vm_is_a_loss_if_another_host_has_not_come_back_with_its_own():
    drill = at_rest()
    drill.room.machines["b"].faults.add("never boots")
    drill.dip_power("ab")
    drill.stay_down(600)
    drill.run(2)
    assert {failure.host: failure.vms for failure in standing(drill) if failure.host} == {
        "a": ("vm001",),
        "b": ("vm002",),
    }


@pytest.mark.parametrize("dead", ["source", "target", None])
def test_a_vm_that_moved_just_before_powerd_went_down_is_lost_with_its_new_host(dead):
    drill = loaded()
    drill.start_guest("c")
    drill.run_until(lambda: any(move.started for move in drill.store.ledgers["main"].moves.values()))
    drill.runner.let_go()
    (move,) = drill.sent("migrate")
    if dead:
        drill.room.machines[getattr(move, dead)].faults.add("never boots")
    drill.dip_power("abc")
    drill.stay_down(600)
    drill.run(2)
    assert [failure.host for failure in standing(drill) if move.vm_id in failure.vms] == [move.target]


@pytest.mark.parametrize(("stopped", "left", "seconds"), [(1, 0, 600), (2, 1, 600), (2, 0, 0)])
def test_vms_that_a_person_stopped_while_powerd_was_down_are_no_failure(stopped, left, seconds):
    drill = at_rest(step=4)
    for _ in range(stopped + left - 1):
        drill.start_guest("a", blocked=True)
    drill.run(2)
    for guest in drill.room.residents("a")[:stopped]:
        guest.running = False
    drill.stay_down(seconds)
    drill.run(5)
    assert not drill.failures
    assert drill.said("vm001 stopped on a while powerd was not watching") == (stopped == 1)


@pytest.mark.parametrize("fate", ["stopped", "deleted"])
@pytest.mark.parametrize("missed", [1, 2, 8])
def test_a_vm_that_ends_in_a_short_silence_is_not_lost_if_another_survives(missed, fate):
    drill = at_rest(step=5)
    guest = drill.start_guest("a", blocked=True)
    drill.run(2)
    drill.room.machines["a"].faults.add("hung")
    drill.run(missed)
    drill.room.machines["a"].faults.clear()
    guest.running = False
    if fate == "deleted":
        del drill.room.guests[guest.name]
    drill.run(5)
    assert bool(drill.failures) == (missed > 1)
    assert bool(standing(drill)) == (missed == 8 and fate == "stopped")


def miss_a_read(drill, host, stopping):
    drill.room.machines[host].faults.add("hung")
    drill.tick()
    drill.room.machines[host].faults.clear()
    stopping.running = False
    drill.run(3)


@pytest.mark.parametrize(("remembered", "autostart"), [(True, False), (False, False), (True, True)])
def test_an_only_vm_that_ends_in_a_missed_read_is_lost_unless_its_host_remembers_why(remembered, autostart):
    drill = Drill(pools={"main": "a"})
    guest, platform = drill.start_guest("a", autostart=autostart), drill.platforms["main"]
    listed = platform._list_vms
    platform._list_vms = lambda: replace(listed(), stopped=frozenset([0] if remembered and not guest.running else []))
    drill.run(2)
    miss_a_read(drill, "a", guest)
    assert bool(drill.failures) == (autostart or not remembered)


def test_in_dry_run_a_vm_shares_the_fate_of_its_real_host_wherever_the_shadow_has_it():
    drill = Drill(mode="dry-run", pools={"edge": "gj"}, always_on="gj")
    idle, busy = drill.start_guest("j", blocked=True), drill.start_guest("j", cpu=4)
    drill.run_until(lambda: drill.said(f"{busy.name} would now be on g"))
    miss_a_read(drill, "j", idle)
    assert not drill.failures
    drill.room.machines["j"].faults.add("hung")
    drill.run(3)
    assert [failure.vms for failure in drill.store.statuses["edge"].failures if failure.host] == [(busy.name,)]


def test_a_vm_is_lost_although_its_namesake_runs_elsewhere(monkeypatch):
    listed = Platform._list_vms

    def all_named_web(platform):
        vms = listed(platform)
        return replace(vms, names=("web",) * len(vms))

    monkeypatch.setattr(Platform, "_list_vms", all_named_web)
    monkeypatch.setattr("tests.faults.inspector.TICKS_TO_REPORT_A_LOSS", 100)  # it knows VMs by their ids
    drill = at_rest()
    drill.dip_power("a")
    drill.run(12)
    assert [(failure.code, failure.host, failure.vms) for failure in standing(drill)] == [("vm-lost", "a", ("web",))]


@pytest.mark.parametrize(("hosts", "templates"), [("a", 0), ("ab", 2)])
def test_a_floor_that_all_hosts_together_cannot_meet_is_a_notice_until_one_is_lost(hosts, templates):
    drill = Drill(pools={"main": hosts})
    drill.start_guest("a")
    for host in hosts * templates:
        drill.start_guest(host, memory_mib=8192, running=False)
    drill.run(8)
    assert (drill.failures, standing(drill)) == ([], ())
    assert "too few for the floor" in drill.store.statuses["main"].notices[0]
    drill.switch_off_by_hand(hosts[-1])
    drill.run(8)
    assert "floor-unmet" in [failure.code for failure in standing(drill)]


@pytest.mark.parametrize("end", ["mended", "switched on", "dismissed"])
def test_a_sleeping_host_without_its_power_section_is_a_failure(end):
    drill = at_rest()
    del drill.addresses["c"]
    drill.restart()
    drill.run(10)
    assert [(event.code, event.host) for event in drill.failures] == [("host-stranded", "c")]
    assert "it has no `power` section" in standing(drill)[0].text
    if end == "mended":
        drill.addresses["c"] = "c"
        drill.restart()
    elif end == "switched on":
        drill.room.gain_power(drill.room.machines["c"])
    else:
        drill.request("resume", "c")
    drill.run(5)
    drill.restart()
    drill.run(5)
    assert not standing(drill)


@pytest.mark.parametrize("change", ["stopped", "started", "grew busy"])
def test_a_host_that_is_silent_after_a_restart_keeps_the_load_of_the_last_tick(change):
    drill = Drill(forecast={"step": 300})
    guest = drill.start_guest("a", 4096, 1.0)
    drill.run_until(lambda: drill.store.samples["main"], 70)
    guest.running, guest.cpu = change != "stopped", 3.0 if change == "grew busy" else 1.0
    if change == "started":
        drill.start_guest("a", 8192, 0.5)
    drill.tick()
    drill.room.machines["a"].faults.add("hung")
    drill.restart()
    drill.tick()
    host = drill.store.statuses["main"].hosts[0]
    assert (host.cpu, host.used_mib) == {"stopped": (0, 0), "started": (1.5, 12288), "grew busy": (3, 4096)}[change]
