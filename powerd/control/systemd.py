"""Tells systemd how the daemon is doing."""

import os
import socket
from contextlib import suppress


def notify(*assignments: str) -> None:
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.settimeout(1)
        sender.sendto("\n".join(assignments).encode(), "\0" + address[1:] if address.startswith("@") else address)


def fit_watchdog(interval: float) -> None:
    """The watchdog hears only of completed ticks, so it must allow for a long interval."""
    allowed, needed = int(os.environ.get("WATCHDOG_USEC", 0)), int(3 * interval * 1e6)
    if allowed:
        notify(f"WATCHDOG_USEC={max(allowed, needed)}")
