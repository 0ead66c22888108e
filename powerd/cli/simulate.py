"""`powerd simulate`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from powerd.cli.context import AsJson, Overrides, settings_for_replay
from powerd.cli.history_options import Pool
from powerd.cli.output import print_json, progress, writable
from powerd.cli.replays import FleetFile, print_comparison, print_savings, simulated_settings
from powerd.cli.trace_options import with_trace_options
from powerd.errors import BadInputError
from powerd.files.options import TraceColumns

app = typer.Typer(add_completion=False)


@app.command()
@with_trace_options
def simulate(
    context: typer.Context,
    columns: TraceColumns,
    trace: Annotated[Path, typer.Argument(help="Totals or VMs as CSV or Parquet, or a Standard Workload Format log.")],
    fleet: FleetFile = None,
    pool: Pool = None,
    actions: Annotated[Path | None, typer.Option(help="Write every action to this CSV file.")] = None,
    compare: Annotated[bool, typer.Option("--compare", help="Run every strategy.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw demand and capacity, as PNG, SVG or PDF.")] = None,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Replay a trace through the real controller, and show what it would have saved and risked."""
    from powerd.files.swf import is_job_log
    from powerd.files.traces import read_trace
    from powerd.files.writing import write_csv
    from powerd.plugins import names
    from powerd.simulation.replay import replay

    settings = simulated_settings(settings_for_replay(context, overrides, fleet), fleet, pool, columns.decimal)
    for output in (actions, plot):
        writable(output, trace, fleet, context.obj.config)
    if is_job_log(trace):
        from powerd.cli.simulate_jobs import simulate_jobs

        if actions:
            raise BadInputError("--actions is for traces of demand, and this is a log of jobs")
        simulate_jobs(trace, settings, settings.hosts or None, compare, as_json, plot)
        return
    if plot:
        from powerd.charts import check_picture_name

        check_picture_name(plot)
    demand = read_trace(trace, columns, settings.zone)
    chosen, rows = settings.policy.strategy, len(demand.times)
    others = [name for name in names("strategies") if compare and name not in (chosen, "always-on")]
    replays = {}
    with progress("simulating", rows * (1 + len(others))) as show:
        for number, strategy in enumerate([chosen, *others]):
            trial = settings.with_policy({"strategy": strategy})
            replays[strategy] = replay(demand, trial, partial(_show_after, show, number * rows))
    if actions:
        write_csv(actions, ("timestamp", "action", "host", "vm"), ((at, *deed) for at, deed in replays[chosen].deeds))
    if plot:
        from powerd.simulation.plots import plot_replays

        plot_replays(plot, replays, settings.zone)
    scores = {name: played.score() for name, played in replays.items()}
    scores |= {name: replays[chosen].curves[name].score() for name in ("always-on", "ideal")}
    if as_json:
        print_json({"rows": rows, "step_seconds": demand.step, "hosts": len(settings.hosts), "results": scores})
    elif compare:
        print_comparison(scores)
    else:
        print_savings(replays[chosen], len(settings.hosts))


def _show_after(show: Callable[[int], None], before: int, done: int) -> None:
    show(before + done)
