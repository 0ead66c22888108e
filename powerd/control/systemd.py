"""Tells systemd how the daemon is doing."""

import os
import socket
from contextlib import suppress

from powerd.cluster.reasons import printable

# In characters. systemd drops a message of over 4096 bytes whole, along with its sign of life.
_LONGEST_STATUS = 900


def notify(*assignments: str) -> None:
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.settimeout(1)
        sender.sendto("\n".join(assignments).encode(), "\0" + address[1:] if address.startswith("@") else address)


def report_tick(status: str, interval: float) -> None:
    """The watchdog hears only of completed ticks, so it must allow for a long interval."""
    allowed, needed = int(os.environ.get("WATCHDOG_USEC", 0)), int(3 * interval * 1e6)
    patience = [f"WATCHDOG_USEC={max(allowed, needed)}"] if allowed else []
    notify("WATCHDOG=1", *patience, f"STATUS={printable(status)[:_LONGEST_STATUS]}")
