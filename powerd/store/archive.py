"""Questions about the past. A period includes its start and not its end."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, Table, cast, func, select, union_all

from powerd.cluster.records import Event, EventKind, Sample, Supply
from powerd.store import tables
from powerd.store.reader import Reader


class EnergySum(NamedTuple):
    """The figures of `Energy`, summed. Seconds are host-seconds."""

    wh: float = 0.0
    always_on_wh: float = 0.0
    seconds: float = 0.0
    on_seconds: float = 0.0
    measured_seconds: float = 0.0


class Service(NamedTuple):
    """A pool's steps within one stretch of time, summed. All but the first three figures are in core-seconds."""

    pool: str
    time: float
    seconds: float
    demand: float
    capacity: float
    unserved: float


class Archive(Reader):
    def events(
        self,
        since: float = -math.inf,
        until: float = math.inf,
        *,
        kinds: Collection[EventKind] | None = None,
        limit: int = 100,
        **equal: str | None,
    ) -> list[Event]:
        """The newest `limit`, oldest first. `equal` picks by `pool`, `host`, `vm` or `target`."""
        events = tables.events.c
        query = (
            select(*events[tables.EVENT_FIELDS]).where(*self._within(tables.events, since, until)).filter_by(**equal)
        )
        if kinds is not None:
            query = query.where(events.kind.in_(kinds))
        rows = self._rows(query.order_by(events.time.desc(), events.id.desc()).limit(limit))
        return [Event(**row._mapping) for row in reversed(rows)]

    def event_counts(self, kind: EventKind, since: float, until: float, pool: str | None = None) -> dict[str, int]:
        """By host."""
        events = tables.events.c
        query = select(events.host, func.count()).where(*self._within(tables.events, since, until, pool))
        return {row[0]: row[1] for row in self._rows(query.where(events.kind == kind).group_by(events.host))}

    def supply(self, pool: str, since: float = -math.inf, until: float = math.inf) -> list[Supply]:
        """Oldest first."""
        query = select(*tables.supply.c[Supply._fields]).where(*self._within(tables.supply, since, until, pool))
        return list(map(Supply._make, self._rows(query.order_by(tables.supply.c.time))))

    def service(self, since: float, until: float, stretch: int, pool: str | None = None) -> list[Service]:
        """Demand beside what was provided, in stretches of that many seconds from `since`, oldest first."""
        supply, demand = tables.supply.c, tables.demand.c
        number = (cast(supply.time - since, BigInteger) // stretch).label("number")
        figures = (func.coalesce(demand.cpu, 0), supply.capacity, supply.unserved)
        query = (
            select(supply.pool, number, func.sum(supply.seconds), *(func.sum(f * supply.seconds) for f in figures))
            .outerjoin_from(tables.supply, tables.demand, (demand.pool == supply.pool) & (demand.time == supply.time))
            .where(*self._within(tables.supply, since, until, pool))
        )
        rows = self._rows(query.group_by(supply.pool, "number").order_by("number"))
        return [Service(row[0], since + row[1] * stretch, *row[2:]) for row in rows]

    def recorded_span(self, pool: str, since: float, until: float) -> tuple[float, float, float] | None:
        """The first and the last step that have demand, and the length of the longest that this mode supplied."""
        demand, supply = tables.demand.c, tables.supply.c
        figures = [select(end(demand.time)).where(*_sampled(pool, since, until)) for end in (func.min, func.max)]
        figures.append(select(func.max(supply.seconds)).where(*self._within(tables.supply, since, until, pool)))
        rows = self._rows(select(*(figure.scalar_subquery() for figure in figures)))
        return (rows[0][0], rows[0][1], rows[0][2] or 0) if rows and rows[0][0] is not None else None

    def step_means(self, pool: str, since: float, until: float, stretch: int) -> dict[int, dict[str, float | None]]:
        """The figures of `Sample` and `Supply`, by the start of each stretch since the epoch that has any."""
        means: dict[int, dict[str, float | None]] = {}
        for table, names, conditions in (
            (tables.demand, Sample._fields[1:], _sampled(pool, since, until)),
            (tables.supply, Supply._fields[1:], self._within(tables.supply, since, until, pool)),
        ):
            number = (cast(table.c.time, BigInteger) // stretch).label("number")
            query = select(number, *(func.avg(table.c[name]) for name in names)).where(*conditions)
            for row in self._rows(query.group_by("number")):
                means.setdefault(row[0] * stretch, {}).update(zip(names, row[1:], strict=True))
        return means

    def energy_total(self, since: float = -math.inf, until: float = math.inf) -> tuple[float | None, EnergySum]:
        """The first hour that has any, and the sum."""
        hours = tables.pool_hours
        rows = self._rows(select(func.min(hours.c.time), *_sums(hours)).where(*self._within(hours, since, until)))
        return (rows[0][0], EnergySum(*rows[0][1:])) if rows and rows[0][0] is not None else (None, EnergySum())

    def energy_by_hour(
        self, since: float = -math.inf, until: float = math.inf, pool: str | None = None
    ) -> dict[float, EnergySum]:
        """By the start of the hour, oldest first."""
        hours = tables.pool_hours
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
                for table in (tables.host_hours, tables.host_days)
            )
        ).subquery()
        rows = self._rows(select(parts.c.host, *_sums(parts)).group_by(parts.c.host))
        return {row[0]: EnergySum(*row[1:]) for row in rows}

    def _within(self, table: Table, since: float, until: float, pool: str | None = None) -> list[ColumnElement[bool]]:
        conditions = [table.c.mode == self.mode, table.c.time >= since, table.c.time < until]
        return conditions if pool is None else [*conditions, table.c.pool == pool]


def _sampled(pool: str, since: float, until: float) -> list[ColumnElement[bool]]:
    return [tables.demand.c.pool == pool, tables.demand.c.time >= since, tables.demand.c.time < until]


def _sums(table: Any) -> list[ColumnElement[float]]:
    return [func.sum(table.c[name]).label(name) for name in EnergySum._fields]
