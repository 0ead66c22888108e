"""Draws a backtest."""

from pathlib import Path

import numpy as np

from powerd.charts import as_dates, picture, time_axis
from powerd.cluster.reasons import span
from powerd.forecast.backtest import Backtest
from powerd.forecast.prediction import FORECAST, HIGH95, LOW95
from powerd.settings.root import Settings


def plot_backtest(path: Path, result: Backtest, horizon: float, settings: Settings) -> None:
    gaps = 1 + np.flatnonzero(np.diff(result.times) > 1.5 * settings.forecast.step)
    times = as_dates(np.insert(result.times, gaps, result.times[gaps]))
    table = np.vstack([result.demand, result.predicted[[FORECAST, LOW95, HIGH95]]])
    demand, forecast, low, high = np.insert(table, gaps, np.nan, axis=1)  # a gap stays a gap
    above, covered = demand > high, result.score(result.predicted).covered_percent
    with picture(path, height=5, width=16) as (axes,):
        axes.fill_between(times, low, high, color="#9cc3e4", linewidth=0, label="95% band")
        axes.plot(times, forecast, color="#e69f00", linewidth=0.5, label="forecast")
        axes.plot(times, demand, color="#14375a", linewidth=0.5, label="demand")
        axes.plot(times[above], demand[above], ".", color="#d1342c", markersize=3, label="above the band")
        axes.set_title(f"Forecast {span(horizon)} ahead: the 95% band covered {covered:.1f}%", loc="left")
        axes.set_ylabel("cores")
        axes.margins(x=0)
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, frameon=False)
        time_axis(axes, settings.zone)
