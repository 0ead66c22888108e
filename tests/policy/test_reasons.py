"""Reasons are true: they are checked against what the planner does once the named cause is gone."""

import itertools
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from powerd.cluster.actions import Drain, Sleep, Wake
from powerd.cluster.fleet import Fleet
from powerd.cluster.records import Booking
from powerd.cluster.snapshot import Quorum
from powerd.cluster.states import HostState
from powerd.control.events import PendingEvent
from powerd.control.recorder import Recorder
from powerd.policy import explanations
from tests.policy.pools import GIB, NO_SPARE, NOW, Host, Vm, actions, asleep, on, planned, pool
from tests.policy.test_properties import CAUSE, carry_out, random_pool

NOTHING = {"cpu": 0, "memory": 0, "bookings": 0, "min-hosts": 1, "spare": 0, "operator": 0}


def plan_for(causes, running):
    """Twelve equal hosts with load that divides freely, so that the count depends on the causes alone."""
    held = on(causes["operator"], record={"held_until": NOW + 3600})
    hosts = held + on(running - len(held)) + asleep(12 - running)
    policy = {"spare_hosts": causes["spare"], "min_hosts": causes["min-hosts"], "max_cpu": 0.8}
    situation = pool(hosts, load=causes["cpu"], policy=policy, limits={"shutdowns": 12})
    booked = (Booking("test", NOW + 60, NOW + 3600, cores=causes["bookings"]),) if causes["bookings"] else ()
    snapshot = replace(situation.snapshot, divisible_mib=causes["memory"] * GIB)
    plan = planned(replace(situation, snapshot=snapshot, outlook=replace(situation.outlook, bookings=booked)))
    return plan, running + sum(1 if isinstance(action, Wake) else -1 for action in plan.actions)


def parts(plan):
    return {part.cause: part.hosts for part in plan.breakdown().parts}


def test_memory_is_named_when_the_spare_hosts_are_on_for_it():
    vms = [Vm(f"vm{n}", 0, gib=32) for n in range(3)]
    plan = planned(pool([Host(gib=256), *on(2)], vms))
    assert parts(plan) == {"memory": 1, "spare": 2}
    assert "(96 GiB), plus 2 hosts to stand in for the largest;" in plan.breakdown().text


@pytest.mark.parametrize("running", [3, 12], ids=["waking", "sleeping"])
def test_the_count_of_hosts_follows_the_causes_that_are_named(running):
    seen = set()
    for seed in range(60):
        random = np.random.default_rng(seed)
        most = {"cpu": 80, "memory": 400, "bookings": 30, "min-hosts": 7, "spare": 3, "operator": 4}
        causes = {name: max(NOTHING[name], int(random.integers(-top // 3, top))) for name, top in most.items()}
        plan, count = plan_for(causes, running)
        named, breakdown = parts(plan), plan.breakdown()
        seen |= named.keys()
        assert sum(named.values()) == breakdown.hosts == count, seed
        assert all(breakdown.text in action.reason.words() for action in plan.actions), seed
        for cause in named:
            if causes[cause] != NOTHING[cause]:
                assert cause == "min-hosts" or cause not in parts(plan_for(causes | {cause: 0}, running)[0]), seed
        # With only the named causes left as many hosts are on, but for what decides the size of a spare.
        if not causes["spare"]:
            assert plan_for(NOTHING | {cause: causes[cause] for cause in named}, running)[1] == count, seed
        assert count - plan_for(causes | {"spare": 0}, running)[1] == named.get("spare", 0), seed
        for cause, alone in (("cpu", breakdown.cpu_hosts), ("memory", breakdown.memory_hosts)):
            assert plan_for(NOTHING | {cause: causes[cause]}, running)[1] == max(1, alone), seed
    assert seen == NOTHING.keys()


def without_cause(code, vms, options):
    """The same pool, less what a reason with that code blames."""
    changes = {
        "needed-forecast": {"cpu": 0},
        "overload-risk": {"cpu": 0},
        "needed-memory": {"gib": 0.01},
        "needed-memory-headroom": {"gib": 0.01},
        "vm-blocked": {"blocker": None},
        "no-target": {"gib": 0.01, "barred": {}, "huge": False},
    }
    policies = {"needed-spare-hosts": {"spare_hosts": 0}, "floor-fit": {"spare_hosts": 0}}
    if code not in changes | policies:
        return None
    options = options | {"policy": options["policy"] | policies.get(code, {})}
    return [replace(vm, **changes.get(code, {})) for vm in vms], options | {
        "placement": {}
    } if code == "no-target" else options


def test_a_hosts_reason_goes_when_its_cause_does():
    seen = set()
    for seed in range(150):
        hosts, vms, options = random_pool(seed)
        plan = planned(pool(hosts, vms, **options))
        change = sum(isinstance(a, Wake) - isinstance(a, Sleep | Drain) for a in plan.actions)
        assert sum(parts(plan).values()) == sum(host.state is HostState.ON for host in hosts) + change, seed
        for code, host in {why.code: host for host, why in plan.stay_reasons().items()}.items():
            if not (changed := without_cause(code, vms, options)) or sum(h.state is HostState.ON for h in hosts) < 2:
                continue
            seen.add(code)
            after = planned(pool(hosts, changed[0], **changed[1]))
            if [(type(a), getattr(a, "host", None)) for a in after.actions] != [
                (type(a), getattr(a, "host", None)) for a in plan.actions
            ]:
                continue
            now, before = after.stay_reasons()[host], plan.stay_reasons()[host]
            assert now.words() != before.words(), seed
            if code == "needed-spare-hosts":
                assert now.code not in ("needed-forecast", "needed-memory"), seed
    assert seen >= {"needed-forecast", "needed-memory", "needed-spare-hosts", "vm-blocked", "no-target"}


def test_the_breakdown_names_memory_the_spare_and_a_host_that_is_not_worth_emptying():
    vms = [Vm(f"vm{n}", n % 4, cpu=0.5, gib=6) for n in range(16)]
    assert planned(pool(on(4), vms, policy={"move_wh": 1e4})).summary.words() == (
        "4 hosts stay on: memory needs 2 hosts (96 GiB), plus 1 spare host, 1 host not worth emptying; "
        "CPU alone needs 1 host (up to 90% busy): at most 8 cores needed until 08:15 (95%)"
    )


def test_an_empty_pool_is_not_said_to_need_no_hosts():
    words = planned(pool(on(2))).summary.words()
    assert "for min_hosts" in words
    assert "needs 0" not in words


def test_demand_is_not_blamed_for_hosts_that_would_be_on_anyway():
    assert parts(planned(pool(on(2), [Vm(f"vm{n}", n, blocker=CAUSE) for n in range(2)]))) == {"blocked": 2}


def test_the_first_line_of_a_new_daemon_says_that_it_waits_for_a_forecast():
    situation = pool(on(3), load=2, samples=0)
    outlook = replace(situation.outlook, demand=replace(situation.outlook.demand, capacity=None))
    assert planned(replace(situation, outlook=outlook)).summary.words() == (
        "3 hosts stay on: 3 hosts until there is a forecast; 2 cores in use and no forecast yet"
    )


def test_a_pool_that_cannot_meet_the_demand_says_so():
    assert "too few for the demand" in planned(pool(on(2), load=40)).summary.words()


def test_a_wake_for_the_spare_says_so():
    (wake,) = actions(pool(on(2) + asleep(2), load=22), Wake)
    assert wake.reason.code == "spare-hosts"
    assert wake.reason.words().startswith(
        "3 hosts will be on: CPU needs 2 hosts (up to 90% busy), plus 1 spare host; at most 22 cores"
    )


@pytest.mark.parametrize(("ago", "named"), [(30, True), (86400, False)])
def test_a_wake_names_a_crash_only_if_it_follows_one(ago, named):
    situation = pool([Host(), Host(HostState.UNKNOWN), *asleep()], load=20)
    records = tuple(replace(record, since=NOW - ago) for record in situation.ledger.hosts)
    (wake,) = actions(replace(situation, ledger=replace(situation.ledger, hosts=records)), Wake)
    assert wake.reason.words().startswith("h1 stopped answering; 2 hosts will be on") == named


def test_a_retry_does_not_claim_to_power_on():
    situation = pool([Host(), Host(HostState.QUARANTINED, record={"failures": 1})])
    (wake,) = actions(situation, Wake)
    event = PendingEvent("power_on", wake.reason, "h1").event(NOW, "default", False, situation.settings.zone)
    assert event.text == "trying h1 again: its wait after 1 failure is over"


def test_a_change_in_what_binds_is_stored_once_and_not_for_each_host():
    def stored(load):
        situation = pool(on(5), load=load)
        return [(event.host, event.why.words()) for event in recorder.explain(situation, planned(situation))[1]]

    recorder = Recorder("default", pool(on(5)).fleet, SimpleNamespace(checkpoint=lambda *_: None), {}, None)
    assert len(stored(56)) == 6
    assert stored(57) == []
    ((host, words),) = stored(60)
    assert host is None
    assert words.startswith("5 hosts stay on: CPU needs 5 hosts (up to 90% busy);")


def test_a_plan_that_nobody_reads_is_not_explained(monkeypatch):
    monkeypatch.setattr(explanations, "blocked_hosts", None)
    plan = planned(pool(on(4), load=1))
    assert len(plan.actions) == 2
    with pytest.raises(TypeError):
        plan.actions[0].reason.words()


def recording(hosts):
    """Gives what is stored about hosts, for one step after another. Nothing is drained, as between samples."""
    recorder = Recorder("default", pool(on(hosts)).fleet, SimpleNamespace(checkpoint=lambda *_: None), {}, None)
    times = itertools.count(NOW, 300)

    def stored(situation, host=None):
        later = replace(situation, snapshot=replace(situation.snapshot, time=next(times)))
        events = recorder.explain(later, planned(replace(situation, fresh_sample=False)))[1]
        return [event.why.words() for event in events if event.host and host in (None, event.host)]

    return stored


def test_a_reason_that_will_soon_pass_takes_the_place_of_one_that_has():
    stored, vms = recording(2), [Vm("a", 0), Vm("b", 1)]
    assert stored(pool(on(2), [Vm("a", 0, blocker=CAUSE), vms[1]]), "h0") == ["a cannot leave: of a test"]
    assert stored(pool(on(2), vms, policy=NO_SPARE), "h0") == ["it could sleep, and waits its turn"]
    assert stored(pool(on(2, record={"switched_at": NOW}), vms, policy=NO_SPARE), "h0")[0].startswith(
        "it came up less than"
    )


def test_another_vm_behind_the_same_code_is_another_cause():
    def crowded(large):
        vms = [Vm(large, 0, gib=40), Vm("b", 1, gib=30), Vm("c", 2, gib=30)]
        return pool([*on(3), Host(gib=64)], [*vms, Vm("d", 3, gib=1)])

    stored = recording(4)
    assert "db1 would fit nowhere if h0 failed" in stored(crowded("db1"), "h3")[0]
    assert stored(crowded("db1"), "h3") == []
    assert "db2 would fit nowhere" in stored(crowded("db2"), "h3")[0]


def test_hosts_that_go_in_and_out_of_line_together_add_no_rows():
    stored = recording(30)
    pools = [pool(on(30), [Vm(f"vm{n}", n) for n in range(30)], need=cores) for cores in (470, 100, 470)]
    assert [len(stored(situation)) for situation in pools] == [30, 0, 0]


def test_a_wavering_reason_says_so_and_adds_no_more_rows_for_some_hours():
    stored = recording(1)
    rows = [stored(pool(on(), [Vm(f"vm{min(step, 40)}", 0, blocker=CAUSE)])) for step in range(50)]
    assert list(map(len, rows)) == [1] * 25 + [0] * 23 + [1, 0]
    assert rows[24][0].endswith("keeps changing, so no other is recorded before 12:00")
    assert rows[48] == ["vm40 cannot leave: of a test"]


def test_quorums_always_on_and_the_price_of_moves_are_blamed_only_where_they_decide():
    """Over generated pools at rest: without the one cause that is named, the host goes or has another reason."""

    def situation(causes):
        policy = options["policy"] | {
            "strategy": "forecast",
            "move_wh": 1e4 if "not-worth-emptying" in causes else 1e-6,
        }
        built = pool(hosts, vms, policy=policy | {"risk": 1 if "not-worth-emptying" in causes else 100})
        settings = built.settings.with_hosts(
            host.model_copy(update={"always_on": "always-on" in causes and row % 3 != 1})
            for row, host in enumerate(built.settings.hosts)
        )
        quorums = (Quorum("the quorum", dict.fromkeys(voters, 1), len(voters) // 2 + 1),) * ("quorum" in causes)
        snapshot = replace(built.snapshot, hosts=replace(built.snapshot.hosts, quorums=quorums))
        return replace(built, snapshot=snapshot, settings=settings, fleet=Fleet(settings.hosts))

    def come_to_rest(causes):
        for _ in range(30):
            if not (plan := planned(situation(causes))).actions:
                break
            carry_out(hosts, vms, plan.actions)
        return plan

    named, decided = Counter(), Counter()
    for seed in range(90):
        hosts, vms, options = random_pool(seed)
        vms = [replace(vm, cpu=vm.cpu / 10) for vm in vms]
        voters = [row for row, host in enumerate(hosts) if host.state is not HostState.OFF]
        causes = {cause for bit, cause in enumerate(("quorum", "always-on", "not-worth-emptying")) if seed >> bit & 1}
        plan = come_to_rest(causes)
        blamed = {why.code for why in plan.stay_reasons().values()} | parts(plan).keys()
        assert blamed & {"quorum", "always-on"} <= causes, seed
        for cause in causes & blamed:
            after = planned(situation(causes - {cause}))
            assert cause not in {why.code for why in after.stay_reasons().values()} | parts(after).keys(), seed
            named[cause] += 1
            decided[cause] += after.breakdown().hosts < plan.breakdown().hosts
        # Whatever is not named can go without a change.
        for cause in causes - blamed:
            assert planned(situation(causes - {cause})).breakdown().hosts == plan.breakdown().hosts, (seed, cause)
    assert min(decided[cause] for cause in ("quorum", "always-on", "not-worth-emptying")) >= 3, (named, decided)


@pytest.mark.parametrize(("load", "words"), [(0.5, "0.5 cores"), (1.02, "1 core"), (1.5, "1.5 cores")])
def test_one_core_is_named_in_the_singular(load, words):
    plan = planned(pool(on(2), load=load, policy={"strategy": "just-in-time"}))
    assert f"; {words} in use" in plan.breakdown().text
