"""A store that is quick enough for a million ticks, and can be made to fail."""

from dataclasses import replace
from itertools import count

from powerd.cluster.ledger import Ledger
from powerd.cluster.states import HostRecord
from powerd.errors import StoreError

# Each restart learns from all of them again.
SAMPLES_KEPT = 12


class MemoryStore:
    """For one mode. While it is `failing` it refuses all work; while it is `unreachable` the lock is lost as well."""

    def __init__(self, pools):
        self.ledgers = {pool: Ledger((HostRecord(),) * len(hosts)) for pool, hosts in pools.items()}
        self._pools = pools
        self.samples = {pool: [] for pool in pools}
        self.statuses, self.events, self.reserved = {}, [], []
        self.failing, self.unreachable, self.leading, self.term = False, None, True, 1
        self._pending, self._ids = [], count()
        self._checkpoints, self._inventories, self._announced = {}, {}, {}

    def add_request(self, request):
        self._pending.append(replace(request, id=next(self._ids)))

    @property
    def works(self):
        return not self.failing and not self.unreachable

    def _check(self):
        if not self.works:
            raise StoreError(self.unreachable or "database or disk is full")

    def leads(self):
        return self.leading and not self.unreachable

    def announce(self, name, hosts, now):
        self._check()
        self._announced[name] = now, list(hosts)

    def controller_hosts(self, since):
        self._check()
        return {name: hosts for name, (time, hosts) in self._announced.items() if time >= since}

    def status(self, pool):
        self._check()
        return self.statuses.get(pool)

    def host_records(self):
        self._check()
        return {
            name: r
            for pool, names in self._pools.items()
            for name, r in zip(names, self.ledgers[pool].hosts, strict=True)
        }

    def inventory(self, pool):
        self._check()
        return self._inventories.get(pool, ())

    def ledger(self, pool, host_names):
        self._check()
        return self.ledgers[pool]

    def history(self, pool, since, until):
        self._check()
        by_time = {sample.time: sample for sample in self.samples[pool] if since <= sample.time <= until}
        return sorted(by_time.values())[-SAMPLES_KEPT:]

    def checkpoint(self, pool, name):
        self._check()
        return self._checkpoints.get((pool, name))

    def requests(self):
        self._check()
        return list(self._pending)

    def reservations(self, now):
        self._check()
        return self.reserved

    def save(self, records, handled):
        self._check()
        for pool, record in records.items():
            self.ledgers[pool] = record.ledger or self.ledgers[pool]
            if record.status:
                self.statuses[pool] = record.status
            if record.inventory is not None:
                self._inventories[pool] = record.inventory
            self.samples[pool] += record.samples
            self.events += record.events
            self._checkpoints |= {(pool, name): data for name, data in record.checkpoints.items()}
        self._pending = [request for request in self._pending if request not in handled]
