"""A database that the release bc291aa wrote, with host1 and host3 asleep."""

import io
import json
import sqlite3
from contextlib import closing
from importlib import resources
from pathlib import Path

import numpy as np
import pytest
import yaml
from alembic import command
from alembic.config import Config
from sqlalchemy import insert

from powerd.cluster.fleet import Fleet
from powerd.control.controller import Controller
from powerd.control.pool import real_adapters
from powerd.control.tasks import InlineRunner
from powerd.reports.explain import explain
from powerd.settings.loading import load_settings
from powerd.simulation.dry_run import dry_run_adapters
from powerd.store import schema
from powerd.store.address import Address
from powerd.store.client import Client, engine_for
from powerd.store.schema import encode
from tests.lab.fixtures import HERE, HOSTS, lab  # noqa: F401

DUMP = Path(__file__).with_name("released.sql").read_text(encoding="utf-8")
ASLEEP = ["host1", "host3"]
MODES = ("live", "dry-run")


@pytest.fixture
def old(file):
    """Writes the database, and gives a function that queries an untouched copy."""
    with closing(sqlite3.connect(file)) as written, closing(sqlite3.connect(":memory:")) as copy:
        for database in (written, copy):
            database.executescript(DUMP)
        yield lambda query, *values: copy.execute(query, values).fetchall()


@pytest.fixture
def config(old, tmp_path):
    """The lab's, with hosts whose sockets do not exist and no BMCs."""
    tree = yaml.safe_load((HERE / "config.yaml").read_text().replace("@DIR@", str(tmp_path)).replace("@PORT", "port"))
    for host in tree["hosts"]:
        host["uri"] = f"qemu+unix:///system?socket={tmp_path}/{host['name']}"
        del host["power"]
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(tree))
    return path


def assert_kept(was, now):
    """Fields may have been added since."""
    if isinstance(was, dict):
        for key, value in was.items():
            assert_kept(value, now[key])
    elif isinstance(was, list):
        for pair in zip(was, now, strict=True):
            assert_kept(*pair)
    else:
        assert now == was


def assert_read(bodies, values, **without):
    assert bodies
    for (body,), value in zip(bodies, values, strict=True):
        stored = {key: part for key, part in json.loads(body).items() if key not in without}
        assert_kept(stored, json.loads(encode(type(value), value)))


@pytest.mark.parametrize("mode", MODES)
def test_every_body_is_read_whole(old, file_url, daemon, mode, caplog):
    store, client = daemon(file_url, mode), Client(file_url, mode)

    def bodies(table, order="pool"):
        return old(f"select body from {table} where mode = ? order by {order}", mode)

    ledger = store.ledger("default", HOSTS)
    assert [host.state.label for host in ledger.hosts] == ["asleep", "on", "asleep"]
    assert_read(bodies("hosts", "name"), ledger.hosts)
    assert_read(bodies("ledgers"), [ledger], hosts=None)
    assert_read(bodies("statuses"), client.statuses())
    assert_read([(json.dumps(vm),) for vm in json.loads(bodies("inventories")[0][0])], store.inventory("default"))
    assert_read(old("select body from reservations order by id"), store.reservations(0), id=None)
    waiting = old("select body from requests where handled_in is not ? order by id", mode)
    assert_read(waiting, store.requests(), id=None)
    assert not caplog.records


@pytest.mark.parametrize("mode", MODES)
def test_the_history_the_events_and_the_energy_are_all_there(old, file_url, daemon, mode):
    daemon(file_url, mode)
    client = Client(file_url, mode)
    assert client.history("default") == old("select time, cpu, vcpus, memory_mib from demand order by time")
    supplied = "select time, forecast, low, high, capacity, hosts_on, unserved, seconds from supply where mode = ?"
    assert client.supply("default") == old(f"{supplied} order by time", mode)
    events = [(event.time, event.kind, event.text, event.host, event.vm) for event in client.events(limit=1000)]
    assert events == old("select time, kind, text, host, vm from events where mode = ? order by time, id", mode)
    by_host = dict(old("select host, sum(wh) from host_hours where mode = ? group by host", mode))
    assert {host: energy.wh for host, energy in client.energy_by_host().items()} == by_host
    assert client.energy_total()[1].wh == pytest.approx(sum(by_host.values()))


def test_only_the_history_that_it_imported_can_be_removed(old, config, file, file_url, powerd):
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("insert into demand values ('default', 1798910000, 5, null, null)")  # as its import does
    assert json.loads(powerd("--config", config, "import", "--remove", "--json").stdout)["removed"] == 1
    recorded = old("select time, cpu, vcpus, memory_mib from demand order by time")
    assert Client(file_url, "live").history("default") == recorded


@pytest.mark.parametrize("mode", MODES)
def test_every_checkpoint_is_taken_in(old, config, file_url, daemon, mode, caplog):
    """A checkpoint that cannot be read may be dropped in silence, so each must come out again as it went in."""
    pytest.importorskip("libvirt")
    settings = load_settings(config, [f"mode={mode}"])
    adapters = real_adapters(settings, read_only=True)
    adapters = dry_run_adapters(adapters, Fleet(settings.hosts)) if mode == "dry-run" else adapters
    controller = Controller(settings, {"default": adapters}, daemon(file_url, mode), InlineRunner())
    [(last_sample,)] = old("select max(time) from demand")
    pool = controller._load_pool("default", last_sample + 1)
    memories = {**adapters.memories, **pool.forecasting.memories, "figures": pool.recorder}
    checkpoints = dict(old("select name, data from checkpoints where mode = ?", mode))
    assert checkpoints.keys() >= {"platform", "figures", "vms", "arrivals"}
    for name, data in checkpoints.items():
        again = memories[name].dump()
        if name in ("vms", "arrivals"):
            saved = dict(np.load(io.BytesIO(data)))
            if name == "vms":  # repeated moves are no longer counted
                del saved["moves"]
                saved["table"] = saved["table"][:-2]
            for key, array in saved.items():
                np.testing.assert_array_equal(np.load(io.BytesIO(again))[key], array)
            continue
        was, now = json.loads(data), json.loads(again)
        if name == "platform":  # in no order
            assert set(map(str, was.pop("holders"))) <= set(map(str, now["holders"]))
        if name == "figures":  # the stored status has them too, and is what a restart reads
            stored = {host.name: host.used_mib for host in Client(file_url, mode).status("default").hosts}
            assert all(stored[host] == mib for host, (_, mib) in was.pop("loads").items())
        assert_kept(was, now)
    assert not caplog.records


def test_status_explain_and_report_tell_of_it(config, powerd):
    def run(*arguments):
        done = powerd("--config", config, *arguments)
        assert not done.stderr
        return " ".join(done.stdout.split())

    status = run("status")
    assert all(
        words in status
        for words in ("host1 asleep", "host2 on", "host3 asleep", "Jahresabschluß", "resume: the cluster")
    )
    assert "moving idle3 from host3 to host2" in run("explain", "idle3")
    assert "powering off host1" in run("explain", "host1")
    report = run("report", "--since", "2027-01-02", "--until", "2027-01-02")
    assert all(words in report for words in ("(34%)", "Migrations 2"))


@pytest.mark.parametrize("database", ["sqlite", pytest.param("postgresql", marks=pytest.mark.lab)])
def test_events_from_before_they_had_a_state_gain_theirs(database, file, file_url, request):
    file.touch()
    url = file_url if database == "sqlite" else request.getfixturevalue("postgres_url")
    states = {
        ("power_on", "forecast"): "booting",
        ("stays_on", "unreadable"): "on",
        ("noticed", "unreadable"): "unknown",
        ("failure", "wake-failed"): "quarantined",
        ("failure", "host-lost"): None,
        ("migrate", "waking"): None,
    }
    with engine_for(Address(url)).begin() as connection:
        alembic = Config(attributes={"connection": connection})
        alembic.set_main_option("script_location", str(resources.files("powerd.migrations")))
        command.upgrade(alembic, "0001")
        same = {"time": 0, "mode": "live", "pool": "default", "text": "", "host": "host1"}
        connection.execute(insert(schema.events), [same | {"kind": kind, "code": code} for kind, code in states])
    assert {(event.kind, event.code): event.state for event in Client(url, "live").events()} == states


@pytest.mark.parametrize("database", ["sqlite", pytest.param("postgresql", marks=pytest.mark.lab)])
def test_the_hosts_that_it_may_have_left_closed_are_known_as_closed(database, file, file_url, request):
    file.touch()
    url = file_url if database == "sqlite" else request.getfixturevalue("postgres_url")
    closed = {state: (state, {}) for state in ("stopping", "stuck", "asleep", "booting", "quarantined")}
    closed["vetoed"] = "on", {"setbacks": 1, "problem": "a hook said no"}
    others = {"serving": ("on", {}), "without-bmc": ("on", {"problem": "no BMC"}), "draining": ("draining", {})}
    with engine_for(Address(url)).begin() as connection:
        alembic = Config(attributes={"connection": connection})
        alembic.set_main_option("script_location", str(resources.files("powerd.migrations")))
        command.upgrade(alembic, "0001")
        for name, (state, body) in (closed | others).items():
            row = {"mode": "live", "pool": "default", "name": name, "state": state, "body": json.dumps(body)}
            connection.execute(insert(schema.hosts), row)
    assert {name for name, record in Client(url, "live").host_records().items() if record.closed} == closed.keys()


@pytest.mark.parametrize("mode", MODES)
def test_explain_knows_the_past_states_of_its_hosts(old, config, file_url, mode):
    settings = load_settings(config, [f"mode={mode}"])
    for kind, state in {"stays_on": "on", "drain": "draining", "power_off": "stopping", "asleep": "asleep"}.items():
        [(at,)] = old("select min(time) from events where mode = ? and kind = ? and host = 'host1'", mode, kind)
        assert explain(Client(file_url, mode), settings, at, "host1", at).answer[0] == f"host1 was {state}"


@pytest.fixture
def site(old, lab):  # noqa: F811
    for host in ASLEEP:
        lab.switch(host, on=False)
    return lab


@pytest.mark.lab
def test_the_daemon_wakes_both_sleeping_hosts_when_they_are_needed(site):
    # The hosts have slept since the database was written, and must not wake merely for that.
    daemon = site.run({"rotate_after": "36500d"})
    daemon.wait_until(lambda: daemon.log.count("no change") >= 3)
    assert site.power_log() == [], daemon.log
    for number in range(3):  # too much for two hosts; they touch next to none of it
        site.guest("host2", f"large{number}", mib=2800)
    for host in ASLEEP:
        daemon.wait_for_line(f"{host} is ready")
    assert daemon.stop() == 0
    assert sorted(site.power_log()) == [(host, "power 1") for host in ASLEEP]
    assert not any(words in daemon.log for words in ("Traceback", "unreadable", "damaged", "someone else")), daemon.log


@pytest.mark.lab
def test_wake_asleep_wakes_both(site, powerd):
    powerd("--config", site.config(), "wake", "--asleep", "--wait", env=site.environment)
    assert site.hosts_on() == list(HOSTS)
    assert sorted(site.power_log()) == [(host, "power 1") for host in ASLEEP]


@pytest.mark.lab
def test_a_drain_is_the_first_command_and_wakes_a_host_in_place_of_the_last(site, powerd):
    site.guest("host2", "web")
    powerd("--config", site.config({"rotate_after": "36500d"}), "drain", "host2", "--wait", env=site.environment)
    [(woken, _)] = site.power_log()
    assert site.where("web") == {woken: "running"}
