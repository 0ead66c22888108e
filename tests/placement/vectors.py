"""Outputs of the systems that first published these methods. Tests that need them skip if they are absent."""

import json
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[3] / "shared" / "reference" / "vectors"


def every_case(name):
    path = FOLDER / f"{name}.json"
    if not path.exists():
        return pytest.mark.parametrize("case", [pytest.param(None, marks=pytest.mark.skip("no reference vectors"))])
    return pytest.mark.parametrize("case", json.loads(path.read_text())["cases"], ids=lambda case: case["id"])
