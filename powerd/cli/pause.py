"""`powerd pause`."""

import time
from typing import Annotated

import typer

from powerd.cli.context import Overrides, cluster_settings
from powerd.cli.sentences import print_lines
from powerd.cluster.reasons import some_names

app = typer.Typer(add_completion=False)

Hosts = Annotated[list[str] | None, typer.Argument(metavar="[HOST]...", help="Without any: the whole cluster.")]
Wait = Annotated[bool, typer.Option("--wait", help="Return only when the daemon has taken it.")]


@app.command()
def pause(
    context: typer.Context,
    hosts: Hosts = None,
    duration: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="Such as 90m or 2d. Without it: until resumed.")
    ] = None,
    wait: Wait = False,
    overrides: Overrides = None,
) -> None:
    """Stop powerd from putting hosts to sleep and moving VMs, or make it leave some hosts alone."""
    from powerd.reports.moments import until_when
    from powerd.reports.steering import pause_end, steer

    settings, now = cluster_settings(context, overrides), time.time()
    end = pause_end(duration, now)
    outcome = steer(settings, "pause", hosts or [], now, end, wait=wait)
    effect = "no switching, and no VM moves in or out" if hosts else "nothing sleeps or moves, and hosts still wake"
    whom = some_names(hosts) if hosts else "the cluster"
    print_lines([f"pausing {whom} {until_when(end, settings.zone, now)}: {effect}", *outcome])
