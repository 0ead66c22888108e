"""Small records to store."""

from powerd.cluster.ledger import Ledger
from powerd.cluster.ports import TickRecord
from powerd.cluster.records import Energy, Event, Sample, Supply
from powerd.cluster.states import HostRecord
from powerd.cluster.status import HostStatus, PoolStatus

HOUR, DAY = 3600, 86400
START = 1_767_225_600.0  # 2026-01-01 00:00 UTC
NAMES = ("kvm1", "kvm2")


def save(store, time=START, pool="default", names=NAMES, handled=(), **parts):
    store.save({pool: TickRecord(time, names, **parts)}, handled)


def ledger_of(*states):
    return Ledger(tuple(HostRecord(state) for state in states))


def event(time, kind="power_on", text="power on kvm1", pool="default", **names):
    return Event(time, pool, kind, "test", text, **names)


def save_history(store, time):
    """One of everything that retention looks after."""
    save(
        store,
        time,
        samples=[Sample(time, 1, 2, 3)],
        supply=[Supply(time, None, None, None, 8, 1, 0, 300)],
        energy=[Energy(time, name, 100, 150, HOUR, HOUR, 0) for name in NAMES],
        events=[event(time, host="kvm1")],
    )


def host_status(name, state="on", why="it is needed", since=START, **more):
    return HostStatus(name, state, since, 16, 65536, 4, 8192, 2, 180, 300, why, **more)


def pool_status(time=START, pool="default", hosts=None, **changes):
    fields = {
        "interval": 60,
        "sentence": "nothing to do: 8 cores in use",
        "cpu": 8,
        "vcpus": 12,
        "memory_mib": 16384,
        "capacity_cores": 32,
        "capacity_mib": 131072,
        "samples": 100,
        "model": "daily season",
        "forecast": (),
        "hosts": tuple(hosts or map(host_status, NAMES)),
        "under_way": (),
        "bookings": (),
    }
    return PoolStatus(pool, time, **fields | changes)
