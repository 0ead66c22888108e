import csv
import json
import math
from datetime import UTC, datetime, timedelta

import pytest
import yaml

START = datetime(2024, 3, 4, tzinfo=UTC)
SWITCH = {"driver": "command", "on": ["x"], "shutdown": ["x"]}
FLEET = "name,cores,memory_mib,idle_watts,peak_watts,boot_seconds,shutdown_seconds\n"


def stamp(row):
    return f"{START + row * timedelta(minutes=5):%Y-%m-%dT%H:%M:%SZ}"


def wave(row):
    return 40 + 30 * math.sin(row / 288 * 2 * math.pi) + 3 * math.sin(row * 1.7)


@pytest.fixture
def files(tmp_path):
    def write(demand, hosts=8, memory=65536):
        (tmp_path / "fleet.csv").write_text(
            FLEET + "".join(f"h{n},16,{memory},100,300,600,300\n" for n in range(hosts))
        )
        rows = "".join(f"{stamp(row)},{cpu}\n" for row, cpu in demand.items())
        (tmp_path / "trace.csv").write_text("timestamp,cpu\n" + rows)
        return "trace.csv", "--fleet", "fleet.csv"

    return write


def actions_in(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_energy_and_unserved_cpu_equal_sums_done_by_hand(powerd, files):
    arguments = files({row: 16 if row < 12 else 40 for row in range(24)}, hosts=2)
    results = json.loads(powerd("simulate", *arguments, "--json", "--set", "policy.strategy=always-on").stdout)[
        "results"
    ]
    # An hour with two hosts at half load, and one at full load with 8 cores unserved.
    assert results["always-on"]["kwh"] == pytest.approx(2 * 0.2 + 2 * 0.3)
    assert results["always-on"]["unserved_core_hours"] == pytest.approx(8)
    assert results["ideal"]["kwh"] == pytest.approx(0.3 + 2 * 0.3)


def test_one_host_is_named_in_the_singular(powerd, files):
    assert " on 1 host, " in powerd("simulate", *files(dict.fromkeys(range(12), 1), hosts=1)).stdout


def test_the_summary_agrees_with_the_actions(powerd, files, tmp_path):
    demand = {row: wave(row) for row in range(600)}
    result = json.loads(powerd("simulate", *files(demand), "--json", "--actions", "a.csv").stdout)["results"]
    actions, on, host_rows = actions_in(tmp_path / "a.csv"), 8, 0
    for row in demand:
        here = [action["action"] for action in actions if action["timestamp"] == stamp(row - 1)]
        host_rows += on + here.count("power_on")  # a host draws power for one row after its power-off
        on += here.count("power_on") - here.count("power_off")
    assert result["forecast"]["host_hours"] == pytest.approx(host_rows / 12)
    assert result["forecast"]["boots"] == sum(action["action"] == "power_on" for action in actions) > 0
    assert result["ideal"]["kwh"] < result["forecast"]["kwh"] < result["always-on"]["kwh"]


def test_later_demand_changes_no_earlier_action(powerd, files, tmp_path):
    early = []
    for factor in (1, 3):
        powerd(
            "simulate",
            *files({row: wave(row) * (factor if row > 300 else 1) for row in range(400)}),
            "--actions",
            "a.csv",
        )
        early.append([action for action in actions_in(tmp_path / "a.csv") if action["timestamp"] <= stamp(300)])
    assert early[0] == early[1] != []


def test_a_gap_in_a_trace_is_neither_counted_nor_taken_for_zero_demand(powerd, files, tmp_path):
    arguments = files(dict.fromkeys([*range(100), *range(400, 500)], 90))
    result = json.loads(powerd("simulate", *arguments, "--json", "--actions", "a.csv").stdout)["results"]
    assert result["always-on"]["host_hours"] == pytest.approx(8 * 200 / 12)
    assert not [action for action in actions_in(tmp_path / "a.csv") if action["timestamp"] > stamp(99)]


def test_vms_are_placed_as_they_come_and_never_overfill_a_host(powerd, files, tmp_path):
    arguments = files({}, hosts=5, memory=16384)
    running = {row: [f"vm{n}" for n in range(12) if n < 4 or 40 + n <= row < 90 + n] for row in range(160)}
    rows = "".join(f"{stamp(row)},{vm},2,4096,0.5\n" for row, vms in running.items() for vm in vms)
    (tmp_path / "trace.csv").write_text("timestamp,vm,vcpus,memory_mib,cpu\n" + rows)
    powerd("simulate", *arguments, "--actions", "a.csv")
    actions, host_of, off = actions_in(tmp_path / "a.csv"), {}, set()
    for row, vms in running.items():
        host_of = {vm: host for vm, host in host_of.items() if vm in vms}
        for action in (action for action in actions if action["timestamp"] == stamp(row)):
            if action["vm"]:
                host_of[action["vm"]] = action["host"]
            else:
                off ^= {action["host"]}
            assert list(host_of.values()).count(action["host"]) <= 4
            assert not off & set(host_of.values())
    assert {action["vm"] for action in actions if action["action"] == "place"} == {f"vm{n}" for n in range(12)}
    assert off


def test_compare_lists_every_strategy_and_draws_them(powerd, files, tmp_path):
    table = powerd("simulate", *files({row: wave(row) for row in range(100)}), "--compare", "--plot", "p.png").stdout
    listed = {line.split()[0] for line in table.split("\n\n")[1].splitlines()[1:]}
    assert listed == {"forecast", "threshold", "n-backup", "just-in-time", "always-on", "ideal"}
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--actions", "trace.csv"], "is also an input"),
        (["--actions", "missing/a.csv"], "cannot write"),
        (["--plot", "p.txt"], "must end in .png"),
        (["--pool", "defualt"], "the nearest valid name is 'default'"),
    ],
)
def test_a_wrong_argument_is_refused_before_the_work(powerd, files, more, cause):
    assert cause in powerd("simulate", *files({0: 1, 1: 2}), *more, status=2).stderr


def test_without_hosts_simulate_says_where_they_come_from(powerd, files):
    assert "--fleet" in powerd("simulate", files({0: 1, 1: 2})[0], status=2).stderr


def test_the_demo_saves_energy_and_ignores_the_configuration(powerd, tmp_path):
    results = json.loads(powerd("demo", "--json", env={"POWERD_CONFIG": "/nowhere.yaml"}).stdout)
    assert results["powerd"]["kwh"] < 0.85 * results["always-on"]["kwh"]
    assert results["powerd"]["unserved_percent"] < 1
    assert results["powerd"]["migrations"] > 0
    assert list(tmp_path.iterdir()) == []


def test_tune_replays_imported_history_and_its_yaml_does_what_it_promised(powerd, files, tmp_path):
    files({row: wave(row) for row in range(600)})
    hosts = [{"name": f"h{n}", "cores": 16, "boot_time": 600, "power": SWITCH} for n in range(8)]
    config = {"database": "sqlite:///powerd.db", "hosts": hosts, "policy": {"strategy": "always-on"}}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    powerd("--config", "c.yaml", "import", "trace.csv")
    advice = json.loads(
        powerd("--config", "c.yaml", "tune", "--since", "2024-01-01", "--json", "--plot", "t.svg").stdout
    )
    assert advice["verdict"] == "confirmed"
    assert "energy saved" in (tmp_path / "t.svg").read_text()
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config | yaml.safe_load(advice["yaml"])))
    results = json.loads(powerd("--config", "c.yaml", "simulate", "trace.csv", "--json").stdout)["results"]
    assert results[advice["change"]["strategy"]]["kwh"] < 0.9 * results["always-on"]["kwh"]


def test_tune_refuses_a_history_that_is_too_short(powerd, files):
    assert "tuning needs at least" in powerd("tune", *files(dict.fromkeys(range(20), 5)), status=2).stderr


def test_a_boot_stands_still_in_a_gap(powerd, files, tmp_path):
    arguments = files({**dict.fromkeys(range(40), 10), 40: 100, **dict.fromkeys(range(400, 404), 100)})
    settings = "--set", "policy.spare_hosts=0", "--set", "policy.max_cpu=1"  # so that one host is on before the rise
    results = json.loads(powerd("simulate", *arguments, *settings, "--json").stdout)["results"]
    # One host serves the row of the rise, and the two after the gap in which the others still boot.
    assert results["forecast"]["unserved_core_hours"] == pytest.approx(3 * (100 - 16) / 12)
