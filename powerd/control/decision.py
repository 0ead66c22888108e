"""What one tick came to for one pool. It is put into words only if someone reads it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from powerd.cluster.actions import Move, SwitchWorker
from powerd.cluster.reasons import Reason
from powerd.cluster.records import Event
from powerd.cluster.situation import Situation
from powerd.cluster.states import UNASKED
from powerd.cluster.status import Breakdown
from powerd.control.events import PendingEvent
from powerd.control.pool import Pool
from powerd.control.status import under_way
from powerd.policy.eligibility import freeze
from powerd.policy.guard import Ruling


@dataclass
class Decision:
    pool: Pool
    situation: Situation
    summary: Reason
    ruling: Ruling
    seen: list[PendingEvent]
    """What had happened."""
    done: list[PendingEvent] = field(default_factory=list)
    """What this tick started."""
    breakdown: Callable[[], Breakdown | None] = field(default=lambda: None)

    @property
    def pending_events(self) -> list[PendingEvent]:
        return self.seen + self.done

    @property
    def after(self) -> Situation:
        """The situation with this tick's intent."""
        ledger = self.pool.editor.ledger
        return self.situation if ledger is self.situation.ledger else replace(self.situation, ledger=ledger)

    @cached_property
    def events(self) -> list[Event]:
        settings = self.situation.settings
        dry_run, zone = settings.mode == "dry-run", settings.zone
        return [pending.event(self.situation.now, self.pool.name, dry_run, zone) for pending in self.pending_events]

    @cached_property
    def sentence(self) -> str:
        """What it did, or why it did nothing."""
        situation = self.situation
        if self.done:
            first = self.events[len(self.seen)].text
            return first if len(self.done) == 1 else f"{first} (and {len(self.done) - 1} more)"
        parts = [Reason("no-change", "no change: {why}", why=self.summary), freeze(situation), self._refusal()]
        if busy := under_way(situation):
            parts.append(Reason("under-way", "{what:names}", what=busy))
        if self.pool.recorder and (kwh := self.pool.recorder.meter.saved_wh / 1000) >= 0.05:
            verb = "would have saved" if situation.settings.mode == "dry-run" else "saved"
            basis = " on guessed watts" if self.pool.recorder.meter.guesses else ""
            parts.append(Reason("saved", "{verb} {kwh:,.1f} kWh so far{basis}", verb=verb, kwh=kwh, basis=basis))
        hosts = zip(situation.fleet.names, situation.ledger.hosts, strict=True)
        if unproved := [name for name, record in hosts if record.unproved not in ("", UNASKED)]:
            parts.append(Reason("unproved", "no proof yet for the switch of {hosts:names}", hosts=unproved))
        return "; ".join(part.words(situation.settings.zone) for part in parts if part)

    def _refusal(self) -> Reason | None:
        if not self.ruling.refused or freeze(self.situation):
            return None
        action, why = self.ruling.refused[0]
        snapshot = self.situation.snapshot
        name = (
            snapshot.vms.names[action.vm]
            if isinstance(action, Move | SwitchWorker)
            else snapshot.hosts.names[action.host]
        )
        return Reason("refused", "{name} has to wait: {why}", name=name, why=why)
