"""The plug-ins that one pool's settings name."""

from dataclasses import dataclass

from powerd.placement.ranking import WeightedScorer
from powerd.plugins import load
from powerd.policy.need import Strategy
from powerd.policy.selectors import Selector
from powerd.settings.placement import DEFAULT_WEIGHTS
from powerd.settings.root import Settings


@dataclass(frozen=True)
class Plugins:
    strategy: Strategy
    selector: Selector
    scorers: tuple[WeightedScorer, ...]


def load_plugins(settings: Settings) -> Plugins:
    weights = DEFAULT_WEIGHTS | settings.placement.scorers
    scorers = [WeightedScorer(name, weight, load("scorers", name)()) for name, weight in weights.items()]
    unconfigured = "interference" if settings.placement.interference is None else None
    return Plugins(
        load("strategies", settings.policy.strategy)(),
        load("selectors", settings.policy.selector)(),
        tuple(scorer for scorer in scorers if scorer.weight and scorer.name != unconfigured),
    )
