import math
import time
from contextlib import ExitStack, closing

import httpx
import pytest

from powerd.cluster.bookings import Booking
from powerd.cluster.records import Energy, Reservation, Sample, Supply
from powerd.cluster.status import ForecastPoint, VmStatus
from powerd.settings.loading import load_settings
from powerd.store.client import Client
from powerd.store.database import open_for_daemon
from powerd.web.server import serving
from tests.store.ticks import HOUR, event, host_status, pool_status, save

ODD_HOST = "<img src=x onerror=\"document.title='run'\">&'\\"
ODD_VM = "</script><script>document.title='run'</script>{{7*7}}#?"


class Site:
    """A configuration with two pools, its database, and its server."""

    def __init__(self, folder, stack):
        self.config, self.file, self._stack = folder / "config.yaml", folder / "powerd.db", stack
        self.config.write_text(
            "mode: live\ndatabase: sqlite:///powerd.db\ntimezone: Asia/Tokyo\nhttp: {port: 0}\n"
            "report: {price_per_kwh: 0.5}\nhosts: [{name: kvm1}, {name: kvm2}, {name: gpu1, pool: gpu}]\n"
        )
        self.now = time.time()
        self.hour = self.now // HOUR * HOUR - 3 * HOUR

    def settings(self, *overrides):
        return load_settings(self.config, overrides)

    def daemon(self, mode="live"):
        return self._stack.enter_context(closing(open_for_daemon(self.settings().database, mode, durable=False)))

    def serve(self, *overrides, **options):
        self.url = self._stack.enter_context(serving(self.settings(*overrides), **options))
        return self._stack.enter_context(httpx.Client(base_url=self.url, timeout=60, trust_env=False))

    def fill(self, mode="live"):
        """Two hours in which the default pool saved 4 kWh and the other 1 kWh, with names that look like markup."""
        store, hour, now = self.daemon(mode), self.hour, self.now
        times = [hour + 300 * n for n in range(24)]
        hosts = [host_status("kvm1", since=hour), host_status(ODD_HOST, "asleep", "it is not needed", since=hour)]
        ahead = tuple(ForecastPoint(now + 300 * n, 9, 8, 10, 7, 11) for n in range(3))
        save(
            store,
            now,
            samples=[Sample(time, 4 + n, 40, 1024) for n, time in enumerate(times)],
            supply=[Supply(time, 5 + n, 3 + n, 7 + n, 32, 2, 0, 300) for n, time in enumerate(times)],
            energy=[Energy(start, "kvm1", 1000, 3000, HOUR, HOUR, 0) for start in (hour, hour + HOUR)],
            events=[
                event(hour, "migrate", f"moving {ODD_VM}: to empty it", host=ODD_HOST, vm=ODD_VM, target="kvm1"),
                event(hour + 60, "power_off", f"powering off {ODD_HOST}: 4 cores needed", host=ODD_HOST),
            ],
            status=pool_status(now, hosts=hosts, forecast=ahead),
            inventory=(VmStatus(ODD_VM, "id1", "kvm1", "running", 2, 1024),),
        )
        save(
            store,
            now,
            "gpu",
            ("gpu1",),
            samples=[Sample(hour, 50, 60, 1024)],
            energy=[Energy(hour, "gpu1", 500, 1500, HOUR, HOUR, 0)],
            events=[event(hour + 120, "failure", "gpu1 did not wake: no answer", "gpu", host="gpu1")],
            status=pool_status(now, "gpu", [host_status("gpu1", "quarantined", "it failed to wake", since=hour)]),
        )
        booking = Booking("<b>release</b> test", hour, math.inf, cores=24)
        Client.for_settings(self.settings()).add_reservations([Reservation("default", booking)])
        return store


@pytest.fixture
def site(tmp_path):
    with ExitStack() as stack:
        yield Site(tmp_path, stack)
