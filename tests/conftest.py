import os
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def powerd(tmp_path):
    """Runs the command as a user would, in an empty folder, and checks its exit status."""

    def run(*arguments, status=0, env=None, stdin=None):
        environment = {key: value for key, value in os.environ.items() if key != "POWERD_CONFIG"} | {"COLUMNS": "200"}
        done = subprocess.run(
            [sys.executable, "-m", "powerd", *map(str, arguments)],
            cwd=tmp_path,
            env=environment | (env or {}),
            input=stdin or "",
            capture_output=True,
            text=True,
        )
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


def pytest_addoption(parser):
    parser.addoption("--require-lab", action="store_true", help="fail a lab test that would be skipped")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("lab") and item.config.getoption("--require-lab"):
        report.outcome, report.longrepr = "failed", f"a lab test was skipped: {report.longrepr[-1]}"
    return report
