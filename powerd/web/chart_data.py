"""What the page's script draws. It holds no names, since Plotly reads some markup in its labels."""

from dataclasses import asdict
from datetime import datetime, tzinfo

from powerd.jobs.reservations import bookings_between
from powerd.reports.period import PeriodReport
from powerd.reports.status import ClusterStatus
from powerd.settings.root import Settings
from powerd.web.series import Series

_MOST_WINDOWS = 60


def _local(time: float, zone: tzinfo) -> str:
    """Plotly knows no zones, so it gets the time on the wall."""
    return f"{datetime.fromtimestamp(time, zone):%Y-%m-%d %H:%M:%S}"


def load_chart(series: Series, status: ClusterStatus, settings: Settings, end: float) -> dict[str, object]:
    zone, step, now = settings.zone, settings.forecast.step, status.time
    coming = (point for pool in status.pools if pool.pool == series.pool for point in pool.forecast)
    ahead = [point for point in coming if point.time + step > now] if end >= now else []
    first, last = series.time[0], ahead[-1].time + step if ahead else end
    reserved = bookings_between((r for r in status.reservations if r.pool == series.pool), first, last, zone)
    return {name: figures for name, figures in vars(series).items() if name != "pool"} | {
        "time": [_local(time + series.point_seconds / 2, zone) for time in series.time],
        "range": [_local(first, zone), _local(last, zone)],
        "ahead": [asdict(point) | {"time": _local(point.time + step / 2, zone)} for point in ahead],
        "reserved": [
            [_local(max(booking.start, first), zone), _local(min(booking.end, last), zone)]
            for booking in reserved[-_MOST_WINDOWS:]
        ],
    }


def energy_chart(report: PeriodReport) -> dict[str, object]:
    return {
        "unit": report.bar_unit,
        "estimate": report.savings.estimate,
        "time": [bar.label for bar in report.bars],
        "used": [bar.used_kwh for bar in report.bars],
        "saved": [bar.saved_kwh for bar in report.bars],
    }
