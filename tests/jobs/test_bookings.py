"""Reservations and worker VMs, through the real controller on a simulated cluster."""

from dataclasses import replace
from datetime import UTC, datetime
from math import inf
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from powerd.cluster.actions import SwitchWorker
from powerd.cluster.fleet import Fleet
from powerd.cluster.records import Booking, Reservation
from powerd.cluster.snapshot import Snapshot, Vms, VmState
from powerd.control.controller import Controller
from powerd.control.pool import Adapters
from powerd.control.tasks import InlineRunner
from powerd.policy.bookings import bookings_between
from powerd.settings.power import PowerSettings
from powerd.settings.root import Settings
from powerd.simulation.cluster import UP, SimulatedCluster, SimulatedSwitch
from powerd.simulation.dry_run import dry_run_adapters
from powerd.simulation.replay import idle_hosts

MONDAY = datetime(2027, 3, 1, tzinfo=UTC).timestamp()
MINUTE, HOUR = 60, 3600


class World(SimulatedCluster):
    """Nine hosts of 10 usable cores and 100 GiB. After two hours of 4 cores of demand, one and the spare are up."""

    def __init__(self, rack=None, worker=None, shadowed=False, **changes):
        host = {"cores": 100 / 9, "memory_mib": 102400, "rack": rack, "power": PowerSettings(driver="simulated")}
        settings = Settings(
            hosts=[{"name": f"h{row}", **host} for row in range(9)],
            jobs={"workers": [{"name": "worker", "boot_time": 120}] if worker else []},
            **changes,
        )
        super().__init__(Fleet(settings.hosts))
        drivers = {host.name: SimulatedSwitch(self, row) for row, host in enumerate(settings.hosts)}
        adapters = Adapters(self, drivers)
        adapters = dry_run_adapters(adapters, Fleet(settings.hosts)) if shadowed else adapters
        self.controller = Controller(settings, {"default": adapters}, None, InlineRunner())
        self.hosts, self.now = idle_hosts(settings.hosts, needs_memory=True), MONDAY
        self.cpu, self.mib, self.queue = 4.0, 1024.0, ()
        self.worker, self.worker_host, self.worker_cpu, self.switches = worker, 0, 0.0, []
        assert self.run(2 * HOUR)[-1] == (9 if shadowed else 2)

    def run(self, seconds):
        """How many hosts are up after each minute."""
        counts = []
        for _ in range(int(seconds // MINUTE)):
            snapshot = Snapshot(
                self.now, self.hosts, divisible_cpu=self.cpu, divisible_mib=self.mib, bookings=self.queue
            )
            self.feed(replace(snapshot, vms=self.vms()) if self.worker else snapshot)
            (self.decision,) = self.controller.tick(self.now + MINUTE)
            self.switches += [action.on for action in self.decision.ruling.released if isinstance(action, SwitchWorker)]
            counts.append(int((self.state == UP).sum()))
        return counts

    def vms(self):
        state, host, vcpus, mib = (np.array([value]) for value in (self.worker, self.worker_host, 2.0, 1024.0))
        no = np.array([False])
        return Vms(("id",), ("worker",), state, host, vcpus, mib, no, np.array([self.worker_cpu]), no, np.array([0]))

    def switch_worker(self, host, vm_id, on):
        self.worker, self.worker_host = VmState.RUNNING if on else VmState.SHUT_OFF, self.hosts.names.index(host)

    def reserve(self, after, lasting, every=None, **amounts):
        booking = Booking("launch", self.now + after, self.now + after + lasting, **amounts)
        pool = self.controller.pools["default"]
        pool.reservations = [*pool.reservations, Reservation("default", booking, every)]

    @property
    def need(self):
        return self.decision.summary.words()


@pytest.mark.parametrize(
    ("amounts", "hosts"), [({"cores": 30}, 5), ({"memory_mib": 204800}, 4), ({"whole_hosts": 2}, 4)], ids=str
)
def test_hosts_are_up_when_the_window_opens_and_sleep_after_it(amounts, hosts):
    world = World()
    world.reserve(HOUR, HOUR, **amounts)
    before = world.run(HOUR)
    assert set(before[:45]) == {2}
    assert before[-1] == hosts
    assert "booked from 03:00 for launch" in world.need
    assert set(world.run(HOUR - MINUTE)) == {hosts}
    assert world.run(HOUR)[-1] == 2


@pytest.mark.parametrize("amounts", [{"cores": 75}, {"named_hosts": tuple(f"h{row}" for row in range(9))}], ids=list)
def test_a_racks_limit_on_boots_starts_the_wakes_earlier(amounts):
    world = World(rack="r1", limits={"boots_per_rack": 2})
    world.reserve(HOUR, HOUR, **amounts)
    assert world.run(HOUR)[-1] == 9


def test_a_reservation_at_short_notice_does_not_wait_out_the_minimum_off_time():
    world = World()
    world.reserve(0, 20 * MINUTE, cores=75)
    while world.run(MINUTE) != [9]:
        assert world.now < MONDAY + 3 * HOUR
    while world.run(MINUTE) != [2]:
        assert world.now < MONDAY + 4 * HOUR
    world.reserve(0, HOUR, cores=75)
    assert world.run(9 * MINUTE)[-1] >= 8  # enough for the work, without the spare


@pytest.mark.parametrize("amounts", [{"cores": 30}, {"whole_hosts": 3}], ids=str)
def test_work_that_runs_is_not_counted_again(amounts):
    booked, unbooked = World(), World()
    booked.reserve(HOUR, 9 * HOUR, **amounts)
    counts = []
    for world in (booked, unbooked):
        world.run(HOUR)
        world.cpu += 30
        counts.append(world.run(2 * HOUR)[30:])
    assert counts[0] == counts[1]


def test_only_the_part_that_has_not_started_stays_booked():
    world = World()
    world.reserve(0, 9 * HOUR, cores=30, memory_mib=8192)
    world.reserve(0, 9 * HOUR, cores=10)
    world.cpu, world.mib = world.cpu + 12, world.mib + 2048
    world.run(HOUR)
    assert "plus 28 cores and 6 GiB booked" in world.need
    world.cpu -= 12
    world.run(MINUTE)
    assert "plus 40 cores and 6 GiB booked" in world.need


def test_a_queued_job_is_not_used_up_by_other_work():
    world = World()
    world.queue, world.cpu = (Booking("job 7", world.now, world.now + HOUR, cores=20),), 16
    world.run(5 * MINUTE)
    assert "plus 20 cores booked" in world.need


def test_bookings_add_up_only_while_they_overlap():
    world = World()
    world.reserve(HOUR, HOUR, cores=20)
    world.reserve(2 * HOUR, HOUR, cores=20)
    world.reserve(2.5 * HOUR, HOUR, cores=10)
    assert max(world.run(2.25 * HOUR)) == 4
    assert world.run(0.25 * HOUR)[-1] == 5


def test_hosts_stay_on_through_a_gap_that_is_too_short_for_a_sleep():
    world = World()
    world.reserve(HOUR, HOUR, whole_hosts=2)
    world.reserve(2 * HOUR + 14 * MINUTE, HOUR, whole_hosts=2)
    world.run(HOUR)
    assert set(world.run(2 * HOUR)) == {4}


def test_a_recurring_reservation_wakes_hosts_for_its_window():
    world = World()
    world.reserve(0, inf, every="mon 03:00-04:00", cores=20)
    assert [world.run(seconds)[-1] for seconds in (HOUR / 2, HOUR / 2, 2 * HOUR)] == [2, 4, 2]


def test_openings_follow_the_wall_clock_within_the_reservations_own_times():
    zone = ZoneInfo("Europe/Berlin")
    start, end = (datetime(2027, 3, day, 23, tzinfo=zone).timestamp() for day in (26, 28))
    nightly = Reservation("default", Booking("backup", start, end, cores=4), "22:00-06:00")
    openings = bookings_between([nightly], MONDAY, end + 99 * HOUR, zone)
    assert [(booking.end - booking.start) / HOUR for booking in openings] == [7, 7, 1]
    assert bookings_between([nightly], start + HOUR, start + 2 * HOUR, zone) == openings[:1]
    assert bookings_between([nightly], end, end + 99 * HOUR, zone) == ()


@pytest.mark.parametrize("state", [VmState.SHUT_OFF, VmState.PAUSED])
def test_a_worker_is_started_or_resumed_in_time_to_boot(state):
    world = World(worker=state)
    world.reserve(HOUR, HOUR, workers=("worker",))
    world.run(HOUR - 6 * MINUTE)
    assert world.switches == []
    world.run(4 * MINUTE)
    assert world.worker == VmState.RUNNING
    world.run(HOUR)
    assert world.switches == [True]


def test_a_started_worker_is_shut_down_only_once_it_is_unbooked_and_idle():
    world = World(worker=VmState.SHUT_OFF)
    world.reserve(0, 20 * MINUTE, workers=("worker",))
    world.reserve(40 * MINUTE, 20 * MINUTE, workers=("worker",))
    world.run(HOUR)
    world.worker_cpu = 1.5
    world.run(HOUR)
    world.worker_cpu = 0.0
    world.run(8 * MINUTE)
    assert world.switches == [True]
    world.run(HOUR)
    assert world.switches == [True, False]


def test_in_dry_run_a_worker_starts_and_stops_once_and_only_in_the_shadow():
    world = World(worker=VmState.SHUT_OFF, shadowed=True)
    world.reserve(10 * MINUTE, HOUR, workers=("worker",))
    world.run(HOUR)
    assert (world.switches, world.worker) == ([True], VmState.SHUT_OFF)
    world.run(HOUR)
    assert world.switches == [True, False]


def test_a_worker_that_someone_else_started_is_never_shut_down():
    world = World(worker=VmState.RUNNING)
    world.reserve(0, 10 * MINUTE, workers=("worker",))
    world.run(2 * HOUR)
    assert world.switches == []
