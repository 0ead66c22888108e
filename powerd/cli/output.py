"""What commands print. Names from users' systems stay text: they are never read as markup or terminal codes."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from powerd.cluster.reasons import counted, printable, quantity, span
from powerd.errors import BadInputError, PowerdError, writing

if TYPE_CHECKING:
    from powerd.reports.period import PeriodReport
    from powerd.reports.savings import Savings
    from powerd.settings.root import ReportSettings, Settings
    from powerd.simulation.replay import Replay


def print_aside(text: str) -> None:
    """On standard error, so that it stays out of results."""
    print(f"powerd: {printable(text)}", file=sys.stderr)


def print_read_as(read_as: Mapping[str, str]) -> None:
    """Which columns and units were used."""
    if read_as:
        print_aside("took " + "; ".join(f"{figure} from {words}" for figure, words in read_as.items()))


def print_news(text: str, aside: bool = True) -> None:
    """Progress, at once. A terminal that has gone must not stop the work."""
    with suppress(OSError):
        print(printable(text), file=sys.stderr if aside else sys.stdout, flush=True)


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line))


def print_notices(notices: Sequence[str], failures: Sequence[str] = ()) -> None:
    if notices or failures:
        print_lines([*(f"FAILURE: {failure}" for failure in failures), *(f"! {notice}" for notice in notices), ""])


def print_list(title: str, lines: Sequence[str], most: int | None = None) -> None:
    """Prints nothing if there are no lines."""
    if lines:
        shown = lines[:most]
        rest = [f"and {len(lines) - len(shown):,} more; see --json"] if len(shown) < len(lines) else []
        print_lines(["", f"{title}:", *(f"  {line}" for line in [*shown, *rest])])


def print_json(value: Any) -> None:
    """JSON has no infinity or NaN, so they become null."""
    from pydantic_core import to_json

    print(to_json(value, indent=2, ensure_ascii=True, inf_nan_mode="null").decode())


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A header that starts with ">" aligns its column to the right. Nothing is cut or wrapped, so grep works."""
    lines = [[header.removeprefix(">") for header in headers], *([printable(str(c)) for c in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligners = [str.rjust if header.startswith(">") else str.ljust for header in headers]
    for line in lines:
        print("  ".join(align(cell, width) for align, cell, width in zip(aligners, line, widths, strict=True)).rstrip())


def print_facts(facts: Mapping[str, object]) -> None:
    width = max(map(len, facts))
    for label, value in facts.items():
        print(f"{label:<{width}}  {printable(str(value))}")


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the amount done. A bar on a terminal; otherwise a line for each quarter."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
            task = bar.add_task(label, total=total)
            yield lambda done: bar.update(task, completed=done)
        return
    shown = 0

    def show(done: int) -> None:
        nonlocal shown
        if (quarter := 4 * done // max(1, total)) > shown:
            shown = quarter
            print(f"{label}: {25 * quarter}%", file=sys.stderr)

    yield show


def writable(path: Path | None, *inputs: Path | None) -> None:
    """Refuses an output file before the work that would be lost, and one that would overwrite an input."""
    if path is None:
        return
    if path.exists() and any(source and source.exists() and path.samefile(source) for source in inputs):
        raise BadInputError(f"{path} is also an input; choose another name for the output")
    with writing(path):
        existed = path.exists()
        path.open("a").close()
        if not existed:
            path.resolve().unlink()  # the file just made, and not a link to it


def check_plot(path: Path | None, *inputs: Path | None) -> None:
    """As `writable`, for the picture that `--plot` names."""
    writable(path, *inputs)
    if path:
        from powerd.reports.plots import check_picture_name

        check_picture_name(path)


def print_savings(played: "Replay", savings: "Savings", prices: "ReportSettings") -> None:
    score, always_on, ideal = played.score(), played.curves["always-on"].score(), played.curves["ideal"].score()
    seconds, hosts = played.hosts[0].seconds, counted(len(played.hosts), "host")
    used, most, least, saved = map(quantity, (score.kwh, always_on.kwh, ideal.kwh, always_on.kwh - score.kwh))
    unserved = quantity(score.unserved_core_hours)
    print_facts(
        {
            "simulated": f"{span(seconds)} on {hosts}, {score.host_hours * 3600 / seconds:.1f} of them on",
            "actions": f"{counted(score.boots, 'boot')}, {counted(score.migrations, 'migration')}",
            "energy used": f"{used} kWh (always on: {most}, ideal: {least})",
            "energy saved": savings.qualified(f"{saved} kWh ({score.saving(always_on):.1f}%)"),
            "CPU unserved": f"{unserved} core-hours ({score.unserved_percent:.3f}% of demand)",
        }
        | money_facts(savings, seconds, prices)
    )


def money_facts(savings: "Savings", seconds: float, prices: "ReportSettings") -> dict[str, str]:
    from powerd.reports.savings import amount, kwh, rates

    year = savings.in_a_year(seconds)
    return {
        "money and CO2": savings.qualified(f"{savings.price}, {amount(savings.co2_kg)} kg"),
        "in a year": year.qualified(f"{kwh(year.saved_kwh)}, {year.price}, {amount(year.co2_kg)} kg CO2")
        + f", at the rate of {span(seconds)}",
        "rates": rates(prices),
    }


def write_report(path: Path, report: "PeriodReport", settings: "Settings") -> None:
    from powerd.reports.html import report_page

    with writing(path, PowerdError):
        path.write_text(report_page(report, settings), encoding="utf-8")
