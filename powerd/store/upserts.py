"""INSERT ... ON CONFLICT, which both databases have and SQLAlchemy spells once for each."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any, Literal

from sqlalchemy import Connection, Table

from powerd.store.tables import ENERGY_FIGURES

OnConflict = Literal["replace", "keep", "add"]


def upsert(
    connection: Connection, table: Table, rows: Sequence[Mapping[str, Any]], on_conflict: OnConflict = "replace"
) -> None:
    if rows:
        connection.execute(_statement(connection.dialect.name, table, on_conflict), rows)


def add_selected(connection: Connection, table: Table, rows: Any) -> None:
    """Adds the energy that a query finds to the table's."""
    statement = _statement(connection.dialect.name, table, "add")
    connection.execute(statement.from_select(list(rows.selected_columns.keys()), rows))


@cache
def _statement(dialect: str, table: Table, on_conflict: OnConflict) -> Any:
    insert = import_module(f"sqlalchemy.dialects.{dialect}").insert(table)
    if on_conflict == "keep":
        return insert.on_conflict_do_nothing()
    if on_conflict == "add":
        changes = {name: table.c[name] + insert.excluded[name] for name in ENERGY_FIGURES}
    else:
        changes = {column.name: insert.excluded[column.name] for column in table.c if not column.primary_key}
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=changes)
