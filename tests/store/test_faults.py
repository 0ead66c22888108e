import resource
import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import text

from powerd.cluster.records import Request
from powerd.cluster.states import HostState
from powerd.cluster.status import VmStatus
from powerd.errors import StoreError
from powerd.store.address import Address
from powerd.store.client import Client, engine_for
from tests.store.ticks import HOUR, NAMES, START, ledger_of, save, save_history

ASLEEP = ledger_of(HostState.ASLEEP, HostState.ON)


def test_a_locked_database_fails_saves_until_it_is_free(url, daemon):
    store = daemon(url)
    with engine_for(Address(url)).execution_options(writing=True).begin() as other:
        if other.dialect.name == "postgresql":
            other.execute(text("LOCK TABLE hosts"))
        with pytest.raises(StoreError, match="lock"):
            save(store, ledger=ASLEEP)
        assert store.leads()
    save(store, ledger=ASLEEP)
    assert (store.ledger("default", NAMES).hosts, store.term) == (ASLEEP.hosts, 1)


def test_a_reader_never_holds_up_the_daemon(file, file_url, daemon):
    store = daemon(file_url)
    with closing(sqlite3.connect(file, isolation_level=None)) as reader:
        reader.execute("BEGIN")
        assert reader.execute("SELECT * FROM demand").fetchall() == []
        save_history(store, START)
    assert store.history("default")


@pytest.mark.parametrize("kib", [500, 9000], ids=["at the commit", "while writing"])
def test_a_disk_without_room_loses_nothing_and_the_refused_intent_never_surfaces(file_url, daemon, kib):
    store, running = daemon(file_url), ledger_of(HostState.ON, HostState.ON)
    save(store, ledger=running)
    save_history(store, START)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (400 * 1024, limits[1]))
    try:
        with pytest.raises(StoreError, match="full"):
            save(store, ledger=ASLEEP, checkpoints={"vms": bytes(kib * 1024)})
        assert store.leads()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    save_history(store, START + HOUR)
    assert len(store.history("default")) == 2
    assert store.ledger("default", NAMES).hosts == running.hosts


@pytest.mark.parametrize("damage", [lambda data: b"mode: live\n" * 999, lambda data: data[:5000]])
def test_a_damaged_file_is_refused_and_never_overwritten(file, file_url, daemon, damage):
    store = daemon(file_url)
    save_history(store, START)
    store.close()
    file.write_bytes(damaged := damage(file.read_bytes()))
    client = Client(file_url, "live")
    for attempt in (lambda: daemon(file_url), client.statuses, lambda: client.add_request(Request("pause", START))):
        with pytest.raises(StoreError, match="damaged"):
            attempt()
    assert file.read_bytes() == damaged


def test_damage_under_a_running_daemon_is_noticed_and_can_be_mended(file, file_url, daemon):
    store = daemon(file_url)
    save_history(store, START)
    sound = file.read_bytes()
    file.write_bytes(b"x" * len(sound))
    with pytest.raises(StoreError, match="damaged"):
        save_history(store, START + HOUR)
    assert store.leads()
    file.write_bytes(sound)
    save_history(store, START + HOUR)
    assert len(store.history("default")) == 2


def test_when_the_file_is_moved_away_it_keeps_its_history_and_the_new_one_knows_who_sleeps(file, file_url, daemon):
    store = daemon(file_url)
    inventory = (VmStatus("web", "1", "kvm2", "running", 1, 512),)
    save(store, ledger=ASLEEP, inventory=inventory, checkpoints={"platform": b"sizes"})
    save_history(store, START)
    old = file.rename(file.with_name("old.db"))
    save_history(store, START + HOUR)
    assert (store.leads(), store.term) == (True, 1)
    client = Client(file_url, "live")
    assert client.daemon_runs()
    assert (client.inventory("default"), client.checkpoint("default", "platform")) == (inventory, b"sizes")
    assert client.ledger("default", NAMES).hosts == ASLEEP.hosts
    assert [sample.time for sample in client.history("default")] == [START + HOUR]
    assert [sample.time for sample in Client(f"sqlite:///{old}", "live").history("default")] == [START]


def test_the_log_says_once_that_the_file_is_gone(file, file_url, daemon, caplog):
    store = daemon(file_url)
    save_history(store, START)
    file.unlink()
    save_history(store, START + HOUR)
    save_history(store, START + 2 * HOUR)
    [warning] = (record.getMessage() for record in caplog.records if record.levelname == "WARNING")
    assert str(file) in warning
    assert "reservations" in warning


def test_a_damaged_record_is_an_error_and_not_a_new_host(file, file_url, daemon):
    store = daemon(file_url)
    save(store, ledger=ASLEEP)
    for change in ("body = '{'", "body = '{}', state = 'napping'"):
        with closing(sqlite3.connect(file, isolation_level=None)) as editor:
            editor.execute(f"UPDATE hosts SET {change}")
        with pytest.raises(StoreError, match="the database holds"):
            store.ledger("default", NAMES)


def test_only_hosts_that_changed_are_written(file, file_url, daemon):
    store = daemon(file_url)
    save(store, ledger=ledger_of(HostState.ON, HostState.ON))
    with closing(sqlite3.connect(file, isolation_level=None)) as watcher:
        watcher.execute("CREATE TABLE seen (name)")
        watcher.execute("CREATE TRIGGER watch AFTER UPDATE ON hosts BEGIN INSERT INTO seen VALUES (new.name); END")
        for _ in range(2):
            save(store, ledger=ASLEEP)
        assert watcher.execute("SELECT * FROM seen").fetchall() == [("kvm1",)]
