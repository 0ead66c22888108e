"""`powerd drain` on three real hosts."""

import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

from powerd.control.pool import real_adapters
from powerd.store.client import Client
from powerd.web.server import serving
from tests.daemon.small_site import await_ticks
from tests.lab.fixtures import HOSTS, lab  # noqa: F401
from tests.lab.waiting import wait_until

pytestmark = pytest.mark.lab

GUESTS = {"web": "host1", "db": "host1", "mail": "host2"}
# The lab's own policy is laxer than the default one.
DEFAULTS = {"policy": {}}
# The hosts' end of the loop in the docs. A reboot begins only after its command has returned.
SSH = """#!/bin/bash
host=$1; shift
PATH=${{PATH#*:}}  # a lab host that got the short `sleep` would go off again
lab() {{ bash {lab.script_path} "$1" {lab.folder} $host "${{@:2}}"; }}
case $* in
cat*) [ ! -e $host.down ] && {{ cat $host.boots 2>/dev/null || true; }} ;;
apt-get*) echo "$host:" $(virsh -q -c "$(cat $host.uri)" list --all --name || echo unreadable) >>patched ;;
*reboot) (touch $host.down; lab power off; sleep 3; lab power on; echo 1 >$host.boots; rm $host.down) &>/dev/null &
esac
"""


@pytest.fixture
def cluster(lab):  # noqa: F811
    for name, host in GUESTS.items():
        lab.guest(host, name)
    return lab


@pytest.fixture
def typed(cluster, powerd):
    return lambda *words, **options: powerd("--config", cluster.scratch / "config.yaml", *words, **options)


def shown(cluster, host):
    statuses = Client.for_settings(cluster.settings(cluster.changes)).statuses()
    return next((each for pool in statuses for each in pool.hosts if each.name == host), None)


def run(cluster, changes):
    cluster.changes, daemon = changes, cluster.run(changes)
    daemon.wait_for_line("no change")
    return daemon


def all_run(cluster, but_not_on=None):
    places = [cluster.where(name) for name in GUESTS]
    return all(list(place.values()) == ["running"] and but_not_on not in place for place in places)


def with_lab_tools(cluster):
    """An environment in which `powerd` and `ssh` reach the lab."""
    (folder := cluster.scratch / "bin").mkdir()
    scripts = {"powerd": f'#!/bin/sh\nexec {sys.executable} -m powerd "$@"', "ssh": SSH.format(lab=cluster)}
    for name, text in (scripts | {"sleep": "#!/bin/sh\nexec /bin/sleep 0.5"}).items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    for host, uri in cluster.uris.items():
        (cluster.scratch / f"{host}.uri").write_text(uri)
    own = {"PATH": f"{folder}:{cluster.environment['PATH']}", "POWERD_CONFIG": str(cluster.scratch / "config.yaml")}
    return cluster.environment | own


def test_the_loop_in_the_docs_patches_every_host_and_nothing_fails(cluster):
    alarm = {"hooks.on_failure": [{"command": ["touch", str(cluster.scratch / "alarm")]}]}
    daemon = run(cluster, {"policy.spare_hosts": 1} | alarm)
    daemon.wait_for_line("is asleep")
    page = (Path(__file__).parents[2] / "docs/patching.md").read_text()
    (loop,) = re.findall(r"(?s)### As a shell loop.*?```sh\n(.*?)```", page)

    done = subprocess.run(
        ["sh", "-c", loop, "patch.sh", *HOSTS],
        cwd=cluster.scratch,
        env=with_lab_tools(cluster),
        capture_output=True,
        text=True,
        timeout=400,
    )

    assert done.returncode == 0, done.stdout + done.stderr + daemon.log
    assert (cluster.scratch / "patched").read_text().splitlines() == [f"{host}:" for host in HOSTS]
    assert "does the work itself" not in done.stdout
    assert daemon.stop() == 0
    assert all_run(cluster), daemon.log
    assert not (cluster.scratch / "alarm").exists(), daemon.log


def test_in_dry_run_the_command_acts_and_the_daemon_only_watches(cluster, typed):
    daemon = run(cluster, DEFAULTS | {"mode": "dry-run"})
    daemon.wait_for_line("would be asleep")

    done = json.loads(typed("drain", "host1", "--off", "--json").stdout)

    assert [(host["host"], host["drained"], len(host["moves"])) for host in done["hosts"]] == [("host1", True, 2)]
    assert all_run(cluster, but_not_on="host1")
    daemon.wait_until(lambda: shown(cluster, "host1").state == "drained")
    status = json.loads(typed("status", "--json").stdout)
    assert (status["mode"], status["failures"]) == ("dry-run", [])
    assert "live mode left" not in str(status["notices"])
    assert "host1" not in {vm["shadow_host"] for vm in status["vms"]["default"]}
    assert "someone else moved" not in daemon.log
    with serving(cluster.settings(cluster.changes | {"http.port": 0})) as address:
        metrics, page = (httpx.get(address.rstrip("/") + path, trust_env=False).text for path in ("/metrics", "/"))
    assert re.search(r'powerd_host_state{host="host1".*state="drained"} 1', metrics)
    assert re.search(r'powerd_host_expected_down{host="host1".*} 1', metrics)
    assert 'class="state drained"' in page
    cluster.config(cluster.changes)
    assert "host1: left alone" in typed("wake", "--all").stdout
    assert cluster.power_log() == [("host1", "shutdown 1")]

    assert "back in service: host1" in typed("resume", "host1").stdout
    assert cluster.hosts_on() == list(HOSTS)
    daemon.wait_until(lambda: not shown(cluster, "host1").drain)


def test_what_stands_in_the_way_is_said_first(cluster, typed):
    unproved = {"driver": "command", "on": ["false"], "shutdown": ["false"]}
    cluster.config(DEFAULTS | {"placement.pinned": ["db"], "hosts.host3.power": unproved})

    refusal = typed("drain", "host[1-2]", status=1).stdout
    assert refusal.startswith("the floor cannot be kept without host1, host2")
    assert "--use-spare" in refusal
    assert "prove it with `powerd doctor --cycle host3`" in typed("drain", "host3", "--off", status=1).stdout
    assert not list(cluster.scratch.glob("powerd.db*"))

    stuck = typed("drain", "host[1-2]", "--use-spare", "--wait", status=1)
    assert stuck.stdout.startswith("host1: db cannot leave: it is pinned")
    assert "host1 is not drained: db cannot leave" in stuck.stderr
    assert "drained: host2" in stuck.stdout
    assert [set(cluster.guests(host)) for host in HOSTS] == [{"db"}, set(), {"web", "mail"}]
    assert re.search(r"- +host2 .*it is drained", typed("place", "--vcpus", 1, "--memory", "1G").stdout)
    assert typed("drain", "host1", "--use-spare", "--preview", status=1).stdout.endswith("nothing can be moved\n")


def test_a_daemon_that_starts_waits_for_the_move_of_an_interrupted_command_and_then_goes_on(cluster):
    gate, log = cluster.scratch / "gate", cluster.scratch / "drain.log"
    hook = ["sh", "-c", f"touch {gate}.reached; until [ -e {gate} ]; do sleep 0.1; done"]
    cluster.changes = DEFAULTS | {"hooks.before_move": [{"command": hook, "timeout": 200}]}
    words = [sys.executable, "-m", "powerd", "--config", cluster.config(cluster.changes), "drain", "host1", "--wait"]
    with log.open("w") as output:
        command = subprocess.Popen(words, env=cluster.environment, stdout=output, stderr=output)
    try:
        wait_until(Path(f"{gate}.reached").exists, 90, log.read_text)
        command.send_signal(signal.SIGINT)
        daemon = cluster.run(cluster.changes)
        daemon.wait_for_line("standing by: `powerd drain`")
        gate.touch()
        assert command.wait(90) == 1
    finally:
        command.kill()

    assert "the drain stands" in log.read_text()
    daemon.wait_for_line("host1 is empty, and out of service")
    await_ticks(daemon, 1)
    assert all_run(cluster, but_not_on="host1")


def test_one_cycle_proves_occupied_hosts_in_turn_and_stops_at_the_first_failure(cluster, typed):
    veto = {"hooks.before_sleep": [{"command": ["sh", "-c", "test $POWERD_HOST != host2"]}]}
    changes = DEFAULTS | veto | {"mode": "dry-run"}
    client = Client.for_settings(cluster.settings(changes)).in_mode("live")

    done = typed("doctor", "--cycle", "host[1-3]", "--yes", "--json", status=1)

    assert [proof["host"] for proof in json.loads(done.stdout)] == ["host1"]
    assert re.search("host2 was not shut down.*\nnot tried: host3", done.stderr)
    assert cluster.power_log() == [("host1", "shutdown 1"), ("host1", "power 1")]
    assert all_run(cluster, but_not_on="host2")
    assert {(record.label, record.closed) for record in client.host_records().values()} == {("on", False)}


def test_a_cycle_keeps_the_floor_without_an_empty_host_too(cluster, typed):
    cluster.config(DEFAULTS | {"policy": {"min_hosts": 3}})
    assert "min_hosts is 3" in typed("doctor", "--cycle", "host3", "--yes", status=1).stderr
    assert cluster.power_log() == []

    cluster.virsh("host2", "destroy", "mail")
    cluster.virsh("host2", "undefine", "mail")
    daemon = run(cluster, {"policy.spare_hosts": 1})
    daemon.wait_for_line("is asleep")
    assert daemon.stop() == 0
    [(asleep, _)] = cluster.power_log()
    [spare] = {"host2", "host3"} - {asleep}
    typed("doctor", "--cycle", spare, "--yes")
    assert cluster.power_log()[1:] == [(asleep, "power 1"), (spare, "shutdown 1"), (spare, "power 1")]


def test_libvirt_remembers_why_a_vm_stopped_until_its_host_boots(cluster):
    platform = real_adapters(cluster.settings(), read_only=True).platform

    def stopped():
        snapshot = platform.observe(time.time())
        return snapshot.hosts.readable.all() and [{snapshot.vms.names[row] for row in snapshot.vms.stopped}]

    cluster.virsh("host2", "destroy", "mail")
    wait_until(lambda: stopped() == [{"mail"}])
    cluster.switch("host2", on=False)
    cluster.switch("host2", on=True)
    wait_until(lambda: stopped() == [set()])
    platform.disconnect()
