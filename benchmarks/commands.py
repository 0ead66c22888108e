"""Times the commands that read the database, on a year of history for 200 hosts, and the saving of a large tick.

python benchmarks/commands.py [FOLDER]      keeps the database in FOLDER, and uses it again
"""

import math
import random
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from powerd.cluster.ledger import Ledger
from powerd.cluster.ports import TickRecord
from powerd.cluster.records import Energy, Event, Sample, Supply
from powerd.cluster.states import HostRecord, HostState
from powerd.cluster.status import ForecastPoint, HostStatus, PoolStatus, VmStatus
from powerd.store.database import open_for_daemon

HOUR, DAY, STEP = 3600, 86400, 300
# For each host and day: a million events a year in all.
KINDS = ("power_on", "ready", "drain", "power_off", "asleep", *["stays_on"] * 3, *["migrate", "moved"] * 3)


def load(moment):
    return 0.45 + 0.25 * math.sin(2 * math.pi * moment / DAY) + 0.1 * math.sin(2 * math.pi * moment / (7 * DAY))


def history(names, start, end):
    record, cores, chance = TickRecord(end, names), 64 * len(names), random.Random(start)
    for moment in range(start, end, STEP):
        cpu = load(moment) * cores * 0.7
        record.samples.append(Sample(moment, cpu, 2 * cpu, 4096 * cpu))
        short = 20 * (chance.random() < 0.002)
        record.supply.append(Supply(moment, cpu, 0.9 * cpu, 1.1 * cpu, cpu / 0.7, cpu / 45, short, STEP))
    for hour in range(start, end, HOUR):
        for row, name in enumerate(names):
            on = row < load(hour) * len(names)
            record.energy.append(Energy(hour, name, 320 * on, 230, HOUR, HOUR * on, HOUR * on * (row % 2)))
    for moment in sorted(chance.uniform(start, end) for _ in range(len(KINDS) * len(names) * (end - start) // DAY)):
        kind, host = chance.choice(KINDS), chance.choice(names)
        moving = (f"vm{chance.randrange(20 * len(names))}", chance.choice(names)) if kind in KINDS[-2:] else ()
        text = f"{kind} {host}: at most 4,100 cores needed until 02:15 (95%), 6,400 stay on"
        record.events.append(Event(moment, "default", kind, kind, text, host, *moving))
    return record


def present(names, now):
    record = TickRecord(now, names, Ledger(tuple(HostRecord(HostState.ON, now) for _ in names)))
    hosts = tuple(HostStatus(name, "on", now - DAY, 64, 2**19, 30, 2**17, 20, 320, 300, "needed") for name in names)
    forecast = tuple(ForecastPoint(now + n * STEP, 4000, 3900, 4100, 3800, 4200) for n in range(12))
    figures = 4000, 8000, 2**24, 64 * len(names), 2**19 * len(names), 100_000
    record.status = PoolStatus("default", now, 60, "nothing to do", *figures, "daily", forecast, hosts, (), ())
    record.inventory = tuple(
        VmStatus(f"vm{n}", f"{n:036}", names[n % len(names)], "running", 2, now % 4096) for n in range(20 * len(names))
    )
    return record


def host_names(count):
    return tuple(f"kvm{n:03}" for n in range(count))


def build(folder):
    names, end = host_names(200), int(time.time()) // HOUR * HOUR
    with closing(open_for_daemon(f"sqlite:///{folder}/year.db", "live", durable=False)) as store:
        for start in range(end - 365 * DAY, end, DAY):
            store.save({"default": history(names, start, start + DAY)}, ())
        store.save({"default": present(names, time.time())}, ())
    hosts = "".join(f"  - {{name: {name}}}\n" for name in names)
    (folder / "config.yaml").write_text(f"mode: live\ndatabase: sqlite:///year.db\nhosts:\n{hosts}")


def time_command(folder, arguments):
    command = [sys.executable, "-m", "powerd", "--config", "config.yaml", *arguments.split()]
    runs = []
    for _ in range(3):
        used, began = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        runs.append((sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used, time.perf_counter() - began))
    print(f"{arguments:42} {min(cpu for cpu, _ in runs):.2f} s CPU  {min(wall for _, wall in runs):.2f} s")


def time_saves(label, hosts, ticks, *, durable):
    names, cpu, wall = host_names(hosts), 0.0, 0.0
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(open_for_daemon(f"sqlite:///{folder}/ticks.db", "live", durable=durable)) as store,
    ):
        for moment in range(0, ticks * STEP, STEP):
            record, past = present(names, moment), history(names, moment, moment + STEP)
            record.samples, record.supply, record.events = past.samples, past.supply, past.events
            record.energy = [part._replace(time=moment // HOUR * HOUR) for part in past.energy]
            cpu, wall = cpu - time.process_time(), wall - time.perf_counter()
            store.requests()
            store.reservations(moment)
            store.save({"default": record}, ())
            cpu, wall = cpu + time.process_time(), wall + time.perf_counter()
    print(f"{label:42} {1000 * cpu / ticks:.1f} ms CPU  {1000 * wall / ticks:.1f} ms")


def main(folder):
    time_saves("a tick: 1,000 hosts, 20,000 VMs, all new", 1000, 10, durable=True)
    time_saves("a tick: 12 hosts, not durable", 12, 2500, durable=False)
    if not (folder / "config.yaml").exists():
        build(folder)
    print(f"a year for 200 hosts: {(folder / 'year.db').stat().st_size / 2**20:.0f} MiB")
    for arguments in (
        "status",
        "status --json",
        "explain",
        "explain kvm100",
        "explain vm100",
        "explain kvm100 --at 200d",
        "report",
        "report --since 365d",
        "report --since 90d --html report.html",
        "report --since 365d --html report.html",
    ):
        time_command(folder, arguments)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch).absolute())
