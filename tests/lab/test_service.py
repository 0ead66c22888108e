"""The systemd units, as they ship."""

import os
import shutil
import subprocess

import pytest

from tests.control.small_site import PASSWORD, configuration, furnish
from tests.lab.systemd import HOME, PROJECT, UNITS, booted, install

pytestmark = [pytest.mark.lab, pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")]

QUICK = "[Unit]\nStartLimitBurst=3\n[Service]\nWatchdogSec=15\nRestartSec=3\n"


def analyze(*arguments):
    done = subprocess.run(["systemd-analyze", *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout


def test_the_units_are_valid_and_score_three_or_less(tmp_path):
    for unit in UNITS:
        text = (PROJECT / "systemd" / unit).read_text()
        (tmp_path / unit).write_text(text.replace("/opt/powerd/bin/", "/bin/true "))  # the program must exist
    for unit in UNITS:
        analyze("verify", "--recursive-errors=no", tmp_path / unit)
        analyze("security", "--offline=true", "--threshold=30", PROJECT / "systemd" / unit)


def test_the_rescue_has_the_daemons_user_credentials_and_hardening():
    daemon, rescue = ((PROJECT / "systemd" / unit).read_text().partition("\nUser=")[2] for unit in UNITS)
    assert daemon == rescue
    assert "LoadCredential" in daemon


@pytest.fixture
def machine(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("running systemd needs root")
    install(tmp_path)
    (tmp_path / "units/powerd.service.d/quick.conf").write_text(QUICK)
    (tmp_path / "etc/credstore/bmc").write_text(PASSWORD)
    # The file is in /run, which can still be written once systemd is up.
    (tmp_path / "etc/powerd/config.yaml").symlink_to("/run/config.yaml")
    with booted(tmp_path) as machine:
        machine.path(f"{HOME}/.ssh").mkdir(parents=True)
        machine.path(f"{HOME}/.ssh/id_ed25519").write_text("the key")
        furnish(machine.path(HOME))
        yield machine


def test_under_systemd_it_starts_reloads_is_restarted_and_is_rescued_only_when_it_fails_for_good(machine):
    def configure(**changes):
        machine.path("/run/config.yaml").write_text(configuration(HOME, {"password_credential": "bmc"}, **changes))

    def commands():
        return machine.path(f"{HOME}/commands").read_text().splitlines()

    # Before the first start, root's command makes the database.
    configure(mode="dry-run")
    machine.run("/opt/powerd/bin/powerd", "pause")
    machine.run("systemctl", "start", "powerd")
    assert machine.show("ActiveState") == "active"
    assert machine.run("ps", "-o", "user=", "-p", machine.show("MainPID")) == "powerd"
    machine.wait_until(lambda: machine.show("StatusText").startswith("dry-run: no change"))

    configure(mood="live")
    machine.run("systemctl", "reload", "powerd", status=1)
    assert "the nearest valid name is 'mode'" in machine.log()
    # SSH finds its files by the password database, not by $HOME.
    configure(hooks={"before_sleep": [{"command": ["sh", "-c", "cat ~powerd/.ssh/id_ed25519"]}]})
    machine.run("systemctl", "reload", "powerd")
    machine.run("/opt/powerd/bin/powerd", "resume")
    machine.wait_until(lambda: "spare is asleep" in machine.log())
    assert "asleep" in machine.run("setpriv", "--reuid=powerd", "/opt/powerd/bin/powerd", "status")

    machine.run("systemctl", "stop", "powerd")
    assert "left asleep: spare" in machine.log()
    assert machine.show("ActiveState") == "inactive"
    machine.run("systemctl", "reset-failed", "powerd", status=None)
    machine.run("systemctl", "start", "powerd")

    machine.run("kill", "-STOP", machine.show("MainPID"))
    machine.wait_until(lambda: machine.show("SubState") == "auto-restart")
    assert machine.show("Result") == "watchdog"
    machine.run("systemctl", "start", "powerd-rescue")  # as systemd does from version 254 on
    machine.wait_until(lambda: machine.show("ActiveState") == "active")
    assert commands() == ["shutdown spare"]

    def await_rescue(count):
        machine.wait_until(lambda: machine.log("powerd-rescue").count("spare: powered on") == count)
        machine.wait_until(lambda: machine.show("ActiveState", "powerd-rescue") == "inactive")
        assert machine.show("ActiveState") == "failed"
        assert commands() == ["shutdown spare"] + ["on spare"] * count, "cold was off before powerd came"

    configure(mood="live")
    machine.run("systemctl", "kill", "--signal=KILL", "powerd")
    await_rescue(1)
    # And with a file that loads. The database still has the host as asleep.
    configure()
    machine.path(f"{HOME}/spare.on").unlink()
    machine.run("systemctl", "start", "powerd-rescue")
    await_rescue(2)
    assert PASSWORD not in machine.log() + machine.log("powerd-rescue")
