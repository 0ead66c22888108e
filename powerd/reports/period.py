"""A period in figures: what powerd saved and what that cost, and each pool's demand, band and capacity."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo
from typing import TYPE_CHECKING, Literal

from powerd.cluster.reasons import span
from powerd.errors import BadInputError, suggest
from powerd.reports.moments import on_the_wall, when
from powerd.reports.savings import Savings, amount, kwh, percent, rates, recorded_guess, share
from powerd.settings.root import Mode, Settings
from powerd.store.client import Client
from powerd.store.reader import EnergySum, Stretch
from powerd.store.retention import HOURLY_DAYS
from powerd.units import DAY, HOUR

if TYPE_CHECKING:
    from powerd.simulation.replay import Replay

Unit = Literal["hour", "day", "month"]
_MOST_POINTS = 800
_REPORT_POINTS = (300, 900, HOUR, 3 * HOUR, 6 * HOUR, DAY)
_SERIES_POINTS = sorted((5, 15, 60, 1800, *_REPORT_POINTS))
_ESTIMATE = "dry-run: these are estimates of what powerd would have done and saved; it has changed nothing"
_SIMULATED = "a simulation: these are estimates of what powerd would have done and saved"
NEGATIVE_SAVING = (
    "a negative saving means that more was used than with every host on and the load spread evenly: "
    "few hosts slept, and the load ran on hosts that draw more for it"
)
_BY_DAY = f"after {HOURLY_DAYS} days each host's figures are kept by UTC day, so they differ from the total"


@dataclass(frozen=True)
class EnergyBar:
    start: float
    label: str
    used_kwh: float
    saved_kwh: float


@dataclass(frozen=True)
class LoadPoint:
    """Mean cores over the report's `point_seconds` from `time`."""

    time: float
    demand: float
    capacity: float
    unserved: float


@dataclass(frozen=True)
class HostTotals:
    name: str
    used_kwh: float
    saved_kwh: float
    off_share: float
    boots: int
    measured_share: float


@dataclass(frozen=True)
class PeriodReport:
    start: float
    end: float
    mode: Mode
    pool: str | None
    notices: tuple[str, ...]
    recorded_hours: int
    savings: Savings
    unserved_core_hours: float
    unserved_share: float
    """Of demand."""
    boots: int
    migrations: int
    failures: int
    bar_unit: Unit
    bars: tuple[EnergyBar, ...]
    point_seconds: int
    load: tuple[LoadPoint, ...]
    hosts: tuple[HostTotals, ...]
    hosts_note: str | None
    """Why the hosts do not add up to the total, if they do not."""
    in_a_year: Savings | None = None
    """At the same rate. Only a simulation has it."""


@dataclass(frozen=True)
class Series:
    """Means over `point_seconds` from each `time`, and None where nothing was recorded."""

    pool: str
    unit: str
    """Of demand and its forecast. Capacity and unserved CPU are always in cores."""
    point_seconds: int
    time: list[int]
    demand: list[float | None]
    forecast: list[float | None]
    low95: list[float | None]
    high95: list[float | None]
    capacity: list[float | None]
    hosts_on: list[float | None]
    unserved: list[float | None]


def period_report(
    client: Client, settings: Settings, start: float, end: float, pool: str | None = None, now: float = math.inf
) -> PeriodReport:
    """Give `now` if the period reaches into the present hour."""
    hours, hosts = _energy(client, start, end, pool, now)
    if pool is not None and pool not in settings.pool_names and not hours:
        raise BadInputError(f"there is no pool named {pool[:80]!r}; {suggest(pool[:80], settings.pool_names)}")
    first = min(hours, default=start)
    length = min(end, max(hours, default=end) + HOUR) - first
    stretch, unit = _resolution(length, settings.forecast.step)
    served = [part for part in client.stretches(start, end, stretch, start, pool) if part.seconds]
    unserved = sum(part.totals["unserved"] for part in served)
    boots = client.event_counts("power_on", start, end, pool, but_code="retry")
    total = _total(hours.values())
    guess = recorded_guess(client, settings, first, first + length, pool)
    return PeriodReport(
        start=start,
        end=end,
        mode=client.mode,
        pool=pool,
        notices=_notices(client, start, end, len(hours)) + (NEGATIVE_SAVING,) * (total.wh - total.always_on_wh > 5),
        recorded_hours=len(hours),
        savings=Savings.of(total, settings.report, estimate=client.mode == "dry-run", guess=guess),
        unserved_core_hours=unserved / HOUR,
        unserved_share=share(unserved, sum(part.totals["cpu"] for part in served)),
        boots=sum(boots.values()),
        migrations=sum(client.event_counts("moved", start, end, pool).values()),
        failures=sum(client.event_counts("failure", start, end, pool).values()),
        bar_unit=unit,
        bars=_bars(hours, unit, settings.zone),
        point_seconds=stretch,
        load=_load(served),
        hosts=tuple(_host_totals(name, hosts[name], boots.get(name, 0)) for name in _in_order(hosts, settings)),
        hosts_note=None if math.isclose(sum(h.wh for h in hosts.values()), total.wh, rel_tol=1e-6) else _BY_DAY,
    )


def replay_report(
    played: "Replay", step: float, savings: Savings, notices: Sequence[str], settings: Settings
) -> PeriodReport:
    """A simulation in the form of a recorded period. `step` is the trace's."""
    actual, score = played.curves["actual"], played.score()
    start, end = float(actual.start[0]), float(actual.start[-1] + actual.seconds[-1])
    stretch, unit = _resolution(end - start, step)
    watts = actual.sums(0, HOUR, actual.watts, played.curves["always-on"].watts)
    hours = {time: EnergySum(used / HOUR, always_on / HOUR) for time, (_, used, always_on) in watts.items()}
    cores = actual.sums(start, stretch, actual.demand, actual.capacity, actual.unserved)
    boots = Counter(taken.host for _, taken in played.actions_taken if taken.action == "power_on")
    return PeriodReport(
        start=start,
        end=end,
        mode="dry-run",
        pool=None,
        notices=(_SIMULATED, *notices),
        recorded_hours=len(hours),
        savings=savings,
        unserved_core_hours=score.unserved_core_hours,
        unserved_share=score.unserved_percent / 100,
        boots=score.boots,
        migrations=score.migrations,
        failures=0,
        bar_unit=unit,
        bars=_bars(hours, unit, settings.zone),
        point_seconds=stretch,
        load=tuple(LoadPoint(time, *(part / seconds for part in parts)) for time, (seconds, *parts) in cores.items()),
        hosts=tuple(_host_totals(host.host, EnergySum(*host[2:]), boots[host.host]) for host in played.hosts),
        hosts_note=None,
        in_a_year=savings.in_a_year(played.hosts[0].seconds),
    )


def _resolution(length: float, step: float) -> tuple[int, Unit]:
    """The seconds of a point of load, and the time of a bar of energy."""
    stretch = next((s for s in _REPORT_POINTS if s >= max(length / _MOST_POINTS, step)), DAY)
    return stretch, "hour" if length <= 2 * DAY else "day" if length <= 93 * DAY else "month"


def pool_series(client: Client, settings: Settings, pool: str, start: float, end: float) -> Series:
    """From the first record in the period to the last."""
    step = settings.forecast.step
    first, last, longest_step = client.recorded_span(pool, start, end) or (0, 0, 0)
    # Records from before a change of step may be further apart than today's.
    shortest = max(step, longest_step, (last - first) / _MOST_POINTS)
    length = next((n for n in (math.ceil(step), *_SERIES_POINTS) if n >= shortest), math.ceil(shortest / DAY) * DAY)
    points = {int(point.time): point for point in client.stretches(start, end, length, 0, pool)}
    times = range(min(points), max(points) + 1, length) if points else range(0)

    def means(name: str) -> list[float | None]:
        figures = (points[time].mean(name) if time in points else None for time in times)
        return [figure and round(figure, 3) for figure in figures]

    return Series(
        pool,
        unit=settings.forecast.unit,
        point_seconds=length,
        time=list(times),
        demand=means(settings.forecast.follow),
        forecast=means("forecast"),
        low95=means("low"),
        high95=means("high"),
        capacity=means("capacity"),
        hosts_on=means("hosts_on"),
        unserved=means("unserved"),
    )


def _energy(
    client: Client, start: float, end: float, pool: str | None, now: float
) -> tuple[dict[float, EnergySum], dict[str, EnergySum]]:
    """By hour and by host. It is stored by the hour, so one that the period cuts counts in proportion."""

    def part(hour: float, energy: EnergySum) -> EnergySum:
        inside = share(min(end, hour + HOUR) - max(start, hour), min(HOUR, now - hour))
        return EnergySum(*(inside * figure for figure in energy))

    whole = client.energy_by_hour(start // HOUR * HOUR, end, pool)
    hours = {hour: part(hour, energy) for hour, energy in whole.items()}
    hosts = client.energy_by_host(start, max(start, end // HOUR * HOUR), pool)
    for hour in {edge // HOUR * HOUR for edge in (start, end) if edge % HOUR}:
        for name, energy in client.energy_by_host(hour, hour + HOUR, pool).items():
            hosts[name] = _total([hosts.get(name, EnergySum()), part(hour, energy)])
    return hours, hosts


def _total(parts: Iterable[EnergySum]) -> EnergySum:
    return EnergySum(*map(math.fsum, zip(*parts, strict=True)))


def _notices(client: Client, start: float, end: float, hours: int) -> tuple[str, ...]:
    notices = [_ESTIMATE] if client.mode == "dry-run" and hours else []
    whole = math.ceil((end - start) / HOUR)
    if not hours:
        notices.append(f"nothing was recorded in {client.mode} mode in this period")
    elif hours < whole - 1:
        notices.append(f"there are records for {hours:,} of this period's {whole:,} hours")
    other = client.in_other_mode()
    if other.energy_total(start, end)[0] is not None:
        mode = other.mode
        notices.append(f"the daemon also ran in {mode} mode in this period; `--set mode={mode}` reports on that")
    return tuple(notices)


def _bars(hours: Mapping[float, EnergySum], unit: Unit, zone: tzinfo) -> tuple[EnergyBar, ...]:
    pattern = {"hour": "%Y-%m-%d %H:%M", "day": "%Y-%m-%d", "month": "%Y-%m"}[unit]
    groups = defaultdict(list)
    for hour in hours:
        groups[on_the_wall(hour, zone, pattern)].append(hour)
    return tuple(
        EnergyBar(
            start=group[0],
            label=label,
            used_kwh=sum(hours[hour].wh for hour in group) / 1000,
            saved_kwh=sum(hours[hour].always_on_wh - hours[hour].wh for hour in group) / 1000,
        )
        for label, group in groups.items()
    )


def calendar_place(time: float, unit: Unit, zone: tzinfo) -> int:
    """The number of the hour, day or month."""
    moment = datetime.fromtimestamp(time, zone)
    return {"hour": int(time // HOUR), "day": moment.toordinal(), "month": 12 * moment.year + moment.month}[unit]


def _load(served: list[Stretch]) -> tuple[LoadPoint, ...]:
    pools = defaultdict(list)
    for part in served:
        pools[part.time].append([part.totals[name] / part.seconds for name in ("cpu", "capacity", "unserved")])
    return tuple(LoadPoint(time, *map(sum, zip(*means, strict=True))) for time, means in pools.items())


def _in_order(hosts: Mapping[str, EnergySum], settings: Settings) -> list[str]:
    return [name for name in dict.fromkeys([*(host.name for host in settings.hosts), *sorted(hosts)]) if name in hosts]


def _host_totals(name: str, energy: EnergySum, boots: int) -> HostTotals:
    return HostTotals(
        name,
        used_kwh=energy.wh / 1000,
        saved_kwh=(energy.always_on_wh - energy.wh) / 1000,
        off_share=max(0.0, share(energy.seconds - energy.on_seconds, energy.seconds)),
        boots=boots,
        measured_share=share(energy.measured_seconds, energy.on_seconds),
    )


def period_words(report: PeriodReport, settings: Settings) -> str:
    times = f"{when(report.start, settings.zone)} to {when(report.end, settings.zone)} {settings.timezone}"
    return f"{times} ({span(report.end - report.start)})" + (f", pool {report.pool}" if report.pool else "")


def report_facts(report: PeriodReport, settings: Settings) -> dict[str, str]:
    savings = report.savings
    return {
        "Would have saved" if savings.estimate else "Saved": savings.headline,
        **({"In a year at this rate": report.in_a_year.headline} if report.in_a_year else {}),
        "Energy": f"{kwh(savings.used_kwh)}, against {kwh(savings.always_on_kwh)} with every host on",
        "Source": savings.source,
        "Rates": rates(settings.report),
        "Unserved CPU": f"{amount(report.unserved_core_hours)} core-hours, {percent(report.unserved_share)} of demand",
        "Boots": f"{report.boots:,}",
        "Migrations": f"{report.migrations:,}",
        "Failures": f"{report.failures:,}",
    }


def host_table(report: PeriodReport) -> tuple[list[str], list[list[str]]]:
    """Headers and rows. A header that starts with ">" is that of a column of figures."""
    return ["Host", ">Used kWh", ">Saved kWh", ">Time off", ">Boots", ">BMC readings"], [
        [
            h.name,
            amount(h.used_kwh),
            amount(h.saved_kwh),
            percent(h.off_share),
            f"{h.boots:,}",
            percent(h.measured_share),
        ]
        for h in report.hosts
    ]


def bar_table(report: PeriodReport) -> tuple[list[str], list[list[str]]]:
    rows = [[bar.label, amount(bar.used_kwh), amount(bar.saved_kwh)] for bar in report.bars]
    return [report.bar_unit.capitalize(), ">Used kWh", ">Saved kWh"], rows
