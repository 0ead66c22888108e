import csv
import json

import numpy as np
import pytest

from powerd.errors import BadInputError
from powerd.files.writing import iso
from powerd.forecast.backtest import backtest
from powerd.settings.root import Settings
from tests.forecast.series import DAY, START, Run, office, samples


def write(folder, cpu, step=300):
    rows = "".join(f"{iso(START + step * row)},{value}\n" for row, value in enumerate(cpu))
    (folder / "trace.csv").write_text("timestamp,cpu\n" + rows)
    return "trace.csv"


@pytest.mark.parametrize(("horizon", "steps"), [(1, 1), (900, 3), (1000, 4), (3600, 12), (DAY, 288)])
def test_a_band_rests_only_on_rows_at_least_one_horizon_older(horizon, steps):
    cpu = office(4)
    other = np.r_[cpu[:700], 3 * cpu[700:]]
    one, two = (backtest(samples(series), Settings(), horizon) for series in (cpu, other))
    first_changed = START + 300 * (700 + steps)
    for name in ("predicted", "naive"):
        assert one.times[(getattr(one, name) != getattr(two, name)).any(axis=0)][0] == first_changed


def test_it_gives_the_bands_that_the_daemon_would_have_had():
    cpu = office(3)
    result = backtest(samples(cpu), Settings(), 900)
    assert result.predicted[0].tolist() == Run(cpu).band("forecast")[12:].tolist()


def test_rows_after_a_gap_have_a_wider_band():
    rows = np.r_[:300, 500:600]
    result = backtest(samples(office(3)[rows], times=START + 300 * rows), Settings(), 900)
    widths = dict(zip(rows[12:], result.predicted[2] - result.predicted[4], strict=True))
    assert widths[500] > 2 * widths[299]


def test_constant_demand_is_always_covered():
    result = backtest(samples([0.1] * 100), Settings(), 900)
    assert result.score(result.predicted).covered_percent == 100


def test_a_horizon_past_the_limit_is_refused():
    with pytest.raises(BadInputError, match="at most 4,096 steps"):
        backtest(samples(office(1)), Settings(), 100 * DAY)


def test_the_printed_scores_are_those_of_the_written_bands(powerd, tmp_path):
    cpu = office(4)
    arguments = ("--horizon", "1h", "--bands", "bands.csv", "--plot", "bands.png", "--json")
    results = json.loads(powerd("backtest", write(tmp_path, cpu), *arguments).stdout)["results"]
    header, *rows = csv.reader((tmp_path / "bands.csv").read_text().splitlines())
    forecast, low, high = np.array([row[1:] for row in rows], float).T
    actual = cpu[-len(rows) :]
    misses = np.maximum(low - actual, 0) + np.maximum(actual - high, 0)
    assert (header, rows[-1][0]) == (["timestamp", "forecast", "low", "high"], "2024-01-04T23:55:00Z")
    assert results["powerd"]["covered_percent"] == pytest.approx(100 * (misses == 0).mean())
    assert results["powerd"]["interval_score"] == pytest.approx((high - low + 40 * misses).mean())
    assert results["powerd"]["mean_absolute_error"] == pytest.approx(np.abs(forecast - actual).mean())
    assert results["naive"]["mean_absolute_error"] == pytest.approx(np.abs(cpu[12:] - cpu[:-12])[-len(rows) :].mean())
    assert results["powerd"]["mean_absolute_error"] < results["naive"]["mean_absolute_error"]
    assert (tmp_path / "bands.png").read_bytes().startswith(b"\x89PNG")


def test_the_summary_names_the_model_and_the_naive_forecast(powerd, tmp_path):
    done = powerd("backtest", write(tmp_path, office(1, 60), 60), "--set", "forecast.model=simple")
    assert "rows of 60 s, each forecast 15 min before" in done.stdout
    assert "simple exponential smoothing" in done.stdout
    assert "\nnaive " in done.stdout
    assert "100%" in done.stderr


@pytest.mark.parametrize(
    ("rows", "step", "arguments", "cause"),
    [
        (50, 300, ("--horizon", "soon"), "--horizon: 'soon' is not a duration"),
        (50, 300, ("--horizon", "0s"), "more than 0"),
        (50, 300, ("--bands", "trace.csv"), "is also an input"),
        (50, 300, ("--set", "forecast.follow=vcpus"), "10 rows with vcpus"),
        (11, 300, (), "too little to test on"),
        (50, DAY, (), "86400 s apart"),
    ],
)
def test_bad_input_is_refused_with_its_cause(powerd, tmp_path, rows, step, arguments, cause):
    assert cause in powerd("backtest", write(tmp_path, [1] * rows, step), *arguments, status=2).stderr
