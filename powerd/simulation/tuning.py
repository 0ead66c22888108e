"""Searches a few settings on the earlier part of a history, and checks the best on the later part.

It also finds what kept hosts on, and what lifting that would be worth.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple

import numpy as np

from powerd.cluster.reasons import span
from powerd.control.decision import Decision
from powerd.errors import BadInputError, PowerdError
from powerd.files.demand import TotalsTrace, VmTrace
from powerd.settings.root import Settings
from powerd.simulation.inputs import NO_COMMITMENTS, Commitments
from powerd.simulation.levers import LeverKind, Option, options
from powerd.simulation.replay import replay

_RISKS = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
_FEWEST_ROWS = 150
_WARM_UP_SHARE, _SEARCHED_SHARE = 0.1, 0.7
# Less than this is not worth changing a setting for.
_WORTHWHILE_POINTS = 0.5
_MOST_BREAKDOWNS = 500

Verdict = Literal["keep", "trade-off", "confirmed", "unconfirmed", "out-of-reach"]
Change = dict[str, float | str]
"""Keys of `policy` with new values."""


@dataclass(frozen=True)
class Result:
    saved_percent: float
    unserved_percent: float
    boots_per_day: float


@dataclass(frozen=True)
class Trial:
    change: Change
    searched: Result
    later: Result

    @property
    def label(self) -> str:
        return ", ".join(f"{key}: {value}" for key, value in self.change.items()) or "as now"


@dataclass(frozen=True)
class Cause:
    """One of a breakdown's, under the present settings."""

    cause: str
    time_percent: float
    """For how much of the time it kept any host on."""
    mean_hosts: float


@dataclass(frozen=True)
class Lever:
    kind: LeverKind
    change: str
    points: float
    """The percentage points that it alone adds to the savings."""
    result: Result
    risk: str

    @property
    def worthwhile(self) -> bool:
        return self.points >= _WORTHWHILE_POINTS


class _Run(NamedTuple):
    searched: Result
    later: Result
    whole: Result
    causes: tuple[Cause, ...]


@dataclass(frozen=True)
class TuningResult:
    trials: tuple[Trial, ...]
    """The present settings come first."""
    best: Trial
    """On the searched period alone."""
    verdict: Verdict
    most_unserved: float
    searched_from: float
    later_from: float
    end: float
    causes: tuple[Cause, ...]
    levers: tuple[Lever, ...]
    """Over both periods, and the most valuable first."""

    @property
    def change(self) -> Change:
        return self.best.change if self.verdict == "confirmed" else {}


def candidates(settings: Settings) -> list[Change]:
    """`max_cpu` is never raised: totals cannot show the overload of single hosts that it guards against."""
    policy = settings.policy
    roomier = round(policy.max_cpu * 0.85, 2)
    wanted: list[Change] = [{"strategy": "forecast", "risk": risk} for risk in _RISKS]
    wanted += [{"strategy": "forecast", "risk": risk, "max_cpu": roomier} for risk in (0.125, 1.0) if roomier]
    wanted.append({"strategy": "threshold"})
    changes = ({key: value for key, value in change.items() if getattr(policy, key) != value} for change in wanted)
    return [{}, *filter(None, changes)]


def tune(
    trace: TotalsTrace | VmTrace,
    settings: Settings,
    most_unserved: float,
    progress: Callable[[int], None],
    obstacles: Mapping[str, str],
    commitments: Commitments = NO_COMMITMENTS,
) -> TuningResult:
    """`progress` is told the percentage done. `obstacles` say, by name, why VMs cannot move and hosts cannot sleep."""
    if len(trace.times) < _FEWEST_ROWS:
        have, need = (span(rows * trace.step) for rows in (len(trace.times), _FEWEST_ROWS))
        raise BadInputError(f"there is only {have} of demand to replay, and tuning needs at least {need}")
    start, split = (float(trace.times[int(share * len(trace.times))]) for share in (_WARM_UP_SHARE, _SEARCHED_SHARE))
    end, changes = float(trace.times[-1]) + trace.step, candidates(settings)
    with _shared(trace) as load, ProcessPoolExecutor(min(os.cpu_count() or 1, 4), get_context("spawn")) as processes:

        def run_all(variants: list[Settings], done: int, then: int) -> list[_Run]:
            runs, watched = [], [variant is settings for variant in variants]
            for run in processes.map(partial(_run, load, commitments, (start, split, end)), variants, watched):
                runs.append(run)
                progress(done + (then - done) * len(runs) // len(variants))
            return runs

        # The present settings and the boldest show which of the others can matter.
        risks = (change for change in changes if change.get("risk") == _RISKS[-1])
        first = [{}, *risks, *(change for change in changes if change == {"strategy": "threshold"})]
        runs = run_all([settings, *(settings.changed("policy", **change) for change in first[1:])], 0, 25)
        present = runs[0]
        safe = max(present.searched.unserved_percent, present.later.unserved_percent) <= most_unserved
        alike = _RISKS[-1] > settings.policy.risk and all(_alike(run.whole, present.whole) for run in runs[1:2])
        rest = [] if safe and alike else [change for change in changes if change not in first]
        possible = options(trace, settings, {cause.cause for cause in present.causes}, obstacles)
        variants = [settings.changed("policy", **change) for change in rest]
        runs += run_all([*variants, *(option.settings for option in possible)], 25, 100)
    progress(100)
    tried = sorted(zip([*first, *rest], runs, strict=False), key=lambda pair: changes.index(pair[0]))
    trials = tuple(Trial(change, run.searched, run.later) for change, run in tried)
    weighed = [*zip(possible, runs[len(tried) :], strict=True), *_bolder(settings, tried)]
    levers = [_lever(option, run.whole, present.whole) for option, run in weighed]
    levers.sort(key=lambda lever: -round(lever.points, 1))  # of two that save alike, the milder stays first
    best, verdict = advise(trials, most_unserved)
    if verdict == "keep" and any(lever.worthwhile for lever in levers):
        verdict = "trade-off"
    return TuningResult(trials, best, verdict, most_unserved, start, split, end, present.causes, tuple(levers))


@contextmanager
def _shared(trace: TotalsTrace | VmTrace) -> Iterator[Callable[[], TotalsTrace | VmTrace]]:
    """Gives the trace in any process. Its arrays are in files that all of them map, so that none holds a copy."""
    arrays = {name: array for name, array in vars(trace).items() if isinstance(array, np.ndarray)}
    with TemporaryDirectory(prefix="powerd-") as folder:
        try:
            for name, array in arrays.items():
                np.save(Path(folder, name), array)
        except OSError as error:
            raise PowerdError(f"cannot keep the trace in {folder}: {error}; name another place with TMPDIR") from None
        without: dict[str, Any] = dict.fromkeys(arrays)
        yield partial(_mapped, replace(trace, **without), Path(folder))


def _mapped(trace: TotalsTrace | VmTrace, folder: Path) -> TotalsTrace | VmTrace:
    arrays: dict[str, Any] = {file.stem: np.asarray(np.load(file, mmap_mode="r")) for file in folder.iterdir()}
    return replace(trace, **arrays)


def _run(
    load: Callable[[], TotalsTrace | VmTrace],
    commitments: Commitments,
    times: tuple[float, float, float],
    settings: Settings,
    watched: bool,
) -> _Run:
    counter = _CauseCounter(times[0], times[2])
    # The controller never looks ahead, so one replay serves both periods.
    played = replay(load(), settings, watch=counter.add if watched else None, commitments=commitments)

    def result(since: float, until: float) -> Result:
        score, always_on = played.score(since, until), played.curves["always-on"].score(since=since, until=until)
        return Result(score.saving(always_on), score.unserved_percent, score.boots * 86400 / (until - since))

    return _Run(result(*times[:2]), result(*times[1:]), result(times[0], times[2]), counter.causes())


class _CauseCounter:
    """Looks at evenly spaced ticks, since a breakdown costs more than a tick."""

    def __init__(self, start: float, end: float) -> None:
        self._due, self._seconds = start, (end - start) / _MOST_BREAKDOWNS
        self._seen = 0
        self._ticks: Counter[str] = Counter()
        self._hosts: Counter[str] = Counter()

    def add(self, decision: Decision) -> None:
        now = decision.situation.now
        if now >= self._due and decision.situation.fresh_sample and (breakdown := decision.breakdown()):
            self._due, self._seen = now + self._seconds, self._seen + 1
            self._ticks.update(part.cause for part in breakdown.parts)
            self._hosts.update({part.cause: part.hosts for part in breakdown.parts})

    def causes(self) -> tuple[Cause, ...]:
        seen, ticks = self._seen, self._ticks
        return tuple(Cause(name, 100 * ticks[name] / seen, hosts / seen) for name, hosts in self._hosts.most_common())


def _alike(one: Result, other: Result) -> bool:
    return abs(one.saved_percent - other.saved_percent) < _WORTHWHILE_POINTS


def _gains(result: Result, present: Result) -> bool:
    return result.saved_percent - present.saved_percent >= _WORTHWHILE_POINTS


def _bolder(settings: Settings, tried: Sequence[tuple[Change, _Run]]) -> list[tuple[Option, _Run]]:
    """The higher `risk` that saves most, or the lowest that comes close to it."""
    higher = [
        (float(change["risk"]), run)
        for change, run in tried
        if change.keys() == {"risk"} and float(change["risk"]) > settings.policy.risk
    ]
    if not higher:
        return []
    most = max((run.whole for _, run in higher), key=lambda result: result.saved_percent)
    risk, run = next(pair for pair in higher if _alike(pair[1].whole, most))
    words = f"it accepts about {risk / settings.policy.risk:g} times the chance of a CPU shortage"
    return [(Option("risk", f"policy.risk: {risk:g}", words, settings), run)]


def _lever(option: Option, result: Result, present: Result) -> Lever:
    return Lever(option.kind, option.change, result.saved_percent - present.saved_percent, result, option.risk)


def advise(trials: Sequence[Trial], most_unserved: float) -> tuple[Trial, Verdict]:
    present = trials[0]
    if not (safe := [trial for trial in trials if trial.searched.unserved_percent <= most_unserved]):
        return min(trials, key=lambda trial: trial.searched.unserved_percent), "out-of-reach"
    must_change = present not in safe
    if not (worthwhile := [trial for trial in safe if must_change or _gains(trial.searched, present.searched)]):
        return present, "keep"
    enough = max(trial.searched.saved_percent for trial in worthwhile) - _WORTHWHILE_POINTS
    close = [trial for trial in worthwhile if trial.searched.saved_percent >= enough]
    best = min(close, key=lambda trial: (trial.searched.unserved_percent, trial.searched.boots_per_day))
    better = must_change or _gains(best.later, present.later)
    return best, "confirmed" if better and best.later.unserved_percent <= most_unserved else "unconfirmed"
