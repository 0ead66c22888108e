"""A pool's demand, band and capacity over a period, in few enough points to draw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from powerd.cluster.columns import Floats
from powerd.cluster.records import Sample, Supply
from powerd.settings.root import Settings
from powerd.store.client import Client

_MOST_POINTS = 800
_LENGTHS = (5, 15, 60, 300, 900, 1800, 3600, 3 * 3600, 6 * 3600, 86400)


@dataclass(frozen=True)
class Series:
    """Means over `point_seconds` from each `time`, and NaN where nothing was recorded."""

    pool: str
    unit: str
    """Of demand and its forecast. Capacity and unserved CPU are always in cores."""
    point_seconds: float
    time: list[float]
    demand: list[float]
    forecast: list[float]
    low95: list[float]
    high95: list[float]
    capacity: list[float]
    hosts_on: list[float]
    unserved: list[float]


def pool_series(client: Client, settings: Settings, pool: str, start: float, end: float) -> Series:
    """From the first record in the period to the last."""
    samples = _columns(client.history(pool, start, end), Sample._fields)
    supply = _columns(client.supply(pool, start, end), Supply._fields)
    times, step = np.concatenate([samples["time"], supply["time"]]), settings.forecast.step
    first, last = (times.min(), times.max()) if times.size else (0, -step)
    # Records from before a change of step may be further apart than today's.
    shortest = max(float(supply["seconds"].max(initial=step)), (last - first) / _MOST_POINTS)
    length = next((n for n in (step, *_LENGTHS) if n >= shortest), math.ceil(shortest / 86400) * 86400)
    numbers = np.arange(first // length, last // length + 1)

    def means(table: dict[str, Floats], name: str) -> list[float]:
        known = np.isfinite(table[name])
        points = (table["time"][known] // length - first // length).astype(int)
        sums, counts = (np.bincount(points, weights, len(numbers)) for weights in (table[name][known], None))
        return list(np.round(sums / np.where(counts, counts, np.nan), 3).tolist())

    return Series(
        pool,
        unit="cores" if settings.forecast.follow == "cpu" else "vCPUs",
        point_seconds=length,
        time=(numbers * length).tolist(),
        demand=means(samples, settings.forecast.follow),
        forecast=means(supply, "forecast"),
        low95=means(supply, "low"),
        high95=means(supply, "high"),
        capacity=means(supply, "capacity"),
        hosts_on=means(supply, "hosts_on"),
        unserved=means(supply, "unserved"),
    )


def _columns(rows: Sequence[tuple[Any, ...]], names: tuple[str, ...]) -> dict[str, Floats]:
    table = np.fromiter(chain.from_iterable(rows), np.float64).reshape(len(rows), len(names))
    return dict(zip(names, table.T, strict=True))
