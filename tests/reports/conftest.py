import time
from contextlib import ExitStack, closing

import pytest

from powerd.settings.loading import load_settings
from powerd.store.client import Client
from powerd.store.database import open_for_daemon


class Site:
    """A configuration with two hosts, and its database."""

    def __init__(self, folder, powerd, stack):
        self.config, self._powerd, self._stack = folder / "config.yaml", powerd, stack
        self.config.write_text(
            "mode: live\ndatabase: sqlite:///powerd.db\ntimezone: Europe/Berlin\n"
            "report: {price_per_kwh: 0.5, co2_kg_per_kwh: 0.2}\nhosts: [{name: kvm1}, {name: kvm2}]\n"
        )
        self.now = time.time()
        self.set()

    def set(self, *overrides):
        self.settings = load_settings(self.config, overrides)
        self.client = Client.for_settings(self.settings)

    def daemon(self, mode="live"):
        return self._stack.enter_context(closing(open_for_daemon(self.settings.database, mode, durable=False)))

    def run(self, *arguments, status=0):
        done = self._powerd("--config", self.config, *arguments, status=status)
        return done.stderr if status else done.stdout


@pytest.fixture
def site(tmp_path, powerd):
    with ExitStack() as stack:
        yield Site(tmp_path, powerd, stack)
