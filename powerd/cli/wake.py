import sys
import time
from collections import Counter
from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from powerd.cli.options import AsJson, cluster_settings, named_hosts, parse_option
from powerd.cli.output import print_aside, print_json
from powerd.cluster.reasons import printable, span
from powerd.errors import BadInputError, PowerdError, StoreError

if TYPE_CHECKING:
    from powerd.admin.wake import WakeResult
    from powerd.settings.root import Settings


def wake(
    context: typer.Context,
    hosts: Annotated[list[str] | None, typer.Argument(metavar="[HOST]...", help="Names, or ranges of them.")] = None,
    every: Annotated[
        bool, typer.Option("--all", help="Every host, but for those paused or seen to go off idle.")
    ] = False,
    asleep: Annotated[bool, typer.Option("--asleep", help="Only the hosts that powerd put to sleep.")] = False,
    hold: Annotated[str | None, typer.Option(metavar="DURATION", help="Keep them on this long, as in 2h.")] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Return only once they are ready.")] = False,
    as_json: AsJson = False,
) -> None:
    """Power hosts on now. It acts in dry-run too, and works with the daemon down."""
    from powerd.admin.wake import choose_hosts, read_stored, request_opening, request_wakes, wake_hosts
    from powerd.reports.moments import parse_length

    if bool(hosts) == (every or asleep):
        raise BadInputError("name the hosts to wake, or give --all or --asleep instead")
    settings = cluster_settings(context)
    named = named_hosts(settings, hosts or [])
    until = None if hold is None else time.time() + parse_option("--hold", parse_length, hold)
    stored, problem, now = None, None, time.time()
    try:
        stored = read_stored(settings, now)
    except StoreError as error:
        problem = str(error)
    names, results = (named, []) if hosts else choose_hosts(settings, stored, now, only_asleep=asleep and not every)
    if problem is None:
        try:
            request_wakes(settings, names, until)
        except StoreError as error:
            problem = str(error)
    if problem:
        print_aside(f"waking without the database: {problem}")
    tell = (lambda _: None) if as_json else _tell
    for result in results:
        tell(result)
    results = wake_hosts(settings, names, stored.records if stored else {}, wait=wait, tell=tell) + results
    if stored and not problem:
        try:
            request_opening(settings, results, stored.records)
        except StoreError as error:
            print_aside(f"run this again with --wait, since hosts may stay closed to work: {error}")
    held_until = until if names and not problem else None
    if as_json:
        print_json({"hosts": results, "held_until": held_until, "database_problem": problem})
    elif len(results) != 1 or held_until:
        print(_summary(results, held_until, settings))
    if failed := [result.host for result in results if result.outcome == "failed"]:
        raise PowerdError(f"{len(failed)} of {len(names)} could not be woken: {', '.join(failed)}")
    if until and problem:
        raise PowerdError("the hold was not stored, so a running daemon may put these hosts to sleep again")


def _tell(result: "WakeResult") -> None:
    after = "" if result.boot_seconds is None else f" after {span(result.boot_seconds)}"
    # One write, so that lines from different threads do not mix.
    sys.stdout.write(printable(f"{result.host}: {result.outcome}{after}{result.detail and ': '}{result.detail}") + "\n")
    sys.stdout.flush()


def _summary(results: list["WakeResult"], held_until: float | None, settings: "Settings") -> str:
    counts = ", ".join(f"{count} {outcome}" for outcome, count in Counter(r.outcome for r in results).items())
    held = f"; held on until {datetime.fromtimestamp(held_until, settings.zone):%a %H:%M %Z}" if held_until else ""
    return counts + held if results else "no host to wake"
