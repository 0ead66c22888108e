"""A workflow's plan as a picture, with a row for each node."""

from datetime import tzinfo
from pathlib import Path

from matplotlib.collections import PolyCollection
from matplotlib.dates import date2num

from powerd.charts import as_dates, picture, time_axis
from powerd.cluster.reasons import printable
from powerd.jobs.proposal import Proposal

_MOST_LABELS = 60
_HALF_BAR = 0.4


def draw_gantt(path: Path, title: str, proposal: Proposal, zone: tzinfo) -> None:
    schedule = proposal.schedule
    nodes = sorted({name for slot in schedule.slots for name in slot.nodes})
    row_of = {name: row for row, name in enumerate(nodes)}
    origin = float(date2num(as_dates(proposal.start)))  # type: ignore[no-untyped-call]

    def day(seconds: float) -> float:
        return origin + seconds / 86400

    with picture(path, height=1.5 + 0.3 * min(len(nodes), _MOST_LABELS)) as (axes,):
        bars, colours = [], []
        for number, slot in enumerate(schedule.slots):
            left, right = day(slot.start), day(slot.finish)
            for row in map(row_of.__getitem__, slot.nodes):
                top, bottom = row - _HALF_BAR, row + _HALF_BAR
                bars.append([(left, top), (right, top), (right, bottom), (left, bottom)])
                colours.append(f"C{number % 10}")
            if max(len(schedule.slots), len(nodes)) <= _MOST_LABELS:
                axes.text((left + right) / 2, row_of[slot.nodes[0]], printable(slot.task), ha="center", va="center")
        axes.add_collection(PolyCollection(bars, facecolors=colours, alpha=0.5))
        if 0 < schedule.deadline < 2 * schedule.makespan:
            axes.axvline(day(schedule.deadline), color="red", linestyle="--", label="deadline")
            axes.legend()
        axes.autoscale_view()
        axes.set(title=printable(title), ylim=(len(nodes) - 0.5, -0.5))
        labelled = range(0, len(nodes), 1 + len(nodes) // _MOST_LABELS)
        axes.set_yticks(labelled, [printable(nodes[row]) for row in labelled])
        time_axis(axes, zone)
