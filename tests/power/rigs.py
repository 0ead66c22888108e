"""For each driver, a machine to switch. Every server listens on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from threading import Thread

import pytest

from powerd.power.gateway import connect
from powerd.settings.hosts import HostSettings
from tests.lab.waiting import wait_until

PASSWORD = "s3cret;pa&ss"
UUID = "27946b59-9e44-4fa7-8e91-f3527a1ef094"
MAC = "52:54:00:12:34:56"


def host_with(power, **keys):
    return HostSettings(**{"name": "kvm1", "boot_time": 1, "power": power} | keys)


def gateway(power, read_only=False, **keys):
    return connect(host_with(power, **keys), read_only=read_only)


def free_port(kind):
    with socket.socket(type=kind) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}")


@contextmanager
def serving(*command, ready):
    process = subprocess.Popen(
        list(map(str, command)), stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        wait_until(lambda: process.poll() is not None or ready())
        assert process.poll() is None, f"{command[0]} did not start"
        yield process
    finally:
        process.kill()
        process.wait()


def udp_is_bound(port):
    return f"0100007F:{port:04X}" in Path("/proc/net/udp").read_text()


@dataclass
class Rig:
    """The machine is a file that holds `on` or `off`, beside a log of what it was told."""

    folder: Path
    power: dict = field(default_factory=dict)
    unreachable: dict = field(default_factory=dict)
    """What to change in `power` so that nothing answers."""
    tells = True

    def __post_init__(self):
        (self.folder / "password").write_text(PASSWORD + "\n")
        self.login = {"username": "admin", "password_file": self.folder / "password"}
        self.machine = script(
            self.folder / "machine",
            f'cd {self.folder}; echo "$1" >>log; if [ "$1" = on ]; then echo on; else echo off; fi >new; mv new state',
        )
        self.begin("on")

    def begin(self, state):
        (self.folder / "state").write_text(state + "\n")
        (self.folder / "log").write_text("")

    def state(self):
        return (self.folder / "state").read_text().strip()

    def told(self):
        return (self.folder / "log").read_text().split()


@contextmanager
def ipmi_rig(folder):
    need("ipmi_sim", "ipmitool")
    rig, port = Rig(folder), free_port(socket.SOCK_DGRAM)
    chassis = script(
        folder / "chassis",
        f"""case "$*" in
        "get power") if grep -q on {folder}/state; then echo power:1; else echo power:0; fi ;;
        "set power 1") {rig.machine} on ;;
        "set power 0") {rig.machine} cut ;;
        "set shutdown 1") {rig.machine} shutdown ;;
        esac""",
    )
    (folder / "lan.conf").write_text(
        f'name "bmc"\nset_working_mc 0x20\nstartlan 1\naddr 127.0.0.1 {port}\npriv_limit admin\n'
        f'allowed_auths_admin md5\nguid {UUID.replace("-", "")}\nendlan\nchassis_control "{chassis}"\n'
        f'user 2 true "admin" "{PASSWORD}" operator 10 md5\n'
    )
    (folder / "bmc.emu").write_text(
        "mc_setbmc 0x20\nmc_add 0x20 0 no-device-sdrs 0x23 9 8 0x9f 0x1291 0xf02\nmc_enable 0x20\n"
    )
    rig.power = {"driver": "ipmi", "address": "127.0.0.1", "port": port, "cipher": 3, **rig.login}
    command = ["ipmi_sim", "-n", "-c", folder / "lan.conf", "-f", folder / "bmc.emu", "-s", folder]
    with serving(*command, ready=lambda: udp_is_bound(port)), socket.socket(type=socket.SOCK_DGRAM) as silent:
        silent.bind(("127.0.0.1", 0))
        rig.unreachable = {"port": silent.getsockname()[1], "timeout": 1}
        yield rig


# The emulator's own machine changes state up to 11 s late, so it gets the rig's instead.
_SUSHY = """
import pathlib, subprocess, sys
from sushy_tools.emulator import main
from sushy_tools.emulator.resources.systems.fakedriver import FakeDriver
folder = pathlib.Path(sys.argv.pop(1))
verbs = {"On": "on", "GracefulShutdown": "shutdown", "ForceOff": "cut"}
FakeDriver.get_power_state = lambda self, identity: (folder / "state").read_text().strip().title()
FakeDriver.set_power_state = lambda self, identity, reset: subprocess.run([folder / "machine", verbs[reset]])
main.main()
"""


@contextmanager
def redfish_rig(folder):
    need("openssl")
    pytest.importorskip("sushy_tools")
    import bcrypt

    rig, port = Rig(folder), free_port(socket.SOCK_STREAM)
    certificate, key = folder / "cert.pem", folder / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=bmc -addext"
    arguments = [*request.split(), "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(arguments, check=True, capture_output=True)
    (folder / "users").write_text(f"admin:{bcrypt.hashpw(PASSWORD.encode(), bcrypt.gensalt(4)).decode()}\n")
    systems = [{"uuid": UUID, "name": "kvm1", "power_state": "On", "nics": []}]
    options = {"AUTH_FILE": str(folder / "users"), "STATE_DIR": str(folder / "sushy"), "FAKE_SYSTEMS": systems}
    (folder / "conf").write_text("".join(f"SUSHY_EMULATOR_{k} = {json.dumps(v)}\n" for k, v in options.items()))
    rig.power = {"driver": "redfish", "address": "127.0.0.1", "port": port, "ca_file": certificate, **rig.login}
    command = [
        sys.executable,
        "-c",
        _SUSHY,
        folder,
        "--fake",
        "-i",
        "127.0.0.1",
        "-p",
        port,
        "--config",
        folder / "conf",
    ]

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    tls = ["--ssl-certificate", certificate, "--ssl-key", key]
    with serving(*command, *tls, ready=listens), socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        rig.unreachable = {"port": closed.getsockname()[1]}
        yield rig


@contextmanager
def wol_rig(folder):
    """`ssh` is a stand-in on the PATH, so no shutdown can reach a real machine."""
    rig = Rig(folder)
    rig.tells = False
    script(
        folder / "ssh",
        f'case "$*" in *unplugged*) echo "No route to host" >&2; exit 255;; esac; {rig.machine} shutdown',
    )
    magic = bytes.fromhex("ff" * 6 + MAC.replace(":", "") * 16)

    def network_card():
        while packet := card.recv(200):
            if packet == magic and rig.state() == "off":
                subprocess.run([rig.machine, "on"])

    with socket.socket(type=socket.SOCK_DGRAM) as card, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
        card.bind(("127.0.0.1", 0))
        listener = Thread(target=network_card, daemon=True)
        listener.start()
        rig.power = {"driver": "wol", "mac": MAC, "address": "127.0.0.1", "port": card.getsockname()[1]}
        rig.unreachable = {"ssh": "unplugged.invalid"}
        yield rig
        card.sendto(b"", card.getsockname())
        listener.join()


@contextmanager
def command_rig(folder):
    rig = Rig(folder)
    pdu = script(
        folder / "pdu",
        f"""[ "$POWERD_PASSWORD" = '{PASSWORD}' ] || {{ echo "bad login: $POWERD_PASSWORD" >&2; exit 1; }}
        if [ "$1" = status ]; then cat {folder}/state; else {rig.machine} "$1"; fi""",
    )
    verbs = {"on": "on", "shutdown": "shutdown", "off": "cut", "status": "status"}
    rig.power = {"driver": "command", "password_file": folder / "password"} | {k: [pdu, v] for k, v in verbs.items()}
    rig.unreachable = {"status": ["sleep", "60"], "timeout": 0.1}
    yield rig


RIGS = {"ipmi": ipmi_rig, "redfish": redfish_rig, "wol": wol_rig, "command": command_rig}
