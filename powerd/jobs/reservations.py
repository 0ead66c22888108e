"""Turns stored reservations into the bookings that apply at some time."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import tzinfo

from powerd.cluster.bookings import Booking
from powerd.cluster.records import Reservation
from powerd.settings.windows import Window


def bookings_between(
    reservations: Iterable[Reservation], start: float, end: float, zone: tzinfo
) -> tuple[Booking, ...]:
    """Every opening that overlaps `start` to `end`, earliest first. Each keeps its own times."""
    bookings = []
    for reservation in reservations:
        whole = reservation.booking
        if whole.end <= start or whole.start > end:
            continue
        if reservation.every is None:
            bookings.append(whole)
            continue
        for opens, closes in Window.parse(reservation.every).spans(max(start, whole.start), min(end, whole.end), zone):
            if opens < whole.end:
                bookings.append(replace(whole, start=max(opens, whole.start), end=min(closes, whole.end)))
    return tuple(sorted(bookings, key=lambda booking: booking.start))
