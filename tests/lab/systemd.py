"""powerd installed as docs/service.md says, under a real systemd in namespaces of its own."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.lab.waiting import wait_until

PROJECT = Path(__file__).parents[2]
UNITS = ("powerd.service", "powerd-rescue.service")
HOME = "/var/lib/powerd"

# Stands in for a virtual environment, as the real one may lie where the service cannot look.
PYTHON = f"""\
#!/bin/sh
export PYTHONHOME=/opt/python LD_LIBRARY_PATH=/opt/python/lib PYTHONPATH=/opt/source:/opt/packages:{HOME}
exec /opt/python/bin/python{sysconfig.get_python_version()} "$@"
"""
# The stock units would act on the real machine, so nothing may depend on them. There is no journal either.
APART = "[Unit]\nDefaultDependencies=no\n[Service]\nStandardOutput=append:/run/%N.log\n"


def install(stage):
    """Lays out /opt, /etc and the units under `stage`."""
    for folder in ("units", "etc/powerd", "etc/credstore", "opt/python", "opt/packages", "opt/powerd/bin"):
        (stage / folder).mkdir(parents=True)
    (stage / "etc/credstore").chmod(0o700)
    shutil.copytree(PROJECT / "powerd", stage / "opt/source/powerd")
    shutil.copytree(PROJECT / "migrations", stage / "opt/source/powerd/migrations")
    for name, text in (("python", PYTHON), ("powerd", '#!/bin/sh\nexec /opt/powerd/bin/python -m powerd "$@"\n')):
        (stage / "opt/powerd/bin" / name).write_text(text)
        (stage / "opt/powerd/bin" / name).chmod(0o755)
    for name in ("passwd", "group"):
        shutil.copy(f"/etc/{name}", stage / "etc")
    subprocess.run(["systemd-sysusers", f"--root={stage}", PROJECT / "systemd/powerd.sysusers"], check=True)
    (stage / "units/lab.target").write_text("[Unit]\nDefaultDependencies=no\n")
    for unit in UNITS:
        shutil.copy(PROJECT / "systemd" / unit, stage / "units")
        (stage / f"units/{unit}.d").mkdir()
        (stage / f"units/{unit}.d/apart.conf").write_text(APART)


class Machine:
    def __init__(self, pid):
        self._pid = pid

    def run(self, *command, status=0):
        """As root, inside the namespaces."""
        entered = ["nsenter", "-t", str(self._pid), "-a", *map(str, command)]
        done = subprocess.run(entered, capture_output=True, text=True, timeout=120)
        assert status in (None, done.returncode), f"{command}: {done.stdout}{done.stderr}{self.log()}"
        return done.stdout.strip()

    def path(self, inside):
        return Path(f"/proc/{self._pid}/root{inside}")

    def log(self, unit="powerd"):
        path = self.path(f"/run/{unit}.log")
        return path.read_text() if path.exists() else ""

    def show(self, name, unit="powerd"):
        return self.run("systemctl", "show", "--value", "-p", name, unit)

    def wait_until(self, condition):
        return wait_until(condition, 90, lambda: self.log() + self.log("powerd-rescue"))


@contextmanager
def booted(stage):
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    roots = [fields[1] for fields in mounts if fields[2] == "cgroup2" and os.access(fields[1], os.W_OK)]
    if not roots:
        pytest.skip("systemd needs a cgroup2 mount that can be written")
    cgroup = Path(roots[0], f"powerd-lab-{os.getpid()}")
    cgroup.mkdir()
    script, packages = Path(__file__).with_name("systemd.sh"), sysconfig.get_path("purelib")
    outer = subprocess.Popen(["unshare", "--mount", "sh", script, stage, cgroup, sys.base_prefix, packages])

    def init():
        assert outer.poll() is None, "systemd did not start"
        return subprocess.run(["pgrep", "-x", "-P", str(outer.pid), "systemd"], capture_output=True).stdout

    try:
        machine = Machine(int(wait_until(init)))
        wait_until(lambda: machine.run("systemctl", "is-active", "lab.target", status=None) == "active")
        # As on a real machine. Credentials are mounted from another namespace, and would not show otherwise.
        machine.run("mount", "--make-shared", "/run")
        yield machine
    finally:
        outer.send_signal(signal.SIGKILL)  # and so its child, and so all in that namespace
        outer.wait()
        wait_until(lambda: "populated 0" in (cgroup / "cgroup.events").read_text())
        for folder, _, _ in os.walk(cgroup, topdown=False):
            Path(folder).rmdir()
