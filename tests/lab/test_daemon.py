"""`powerd run` on three real hosts, with the lab's configuration as it is."""

import re

import pytest

from tests.lab.fixtures import HOSTS, lab  # noqa: F401

pytestmark = pytest.mark.lab

IDLE = {f"idle{number}": host for number, host in enumerate(HOSTS, 1)}


@pytest.fixture
def cluster(lab):  # noqa: F811
    for name, host in IDLE.items():
        lab.guest(host, name)
    return lab


def test_idle_guests_are_packed_together_and_busy_ones_wake_a_host(cluster):
    cluster.virsh("host1", "autostart", "idle1")
    cluster.virsh("host3", "autostart", "idle3")
    daemon = cluster.run()
    daemon.wait_until(lambda: len(cluster.hosts_on()) == 1, 60)
    (last,) = cluster.hosts_on()
    assert cluster.guests(last) == dict.fromkeys(IDLE, "running")
    assert sorted(cluster.power_log()) == [(host, "shutdown 1") for host in HOSTS if host != last], daemon.log
    assert sorted(cluster.virsh(last, "list", "--autostart", "--name").split()) == ["idle1", "idle3"]

    busy = ("busy1", "busy2")
    for name in busy:
        cluster.guest(last, name, "busy")
    daemon.wait_until(lambda: any(last not in cluster.where(name) for name in busy))
    assert "power 1" in {command for _, command in cluster.power_log()}
    assert daemon.stop() == 0
    for name in (*IDLE, *busy):
        assert list(cluster.where(name).values()) == ["running"], daemon.log
    assert {command for _, command in cluster.power_log()} == {"shutdown 1", "power 1"}
    assert "labpass" not in daemon.log
    assert "Traceback" not in daemon.log


def test_a_dry_run_says_what_it_would_do_once_and_changes_nothing(cluster):
    daemon = cluster.run({"mode": "dry-run"})

    def would_sleep():
        return re.findall(r"would power off (host\d)", daemon.log)

    daemon.wait_until(lambda: len(set(would_sleep())) == 2, 60)
    lines = daemon.log.count("\n")
    daemon.wait_until(lambda: daemon.log.count("\n") >= lines + 4)
    assert daemon.stop() == 0
    assert len(would_sleep()) == 2, daemon.log
    assert cluster.power_log() == []
    for name, host in IDLE.items():
        assert cluster.where(name) == {host: "running"}
        assert cluster.virsh(host, "domid", name).strip() == "1", "it was moved away and back"
