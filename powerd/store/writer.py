"""Turns a tick into rows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection, Table, delete, insert, update

from powerd.cluster.ledger import Ledger
from powerd.cluster.ports import TickRecord
from powerd.cluster.records import Energy, Request
from powerd.cluster.states import HostRecord
from powerd.cluster.status import PoolStatus, VmStatus
from powerd.settings.root import Mode
from powerd.store import tables
from powerd.store.codec import encode, sample_row
from powerd.store.upserts import upsert

_ADD_EVENTS = insert(tables.events)


class TickWriter:
    """Remembers what it wrote last, so as to write only what differs."""

    def __init__(self, mode: Mode) -> None:
        self._mode = mode
        self._standing: dict[str, TickRecord] = {}
        self._hosts: dict[str, tuple[str, HostRecord]] = {}
        self._bodies: dict[tuple[Table, str], str] = {}

    def remember(self, pool: str, stored: TickRecord) -> None:
        """Notes what stands until it is overwritten, in case the database loses it. Only for what was committed."""
        self._standing[pool] = self._completed(pool, TickRecord(stored.time, stored.host_names), stored)

    def write(self, connection: Connection, records: Mapping[str, TickRecord], *, everything: bool) -> None:
        """`everything` is for when the last write failed, or the database may no longer hold it."""
        if everything:
            self._hosts.clear()
            self._bodies.clear()
            records = {pool: self._completed(pool, record, record) for pool, record in records.items()}
        for pool, record in records.items():
            if record.ledger is not None:
                self._write_ledger(connection, pool, record.host_names, record.ledger)
            if record.status is not None:
                self._write_body(connection, tables.statuses, pool, encode(PoolStatus, record.status))
            if record.inventory is not None:
                self._write_body(connection, tables.inventories, pool, encode(tuple[VmStatus, ...], record.inventory))
            self._write_history(connection, {"mode": self._mode, "pool": pool}, record)

    def _completed(self, pool: str, base: TickRecord, news: TickRecord) -> TickRecord:
        """`base`, with the ledger, inventory and checkpoints that stand after `news`."""
        old = self._standing.get(pool)
        if old is None or old.host_names != news.host_names:
            old = news
        return replace(
            base,
            ledger=news.ledger or old.ledger,
            inventory=old.inventory if news.inventory is None else news.inventory,
            checkpoints={**old.checkpoints, **news.checkpoints},
        )

    def _write_ledger(self, connection: Connection, pool: str, names: tuple[str, ...], ledger: Ledger) -> None:
        key = {"mode": self._mode, "pool": pool}
        hosts = zip(names, ledger.hosts, strict=True)
        changed = {name: (pool, host) for name, host in hosts if self._hosts.get(name) != (pool, host)}
        rows = [
            key | {"name": name, "state": host.state.label, "body": encode(HostRecord, host, without={"state"})}
            for name, (_, host) in changed.items()
        ]
        upsert(connection, tables.hosts, rows)
        self._hosts |= changed
        rest = encode(Ledger, replace(ledger, hosts=()), without={"_columns"})
        self._write_body(connection, tables.ledgers, pool, rest)

    def _write_body(self, connection: Connection, table: Table, pool: str, body: str) -> None:
        if self._bodies.get((table, pool)) != body:
            upsert(connection, table, [{"mode": self._mode, "pool": pool, "body": body}])
            self._bodies[table, pool] = body

    @staticmethod
    def _write_history(connection: Connection, key: dict[str, Any], record: TickRecord) -> None:
        upsert(connection, tables.demand, [sample_row(key["pool"], sample) for sample in record.samples])
        upsert(connection, tables.supply, [key | step._asdict() for step in record.supply])
        upsert(connection, tables.host_hours, [key | part._asdict() for part in record.energy], "add")
        upsert(connection, tables.pool_hours, [key | hour for hour in _hourly_sums(record.energy)], "add")
        checkpoints = [key | {"name": name, "data": data} for name, data in record.checkpoints.items()]
        upsert(connection, tables.checkpoints, checkpoints)
        if record.events:
            rows = [key | {name: getattr(event, name) for name in tables.EVENT_FIELDS} for event in record.events]
            connection.execute(_ADD_EVENTS, rows)


def _hourly_sums(energy: Sequence[Energy]) -> list[dict[str, float]]:
    by_hour = defaultdict(list)
    for part in energy:
        by_hour[part.time].append(part)
    return [
        {"time": hour} | {name: sum(getattr(part, name) for part in parts) for name in tables.ENERGY_FIGURES}
        for hour, parts in by_hour.items()
    ]


def mark_handled(connection: Connection, handled: Sequence[Request], mode: Mode) -> None:
    """A request with a lasting effect waits for the other mode too, so that going live loses no pause or proof."""
    requests = tables.requests.c
    for request in handled:
        this = requests.id == request.id
        lasting = request.kind in ("pause", "resume", "proved")
        if not lasting and request.until is None:
            connection.execute(delete(tables.requests).where(this))
            continue
        connection.execute(delete(tables.requests).where(this, requests.handled_in != mode))
        connection.execute(update(tables.requests).where(this).values(handled_in=mode))
        if lasting and request.id is not None:
            alike = (requests.kind == request.kind) & (requests.host == request.host) & (requests.handled_in == mode)
            connection.execute(delete(tables.requests).where(alike, requests.id < request.id))
