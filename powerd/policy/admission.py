"""Gives VMs that wait a host, as a user of `powerd place` would."""

import numpy as np

from powerd.cluster.situation import Situation
from powerd.cluster.states import HostState
from powerd.placement.filters import fitting
from powerd.placement.guest import existing_guest
from powerd.placement.layout import Layout
from powerd.placement.ranking import choose, least_short
from powerd.policy.plugins import Plugins
from powerd.policy.routes import hardest_first

# When more than a few VMs start at once, the scorers are asked once for a batch, which follows its first while it can.
_FEW = 50
_LARGEST_BATCH = 16


def admit(situation: Situation, plugins: Plugins) -> list[tuple[int, int]]:
    """Pairs of VM and host. A VM is left waiting only if no running host has the memory and may take it."""
    snapshot, ledger = situation.snapshot, situation.ledger
    if not len(waiting := np.flatnonzero(snapshot.vms.waiting)):
        return []
    layout = Layout(situation)
    running = snapshot.hosts.readable & (ledger.hosts_in(HostState.ON) | ledger.hosts_in(HostState.DRAINING))
    placed, homeless = [], []
    host, batch = None, min(_LARGEST_BATCH, 1 + len(waiting) // _FEW)
    for number, guest in enumerate(hardest_first(layout, [existing_guest(situation, vm) for vm in waiting.tolist()])):
        hosts = (layout.open & fitting(layout, guest)).nonzero()[0]
        if number % batch:
            host = least_short(layout, guest, hosts, host)
        else:
            host = choose(layout, guest, plugins.scorers, hosts, safe=False)
        if host is None:
            homeless.append(guest)
        else:
            layout.put(guest, host)
            placed.append((guest.rows[0], host))
    if homeless:
        layout.release_promises()
    for guest in homeless:
        hosts = (running & fitting(layout, guest, urgent=True)).nonzero()[0]
        if (host := choose(layout, guest, plugins.scorers, hosts, safe=False)) is not None:
            layout.put(guest, host)
            placed.append((guest.rows[0], host))
    return placed
