from contextlib import ExitStack, closing

import pytest

from powerd.store.database import open_for_daemon
from tests.lab.postgres import postgres, postgres_url  # noqa: F401


@pytest.fixture
def file(tmp_path):
    return tmp_path / "powerd.db"


@pytest.fixture
def file_url(file):
    return f"sqlite:///{file}"


@pytest.fixture(params=["file_url", pytest.param("postgres_url", marks=pytest.mark.lab)])
def url(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def daemon():
    """Opens stores, and closes them after the test."""
    with ExitStack() as stack:
        yield lambda url, mode="live", **options: stack.enter_context(closing(open_for_daemon(url, mode, **options)))
