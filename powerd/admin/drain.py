"""Takes hosts out of service for an operator, and gives them back. It acts in either mode, with or without a daemon."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from powerd.admin.follower import Follower
from powerd.admin.live_state import read_live_state
from powerd.admin.place import read_situation
from powerd.cluster.actions import Wake
from powerd.cluster.ports import Capabilities
from powerd.cluster.reasons import Reason, counted, some_names, span
from powerd.cluster.records import Request
from powerd.cluster.situation import Situation
from powerd.cluster.states import HostRecord, HostState
from powerd.control import timeouts
from powerd.control.hooks import Hooks
from powerd.control.last_known_state import with_standbys
from powerd.control.operations import HostOperations, tell_drained
from powerd.control.pool import Adapters, real_adapters
from powerd.control.requests import with_requests
from powerd.control.switch_proof import SwitchProofs
from powerd.errors import PowerdError
from powerd.policy.floor import maintenance_breach
from powerd.policy.maintenance import off_obstacle
from powerd.policy.plan_builder import load_plugins
from powerd.policy.planner import plan_drains
from powerd.settings.root import Settings

Tell = Callable[[str], None]


@dataclass(frozen=True)
class DrainOrder:
    hosts: Sequence[str]
    off: bool = False
    use_spare: bool = False
    ignore_needed: bool = False
    """The drain itself takes nothing from those that need a host, but it invites a reboot."""

    def requests(self) -> list[Request]:
        facts = {"off": float(self.off), "use_spare": float(self.use_spare)}
        return [Request("drain", time.time(), host, facts=facts) for host in self.hosts]


@dataclass(frozen=True)
class HostDrain:
    """What a drain of one host is expected to come to, and later what it came to."""

    host: str
    moves: list[dict[str, str]] = field(default_factory=list)
    """Each with `vm` and `target`."""
    stuck: list[dict[str, str]] = field(default_factory=list)
    """Each with `vm` and `why`."""
    jobs: int = 0
    obstacles: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    drained: bool = False


@dataclass
class Preview:
    refusals: list[str] = field(default_factory=list)
    """With any of these, nothing is done."""
    wakes: list[str] = field(default_factory=list)
    hosts: list[HostDrain] = field(default_factory=list)

    def lines(self, *, off: bool = False) -> list[str]:
        """Bad news first."""
        bad = [*self.refusals, *(f"{h.host}: {text}" for h in self.hosts for text in (*h.obstacles, *h.warnings))]
        wakes = [f"to wake: {', '.join(self.wakes)}"] if self.wakes else []
        steps = (f"{host.host}: {_describe(host)}{'; then it is powered off' * off}" for host in self.hosts)
        return bad if self.refusals else [*bad, *wakes, *steps]


def preview(settings: Settings, order: DrainOrder) -> Preview:
    """What the daemon's own planner makes of the real cluster. It changes nothing."""
    found = Preview()
    for seen, adapters in _read_pools(settings, order):
        _preview_pool(seen, adapters, order, found)
    return found


def present_breach(settings: Settings, order: DrainOrder) -> Reason | None:
    """Why the other hosts that are in service at this moment would not keep the floor."""
    for seen, _ in _read_pools(settings, order):
        situation = _as_ordered(seen, order)
        for row in (row for name, row in seen.fleet.row_of.items() if name in order.hosts):
            if breach := maintenance_breach(situation, row, situation.serving, situation.destination):
                return breach
    return None


def _read_pools(settings: Settings, order: DrainOrder) -> Iterator[tuple[Situation, Adapters]]:
    live, state = settings.model_copy(update={"mode": "live"}), read_live_state(settings, time.time())
    drained = [*order.hosts, *(name for name, record in state.records.items() if record.maintenance)]
    for pool in dict.fromkeys(host.pool for host in settings.hosts if host.name in order.hosts):
        own = live.for_pool(pool)
        adapters = real_adapters(own, read_only=True)
        tell_drained(adapters.platform, drained)
        seen = read_situation(settings, pool, adapters, whole=True)
        yield replace(seen, settings=own, snapshot=with_standbys(seen.snapshot, state.controller_hosts)), adapters


def _preview_pool(seen: Situation, adapters: Adapters, order: DrainOrder, found: Preview) -> None:
    names, vms, zone = seen.fleet.names, seen.snapshot.vms, seen.settings.zone
    rows = [seen.fleet.row_of[name] for name in order.hosts if name in names]
    situation, harmless = _as_ordered(seen, order), Capabilities.of(adapters.platform).reboots_despite
    plan = plan_drains(situation, load_plugins(seen.settings))
    found.wakes += (names[action.host] for action in plan.actions if isinstance(action, Wake))
    left = {row: plan.evacuations[row] for row in rows if row in plan.evacuations}
    if breach := next((each.breach for each in left.values() if each.breach), None):
        found.refusals.append(_floor_refusal(seen, order, rows, breach))
    for row in rows:
        if order.off and row in left and (why := _why_not_off(situation, adapters, seen.ledger.hosts[row], row)):
            found.refusals.append(f"{names[row]}: {why}")
        elif (need := seen.snapshot.hosts.keep_on.get(row)) and need.code not in harmless and not order.ignore_needed:
            advice = "--ignore-needed goes ahead, if you can do without it"
            found.refusals.append(f"{names[row]} must stay on: {need.words(zone)}; {advice}")
        host = HostDrain(names[row], jobs=int(seen.snapshot.hosts.jobs[row]), warnings=_warnings(seen, row))
        if each := left.get(row):
            host.moves.extend({"vm": vms.names[vm], "target": names[target]} for vm, target in each.route.items())
            host.stuck.extend({"vm": vms.names[vm], "why": why.words(zone)} for vm, why in each.stuck.items())
            host.obstacles.extend(why.words(zone) for why in each.obstacles if why.code not in ("floor", "stays-on"))
        found.hosts.append(replace(host, drained=row not in left))


def _as_ordered(seen: Situation, order: DrainOrder) -> Situation:
    """What is stored may be old: a switch is asked afresh, and a host is vacated only while it is empty."""
    ledger = with_requests(seen.ledger, order.requests(), seen.settings, seen.fleet, seen.now)
    changed = {}
    for row, asked in ledger.maintenance.items():
        record = ledger.hosts[row].with_maintenance(vacated=asked.vacated and not seen.snapshot.occupants[row])
        changed[row] = replace(record, wakeable=seen.settings.hosts[row].power is not None, unproved="")
    for row in (ledger.hosts_in(HostState.ON) & ~seen.snapshot.hosts.readable).nonzero()[0].tolist():
        changed[row] = replace(changed.get(row, ledger.hosts[row]), state=HostState.UNKNOWN)
    return replace(seen, ledger=ledger.with_hosts(changed))


def _floor_refusal(seen: Situation, order: DrainOrder, rows: list[int], breach: Reason) -> str:
    names = seen.fleet.names
    gone = some_names([names[row] for row in dict.fromkeys([*rows, *seen.ledger.maintenance])])
    text = f"the floor cannot be kept without {gone}: {breach.words()}"
    waived = plan_drains(_as_ordered(seen, replace(order, use_spare=True)), load_plugins(seen.settings))
    if any(each.breach for row, each in waived.evacuations.items() if row in rows):
        return text
    return f"{text}; --use-spare goes ahead, and leaves no room to lose another host"


def _why_not_off(situation: Situation, adapters: Adapters, record: HostRecord, row: int) -> str | None:
    host = situation.settings.hosts[row]
    if not situation.snapshot.hosts.readable[row]:
        return None
    if why := off_obstacle(situation, row):
        return why.words(situation.settings.zone)
    proofs = SwitchProofs([adapters.platform])
    try:
        HostOperations(adapters.platform, adapters.drivers, Hooks(situation.settings), proofs).check_switch(
            host, record
        )
    except PowerdError as error:
        return f"it cannot be powered off: {error}"
    return None


def _warnings(seen: Situation, row: int) -> list[str]:
    hosts, warnings = seen.snapshot.hosts, []
    if hosts.runs_powerd[row]:
        warnings.append("powerd runs on it; while it is down, only a standby can wake hosts")
    if hosts.hold:
        warnings.append(f"the drain has to wait: {hosts.hold.why.words(seen.settings.zone)}")
    if seen.paused[row]:
        warnings.append("the drain ends its pause")
    return warnings


def drain(settings: Settings, order: DrainOrder, expected: Preview, *, wait: bool, tell: Tell) -> list[HostDrain]:
    """Without `wait` it leaves the work to a live daemon, if there is one. A host that is stuck is no error."""
    follower = Follower(settings, order.requests(), tell)
    if not wait and follower.daemon_takes_over():
        tell(f"the daemon goes on with this from its next tick, within {span(settings.interval)}")
        return expected.hosts
    foreseen = {host.host: set(host.obstacles) for host in expected.hosts}
    # Jobs end by themselves, once their node is closed.
    unattended = {host.host for host in expected.hosts if host.jobs and not (wait or order.off)}
    stalled_at: dict[str, float] = {}

    def is_over(name: str, record: HostRecord) -> bool:
        if not record.maintenance:
            raise PowerdError(f"someone has resumed {name}, so it is not drained")
        if not record.maintenance.stalled:
            stalled_at.pop(name, None)
            return record.is_drained or (name in unattended and record.is_closed_for_maintenance)
        # An obstacle that is new may be no more than one missed read.
        lasted = time.monotonic() - stalled_at.setdefault(name, time.monotonic())
        surely = set(record.maintenance.obstacles) <= foreseen[name] and record.state is HostState.ON
        return surely or lasted > 2 * follower.interval + settings.timeouts.read * (record.state is not HostState.ON)

    records = follower.follow(is_over)
    return [_outcome(host, records[host.host]) for host in expected.hosts]


def _outcome(expected: HostDrain, record: HostRecord) -> HostDrain:
    assert record.maintenance
    return replace(expected, obstacles=list(record.maintenance.obstacles), drained=record.is_drained)


def _describe(host: HostDrain) -> str:
    targets = some_names(list(dict.fromkeys(move["target"] for move in host.moves)))
    parts = [f"{counted(len(host.moves), 'VM')} to move to {targets}"] if host.moves else []
    parts += [f"{counted(host.jobs, 'job')} to wait for"] if host.jobs else []
    idle = "nothing can be moved" if host.obstacles else "nothing to move"
    return " and ".join(parts) or ("drained already" if host.drained else idle)


def give_back(settings: Settings, names: Sequence[str], *, wait: bool, tell: Tell) -> None:
    """Resumes hosts. Without a live daemon it always waits, since no one else would wake and open them."""
    follower = Follower(settings, [Request("resume", time.time(), name) for name in names], tell)
    if not wait and follower.daemon_takes_over():
        tell(f"this applies from the daemon's next tick, within {span(settings.interval)}")
        return
    rows = [row for row, host in enumerate(settings.hosts) if host.name in names]
    longest = sum(timeouts.boot_timeout(settings, row, 0.0) for row in rows) + 5 * settings.interval
    records = follower.follow(partial(_is_back_or_failed, time.monotonic() + longest))
    if missing := _still_out(records):
        raise PowerdError("\n".join(missing))
    tell(f"back in service: {', '.join(names)}")


def _is_back_or_failed(deadline: float, _: str, record: HostRecord) -> bool:
    given_up = record.state is HostState.QUARANTINED or (record.state is HostState.OFF and not record.handed)
    return not record.closed or given_up or bool(record.open_error) or time.monotonic() > deadline


def _still_out(records: Mapping[str, HostRecord]) -> list[str]:
    return [
        f"{name} is not back in service: {record.open_error or record.problem or f'it is {record.label}'}"
        for name, record in records.items()
        if record.closed
    ]
