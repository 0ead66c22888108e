"""`powerd doctor` on three real hosts."""

import json
import sys
import time

import pytest
import yaml

from powerd.store.client import Client
from tests.daemon.small_site import add_history, await_ticks
from tests.lab.fixtures import HOSTS, lab  # noqa: F401

pytestmark = pytest.mark.lab
WATTS = {f"hosts.host{n}.watts": [100, 300] for n in (1, 2, 3)}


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
    report = doctor(changes=WATTS).stdout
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
        ("warning", "host1, host2, host3", "guessed power curve"),
        ("warning", "placement.pinned", "typo-*"),
        ("warning", "pool default", "no host can sleep yet"),
    ]:
        found = [f for f in report["findings"] if (f["level"], f["subject"]) == (level, subject) and words in f["text"]]
        assert found, (words, report)
        assert found[0]["fix"]
    assert report["can_sleep"] == {"default": 0}
    assert "hunter2" not in str(report)


def test_a_silent_host_is_one_failure_and_none_if_it_is_drained(cluster, doctor, powerd):
    powerd("--config", cluster.config(WATTS), "drain", "host3")
    cluster.kill_libvirtd("host2")
    cluster.kill_libvirtd("host3")
    findings = json.loads(doctor("--json", changes=WATTS, status=1).stdout)["findings"]
    about = [(each["subject"], each["level"]) for each in findings if each["subject"] in ("host2", "host3")]
    assert about == [("host2", "failure"), ("host3", "ok")]


def test_a_cycle_asks_first_pauses_the_host_in_the_daemon_and_measures_the_boot(cluster, doctor):
    cluster.guest("host1", "web")
    daemon = cluster.run({"policy.strategy": "always-on"})
    daemon.wait_for_line("no change")
    assert "left as it is" in doctor("--cycle", "host3", stdin="n\n", status=1).stderr
    assert "Drain it, shut it down" in doctor("--cycle", "host1", stdin="n\n", status=1).stderr
    assert cluster.where("web") == {"host1": "running"}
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


def without_host2(cluster, changes):
    hosts = yaml.safe_load(cluster.config(changes).read_text())["hosts"]
    return {"hosts": [host for host in hosts if host["name"] != "host2"]}


# The lab's own policy is laxer than the default one.
DEFAULTS = {"policy": {}, "hosts.host1.always_on": True}


@pytest.mark.parametrize("victim", ["in another pool", "unreadable", "not configured", "behind an outlet"])
def test_a_loaded_host_stays_on_when_an_empty_one_is_given_its_switch(cluster, doctor, nameless, powerd, victim):
    cluster.guest("host2", "web")
    add_history(cluster.scratch / "powerd.db")
    right = DEFAULTS | {"hosts.host2.power": None}
    mistake, advice = {"hosts.host3.power.port": cluster.ports["host2"]}, "powerd doctor --cycle host3"
    if victim == "in another pool":
        right["hosts.host2.pool"], advice = "other", "its BMC is that of host2.*correct the address"
    elif victim == "unreadable":
        cluster.kill_libvirtd("host2")
    elif victim == "behind an outlet":
        mistake = nameless("host2")
    wrong = right | mistake
    if victim == "not configured":
        right, wrong = (DEFAULTS | without_host2(cluster, changes) for changes in (right, wrong))
    for mode, verb in (("dry-run", "in live mode host3 would stay on"), ("live", "host3 stays on")):
        daemon = cluster.run(wrong | {"mode": mode})
        daemon.wait_for_line(f"{verb} until its switch is proved.*{advice}")
        if mode == "dry-run" and victim != "unreadable":
            daemon.wait_for_line("would power off host3")
        await_ticks(daemon, 8 if mode == "live" else 1)
        status = powerd("--config", cluster.scratch / "config.yaml", "status").stdout
        assert "power off host3 without proof" in " ".join(status.split())
        assert daemon.stop() == 0
    assert "was not cycled" in doctor("--cycle", "host3", "--yes", changes=wrong, status=1).stderr
    assert cluster.power_log() == []
    assert cluster.hosts_on() == list(HOSTS)
    if victim != "unreadable":  # nothing but the mistake kept host3 on
        cluster.run(right).wait_for_line("host3 is asleep")
        assert cluster.power_log() == [("host3", "shutdown 1")]
        assert cluster.guests("host2") == {"web": "running"}


def test_an_outlet_is_cycled_only_on_trust_and_its_proof_ends_with_its_address(cluster, doctor, nameless):
    changes = DEFAULTS | {"hosts.host2.always_on": True} | nameless("host3")
    add_history(cluster.scratch / "powerd.db")
    assert json.loads(doctor("--json", changes=changes).stdout)["unproved_hosts"] == ["host3"]
    for on in (True, False):  # a wake through `on` says nothing of where `shutdown` goes
        cluster.switch("host3", on=on)
        refusal = doctor("--cycle", "host3", "--yes", changes=changes, status=1).stderr
        assert "`powerd doctor --cycle host3 --trust-bmc`" in refusal
    assert cluster.power_log() == []
    assert "sleeps and wakes" in doctor("--cycle", "host3", "--yes", "--trust-bmc", changes=changes).stdout
    daemon = cluster.run(changes)
    daemon.wait_for_line("host3 is asleep")
    assert daemon.stop() == 0
    cluster.switch("host3", on=True)
    before = cluster.power_log()
    daemon = cluster.run(changes | nameless("host2"))
    daemon.wait_for_line("host3 stays on until its switch is proved")
    await_ticks(daemon, 20)
    assert cluster.power_log() == before


def test_a_bmc_that_reports_another_uuid_is_proved_by_waking_its_host(cluster, doctor):
    settings = cluster.folder / "host3/etc/libvirtd.conf"
    original = settings.read_text()
    other = original.replace(cluster.uuid("host3"), "7d1f5c0e-93ab-4e62-8c47-b2a90e6d31f8")
    try:
        cluster.switch("host3", on=False)
        settings.write_text(other)
        cluster.switch("host3", on=True)
        assert "shut it down by hand" in doctor("--cycle", "host3", "--yes", status=1).stderr
        assert cluster.power_log() == []
        cluster.switch("host3", on=False)
        assert "sleeps and wakes" in doctor("--cycle", "host3", "--yes").stdout
        assert [command for _, command in cluster.power_log()] == ["power 1", "shutdown 1", "power 1"]
        assert json.loads(doctor("--json").stdout)["unproved_hosts"] == []
    finally:
        settings.write_text(original)


def test_a_cycle_spares_a_twin_outside_the_configuration_if_another_bmc_reports_the_same_uuid(cluster, doctor):
    settings = cluster.folder / "host2/lan.conf"
    original = settings.read_text()
    own, twins = (cluster.uuid(host).replace("-", "") for host in ("host2", "host3"))

    def restart_bmc(text):
        cluster.kill_bmc("host2")
        settings.write_text(text)
        cluster.start_bmc("host2")

    ports = {"hosts.host3.power.port": cluster.ports["host2"], "hosts.host1.power.port": cluster.ports["host3"]}
    try:
        restart_bmc(original.replace(own, twins))
        refusal = doctor("--cycle", "host3", "--yes", changes=without_host2(cluster, ports), status=1).stderr
        assert "the same system UUID as that of host1" in refusal
        assert cluster.power_log() == []
    finally:
        restart_bmc(original)


def test_a_wrongly_trusted_bmc_is_found_out_and_its_machine_powered_on_again(cluster, doctor, nameless):
    failure = doctor("--cycle", "host3", "--yes", "--trust-bmc", changes=nameless("host1"), status=1)
    assert "switched another machine off" in failure.stderr
    assert cluster.hosts_on() == list(HOSTS)
    assert json.loads(doctor("--json", changes=nameless("host1")).stdout)["unproved_hosts"] == ["host3"]


def test_a_host_without_a_bmc_is_proved_and_keeps_the_operators_pause(cluster, doctor, nameless, powerd):
    changes = nameless("host3", status=False)
    assert "not proved to be its own" in doctor(changes=changes).stdout
    powerd("--config", cluster.config(), "pause", "host3")
    veto = {"hooks.before_sleep": [{"command": [sys.executable, "-c", "raise SystemExit('ceph is degraded')"]}]}
    cycle = ("--cycle", "host3", "--yes", "--trust-bmc")
    assert "ceph is degraded" in doctor(*cycle, changes=changes | veto, status=1).stderr
    assert cluster.power_log() == []
    assert "fell silent" in doctor(*cycle, changes=changes).stdout
    assert "warnings: 0" in doctor(changes=changes | WATTS).stdout
    last = Client.for_settings(cluster.settings()).requests()[-1]
    assert (last.kind, last.until) == ("pause", None)


def test_a_shutdown_through_the_hosts_own_uri_needs_no_trust(doctor):
    changes = {"hosts.host3.power": {"driver": "wol", "mac": "52:54:00:00:00:03", "address": "127.0.0.1"}}
    assert "--trust-bmc" in doctor("--cycle", "host3", changes=changes, stdin="n\n", status=1).stderr
    changes["hosts.host3.power"]["via"] = "libvirt"
    question = doctor("--cycle", "host3", changes=changes, stdin="n\n", status=1).stderr
    assert "its shutdown goes to the address in its `uri`" in question
