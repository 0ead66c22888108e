"""Turns stored reservations into the bookings that apply at some time, and adds those up."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import tzinfo

import numpy as np

from powerd.cluster.bookings import Booking
from powerd.cluster.reasons import Reason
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


def peak(claims: Sequence[tuple[float, float, float, float, float]]) -> tuple[float, float, float]:
    """The most cores, memory and hosts that are claimed at once. A claim is its start, its end and those three."""
    if not claims:
        return 0.0, 0.0, 0.0
    table = np.array(claims, np.float64)
    # Ends come first, so claims that follow one another do not add up.
    order = np.argsort(np.concatenate([table[:, 1], table[:, 0]]), kind="stable")
    cores, mib, hosts = np.concatenate([-table[:, 2:], table[:, 2:]])[order].cumsum(axis=0).max(axis=0).tolist()
    return round(cores, 6), round(mib, 6), hosts


def amounts(cores: float, mib: float, hosts: int) -> Reason:
    """As in "16 cores and 64 GiB"."""
    sizes = (("{cores:n} core" + "s" * (cores != 1), cores), ("{mib:mib}", mib), ("{hosts:count whole host}", hosts))
    return Reason("amounts", " and ".join(words for words, size in sizes if size), cores=cores, mib=mib, hosts=hosts)
