"""What the commands that replay demand share: their fleet options, and their summaries."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from powerd.cli.output import print_facts, print_table
from powerd.cluster.reasons import quantity, span
from powerd.errors import BadInputError
from powerd.files.options import DecimalMark
from powerd.spelling import suggest

if TYPE_CHECKING:
    from powerd.settings.root import Settings
    from powerd.simulation.replay import Replay
    from powerd.simulation.scores import Score

FleetFile = Annotated[
    Path | None, typer.Option("--fleet", help="A table of hosts.", show_default="the configured hosts")
]
PoolName = Annotated[str | None, typer.Option("--pool", help="Which pool, if there are several.")]


def simulated_settings(
    settings: "Settings", fleet: Path | None, pool: str | None, decimal: DecimalMark | None = None
) -> "Settings":
    """Narrowed to the one pool that is to be simulated."""
    if fleet:
        from powerd.files.fleets import read_fleet

        settings = settings.model_copy(update={"hosts": read_fleet(fleet, decimal)})
    pools = settings.pool_names
    if pool is not None and pool not in pools:
        raise BadInputError(f"there is no pool {pool!r}; {suggest(pool, pools)}")
    if pool is None and len(pools) > 1:
        raise BadInputError(f"demand is one pool's, and the hosts are in {', '.join(pools)}; choose one with --pool")
    return settings.for_pool(pool or pools[0]).model_copy(update={"pools": {}}) if pools else settings


def _saving(score: "Score", always_on: "Score") -> float:
    return 100 * (1 - score.kwh / always_on.kwh) if always_on.kwh else 0.0


def print_savings(played: "Replay", hosts: int) -> None:
    score, always_on, ideal = played.score(), played.curves["always-on"].score(), played.curves["ideal"].score()
    seconds = float(played.curves["actual"].seconds.sum())
    used, most, least, saved = map(quantity, (score.kwh, always_on.kwh, ideal.kwh, always_on.kwh - score.kwh))
    unserved = quantity(score.unserved_core_hours)
    print_facts(
        {
            "simulated": f"{span(seconds)} on {hosts} hosts, {score.host_hours * 3600 / seconds:.1f} of them on",
            "actions": f"{score.boots:,} boots, {score.migrations:,} migrations",
            "energy used": f"{used} kWh (always on: {most}, ideal: {least})",
            "energy saved": f"{saved} kWh ({_saving(score, always_on):.1f}%)",
            "CPU unserved": f"{unserved} core-hours ({score.unserved_percent:.3f}% of demand)",
        }
    )


def print_comparison(scores: Mapping[str, "Score"]) -> None:
    print_table(
        ("strategy", ">kWh", ">saved", ">unserved core-hours", ">of demand", ">boots", ">migrations"),
        (
            (
                name,
                quantity(score.kwh),
                f"{_saving(score, scores['always-on']):.1f}%",
                quantity(score.unserved_core_hours),
                f"{score.unserved_percent:.3f}%",
                *(("-", "-") if name == "ideal" else (f"{score.boots:,}", f"{score.migrations:,}")),
            )
            for name, score in scores.items()
        ),
    )
