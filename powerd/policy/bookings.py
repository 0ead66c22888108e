"""The bookings that reservations give, added to what a strategy asks for early enough for hosts to be up."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import tzinfo
from functools import lru_cache
from math import ceil
from typing import NamedTuple

import numpy as np

from powerd.cluster.reasons import Reason
from powerd.cluster.records import Booking, Reservation
from powerd.cluster.situation import Situation
from powerd.policy.need import Need
from powerd.settings.windows import Window

_BOOT_MARGIN = 1.25


class _Claim(NamedTuple):
    """What one booking still needs."""

    start: float
    end: float
    cores: float
    memory_mib: float
    hosts: int


def with_bookings(need: Need, situation: Situation) -> Need:
    """`need` plus the most that is booked at any one moment from now until hosts could have booted."""
    if not situation.outlook.bookings:
        return need
    now, lead = situation.now, booking_lead(situation)
    wake_by = now + lead
    # A host that would be woken again before it has had its rest is better left on.
    keep_by = wake_by + situation.fleet.longest_shutdown + situation.settings.min_off
    near = [booking for booking in situation.outlook.bookings if booking.start <= keep_by and now < booking.end]
    unmet = [(label, claim) for label, claim in _claims(near, situation) if any(claim[2:])]
    if not unmet:
        return need
    labels, claims = zip(*unmet, strict=True)
    cores, mib, hosts = peak([claim for claim in claims if claim.start <= wake_by])
    keep_cores, keep_mib, keep_hosts = peak(claims)
    host_cores, host_mib = situation.typical_size

    def booked(why: Reason) -> Reason:
        return Reason(
            "booked",
            "{need}, plus {amounts} booked from {start:clock} for {labels:names}",
            need=why,
            amounts=amounts(keep_cores, keep_mib, round(keep_hosts)),
            start=claims[0].start,
            labels=list(dict.fromkeys(labels)),
        )

    return replace(
        need,
        cores=need.cores + cores,
        keep_cores=need.keep_cores + keep_cores + (keep_hosts - hosts) * host_cores,
        memory_mib=need.memory_mib + mib,
        keep_mib=need.keep_mib + keep_mib + (keep_hosts - hosts) * host_mib,
        empty_hosts=need.empty_hosts + round(hosts),
        reason=booked(need.reason),
        keep_reason=need.keep_reason and booked(need.keep_reason),
    )


@lru_cache(maxsize=1)  # the planner and the guard ask several times in a tick
def booking_lead(situation: Situation) -> float:
    """How long before a booking its hosts must be woken. The limits on boots may spread them over several waves."""
    settings, pool_size = situation.settings, len(situation.fleet.names)
    host_cores, host_mib = situation.typical_size
    cores, mib, hosts = peak(
        [
            (b.start, b.end, 0, 0, len(b.named_hosts))
            if b.named_hosts
            else (b.start, b.end, b.cores, b.memory_mib, b.whole_hosts)
            for b in situation.outlook.bookings
        ]
    )
    wanted = min(pool_size, ceil(hosts + max(cores / (host_cores or np.inf), mib / (host_mib or np.inf))))
    waves = max(
        1,
        ceil(wanted / settings.limits.boots_in(pool_size)),
        ceil(min(wanted, situation.fleet.largest_rack) / settings.limits.boots_per_rack),
    )
    boot = _BOOT_MARGIN * float(situation.boot_seconds.max(initial=0))
    return waves * (boot + settings.interval) + settings.interval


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
    sizes = (("{cores:cores}", cores), ("{mib:mib}", mib), ("{hosts:count whole host}", hosts))
    return Reason("amounts", " and ".join(words for words, size in sizes if size), cores=cores, mib=mib, hosts=hosts)


def _claims(bookings: Sequence[Booking], situation: Situation) -> list[tuple[str, _Claim]]:
    """Work that has started is in the strategy's figure already, so demand that came since an opening uses it up."""
    queued = set(situation.snapshot.bookings)  # these leave the queue when they start
    host_cores, host_mib = situation.typical_size
    claims, spent_cores, spent_mib = [], 0.0, 0.0
    # Latest first: an earlier booking can also account for demand that came before the later one opened.
    for booking in sorted(bookings, key=lambda booking: -booking.start):
        cores, mib, hosts = booking.cores, booking.memory_mib, booking.whole_hosts
        if booking.start <= situation.now and booking not in queued:
            grown_cores, grown_mib = _growth_since(booking.start, situation)
            new_cores, new_mib = max(0.0, grown_cores - spent_cores), max(0.0, grown_mib - spent_mib)
            if new_mib > 0 or new_cores > host_cores / 2:
                # Its hosts are no longer empty. From here on they count as capacity, or more would be woken.
                cores, mib, hosts = cores + hosts * host_cores, mib + hosts * host_mib, 0
            used_cores, used_mib = min(cores, new_cores), min(mib, new_mib)
            cores, mib = cores - used_cores, mib - used_mib
            spent_cores, spent_mib = spent_cores + used_cores, spent_mib + used_mib
        claims.append((booking.label, _Claim(booking.start, booking.end, cores, mib, hosts)))
    return claims[::-1]


def _growth_since(moment: float, situation: Situation) -> tuple[float, float]:
    """How far cores and memory are above the last whole sample before then, or else the oldest that is known."""
    demand = situation.outlook.demand
    if not len(demand.recent_times):
        return 0.0, 0.0
    row = max(0, int(np.searchsorted(demand.recent_times, moment - situation.settings.forecast.step, "right")) - 1)
    grown_mib = situation.snapshot.demand[2] - float(demand.recent_mib[row])
    cores, mib = np.nan_to_num([situation.load - demand.recent_cpu[row], grown_mib]).tolist()
    return cores, round(mib)
