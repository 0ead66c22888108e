"""The database as commands and the dashboard use it."""

import time
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import closing, contextmanager
from copy import copy
from dataclasses import replace
from itertools import groupby
from typing import Any, Self, TypeVar

from sqlalchemy import ColumnElement, Connection, Engine, Executable, Table, delete, func, insert, select, text

from powerd.cluster.records import Request, Reservation, Sample, VmSample
from powerd.cluster.status import PoolStatus, Survey
from powerd.errors import BadInputError, StoreError
from powerd.settings.passwords import PasswordSource
from powerd.settings.root import Mode, Settings
from powerd.store import schema
from powerd.store.address import Address
from powerd.store.postgres import LOCK_HOLDERS, ServerLease, server_engine
from powerd.store.reader import Archive
from powerd.store.retention import record_days
from powerd.store.schema import decode, encode, sample_row, stored_revision, upsert
from powerd.store.sqlite import FileLease, file_engine, is_locked
from powerd.units import DAY

_MIGRATION_WAIT_SECONDS = 5
# It holds for both modes.
_SURVEY = {"mode": "dry-run", "name": "survey"}
_VM_SECONDS_A_COMMIT = 3 * 3600
_LARGEST_ID = 2**63 - 1

Lease = FileLease | ServerLease
Numbered = TypeVar("Numbered", Request, Reservation)


class Client(Archive):
    """Each call is one transaction on its own connection: there is nothing to close, and any thread may call.

    Every call raises StoreError if it fails. A database that does not exist yet reads as empty, and the first
    write creates it.
    """

    def __init__(self, url: str, mode: Mode, login: PasswordSource | None = None) -> None:
        self.mode = mode
        self._address = Address(url, login)
        self._engine = engine_for(self._address)

    @classmethod
    def for_settings(cls, settings: Settings) -> Self:
        return cls(settings.database, settings.mode, settings.database_login)

    def in_mode(self, mode: Mode) -> Self:
        other = copy(self)
        other.mode = mode
        return other

    def in_other_mode(self) -> Self:
        return self.in_mode("live" if self.mode == "dry-run" else "dry-run")

    def daemon_runs(self) -> bool:
        """Whether a daemon, in either mode, holds the lock right now."""
        if self._address.file is None:
            return bool(self._rows(LOCK_HOLDERS))
        with self._address.failures():
            return not self._is_missing() and is_locked(self._address.file)

    def may_migrate(self) -> bool:
        """If a migration is due. From PostgreSQL 15, only the database's owner may create tables by default."""
        if self._address.file is not None:
            return True
        with self._address.failures(), self._engine.begin() as connection:
            may_create = connection.scalar(select(func.has_schema_privilege(func.current_schema(), "CREATE")))
            return bool(may_create) or stored_revision(connection, self._address) == schema.REVISION

    def statuses(self) -> list[PoolStatus]:
        """The latest of each pool that the daemon has ever run in this mode."""
        return [decode(PoolStatus, body) for body in self._bodies(schema.statuses, None)]

    def add_request(self, request: Request) -> Request:
        """Returns it with its id. It leaves `requests()` once the daemon has handled it."""
        return self.add_requests([request])[0]

    def add_requests(self, requests: Iterable[Request]) -> list[Request]:
        """All or none."""
        with self._writing() as connection:
            return [
                _insert(connection, schema.requests, new, kind=new.kind, host=new.host, until=new.until)
                for new in requests
            ]

    def add_reservations(self, reservations: Iterable[Reservation]) -> list[Reservation]:
        """All or none. Returns them with their ids."""
        with self._writing() as connection:
            return _reserve(connection, reservations)

    def cancel_reservations(self, ids: Iterable[int]) -> list[int]:
        """Returns those of the ids that existed."""
        with self._writing() as connection:
            return _cancel(connection, ids)

    def rebook(
        self, new: Iterable[Reservation], replaced: Iterable[int], seen: Set[int | None], now: float
    ) -> list[Reservation] | None:
        """Adds and cancels at once, if `reservations(now)` still gives no ids but those `seen`. Otherwise None."""
        columns = schema.reservations.c
        with self._writing() as connection:
            if self._address.file is None:  # SQLite lets only one write at a time anyway
                connection.execute(text("LOCK TABLE reservations IN EXCLUSIVE MODE"))
            if not set(connection.scalars(select(columns.id).where(columns.ends > now))) <= seen:
                return None
            _cancel(connection, replaced)
            return _reserve(connection, new)

    def import_samples(self, pool: str, samples: Iterable[Sample], replacing: tuple[float, float] | None = None) -> int:
        """Adds, all or none, those at times that have no sample yet, and says how many that was.

        In the same transaction it first removes what was imported, of totals and of VMs, for the period `replacing`.
        """
        rows = [sample_row(pool, sample, imported=True) for sample in samples]
        if any(row["time"] is None or row["cpu"] is None for row in rows):
            raise BadInputError("a sample's time and CPU must be finite")
        count = select(func.count()).where(schema.demand.c.pool == pool, schema.demand.c.imported)
        with self._writing() as connection:
            if replacing:
                for table in (schema.demand, schema.vm_demand):
                    connection.execute(delete(table).where(_during(table, pool, *replacing), table.c.imported))
            before = connection.execute(count).scalar_one()
            upsert(connection, schema.demand, rows, "keep")
            record_days(connection, (row["time"] for row in rows))
            return connection.execute(count).scalar_one() - before

    def origins(self, pool: str, since: float, until: float, *, vms: bool = False) -> dict[float, bool]:
        """For each step that has totals, or each VM's demand, whether it was imported. Oldest first."""
        table = schema.vm_demand if vms else schema.demand
        return {row.time: row.imported for row in self._rows(_between(table, ("time", "imported"), pool, since, until))}

    def import_vm_samples(self, pool: str, samples: Iterable[VmSample]) -> None:
        """Adds those at times that have none yet. It commits in small parts, so that the daemon never waits long."""
        from powerd.store.vm_history import add_vm_samples

        for _, group in groupby(samples, lambda sample: sample.time // _VM_SECONDS_A_COMMIT):
            part = list(group)
            with self._writing() as connection:
                add_vm_samples(connection, pool, part, imported=True)
                record_days(connection, [part[0].time])

    def save_survey(self, pool: str, survey: Survey) -> None:
        with self._writing() as connection:
            upsert(connection, schema.checkpoints, [{**_SURVEY, "pool": pool, "data": encode(Survey, survey).encode()}])

    def survey(self, pool: str) -> Survey | None:
        query = select(schema.checkpoints.c.data).filter_by(**_SURVEY, pool=pool)
        return next((decode(Survey, row.data.decode()) for row in self._rows(query)), None)

    def vm_times(self, pool: str, since: float, until: float) -> list[float]:
        """The steps for which each VM's demand is known, oldest first."""
        return [row.time for row in self._rows(_between(schema.vm_demand, ("time",), pool, since, until))]

    def vm_history(self, pool: str, since: float, until: float) -> Iterator[VmSample]:
        """Oldest first."""
        from powerd.store.vm_history import unpack_vm_samples

        # Names are read last, since they may be added to meanwhile.
        steps = self._rows(_between(schema.vm_demand, ("time", "data"), pool, since, until))
        return unpack_vm_samples(
            steps, self._rows(_between(schema.vm_names, ("time", "data"), pool, since - DAY, until))
        )

    def _rows(self, query: Executable, **parameters: Any) -> Sequence[Any]:
        with self._address.failures():
            if self._is_missing():
                return []
            with self._engine.begin() as connection:
                revision = stored_revision(connection, self._address)
                if revision in (None, schema.REVISION):
                    return connection.execute(query, parameters).all() if revision else []
        self._bring_up_to_date()
        return self._rows(query, **parameters)

    @contextmanager
    def _writing(self) -> Iterator[Connection]:
        self._bring_up_to_date()
        with self._address.failures(), self._engine.execution_options(writing=True).begin() as connection:
            yield connection

    def _is_missing(self) -> bool:
        return self._address.file is not None and not self._address.file.exists()

    def _is_current(self) -> bool:
        with self._address.failures():
            if self._is_missing():
                return False
            with self._engine.begin() as connection:
                return stored_revision(connection, self._address) == schema.REVISION

    def _bring_up_to_date(self) -> None:
        """Migrates if the lock is free, and otherwise waits for its holder to do so."""
        if self._is_current():
            return
        deadline = time.monotonic() + _MIGRATION_WAIT_SECONDS
        with closing(lease_for(self._address)) as lease:
            while not (lease.take() or self._is_current()):
                if time.monotonic() > deadline:
                    raise StoreError(f"an older powerd is running on {self._address}; restart it to finish the upgrade")
                time.sleep(0.1)


def engine_for(address: Address) -> Engine:
    """For those who do not hold the lock. It keeps no connection open."""
    return file_engine(address.file) if address.file else server_engine(address)


def lease_for(address: Address, *, interval: float = 60, durable: bool = True, daemon: bool = True) -> Lease:
    if address.file:
        return FileLease(address, address.file, durable=durable, daemon=daemon)
    return ServerLease(address, interval, daemon=daemon)


def _between(table: Table, columns: tuple[str, ...], pool: str, since: float, until: float) -> Executable:
    return select(*table.c[columns]).where(_during(table, pool, since, until)).order_by(table.c.time)


def _during(table: Table, pool: str, since: float, until: float) -> ColumnElement[bool]:
    return (table.c.pool == pool) & (table.c.time >= since) & (table.c.time < until)


def _reserve(connection: Connection, reservations: Iterable[Reservation]) -> list[Reservation]:
    return [_insert(connection, schema.reservations, new, pool=new.pool, ends=new.booking.end) for new in reservations]


def _cancel(connection: Connection, ids: Iterable[int]) -> list[int]:
    statement = delete(schema.reservations).where(schema.reservations.c.id.in_(i for i in ids if 0 < i <= _LARGEST_ID))
    return sorted(connection.scalars(statement.returning(schema.reservations.c.id)))


def _insert(connection: Connection, table: Table, new: Numbered, **columns: object) -> Numbered:
    """Returns it with its id."""
    row = columns | {"body": encode(type(new), new)}
    return replace(new, id=connection.execute(insert(table).returning(table.c.id), row).scalar_one())
