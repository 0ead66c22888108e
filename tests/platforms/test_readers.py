import subprocess
import sys
import threading
import time

import pytest

from powerd.errors import PlatformError
from powerd.platforms.polling import Poller, within
from tests.lab.waiting import wait_until


class Host:
    """Answers with the number of the read, unless it is held or down."""

    def __init__(self):
        self.reads, self.closed, self.down = 0, 0, False
        self.free = threading.Event()
        self.free.set()

    def read(self, deadline):
        self.reads = number = self.reads + 1
        self.free.wait()
        if self.down:
            raise PlatformError("no route to host")
        return number

    def close(self):
        self.closed += 1


@pytest.fixture
def pool():
    hosts, made = {"a": Host(), "b": Host()}, []

    def readers(timeout):
        made.append(Poller({name: (lambda host=host: host) for name, host in hosts.items()}, timeout, 0.01))
        return made[-1]

    yield *hosts.values(), readers
    for one in made:
        one.close()
    for host in hosts.values():
        host.free.set()


def test_a_hung_host_is_waited_for_once_and_its_late_answer_is_never_used(pool):
    _, hung, readers = pool
    hung.free.clear()
    readers = readers(1)
    assert readers.read_all() == ({"a": 1}, {"b": "it did not answer within 1 s"})
    began = time.monotonic()
    for _ in range(8):
        assert "b" in readers.read_all()[1]
    assert time.monotonic() - began < 4
    assert hung.reads == 1
    hung.free.set()
    assert wait_until(lambda: readers.read_all()[0].get("b")) >= 3, "one late read and one probe come first"


def test_a_host_that_failed_is_not_waited_for_and_is_read_at_once_when_it_is_back(pool):
    _, asleep, readers = pool
    asleep.down = True
    readers = readers(60)
    assert readers.read_all()[1] == {"b": "no route to host"}
    asleep.free.clear()
    assert readers.read_all()[1] == {"b": "no route to host"}
    asleep.down = False
    asleep.free.set()
    assert wait_until(lambda: readers.read_all()[0].get("b")) == asleep.reads


def test_a_read_that_never_returns_is_written_off(pool):
    _, lost, readers = pool
    lost.free.clear()
    readers = readers(0.1)
    wait_until(lambda: readers.read_all() and lost.reads)
    stuck_on, lost.free = lost.free, threading.Event()
    lost.free.set()
    wait_until(lambda: "b" in readers.read_all()[0])
    stuck_on.set()
    wait_until(lambda: lost.closed == 1)


def test_closing_ends_probes_and_closes_every_source_once(pool):
    idle, probed, readers = pool
    probed.down = True
    readers = readers(60)
    readers.read_all()
    readers.close()
    readers.close()
    wait_until(lambda: (idle.closed, probed.closed) == (1, 1))
    assert readers.read_all()[0] == {}


def test_a_call_that_hangs_ends_at_its_deadline():
    release = threading.Event()
    with pytest.raises(PlatformError, match="kvm1 did not answer"):
        within(0.05, "kvm1", release.wait)
    release.set()


def test_no_thread_starts_once_the_program_is_exiting():
    """Debian 12's Python can crash if one does, but only by a rare race."""
    program = """if True:
        import atexit, threading
        exiting, started = threading.Event(), threading.Event()
        atexit.register(lambda: exiting.set() or print(started.wait(0.5)))  # runs after those registered later
        from powerd.platforms.polling import in_background
        in_background(lambda: exiting.wait() and in_background(started.set))"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "False\n", "")
