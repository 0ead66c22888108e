"""`ssh` and `virsh` are stand-ins here, and packets go to loopback."""

import socket

import pytest

from powerd.errors import PowerError
from tests.power.rigs import MAC, gateway, script

WOL = {"driver": "wol", "mac": MAC, "address": "127.0.0.1"}


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(name, then=""):
        script(tmp_path / name, f'printf "%s\\n" "$@" >>{tmp_path}/seen; {then}')
        return lambda: (tmp_path / "seen").read_text().splitlines()

    return install


@pytest.mark.parametrize("mac", [MAC, "52-54-00-12-34-56", "5254.0012.3456", "525400123456"])
def test_the_magic_packet_is_six_ff_and_sixteen_macs(mac):
    with socket.socket(type=socket.SOCK_DGRAM) as card:
        card.bind(("127.0.0.1", 0))
        gateway(WOL | {"mac": mac, "port": card.getsockname()[1]}).power_on()
        assert card.recv(200) == b"\xff" * 6 + b"\x52\x54\x00\x12\x34\x56" * 16


@pytest.mark.parametrize(
    ("uri", "power", "ending"),
    [
        (None, {}, ["--", "kvm1", "sudo -n systemctl poweroff"]),
        ("qemu+tls://a.invalid/system", {"sleep": "suspend"}, ["--", "a.invalid", "sudo -n systemctl suspend"]),
        (
            "qemu+ssh://root@a.invalid:2222/system?keyfile=/k",
            {},
            ["-i", "/k", "--", "ssh://root@a.invalid:2222", "systemctl poweroff"],
        ),
        (None, {"ssh": "me@b.invalid", "ssh_command": ["nap", "a b; c"]}, ["--", "me@b.invalid", "nap 'a b; c'"]),
    ],
)
def test_ssh_logs_in_as_libvirt_does_and_never_prompts(stand_in, uri, power, ending):
    seen = stand_in("ssh")
    gateway(WOL | power, uri=uri).shut_down()
    assert seen()[-len(ending) :] == ending
    assert "-oBatchMode=yes" in seen()


def test_a_connection_that_drops_as_the_host_goes_down_is_a_success(stand_in):
    seen = stand_in("ssh", "echo 'Connection to kvm1 closed by remote host.' >&2; exit 255")
    gateway(WOL).shut_down()
    assert seen().count("kvm1") == 1


@pytest.mark.parametrize(
    "said",
    [
        "sudo: a password is required",
        "kex_exchange_identification: Connection closed by remote host",
        "Interactive authentication required.\nFailed to open initctl fifo\nFailed to talk to init daemon.",
    ],
)
def test_a_refusal_is_passed_on(stand_in, said):
    stand_in("ssh", f"echo '{said}' >&2; exit 255")
    with pytest.raises(PowerError, match=said.splitlines()[0]):
        gateway(WOL).shut_down()


def test_libvirt_suspends_the_host_of_the_uri_and_no_other(stand_in):
    seen = stand_in("virsh")
    with pytest.raises(PowerError, match="needs a uri"):
        gateway(WOL | {"via": "libvirt"}).shut_down()
    gateway(WOL | {"via": "libvirt"}, uri="test:///default").shut_down()
    assert seen() == ["--connect=test:///default", "nodesuspend", "mem", "82800"]
