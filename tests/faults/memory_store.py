"""A store that is quick enough for a million ticks, and can be made to fail."""

from dataclasses import replace
from itertools import count

from powerd.cluster.ledger import Ledger
from powerd.cluster.states import HostRecord
from powerd.errors import StoreError


class MemoryStore:
    """For one pool in one mode."""

    def __init__(self, size):
        self.saved = Ledger((HostRecord(),) * size)
        self.samples, self.checkpoints, self.pending, self.handled, self.events = [], {}, [], [], []
        self.failing, self.leading, self.term = False, True, 1
        self._ids = count()

    def add_request(self, request):
        self.pending.append(replace(request, id=next(self._ids)))

    def _check(self):
        if self.failing:
            raise StoreError("database or disk is full")

    def leads(self):
        return self.leading

    def ledger(self, pool, host_names):
        self._check()
        return self.saved

    def history(self, pool, since, until):
        self._check()
        return sorted({sample.time: sample for sample in self.samples if since <= sample.time <= until}.values())

    def checkpoint(self, pool, name):
        return self.checkpoints.get(name)

    def requests(self):
        self._check()
        return list(self.pending)

    def reservations(self, now):
        return []

    def save(self, records, handled):
        self._check()
        (record,) = records.values()
        self.saved = record.ledger or self.saved
        self.samples += record.samples
        self.events += record.events
        self.checkpoints |= record.checkpoints
        self.handled += handled
        self.pending = [request for request in self.pending if request not in handled]
