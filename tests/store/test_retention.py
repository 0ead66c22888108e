import pytest

from powerd.cluster.records import Request, Sample
from powerd.store import retention
from powerd.store.client import Client
from tests.store.ticks import DAY, HOUR, START, save, save_history


@pytest.fixture
def short_memory(monkeypatch):
    monkeypatch.setattr(retention, "KEPT_DAYS", 6)
    monkeypatch.setattr(retention, "HOURLY_DAYS", 2)


def run_days(store, days):
    for day in days:
        for hour in (3, 15):
            save_history(store, START + day * DAY + hour * HOUR)


def test_old_hours_become_days_and_then_go(url, daemon, short_memory):
    run_days(daemon(url), range(10))
    client = Client(url, "live")
    oldest = START + 3 * DAY + 3 * HOUR
    assert client.history("default")[0].time == client.supply("default")[0].time == client.events()[0].time == oldest
    assert min(client.energy_by_hour()) == oldest
    assert client.energy_by_host()["kvm1"].wh == 7 * 200
    first_hour_of = {day: client.energy_by_host(START + day * DAY, START + day * DAY + HOUR) for day in (6, 7)}
    assert (first_hour_of[6]["kvm1"].wh, first_hour_of[7]) == (200, {})


def test_the_file_stops_growing_and_keeps_400_days(file, file_url, daemon):
    sizes = []
    for days in (range(450), range(450, 900)):
        store = daemon(file_url, durable=False)
        run_days(store, days)
        store.close()
        sizes.append(file.stat().st_size)
    assert sizes[1] <= 1.1 * sizes[0]
    assert Client(file_url, "live").history("default")[0].time == START + 499 * DAY + 3 * HOUR


@pytest.mark.parametrize("jump", [3650, -3650])
def test_a_clock_jump_wipes_no_history(url, daemon, short_memory, jump):
    store = daemon(url)
    run_days(store, [0, 1, 2, jump, jump + 1, 3])
    assert len(store.history("default", START, START + 9 * DAY)) == 8


def test_an_import_dated_in_the_future_wipes_no_history(url, daemon, short_memory):
    store = daemon(url)
    run_days(store, [0])
    Client(url, "live").import_samples("default", [Sample(START + day * DAY, 1, 1, 1) for day in range(50, 70)])
    run_days(store, [1])
    assert store.history("default")[0].time < START + DAY


def test_a_pause_outlives_retention_and_lapsed_holds_do_not(url, daemon, short_memory):
    client = Client(url, "live")
    pause = client.add_request(Request("pause", START))
    client.add_request(Request("hold_room", START, "kvm1", START + HOUR))
    shadow = daemon(url, "dry-run")
    save(shadow, handled=shadow.requests())
    run_days(shadow, range(10))
    assert client.requests() == [pause]
