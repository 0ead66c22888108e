from powerd.simulation.tuning import Result, Trial, advise


def trial(risk, searched, later):
    return Trial({"risk": risk} if risk else {}, Result(*searched, 1), Result(*later, 1))


PRESENT = trial(None, (20, 0.01), (20, 0.01))


def test_the_choice_rests_on_the_searched_period_alone():
    chosen, better_later = trial(2, (30, 0.05), (25, 0.05)), trial(4, (25, 0.05), (40, 0.0))
    assert advise([PRESENT, chosen, better_later, trial(8, (50, 0.2), (50, 0.0))], 0.1) == (chosen, "confirmed")


def test_advice_that_fails_in_the_later_period_is_withdrawn():
    assert advise([PRESENT, trial(2, (30, 0.05), (30, 0.5))], 0.1)[1] == "unconfirmed"
    assert advise([PRESENT, trial(2, (30, 0.05), (19, 0.05))], 0.1)[1] == "unconfirmed"


def test_a_tiny_gain_is_not_worth_a_change():
    assert advise([PRESENT, trial(2, (20.3, 0.02), (21, 0.02))], 0.1) == (PRESENT, "keep")


def test_a_limit_that_nothing_meets_is_reported():
    safest = trial(0.5, (10, 0.005), (10, 0.005))
    assert advise([PRESENT, safest], 0.001) == (safest, "out-of-reach")


def test_a_tiny_gain_is_not_chosen_for_being_close_to_a_real_one():
    tiny, real = trial(2, (20.4, 0.01), (21, 0.01)), trial(4, (20.8, 0.02), (21, 0.02))
    assert advise([PRESENT, tiny, real], 0.1) == (real, "confirmed")


def test_a_tiny_gain_in_the_later_period_confirms_nothing():
    assert advise([PRESENT, trial(2, (20.6, 0.01), (20.01, 0.01))], 0.1)[1] == "unconfirmed"


def test_settings_that_exceed_the_limit_give_way_to_ones_that_save_less():
    safer = trial(0.5, (19, 0.001), (19, 0.001))
    assert advise([PRESENT, safer], 0.005) == (safer, "confirmed")
