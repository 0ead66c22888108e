"""Adds past demand to a pool's history, or takes it out again. What the daemon recorded never changes."""

import math
import os
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from powerd.cluster.columns import Floats, Mask
from powerd.cluster.reasons import core_count, counted, span
from powerd.cluster.records import Request
from powerd.errors import BadInputError, PowerdError
from powerd.files.columns import TraceColumns
from powerd.files.demand import TotalsTrace, VmTrace, check_steps, completed, resample, resample_vms
from powerd.files.history import coarse_words
from powerd.files.traces import cpu_unit_words, in_cores, memory_unit
from powerd.files.writing import iso
from powerd.settings.root import Settings
from powerd.store.client import Client
from powerd.units import DAY, MEBIBYTES

_STALE_SECONDS = 7 * DAY


@dataclass(frozen=True)
class Queries:
    cpu: str
    vcpus: str | None
    memory: str | None
    resident: str | None = None
    vm_label: str | None = None
    """With it, each query gives a series for each VM."""


@dataclass(frozen=True)
class Import:
    """The counts are of forecast steps."""

    pool: str
    dry_run: bool
    start: str
    end: str
    step_seconds: float
    added: int
    already_there: int
    gaps: int
    mean_cpu: float
    peak_cpu: float
    peak_vcpus: float | None
    peak_memory_mib: float | None
    notes: list[str]
    vms: int
    vm_steps_added: int
    """Steps that gained each VM's figures, whether or not they had totals."""
    replaced: int
    """Steps of earlier imports that were removed first."""
    read_as: Mapping[str, str]


@dataclass(frozen=True)
class Removal:
    """The counts are of forecast steps."""

    pool: str
    dry_run: bool
    start: str | None
    last: str | None
    removed: int
    vm_steps_removed: int
    recorded_kept: int


def queried_history(
    url: str, queries: Queries, units: TraceColumns, start: float, end: float, step: float
) -> TotalsTrace | VmTrace:
    import pandas as pd

    from powerd.files.prometheus import Prometheus

    check_steps(end - start, step)
    unit = memory_unit(units.memory_unit or "bytes")
    mib = MEBIBYTES[unit]
    times = np.arange(math.ceil(start / step), math.floor(end / step), dtype=np.float64) * step
    places: dict[str, int] = {}
    with closing(Prometheus(url, os.environ)) as server:

        def ask(query: str) -> "pd.Series[float]":
            """By a number for each VM and step. Totals count as one VM."""
            # A query looks back from the time at which it is evaluated, so a step's figure is the one at its end.
            found = server.by_label(query, times + step, step, queries.vm_label)
            if not any(series.size for series in found.values()):
                raise BadInputError(f"Prometheus has no values for {query!r} from {iso(start // 1)} to {iso(end // 1)}")
            cells = [places.setdefault(name, len(places)) * len(times) + at for name, (at, _) in found.items()]
            return pd.Series(np.hstack([values for _, values in found.values()]), np.hstack(cells).astype(np.int64))

        used = ask(queries.cpu)
        vcpus, memory, resident = (
            None if query is None else np.asarray(worth * ask(query).reindex(used.index), np.float64)
            for query, worth in ((queries.vcpus, 1), (queries.memory, mib), (queries.resident, mib))
        )
    cpu = in_cores(np.asarray(used, np.float64), units.cpu_unit or "cores", vcpus)
    known = ~np.isnan(cpu)
    vm, number = np.divmod(used.index.to_numpy()[known], len(times))
    numbers, row = np.unique(number, return_inverse=True)
    sizes = [None if size is None else size[known] for size in (vcpus, memory, resident)]
    read_as = {
        "vm": queries.vm_label and f"the label {queries.vm_label!r}",
        "cpu": f"{queries.cpu!r} {cpu_unit_words(units.cpu_unit or 'cores')}",
        "vcpus": queries.vcpus and repr(queries.vcpus),
        "memory": queries.memory and f"{queries.memory!r} in {unit}",
        "resident": queries.resident and f"{queries.resident!r} in {unit}",
    }
    trace = (
        TotalsTrace(times[numbers], step, cpu[known], *sizes[:2])
        if queries.vm_label is None
        else completed(VmTrace(times[numbers], step, tuple(places), row, vm, cpu[known], *sizes))
    )
    return replace(trace, read_as={figure: words for figure, words in read_as.items() if words})


def proxmox_history(settings: Settings, start: float, end: float) -> tuple[VmTrace, float]:
    """`settings` are one pool's. Also gives the length of the longest row."""
    from powerd.platforms.proxmox.history import read_history

    step = max(settings.forecast.step, 60)
    node, found = read_history(settings, start, end, step)
    if not (found := [each for each in found if len(each.steps)]):
        raise PowerdError(f"{node} has no history yet of any guest that ran from {iso(start // 1)} to {iso(end // 1)}")
    uses = Counter(each.guest.name for each in found)
    names = tuple(g.name if uses[g.name] == 1 else f"{g.name} ({g.id})" for g in (each.guest for each in found))
    numbers, row = np.unique(np.hstack([each.steps for each in found]), return_inverse=True)
    vm = np.repeat(np.arange(len(found)), [len(each.steps) for each in found])
    cpu, vcpus, memory, resident = np.hstack([each.figures for each in found])
    longest = max(each.longest_row for each in found)
    trace = completed(
        VmTrace(np.asarray(numbers * step, np.float64), step, names, row, vm, cpu, vcpus, memory, resident)
    )
    read_as = {"cpu": f"{node}'s RRD data: cpu times maxcpu", "memory": "maxmem; for a container, the peak of mem"}
    return replace(trace, read_as=read_as, caveat=coarse_words(longest)), longest


def add_history(
    past: TotalsTrace | VmTrace,
    settings: Settings,
    pool: str,
    period: tuple[float, float],
    now: float,
    dry_run: bool,
    replacing: bool = False,
) -> Import:
    """`replacing` first removes what earlier imports put between the source's first step and its last."""
    source = past.totals()
    if settings.forecast.follow == "vcpus" and source.vcpus is None:
        raise BadInputError("forecast.follow is vcpus, but the source has none; give --vcpus-column or --vcpus-query")
    step, (start, end) = settings.forecast.step, period
    reach = 2 * max(step, source.step)
    near = (source.times > start - reach) & (source.times < end + reach)
    trace = resample(source.rows(near), step)
    trace = trace.rows((trace.times >= start) & (trace.times < end))
    # A step that is not over would stand in the way of what the daemon is about to measure.
    unfinished = trace.times + step > now
    trace = trace.rows(~unfinished)
    if not len(trace.times):
        raise BadInputError(
            f"the source runs from {iso(source.times[0])} to {iso(source.times[-1] + source.step)}, "
            f"and fills no step of {span(step)} that is both past and within --since and --until"
        )
    first, after = float(trace.times[0]), float(trace.times[-1]) + step
    client = Client.for_settings(settings)
    covered = first - step / 1000, after - step / 1000
    totals, of_vms = client.origins(pool, *covered), client.origins(pool, *covered, vms=True)
    earlier, new = _imported(totals, of_vms), trace.rows(~_overlap(trace, totals, replacing))
    added, vms, vm_times = len(new.times), 0, trace.times[:0]
    if (added or (replacing and earlier)) and not dry_run:
        added = client.import_samples(pool, new.samples(), covered if replacing else None)
        client.add_request(Request("imported", now))
    if isinstance(past, VmTrace):
        vms, vm_times = len(past.names), trace.times[~_overlap(trace, of_vms, replacing)]
        if not dry_run:
            client.import_vm_samples(pool, resample_vms(past, near, vm_times, step))
    notes = _notes(source, trace, settings.for_pool(pool), int(unfinished.sum()), now)
    notes += filter(None, [past.caveat])
    if earlier and not replacing:
        notes.append(f"kept {counted(len(earlier), 'step')} of an earlier import; --replace puts these in their place")
    if earlier and replacing:
        beside = _imported(client.origins(pool, first - DAY, after + DAY)) - earlier
        if beside:  # as when the earlier import was in another time zone
            notes.append("imported steps just outside this period stay; if they are wrong too, use `import --remove`")
    return Import(
        pool=pool,
        dry_run=dry_run,
        start=iso(first),
        end=iso(after),
        step_seconds=step,
        added=added,
        already_there=len(trace.times) - added,
        gaps=round((after - first) / step) - len(trace.times),
        mean_cpu=float(trace.cpu.mean()),
        peak_cpu=float(trace.cpu.max()),
        peak_vcpus=_peak(trace.vcpus),
        peak_memory_mib=_peak(trace.memory_mib),
        notes=notes,
        vms=vms,
        vm_steps_added=len(vm_times),
        replaced=len(earlier) * replacing,
        read_as=past.read_as,
    )


def remove_history(settings: Settings, pool: str, period: tuple[float, float], now: float, dry_run: bool) -> Removal:
    client = Client.for_settings(settings)
    totals, vms = client.origins(pool, *period), client.origins(pool, *period, vms=True)
    times = _imported(totals, vms)
    if times and not dry_run:
        client.import_samples(pool, (), replacing=period)
        client.add_request(Request("imported", now))
    start, last = (iso(min(times)), iso(max(times))) if times else (None, None)
    removed = sum(totals.values())
    return Removal(pool, dry_run, start, last, removed, sum(vms.values()), len(totals) - removed)


def _imported(*origins: Mapping[float, bool]) -> set[float]:
    return {time for steps in origins for time, imported in steps.items() if imported}


def _overlap(trace: TotalsTrace, origins: Mapping[float, bool], replacing: bool) -> Mask:
    """Which steps have a sample that stays, even one that was stored with another `forecast.step`."""
    stored = np.array([time for time, imported in origins.items() if not (imported and replacing)])
    margin = trace.step / 1000
    return np.searchsorted(stored, trace.times - margin) < np.searchsorted(stored, trace.times + trace.step - margin)


def _peak(values: Floats | None) -> float | None:
    return None if values is None or np.isnan(values).all() else float(np.nanmax(values))


def _notes(source: TotalsTrace, trace: TotalsTrace, settings: Settings, unfinished: int, now: float) -> list[str]:
    notes = []
    if unfinished > 1:
        notes.append(f"left out {span(unfinished * trace.step)} in the future; check the source's time zone")
    if source.step > 1.5 * trace.step:
        notes.append(f"the rows are {span(source.step)} apart, so each figure is held that long, and hides any bursts")
    if (age := now - trace.times[-1]) > _STALE_SECONDS:
        notes.append(f"this history ended {span(age)} ago, and forecasts learn from the latest weeks")
    cores = [host.cores for host in settings.hosts if host.cores]
    if cores and len(cores) == len(settings.hosts) and trace.cpu.mean() > sum(cores):
        notes.append(f"the mean is above the pool's {core_count(sum(cores))}; check the unit (--cpu-unit)")
    return notes
