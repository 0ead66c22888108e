"""The schema. Times are epoch seconds, and a `body` is a dataclass as JSON, so that new fields need no migration."""

from typing import Any

from sqlalchemy import BigInteger, Column, Double, Index, Integer, LargeBinary, MetaData, Table, Text

# The newest file in migrations/versions. Revisions are numbered, so that commands can judge one without Alembic.
REVISION = "0001"
ENERGY_FIGURES = ("wh", "always_on_wh", "seconds", "on_seconds", "measured_seconds")
EVENT_FIELDS = ("time", "pool", "kind", "code", "text", "host", "vm", "target")

metadata = MetaData()
_ROW_ID = BigInteger().with_variant(Integer, "sqlite")


def _keys(*names: str) -> list[Column[str]]:
    return [Column(name, Text, primary_key=True) for name in names]


def _texts(*names: str, nullable: bool = False) -> list[Column[str]]:
    return [Column(name, Text, nullable=nullable) for name in names]


def _figures(*names: str, nullable: bool = False) -> list[Column[float]]:
    return [Column(name, Double, nullable=nullable) for name in names]


def _time_key() -> Column[float]:
    return Column("time", Double, primary_key=True)


def _host_energy(name: str) -> Table:
    key: list[Column[Any]] = [*_keys("mode"), _time_key(), *_keys("host", "pool")]
    return Table(name, metadata, *key, *_figures(*ENERGY_FIGURES), sqlite_with_rowid=False)


# Shared by both modes.

demand = Table(
    "demand",
    metadata,
    *_keys("pool"),
    _time_key(),
    *_figures("cpu"),
    *_figures("vcpus", "memory_mib", nullable=True),
    sqlite_with_rowid=False,
)
recorded_days = Table("recorded_days", metadata, _time_key())
requests = Table(
    "requests",
    metadata,
    Column("id", _ROW_ID, primary_key=True),
    *_texts("kind", "body"),
    *_texts("host", "handled_in", nullable=True),
    *_figures("until", nullable=True),
    sqlite_autoincrement=True,
)
reservations = Table(
    "reservations",
    metadata,
    Column("id", _ROW_ID, primary_key=True),
    *_texts("pool", "body"),
    *_figures("ends"),
    sqlite_autoincrement=True,
)

# Kept apart by mode.

hosts = Table("hosts", metadata, *_keys("mode", "name"), *_texts("pool", "state", "body"))
ledgers = Table("ledgers", metadata, *_keys("mode", "pool"), *_texts("body"))
statuses = Table("statuses", metadata, *_keys("mode", "pool"), *_texts("body"))
inventories = Table("inventories", metadata, *_keys("mode", "pool"), *_texts("body"))
checkpoints = Table(
    "checkpoints", metadata, *_keys("mode", "pool", "name"), Column("data", LargeBinary, nullable=False)
)
supply = Table(
    "supply",
    metadata,
    *_keys("mode", "pool"),
    _time_key(),
    *_figures("forecast", "low", "high", nullable=True),
    *_figures("capacity", "hosts_on", "unserved", "seconds"),
    sqlite_with_rowid=False,
)
host_hours = _host_energy("host_hours")
host_days = _host_energy("host_days")
# The hosts' sums stay hourly, so that totals are quick and follow any time zone's days.
pool_hours = Table(
    "pool_hours",
    metadata,
    *_keys("mode"),
    _time_key(),
    *_keys("pool"),
    *_figures(*ENERGY_FIGURES),
    sqlite_with_rowid=False,
)
events = Table(
    "events",
    metadata,
    Column("id", _ROW_ID, primary_key=True),
    *_figures("time"),
    *_texts("mode", "pool", "kind", "code", "text"),
    *_texts("host", "vm", "target", nullable=True),
    Index("events_by_time", "mode", "time"),
    Index("events_by_kind", "mode", "kind", "time", "pool", "host"),
    Index("events_by_host", "mode", "host", "time"),
    Index("events_by_vm", "mode", "vm", "time"),
    Index("events_by_target", "mode", "target", "time"),
)
