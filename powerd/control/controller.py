"""The tick. The daemon, the demo, simulations and the fault tests all run this one controller."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from powerd.cluster.actions import Wake
from powerd.cluster.ports import Store
from powerd.cluster.reasons import Reason
from powerd.cluster.records import Request
from powerd.cluster.situation import Situation
from powerd.cluster.states import HostState
from powerd.control.decision import Decision
from powerd.control.errands import Errands
from powerd.control.intent import Order, write_intent
from powerd.control.notes import Note
from powerd.control.pool import Pool, Wiring
from powerd.control.runner import Runner
from powerd.errors import StoreError
from powerd.policy.duties import due_cuts
from powerd.policy.guard import Ruling, release
from powerd.settings.root import Settings

_STEPS_AFTER_CLOCK_JUMP = 3
_WINDING_DOWN = Reason("winding-down", "powerd is about to stop or reload")


class Controller:
    def __init__(
        self,
        settings: Settings,
        wirings: Mapping[str, Wiring],
        store: Store | None,
        runner: Runner,
        nudge: Callable[[], None] = lambda: None,
    ) -> None:
        """Without a store nothing is remembered. `nudge` asks for an early tick, from any thread."""
        self.settings, self._wirings, self._store, self._runner, self._nudge = settings, wirings, store, runner, nudge
        self.pools: dict[str, Pool] = {}
        self.winding_down = False
        """Once set, nothing more is started but wakes."""
        self._term = 0
        self._store_trouble: Reason | None = None
        self._unsettled_until = 0.0
        self._applied: dict[int | None, Request] = {}
        self._latest: list[Decision] = []
        self._last_words: dict[str, Decision] = {}
        """Each pool's latest decision from before any winding down."""
        self._has_racks = any(host.rack for host in settings.hosts)

    def tick(self, now: float) -> list[Decision]:
        """Returns what was decided for each pool, or nothing while another controller leads."""
        if not self._take_charge(now):
            return []
        requests = self._read_store(now)
        pools = list(self.pools.values())
        for pool in pools:
            pool.collect(now)
        snapshots = self._runner.gather([partial(pool.platform.observe, now) for pool in pools])
        situations = [pool.take_in(snapshot, requests) for pool, snapshot in zip(pools, snapshots, strict=True)]
        self._applied |= {request.id: request for request in requests}
        decided = [self._decide(pool, situation) for pool, situation in zip(pools, situations, strict=True)]
        if not self._save([decision for decision, _ in decided]):
            decided = [self._only_wakes(decision) for decision, _ in decided]
            self._keep_unsaved([decision for decision, _ in decided])
        self._latest = [decision for decision, _ in decided]
        self._last_words |= {d.pool.name: d for d in self._latest if d.situation.trouble is not _WINDING_DOWN}
        if self._leads():
            for decision, orders in decided:
                for order in orders:
                    decision.pool.errands.start(order.errand, order.subject, now, order.work)
                decision.pool.follow_up(decision.notes, now)
        return self._latest

    def _take_charge(self, now: float) -> bool:
        if self._store and not self._store.leads():
            self.pools, self._latest = {}, []
            return False
        term = self._store.term if self._store else 0
        if not self.pools or term != self._term:
            self.pools, self._term, self._applied = {}, term, {}
            self.pools = {name: self._load_pool(name, now) for name in self._wirings}
        return True

    def _load_pool(self, name: str, now: float) -> Pool:
        term, errands = self._term, Errands(self._runner, self._nudge)

        def in_charge() -> bool:
            return not self.winding_down and self._leads() and term == self._term

        return Pool(name, self.settings.for_pool(name), self._wirings[name], self._store, errands, in_charge, now)

    def _leads(self) -> bool:
        return not self._store or (self._store.leads() and self._store.term == self._term)

    def _read_store(self, now: float) -> list[Request]:
        """Hands out reservations, and returns the requests that are new."""
        if not self._store:
            return []
        try:
            requests = [request for request in self._store.requests() if request.id not in self._applied]
            reservations = self._store.reservations(now)
            for name, pool in self.pools.items():
                pool.reservations = [reservation for reservation in reservations if reservation.pool == name]
                if any(request.kind == "imported" for request in requests):
                    pool.learner.read_history(self._store, name, now)
        except StoreError as error:
            self._store_trouble = _store_failure(error)
            return []
        return requests

    def _decide(self, pool: Pool, situation: Situation) -> tuple[Decision, list[Order]]:
        if (trouble := self._trouble(situation.now)) or self._has_racks:
            situation = replace(situation, trouble=trouble, other_boots=self._boots_outside(pool))
        plan = pool.planner(situation)
        ruling = release(situation, (*plan.actions, *due_cuts(situation)))
        seen = pool.books.take_notes()
        if pool.recorder and trouble is not _WINDING_DOWN:
            seen += pool.recorder.changed_verdicts(situation, plan)
        return _intend(Decision(pool, situation, plan.summary, ruling, seen))

    def _trouble(self, now: float) -> Reason | None:
        if now < self._unsettled_until:
            return Reason("clock-jump", "the clock has just jumped")
        return _WINDING_DOWN if self.winding_down else self._store_trouble

    def _boots_outside(self, pool: Pool) -> Counter[str]:
        return Counter(
            rack
            for other in self.pools.values()
            if other is not pool
            for rack, record in zip(other.fleet.racks, other.books.ledger.hosts, strict=True)
            if rack and record.state is HostState.BOOTING
        )

    def _save(self, decisions: Sequence[Decision], final: bool = False) -> bool:
        if not self._store:
            return True
        kept = [(decision, recorder, decision.after) for decision in decisions if (recorder := decision.pool.recorder)]
        records = {
            decision.pool.name: recorder.record(after, decision.sentence, decision.events, final)
            for decision, recorder, after in kept
        }
        try:
            self._store.save(records, list(self._applied.values()))
        except StoreError as error:
            self._store_trouble = _store_failure(error)
            return False
        for decision, recorder, after in kept:
            recorder.saved(after, records[decision.pool.name])
        self._store_trouble, self._applied = None, {}
        return True

    def _only_wakes(self, decision: Decision) -> tuple[Decision, list[Order]]:
        """Takes back the intent that could not be stored."""
        decision.pool.books.ledger = decision.situation.ledger
        leads = self._leads()
        wakes = tuple(action for action in decision.ruling.released if leads and isinstance(action, Wake))
        seen = decision.seen
        if self._store_trouble and not decision.situation.trouble:
            seen = [*seen, Note("failure", self._store_trouble)]
        situation = replace(decision.situation, trouble=self._store_trouble)
        ruling = replace(decision.ruling, released=wakes)
        return _intend(Decision(decision.pool, situation, decision.summary, ruling, seen))

    @staticmethod
    def _keep_unsaved(decisions: Sequence[Decision]) -> None:
        for decision in decisions:
            if decision.pool.recorder:
                decision.pool.recorder.add_events(decision.events)

    def clock_jumped(self, seconds: float, now: float) -> None:
        """Call before the tick at `now`."""
        self._unsettled_until = now + _STEPS_AFTER_CLOCK_JUMP * max(self.settings.forecast.step, self.settings.interval)
        for pool in self.pools.values():
            pool.shift_clock(seconds, now)
            template = "the clock jumped {way} by {size:span}"
            why = Reason("clock-jump", template, way="forward" if seconds > 0 else "back", size=abs(seconds))
            pool.books.notes.append(Note("noticed", why))
            if self._store and seconds < 0:
                try:
                    pool.learner.read_history(self._store, pool.name, now)
                except StoreError as error:
                    self._store_trouble = _store_failure(error)

    @property
    def changing(self) -> bool:
        """Whether a command to a host or VM is still running."""
        return any(pool.errands.changing for pool in self.pools.values())

    @property
    def following_up(self) -> bool:
        """Whether a hook is still being told of something that happened."""
        return any(pool.errands.following_up for pool in self.pools.values())

    @property
    def stored(self) -> bool:
        """Whether the database holds all that this controller knows."""
        return self._store_trouble is None

    def finish(self, now: float) -> list[Decision]:
        """Stores what workers have finished since the last tick and tells the hooks, but starts no change."""
        self.winding_down = True
        decisions = []
        for last in self._latest:
            last.pool.collect(now)
            seen = last.pool.books.take_notes()
            decisions.append(Decision(last.pool, last.after, last.summary, Ruling(), seen))
            decisions[-1].sentence = self._last_words.get(last.pool.name, last).sentence
        if decisions and not self._save(decisions, final=True):
            self._keep_unsaved(decisions)
        if self._leads():
            for decision in decisions:
                decision.pool.follow_up(decision.notes, now)
        return decisions


def _intend(decision: Decision) -> tuple[Decision, list[Order]]:
    if not decision.ruling.released:
        return decision, []
    books = decision.pool.books
    orders = write_intent(decision.situation, decision.ruling.released, books, decision.pool.hands)
    decision.done = books.take_notes()
    return decision, orders


def _store_failure(error: StoreError) -> Reason:
    return Reason("store-failed", "only wakes go ahead while the database fails: {error}", error=str(error))
