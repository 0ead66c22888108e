"""`powerd run` on three real hosts, one of which dies."""

import json
import socket
import time

import httpx
import pytest

from tests.daemon.small_site import add_history, await_ticks
from tests.lab.fixtures import lab  # noqa: F401
from tests.web.test_monitoring import scrape

# ruff: noqa: F811

pytestmark = pytest.mark.lab


class Watch:
    """A daemon, and each place in which an operator would look for bad news. host2 runs `db` and `web`."""

    def __init__(self, lab, powerd):
        self._lab, self._powerd, self._told = lab, powerd, lab.scratch / "told"
        self._told.touch()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        for name in ("db", "web"):
            lab.define("host2", name)

    def start(self, **changes):
        hook = {"command": ["sh", "-c", f'echo "$POWERD_HOST: $POWERD_REASON" >>{self._told}']}
        settings = {"hooks.on_failure": [hook], "http.port": self._port, "log.format": "json", "policy.min_on": "1h"}
        self.daemon = self._lab.run(settings | changes)
        await_ticks(self.daemon, 2)
        return self.daemon

    def type(self, *arguments):
        return self._powerd("--config", self._lab.scratch / "config.yaml", *arguments).stdout

    def gauges(self, host="host2"):
        with httpx.Client(base_url=f"http://127.0.0.1:{self._port}", timeout=60, trust_env=False) as web:
            found = scrape(web)
        return found["powerd_host_lost", host, "default"], found["powerd_lost_vms", "default"]

    def warnings(self):
        lines = map(json.loads, self.daemon.log.splitlines())
        return [line["text"] for line in lines if line["level"] != "info"]

    def told(self):
        return self._told.read_text().splitlines()

    def expect_loss(self, what, hooks=True):
        def names_both(line):
            return all(words in line for words in (what, "db", "web", "powerd restarts no VM"))

        self.daemon.wait_until(lambda: any(map(names_both, self.warnings())))
        if hooks:
            self.daemon.wait_until(lambda: any(line.startswith("host2: ") and names_both(line) for line in self.told()))
        first = self.type("status").splitlines()[0]
        assert first.startswith("FAILURE: ")
        assert names_both(first)
        assert self.gauges() == (1, 2)
        assert "someone else switched host2" not in self.daemon.log

    def expect_end(self):
        self.daemon.wait_until(lambda: self.gauges() == (0, 0))
        assert "FAILURE" not in self.type("status")
        assert self.daemon.stop() == 0
        assert "Traceback" not in self.daemon.log


@pytest.fixture
def watch(lab, powerd):
    add_history(lab.scratch / "powerd.db")
    return Watch(lab, powerd)


def test_a_host_that_dies_with_vms_is_a_failure_until_they_run_again_and_an_empty_one_is_none(lab, watch):
    daemon = watch.start()
    lab.switch("host3", on=False)
    daemon.wait_for_line("someone else switched host3 off")
    await_ticks(daemon, 2)
    assert (watch.warnings(), watch.told(), watch.gauges("host3")) == ([], [], (0, 0))

    lab.switch("host2", on=False)
    watch.expect_loss("host2 went off while it ran")
    assert watch.type("explain", "db").startswith("FAILURE: host2 went off")
    then = json.loads(watch.type("explain", "host2", "--json", "--at", time.time()))["answer"]
    assert then[0] == "host2 was off"
    assert "went off while it ran" in then[2]

    lab.switch("host2", on=True)
    daemon.wait_for_line("host2 answers again")
    lab.virsh("host2", "start", "db")
    daemon.wait_until(lambda: watch.gauges() == (1, 1))
    assert watch.type("status").startswith("FAILURE: web went down on host2")
    lab.virsh("host2", "start", "web")
    watch.expect_end()
    assert lab.power_log() == []


def test_a_host_that_dies_with_its_bmc_is_a_failure_until_it_is_dismissed(lab, watch):
    watch.start(**{"hosts.host2.power.timeout": 1})
    lab.kill_bmc("host2")
    lab.switch("host2", on=False)
    watch.expect_loss("host2 does not answer, and may have taken down")
    watch.type("resume", "host2", "--wait")
    await_ticks(watch.daemon, 3)
    watch.expect_end()


def test_a_host_that_died_while_the_daemon_was_down_is_a_failure_and_is_not_put_to_sleep_once_it_is_back(lab, watch):
    watch.start().kill()
    lab.switch("host2", on=False)
    watch.start()
    watch.expect_loss("host2 went off while it ran")
    assert watch.daemon.stop() == 0
    assert watch.type("status").startswith("FAILURE: host2 went off")

    lab.switch("host2", on=True)
    daemon = watch.start(**{"policy.min_on": 1, "hosts.host1.always_on": True})
    daemon.wait_for_line("host3 is asleep")
    await_ticks(daemon, 15)
    assert lab.power_log() == [("host3", "shutdown 1")]
    assert lab.guests("host2") == {"db": "shut off", "web": "shut off"}
    for name in ("db", "web"):
        lab.virsh("host2", "undefine", name)
    watch.expect_end()


@pytest.mark.parametrize(
    ("min_on", "sign", "loss"),
    [("1h", "no change", "host2 went off while it ran"), (1, "host2 would be asleep", "host2 does not answer")],
    ids=["on in the shadow", "asleep in the shadow"],
)
def test_a_dry_run_reports_a_host_that_really_dies_and_runs_no_hook(lab, watch, min_on, sign, loss):
    daemon = watch.start(**{"mode": "dry-run", "policy.min_on": min_on, "hosts.host1.always_on": True})
    daemon.wait_for_line(sign)
    lab.switch("host2", on=False)
    watch.expect_loss(loss, hooks=False)
    lab.switch("host2", on=True)
    lab.virsh("host2", "start", "db")
    daemon.wait_until(lambda: watch.gauges() == (1, 1))
    assert watch.type("status").startswith("FAILURE: web went down on host2")
    watch.type("resume", "host2", "--wait")
    await_ticks(daemon, 3)
    watch.expect_end()
    assert (watch.told(), lab.power_log()) == ([], [])


def test_a_vm_that_starts_during_a_shutdown_is_a_failure_and_its_host_is_woken_for_it(lab, watch):
    lab.define("host1", "other")
    lab.delays(halt=5)
    daemon = watch.start(**{"policy.min_on": 3, "policy.migrate": False})
    daemon.wait_until(lambda: lab.power_log() == [("host3", "shutdown 1")])
    lab.define("host3", "late")
    daemon.wait_for_line("host3 is ready")
    daemon.wait_until(lambda: any("host3 went off while it ran late" in line for line in watch.told()))
    assert watch.warnings()[0].startswith("late started on host3, which is shutting down")
    assert watch.type("explain", "late").startswith("FAILURE: late went down on host3")

    codes = [event["code"] for event in json.loads(watch.type("explain", "host3", "--json"))["events"]]
    assert codes[codes.index("asleep") + 1] == "host-lost"
    lab.virsh("host3", "start", "late")
    watch.expect_end()
