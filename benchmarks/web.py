"""Times the HTTP interface on a week of history for 20 hosts, and on a year for 200.

python benchmarks/web.py [FOLDER]      shares the year's database with commands.py, if given the same FOLDER
"""

import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import httpx
from commands import DAY, HOUR, build, history, host_names, present

from powerd.settings.loading import load_settings
from powerd.store.database import open_for_daemon
from powerd.web.server import serving

PATHS = (
    "",
    "?since=30d",
    "?since=365d",
    "?since=365d&show=problems",
    "?since=365d&show=all&limit=5000",
    "explain?name=kvm010",
    "metrics",
    "healthz",
    "api/v1/status",
    "api/v1/series?since=365d",
    "api/v1/report?since=365d",
    "api/v1/events?kind=failure,noticed",
    "api/v1/events?host=kvm010&kind=failure",
)


def time_paths(label, settings):
    print(label)
    with serving(settings) as url, httpx.Client(base_url=url, timeout=60, trust_env=False) as web:
        for path in PATHS:
            runs = []
            for _ in range(3):
                used, began = time.process_time(), time.perf_counter()
                size = len(web.get(path).raise_for_status().content)
                runs.append((time.process_time() - used, time.perf_counter() - began))
            cpu, wall = map(min, zip(*runs, strict=True))
            print(f"  /{path:40} {cpu:.2f} s CPU  {wall:.2f} s  {size / 1024:6,.0f} KiB")


def week(folder):
    names, end, url = host_names(20), int(time.time()) // HOUR * HOUR, f"sqlite:///{folder}/week.db"
    with closing(open_for_daemon(url, "live", durable=False)) as store:
        for record in (history(names, end - 7 * DAY, end), present(names, time.time())):
            store.save({"default": record}, ())
    (folder / "config.yaml").write_text(f"mode: live\ndatabase: {url}\nhosts: [{{name: 'kvm[000-019]'}}]\n")


def main(scratch, folder):
    week(scratch)
    if not (folder / "config.yaml").exists():
        folder.mkdir(exist_ok=True)
        build(folder)
    for label, place in (("a week for 20 hosts", scratch), ("a year for 200 hosts", folder)):
        settings = load_settings(place / "config.yaml", ["http.port=0"])
        with closing(open_for_daemon(settings.database, "live", durable=False)) as store:
            store.save({"default": present(tuple(host.name for host in settings.hosts), time.time())}, ())
            time_paths(label, settings)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), Path(sys.argv[1] if len(sys.argv) > 1 else f"{temporary}/year").absolute())
