"""Adds, lists and cancels reservations."""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import tzinfo
from math import inf
from typing import Any

from powerd.cluster.reasons import core_count, quantity, size, some_names
from powerd.cluster.records import Booking, Reservation
from powerd.errors import BadInputError
from powerd.policy.bookings import amounts, bookings_between, peak
from powerd.reports.moments import show_moment
from powerd.reports.published import Published, read_published
from powerd.settings.root import Settings
from powerd.settings.windows import Window
from powerd.store.client import Client

_YEAR = 366 * 86400
# A rule that has no day in so many years has none at all.
_CALENDAR_YEARS = 40


def add_reservation(
    client: Client, settings: Settings, reservation: Reservation, now: float
) -> tuple[list[Reservation], list[str]]:
    """Returns it as stored, and what its owner should know."""
    pool, start = reservation.pool, reservation.booking.start
    years = (start + year * _YEAR for year in range(_CALENDAR_YEARS))
    by_year = (bookings_between([reservation], since, since + _YEAR, settings.zone) for since in years)
    if not (openings := next(filter(None, by_year), None)):
        raise BadInputError(f"{reservation.every!r} never opens between --from and the end")
    published = read_published(client, settings, now)
    if shortfall := _shortfall(published, settings, pool, [reservation.booking]):
        raise BadInputError(f"this is more than there is: {shortfall}")
    added, warnings = client.add_reservations([reservation]), []
    if reservation.every and isinstance(Window.parse(reservation.every).days, str):
        opens, closes = (show_moment(moment, settings.zone) for moment in (openings[0].start, openings[0].end))
        warnings.append(f"its first window is from {opens} until {closes}")
    in_pool = [other for other in client.reservations(now) if other.pool == pool]
    for opening in openings:
        together = bookings_between(in_pool, opening.start, min(opening.end, opening.start + _YEAR), settings.zone)
        if shortfall := _shortfall(published, settings, pool, together):
            warnings.append(f"together with other reservations this is more than there is: {shortfall}")
            break
    return added, warnings + daemon_warnings(published)


def cancel_reservations(client: Client, names: Sequence[str], now: float) -> list[Reservation]:
    """By id, label or workflow name. All or none."""
    stored = client.reservations(now)
    chosen: dict[int, Reservation] = {}
    for name in map(str.strip, names):
        found = [r for r in stored if str(r.id) == name] or [r for r in stored if is_named(r, name)]
        if not found:
            raise BadInputError(f"no reservation has the id or label {name!r}; `powerd reserve` lists them")
        chosen |= {reservation.id: reservation for reservation in found if reservation.id is not None}
    return [chosen[number] for number in client.cancel_reservations(chosen)]


def daemon_warnings(published: Published) -> list[str]:
    """Why no host would wake for a reservation, if none would."""
    if published.health not in ("running", "starting"):
        return ["the daemon does not seem to be running; no host wakes for this until it is"]
    if published.client.mode == "dry-run":
        return ["the daemon is in dry-run, so it will only log what it would wake"]
    return []


def is_named(reservation: Reservation, name: str) -> bool:
    """By its label or, for a task, by its workflow's name."""
    booking = reservation.booking
    return booking.label == name or (is_task(reservation) and booking.label.startswith(f"{name}/"))


def is_task(reservation: Reservation) -> bool:
    return bool(reservation.booking.named_hosts or reservation.booking.workers)


def as_record(reservation: Reservation) -> dict[str, Any]:
    return {"id": reservation.id, "pool": reservation.pool, "every": reservation.every} | asdict(reservation.booking)


def reservation_table(reservations: Sequence[Reservation], zone: tzinfo) -> tuple[list[str], list[list[object]]]:
    return [">id", "label", "pool", "from", "until", "every", "capacity"], [
        [
            reservation.id,
            reservation.booking.label,
            reservation.pool,
            show_moment(reservation.booking.start, zone),
            show_moment(reservation.booking.end, zone) if reservation.booking.end < inf else "no end",
            reservation.every or "-",
            _capacity(reservation.booking),
        ]
        for reservation in reservations
    ]


def _capacity(booking: Booking) -> str:
    if nodes := booking.named_hosts + booking.workers:
        return some_names(nodes)
    return amounts(booking.cores, booking.memory_mib, booking.whole_hosts).words()


def _shortfall(published: Published, settings: Settings, pool: str, bookings: Sequence[Booking]) -> str | None:
    """In what the bookings exceed the whole pool, as far as its size is known."""
    seen = {host.name: host for status in published.pools for host in status.hosts}
    hosts = [seen.get(host.name, host) for host in settings.hosts if host.pool == pool]
    cores, mib, whole = peak([(b.start, b.end, b.cores, b.memory_mib, b.whole_hosts) for b in bookings])
    all_cores = sum(host.cores or inf for host in hosts)
    all_mib = sum(host.memory_mib or inf for host in hosts) * settings.placement.memory_overcommit
    if cores > all_cores:
        return f"pool {pool} has {core_count(all_cores)}, not {quantity(cores)}"
    if mib > all_mib:
        return f"pool {pool} has {size(all_mib)}, not {size(mib)}"
    return f"pool {pool} has {len(hosts)} hosts, not {whole:.0f}" if whole > len(hosts) else None
