import json
import os
import shutil
import socket
import subprocess
import time
from itertools import count

import httpx
import numpy as np
import pytest

from powerd.cluster.fleet import Fleet
from powerd.cluster.snapshot import Hosts, Snapshot
from powerd.control.controller import Controller
from powerd.control.pool import Adapters
from powerd.control.tasks import InlineRunner
from powerd.placement.interference import rank_hosts
from powerd.platforms.influx import CounterReader
from powerd.settings.root import Settings
from powerd.simulation.cluster import SimulatedCluster
from tests.lab.fixtures import lab  # noqa: F401

pytestmark = pytest.mark.lab

NOW = 1_700_000_000.0
PASSWORD = "s3cret ü&="
DATABASES = count()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It asks for a login, and cuts an unchunked reply off after three rows."""
    if not shutil.which("influxd"):
        pytest.skip("influxd is not installed")
    folder, port = tmp_path_factory.mktemp("influx"), free_port()
    options = {
        "REPORTING_DISABLED": "true",
        "MONITOR_STORE_ENABLED": "false",
        "BIND_ADDRESS": f"127.0.0.1:{free_port()}",
        "HTTP_BIND_ADDRESS": f"127.0.0.1:{port}",
        "HTTP_AUTH_ENABLED": "true",
        "HTTP_MAX_ROW_LIMIT": "3",
        "META_DIR": folder / "meta",
        "DATA_DIR": folder / "data",
        "DATA_WAL_DIR": folder / "wal",
    }
    environment = os.environ | {f"INFLUXDB_{key}": str(value) for key, value in options.items()}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(["influxd", "-config", os.devnull], env=environment, stdout=log, stderr=log) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):
        try:
            deadline = time.monotonic() + 60
            while not answers(client):
                assert process.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.1)
            client.post("/query", data={"q": f"CREATE USER admin WITH PASSWORD '{PASSWORD}' WITH ALL PRIVILEGES"})
            client.auth = ("admin", PASSWORD)
            yield client
        finally:
            process.kill()


def answers(client):
    try:
        return client.get("/ping").is_success
    except httpx.TransportError:
        return False


class Influx:
    def __init__(self, client, password_file):
        self.client, self.password_file, self.database = client, password_file, f"counters{next(DATABASES)}"
        password_file.write_text(PASSWORD + "\n", encoding="utf-8")
        client.post("/query", data={"q": f"CREATE DATABASE {self.database}"}).raise_for_status()

    def write(self, uuid, socket_id=0, ipc=(1.0,), traffic=0.2, c6res=(0.5, 0.5), age=1):
        """`ipc` is newest first, and `c6res` is by core."""
        lines, tags = [], "uuid=" + uuid.replace(" ", r"\ ").replace("=", r"\=") + f",socket_id={socket_id}"
        for back, value in enumerate(ipc):
            at = int(NOW - age - 4 * back)
            lines.append(f"socket_metrics,{tags} ipc={value},mem_read={traffic / 2},mem_write={traffic / 2} {at}")
            lines += [f"core_metrics,{tags},core_id={core} c6res={c6} {at}" for core, c6 in enumerate(c6res)]
        target = {"db": self.database, "precision": "s"}
        self.client.post("/write", params=target, content="\n".join(lines)).raise_for_status()

    def settings(self, hosts, **changes):
        machine = {"links": 2, "link_speed": 10, "max_ghz": 2, "sockets": {0: "0-1"}}
        interference = {
            "url": str(self.client.base_url),
            "database": self.database,
            "username": "admin",
            "password_file": self.password_file,
            "interval": 4,
            "hosts": {name: machine | own for name, own in hosts.items()},
        }
        return Settings(hosts=[{"name": name} for name in hosts], placement={"interference": interference | changes})

    def read(self, hosts, **changes):
        return CounterReader(self.settings(hosts, **changes)).read(NOW)


@pytest.fixture
def influx(server, tmp_path):
    return Influx(server, tmp_path / "password")


def test_a_tick_plans_with_the_counters(influx):
    influx.write("a", ipc=[2.5])
    settings = influx.settings({"a": {}, "b": {}})
    cluster = SimulatedCluster(Fleet(settings.hosts))
    cluster.feed(Snapshot(NOW, Hosts.idle(("a", "b"), np.full(2, 2.0), np.full(2, 4096.0))))
    (decision,) = Controller(settings, {"default": Adapters(cluster, {})}, None, InlineRunner()).tick(NOW)
    counters = decision.situation.outlook.counters
    assert (counters["a"].sockets[0].ipc, counters["b"].code) == (2.5, "no-counters")


def test_the_newest_samples_are_averaged_by_age(influx):
    influx.write("a", ipc=[5, 4, 3, 2, 1, 100, 100])
    (found,) = influx.read({"a": {}})["a"].sockets
    assert (found.ipc, found.traffic, *found.idle_cores) == pytest.approx((55 / 15, 0.2, 1))
    assert found.score == pytest.approx(55 / 15 / 0.2 * 40)


def test_a_short_series_uses_the_rows_that_are_there(influx):
    influx.write("a", ipc=[3, 0])
    assert influx.read({"a": {}})["a"].sockets[0].ipc == pytest.approx(2)


def test_cores_of_other_sockets_and_machines_are_kept_apart(influx):
    influx.write("a", 0, c6res=[0.1, 0.2])
    influx.write("a", 1, c6res=[0.3, 0.4])
    influx.write("b", 0, c6res=[1, 1])
    sockets = influx.read({"a": {"sockets": {0: "0-1", 1: [[1], [0]]}}})["a"].sockets
    assert [idle for found in sockets for idle in found.idle_cores] == pytest.approx([0.3, 0.4, 0.3])


def test_a_uuid_with_quotes_stays_text(influx):
    uuid = """o'brien "rack" = $u0; é"""
    influx.write(uuid, ipc=[2])
    assert influx.read({"a": {"uuid": uuid}})["a"].sockets[0].ipc == 2


def test_many_hosts_are_ranked_by_their_traffic_until_the_counters_expire(influx):
    names = [f"h{number}" for number in range(1, 61)]
    for number, name in enumerate(names, 1):
        influx.write(name, traffic=number / 10)
    settings = influx.settings({name: {} for name in names})
    counters = CounterReader(settings).read(NOW)
    scores = rank_hosts(settings.placement.interference, counters, names, NOW + settings.interval)
    assert scores == pytest.approx([1 / number for number in range(1, 61)], abs=1e-5)
    assert "h1 are stale" in rank_hosts(settings.placement.interference, counters, names, NOW + 300).words()


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ({"age": 70}, "a has no counters for socket 0 in the last 60 s"),
        ({"age": -3600}, "a has no counters for socket 0 in"),
        ({"c6res": [0.5]}, "a has no counters for socket 0 core 1"),
        ({"c6res": [44, 3]}, "must be a fraction"),
        ({"ipc": [-1]}, "negative"),
        ({"c6res": ['"idle"', '"busy"']}, "not numbers"),
    ],
)
def test_counters_that_cannot_be_trusted_give_a_reason(influx, written, words):
    influx.write("a", **written)
    assert words in influx.read({"a": {}})["a"].words()


def test_one_silent_host_does_not_spoil_the_others(influx):
    influx.write("a")
    counters = influx.read({"a": {}, "b": {}})
    assert counters["a"].sockets[0].ipc == 1
    assert "b has no counters" in counters["b"].words()


def test_a_wrong_password_is_named_as_the_cause_and_not_shown(influx):
    influx.password_file.write_text("mistyped")
    words = influx.read({"a": {}})["a"].words()
    assert "refused the login" in words
    assert "mistyped" not in words


def test_a_missing_database_password_file_or_page_gives_a_reason(influx, tmp_path):
    assert "database not found" in influx.read({"a": {}}, database="other")["a"].words()
    assert "cannot read the password file" in influx.read({"a": {}}, password_file=tmp_path / "no")["a"].words()
    assert "404" in influx.read({"a": {}}, url=f"{influx.client.base_url}/other")["a"].words()


def test_a_server_that_is_down_or_silent_gives_a_reason(influx):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        settings = influx.settings({"a": {}}, url=f"http://127.0.0.1:{silent.getsockname()[1]}")
        hurried = settings.model_copy(update={"timeouts": settings.timeouts.model_copy(update={"read": 0.2})})
        assert "refused" in CounterReader(settings).read(NOW)["a"].words()
        silent.listen()
        assert "timed out" in CounterReader(hurried).read(NOW)["a"].words()


def test_place_prefers_the_quiet_host_and_says_when_it_abstains(influx, lab, powerd):  # noqa: F811
    traffic = {"host1": 0.9, "host2": 0.1, "host3": 0.5}
    section = influx.settings({name: {} for name in traffic}).placement.interference
    config = lab.config({"placement.interference": section.model_dump(mode="json", exclude_none=True)})
    place = ("--config", config, "place", "--vcpus", 1, "--memory", "64M")
    assert "The interference scorer abstains: host1 has no counters" in powerd(*place).stdout
    for name, amount in traffic.items():
        influx.write(name, traffic=amount, age=NOW - time.time())
    ranked = json.loads(powerd(*place, "--json").stdout)["ranked"]
    assert [entry["host"] for entry in ranked] == ["host2", "host3", "host1"]
