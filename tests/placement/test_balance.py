import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from powerd.placement import balance_scores, topsis
from powerd.placement.balance import Moves, imbalance, rank_moves

seeds = st.integers(0, 2**32)


def cluster(rng):
    """Use and capacity, with a row for CPU and one for memory. Some hosts are overcommitted."""
    total = rng.choice([8.0, 16.0, 64.0], (2, rng.integers(3, 9)))
    return total * rng.uniform(0, 1.2, total.shape), total


def columns(used, total):
    return used[0], total[0], used[1], total[1]


def scores_the_long_way(alternatives, total):
    loads = np.array(alternatives) / total
    criteria = 1 + np.hstack([np.sqrt((loads**2).mean(axis=2)), loads.max(axis=2)])
    return topsis(criteria, [-1, -5, -2, -10])


def test_topsis_weighs_normalised_distances_and_a_negative_weight_minimises():
    assert topsis([[3, 3], [4, 4]], [3, -1]) == pytest.approx([0.25, 0.75])
    assert topsis([[0, 1], [0, 2], [0, 5]], [1, -1]) == pytest.approx([1, 0.75, 0])


def test_topsis_gives_0_where_there_is_nothing_to_choose():
    assert [topsis(rows, [1, 1]).tolist() for rows in ([], [[1, 2]], [[1, 2], [1, 2]])] == [[], [0], [0, 0]]


@given(seeds, st.sampled_from([1e-200, 1e-3, 1e200]))
def test_topsis_does_not_depend_on_units(seed, unit):
    matrix = np.random.default_rng(seed).normal(size=(5, 2))
    assert topsis(matrix * [unit, 1], [unit, -2 * unit]) == pytest.approx(topsis(matrix, [1, -2]))


@pytest.mark.parametrize(("matrix", "weights"), [([[1]], [0]), ([[np.nan]], [1]), ([[1, 2]], [1]), ([[1]], [np.inf])])
def test_topsis_refuses_what_it_cannot_rank(matrix, weights):
    with pytest.raises(ValueError, match=r"weights|finite"):
        topsis(matrix, weights)


@given(seeds, st.sampled_from([0, 0.5, 4]))
def test_the_linear_form_equals_trying_each_host(seed, cpu):
    used, total = cluster(np.random.default_rng(seed))
    alternatives = [
        used + np.array([[cpu or total[0, host]], [2]]) * here for host, here in enumerate(np.eye(used.shape[1]))
    ]
    assert balance_scores(*columns(used, total), cpu, 2) == pytest.approx(
        scores_the_long_way(alternatives, total), abs=1e-9
    )


@given(seeds, st.integers(2, 70))
def test_equal_hosts_get_exactly_equal_scores(seed, hosts):
    cpu, memory = np.random.default_rng(seed).uniform(1, 7, 2)
    assert not balance_scores([cpu] * hosts, [8] * hosts, [memory] * hosts, [9] * hosts, 1, 1).any()
    scores = balance_scores([8] + [cpu] * hosts, [8] * (hosts + 1), [8] + [memory] * hosts, [9] * (hosts + 1), 1, 1)
    assert set(scores[1:]) == {1}


@pytest.mark.parametrize("left_out", [(0, 0, 1, 8), (1, 8, 0, 0), (np.nan, 8, 1, 8)])
def test_a_host_without_capacity_or_figures_is_left_out(left_out):
    others = [(1, 8, 6, 8), (5, 8, 1, 8), (3, 8, 3, 8)]
    scores = balance_scores(*zip(left_out, *others, strict=True), 1, 1)
    assert scores.tolist() == [0, *balance_scores(*zip(*others, strict=True), 1, 1)]


def test_columns_of_different_lengths_and_negative_sizes_are_refused():
    with pytest.raises(ValueError, match="one entry for each host"):
        balance_scores([1, 2], [4], [1], [4], 1, 1)
    with pytest.raises(ValueError, match="not negative"):
        balance_scores([1], [4], [1], [4], -1, 1)


@pytest.mark.parametrize(
    ("used", "expected"), [([], 0), ([3], 0), ([0, 0], 0), ([2, 2], 0), ([1, 3], 0.5), ([4, 0, 0], 1)]
)
def test_imbalance_runs_from_even_to_all_on_one_host(used, expected):
    assert imbalance(used, [4] * len(used), used, [4] * len(used)) == pytest.approx(expected)


@given(seeds)
def test_moves_are_ranked_as_if_each_were_tried(seed):
    rng = np.random.default_rng(seed)
    used, total = cluster(rng)
    source, target = np.array([rng.choice(used.shape[1], 2, replace=False) for _ in range(12)]).T
    size, alternatives = rng.uniform(0, 9, (2, 12)), np.array([used] * 12)
    alternatives[range(12), :, source] = np.maximum(used[:, source] - size, 0).T
    alternatives[range(12), :, target] += size.T
    left = np.array([imbalance(*columns(after, total)) for after in alternatives])
    moves = Moves(np.arange(12), source, target, *size)
    for method, cost in (("brute-force", left), ("topsis", -scores_the_long_way(alternatives, total))):
        ranked = rank_moves(*columns(used, total), moves, method, limit=5)
        assert cost[ranked.order] == pytest.approx(np.sort(cost)[:5], abs=1e-9)
        assert ranked.imbalance == pytest.approx(left[ranked.order], abs=1e-9)


def test_equal_moves_go_by_vm_and_target_and_none_goes_to_a_host_that_is_left_out():
    hosts = [0, 6, 0, 0], [0, 8, 8, 8]
    moves = Moves(np.array([2, 1, 1, 0]), np.array([1, 1, 1, 1]), np.array([2, 3, 2, 0]), np.ones(4), np.ones(4))
    assert rank_moves(*hosts, *hosts, moves).order.tolist() == [2, 1, 0]
    with pytest.raises(ValueError, match="between two of the given hosts"):
        rank_moves(*hosts, *hosts, moves._replace(target=np.array([2, 3, 2, -1])))
