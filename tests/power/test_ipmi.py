import os
import socket
import sys
from contextlib import contextmanager
from itertools import count
from select import select
from threading import Thread

import pytest

from powerd.cluster.states import Power
from powerd.errors import PowerError
from powerd.power.errors import LoginError, TransientError, UnsupportedError
from tests.power.rigs import PASSWORD, UUID, free_port, gateway, ipmi_rig, need, script, serving, udp_is_bound

pytestmark = pytest.mark.lab

NO_SESSION = "Error: Unable to establish IPMI v2 / RMCP+ session"
NO_LEVEL = "Set Session Privilege Level to OPERATOR failed"
_METERED_BMC = """
import pathlib, struct, sys
from pyghmi.ipmi.bmc import Bmc
class Metered(Bmc):
    def get_power_state(self):
        return "on"
    def handle_raw_request(self, request, session):
        if (request["netfn"], request["command"]) != (0x2C, 2):
            return super().handle_raw_request(request, session)
        watts, state = map(int, pathlib.Path(sys.argv[3]).read_text().split())
        session.send_ipmi_response(data=list(struct.pack("<B4HIIB", 0xDC, watts, 90, 300, 170, 0, 1000, state)))
Metered({"admin": sys.argv[2]}, port=int(sys.argv[1]), address="127.0.0.1").listen()
"""


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with ipmi_rig(tmp_path_factory.mktemp("ipmi")) as rig:
        yield rig


def test_a_bmc_without_cipher_17_is_reached_with_3(rig):
    assert gateway(rig.power | {"cipher": None}).status() is Power.ON


def test_a_cipher_that_was_chosen_is_not_replaced(rig):
    with pytest.raises(PowerError, match="refused cipher suite 17"):
        gateway(rig.power | {"cipher": 17}).status()


def test_an_unknown_user_is_a_login_error(rig):
    with pytest.raises(LoginError):
        gateway(rig.power | {"username": "nobody"}).status()


@pytest.mark.parametrize(
    ("said", "kind", "advice"),
    [
        (f"RAKP 2 message indicates an error : unauthorized role requested\n{NO_SESSION}", PowerError, "as operator"),
        (
            f"Error in open session response message : insufficient resources for session\n{NO_SESSION}",
            TransientError,
            "free",
        ),
        ("Unable to get Chassis Power Status", TransientError, "does not answer"),
        ("Get Chassis Power Status failed: Node busy", TransientError, "Node busy"),
        ("Get Chassis Power Status failed: Insufficient privilege level", UnsupportedError, "administrator"),
        ("Get Chassis Power Status failed: Device firmware in update mode", TransientError, "update mode"),
        (
            "Invalid completion code received: Node busy\nGet Chassis Power Status failed: Invalid command",
            UnsupportedError,
            "Invalid command",
        ),
        (f"{NO_LEVEL}\n{NO_SESSION}", TransientError, "Privilege Level to OPERATOR failed"),
        (f"{NO_LEVEL}: Unknown (0x81)\n{NO_SESSION}", PowerError, "raise its privilege"),
        (
            f"no response from RAKP 1 message\n{NO_LEVEL}: Insufficient privilege level\n{NO_SESSION}",
            TransientError,
            "RAKP 1",
        ),
        (f"RAKP 2 message indicates an error : inactive session ID\n{NO_SESSION}", TransientError, "inactive"),
        (f"Timeout in open session response message.\n{NO_SESSION}", TransientError, "complete the login: Timeout"),
        (f"Get Auth Capabilities error: Invalid command\n{NO_SESSION}", TransientError, "login: Get Auth"),
        (f"Get Auth Capabilities error\n{NO_SESSION}", TransientError, "does not answer"),
        (f"Unsupported cipher suite ID : 3\n{NO_SESSION}", PowerError, "cipher suite 3"),
        (f"Username is too long (> 16 bytes)\n{NO_SESSION}", PowerError, "too long"),
    ],
)
@pytest.mark.parametrize("closing", ["", "Close Session command failed", "Close Session command failed: Timeout"])
def test_ipmitools_complaints_are_told_apart(rig, tmp_path, monkeypatch, said, kind, advice, closing):
    script(tmp_path / "ipmitool", f"echo '{said}\n{closing}' >&2; exit 1")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(PowerError, match=advice) as error:
        gateway(rig.power).status()
    kinds = (LoginError, TransientError, UnsupportedError, PowerError)
    assert next(known for known in kinds if isinstance(error.value, known)) is kind


@pytest.mark.parametrize(
    "complaint",
    [
        "Error in open session response message : no matching cipher suite",
        "Error in open session response message : insufficient resources for session",
        "Error in open session response message : invalid role",
        "Error in open session response message : illegal parameter",
        "Authentication algorithm 0x01 is not what we requested 0x03",
        "Unsupported cipher suite ID : 17",
        "Timeout in open session response message.",
    ],
)
def test_suite_3_is_tried_however_the_bmc_refuses_17(rig, tmp_path, monkeypatch, complaint):
    refuse = f"echo '{complaint}\n{NO_SESSION}' >&2; exit 1"
    script(tmp_path / "ipmitool", f'case "$*" in *"-C 17"*) {refuse};; esac; echo Chassis Power is on')
    monkeypatch.setenv("PATH", str(tmp_path))
    switch = gateway(rig.power | {"cipher": None})
    assert switch.status() is Power.ON
    script(tmp_path / "ipmitool", f'case "$*" in *"-C 17"*) {refuse};; esac; echo "Node busy\n{NO_SESSION}"; exit 1')
    with pytest.raises(TransientError, match="Node busy"):
        switch.status()


@contextmanager
def losing_a_reply(bmc_port, lost):
    """The port of a relay to the BMC."""

    def relay():
        replies = count(1)
        while True:
            if near in select([near, far], [], [])[0]:
                packet, client = near.recvfrom(2000)
                if not packet:
                    return
                far.send(packet)
            elif (packet := far.recv(2000)) and next(replies) != lost:
                near.sendto(packet, client)

    with socket.socket(type=socket.SOCK_DGRAM) as near, socket.socket(type=socket.SOCK_DGRAM) as far:
        near.bind(("127.0.0.1", 0))
        far.connect(("127.0.0.1", bmc_port))
        (thread := Thread(target=relay, daemon=True)).start()
        yield near.getsockname()[1]
        near.sendto(b"", near.getsockname())
        thread.join()


@pytest.mark.parametrize("lost", [1, 5], ids=["capabilities", "privilege"])
def test_one_lost_reply_does_not_end_a_call(rig, lost):
    with losing_a_reply(rig.power["port"], lost) as port:
        assert gateway(rig.power | {"port": port, "timeout": 1}).status() is Power.ON


@pytest.mark.parametrize(
    ("call", "failure", "times"),
    [
        ("power_on", "echo 'Set Chassis Power Control to Up/On failed: Command not supported in present state'", 5),
        ("power_on", "echo 'lanplus.c:2191: Assertion failed.'; kill -KILL $$", 2),
        ("watts", "echo '    Unable to get DCMI information'", 2),
    ],
)
def test_a_failure_that_passes_is_outlasted(rig, tmp_path, monkeypatch, call, failure, times):
    tries = tmp_path / "tries"
    body = f"""case "$*" in *status) echo Chassis Power is off; exit;; esac
        echo >>{tries}; [ $(wc -l <{tries}) -gt {times} ] || {{ {failure}; exit 1; }} >&2"""
    script(tmp_path / "ipmitool", body)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    getattr(gateway(rig.power), call)()
    assert tries.read_text().count("\n") == times + 1


def test_a_bmc_that_will_not_tell_its_uuid_is_still_of_use(rig, tmp_path, monkeypatch):
    said = "Unable to send RAW command (channel=0x0 netfn=0x6 lun=0x0 cmd=0x37 rsp=0xff): Unspecified error"
    script(tmp_path / "ipmitool", f"echo '{said}' >&2; exit 1")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert gateway(rig.power).system_uuids() == frozenset()


def test_the_system_uuid_is_among_those_read(rig):
    assert UUID in gateway(rig.power, read_only=True).system_uuids()


def test_another_password_in_the_environment_does_not_win(rig, monkeypatch):
    monkeypatch.setenv("IPMITOOL_PASSWORD", "other")
    assert gateway(rig.power).status() is Power.ON


def test_the_password_is_not_on_the_command_line(rig, tmp_path, monkeypatch):
    script(tmp_path / "ipmitool", f'echo "$@" >{tmp_path}/seen; echo Chassis Power is off')
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert gateway(rig.power).status() is Power.OFF
    assert PASSWORD not in (tmp_path / "seen").read_text()


def test_a_missing_password_or_program_is_named(rig, monkeypatch):
    with pytest.raises(PowerError, match="needs a password"):
        gateway(rig.power | {"password_file": None}).status()
    monkeypatch.setenv("PATH", "")
    with pytest.raises(PowerError, match="ipmitool is not installed"):
        gateway(rig.power).status()


def test_dcmi_readings_count_only_while_the_meter_works(rig, tmp_path):
    need("ipmitool")
    pytest.importorskip("pyghmi")
    port, meter = free_port(socket.SOCK_DGRAM), tmp_path / "meter"
    with serving(sys.executable, "-c", _METERED_BMC, port, PASSWORD, meter, ready=lambda: udp_is_bound(port)):
        switch = gateway(rig.power | {"port": port, "cipher": None})
        for reading, expected in {"180 64": 180, "180 0": None, "0 64": None, "215 64": 215}.items():
            meter.write_text(reading)
            assert switch.watts() == expected
