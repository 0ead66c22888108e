"""A real PostgreSQL server on loopback. Import both fixtures, and ask for `postgres_url`."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

PASSWORD = "s3cret-of-the-lab"


class Postgres:
    def __init__(self, programs, folder):
        self.programs, self.folder = programs, folder
        self._numbers = itertools.count()
        # PostgreSQL refuses to run as root.
        self._user = "postgres" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(folder, self._user)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        (folder / "password").write_text(PASSWORD)
        self._run("initdb", "--no-sync", "-A", "password", "-U", "powerd", "-E", "UTF8", "--pwfile", "password")

    def start(self):
        options = f"-p {self.port} -k {self.folder} -c listen_addresses=127.0.0.1 -c fsync=off"
        self._run("pg_ctl", "-w", "-l", "log", "-o", options, "start")

    def stop(self):
        self._run("pg_ctl", "-w", "-m", "immediate", "stop")

    def url(self, database):
        return f"postgresql://powerd:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        name = f"test{next(self._numbers)}"
        self.sql(self.url("postgres"), f"CREATE DATABASE {name}")
        return self.url(name)

    def sql(self, url, statement):
        import psycopg

        with psycopg.connect(url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def leader_session(self, url):
        """The id of the server process whose session holds the controller's lock."""
        this = "(SELECT oid FROM pg_database WHERE datname = current_database())"
        [(pid,)] = self.sql(url, f"SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND database = {this}")
        return pid

    def drop_leader(self, url):
        self.sql(url, f"SELECT pg_terminate_backend({self.leader_session(url)}, 10000)")

    def _run(self, program, *arguments):
        command = [self.programs / program, "-D", self.folder / "data", *arguments]
        subprocess.run(command, user=self._user, cwd=self.folder, check=True, capture_output=True)


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.fixture(scope="session")
def postgres():
    pytest.importorskip("psycopg", reason="needs the postgresql extra")
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not found:
        pytest.skip("needs Debian's postgresql package")
    with tempfile.TemporaryDirectory(prefix="powerd-pg-") as folder:
        server = Postgres(found[-1].parent, Path(folder))
        server.start()
        yield server
        server.stop()


@pytest.fixture
def postgres_url(postgres):
    """A new, empty database."""
    return postgres.new_database()
