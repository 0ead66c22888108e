import json
import math
import time
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from powerd.cli.options import choose_pool, read_period
from powerd.cluster.fleet import Fleet
from powerd.cluster.ports import TickRecord
from powerd.cluster.records import Sample, VmSample
from powerd.cluster.snapshot import Snapshot
from powerd.control.controller import Controller
from powerd.control.pool import Adapters
from powerd.control.tasks import InlineRunner
from powerd.errors import BadInputError
from powerd.files.demand import TotalsTrace, resample
from powerd.files.history import recorded_trace
from powerd.files.importing import add_history, remove_history
from powerd.files.traces import read_trace
from powerd.forecast.demand import DemandForecaster
from powerd.settings.root import Settings
from powerd.simulation.cluster import SimulatedCluster
from powerd.simulation.replay import idle_hosts
from powerd.store.client import Client
from powerd.store.database import open_for_daemon
from tests.files.grids import grid

START = 1710410400


def totals(offsets, step, cpu, memory=None):
    memory = None if memory is None else np.array(memory, float)
    return TotalsTrace(START + np.array(offsets, float), step, np.array(cpu, float), None, memory)


@pytest.fixture
def settings(tmp_path):
    return Settings(database=f"sqlite:///{tmp_path}/powerd.db")


def add(trace, settings, now=START + 86400, period=(0, math.inf), dry_run=False):
    return add_history(trace, settings, "default", period, now, dry_run)


@pytest.mark.parametrize(
    ("trace", "expected"),
    [
        (totals([0, 100, 200, 300, 400, 900], 100, [1, 2, 6, 4, 5, 9]), {0: 3, 300: 4.5}),
        (totals([0, 600, 1800], 600, [1, 2, 3]), {0: 1, 300: 1, 600: 2, 900: 2, 1800: 3, 2100: 3}),
        (totals([148, 452, 749, 1349], 300, [1, 9, 1, 5]), {0: 1, 300: 9, 600: 1, 1200: 5}),
        (totals([0, 450], 450, [2, 4]), {0: 2, 300: 3, 600: 4}),
    ],
    ids=["finer", "coarser", "off the beat", "no multiple"],
)
def test_rows_become_means_over_whole_steps_and_gaps_stay(trace, expected):
    result = resample(trace, 300)
    assert dict(zip(result.times - START, result.cpu, strict=True)) == pytest.approx(expected)


@given(step=st.sampled_from([15, 60, 120, 300, 450, 3600]), seed=st.integers(0, 99))
def test_resampling_keeps_the_core_hours(step, seed):
    cpu = np.random.default_rng(seed).uniform(0, 100, 7200 // step)
    assert resample(totals(np.arange(len(cpu)) * step, step, cpu), 300).cpu.sum() * 300 == pytest.approx(
        cpu.sum() * step
    )


def test_rows_too_far_apart_or_too_many_steps_are_refused():
    with pytest.raises(BadInputError, match="hides the daily cycle"):
        resample(totals([0, 86400], 86400, [1, 1]), 300)
    with pytest.raises(BadInputError, match="limit of 2,000,000 steps"):
        resample(totals(np.arange(600) * 3600, 3600, np.ones(600)), 1)


def test_what_is_recorded_is_kept_and_what_is_unknown_is_not_zero(settings):
    client = Client.for_settings(settings)
    recorded = [Sample(START + 300, 7, 8, 9), Sample(START + 660, 7, 8, 9)]
    client.import_samples("default", recorded)
    result = add(totals([0, 300, 600, 900], 300, [1, 2, 3, 4], [64, 64, 64, math.nan]), settings)
    assert (result.added, result.already_there) == (2, 2)
    expected = [(START, 1, math.nan, 64), *recorded, (START + 900, 4, math.nan, math.nan)]
    np.testing.assert_array_equal(client.history("default"), expected)


def test_only_steps_that_are_over_and_within_the_period_are_added(settings):
    trace = totals(np.arange(10) * 300, 300, np.arange(10))
    result = add(trace, settings, now=START + 1000, period=(START + 300, math.inf))
    assert [sample.cpu for sample in Client.for_settings(settings).history("default")] == [1, 2]
    assert "left out 35 min in the future" in result.notes[0]
    for nothing in ({"now": START}, {"period": (0, 1000)}):
        with pytest.raises(BadInputError, match="fills no step"):
            add(trace, settings, **nothing)


@pytest.mark.parametrize("step", [300, 3600])
def test_the_forecast_is_seasonal_right_after_an_import(settings, step):
    offsets = np.arange(0, 5 * 86400, step)
    cpu = 100 + 60 * np.sin(2 * np.pi * offsets / 86400) + np.random.default_rng(0).normal(0, 2, len(offsets))
    add(totals(offsets, step, cpu), settings, now=START + 5 * 86400)
    forecaster = DemandForecaster(settings, 900)
    forecaster.warm(Client.for_settings(settings).history("default"))
    assert "daily" in forecaster.outlook().model


def test_a_dry_run_writes_nothing(settings, tmp_path):
    assert add(totals([0, 300], 300, [1, 2]), settings, dry_run=True).added == 2
    assert not list(tmp_path.iterdir())


def test_a_forecast_that_follows_vcpus_needs_them(settings):
    following = Settings(database=settings.database, forecast={"follow": "vcpus"})
    with pytest.raises(BadInputError, match="--vcpus-column"):
        add(totals([0, 300], 300, [1, 2]), following)


def test_the_pool_and_the_period_must_be_clear(settings):
    assert choose_pool(None, ["kvm"]) == "kvm"
    assert read_period("1d", "2024-03-14T10:00", START + 60, settings.zone) == (START + 60 - 86400, START)
    assert read_period("2024-03-13", "2024-03-13", START, settings.zone) == (START - 34 * 3600, START - 10 * 3600)
    for asked, message in ((None, "choose a pool with --pool: kvm, gpu"), ("gpus", "nearest valid name is 'gpu'")):
        with pytest.raises(BadInputError, match=message):
            choose_pool(asked, ["kvm", "gpu"])
    for since, until in (("30", None), ("01/02/2024", None), ("2024-13-01", None), ("1d", "2d")):
        with pytest.raises(BadInputError, match="--since"):
            read_period(since, until, START, settings.zone)


def test_importing_twice_changes_nothing_and_export_gives_it_back(configured, saved, settings, tmp_path):
    assert "no history yet" in configured("export", status=1).stderr
    first = int(time.time()) // 300 * 300 - 3600
    rows = [f"{first + 300 * n};{vm};{n},5;2" for n in range(4) for vm in "ab"]
    trace = saved("\n".join(["Time;VM;CPU;Memory (GiB)", *rows]))
    assert "4 steps of 5 min" in configured("import", trace).stdout
    again = json.loads(configured("import", trace, "--json").stdout)
    assert (again["added"], again["already_there"], again["replaced"]) == (0, 4, 0)
    assert again["notes"] == ["kept 4 steps of an earlier import; --replace puts these in their place"]
    assert [request.kind for request in Client.for_settings(settings).requests()] == ["imported"]
    configured("export", "out.parquet")
    for exported in (tmp_path / "out.parquet", saved(configured("export").stdout)):
        expected = [(first + 300 * n, 2 * n + 1, math.nan, 4096) for n in range(4)]
        np.testing.assert_array_equal(read_trace(exported).samples(), expected)
    assert "end out.xlsx in .csv" in configured("export", "out.xlsx", status=2).stderr
    assert "also an input" in configured("export", "powerd.db", status=2).stderr


def test_a_wrong_import_is_replaced_or_removed_and_what_was_recorded_stays(configured, saved, settings):
    client = Client.for_settings(settings)

    def stored():
        vms = client.vm_history("default", 0, math.inf)
        return [sample.cpu for sample in client.history("default")], [np.nansum(step.figures[0]) for step in vms]

    def run(*arguments):
        return json.loads(configured("import", *arguments, "--json").stdout)

    rows = [f"{START + 300 * n},{vm},1000" for n in range(5) for vm in "ab"]
    trace = saved("\n".join(["time,vm,cpu", *rows]))
    run(trace)
    client.import_samples("other", [Sample(START, 1, 1, 1)])
    # The daemon records one step in full, and one without its VMs.
    record = TickRecord(START, (), samples=[Sample(START + 300, 7, 8, 9), Sample(START + 600, 8, 8, 9)])
    record.vm_samples.append(VmSample(START + 300, ("a",), np.full((4, 1), 7.0)))
    with closing(open_for_daemon(settings.database, "live")) as store:
        store.save({"default": record}, client.requests())
    wrong = [2000, 7, 8, 2000, 2000], [2000, 7, 2000, 2000, 2000]
    right = trace, "--cpu-unit", "millicores", "--replace", "--until", "2024-03-14T10:20Z"
    assert (run(*right, "--dry-run")["replaced"], run("--remove", "--dry-run")["removed"]) == (3, 3)
    assert (stored(), client.requests()) == (wrong, [])
    replaced = run(*right)
    assert replaced["added"] == 2
    assert any("just outside this period stay" in note for note in replaced["notes"])
    assert stored() == ([2, 7, 8, 2, 2000], [2, 7, 2, 2, 2000])
    assert "1 imported step of totals, 1 of VMs" in configured("import", "--remove", "--since", right[-1]).stdout
    assert stored() == ([2, 7, 8, 2], [2, 7, 2, 2])
    assert run("--remove")["recorded_kept"] == 2
    assert (stored(), len(client.history("other"))) == (([7, 8], [7]), 1)
    assert [request.kind for request in client.requests()] == ["imported"] * 3
    assert "takes no source" in configured("import", trace, "--remove", status=2).stderr


def test_a_running_controller_forgets_history_that_is_replaced_or_removed(settings):
    settings = Settings(database=settings.database, hosts=[{"name": "a", "cores": 16}], forecast={"model": "simple"})
    cluster, now = SimulatedCluster(Fleet(settings.hosts)), START + 300 * 40
    cluster.feed(Snapshot(now, idle_hosts(settings.hosts, needs_memory=False), measured=False))
    with closing(open_for_daemon(settings.database, settings.mode)) as store:
        controller = Controller(settings, {"default": Adapters(cluster, {})}, store, InlineRunner())

        def expected(seconds):
            (decision,) = controller.tick(now + seconds)
            return (bands := decision.situation.outlook.demand.cpu) and round(bands.forecast[0])

        assert expected(0) is None
        for seconds, cores in ((1, 3000), (2, 3)):
            trace = totals(np.arange(40) * 300, 300, np.full(40, cores))
            add_history(trace, settings, "default", (0, math.inf), now, dry_run=False, replacing=True)
            assert expected(seconds) == cores
        remove_history(settings, "default", (0, math.inf), now, dry_run=False)
        assert expected(3) is None


def test_without_pyarrow_csv_is_read_and_written_and_parquet_says_what_to_install(configured, saved, tmp_path):
    saved("import sys\nsys.modules['pyarrow'] = None", "sitecustomize.py")
    plain = {"env": {"PYTHONPATH": str(tmp_path)}}
    text = "Zeit;CPU\n14.03.2024 10:00;1,5\n\n14.03.2024 10:05;2\nSumme;3,5\n"
    configured("import", saved(text), "--set", "timezone=Europe/Berlin", **plain)
    configured("export", "out.csv", **plain)
    assert (tmp_path / "out.csv").read_text() == "timestamp,cpu\n2024-03-14T09:00:00Z,1.5\n2024-03-14T09:05:00Z,2.0\n"
    for arguments in (("export", "out.parquet"), ("import", saved(b"PAR1", "in.parquet"))):
        (line,) = configured(*arguments, status=2, **plain).stderr.splitlines()
        assert "needs the parquet extra" in line and line.endswith("pip install pyarrow")
    assert not (tmp_path / "out.parquet").exists()


def test_a_sheet_with_a_column_for_each_vm_is_exported_with_its_names_as_text(configured, saved, settings, tmp_path):
    names = ("007", "=cmd()", "mem", "null", "util-gb")
    rows = [f"{START + 150 * n};{n},5;1;{'' if n < 2 else 2};0;4;99;99" for n in range(4)]
    sheet = saved("\n".join([";".join(["Time", *names, "Total", "Grand Total"]), *rows]))
    assert "--vm-columns" in configured("import", sheet, status=2).stderr
    Client.for_settings(settings).import_samples("default", [Sample(START, 50, 60, 70)])
    results = [json.loads(configured("import", sheet, "--vm-columns", "*", "--json").stdout) for _ in "12"]
    assert [(result["added"], result["vm_steps_added"]) for result in results] == [(1, 2), (0, 0)]
    assert [sample.cpu for sample in Client.for_settings(settings).history("default")] == [50, 10]
    for name in ("out.csv", "out.parquet"):
        configured("export", name, "--vms")
        trace = read_trace(tmp_path / name)
        assert trace.names == ("007", "=cmd()", "null", "util-gb", "mem")
        np.testing.assert_array_equal(grid(trace), [[1, 1, 0, 4, math.nan], [3, 1, 0, 4, 2]])
    assert ",'=cmd()," in (tmp_path / "out.csv").read_text()
    # These VMs explain too little of what was recorded to stand for the pool.
    assert isinstance(recorded_trace(settings, "default", 0, math.inf, None), TotalsTrace)


@pytest.mark.parametrize(
    ("header", "told", "message"),
    [
        ("time,a,a", {}, "two columns are called 'a'"),
        ("time,a,b", {"vm_columns": "web*"}, "matches none of"),
        ("time,a,b", {"cpu": "a"}, "only --time-column"),
        ("time,a,b", {"cpu_unit": "percent"}, "needs vCPUs"),
    ],
)
def test_a_sheet_of_vms_that_is_unclear_is_refused(read, header, told, message):
    with pytest.raises(BadInputError, match=message):
        read(f"{header}\n0,1,2\n300,1,2\n", **{"vm_columns": "*"} | told)
