import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from powerd.placement import overload_risk
from powerd.placement.risk import assess, balance_priority, overload_priority

shares = st.floats(0, 1)


@given(st.floats(0.01, 0.99), st.floats(0.001, 0.99), st.floats(0.01, 0.99))
def test_risk_is_the_tail_of_the_beta_law_with_those_moments(mu, spread, threshold):
    sigma, concentration = spread * math.sqrt(mu * (1 - mu)), 1 / spread**2 - 1
    law = stats.beta(mu * concentration, (1 - mu) * concentration)
    assert (law.mean(), law.std()) == pytest.approx((mu, sigma))
    assert overload_risk(mu, sigma, threshold) == pytest.approx(law.sf(threshold), abs=1e-9)


@given(st.lists(st.tuples(st.floats(), st.floats(), shares) | st.tuples(shares, shares, shares), min_size=1))
def test_any_input_gives_a_probability_and_arrays_agree_with_scalars(rows):
    risks = overload_risk(*np.array(rows).T)
    assert risks.tolist() == [overload_risk(*row) for row in rows]
    assert ((risks >= 0) & (risks <= 1)).all()


def test_arguments_broadcast():
    risks = overload_risk([[0.5], [0.8]], 0.1, [0.5, 0.9, 1.0])
    assert risks.tolist() == [[overload_risk(mu, 0.1, limit) for limit in (0.5, 0.9, 1)] for mu in (0.5, 0.8)]


@pytest.mark.parametrize(
    ("mu", "sigma", "threshold", "risk"),
    [
        (0, 0.2, 0.9, 0),
        (0.9, 0, 0.9, 0),
        (0.95, 1e-9, 0.9, 1),
        (0.9 - 1e-8, 1e-8, 0.9, 0.158655),
        (0.897, 0.004, 0.9, 0.228142),
        (0.01, 0.12, 0.9, 0.01),
        (0.5, 0.6, 1, 0),
        (1.2, 0, 1, 1),
        (math.nan, 0.1, 0.9, 1),
        (0.1, math.inf, 0.9, 1),
        (0.1, -0.1, 0.9, 1),
        (0.1, 0.1, math.nan, 1),
    ],
)
def test_steady_wild_overcommitted_and_unknown_hosts(mu, sigma, threshold, risk):
    assert overload_risk(mu, sigma, threshold) == pytest.approx(risk, abs=1e-6)


def test_the_forecast_is_blended_in_where_there_is_one():
    found = assess(np.full(2, 10.0), np.full(2, 4.0), 1.0, 1.0, forecast=np.array([9, np.nan]))
    assert found.mu == pytest.approx([0.6, 0.5])


def test_the_filter_rejects_overcommitted_empty_and_unknown_hosts_whatever_is_tolerated():
    found = assess(np.array([10, 10, 0, 10.0]), np.array([5, 10, 0, np.nan]), 0.0, 1.0, threshold=1, tolerated=1)
    assert found.accepted.tolist() == [True, False, False, False]
    assert np.isfinite([found.overload, found.balance]).all()


def test_priorities_are_real_numbers():
    assert overload_priority(np.array([0, 0.075, 0.3, 1]), 0.3) == pytest.approx([1, 0.5, 0, 0])
    assert overload_priority(np.array([0, 1e-9]), 0).tolist() == [1, 0]
    assert balance_priority(np.array([0, 0.5, 3]), np.array([0, 0.04, 0])) == pytest.approx([1, 0.65, 0.5])


def test_a_percentage_in_place_of_a_share_is_refused():
    with pytest.raises(ValueError, match="between 0 and 1"):
        assess(np.ones(1), np.ones(1), 0.0, 0.0, threshold=90)
