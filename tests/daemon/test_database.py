"""`powerd run` when its database is shared, too new, locked, full or gone."""

import json
import re
import resource
import sqlite3
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime

import pytest

from powerd.cluster.records import Request
from powerd.store.client import Client
from tests.daemon import small_site
from tests.daemon.small_site import add_history, await_ticks, site  # noqa: F401
from tests.lab import postgres as server
from tests.lab.postgres import postgres, postgres_url  # noqa: F401

# ruff: noqa: F811


def test_a_second_daemon_on_the_same_file_refuses_and_the_first_goes_on(site):
    first = site.run()
    await_ticks(first, 1)
    second = site.run()
    assert second.process.wait(90) == 1
    assert re.fullmatch("powerd: another powerd is already running on .*\n", second.log)
    await_ticks(first, 2)


def test_a_database_from_a_newer_version_is_refused(site):
    site.type("pause")
    with closing(sqlite3.connect(site.database)) as database, database:
        database.execute("UPDATE alembic_version SET version_num = '9999'")
    before = site.database.read_bytes()
    daemon = site.run()
    assert daemon.process.wait(90) == 1
    assert re.fullmatch("powerd: .*newer.*\n", daemon.log)
    assert site.database.read_bytes() == before


@contextmanager
def locked(site, _):
    with closing(sqlite3.connect(site.database, timeout=60)) as database:
        database.execute("BEGIN IMMEDIATE")
        yield


@contextmanager
def full(_, daemon):
    """No file can be written past a size that the daemon's log stays under, and that is too small for SQLite."""
    unlimited = resource.RLIM_INFINITY
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (30_000, unlimited))
    yield
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))


@pytest.mark.parametrize("trouble", [locked, full])
def test_a_failing_database_stops_power_offs_and_still_allows_wakes(site, trouble):
    # `spare` is due to sleep once its pause ends. `cold` must be on, so it is due to wake once its own does.
    site.configure(hosts=[{"name": "warm", "always_on": True}, {"name": "spare"}, {"name": "cold", "always_on": True}])
    add_history(site.database)
    site.prove()
    client = Client(f"sqlite:///{site.database}", "live")
    client.add_requests([Request("pause", time.time(), host) for host in ("spare", "cold")])
    daemon = site.run()
    daemon.wait_for_line("cold is off, and not by powerd")
    now = time.time()
    client.add_requests(
        [Request("resume", now, "cold"), *(Request("pause", now, host, now + 4) for host in ("spare", "cold"))]
    )
    daemon.wait_for_line("resume was requested")
    with trouble(site, daemon):
        daemon.wait_for_line("cold is ready")
        await_ticks(daemon, 1)
        assert site.commands == ["on cold"]
        assert "only wakes go ahead while the database fails" in daemon.log
    daemon.wait_until(lambda: site.commands == ["on cold", "shutdown spare"])
    assert daemon.stop() == 0
    assert [event.host for event in client.events(0, time.time(), kinds=["power_on"])] == ["cold"]


@pytest.fixture
def on_postgres(site, postgres_url, monkeypatch):
    """The settings for it."""
    monkeypatch.setenv("DATABASE_PASSWORD", server.PASSWORD)
    site.environment["DATABASE_PASSWORD"] = server.PASSWORD
    url = postgres_url.replace(f":{server.PASSWORD}", "")
    return {"database": url, "database_login": {"password_env": "DATABASE_PASSWORD"}}


@pytest.mark.lab
def test_doctor_finds_a_role_that_may_not_create_tables(site, postgres, postgres_url, on_postgres):
    postgres.sql(postgres_url, f"CREATE ROLE plain LOGIN PASSWORD '{server.PASSWORD}'")
    postgres.sql(postgres_url, "REVOKE CREATE ON SCHEMA public FROM PUBLIC")  # the default from version 15
    site.configure(**on_postgres | {"database": on_postgres["database"].replace("//powerd", "//plain")})

    def found():
        command = [sys.executable, "-m", "powerd", "--config", site.config, "doctor", "--json"]
        report = json.loads(subprocess.run(command, env=site.environment, capture_output=True).stdout)
        return [each["text"] for each in report["findings"] if each["subject"] == "database"]

    assert found() == ["its role may not create tables"]
    postgres.sql(postgres_url, f"ALTER DATABASE {postgres_url.rpartition('/')[2]} OWNER TO plain")
    assert found() == ["it can be read"]


@pytest.mark.lab
def test_a_standby_takes_over_within_three_ticks_and_a_leader_that_is_cut_off_stops_acting(site, postgres, on_postgres):
    site.configure(**on_postgres, interval=2, log={"format": "json"})
    site.prove()
    site.type("pause")
    leader = site.run()
    leader.wait_for_line("no change")
    standby = site.run()
    standby.wait_for_line("standing by: another powerd holds the lock")

    # A frozen leader is the slowest case: its connection stays open.
    with server.frozen(leader.process.pid):
        frozen_at = time.time()
        standby.wait_for_line("no change")
        waits = re.findall(r'standing by.*"time": "(.*?)"', standby.log)
        assert sum(datetime.fromisoformat(at).timestamp() > frozen_at for at in waits) < 3
    leader.wait_for_line("no longer in charge")
    site.type("resume")
    standby.wait_until(lambda: site.commands)
    assert "powering off" not in leader.log
    assert (leader.log.count("taking over"), standby.log.count("taking over")) == (0, 1)

    with stopped(postgres):
        standby.wait_for_line("only wakes go ahead while the database fails")
    known = [len(daemon.log) for daemon in site.daemons]
    standby.wait_until(lambda: any("no change" in d.log[at:] for d, at in zip(site.daemons, known, strict=True)))
    assert site.commands == ["shutdown spare"]
    for daemon in site.daemons:
        assert daemon.stop() == 0
        assert not any(text in daemon.log for text in (server.PASSWORD, small_site.PASSWORD, "Traceback"))


@contextmanager
def stopped(postgres):
    postgres.stop()
    try:
        yield
    finally:
        postgres.start()


@contextmanager
def frozen(postgres):
    """The server and each of its sessions."""
    first = int((postgres.folder / "data/postmaster.pid").read_text().split()[0])
    with ExitStack() as stack:
        stack.enter_context(server.frozen(first))
        for child in subprocess.check_output(["pgrep", "-P", str(first)]).split():
            stack.enter_context(server.frozen(int(child)))
        yield


@pytest.mark.lab
@pytest.mark.parametrize("outage", [stopped, frozen])
def test_without_postgresql_the_last_leader_only_wakes_and_afterwards_has_lost_nothing(
    site, postgres, postgres_url, on_postgres, outage
):
    # `cold` is asleep until `warm` goes. `spare` is due to sleep once its hold ends.
    for host in ("cold", "anchor"):
        (site.folder / f"{host}.on").touch()
    hosts = [{"name": "anchor", "always_on": True}, {"name": "spare"}]
    hosts += [{"name": name, "pool": "pair"} for name in ("warm", "cold")]
    site.configure(**on_postgres, hosts=hosts)
    for pool in ("default", "pair"):
        add_history(postgres_url, pool)
    site.prove()
    site.ask("pause", "warm", "spare")
    daemon = site.run()
    daemon.wait_for_line("cold is asleep")
    now = time.time()
    site.client.add_request(Request("pause", now, "spare", now + 4))
    daemon.wait_for_line("pause was requested for spare, until")
    await_ticks(daemon, 2)

    with outage(postgres):
        daemon.wait_for_line("only wakes go ahead while the database fails")
        (site.folder / "warm.on").unlink()
        daemon.wait_for_line("cold is ready")
        daemon.wait_until(lambda: time.time() > now + 4)
        await_ticks(daemon, 2)
        assert site.commands == ["shutdown cold", "on cold"]
    daemon.wait_for_line("spare is asleep")
    assert daemon.stop() == 0
    assert site.commands == ["shutdown cold", "on cold", "shutdown spare"]
    assert not re.search("someone else switched cold|no longer in charge|Traceback", daemon.log), daemon.log
    logged = [line.split("] ", 1)[1] for line in daemon.log.splitlines() if "] " in line and "no change" not in line]
    assert sorted(event.text for event in site.client.events(0, time.time())) == sorted(logged)
    assert site.failures() == []


@pytest.mark.lab
def test_a_leader_keeps_the_host_of_its_standby_on(site, postgres_url, on_postgres):
    (site.folder / "cold.on").touch()
    site.configure(**on_postgres)
    add_history(postgres_url)
    site.prove()
    site.type("pause")
    leader = site.run(RUNS_ON="warm")
    leader.wait_for_line("no change")
    standby = site.run(RUNS_ON="spare")
    standby.wait_for_line("standing by")
    site.type("resume")
    leader.wait_for_line("cold is asleep")
    await_ticks(leader, 4)
    assert site.commands == ["shutdown cold"]
    assert re.search("spare has been on .*powerd", site.type("explain", "spare"))
    for host in ("spare", "warm"):
        site.configure(**on_postgres, hosts=[{"name": host}])
        cycle = [sys.executable, "-m", "powerd", "--config", site.config, "doctor", "--cycle", host, "--trust-bmc"]
        refusal = subprocess.run([*cycle, "--yes"], env=site.environment, capture_output=True, text=True)
        assert "powerd's daemon or a standby runs on it" in refusal.stderr
    assert site.commands == ["shutdown cold"]
