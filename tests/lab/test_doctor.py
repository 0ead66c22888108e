"""`powerd doctor` on three real hosts."""

import json
import sys
import time

import pytest

from powerd.store.client import Client
from tests.lab.fixtures import HOSTS, lab  # noqa: F401

pytestmark = pytest.mark.lab


@pytest.fixture
def cluster(lab):  # noqa: F811
    return lab


@pytest.fixture
def doctor(cluster, powerd):
    def run(*arguments, changes=None, **options):
        return powerd("--config", cluster.config(changes, "doctor.yaml"), "doctor", *arguments, **options)

    return run


def swapped(cluster):
    return {"hosts.host2.power.port": cluster.ports["host3"], "hosts.host3.power.port": cluster.ports["host2"]}


@pytest.fixture
def nameless(cluster):
    """Settings by which host3 is switched through a given host's BMC, by a driver that reports no UUID."""

    def settings(bmc_of, status=True):
        chassis = ["bash", str(cluster.script_path), "_chassis", str(cluster.folder), bmc_of]
        power = {"driver": "command", "on": [*chassis, "set", "power", "1"]}
        power["shutdown"] = [*chassis, "set", "shutdown", "1"]
        if status:
            power["status"] = ["bash", "-c", '"$@" get power | sed "s/power:1/on/; s/power:0/off/"', "-", *chassis]
        return {"hosts.host3.power": power}

    return settings


def test_a_sound_cluster_passes_and_nothing_changes(cluster, doctor):
    cluster.guest("host1", "web")
    report = doctor().stdout
    assert "3 hosts answered" in report
    assert "3 hosts can be switched" in report
    assert "1 of 1 VM can move" in report
    assert "up to 2 of 3 hosts can sleep: policy.min_hosts is 1" in report
    assert "failures: 0, warnings: 0" in report
    assert cluster.power_log() == []
    assert not list(cluster.scratch.glob("powerd.db*"))


def test_each_fault_is_named_with_its_fix(cluster, doctor, tmp_path):
    cluster.guest("host1", "twice")
    cluster.virsh("host2", "define", "/dev/stdin", stdin=cluster.virsh("host1", "dumpxml", "--inactive", "twice"))
    cluster.guest("host1", "db")
    cluster.virsh("host2", "pool-define-as", "images", "dir", "--target", "/var/tmp")
    cluster.virsh("host2", "pool-start", "images")
    cluster.kill_libvirtd("host3")
    changes = {
        "placement.pinned": ["db", "typo-*"],
        "hosts.host1.power.password_env": "WRONG",
        "hooks.before_sleep": [{"command": [str(tmp_path / "absent")]}],
        **swapped(cluster),
    }
    report = json.loads(doctor("--json", changes=changes, status=1, env={"WRONG": "hunter2"}).stdout)
    for level, subject, words in [
        ("failure", "twice", "also defined on host2"),
        ("failure", "host2", "storage pool images would not start"),
        ("failure", "host3", "cannot be read"),
        ("failure", "host1", "power driver fails"),
        ("failure", "host3", "its BMC is that of host2"),
        ("failure", "hooks.before_sleep", "absent is missing"),
        ("warning", "host1", "db keeps it on: it is pinned"),
        ("warning", "placement.pinned", "typo-*"),
        ("warning", "pool default", "no host can ever sleep"),
    ]:
        found = [f for f in report["findings"] if (f["level"], f["subject"]) == (level, subject) and words in f["text"]]
        assert found, (words, report)
        assert found[0]["fix"]
    assert report["can_sleep"] == {"default": 0}
    assert "hunter2" not in str(report)


def test_a_cycle_asks_first_pauses_the_host_in_the_daemon_and_measures_the_boot(cluster, doctor):
    cluster.guest("host1", "web")
    daemon = cluster.run({"policy.strategy": "always-on"})
    daemon.wait_for_line("no change")
    assert "left as it is" in doctor("--cycle", "host3", stdin="n\n", status=1).stderr
    assert "not empty: it has web" in doctor("--cycle", "host1", "--yes", status=1).stderr
    assert cluster.power_log() == []
    cluster.delays(boot=2)
    proof = json.loads(doctor("--cycle", "host3", "--json", stdin="y\n").stdout)
    assert 2 <= proof["boot_seconds"] < 40
    assert cluster.power_log() == [("host3", "shutdown 1"), ("host3", "power 1")]
    client = Client.for_settings(cluster.settings())
    daemon.wait_until(lambda: not client.requests())
    record = client.host_records()["host3"]
    assert record.proved_with
    assert record.boot_seconds == (proof["boot_seconds"],)
    assert record.paused_until <= time.time()
    assert "pause was requested for host3" in daemon.log


def test_no_shutdown_is_sent_to_the_bmc_of_another_host(cluster, doctor):
    cluster.guest("host2", "web")
    refusal = doctor("--cycle", "host3", "--yes", "--trust-bmc", changes=swapped(cluster), status=1)
    assert "its BMC is that of host2" in refusal.stderr
    daemon = cluster.run({"placement.pinned": ["web"], "hosts.host1.always_on": True, **swapped(cluster)})
    daemon.wait_for_line("its BMC is that of host2")
    assert cluster.power_log() == []


def test_a_bmc_in_doubt_is_refused_unless_a_wake_proves_it_first(cluster, doctor, nameless):
    assert "--trust-bmc" in doctor("--cycle", "host3", "--yes", changes=nameless("host3"), status=1).stderr
    assert cluster.power_log() == []
    cluster.switch("host3", on=False)
    assert "sleeps and wakes" in doctor("--cycle", "host3", "--yes", changes=nameless("host3")).stdout
    assert [command for _, command in cluster.power_log()] == ["power 1", "shutdown 1", "power 1"]


def test_a_wrongly_trusted_bmc_is_found_out_and_its_machine_powered_on_again(cluster, doctor, nameless):
    failure = doctor("--cycle", "host3", "--yes", "--trust-bmc", changes=nameless("host1"), status=1)
    assert "switched another machine off" in failure.stderr
    assert cluster.hosts_on() == list(HOSTS)
    assert "proved" not in {request.kind for request in Client.for_settings(cluster.settings()).requests()}


def test_a_host_without_a_bmc_is_proved_and_keeps_the_operators_pause(cluster, doctor, nameless, powerd):
    changes = nameless("host3", status=False)
    assert "has not been proved to wake" in doctor(changes=changes).stdout
    powerd("--config", cluster.config(), "pause", "host3")
    veto = {"hooks.before_sleep": [{"command": [sys.executable, "-c", "raise SystemExit('ceph is degraded')"]}]}
    assert "ceph is degraded" in doctor("--cycle", "host3", "--yes", changes=changes | veto, status=1).stderr
    assert cluster.power_log() == []
    assert "fell silent" in doctor("--cycle", "host3", "--yes", changes=changes).stdout
    assert "warnings: 0" in doctor(changes=changes).stdout
    last = Client.for_settings(cluster.settings()).requests()[-1]
    assert (last.kind, last.until) == ("pause", None)
