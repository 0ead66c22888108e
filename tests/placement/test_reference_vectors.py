import math

import numpy as np
import pytest

from powerd.placement import balance_scores, overload_risk, topsis
from powerd.placement.balance import Moves, imbalance, rank_moves
from powerd.placement.interference import Socket, recent_mean
from powerd.placement.risk import assess
from tests.placement.vectors import every_case


def columns(case):
    return [[node[key] for node in case["nodes"]] for key in ("cpu", "maxcpu", "mem", "maxmem")]


@every_case("beta_risk")
def test_overload_risk_matches(case):
    expected = 1.0 if case["expected_risk"] is None else case["expected_risk"]
    risk = overload_risk(float(case["mu"]), float(case["sigma"]), case["threshold"])
    assert risk == pytest.approx(expected, abs=1e-6)


@every_case("safe_node")
def test_the_filter_and_both_priorities_match(case):
    percent = {"safe_utilization": 90, "safe_percentile": 30, "forecast_weight": 20} | case["settings"]
    accepted, balances = True, []
    for resource in ("cpu", "memory"):
        free, expected, capacity = case[f"{resource}_free"], case["expected"][resource], case["allocatable"][resource]
        if free is None:
            continue
        found = assess(
            np.array([capacity]),
            np.array([capacity - free["mean"]]),
            free.get("std", 0),
            case["expected"]["demand"][resource],
            forecast=np.array([capacity - free.get("forecast", math.nan)]),
            threshold=percent["safe_utilization"] / 100,
            tolerated=percent["safe_percentile"] / 100,
            forecast_weight=percent["forecast_weight"] / 100,
        )
        figures = [min(found.mu[0], 1), found.sigma[0], found.risk[0]]
        assert figures == pytest.approx([expected["mu"], expected["sigma"], expected["risk"]], abs=1e-6)
        allowed = {9, 10} if expected.get("overload_score_fragile") else {expected["overload_score"]}
        assert math.floor(10 * found.overload[0]) in allowed
        balances.append(math.floor(10 * found.balance[0] + 0.5))
        assert balances[-1] == expected["balance_score"]
        accepted &= found.accepted[0]
    assert (accepted, min(balances, default=0)) == (case["expected"]["accepted"], case["expected"]["balance_score"])


@every_case("topsis_matrix")
def test_topsis_matches(case):
    scores = topsis(case["matrix"], case["weights"])
    assert scores == pytest.approx(case["expected"]["scores"], abs=1e-12)
    assert np.argsort(-scores, kind="stable").tolist() == case["expected"]["ranking"]


@every_case("topsis_nodes")
def test_balance_scores_match(case):
    scores = balance_scores(*columns(case), case["service"]["maxcpu"], case["service"]["maxmem"])
    # Where the original rejects the whole call, one host is left out and the other has no rival.
    assert scores == pytest.approx(case["expected"].get("scores", [0, 0]), abs=1e-9)


@every_case("topsis_migration")
@pytest.mark.parametrize("method", ["brute-force", "topsis"])
def test_imbalance_and_migration_rankings_match(case, method):
    names, candidates = [node["name"] for node in case["nodes"]], case["candidates"]
    moves = Moves(
        np.array([int(move["sid"].removeprefix("vm:")) for move in candidates], int),
        *(np.array([names.index(move[end]) for move in candidates], int) for end in ("source", "target")),
        *(np.array([move[size] for move in candidates], float) for size in ("cpu", "mem")),
    )
    ranked, expected = rank_moves(*columns(case), moves, method, 5), case["expected"][method.replace("-", "")]
    assert imbalance(*columns(case)) == pytest.approx(case["expected"]["imbalance"], abs=1e-12)
    found = [(candidates[row]["sid"], candidates[row]["target"]) for row in ranked.order]
    assert found == [(move["sid"], move["target"]) for move in expected]
    assert ranked.imbalance == pytest.approx([move["imbalance"] for move in expected], abs=1e-12)


@every_case("interference")
def test_socket_and_core_scores_match(case):
    ipc, reads, writes = map(recent_mean, zip(*case["socket_samples"], strict=True))
    groups = [[recent_mean(core) for core in zip(*samples, strict=True)] for samples in case["node_c6_samples"]]
    hardware = case["links"] * case["link_speed"] * case["max_ghz"]
    socket = Socket(hardware, ipc, reads + writes, sum(map(len, groups)), tuple(map(sum, groups)))
    assert socket.idle_cores == pytest.approx(case["expected"]["node_idle_cores"], rel=1e-6)
    assert socket.score == pytest.approx(case["expected"]["socket_score"], rel=1e-6)
