"""SQLite: a lock on the file itself, which every path to it shares and which ends with the process."""

import fcntl
import logging
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from sqlalchemy import Connection, Engine, NullPool, create_engine, event

from powerd.errors import StoreError
from powerd.store.address import LOCK_WAIT_SECONDS, Address
from powerd.store.schema import migrate

log = logging.getLogger(__name__)

_MAGIC = b"SQLite format 3\0"
_WAL_LIMIT_BYTES = 16 * 2**20


def file_engine(file: Path, *, durable: bool = True, owner: bool = False) -> Engine:
    """A connection's `writing` execution option makes its transactions take the write lock at once."""

    def connect() -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"{file.as_uri()}?mode=rw",
            timeout=LOCK_WAIT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            uri=True,
        )
        try:
            connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'OFF'}")
            if owner:
                connection.execute("PRAGMA journal_mode = WAL")
                connection.execute(f"PRAGMA journal_size_limit = {_WAL_LIMIT_BYTES}")
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    engine = create_engine("sqlite://", creator=connect, poolclass=NullPool, hide_parameters=True)

    # Left to itself, Python's driver would run reads and schema changes outside any transaction.
    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        writing = connection.get_execution_options().get("writing")
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writing else "BEGIN")

    return engine


class FileLease:
    """The controller's lock, together with the connection that it entitles to write."""

    def __init__(self, address: Address, file: Path, *, durable: bool, daemon: bool = True) -> None:
        """A command is no `daemon`: it leaves the daemon's lock alone, and only takes its turn."""
        self._daemon = daemon
        self._turn: int | None = None
        self.term = 0
        """Rises each time that the lock is gained, when someone else may have held it in between."""
        self._address, self._file = address, file
        self._engine = file_engine(file, durable=durable, owner=True)
        self._mutex = threading.RLock()
        # Closing any descriptor of a file drops all of SQLite's locks on it in this process, so this one stays open.
        self._descriptor: int | None = None
        self._connection: Connection | None = None
        self._held = False

    def take(self) -> bool:
        """Keeps the lock, or tries for it and migrates. False if someone else has it. Raises StoreError."""
        with self._mutex, self._address.failures():
            if self._held:
                # The lock outlasts trouble with the disk, so that hosts can still be woken.
                with suppress(OSError):
                    self._follow_path()
            elif self._lock():
                self._connect()
                self._held = True
                self.term += 1
            return self._held

    def take_turn(self, wanted: bool) -> bool:
        """Keeps, takes or gives up the right to change real hosts, which a live daemon or else a command has."""
        with self._mutex, self._address.failures():
            if wanted and self._turn is None:
                self._turn = _open_beside(Path(os.path.realpath(self._file)), "-live")
                try:
                    fcntl.flock(self._turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    self._end_turn()
                    return False
            if not wanted:
                self._end_turn()
            return True

    def _end_turn(self) -> None:
        if self._turn is not None:
            os.close(self._turn)
        self._turn = None

    @contextmanager
    def transaction(self, *, writing: bool, as_standby: bool = False) -> Iterator[Connection]:
        """Raises StoreError unless the lock is held throughout. A file has no standby."""
        with self._mutex, self._address.failures():
            if self._held:
                self._follow_path()
            if not self._held or self._descriptor is None:
                raise StoreError(f"this daemon does not hold the lock of {self._address}")
            # Cached pages and the write-ahead log would hide this until the next start.
            if self._connection and os.pread(self._descriptor, len(_MAGIC), 0) != _MAGIC:
                raise StoreError(f"{self._address} is damaged: restore a backup or move it away")
            connection = self._connection or self._connect()
            try:
                with connection.execution_options(writing=writing).begin():
                    yield connection
            except BaseException:
                self._disconnect()
                raise

    def close(self) -> None:
        with self._mutex:
            self._disconnect()
            if self._descriptor is not None:
                os.close(self._descriptor)
            self._descriptor, self._held = None, False
            self._end_turn()

    def _lock(self) -> bool:
        if self._descriptor is None or self._moved(self._descriptor):
            fresh = _open(self._file)
            self.close()
            self._descriptor = fresh
        try:
            if self._daemon:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _moved(self, descriptor: int) -> bool:
        return not (self._file.exists() and os.path.samestat(self._file.stat(), os.fstat(descriptor)))

    def _follow_path(self) -> None:
        """If the file was moved away or replaced, go on with the one that commands now see."""
        if self._descriptor is None or not self._moved(self._descriptor):
            return
        if self._connection:
            # The log belongs to the old file, and must never be replayed into the new one.
            with suppress(sqlite3.Error):
                self._connection.connection.cursor().execute("PRAGMA wal_checkpoint(TRUNCATE)")
            self._disconnect()
        self._held = self._lock()
        log.warning("%s was moved, deleted or replaced, and its history and reservations with it", self._address)

    def _connect(self) -> Connection:
        connection = self._engine.connect().execution_options(writing=True)
        try:
            migrate(connection, self._address)
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        return connection

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None


def is_locked(file: Path) -> bool:
    probe = _probe(file, file.stat().st_ino)
    try:
        fcntl.flock(probe, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(probe, fcntl.LOCK_UN)
    return False


@cache
def _probe(file: Path, _inode: int) -> int:
    """Never closed, since the caller may be a thread of the daemon: see FileLease."""
    return os.open(file, os.O_RDONLY)


def _open_beside(file: Path, suffix: str) -> int:
    """With the database's owner and mode, as SQLite makes its own files, so that no command shuts the service out."""
    like, descriptor = file.stat(), os.open(f"{file}{suffix}", os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    with suppress(PermissionError):
        os.fchmod(descriptor, like.st_mode & 0o666)
        os.fchown(descriptor, like.st_uid if os.geteuid() == 0 else -1, like.st_gid)
    return descriptor


def _open(file: Path) -> int:
    file = Path(os.path.realpath(file))
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(0o664)
        # `sudo powerd import` before the first start must not shut the service's user out.
        if os.geteuid() == 0:
            folder = file.parent.stat()
            with suppress(PermissionError):
                os.chown(file, folder.st_uid, folder.st_gid)
    return os.open(file, os.O_RDWR)
