"""Gathers what a pool has to store, and keeps it until the database has taken it."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from powerd.cluster import curves
from powerd.cluster.actions import Drain, Plan, Sleep, Wake
from powerd.cluster.columns import Floats
from powerd.cluster.fleet import Fleet
from powerd.cluster.ledger import Ledger
from powerd.cluster.outlook import DemandOutlook
from powerd.cluster.ports import Remembers, Store, TickRecord
from powerd.cluster.reasons import Reason
from powerd.cluster.records import Event, Sample, Supply, VmSample
from powerd.cluster.situation import Situation
from powerd.cluster.snapshot import Vms, VmState
from powerd.cluster.status import IN_LINE, POOL_NEED, Breakdown, PoolStatus
from powerd.control.energy import EnergyMeter
from powerd.control.events import PendingEvent
from powerd.control.failures import Alarms
from powerd.control.status import inventory, pool_status
from powerd.policy.eligibility import freeze

log = logging.getLogger(__name__)

_MOST_UNSAVED_ROWS = 50_000
_MOST_UNSAVED_VM_STEPS = 48
CHECKPOINT_STEPS = 12
# This bounds the rows that a host with a wavering reason adds: so many in six hours, at the default step.
_MOST_CHANGES, _CHANGES_STEPS = 24, 72
_WAVERING = "wavering"
_LEARNT = ("vms", "arrivals", curves.CHECKPOINT)


class Recorder:
    def __init__(
        self, pool: str, fleet: Fleet, store: Store, checkpointed: Mapping[str, Remembers], alarms: Alarms
    ) -> None:
        self._alarms = alarms
        self._pool, self._fleet, self.meter = pool, fleet, EnergyMeter(fleet)
        self._checkpointed = {**checkpointed, "figures": self, curves.CHECKPOINT: self.meter}
        self._stay_reasons: Mapping[int, Reason] = {}
        self._breakdown: Breakdown | None = None
        self._basis: object = None
        """What those two rest on, besides the demand."""
        self._causes: dict[str, str] = {}
        """By host, as last stored."""
        self._changes: Counter[str] = Counter()
        self._changes_until = 0.0
        self._stored_parts = ""
        self._record = TickRecord(0.0, fleet.names)
        self._saved_ledger: Ledger | None = None
        self._saved_status: PoolStatus | None = None
        self._saved_checkpoints: dict[str, bytes] = {}
        self.outdated: set[str] = set()
        """The checkpoints that cannot wait for their turn."""
        self._listed: Vms | None = None
        self._samples = 0
        load_checkpoints(self._checkpointed, pool, store.checkpoint)

    def dump(self) -> bytes:
        figures = {"saved_wh": self.meter.saved_wh, "verdicts": self._causes, "breakdown": self._stored_parts}
        return json.dumps(figures).encode()

    def load(self, checkpoint: bytes) -> None:
        figures = json.loads(checkpoint)
        self.meter.saved_wh, self._causes = figures["saved_wh"], figures["verdicts"]
        self._stored_parts = figures.get("breakdown", "")

    def add_step(self, sample: Sample, provided: Sequence[float], expected: DemandOutlook | None, step: float) -> None:
        band: tuple[float | None, ...] = (None, None, None)
        if (
            expected
            and (bands := expected.cpu)
            and 0 <= (at := round((sample.time - bands.start) / step)) < len(bands.forecast)
        ):
            band = (float(bands.forecast[at]), float(bands.low95[at]), float(bands.high95[at]))
        self._record.samples.append(sample)
        self._record.supply.append(Supply._make((sample.time, *band, *provided, step)))
        self._samples += 1
        self.meter.fit()

    def add_vm_step(self, time: float, vms: Vms, mean_cpu: Floats) -> None:
        cpu = mean_cpu if len(mean_cpu) == len(vms) else vms.cpu
        ran = vms.active | vms.waiting | ((cpu > 0) & (vms.state != VmState.ABSENT.value))
        if ran.any():
            resident = np.full(len(vms), np.nan) if vms.resident_mib is None else vms.resident_mib
            figures = np.stack([cpu, vms.vcpus, vms.memory_mib, resident])[:, ran]
            self._record.vm_samples.append(VmSample(time, _distinct_names(vms, ran.tolist()), figures))
            del self._record.vm_samples[:-_MOST_UNSAVED_VM_STEPS]

    def explain(self, situation: Situation, plan: Plan) -> tuple[Reason, list[PendingEvent]]:
        """The plan's summary, and the reasons whose cause has changed. They are costly, so they stand until news."""
        ledger, frozen, events = situation.ledger, freeze(situation), []
        hosts, held = situation.snapshot.hosts, ledger.column("held_until") > situation.now
        columns = (ledger.states, situation.serving, situation.paused, ledger.in_maintenance, held)
        basis = (
            [column.tobytes() for column in columns],
            [(record.wakeable, record.unproved) for record in ledger.hosts],
            list(hosts.keep_on),
            [(type(action), action.host) for action in plan.actions if isinstance(action, Wake | Sleep | Drain)],
            situation.outlook.bookings,
            frozen and frozen.code,
        )
        if situation.fresh_sample or basis != self._basis:
            self._stay_reasons, self._breakdown, self._basis = plan.stay_reasons(), plan.breakdown(), basis
            events = self._changed_reasons(situation) + self._changed_breakdown(situation.now)
        if not self._breakdown:
            return plan.summary, events
        return Reason(plan.summary.code, "{text}", text=self._breakdown.text), events

    def _changed_reasons(self, situation: Situation) -> list[PendingEvent]:
        period = _CHANGES_STEPS * situation.settings.forecast.step
        if (until := (situation.now // period + 1) * period) != self._changes_until:
            self._changes, self._changes_until = Counter(), until
        known, self._causes, events = self._causes, {}, []
        for row, why in sorted(self._stay_reasons.items()):
            name = self._fleet.names[row]
            if why.code == IN_LINE:
                why = Reason(f"{POOL_NEED}-{IN_LINE}", "{why}", why=why)
            if self._changes[name] >= _MOST_CHANGES and _cause(why) != known.get(name):
                template = "{why}; its reason keeps changing, so no other is recorded before {until:clock}"
                why = Reason(_WAVERING, template, why=why, until=until)
            self._causes[name] = _cause(why)
            if self._causes[name] != known.get(name):
                self._changes[name] += 1
                events.append(PendingEvent("stays_on", why, name, state=situation.ledger.hosts[row].label))
        return events

    def _changed_breakdown(self, now: float) -> list[PendingEvent]:
        """Also once an hour, so that its figures are never much older than the time that is asked about."""
        if not (breakdown := self._breakdown) or not breakdown.parts:
            return []
        parts = " ".join([f"{now // 3600:.0f}", *(f"{part.cause}:{part.hosts}" for part in breakdown.parts)])
        if parts == self._stored_parts:
            return []
        self._stored_parts = parts
        return [PendingEvent("stays_on", Reason(breakdown.parts[0].cause, "{text}", text=breakdown.text))]

    def add_events(self, events: Sequence[Event]) -> None:
        self._record.events += events

    @property
    def unsaved_events(self) -> Sequence[Event]:
        return self._record.events

    def events_alone(self, now: float) -> TickRecord:
        """For a tick that failed, after which nothing else can be trusted. The last status gains its failure."""
        status = self._saved_status
        if status and (fault := self._alarms.failure("tick-failed")):
            status = replace(status, failures=(*(f for f in status.failures if f.code != fault.code), fault))
        return TickRecord(now, self._fleet.names, events=list(self._record.events), status=status)

    def events_saved(self) -> None:
        self._record.events = []

    def saved_last(self, ledger: Ledger) -> bool:
        return self._saved_ledger is not None and self._saved_ledger.equals(ledger)

    def record(self, situation: Situation, sentence: str, events: Sequence[Event], final: bool) -> TickRecord:
        """All that is unsaved, with this tick's `events`. Those are kept only if they are added afterwards."""
        kept, snapshot = self._record, situation.snapshot
        stepped = bool(kept.samples) or final
        if stepped:
            kept.energy += self.meter.take()
        for rows in (kept.events, kept.samples, kept.supply, kept.energy):
            del rows[:-_MOST_UNSAVED_ROWS]
        learnt = final or (stepped and self._samples % CHECKPOINT_STEPS == 0)
        wanted = {"figures": stepped, **dict.fromkeys(_LEARNT, learnt), **dict.fromkeys(self.outdated, True)}
        dumps = {name: source.dump() for name, source in self._checkpointed.items() if wanted.get(name, True)}
        return TickRecord(
            situation.now,
            self._fleet.names,
            ledger=None if situation.ledger is self._saved_ledger else situation.ledger,
            events=[*kept.events, *events],
            samples=kept.samples,
            vm_samples=kept.vm_samples,
            supply=kept.supply,
            energy=kept.energy,
            status=pool_status(
                self._pool,
                situation,
                sentence,
                self._stay_reasons,
                self._breakdown,
                self.meter.watts,
                self._alarms,
                self._saved_status,
            ),
            forgotten_hosts=tuple(self._alarms.forgotten),
            inventory=None if _lists_alike(self._listed, snapshot.vms) else inventory(snapshot),
            checkpoints={name: dump for name, dump in dumps.items() if dump != self._saved_checkpoints.get(name)},
        )

    def saved(self, situation: Situation, record: TickRecord) -> None:
        self._record = TickRecord(0.0, self._fleet.names)
        self._saved_ledger, self._listed = situation.ledger, situation.snapshot.vms
        self._saved_status, self._alarms.forgotten = record.status, []
        self._saved_checkpoints |= record.checkpoints
        self.outdated.clear()


def _cause(why: Reason) -> str:
    """A reason's code and whom it blames, without its figures.

    What the pool needs, and so whether hosts are in line to sleep, changes for all of them at once. That is stored
    once, in the pool's breakdown.
    """
    if why.code.startswith(POOL_NEED):
        return POOL_NEED
    blamed = (why.facts[key] for key in ("vm", "lost", "lack", "cause") if key in why.facts)
    return " ".join([why.code, *(_cause(fact) if isinstance(fact, Reason) else str(fact) for fact in blamed)])


def load_checkpoints(memories: Mapping[str, Remembers], pool: str, read: Callable[[str, str], bytes | None]) -> None:
    for name, memory in memories.items():
        if checkpoint := read(pool, name):
            try:
                memory.load(checkpoint)
            except Exception as error:  # all of it can be learnt again, which is better than not starting
                log.warning("the checkpoint %r of pool %s is unreadable, so it starts afresh: %s", name, pool, error)


def _distinct_names(vms: Vms, chosen: list[bool]) -> tuple[str, ...]:
    """VMs that share a name are told apart by their ids."""
    names = tuple(compress(vms.names, chosen))
    if len(set(names)) == len(names):
        return names
    uses, ids = Counter(names), compress(vms.ids, chosen)
    return tuple(name if uses[name] == 1 else f"{name} ({vm_id})" for name, vm_id in zip(names, ids, strict=True))


def _lists_alike(before: Vms | None, vms: Vms) -> bool:
    if before is None or (before.ids, before.names) != (vms.ids, vms.names):
        return False
    columns = ("state", "host", "real_host", "vcpus", "memory_mib")
    causes = ({row: why.code for row, why in listing.blockers.items()} for listing in (before, vms))
    return next(causes) == next(causes) and all(np.array_equal(getattr(before, c), getattr(vms, c)) for c in columns)
