import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from powerd.control.controller import Controller
from powerd.control.hands import Hands
from powerd.policy import guard
from tests.faults import drill
from tests.faults.machine import FaultyRoom

GUARDS = [(kind, check) for kind, checks in guard.CHECKS.items() for check in checks]


def test_the_safety_rules_hold_whatever_goes_wrong():
    run_state_machine_as_test(FaultyRoom, settings=settings(max_examples=60, stateful_step_count=30))


class RecklessRoom(FaultyRoom):
    modes = ("live",)
    recklessness = (True,)


class DryRoom(FaultyRoom):
    modes = ("dry-run",)


def assert_caught(machine):
    until_caught = settings(
        max_examples=1500, stateful_step_count=30, phases=[Phase.generate], report_multiple_bugs=False
    )
    with pytest.raises(AssertionError, match=r"^at \d"):
        run_state_machine_as_test(machine, settings=until_caught)


@pytest.mark.parametrize(("kind", "check"), GUARDS, ids=lambda part: part.__name__)
def test_the_removal_of_any_guard_is_caught(monkeypatch, kind, check):
    monkeypatch.setitem(guard.CHECKS, kind, tuple(other for other in guard.CHECKS[kind] if other is not check))
    assert_caught(RecklessRoom)


@pytest.mark.parametrize("check", ["_require_empty", "_require_wakeable", "_require_in_charge"])
def test_the_removal_of_any_last_check_is_caught(monkeypatch, check):
    monkeypatch.setattr(Hands, check, lambda *_: None)
    assert_caught(RecklessRoom)


def test_acting_on_intent_that_was_not_stored_is_caught(monkeypatch):
    save = Controller._save
    monkeypatch.setattr(Controller, "_save", lambda *arguments: save(*arguments) or True)
    monkeypatch.setattr(Controller, "_trouble", lambda *_: None)
    assert_caught(RecklessRoom)


def test_a_dry_run_without_its_shadow_is_caught(monkeypatch):
    monkeypatch.setattr(drill, "shadow_of", lambda wiring, fleet: wiring)
    assert_caught(DryRoom)
