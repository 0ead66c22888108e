import os
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import pytest

from powerd.cluster.states import HostState
from powerd.errors import StoreError
from powerd.settings.root import Settings
from powerd.store import database
from powerd.store import postgres as server_lease
from powerd.store.client import Client
from tests.lab.postgres import frozen
from tests.store.ticks import NAMES, START, ledger_of, save, save_history

ASLEEP = ledger_of(HostState.ASLEEP, HostState.ON)


@contextmanager
def other_daemon(url):
    """Another process that leads, and has saved that kvm1 is asleep."""
    program = f"""
from powerd.store.database import open_for_daemon
from tests.store.test_leadership import ASLEEP, save
store = open_for_daemon({url!r}, "live", interval=1)
save(store, ledger=ASLEEP)
print(flush=True)
input()
"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def eventually(condition):
    patience = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < patience
        time.sleep(0.05)


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_a_second_daemon_on_the_same_file_is_refused_by_any_path(file, file_url, daemon, link, monkeypatch):
    monkeypatch.setattr(database, "LOCK_WAIT_SECONDS", 0)
    first = daemon(file_url)
    alias = file.with_name("alias.db")
    getattr(alias, link)(file)
    for path in (file, alias):
        with pytest.raises(StoreError, match="another powerd is already running"):
            daemon(f"sqlite:///{path}", "dry-run")
    save_history(first, START)
    first.close()
    assert not first.leads()
    assert daemon(file_url).history("default")


def test_a_killed_daemon_leaves_its_intent_and_no_lock(url, daemon):
    client = Client(url, "live")
    with other_daemon(url):
        assert client.daemon_runs()
    eventually(lambda: not client.daemon_runs())
    store = daemon(url)
    assert store.leads()
    assert store.ledger("default", NAMES).hosts == ASLEEP.hosts


@pytest.mark.lab
def test_a_standby_writes_nothing_and_takes_over_when_the_leader_stops(postgres_url, daemon):
    leader, standby = daemon(postgres_url), daemon(postgres_url)
    assert (leader.leads(), leader.term, standby.leads(), standby.term) == (True, 1, False, 0)
    assert "another powerd" in standby.standby_reason
    with pytest.raises(StoreError, match="does not hold the lock"):
        save_history(standby, START)
    leader.close()
    assert (standby.leads(), standby.leads(), standby.term) == (True, True, 1)


@pytest.mark.lab
def test_a_standby_tells_the_leader_and_commands_where_it_runs(postgres_url, daemon):
    leader, standby = daemon(postgres_url), daemon(postgres_url, "dry-run")
    standby.announce("standby", ["kvm2"], START)
    leader.announce("leader", ["kvm1"], START + 60)
    both = {"leader": ["kvm1"], "standby": ["kvm2"]}
    assert leader.controller_hosts(START) == Client(postgres_url, "live").controller_hosts(START) == both
    assert leader.controller_hosts(START + 1) == {"leader": ["kvm1"]}
    leader.announce("leader", ["kvm1"], START + 2 * 86400)
    assert leader.controller_hosts(0) == {"leader": ["kvm1"]}


@pytest.mark.lab
def test_a_leader_that_lost_its_session_cannot_write_or_later_undo_its_successor(postgres, postgres_url, daemon):
    old, new = daemon(postgres_url), daemon(postgres_url)
    stale = ledger_of(HostState.ON, HostState.ON)
    save(old, ledger=stale)
    postgres.drop_leader(postgres_url)
    assert new.leads()
    save(new, ledger=ASLEEP)
    for _ in range(2):
        with pytest.raises(StoreError):
            save(old, ledger=stale)
    assert not old.leads()
    new.close()
    assert (old.leads(), old.term) == (True, 2)
    with pytest.raises(StoreError, match="another daemon may have led"):
        save(old, ledger=stale)
    save(old)
    assert old.ledger("default", NAMES).hosts == ASLEEP.hosts
    save(old, ledger=stale)
    assert old.ledger("default", NAMES).hosts == stale.hosts


@pytest.mark.lab
def test_a_leader_whose_server_hangs_stops_leading(postgres, postgres_url, daemon, monkeypatch):
    store = daemon(postgres_url)
    with frozen(postgres.leader_session(postgres_url)), monkeypatch.context() as patch:
        patch.setattr(server_lease, "_ANSWER_SECONDS", 0.5)
        assert not store.leads()
    eventually(store.leads)
    assert store.term == 2


@pytest.mark.lab
def test_a_frozen_leader_is_replaced_and_an_idle_one_is_not(postgres_url, daemon):
    with other_daemon(postgres_url) as leader:
        standby = daemon(postgres_url)
        for _ in range(6):  # the standby's ticks, past the 2 s for which a leader may be silent
            assert not standby.leads()
            time.sleep(0.5)
        with frozen(leader.pid):
            eventually(standby.leads)


@pytest.mark.lab
def test_the_daemon_leads_again_after_the_server_restarts(postgres, postgres_url, daemon):
    store = daemon(postgres_url)
    save_history(store, START)
    postgres.stop()
    try:
        assert [store.leads(), store.leads()] == [False, False]
        assert "cannot use the database" in store.standby_reason
    finally:
        postgres.start()
    assert store.leads()
    assert store.history("default")


def test_changing_mode_keeps_the_lock_and_leaves_the_shadow_behind(url, daemon):
    shadow = daemon(url, "dry-run")
    save(shadow, ledger=ASLEEP)
    live = shadow.in_mode("live")
    save(live)
    assert (live.leads(), live.term, live.host_records()) == (True, 1, {})


def test_a_command_makes_its_lock_as_open_to_others_as_the_database_is(tmp_path):
    file = tmp_path / "powerd.db"
    file.touch()
    file.chmod(0o660)
    if os.geteuid() == 0:
        os.chown(file, 12345, 12345)
    with closing(database.CommandStore(Settings().model_copy(update={"database": f"sqlite:///{file}"}))) as command:
        assert command.leads()
    of_database, of_lock = ((at.st_mode, at.st_uid, at.st_gid) for at in map(os.stat, (file, f"{file}-live")))
    assert of_lock == of_database


def test_a_command_and_a_live_daemon_take_turns_and_a_dry_run_needs_none(url, daemon):
    settings, dry_run = Settings().model_copy(update={"database": url}), daemon(url, "dry-run")
    with closing(database.CommandStore(settings)) as command, closing(database.CommandStore(settings)) as second:
        assert (command.leads(), second.leads(), dry_run.leads()) == (True, False, True)
        save(command, ledger=ASLEEP)
        live = dry_run.in_mode("live")
        assert not live.leads()
        assert "`powerd drain`" in live.standby_reason
        command.close()
        assert (live.leads(), second.leads()) == (True, False)
        assert live.sleepers() == {NAMES[0]}
        assert live.in_mode("dry-run").leads()
        assert second.leads()
