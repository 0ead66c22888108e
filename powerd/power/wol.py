"""Wake-on-LAN, for hosts without a BMC. They go to sleep through SSH or libvirt."""

import shlex
import socket
from typing import Literal, Self
from urllib.parse import parse_qs, urlsplit

from pydantic import Field, model_validator

from powerd.cluster.states import Power
from powerd.errors import PowerError
from powerd.power.errors import TransientError
from powerd.power.fields import Address, Arguments, BuiltInSettings, Mac, Port, endpoint
from powerd.power.programs import run_program
from powerd.settings.hosts import HostSettings
from powerd.settings.power import ShutdownPath
from powerd.settings.section import ConfigPath, Seconds

_COPIES = 3  # nothing acknowledges a packet
_SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=3", "ServerAliveCountMax=2")
_LIBVIRT_TARGETS = {"suspend": "mem", "hibernate": "disk"}


class WolSettings(BuiltInSettings):
    mac: Mac = Field(examples=["52:54:00:12:34:56"])
    """The MAC address of the network card that wakes the host."""

    address: Address = "255.255.255.255"
    """Where the magic packet goes. If this machine is on several networks, give the broadcast address of the host's."""

    port: Port = 9
    """Its UDP port."""

    via: Literal["ssh", "libvirt"] = "ssh"
    """How the host is told to sleep. `libvirt` uses its `uri`, and cannot power off."""

    sleep: Literal["poweroff", "suspend", "hibernate"] | None = None
    """How it sleeps. Unset: `poweroff` through SSH, `suspend` through libvirt."""

    ssh: str | None = Field(default=None, pattern=r"^\w[\w.@:/\[\]-]*$")
    """Where SSH logs in, such as `powerd@kvm1` or `ssh://powerd@kvm1:2222`. Unset: as in `uri`, or the host's name."""

    ssh_key: ConfigPath | None = None
    """The private key for that. Unset: the `keyfile` in `uri`, or SSH's own choice."""

    ssh_command: Arguments | None = None
    """What to run there. Unset: `sudo -n systemctl` and the value of `sleep`, without sudo for root."""

    suspend_for: Seconds = Field(default=23 * 3600, ge=60)
    """libvirt always sets the host's alarm clock, and many clocks reach only a day. The host wakes after this long."""

    timeout: Seconds = Field(default=30, gt=0, le=120)
    """How long SSH or libvirt may take."""

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.force_off:
            raise ValueError("Wake-on-LAN cannot cut the power; remove force_off")
        if self.via == "libvirt" and self.sleep == "poweroff":
            raise ValueError("libvirt cannot power a host off; use `sleep: suspend`, or `via: ssh`")
        return self

    @property
    def switch(self) -> str:
        return f"the MAC address {self.mac}"

    def shutdown_path(self, uri: str | None) -> ShutdownPath:
        return "uri" if uri and (self.via == "libvirt" or self._logs_in_at(uri)) else "separate"

    def _logs_in_at(self, uri: str) -> bool:
        """Another port, socket or transport program may be a tunnel to another machine."""
        own = urlsplit(uri)
        if not own.hostname or parse_qs(own.query).keys() & {"socket", "command"}:
            return False
        try:
            if own.port and "ssh" not in own.scheme:
                return False
            login = urlsplit("//" + self.ssh.removeprefix("ssh://")) if self.ssh else own
            return (login.hostname, login.port) == (own.hostname, own.port)
        except ValueError:
            return False


class WakeOnLan:
    settings_model = WolSettings

    def __init__(self, host: HostSettings) -> None:
        self._host, self._settings = host, WolSettings.of(host.power)

    def status(self) -> Power:
        return Power.UNKNOWN

    def power_on(self) -> None:
        settings = self._settings
        packet = b"\xff" * 6 + bytes.fromhex(settings.mac.replace(":", "")) * 16
        try:
            with socket.socket(
                socket.AF_INET6 if ":" in settings.address else socket.AF_INET, socket.SOCK_DGRAM
            ) as udp:
                udp.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
                for _ in range(_COPIES):
                    udp.sendto(packet, (settings.address, settings.port))
        except OSError as error:
            target = endpoint(settings.address, settings.port)
            raise TransientError(f"cannot send the magic packet to {target}: {error.strerror}") from None

    def shut_down(self) -> None:
        arguments = self._ssh() if self._settings.via == "ssh" else self._virsh()
        try:
            finished = run_program(arguments, self._settings.timeout, {"LC_ALL": "C"})
        except TransientError as error:  # it may be asleep by now, and a second try could only fail
            raise PowerError(str(error)) from None
        if finished.status and not finished.lost_its_host:
            raise PowerError(f"{arguments[0]} could not put {self._host.name} to sleep: {finished.last_words}")

    def cut_power(self) -> None:
        raise PowerError(f"Wake-on-LAN cannot cut the power of {self._host.name}")

    def watts(self) -> None:
        return None

    def _ssh(self) -> list[str]:
        settings, uri = self._settings, urlsplit(self._host.uri or "")
        over_ssh = "ssh" in uri.scheme and uri.netloc
        destination = settings.ssh or (f"ssh://{uri.netloc}" if over_ssh else uri.hostname or self._host.name)
        key = settings.ssh_key or parse_qs(uri.query).get("keyfile", [""])[0]
        sudo = () if destination.removeprefix("ssh://").startswith("root@") else ("sudo", "-n")
        command = settings.ssh_command or (*sudo, "systemctl", settings.sleep or "poweroff")
        options = [f"-o{option}" for option in _SSH_OPTIONS] + (["-i", str(key)] if key else [])
        return ["ssh", *options, "--", destination, shlex.join(command)]

    def _virsh(self) -> list[str]:
        if not self._host.uri:  # virsh would fall back on this very machine
            raise PowerError(f"{self._host.name} needs a uri to sleep through libvirt")
        target = _LIBVIRT_TARGETS[self._settings.sleep or "suspend"]
        return ["virsh", f"--connect={self._host.uri}", "nodesuspend", target, f"{self._settings.suspend_for:.0f}"]
