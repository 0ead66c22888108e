import json
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import yaml

from powerd.admin.wake import wake_hosts
from powerd.cluster.ledger import Ledger
from powerd.cluster.ports import TickRecord
from powerd.cluster.states import HostRecord, HostState
from powerd.power.gateway import connect
from powerd.settings.loading import load_settings
from powerd.store.client import Client
from powerd.store.database import open_for_daemon
from tests.lab.fixtures import lab  # noqa: F401
from tests.power.rigs import script


class Room:
    """Four hosts that are off, on a PDU made of files. They have no URIs, so no platform can read them."""

    def __init__(self, folder):
        self.folder, self.config, self.url = folder, folder / "c.yaml", f"sqlite:///{folder}/p.db"
        pdu = script(
            folder / "pdu",
            f"""cd {folder}; [ -e $POWERD_HOST.dead ] && exit 1
            if [ $1 = on ]; then date +%s.%N >$POWERD_HOST.on
            elif [ -e $POWERD_HOST.on ]; then echo on; else echo off; fi""",
        )
        power = {"driver": "command", "on": [pdu, "on"], "status": [pdu, "status"], "shutdown": ["true"]}
        hosts = {"host_defaults": {"boot_time": 1, "power": power}, "hosts": ["kvm[1-4]"]}
        self.config.write_text(yaml.safe_dump({"database": self.url} | hosts))

    def woken(self):
        return {path.stem: float(path.read_text()) for path in self.folder.glob("*.on")}

    def requests(self):
        return Client(self.url, "live").requests()


def record(url, **states):
    with closing(open_for_daemon(url, "live")) as store:
        ledger = Ledger(tuple(HostRecord(state, time.time()) for state in states.values()))
        store.save({"default": TickRecord(time.time(), tuple(states), ledger)}, [])


@pytest.fixture
def room(tmp_path):
    return Room(tmp_path)


@pytest.fixture
def wake(powerd, room):
    return lambda *arguments, **options: powerd("--config", room.config, "wake", *arguments, **options)


def test_named_hosts_wake_in_dry_run_and_the_daemon_is_told_of_the_hold(room, wake):
    before = time.time()
    assert "kvm2: powered on" in wake("KVM[1-2]", "--hold", "2h").stdout
    assert room.woken().keys() == {"kvm1", "kvm2"}
    asked = [(request.kind, request.host) for request in room.requests()]
    assert asked == [("wake", "kvm1"), ("wake", "kvm2"), ("reopen", "kvm1"), ("reopen", "kvm2")]
    assert before <= room.requests()[0].until - 7200 <= time.time()


def test_asleep_wakes_only_what_powerd_put_to_sleep(room, wake):
    record(room.url, kvm1=HostState.ASLEEP, kvm2=HostState.OFF, kvm3=HostState.QUARANTINED, kvm4=HostState.UNKNOWN)
    wake("--asleep")
    assert room.woken().keys() == {"kvm1", "kvm3"}


@pytest.mark.parametrize("which", ["--all", "--asleep"])
def test_a_paused_host_is_named_and_left_until_asked_by_name(room, wake, powerd, which):
    record(room.url, **dict.fromkeys(["kvm1", "kvm2", "kvm3", "kvm4"], HostState.ASLEEP))
    powerd("--config", room.config, "pause")
    powerd("--config", room.config, "pause", "kvm2")
    assert "kvm2: left alone: it is paused; `powerd wake kvm2` wakes it" in wake(which).stdout
    assert room.woken().keys() == {r.host for r in room.requests() if r.kind == "wake"} == {"kvm1", "kvm3", "kvm4"}
    wake("kvm2")
    assert "kvm2" in room.woken()


@pytest.mark.parametrize(("mode", "count"), [("live", 4), ("dry-run", 0)])
def test_without_a_database_asleep_wakes_all_unless_the_site_is_in_dry_run(room, wake, mode, count):
    wake("--asleep", "--set", f"mode={mode}")
    assert len(room.woken()) == count


def test_with_a_damaged_database_all_hosts_wake_and_the_file_is_untouched(room, wake):
    (room.folder / "p.db").write_text("rubble" * 100)
    assert "without the database" in wake("--asleep").stderr
    assert len(room.woken()) == 4
    assert (room.folder / "p.db").read_text() == "rubble" * 100


def test_with_a_locked_database_hosts_wake_and_a_lost_hold_is_a_failure(room, wake):
    record(room.url, kvm1=HostState.ASLEEP)
    with closing(sqlite3.connect(room.folder / "p.db")) as other:
        other.execute("BEGIN EXCLUSIVE")
        done = wake("kvm1", "--hold", "1h", "--set", "timeouts.read=0.5", status=1)
    assert "hold was not stored" in done.stderr
    assert room.woken().keys() == {"kvm1"}


def test_a_host_that_fails_stops_no_other(room, wake):
    (room.folder / "kvm1.dead").touch()
    (room.folder / "kvm2.on").write_text("0")
    hosts = json.loads(wake("--all", "--json", status=1).stdout)["hosts"]
    assert [host["outcome"] for host in hosts] == ["failed", "already on", "powered on", "powered on"]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ([], "--all"),
        (["kvm1", "--all"], "--all"),
        (["kvm1", "kvn3"], "'kvm3'"),
        (["kvm1", "--hold", "soon"], "1h30m"),
        (["kvm1", "--hold", "2"], "needs a unit"),
    ],
)
def test_bad_arguments_wake_nothing(room, wake, arguments, advice):
    assert advice in wake(*arguments, status=2).stderr
    assert not room.woken()


def test_two_commands_at_once_start_a_host_once(room, wake):
    slow_start = f"[sh, -c, 'sleep 1; date +%s >>{room.folder}/kvm1.on']"
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda _: wake("kvm1", "--set", f"hosts.kvm1.power.on={slow_start}"), range(2)))
    assert len((room.folder / "kvm1.on").read_text().split()) == 1


def test_a_rack_boots_in_waves_in_the_configured_order(room):
    settings = load_settings(room.config, ["host_defaults.rack=r", "limits.boots_per_rack=2"])
    wake_hosts(settings, ["kvm4", "kvm3", "kvm2", "kvm1"], {}, wait=False)
    woken = room.woken()
    assert min(woken["kvm3"], woken["kvm4"]) >= min(woken["kvm1"], woken["kvm2"]) + 1
    assert max(woken["kvm3"], woken["kvm4"]) >= max(woken["kvm1"], woken["kvm2"]) + 1


def test_a_host_that_the_daemon_is_booting_counts_against_its_rack(room):
    settings = load_settings(room.config, ["host_defaults.rack=r", "limits.boots_per_rack=1"])
    booting = HostRecord(HostState.BOOTING, time.time())
    assert len(wake_hosts(settings, ["kvm1"], {"kvm4": booting}, wait=False)) == 1
    assert room.woken().keys() == {"kvm1"} and room.woken()["kvm1"] >= booting.since + 0.99


@pytest.mark.lab
def test_wait_returns_once_libvirt_answers_and_a_running_host_needs_no_bmc(lab, powerd):  # noqa: F811
    lab.switch("host2", on=False)
    lab.delays(boot=1)
    config = lab.config({"mode": "dry-run", "hosts.host3.power.password_env": "UNSET"})
    hosts = json.loads(powerd("--config", config, "wake", "--all", "--wait", "--json").stdout)["hosts"]
    assert lab.virsh("host2", "hostname").strip() == "host2"
    assert [host["outcome"] for host in hosts] == ["ready"] * 3 and hosts[1]["boot_seconds"] >= 0.5
    assert lab.power_log() == [("host2", "power 1")]


@pytest.mark.lab
def test_a_host_that_is_still_shutting_down_is_woken_once_it_is_off(lab):  # noqa: F811
    settings = lab.settings()
    lab.delays(halt=1)
    connect(settings.hosts[0], read_only=False).shut_down()
    [result] = wake_hosts(settings, ["host1"], {"host1": HostRecord(HostState.STOPPING, time.time())}, wait=True)
    assert result.outcome == "ready"
    assert lab.power_log() == [("host1", "shutdown 1"), ("host1", "power 1")]


@pytest.mark.lab
def test_beside_a_running_daemon_woken_hosts_are_held_on(lab, powerd):  # noqa: F811
    daemon = lab.run()
    daemon.wait_until(lambda: len(lab.hosts_on()) == 1)
    powerd("--config", lab.config(), "wake", "--all", "--hold", "1h", "--wait")
    client = Client.for_settings(lab.settings())

    def held_on():
        records = client.host_records().values()
        return all(record.state is HostState.ON and record.held_until > time.time() + 3000 for record in records)

    daemon.wait_until(held_on)
    assert sorted(command for _, command in lab.power_log()) == ["power 1"] * 2 + ["shutdown 1"] * 2


@pytest.mark.lab
def test_a_host_that_never_answers_fails_the_wait(lab):  # noqa: F811
    lab.kill_libvirtd("host1")
    [result] = wake_hosts(lab.settings({"timeouts.boot": 1}), ["host1"], {}, wait=True)
    assert result.outcome == "failed" and "not ready within 1 s" in result.detail
