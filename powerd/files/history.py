"""A pool's recorded history as a trace."""

import glob
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from powerd.cluster.reasons import span
from powerd.cluster.status import VmStatus
from powerd.errors import BadInputError, PowerdError
from powerd.files.demand import TotalsTrace, VmTrace, check_readings, completed, slots, usual_step
from powerd.files.writing import iso
from powerd.settings.root import Settings
from powerd.store.client import Client

_ENOUGH_VM_SECONDS = 7 * 86400
_ENOUGH_OF_THE_CPU = 0.9


def recorded_trace(
    settings: Settings, pool: str, since: float, until: float, vms: bool | None
) -> TotalsTrace | VmTrace:
    """Unless `vms` chooses, it is of VMs if they cover a week or half of the history, and nearly all of its CPU."""
    client = Client.for_settings(settings)
    missing = f"since {iso(since // 1)}; it comes from `powerd run` and `powerd import`"
    if len(samples := client.history(pool, since, until)) < 2:
        raise PowerdError(f"pool {pool!r} has no history {missing}")
    times, cpu, vcpus, memory_mib = np.array(samples).T
    if settings.forecast.follow == "vcpus" and np.isnan(vcpus).all():
        raise BadInputError("forecast.follow is vcpus, and the history has no vCPUs")
    totals = TotalsTrace(times, float(np.median(np.diff(times))), cpu, vcpus, memory_mib)
    enough = min(_ENOUGH_VM_SECONDS / totals.step, len(times) / 2)
    if vms is False or (vms is None and len(client.vm_times(pool, since, until)) < enough):
        return totals
    trace = recorded_vms(client, pool, since, until)
    if vms and not trace:
        raise PowerdError(f"pool {pool!r} has no history of VMs {missing}")
    if trace and (vms or trace.cpu.sum() >= _ENOUGH_OF_THE_CPU * cpu[np.isin(times, trace.times)].sum()):
        return trace
    return totals


def recorded_vms(client: Client, pool: str, since: float, until: float) -> VmTrace | None:
    """None if there are not even two steps. A size that the history lacks is the one that the daemon last saw."""
    times = np.array(client.vm_times(pool, since, until))
    if len(times) < 2:
        return None
    step = usual_step(np.diff(times))
    times = times[np.unique(slots(times, step), return_index=True)[1]]  # `forecast.step` may once have been shorter
    row_of = {time: row for row, time in enumerate(times.tolist())}
    places: dict[str, int] = {}
    listed: tuple[str, ...] = ()
    columns, count, steps = np.zeros(0, np.int64), 0, []
    for sample in client.vm_history(pool, since, until):
        if sample.names is not listed:
            listed = sample.names
            columns = np.array([places.setdefault(name, len(places)) for name in listed], np.int64)
        if sample.time in row_of:
            ran = np.flatnonzero(~np.isnan(sample.figures[0]))
            check_readings(count := count + len(ran))
            steps.append((np.full(len(ran), row_of[sample.time]), columns[ran], sample.figures[:, ran]))
    if not count:
        return None
    row, vm, figures = (np.concatenate(parts, axis=-1) for parts in zip(*steps, strict=True))
    steps.clear()
    seen = {one.name: one for one in (*client.in_other_mode().inventory(pool), *client.inventory(pool))}
    for sizes, figure in zip(figures[1:3], ("vcpus", "memory_mib"), strict=True):
        unknown = (np.bincount(vm, ~np.isnan(sizes)) == 0)[vm]
        sizes[unknown] = np.array([getattr(seen.get(name), figure, np.nan) for name in places])[vm[unknown]]
    return completed(VmTrace(times, step, tuple(places), row, vm, *figures))


def tied_vms(client: Client, pool: str) -> list[VmStatus]:
    """Those that could not leave their hosts at the latest tick, in either mode, or at a later import."""
    ticked = {view: status.time for view in (client, client.in_other_mode()) if (status := view.status(pool))}
    latest = max(ticked, key=ticked.__getitem__, default=client)
    if (survey := client.survey(pool)) and survey.time > ticked.get(latest, 0):
        return list(survey.tied)
    return [vm for vm in latest.inventory(pool) if vm.stays]


def coarse_words(row_seconds: float) -> str:
    return f"the imported history has rows of up to {span(row_seconds)}, and coarse rows hide bursts"


def with_ties(trace: VmTrace, settings: Settings, tied: Sequence[VmStatus]) -> tuple[VmTrace, Settings]:
    """The VMs start on the hosts where they really are, and stay there."""
    homes = {vm.name: vm.host for vm in tied if vm.host}
    return replace(trace, homes=homes), pinning(settings, (vm.name for vm in tied), settings.placement.pinned)


def pinning(settings: Settings, names: Iterable[str], kept: tuple[str, ...]) -> Settings:
    """`placement.pinned` becomes the `kept` patterns and these names, which are never read as patterns."""
    return settings.changed("placement", pinned=(*kept, *sorted(map(glob.escape, names))))
