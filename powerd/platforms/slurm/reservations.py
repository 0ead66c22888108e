"""Slurm's advance reservations."""

import re
from collections.abc import Container, Iterable
from dataclasses import replace

from powerd.cluster.bookings import Booking
from powerd.platforms.slurm.commands import Slurm
from powerd.platforms.slurm.notation import host_list

_RESERVATION = re.compile(r"^ReservationName=(.*) StartTime=(\d+) EndTime=(\w+) .*? Nodes=(\S*) .*? Flags=(\S*)", re.M)


def read_reservations(slurm: Slurm, deadline: float) -> tuple[Booking, ...]:
    """Maintenance is the administrator's business, and wakes nothing. Slurm itself moves a recurring one on."""
    text = slurm.run(["scontrol", "--oneliner", "show", "reservation"], deadline)
    return tuple(
        Booking(
            f"reservation {name}", float(start), float(end if end.isdecimal() else "inf"), named_hosts=host_list(nodes)
        )
        for name, start, end, nodes, flags in _RESERVATION.findall(text)
        if nodes != "(null)" and "MAINT" not in flags.split(",")
    )


def within(bookings: Iterable[Booking], names: Container[str], now: float) -> tuple[Booking, ...]:
    """The parts that fall on these nodes, of the bookings that are open now or open within a day."""
    parts = (
        replace(booking, named_hosts=tuple(name for name in booking.named_hosts if name in names))
        for booking in bookings
        if booking.start - 86400 <= now < booking.end
    )
    return tuple(part for part in parts if part.named_hosts)
