"""`powerd import` and `powerd export`."""

import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from powerd.cli.options import (
    DEFAULT_CONFIG,
    AsJson,
    Pool,
    Since,
    Until,
    choose_pool,
    cluster_settings,
    read_period,
    with_trace_options,
)
from powerd.cli.output import print_facts, print_json, writable
from powerd.cluster.reasons import core_count, counted, quantity, size, span
from powerd.errors import BadInputError, PowerdError
from powerd.files.columns import TraceColumns

if TYPE_CHECKING:
    from powerd.files.importing import Import, Removal
    from powerd.settings.root import Settings

_USUAL_DAYS = 30


def _prometheus_option(explanation: str, metavar: str = "PROMQL") -> Any:
    return typer.Option(help=explanation, metavar=metavar, rich_help_panel="Prometheus")


@with_trace_options
def import_history(
    context: typer.Context,
    columns: TraceColumns,
    file: Annotated[Path | None, typer.Argument(help="A trace of totals or of VMs, as CSV, .xlsx or Parquet.")] = None,
    prometheus: Annotated[
        str | None, _prometheus_option(f"The server to ask, by default for {_USUAL_DAYS} days.", "URL")
    ] = None,
    query: Annotated[str | None, _prometheus_option("Cores in use, as one series.")] = None,
    vcpus_query: Annotated[str | None, _prometheus_option("vCPUs of the running VMs.")] = None,
    memory_query: Annotated[str | None, _prometheus_option("Memory of the running VMs, in bytes.")] = None,
    vm_label: Annotated[
        str | None, _prometheus_option("The label with a VM's name. Each query then gives a series a VM.", "LABEL")
    ] = None,
    resident_query: Annotated[str | None, _prometheus_option("Each VM's resident memory, in bytes.")] = None,
    proxmox: Annotated[bool, typer.Option("--proxmox", help="Read each guest's history from Proxmox VE.")] = False,
    pool: Pool = None,
    since: Since = None,
    until: Until = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Take the place of earlier imports of this period.")
    ] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Remove imported history. What was recorded stays.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would change, and change nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Load past demand from a file, Prometheus or Proxmox, so that forecasts are seasonal from the first day."""
    from powerd.files.importing import Queries, add_history, queried_history, remove_history
    from powerd.files.traces import read_trace

    settings = cluster_settings(context)
    pool, now = choose_pool(pool, settings.pool_names), time.time()
    start, end = read_period(since, until, now, settings.zone)
    queried = prometheus or query or vcpus_query or memory_query or vm_label or resident_query
    if remove:
        if file or queried or proxmox or replace or columns != TraceColumns():
            raise BadInputError("--remove takes no source; choose what goes with --pool, --since and --until")
        (print_json if as_json else _show_removal)(remove_history(settings, pool, (start, end), now, dry_run))
        return
    if proxmox:
        if file or queried or columns != TraceColumns():
            raise BadInputError("--proxmox takes no other source, and no columns")
        (print_json if as_json else _show)(_from_proxmox(settings, pool, (start, end), now, dry_run, replace))
        return
    if file is not None and not queried:
        history = read_trace(file, columns, settings.zone)
    elif file is None and prometheus and query:
        if resident_query and not vm_label:
            raise BadInputError("--resident-query needs --vm-label, since resident memory is kept for each VM")
        queries = Queries(query, vcpus_query, memory_query, resident_query, vm_label or None)
        last = min(end, now)
        first = last - _USUAL_DAYS * 86400 if since is None else start
        history = queried_history(prometheus, queries, columns, first, last, settings.forecast.step)
    else:
        raise BadInputError("give either a file, or --prometheus URL with --query PROMQL, or --proxmox")
    result = add_history(history, settings, pool, (start, end), now, dry_run, replace)
    (print_json if as_json else _show)(result)


def _from_proxmox(
    settings: "Settings", pool: str, period: tuple[float, float], now: float, dry_run: bool, replace: bool
) -> "Import":
    from powerd.doctor.checks import survey
    from powerd.files.importing import add_history, proxmox_history
    from powerd.store.client import Client

    if (own := settings.for_pool(pool)).platform != "proxmox":
        raise BadInputError(f"--proxmox needs `platform: proxmox`, and pool {pool!r} has {own.platform}")
    history, row_seconds = proxmox_history(own, max(period[0], now - _USUAL_DAYS * 86400), min(period[1], now))
    seen = None if dry_run else survey(own, pool, row_seconds)
    result = add_history(history, settings, pool, period, now, dry_run, replace)
    if seen:
        Client.for_settings(settings).save_survey(pool, seen)
    return result


def _show_removal(result: "Removal") -> None:
    steps = f"{counted(result.removed, 'imported step')} of totals, {result.vm_steps_removed:,} of VMs"
    print_facts(
        {
            "pool": result.pool,
            "would remove" if result.dry_run else "removed": steps,
            **({"period": f"{result.start} to {result.last}"} if result.start else {}),
            "kept": counted(result.recorded_kept, "recorded step"),
        }
    )


def _show(result: "Import") -> None:
    facts = {
        "pool": result.pool,
        **{f"{figure} from": words for figure, words in result.read_as.items()},
        "period": f"{result.start} to {result.end}",
        "would add" if result.dry_run else "added": f"{result.added:,} steps of {span(result.step_seconds)}",
        "already there": f"{result.already_there:,}",
        "gaps": f"{result.gaps:,}",
        "cpu": f"mean {core_count(result.mean_cpu)}, peak {quantity(result.peak_cpu)}",
        "vcpus": "not in the source" if result.peak_vcpus is None else f"peak {quantity(result.peak_vcpus)}",
        "memory": "not in the source" if result.peak_memory_mib is None else f"peak {size(result.peak_memory_mib)}",
    }
    if result.replaced:
        facts["would replace" if result.dry_run else "replaced"] = counted(result.replaced, "imported step")
    if result.vms:
        facts["VMs"] = f"{result.vms:,}, whose own figures are new in {counted(result.vm_steps_added, 'step')}"
    print_facts(facts)
    for note in result.notes:
        print(f"Note: {note}.")


def export_history(
    context: typer.Context,
    file: Annotated[
        Path | None,
        typer.Argument(help="Where to write: CSV, or Parquet if it ends in .parquet.", show_default="stdout"),
    ] = None,
    pool: Pool = None,
    since: Since = None,
    until: Until = None,
    vms: Annotated[bool, typer.Option("--vms", help="Write each VM's demand, not the pool's totals.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write recorded demand as a trace for simulate, backtest and tune."""
    from powerd.files.history import recorded_vms
    from powerd.files.writing import Row, as_table, iso, vms_as_table, write_rows, write_table
    from powerd.store.address import Address
    from powerd.store.client import Client

    settings = cluster_settings(context)
    file = None if file == Path("-") else file
    if file is None and as_json:
        raise BadInputError("with --json, name a file for the trace")
    writable(file, context.obj.config or DEFAULT_CONFIG, Address(settings.database).file)
    pool = choose_pool(pool, settings.pool_names)
    client, period = Client.for_settings(settings), read_period(since, until, time.time(), settings.zone)
    table: tuple[list[str], Iterable[Row]]
    if vms and (trace := recorded_vms(client, pool, *period)):
        table, ends, rows = vms_as_table(trace), trace.times[[0, -1]].tolist(), len(trace.cpu)
    elif not vms and (samples := client.history(pool, *period)):
        table, ends, rows = as_table(samples), [samples[0].time, samples[-1].time], len(samples)
    else:
        when = " in that period" if since or until else " yet; it comes from `powerd run` and `powerd import`"
        raise PowerdError(f"pool {pool!r} has no history{' of VMs' * vms}{when}")
    if file is None:
        write_rows(sys.stdout, *table)
        return
    write_table(file, *table)
    facts = {"pool": pool, "file": str(file), "rows": rows, "first": iso(ends[0]), "last": iso(ends[1])}
    (print_json if as_json else print_facts)(facts)
