"""The version of the schema."""

from importlib import resources

from sqlalchemy import Connection, inspect, text

from powerd.errors import StoreError
from powerd.store.address import Address
from powerd.store.tables import REVISION


def stored_revision(connection: Connection, address: Address) -> str | None:
    """None if there is no schema yet. One that this version does not know is refused."""
    if not inspect(connection).has_table("alembic_version"):
        return None
    found: str | None = connection.scalar(text("SELECT version_num FROM alembic_version"))
    if found is not None and not (found.isdigit() and len(found) == len(REVISION) and found <= REVISION):
        raise StoreError(
            f"{address} was written by a newer version of powerd (schema {found}, and this one knows up to "
            f"{REVISION}); upgrade powerd or restore a backup"
        )
    return found


def migrate(connection: Connection, address: Address) -> None:
    """Only for the holder of the lock. It is one transaction, so a crash leaves the old schema."""
    with connection.begin():
        if stored_revision(connection, address) == REVISION:
            return
        from alembic import command
        from alembic.config import Config

        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(resources.files("powerd.migrations")).replace("%", "%%"))
        command.upgrade(config, "head")
