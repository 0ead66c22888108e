"""The cluster as it is now."""

import math
import shlex
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby

from powerd.cluster.reasons import core_count, counted, quantity, size, some_names
from powerd.cluster.records import Booking, Request, Reservation
from powerd.cluster.states import HostState
from powerd.cluster.status import DayPlan, HostStatus, PoolStatus, VmStatus
from powerd.reports.moments import until_when, when
from powerd.reports.published import Health, PoolFailure, read_published
from powerd.reports.savings import Savings, recorded_guess
from powerd.settings.root import Mode, Settings
from powerd.store.client import Client

_MOST_NAMED = 20
_HOURS_IN_ROW = 3


@dataclass(frozen=True)
class ClusterStatus:
    failures: tuple[PoolFailure, ...]
    time: float
    mode: Mode
    daemon: Health
    last_tick: float | None
    notices: tuple[str, ...]
    """What to know before trusting the rest."""
    paused: bool
    paused_hosts: tuple[str, ...]
    """JSON writes a pause without an end as null, like no pause, so these two say which it is."""
    unproved_hosts: tuple[str, ...]
    pools: tuple[PoolStatus, ...]
    reservations: tuple[Reservation, ...]
    requests: tuple[Request, ...]
    """Those that wait for the daemon's next tick."""
    savings: Savings
    savings_since: float | None
    vms: dict[str, tuple[VmStatus, ...]]
    """By pool. Empty unless asked for."""


def cluster_status(client: Client, settings: Settings, now: float, *, with_vms: bool = False) -> ClusterStatus:
    published = read_published(client, settings, now)
    view = published.client
    since, energy = view.energy_total()
    unproved = tuple(host.name for pool in published.pools for host in pool.hosts if host.unproved)
    guess = recorded_guess(view, settings, since or now, now)
    return ClusterStatus(
        failures=published.failures,
        time=now,
        mode=view.mode,
        daemon=published.health,
        last_tick=published.last_tick,
        notices=(*published.notices, _unproved_notice(unproved, view.mode)) if unproved else published.notices,
        paused=any(lasts(pool.paused_until, now) for pool in published.pools),
        paused_hosts=paused_hosts(published.pools, now),
        unproved_hosts=unproved,
        pools=published.pools,
        reservations=tuple(view.reservations(now)),
        requests=tuple(request for request in view.requests() if request.until is None or request.until > now),
        savings=Savings.of(energy, settings.report, estimate=view.mode == "dry-run", guess=guess),
        savings_since=since,
        vms={pool.pool: view.inventory(pool.pool) for pool in published.pools if with_vms},
    )


def _unproved_notice(hosts: tuple[str, ...], mode: Mode) -> str:
    refusal = "powerd will not" if mode == "live" else "live mode would not"
    name = "HOST" if hosts[1:] else shlex.quote(hosts[0])
    return (
        f"{refusal} power off {some_names(hosts, _MOST_NAMED)} without proof that the switch is the host's own; "
        f"`powerd explain {name}` says why, and `powerd doctor --cycle {name}` proves it"
    )


def lasts(until: float | None, now: float) -> bool:
    return until is not None and until > now


def paused_hosts(pools: tuple[PoolStatus, ...], now: float) -> tuple[str, ...]:
    return tuple(host.name for pool in pools for host in pool.hosts if lasts(host.paused_until, now))


def pool_facts(pool: PoolStatus, settings: Settings, now: float) -> dict[str, str]:
    states = Counter(host.state for host in pool.hosts)
    cpu = f"{quantity(pool.cpu)} of {core_count(pool.capacity_cores)}"
    memory = f"{size(pool.memory_mib)} of {size(pool.capacity_mib)}"
    order = dict.fromkeys([HostState.ON.label, *states])
    facts = {
        "Hosts": ", ".join(f"{states[state]:,} {state}" for state in order)
        + f", drawing {sum(host.watts for host in pool.hosts):,.0f} W",
        "Load": f"{cpu}, {memory}, {quantity(pool.vcpus)} vCPUs allocated",
        "Forecast": _forecast(pool, settings, now),
        "Last tick": pool.sentence,
    }
    if pool.breakdown and pool.breakdown.text not in pool.sentence:
        facts["Breakdown"] = pool.breakdown.text
    if lasts(pool.paused_until, now):
        facts["Paused"] = f"{until_when(pool.paused_until, settings.zone, now)}: nothing sleeps or moves"
    return facts


def _forecast(pool: PoolStatus, settings: Settings, now: float) -> str:
    basis = f"{pool.model}, {counted(pool.samples, 'sample')}"
    if not pool.forecast:
        return f"none yet ({basis})"
    expected, bound = max(p.forecast for p in pool.forecast), max(p.high95 for p in pool.forecast)
    end = when(pool.forecast[-1].time + settings.forecast.step, settings.zone, now)
    peak, most = (f"{quantity(value)} {settings.forecast.unit}" for value in (expected, bound))
    return f"until {end}, a peak of {peak} is expected, and at most {most} (95%); {basis}"


def coming_day(plan: DayPlan, settings: Settings, now: float) -> list[list[str]]:
    """A row for each three hours of the clock: its start, the forecast, its band, and the hosts expected to be on."""
    starts = {
        entry: datetime.fromtimestamp(plan.start + entry * plan.seconds, settings.zone)
        for entry in range(len(plan.forecast))
        if plan.start + (entry + 1) * plan.seconds > now
    }
    rows = []
    for _, group in groupby(starts, lambda entry: starts[entry].hour // _HOURS_IN_ROW):
        entries = list(group)
        part = slice(entries[0], entries[-1] + 1)
        rows.append(
            [
                f"{starts[entries[0]]:%a %H:%M}",
                f"{_range(plan.forecast[part])} {settings.forecast.unit}",
                f"{_range(plan.low95[part] + plan.high95[part])} {settings.forecast.unit}",
                _range(plan.hosts[part]) if plan.hosts else "not planned",
            ]
        )
    return rows


def _range(values: tuple[float, ...]) -> str:
    return " to ".join(dict.fromkeys((quantity(min(values)), quantity(max(values)))))


def restraints(host: HostStatus, settings: Settings, now: float) -> list[str]:
    """Those that the host's reason does not state already."""
    ends = {"paused": host.paused_until, "held on": host.held_until}
    texts = (f"{what} {until_when(end, settings.zone, now)}" for what, end in ends.items() if lasts(end, now))
    return [text for text in texts if text not in host.why]


def describe_booking(booking: Booking, settings: Settings, now: float, every: str | None = None) -> str:
    wanted = {
        core_count(booking.cores): booking.cores,
        size(booking.memory_mib): booking.memory_mib,
        counted(booking.whole_hosts, "host"): booking.whole_hosts,
        some_names(booking.named_hosts): booking.named_hosts,
        f"workers {some_names(booking.workers)}": booking.workers,
    }
    times = [f"every {every}"] if every else []
    if booking.start > now:
        times.append(f"from {when(booking.start, settings.zone, now)}")
    if math.isfinite(booking.end):
        times.append(until_when(booking.end, settings.zone, now))
    return f"{booking.label}: {', '.join(text for text, asked in wanted.items() if asked)} {' '.join(times)}".rstrip()


def planned_work(status: ClusterStatus, settings: Settings) -> list[str]:
    """Reservations, and then what else is booked, such as queued jobs and held room."""
    reservations = sorted(status.reservations, key=lambda reservation: reservation.booking.start)
    labels = {reservation.booking.label for reservation in reservations}
    others = (b for pool in status.pools for b in pool.bookings if b.label not in labels and b.end > status.time)
    return [
        *(f"#{r.id} {describe_booking(r.booking, settings, status.time, r.every)}" for r in reservations),
        *(describe_booking(booking, settings, status.time) for booking in others),
    ]
