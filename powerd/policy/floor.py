"""The least that stays on, whatever the forecast says."""

from collections.abc import Container, Iterator
from dataclasses import replace

import numpy as np

from powerd.cluster.columns import NOWHERE, Floats, Ints, Mask
from powerd.cluster.reasons import Reason
from powerd.cluster.situation import Situation
from powerd.cluster.snapshot import Hosts, Quorum

_ROUNDING = 1e-9
# This bounds the search.
_MOST_LOSSES = 8


def floor_breach(situation: Situation, staying: Mask, destination: Ints, excused: Container[int] = ()) -> Reason | None:
    """Why the `staying` hosts would be too few, with each VM on its `destination`. `excused` VMs may be stranded."""
    if breach := too_little(situation, staying):
        return breach
    return next((why for vm, why in stranded_vms(situation, staying, destination).items() if vm not in excused), None)


def breach_without(situation: Situation, host: int, staying: Mask, before: Ints, after: Ints) -> Reason | None:
    """Why `host` may not leave only the `staying` ones, with the VMs going from `before` to `after`.

    A VM that is stranded even while the host stays on is no reason to keep it.
    """
    if not (breach := floor_breach(situation, staying, after)) or breach.code != "floor-fit":
        return breach
    with_host = staying.copy()
    with_host[host] = True
    return floor_breach(situation, staying, after, stranded_vms(situation, with_host, before))


def maintenance_breach(situation: Situation, host: int, staying: Mask, after: Ints | None = None) -> Reason | None:
    """Why the `staying` hosts are too few to do without one that an operator drains.

    With `after`, where the VMs will then be, each must also fit somewhere if its host fails, unless it does not now.
    """
    ledger, hosts = situation.ledger, situation.snapshot.hosts
    if ledger.maintenance[host].uses_spare:
        situation = without_spares(situation)
    breach = quorum_breach(situation.snapshot.hosts, staying & ~situation.paused) or too_little(situation, staying)
    if not breach and after is not None:
        excused = stranded_vms(
            situation, staying | (ledger.in_maintenance & hosts.readable), situation.snapshot.vms.host
        )
        breach = floor_breach(situation, staying, after, excused)
    # A batch scheduler is meant to fill every node.
    return None if breach and situation.is_batch and breach.code.startswith("floor-") else breach


def without_spares(situation: Situation) -> Situation:
    """As if no host could fail."""
    snapshot = replace(situation.snapshot, hosts=without_spare_votes(situation.snapshot.hosts))
    return replace(situation, snapshot=snapshot, settings=situation.settings.changed("policy", spare_hosts=0))


def without_spare_votes(hosts: Hosts) -> Hosts:
    return replace(hosts, quorums=tuple(quorum._replace(spares=0) for quorum in hosts.quorums))


def too_little(situation: Situation, staying: Mask) -> Reason | None:
    policy = situation.settings.policy
    count, spares = int(np.count_nonzero(staying)), policy.spare_hosts
    if count < policy.min_hosts:
        return Reason("min-hosts", "min_hosts is {least}", least=policy.min_hosts)
    if count < spares:
        return Reason("spare-hosts", "spare_hosts is {spares}", spares=spares)
    loss = Reason("loss", " after losing {n:count host}", n=spares) if spares else ""
    # After a failure the survivors may run full.
    cores = _without_largest(situation.snapshot.hosts.cores[staying], spares)
    if situation.load > cores + _ROUNDING:
        template = "demand is {load:cores}, and {left:n} would be left{loss}"
        return Reason("floor-cpu", template, load=max(situation.load, 0.1), left=cores, loss=loss)  # never shown as 0
    used, promised = situation.snapshot.demand[2], situation.promised_mib
    if not used + promised:
        return None
    mib = _without_largest((situation.usable_mib + situation.snapshot.hosts.huge_mib)[staying], spares)
    if used + promised > mib + _ROUNDING:
        kept = Reason("promised", " and {mib:mib} is kept for shut-off VMs", mib=promised) if promised else ""
        template = "{used:mib} of memory is in use{kept}, and {left:mib} would be left{loss}"
        return Reason("floor-memory", template, used=used, kept=kept, left=mib, loss=loss)
    return None


def quorum_breach(hosts: Hosts, voting: Mask) -> Reason | None:
    """Why the `voting` hosts would be too few for the platform."""
    for quorum, left in _short_quorums(hosts, voting):
        loss = Reason("loss", " after losing {n:count host}", n=quorum.spares) if quorum.spares else ""
        template = "{name} needs {least:count vote}, and {left:n} would be left{loss}"
        return Reason("quorum", template, name=quorum.name, least=quorum.least, left=left, loss=loss)
    return None


def missing_votes(situation: Situation, staying: Mask) -> Floats:
    """What each other host would add to the quorums that are short. A paused host is not counted on."""
    votes = np.zeros(len(staying))
    for quorum, _ in _short_quorums(situation.snapshot.hosts, staying & ~situation.paused):
        votes[list(quorum.votes)] += list(quorum.votes.values())
    return votes * ~staying


def _short_quorums(hosts: Hosts, voting: Mask) -> Iterator[tuple[Quorum, float]]:
    for quorum in hosts.quorums:
        votes = [count for host, count in quorum.votes.items() if voting[host]]
        if (left := _without_largest(np.array(votes, np.float64), quorum.spares)) < quorum.least:
            yield quorum, left


def _without_largest(sizes: Floats, count: int) -> float:
    return float(np.sort(sizes)[:-count].sum() if count else sizes.sum())


def _plainly_fits(situation: Situation, staying: Mask, destination: Ints) -> bool:
    """A quick proof for the usual case: there would be room even if every VM were as large as the largest."""
    hosts, vms, spares = situation.snapshot.hosts, situation.snapshot.vms, situation.settings.policy.spare_hosts
    if vms.huge.any():
        return False
    mib, cells = vms.memory_mib * situation.committed, destination - NOWHERE
    free = situation.usable_mib - hosts.fixed_mib - np.bincount(cells, mib, len(hosts) + 1)[1:]
    slots = np.maximum(free, 0) // max(1.0, float(mib.max())) * staying
    slots[[host for barred in vms.barred for host in barred]] = 0
    most_vms = int(np.bincount(cells, minlength=2)[1:].max())
    return _without_largest(slots, spares) >= spares * most_vms


def stranded_vms(situation: Situation, staying: Mask, destination: Ints) -> dict[int, Reason]:
    """Sums can fit where VMs do not, so restart the lost hosts' VMs on paper. Gives those that find no room."""
    hosts, vms, spares = situation.snapshot.hosts, situation.snapshot.vms, situation.settings.policy.spare_hosts
    if not (spares and len(vms) and situation.committed.any()) or _plainly_fits(situation, staying, destination):
        return {}
    counted = np.flatnonzero(situation.committed)
    home, mib, huge = destination[counted], vms.memory_mib[counted], vms.huge[counted]

    def by_host(values: Floats) -> Floats:
        return np.bincount(home, values, len(hosts)).astype(np.float64, copy=False)

    used_mib = by_host(mib)
    room = np.stack(
        [
            situation.usable_mib - hosts.fixed_mib - by_host(mib * ~huge),
            hosts.huge_mib - by_host(mib * huge),
        ]
    )
    size_mib = hosts.memory_mib + hosts.huge_mib
    stranded: dict[int, Reason] = {}
    tried = set()

    def lose_first_by(*keys: Floats) -> None:
        if (lost := tuple(sorted(np.lexsort((*keys, staying))[-spares:].tolist()))) not in tried:
            tried.add(lost)
            survivors, gone = staying.copy(), np.zeros(len(hosts), np.bool_)
            survivors[list(lost)], gone[list(lost)] = False, True
            for vm in _unplaced(situation, counted[gone[home]], survivors, room.copy()):
                template, names = "{vm} would fit nowhere if {lost:names} failed", [hosts.names[host] for host in lost]
                stranded.setdefault(vm, Reason("floor-fit", template, vm=vms.names[vm], lost=names))

    # Among hosts of one size, the fullest and the one with the largest VM are the hardest to replace.
    lose_first_by(used_mib, size_mib)
    lose_first_by(used_mib, hosts.cores)
    # A VM that is known to be stranded must not hide the next largest.
    for _ in range(_MOST_LOSSES):
        known, largest_vm = len(stranded), np.zeros(len(hosts))
        np.maximum.at(largest_vm, home, mib * ~np.isin(counted, list(stranded)) if stranded else mib)
        lose_first_by(largest_vm, size_mib)
        if len(stranded) == known:
            break
    return stranded


def _unplaced(situation: Situation, displaced: Ints, survivors: Mask, room: Floats) -> Iterator[int]:
    """Largest first, each where it fits most tightly. The sums have shown that there is CPU enough."""
    hosts, vms = situation.snapshot.hosts, situation.snapshot.vms
    displaced = displaced[np.argsort(-vms.memory_mib[displaced], kind="stable")]
    for vm in displaced[: _doubtful(situation, displaced, survivors, room[0])].tolist():
        memory = room[int(vms.huge[vm])]
        possible = np.ones(len(hosts), np.bool_)
        possible[[*vms.barred[vms.kind[vm]], vms.host[vm]]] = False
        if vm in vms.blockers or not possible.any():
            continue  # it is tied to its host, so no spare is meant for it
        possible[vms.host[vm]] = True
        fits = survivors & possible & (memory >= vms.memory_mib[vm] - _ROUNDING)
        if not fits.any():
            # A host that has never been seen may yet be large enough.
            if hosts.cores[possible].all() or (situation.usable_mib[survivors & possible] >= vms.memory_mib[vm]).any():
                yield vm
            continue
        memory[np.where(fits, memory, np.inf).argmin()] -= vms.memory_mib[vm]


def _doubtful(situation: Situation, displaced: Ints, survivors: Mask, free: Floats) -> int:
    """How many of the VMs, largest first, need to be tried. The rest fit wherever those before them went."""
    vms = situation.snapshot.vms
    if vms.huge[displaced].any():
        return len(displaced)
    open_to_all = survivors.copy()
    open_to_all[[host for kind in set(vms.kind[displaced].tolist()) for host in vms.barred[kind]]] = False
    sizes = vms.memory_mib[displaced]
    # To shut a VM out, those before it must take more than this from the hosts.
    slack = np.maximum(free[open_to_all] - sizes[:, None], 0).sum(axis=1)
    doubtful = np.flatnonzero(sizes.cumsum() - sizes >= slack)
    return int(doubtful[-1]) + 1 if len(doubtful) else 0
