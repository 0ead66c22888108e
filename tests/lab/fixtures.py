"""The `lab` fixture: three real libvirt hosts, each behind a BMC. Import it into a test module to use it."""

import atexit
import os
import random
import select
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from tests.lab.daemon import Daemon

HERE = Path(__file__).parent
HOSTS = ("host1", "host2", "host3")
PROGRAMS = ("libvirtd", "virsh", "qemu-system-x86_64", "qemu-img", "ipmi_sim", "ipmitool", "ip", "ss", "pgrep")
PASSWORD = {"LAB_PASSWORD": "labpass"}
_STATE = ("etc/qemu", "etc/storage", "etc/secrets", "var/lib/libvirt/qemu")


class Lab:
    script_path = HERE / "lab.sh"

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="powerd-lab-", dir="/tmp"))  # short, as it holds sockets
        self._claim, first_port = _claim_ports()
        atexit.register(self.script, "down")
        rows = [line.split() for line in self.script("up", len(HOSTS), LAB_PORT=str(first_port)).splitlines()]
        self.uris = {row[0]: row[1] for row in rows}
        self.ports = {row[0]: int(row[3]) for row in rows}
        self.environment = {**os.environ, **PASSWORD, "OPENBLAS_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
        self.scratch = self.folder
        self._daemons = []
        self._used = False

    def script(self, command, *arguments, **environment):
        return _run(["bash", self.script_path, command, self.folder, *arguments], env={**os.environ, **environment})

    def virsh(self, host, *arguments, stdin=None):
        return _run(["virsh", "-q", "-c", self.uris[host], *arguments], input=stdin)

    def guest(self, host, name, load="idle", mib=32):
        """Defines and starts a guest whose load is `idle`, `busy` or `dirty`."""
        self.script("guest", host, name, load, mib)

    def define(self, host, name, devices="", extra="", start=True, transient=False):
        """A guest with no disk but those in `devices`. `extra` is more XML for the domain."""
        xml = (
            f"<domain type='qemu'><name>{name}</name><memory unit='MiB'>32</memory><vcpu>1</vcpu>{extra}"
            "<os><type arch='x86_64' machine='pc'>hvm</type></os>"
            f"<devices><controller type='usb' model='none'/>{devices}</devices></domain>"
        )
        self.virsh(host, "create" if transient else "define", "/dev/stdin", stdin=xml)
        if start and not transient:
            self.virsh(host, "start", name)

    def guests(self, host):
        """The state of each guest by name. Empty if the host is off; hangs if it is frozen."""
        try:
            rows = [line.split(None, 2) for line in self.virsh(host, "list", "--all").splitlines()]
        except AssertionError:
            return {}
        return {name: state for _, name, state in filter(None, rows)}

    def where(self, name):
        """The guest's state on each host that lists it, as in {"host1": "running"}."""
        return {host: state for host in HOSTS if (state := self.guests(host).get(name))}

    def uuid(self, host):
        return ElementTree.fromstring(self.virsh(host, "capabilities")).findtext("host/uuid")

    def power_log(self):
        """What the BMCs were told, as (host, command): `power 1`, `power 0`, `shutdown 1` or `reset 1`."""
        path = self.folder / "power.log"
        return [tuple(line.split(None, 2)[1:]) for line in path.read_text().splitlines()] if path.exists() else []

    def is_on(self, host):
        return self.script("_chassis", host, "get", "power").strip() == "power:1"

    def hosts_on(self):
        return [host for host in HOSTS if self.is_on(host)]

    def switch(self, host, on):
        """By hand, past the BMC and its log. After switching on, waits for libvirt."""
        self.script("power", host, "on" if on else "off")
        if on:
            self.wait_for(host)

    def wait_for(self, host):
        self.script("ready", host)

    def delays(self, boot=0, halt=0):
        """Seconds that each later power-on and soft power-off takes."""
        (self.folder / "boot_s").write_text(f"{boot}\n")
        (self.folder / "halt_s").write_text(f"{halt}\n")

    def freeze(self, host):
        os.kill(int(self.script("pid", host)), signal.SIGSTOP)

    def thaw(self, host):
        os.kill(int(self.script("pid", host)), signal.SIGCONT)

    def kill_libvirtd(self, host):
        """The host stays on, and its guests run on."""
        os.kill(int(self.script("pid", host)), signal.SIGKILL)

    def kill_guest(self, host, name):
        """As if its QEMU had crashed."""
        found = _run(["pgrep", "--ns", self.script("pid", host).strip(), "--nslist", "pid", "-f", f"guest={name},"])
        os.kill(int(found), signal.SIGKILL)

    def kill_bmc(self, host):
        """Returns once it is gone, so that it can be started again."""
        process = os.pidfd_open(int((self.folder / host / "bmc.pid").read_text()))
        signal.pidfd_send_signal(process, signal.SIGKILL)
        select.select([process], [], [], 10)
        os.close(process)

    def start_bmc(self, host):
        self.script("bmc", host)

    def config(self, changes=None, name="config.yaml"):
        """Writes the lab's configuration. `changes` has dotted keys, such as `hosts.host2.power.port`."""
        text = (HERE / "config.yaml").read_text().replace("@DIR@", str(self.scratch))
        for number, host in enumerate(HOSTS, 1):
            text = text.replace(f"@URI{number}@", self.uris[host]).replace(f"@PORT{number}@", str(self.ports[host]))
        if changes:
            tree = yaml.safe_load(text)
            for key, value in changes.items():
                *parents, last = key.split(".")
                node = tree
                for part in parents:
                    node = node[HOSTS.index(part)] if isinstance(node, list) else node.setdefault(part, {})
                node[last] = value
            text = yaml.safe_dump(tree)
        path = self.scratch / name
        path.write_text(text)
        return path

    def settings(self, changes=None):
        from powerd.settings.loading import load_settings

        return load_settings(self.config(changes), [])

    def run(self, changes=None, *arguments, environment=None):
        """Starts `powerd run`. It is killed when the test ends."""
        log = self.scratch / f"powerd-{len(self._daemons)}.log"
        self._daemons.append(Daemon(self.config(changes), arguments, self.environment | (environment or {}), log))
        return self._daemons[-1]

    def begin(self, scratch):
        self.scratch = scratch
        if self._used:
            for host in HOSTS:
                self.start_bmc(host)
                self.script("power", host, "on")
            for host in HOSTS:
                self.wait_for(host)
        self._used = True

    def end(self):
        """Leaves every host off and blank, which is far quicker than a new lab."""
        while self._daemons:
            self._daemons.pop().kill()
        self.delays()
        for host in HOSTS:
            self.switch(host, on=False)
            for state in _STATE:
                shutil.rmtree(self.folder / host / state, ignore_errors=True)
        (self.folder / "power.log").unlink(missing_ok=True)


def _run(command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=180, **options)
    assert done.returncode == 0, f"{command}: {done.stderr}"
    return done.stdout


def _claim_ports():
    """Ten ports that no other lab will try while this process lives. They lie below the kernel's own choices."""
    while True:
        first = random.SystemRandom().randrange(20000, 30000, 10)
        claim = socket.socket(socket.AF_UNIX)
        with suppress(OSError):
            claim.bind(f"\0powerd-lab-{first}")
            return claim, first
        claim.close()


@cache
def _the_lab():
    if os.geteuid() != 0:
        pytest.skip("the lab needs root")
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        pytest.skip(f"the lab needs {', '.join(missing)}")
    if not find_spec("libvirt"):
        pytest.skip("the lab needs libvirt-python")
    if subprocess.run(["unshare", "--pid", "--net", "--mount", "--fork", "true"], capture_output=True).returncode:
        pytest.skip("the lab needs to make namespaces")
    return Lab()


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """All hosts are on and empty, and the power log is empty."""
    cluster = _the_lab()
    monkeypatch.setenv("LAB_PASSWORD", PASSWORD["LAB_PASSWORD"])
    cluster.begin(tmp_path)
    yield cluster
    cluster.end()
