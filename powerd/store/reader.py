"""The reads that the daemon and the commands share, and questions about the past."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Executable, Table, bindparam, cast, func, select, union_all

from powerd.cluster.records import Event, EventKind, Request, Reservation, Sample, Supply
from powerd.cluster.states import OURS, HostRecord, HostState
from powerd.cluster.status import PoolStatus, VmStatus
from powerd.errors import StoreError
from powerd.settings.root import Mode
from powerd.store import schema
from powerd.store.schema import decode

if TYPE_CHECKING:
    from powerd.cluster.ledger import Ledger

_STATES = {state.label: state for state in HostState}
# Built once, as every tick runs them.
_REQUESTS = (
    select(*schema.requests.c["id", "body"])
    .where(schema.requests.c.handled_in.is_distinct_from(bindparam("mode")))
    .order_by(schema.requests.c.id)
)
_RESERVATIONS = (
    select(*schema.reservations.c["id", "body"])
    .where(schema.reservations.c.ends > bindparam("now"))
    .order_by(schema.reservations.c.id)
)
# Each controller's announcement is a checkpoint of no pool, under its name.
NO_POOL = ""
ANNOUNCEMENTS = select(*schema.checkpoints.c["name", "data"]).filter_by(pool=NO_POOL)


class Announcement(NamedTuple):
    time: float
    hosts: list[str]


class EnergySum(NamedTuple):
    """The figures of `Energy`, summed. Seconds are host-seconds."""

    wh: float = 0.0
    always_on_wh: float = 0.0
    seconds: float = 0.0
    on_seconds: float = 0.0
    measured_seconds: float = 0.0


class Stretch(NamedTuple):
    """A pool's steps within one stretch of time."""

    pool: str
    time: float
    means: dict[str, float | None]
    """Of demand and its forecast, by their names in `Sample` and `Supply`."""
    seconds: float
    """For how long the daemon ran in this mode."""
    totals: dict[str, float]
    """Over those seconds: `cpu`, `capacity` and `unserved` in core-seconds, and `hosts_on` in host-seconds."""

    def mean(self, name: str) -> float | None:
        if name in self.means:
            return self.means[name]
        return self.totals[name] / self.seconds if self.seconds else None


class Reader(ABC):
    mode: Mode

    @abstractmethod
    def _rows(self, query: Executable, **parameters: Any) -> Sequence[Any]: ...

    def host_records(self) -> dict[str, HostRecord]:
        """By name, for every host that this mode has seen."""
        query = select(*schema.hosts.c["name", "state", "body"]).where(schema.hosts.c.mode == self.mode)
        rows = self._rows(query)
        if unknown := {row.state for row in rows} - _STATES.keys():
            raise StoreError(f"the database holds the unknown host state {unknown.pop()!r}")
        return {row.name: replace(decode(HostRecord, row.body), state=_STATES[row.state]) for row in rows}

    def sleepers(self) -> set[str]:
        """The hosts that may be down because of this mode, whether or not they are still configured."""
        records = self.host_records().items()
        return {name for name, record in records if record.state in OURS and not record.maintenance}

    def ledger(self, pool: str, host_names: Sequence[str]) -> "Ledger":
        from powerd.cluster.ledger import Ledger

        bodies = self._bodies(schema.ledgers, pool)
        records = self.host_records()
        hosts = tuple(records.get(name, HostRecord()) for name in host_names)
        return replace(decode(Ledger, bodies[0]), hosts=hosts) if bodies else Ledger(hosts)

    def history(self, pool: str, since: float = -math.inf, until: float = math.inf) -> list[Sample]:
        """Oldest first."""
        demand = schema.demand.c
        query = select(*demand[Sample._fields]).where(*_sampled(pool, since, until))
        return [
            Sample(time, cpu, math.nan if vcpus is None else vcpus, math.nan if mib is None else mib)
            for time, cpu, vcpus, mib in self._rows(query.order_by(demand.time))
        ]

    def status(self, pool: str) -> PoolStatus | None:
        return next((decode(PoolStatus, body) for body in self._bodies(schema.statuses, pool)), None)

    def inventory(self, pool: str) -> tuple[VmStatus, ...]:
        return next((decode(tuple[VmStatus, ...], body) for body in self._bodies(schema.inventories, pool)), ())

    def checkpoint(self, pool: str, name: str) -> bytes | None:
        query = select(schema.checkpoints.c.data).filter_by(mode=self.mode, pool=pool, name=name)
        return next((row.data for row in self._rows(query)), None)

    def controller_hosts(self, since: float) -> dict[str, list[str]]:
        """Where each controller runs, in either mode. A file has none: its one daemon is on this machine."""
        announced = {row.name: decode(Announcement, row.data) for row in self._rows(ANNOUNCEMENTS)}
        return {name: hosts for name, (at, hosts) in announced.items() if at >= since}

    def requests(self) -> list[Request]:
        """Those that no daemon in this mode has handled, oldest first."""
        return [replace(decode(Request, row.body), id=row.id) for row in self._rows(_REQUESTS, mode=self.mode)]

    def reservations(self, now: float) -> list[Reservation]:
        """Those that have not ended."""
        return [replace(decode(Reservation, row.body), id=row.id) for row in self._rows(_RESERVATIONS, now=now)]

    def _bodies(self, table: Table, pool: str | None) -> list[str]:
        query = select(table.c.body).where(table.c.mode == self.mode).order_by(table.c.pool)
        return [row.body for row in self._rows(query if pool is None else query.where(table.c.pool == pool))]


class Archive(Reader):
    def events(
        self,
        since: float = -math.inf,
        until: float = math.inf,
        *,
        kinds: Collection[EventKind] | None = None,
        with_state: bool = False,
        limit: int = 100,
        **equal: str | None,
    ) -> list[Event]:
        """The newest `limit`, oldest first. `equal` picks by `pool`, `host`, `vm` or `target`."""
        events = schema.events.c
        query = (
            select(*events[schema.EVENT_FIELDS]).where(*self._within(schema.events, since, until)).filter_by(**equal)
        )
        if kinds is not None:
            query = query.where(events.kind.in_(kinds))
        if with_state:
            query = query.where(events.state.is_not(None))
        rows = self._rows(query.order_by(events.time.desc(), events.id.desc()).limit(limit))
        return [Event(**row._mapping) for row in reversed(rows)]

    def event_counts(
        self, kind: EventKind, since: float, until: float, pool: str | None = None, but_code: str | None = None
    ) -> dict[str, int]:
        """By host."""
        events = schema.events.c
        query = select(events.host, func.count()).where(*self._within(schema.events, since, until, pool))
        query = query.where(events.kind == kind, events.code.is_distinct_from(but_code))
        return {row[0]: row[1] for row in self._rows(query.group_by(events.host))}

    def supply(self, pool: str, since: float = -math.inf, until: float = math.inf) -> list[Supply]:
        """Oldest first."""
        query = select(*schema.supply.c[Supply._fields]).where(*self._within(schema.supply, since, until, pool))
        return list(map(Supply._make, self._rows(query.order_by(schema.supply.c.time))))

    def stretches(self, since: float, until: float, seconds: int, origin: float, pool: str | None) -> list[Stretch]:
        """Demand beside what was expected and provided, in stretches counted from `origin`, oldest first."""
        supply, demand = schema.supply.c, schema.demand.c
        averaged = (demand.cpu, demand.vcpus, supply.forecast, supply.low, supply.high)
        summed = (demand.cpu, supply.capacity, supply.unserved, supply.hosts_on)
        same_step = (supply.mode == self.mode) & (supply.pool == demand.pool) & (supply.time == demand.time)
        query = (
            select(demand.pool, (cast(demand.time - origin, BigInteger) // seconds).label("number"))
            .add_columns(func.sum(supply.seconds), *map(func.avg, averaged))
            .add_columns(*(func.sum(column * supply.seconds) for column in summed))
            .outerjoin_from(schema.demand, schema.supply, same_step)
            .where(*_sampled(pool, since, until))
        )
        found = []
        for name, number, ran, *figures in self._rows(query.group_by(demand.pool, "number").order_by("number")):
            means = {column.name: figures.pop(0) for column in averaged}
            totals = {column.name: figures.pop(0) or 0.0 for column in summed}
            found.append(Stretch(name, origin + number * seconds, means, ran or 0.0, totals))
        return found

    def recorded_span(self, pool: str, since: float, until: float) -> tuple[float, float, float] | None:
        """The first and the last step that have demand, and the length of the longest that this mode supplied."""
        demand, supply = schema.demand.c, schema.supply.c
        figures = [select(end(demand.time)).where(*_sampled(pool, since, until)) for end in (func.min, func.max)]
        figures.append(select(func.max(supply.seconds)).where(*self._within(schema.supply, since, until, pool)))
        rows = self._rows(select(*(figure.scalar_subquery() for figure in figures)))
        return (rows[0][0], rows[0][1], rows[0][2] or 0) if rows and rows[0][0] is not None else None

    def energy_total(self, since: float = -math.inf, until: float = math.inf) -> tuple[float | None, EnergySum]:
        """The first hour that has any, and the sum."""
        hours = schema.pool_hours
        rows = self._rows(select(func.min(hours.c.time), *_sums(hours)).where(*self._within(hours, since, until)))
        return (rows[0][0], EnergySum(*rows[0][1:])) if rows and rows[0][0] is not None else (None, EnergySum())

    def energy_by_hour(
        self, since: float = -math.inf, until: float = math.inf, pool: str | None = None
    ) -> dict[float, EnergySum]:
        """By the start of the hour, oldest first."""
        hours = schema.pool_hours
        query = select(hours.c.time, *_sums(hours)).where(*self._within(hours, since, until, pool))
        rows = self._rows(query.group_by(hours.c.time).order_by(hours.c.time))
        return {row[0]: EnergySum(*row[1:]) for row in rows}

    def energy_by_host(
        self, since: float = -math.inf, until: float = math.inf, pool: str | None = None
    ) -> dict[str, EnergySum]:
        """Where only daily figures remain, these are of the UTC days that begin in the period."""
        parts = union_all(
            *(
                select(table.c.host, *_sums(table))
                .where(*self._within(table, since, until, pool))
                .group_by(table.c.host)
                for table in (schema.host_hours, schema.host_days)
            )
        ).subquery()
        rows = self._rows(select(parts.c.host, *_sums(parts)).group_by(parts.c.host))
        return {row[0]: EnergySum(*row[1:]) for row in rows}

    def _within(self, table: Table, since: float, until: float, pool: str | None = None) -> list[ColumnElement[bool]]:
        conditions = [table.c.mode == self.mode, table.c.time >= since, table.c.time < until]
        return conditions if pool is None else [*conditions, table.c.pool == pool]


def _sampled(pool: str | None, since: float, until: float) -> list[ColumnElement[bool]]:
    conditions = [schema.demand.c.time >= since, schema.demand.c.time < until]
    return conditions if pool is None else [*conditions, schema.demand.c.pool == pool]


def _sums(table: Any) -> list[ColumnElement[float]]:
    return [func.sum(table.c[name]).label(name) for name in EnergySum._fields]
