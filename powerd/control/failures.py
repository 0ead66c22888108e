"""Bad news that lasts: lost hosts and VMs, a floor that cannot be met, and faults of the controller's own."""

import math
import shlex
from collections.abc import Iterable, Iterator, Set
from dataclasses import replace

import numpy as np

from powerd.cluster.fleet import Fleet
from powerd.cluster.reasons import Reason, some_names
from powerd.cluster.situation import Situation
from powerd.cluster.snapshot import Vms, VmState
from powerd.cluster.states import OURS, HostRecord, HostState, VmRef
from powerd.cluster.status import LOSS_CODES, Failure
from powerd.control.events import PendingEvent
from powerd.control.ledger_editor import LedgerEditor
from powerd.policy.eligibility import failing_sleeps, within_reach
from powerd.policy.failover import beyond_mending
from powerd.policy.floor import floor_breach, quorum_breach, without_spares

# CPU comes and goes, so the floor must be met for this many steps before that failure is over.
_STEPS_TO_RECOVER = 3
_ENDS = {
    "floor-unmet": "the floor is met again, or every host is within reach",
    "store-failed": "the database works again",
    "plan-failed": "planning works again",
    "read-failed": "the platform can be read again",
    "platform-unsafe": "the platform allows moves and shutdowns again",
    "tick-failed": "ticks work again",
    "sleeps-failing": "hosts are drained again",
}
_HOST_FAILURES = {
    HostState.QUARANTINED: ("wake-failed", "failed to wake"),
    HostState.STUCK: ("shutdown-failed", "did not power off"),
}
_SILENT = "{host} does not answer, and may have taken down {work}"
_WENT_DOWN = "{work} went down on {host}"
NONE_DOWN = "no VM of {host} is down any more"
_STRANDED = "{host} is asleep, and powerd cannot wake it, since {cause}; mend that, or switch it on by hand"
_NO_RESTART = "; powerd restarts no VM"
CODES = tuple(dict.fromkeys((*LOSS_CODES, "host-stranded", *(code for code, _ in _HOST_FAILURES.values()), *_ENDS)))
"""Of all failures that can stand."""


class Alarms:
    """A pool's failures that its ledger does not hold. Each is reported when it begins, and when it ends."""

    def __init__(self, editor: LedgerEditor, switched: Set[str]) -> None:
        """`switched` are the hosts that have a power driver."""
        self._editor, self._switched = editor, switched
        self.removed: list[str] = []
        """Sleeping hosts that are no longer in the configuration."""
        self.forgotten: list[str] = []
        """Those of them that an operator has dismissed, until that is stored."""
        self._stranded: dict[str, Failure] = {}
        self.notices: tuple[str, ...] = ()
        """What falls short by the configuration, and not by any fault."""
        self._raised: dict[str, Reason] = {}
        self._breach: tuple[float, float, Reason] | None = None
        """When the floor was first and last out of reach, and why."""
        self._silent_since: dict[str, float] = {}
        """In dry-run, by host. Infinite once an operator has dismissed it."""
        self._silent: dict[str, tuple[Reason, tuple[VmRef, ...]]] = {}

    def set(self, code: str, why: Reason | None) -> None:
        if why and code not in self._raised:
            self._editor.events.append(PendingEvent("failure", why))
        if why:
            self._raised[code] = why
        elif self._raised.pop(code, None):
            self._editor.events.append(PendingEvent("noticed", Reason("failure-over", _ENDS[code])))

    def is_raised(self, code: str) -> bool:
        return code in self._raised

    def failure(self, code: str) -> Failure | None:
        return Failure(code, self._raised[code].words()) if code in self._raised else None

    def check(self, situation: Situation, last_seen: Vms) -> None:
        """In `last_seen`, as the platform gave them, the VMs of a host that is off still run."""
        self._check_floor(situation)
        self.set("sleeps-failing", failing_sleeps(situation))
        hold, template = situation.snapshot.hosts.hold, "nothing moves or sleeps, since {why}"
        unsafe = Reason("platform-unsafe", template, why=hold.why) if hold and hold.is_failure else None
        self.set("platform-unsafe", unsafe)
        self._check_silent(situation, last_seen)
        self._check_stranded(situation)

    def dismiss(self, host: str, fleet: Fleet, now: float) -> None:
        if self._silent.pop(host, None):
            self._silent_since[host] = math.inf
        if host in self.removed:
            self.removed.remove(host)
            self.forgotten.append(host)
        if (row := fleet.row_of.get(host)) is not None and host not in self._switched:
            record = replace(self._editor.host(row), handed=False)
            if record.state is HostState.ASLEEP:
                record = replace(record, state=HostState.OFF, since=now, slept_at=0.0)
            self._editor.write(row, record)

    def _check_stranded(self, situation: Situation) -> None:
        if situation.settings.mode != "live":
            return
        causes, hosts = dict.fromkeys(self.removed, "it is no longer in the configuration"), situation.snapshot.hosts
        for row in np.flatnonzero(situation.ledger.hosts_in(HostState.ASLEEP)).tolist():
            # A platform may power down hosts of its own accord, and wake them too.
            ours = row not in hosts.resting or situation.ledger.hosts[row].slept_at
            if ours and hosts.names[row] not in self._switched:
                causes[hosts.names[row]] = "it has no `power` section"
        before, self._stranded = self._stranded, {}
        for host, cause in causes.items():
            why = Reason("host-stranded", _STRANDED, host=host, cause=cause)
            self._stranded[host] = _dismissible(why, host)
            if host not in before:
                self._editor.events.append(PendingEvent("failure", why, host))

    def _check_silent(self, situation: Situation, last_seen: Vms) -> None:
        silent, now = _ran_on_silent_sleepers(situation, last_seen), situation.now
        self._silent_since = {host: self._silent_since.get(host, now) for host in silent}
        for host in [host for host in self._silent if host not in silent]:
            self._follow_return(host, situation.snapshot.vms)
        for host, vms in silent.items():
            if now - self._silent_since[host] >= situation.settings.interval / 2:
                why = Reason("host-silent", _SILENT + _NO_RESTART, host=host, work=_names(vms))
                if host not in self._silent or self._silent[host][0].code != why.code:
                    self._editor.events.append(PendingEvent("failure", why, host))
                self._silent[host] = why, vms

    def _follow_return(self, host: str, vms: Vms) -> None:
        down = {vms.ids[vm] for vm in np.flatnonzero(vms.state == VmState.SHUT_OFF)}
        if left := tuple(vm for vm in self._silent.pop(host)[1] if vm.id in down):
            why = Reason("vm-lost", _WENT_DOWN + _NO_RESTART, host=host, work=_names(left))
            self._silent[host] = why, left
        else:
            self._editor.events.append(PendingEvent("noticed", Reason("failure-over", NONE_DOWN, host=host), host))

    def _check_floor(self, situation: Situation) -> None:
        now, step, troubled = situation.now, situation.settings.forecast.step, self._breach is not None
        if not (situation.fresh_sample or troubled or situation.ledger.hosts_in(HostState.UNKNOWN).any()):
            return
        breach, self.notices = unmet_floor(situation), ()
        ledger = situation.ledger
        drained = [situation.fleet.names[row] for row in ledger.maintenance]
        waived = any(asked.uses_spare for asked in ledger.maintenance.values())
        if breach and waived and not unmet_floor(without_spares(situation)):
            self.notices = (f"no host is spare while {some_names(drained)} is drained: {breach.words()}",)
            breach = None
        elif breach and drained:
            breach = Reason(breach.code, "{why}, with {hosts:names} drained", why=breach, hosts=drained)
        elif breach and within_reach(situation).all():
            # No host is missing, so this may last for ever, and as a failure it would hide the loss of one.
            effect = "and no move mends that" if breach.code == "floor-fit" else "so none sleeps"
            self.notices = (f"all hosts together are too few for the floor, {effect}: {breach.words()}",)
            breach = None
        if breach:
            self._breach = self._breach[0] if self._breach else now, now, breach
        if self._breach is None:
            return
        first, last, why = self._breach
        by_cpu, raised = why.code == "floor-cpu", self.is_raised("floor-unmet")
        if not breach and not (raised and by_cpu and 0 <= now - last < _STEPS_TO_RECOVER * step):
            self._breach = None
            self.set("floor-unmet", None)
        elif raised or abs(now - first) >= (step if by_cpu else situation.settings.interval / 2):
            template = "the floor cannot be met, even with every host that powerd can wake: {why}"
            self.set("floor-unmet", Reason("floor-unmet", template, why=why))

    def standing(self, situation: Situation) -> tuple[Failure, ...]:
        of_pool = (Failure(code, why.words(situation.settings.zone)) for code, why in self._raised.items())
        silent = (_dismissible(why, host, vms) for host, (why, vms) in self._silent.items())
        return (*_host_failures(situation), *silent, *self._stranded.values(), *of_pool)


def unmet_floor(situation: Situation) -> Reason | None:
    """Why the floor is out of reach, whatever powerd wakes or moves."""
    hosts, reach = situation.snapshot.hosts, within_reach(situation)
    excused = situation.paused | hosts.closed | situation.ledger.in_maintenance
    if len(missing := np.flatnonzero(situation.fleet.always_on & ~reach & ~excused)):
        names = [hosts.names[row] for row in missing]
        return Reason("always-on", "always_on is set for {names:names}, which is not in service", names=names)
    for row, why in hosts.keep_on.items():
        if not (reach[row] or excused[row]):
            return Reason("keep-on", "{host} is not in service, although {why}", host=hosts.names[row], why=why)
    if short := quorum_breach(hosts, reach):
        return short
    breach = floor_breach(situation, reach, situation.destination)
    if breach and breach.code == "floor-fit":
        breach = beyond_mending(situation, reach)
    # A batch scheduler is meant to fill every node.
    return None if breach and situation.is_batch and breach.code.startswith("floor-") else breach


def loss(host: str, record: HostRecord) -> Reason:
    """Every VM is named, since this line may be the only list of what to start again."""
    work = _names(record.ran_vms) or Reason("jobs", "{n:count job}", n=record.ran_jobs)
    if record.state in (HostState.STOPPING, HostState.STUCK) and not record.fell_silent:
        code, template = "vm-in-shutdown", "{work} started on {host}, which is shutting down"
    elif not record.ran_vms and not record.ran_jobs:
        code, template = "host-lost", "{host} is still down, and its VMs run elsewhere"
    elif record.state is HostState.UNKNOWN or record.fell_silent:
        code, template = "host-lost", _SILENT
    elif record.state in (HostState.OFF, HostState.ASLEEP):
        code, template = "host-lost", "{host} went off while it ran {work}"
    else:
        code, template = "vm-lost", _WENT_DOWN
    template += _NO_RESTART if record.ran_vms else ""
    return Reason(code, template, host=host, work=work)


def _names(vms: Iterable[VmRef]) -> str:
    return ", ".join(vm.name for vm in vms)


def _dismissible(why: Reason, host: str, vms: Iterable[VmRef] = ()) -> Failure:
    names = tuple(vm.name for vm in vms)
    return Failure(why.code, f"{why.words()}; `powerd resume {shlex.quote(host)}` dismisses this", host, names)


def _host_failures(situation: Situation) -> Iterator[Failure]:
    for name, record in zip(situation.fleet.names, situation.ledger.hosts, strict=True):
        if record.lost:
            yield _dismissible(loss(name, record), name, record.ran_vms)
        elif record.state in _HOST_FAILURES:
            code, what = _HOST_FAILURES[record.state]
            why = Reason(code, "{host} {what}: {problem}", host=name, what=what, problem=record.problem)
            yield Failure(code, why.words(), name)


def silent_sleepers(situation: Situation) -> list[int]:
    """In dry-run, a host that would be asleep is really on, and can die like any other."""
    if situation.settings.mode != "dry-run":
        return []
    return [row for row in situation.snapshot.hosts.problems if situation.ledger.hosts[row].state in OURS]


def _ran_on_silent_sleepers(situation: Situation, vms: Vms) -> dict[str, tuple[VmRef, ...]]:
    names = situation.fleet.names
    return {names[row]: ran for row in silent_sleepers(situation) if (ran := vms.active_on(row, really=True))}
