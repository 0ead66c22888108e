"""Draws replays."""

from collections.abc import Mapping
from datetime import tzinfo
from pathlib import Path

from powerd.charts import as_dates, picture, time_axis
from powerd.cluster.reasons import quantity
from powerd.simulation.replay import Replay
from powerd.simulation.tuning import Advice


def plot_replays(path: Path, replays: Mapping[str, Replay], zone: tzinfo) -> None:
    """A panel for each strategy."""
    with picture(path, rows=len(replays), height=2 + 2 * len(replays)) as panels:
        for axes, (name, played) in zip(panels, replays.items(), strict=True):
            curves, score, always_on = played.curves["actual"], played.score(), played.curves["always-on"]
            times, short = as_dates(curves.start), curves.unserved > 0
            axes.fill_between(times, curves.capacity, step="post", color="#bcd7ee", linewidth=0, label="cores on")
            axes.plot(times, always_on.capacity, color="grey", linestyle="--", linewidth=1, label="always on")
            axes.step(times, curves.demand, where="post", color="#14375a", linewidth=0.6, label="demand")
            axes.plot(times[short], curves.demand[short], ".", color="#d1342c", markersize=4, label="some unserved")
            axes.set_title(
                f"{name}: {quantity(score.kwh)} kWh (always on: {quantity(always_on.score().kwh)}), "
                f"{score.unserved_percent:.3f}% of CPU unserved, "
                f"{score.boots:,} boots, {score.migrations:,} migrations",
                loc="left",
                fontsize=10,
            )
            axes.set(ylabel="cores", ylim=(0, None))
            axes.margins(x=0)
        panels[0].figure.legend(
            *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
        )
        time_axis(panels[-1], zone)


def plot_trials(path: Path, advice: Advice) -> None:
    """Savings against risk. A line joins each trial's searched period to its later one."""
    with picture(path, height=6, width=9) as (axes,):
        for trial in advice.trials:
            risks = trial.searched.unserved_percent, trial.later.unserved_percent
            savings = trial.searched.saved_percent, trial.later.saved_percent
            size = 12 if trial is advice.best else 7
            (line,) = axes.plot(risks, savings, linewidth=0.7, marker="o", markersize=size, markevery=[0])
            line.set_label(trial.label + (" (chosen)" if trial is advice.best else ""))
            axes.plot(risks[1], savings[1], "o", markersize=size, color=line.get_color(), markerfacecolor="white")
        axes.axvline(advice.most_unserved, color="grey", linestyle="--", linewidth=1, label="your limit")
        axes.set(xlabel="CPU demand unserved (%)", ylabel="energy saved (%)")
        axes.set_title("Filled: the searched period. Hollow: the later one.", loc="left", fontsize=10)
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=9)
