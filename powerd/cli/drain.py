import signal
from functools import partial
from typing import Annotated

import typer

from powerd.cli.options import AsJson, UseSpare, cluster_settings, named_hosts
from powerd.cli.output import print_json, print_news
from powerd.cluster.reasons import some_names
from powerd.errors import PowerdError


def drain(
    context: typer.Context,
    hosts: Annotated[list[str], typer.Argument(metavar="HOST...", help="Names, or ranges of them.")],
    wait: Annotated[bool, typer.Option("--wait", help="Show progress, and succeed only once they are empty.")] = False,
    only_preview: Annotated[bool, typer.Option("--preview", help="Say what would happen, and do nothing.")] = False,
    off: Annotated[bool, typer.Option("--off", help="Also power them off, and keep them off.")] = False,
    use_spare: UseSpare = False,
    ignore_needed: Annotated[
        bool, typer.Option("--ignore-needed", help="Drain even a host that others need, as for storage.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Empty hosts for a patch or repair, and count on them no more until `resume`. It acts in dry-run too."""
    from powerd.admin import drain as draining

    settings = cluster_settings(context)
    order = draining.DrainOrder(named_hosts(settings, hosts), off, use_spare, ignore_needed)
    tell = partial(print_news, aside=as_json)
    found = draining.preview(settings, order)
    for line in found.lines(off=off):
        tell(line)
    acts = not (only_preview or found.refusals)
    if acts:
        for number in (signal.SIGHUP, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)
        try:
            found.hosts = draining.drain(settings, order, found, wait=wait, tell=tell)
        except KeyboardInterrupt:
            raise PowerdError(
                "interrupted, and the drain stands: a live daemon goes on with it, and so does this command if you "
                "run it again; `powerd resume HOST` ends it"
            ) from None
    if as_json:
        print_json(found)
    if found.refusals:
        raise PowerdError(f"{some_names(list(order.hosts))} cannot be drained, and nothing was changed")
    if acts and (done := [host.host for host in found.hosts if host.drained]):
        tell(f"drained{' and off' * off}: {', '.join(done)}; `powerd resume HOST` ends that")
    stuck = [host for host in found.hosts if host.obstacles]
    if stuck and only_preview:
        raise typer.Exit(PowerdError.exit_status)
    if stuck and wait:
        lines = [f"{host.host} is not drained: {why}" for host in stuck for why in host.obstacles]
        raise PowerdError("\n".join([*lines, "see to that and drain again, or give up with `powerd resume HOST`"]))
