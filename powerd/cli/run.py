"""`powerd run`."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Annotated

import typer

from powerd.cli.context import Overrides, cluster_settings

if TYPE_CHECKING:
    from powerd.control.pool import Wiring
    from powerd.settings.root import Settings

app = typer.Typer(add_completion=False)


@app.command()
def run(
    context: typer.Context,
    once: Annotated[bool, typer.Option("--once", help="Measure, decide once, and exit.")] = False,
    overrides: Overrides = None,
) -> None:
    """Run the daemon. It only logs what it would do until `mode` is `live`."""
    from powerd.control.daemon import Daemon

    daemon = Daemon(lambda: cluster_settings(context, overrides), _wire, _serve)
    if once:
        daemon.run_once()
    else:
        daemon.run()


def _wire(settings: "Settings") -> "Wiring":
    from powerd.cluster.fleet import Fleet
    from powerd.control.adapters import real_wiring
    from powerd.simulation.shadow import shadow_of

    if settings.mode == "live":
        return real_wiring(settings, read_only=False)
    return shadow_of(real_wiring(settings, read_only=True), Fleet(settings.hosts))


def _serve(settings: "Settings") -> AbstractContextManager[object]:
    if settings.http is None:
        return nullcontext()
    from powerd.web.server import serving

    return serving(settings)
