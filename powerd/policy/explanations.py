"""Why each host stays on, and what binds the pool. Nothing here is worked out until someone reads it."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from powerd.cluster.actions import Action, CancelDrain, Drain, Plan, Sleep, Wake
from powerd.cluster.columns import Mask
from powerd.cluster.reasons import Reason, core_count, counted, size, some_names, span
from powerd.cluster.states import HostState
from powerd.cluster.status import IN_LINE, POOL_NEED, Breakdown, HostsFor
from powerd.policy import eligibility
from powerd.policy.consolidation import SURPLUS, blocked_hosts, find_route
from powerd.policy.floor import quorum_breach
from powerd.policy.need import Need
from powerd.policy.plan_builder import ROUNDING, PlanBuilder
from powerd.units import HOUR

# Finding a route is costly, so in a large pool only so many reasons rest on one.
_SEARCHES = 8
_UNSEARCHED = Reason(IN_LINE, "other hosts are considered for sleep before it")
_IN_LINE = Reason(IN_LINE, "it could sleep, and waits its turn")
_BOOTING = Reason("booting", "it is booting")
# For so many steps after a host is lost, the next wake is put down to that.
_LOSS_STEPS = 12
_LOSSES = {HostState.UNKNOWN: "stopped answering", HostState.OFF: "went off", HostState.QUARANTINED: "failed to wake"}
# The needs that ask for every host, whatever the demand.
_EVERY_HOST = ("always_on", "no_forecast")
_CAPACITY_CODES = ("memory", "memory-headroom", "spare-hosts", "min-hosts")

# Each cause: what follows "2 hosts", and the codes of the hosts' own reasons that count towards it.
_CAUSES = {
    "cpu": ("for CPU", ""),
    "memory": ("for memory", ""),
    "strategy": ("for the strategy", ""),
    "empty": ("kept empty", ""),
    "bookings": ("for bookings", "booked"),
    "headroom": ("for memory_headroom", "memory-headroom"),
    "min-hosts": ("for min_hosts", "min-hosts"),
    "spare": ("spare", "spare-hosts floor-cpu"),
    "always-on": ("set to always_on", "always-on"),
    "platform": ("required by the platform", "keep-on"),
    "runs-powerd": ("running powerd", "runs-powerd"),
    "operator": ("held, paused or closed to work", "held paused closed emptied"),
    "drained": ("drained by an operator", "drained"),
    "no-switch": ("without a usable power switch", "no-power-driver unwakeable unproved wake-only"),
    "quorum": ("for a quorum", "quorum"),
    "jobs": ("running jobs", "jobs"),
    "blocked": ("with VMs that cannot move", "vm-blocked no-migration move-failed moved-by-hand"),
    "not-emptied": ("in use, which this strategy never empties", "not-empty"),
    "no-room": ("with VMs that fit nowhere else", "no-target"),
    "overload": ("to keep others from overload", "overload-risk saturation memory-relief"),
    "failover": ("to restart a large VM after a failure", "floor-fit"),
    "vm-starts": ("for VMs that wait or may start", "vm-waiting room-to-start floor-memory"),
    "not-worth-emptying": ("not worth emptying", "not-worth-emptying"),
    "failed-sleep": ("after a failed sleep", "backing-off drained-in-vain sleeps-failing"),
    "frozen": ("while no host may sleep", ""),
    "rotation": ("to test its wake", "rotation"),
    "frugal": ("to take over from others that draw more", "frugal"),
    "waiting": ("waiting to sleep", ""),
}
_CAUSE_OF = {code: cause for cause, (_, codes) in _CAUSES.items() for code in codes.split()}


def explained_plan(builder: PlanBuilder, unbooked: Need, actions: list[Action]) -> Plan:
    """`unbooked` is what the strategy asked for."""
    explainer = _Explainer(builder, unbooked)
    summary = Reason(builder.need.reason.code, "{text}", text=lambda: explainer.breakdown.text)
    return Plan(
        tuple(map(explainer.explained, actions)), summary, lambda: explainer.stay_reasons, lambda: explainer.breakdown
    )


class _Explainer:
    def __init__(self, builder: PlanBuilder, unbooked: Need) -> None:
        self._builder, self._situation, self._unbooked = builder, builder.situation, unbooked

    def explained(self, action: Action) -> Action:
        if isinstance(action, Sleep | Drain) and action.reason is SURPLUS:
            return replace(action, reason=Reason(self._builder.need.why(keep=True).code, "{why}", why=self._why_sleep))
        if isinstance(action, Wake) and action.reason.code != "retry":
            again = self._situation.ledger.hosts[action.host].state is HostState.QUARANTINED
            why = Reason("retry" if again else action.reason.code, "{why}", why=lambda: self._why_wake(action))
            return replace(action, reason=why)
        return action

    def _why_sleep(self) -> str:
        builder = self._builder
        if self._situation.is_batch or not builder.need.keep_reason or builder.levels is None:
            return self.breakdown.text
        return f"{self.breakdown.text}; likely enough for {span(builder.hours_enough(builder.staying) * HOUR)}"

    def _why_wake(self, wake: Wake) -> str:
        causes = self._losses if wake.host in self._builder.woken else []
        if wake.host not in self._woken_for_capacity:
            causes = [*causes, wake.reason.words(self._situation.settings.zone)]
        return "; ".join([*causes, self.breakdown.text])

    @cached_property
    def _losses(self) -> list[str]:
        """The hosts that were lost since the last wake."""
        situation, ledger = self._situation, self._situation.ledger
        oldest = situation.now - _LOSS_STEPS * situation.settings.forecast.step
        recent = ledger.column("since") >= ledger.column("switched_at").max(where=situation.staying, initial=oldest)
        lost = {
            words: np.flatnonzero(ledger.hosts_in(state) & recent & ~ledger.vacated) for state, words in _LOSSES.items()
        }
        names = situation.fleet.names
        return [f"{some_names([names[row] for row in rows])} {words}" for words, rows in lost.items() if len(rows)]

    @cached_property
    def _woken_for_capacity(self) -> list[int]:
        codes = (self._builder.need.reason.code, *_CAPACITY_CODES)
        return [host for host, why in self._builder.woken.items() if why.code in codes]

    @cached_property
    def _hosts(self) -> Mask:
        """A host that is on but closed to work stays on too."""
        ledger = self._situation.ledger
        booting = ledger.hosts_in(HostState.BOOTING) & ledger.in_maintenance
        return self._builder.staying | booting | (ledger.hosts_in(HostState.ON) & ~self._situation.serving)

    @cached_property
    def _running(self) -> list[int]:
        """The emptiest first, as those are the likeliest to sleep."""
        hosts = np.flatnonzero(self._hosts & self._situation.ledger.hosts_in(HostState.ON))
        return list(hosts[np.argsort(self._situation.snapshot.host_mib[hosts], kind="stable")].tolist())

    @cached_property
    def _obstacles(self) -> dict[int, Reason]:
        return eligibility.sleep_obstacles(self._situation, self._running)

    @cached_property
    def _held(self) -> dict[int, Reason]:
        """The hosts that would be on whatever the demand."""
        builder, situation = self._builder, self._situation
        blocked, hosts, held = blocked_hosts(builder), situation.snapshot.hosts, {}
        for host in self._running:
            if situation.ledger.in_maintenance[host]:
                held[host] = eligibility.DRAINED_ON
            elif (why := blocked.get(host) or self._obstacles.get(host)) and why.code not in eligibility.FLEETING:
                held[host] = why
            elif any(host in quorum.votes for quorum in hosts.quorums) and (
                breach := quorum_breach(hosts, builder.without(host) & ~situation.paused)
            ):
                held[host] = _needed(breach)
        for wanted, why_wanted in eligibility.must_be_on(situation):
            booting = wanted & self._hosts & ~situation.ledger.hosts_in(HostState.ON)
            held = {host: why_wanted(host) for host in np.flatnonzero(booting).tolist()} | held
        return held

    @cached_property
    def stay_reasons(self) -> dict[int, Reason]:
        """Of the running hosts. What lasts comes first, so that a reason changes only when there is news."""
        builder, frozen = self._builder, eligibility.freeze(self._situation)
        by_size: dict[object, Reason | None] = {}
        found: dict[int, Reason] = {}
        searches = 0
        for host in self._running:
            if (host_size := builder.size(host)) not in by_size and builder.up[host]:
                by_size[host_size] = self._pool_needs(host)
            needed = by_size[host_size] if builder.up[host] else None
            if why := self._held.get(host) or frozen or needed or self._obstacles.get(host):
                found[host] = why
            else:
                found[host] = self._searched(host) if searches < _SEARCHES else _UNSEARCHED
                searches += 1
        return found

    def _pool_needs(self, host: int) -> Reason | None:
        others, least = self._builder.without(host), self._situation.settings.policy.min_hosts
        lack = self._builder.lack_of_capacity(others, keep=True)
        if not lack and np.count_nonzero(others) < least:
            lack = Reason("min-hosts", "min_hosts is {least}", least=least)
        return lack and _needed(lack, POOL_NEED + "-")

    def _searched(self, host: int) -> Reason:
        builder = self._builder
        if builder.has_vms and builder.layout.occupied()[host]:
            if not builder.need.consolidate:
                return Reason("not-empty", "it is not empty, and this strategy empties no host")
            route = eligibility.drain_obstacle(self._situation, host) or find_route(builder, host)
            return route if isinstance(route, Reason) else _IN_LINE
        lack = builder.lack_without(host, builder.without(host), keep=True)
        return _needed(lack) if lack else _IN_LINE

    @cached_property
    def breakdown(self) -> Breakdown:
        builder, held = self._builder, self._held
        planned = {a.host: a.reason for a in builder.actions if isinstance(a, Wake | CancelDrain)}
        reasons = dict.fromkeys(np.flatnonzero(self._hosts).tolist(), _BOOTING)
        reasons |= {host: why for host, why in (planned | self.stay_reasons | held).items() if host in reasons}
        order = self._keep_order(reasons)
        levels = self._levels(order)
        cpu, memory = levels["cpu"], levels["memory"]
        parts: Counter[str] = Counter()
        fixed, counted_hosts = sum(host in held for host in order), set[int]()
        # Demand is no cause while the hosts that are on anyway can serve it.
        if max(levels.values()) > fixed:
            fewer = order[: max(0, levels["spare"] - 1)]
            by_memory = memory > cpu or (memory == cpu > 0 and self._spares_are_for_memory(fewer))
            first = "strategy" if self._unbooked.reason.code in _EVERY_HOST else "memory" if by_memory else "cpu"
            reached = 0
            for cause, count in [(first, max(cpu, memory)), *levels.items()]:
                # Nor is a margin, as far as those hosts give it.
                reached = max(reached, fixed) if cause in ("headroom", "min-hosts", "spare") else reached
                parts[cause] += len(order[reached:count])
                counted_hosts.update(order[reached:count])
                reached = max(reached, count)
        frozen = eligibility.freeze(self._situation)
        for host in reasons.keys() - counted_hosts:
            is_frozen = frozen and host not in held and host in self.stay_reasons
            parts["frozen" if is_frozen else self._cause(host, reasons[host])] += 1
        causes = [cause for cause in _CAUSES if parts[cause]]
        found = tuple(HostsFor(cause, parts[cause], self._part_words(cause, parts[cause])) for cause in causes)
        return Breakdown(len(reasons), found, cpu, memory, self._words(found, cpu, memory))

    def _spares_are_for_memory(self, fewer: list[int]) -> bool:
        """Whether these hosts, one too few for the spare, lack memory and not CPU."""
        hosts = np.zeros_like(self._builder.staying)
        hosts[fewer] = True
        have, need = self._builder.supply(hosts), self._builder.need.level(keep=not self._woken_for_capacity)
        return have[0] >= need[0] - ROUNDING and have[1] < need[1] - ROUNDING

    def _keep_order(self, reasons: dict[int, Reason]) -> list[int]:
        """The hosts that give capacity. Demand fills them in this order, and the rest are on for their own reasons."""
        builder, woken = self._builder, self._woken_for_capacity

        def rank(host: int) -> tuple[int, float, float]:
            why, (cores, mib) = reasons[host], builder.size(host)
            if host in self._held:
                return 0, 0, 0
            if host in woken:
                return 5, woken.index(host), 0
            if host not in self.stay_reasons:
                return 4, -cores, -mib
            surplus = why.code in eligibility.FLEETING and why is not _UNSEARCHED
            return (1 if why.code.startswith(POOL_NEED) else 3 if surplus else 2), -cores, -mib

        # A host that is woken for something other than demand counts towards that.
        apart = {action.host for action in builder.actions if isinstance(action, Wake)} - {*woken, *self._held}
        hosts = [*reversed(self._running), *(host for host in reasons if host not in self.stay_reasons)]
        return sorted((host for host in hosts if builder.staying[host] and host not in apart), key=rank)

    def _levels(self, order: list[int]) -> dict[str, int]:
        """How many of the hosts each cause takes together with those before it, and at most all of them."""
        builder, unbooked, keep = self._builder, self._unbooked, not self._woken_for_capacity
        rows = np.array(order, np.int64)

        def fewest(enough: Callable[[Mask], object]) -> int:
            def first(count: int) -> bool:
                hosts = np.zeros_like(builder.staying)
                hosts[rows[:count]] = True
                return bool(enough(hosts))

            return bisect_left(range(len(rows)), True, key=first)

        def holding(cores: float, mib: float, empty: int = 0, spares: int = 0) -> int:
            def enough(hosts: Mask) -> bool:
                have = builder.supply_without(hosts, empty, spares)
                return min(have[0] - cores, have[1] - mib, int(np.count_nonzero(hosts)) - empty) >= -ROUNDING

            return fewest(enough)

        policy, booked = self._situation.settings.policy, builder.need.empty_hosts
        (cores, mib), total = unbooked.level(keep=keep), builder.need.level(keep=keep)
        return {
            "cpu": holding(cores, 0),
            "memory": holding(0, mib),
            "empty": holding(cores, mib, unbooked.empty_hosts) if unbooked.empty_hosts else 0,
            "bookings": holding(*total, booked) if builder.need is not unbooked else 0,
            "headroom": fewest(lambda hosts: not builder.lack_of_headroom(hosts, keep=keep)),
            "min-hosts": min(policy.min_hosts, len(rows)),
            "spare": holding(*total, booked, policy.spare_hosts) if policy.spare_hosts else 0,
        }

    def _cause(self, host: int, why: Reason) -> str:
        if why is self._situation.snapshot.hosts.keep_on.get(host):
            return "platform"
        need = self._builder.need
        if host not in self._held and why.code == need.reason.code:  # only a lack of empty hosts is left
            return "empty" if self._unbooked.empty_hosts else "bookings" if need.empty_hosts else "waiting"
        return _CAUSE_OF.get(why.code, "waiting")

    def _part_words(self, cause: str, hosts: int) -> str:
        if cause == "cpu":
            return f"CPU needs {self._cpu_words(hosts)}"
        if cause == "memory":
            mib = self._unbooked.level(keep=not self._woken_for_capacity)[1]
            return f"memory needs {counted(hosts, 'host')} ({size(mib)})"
        if cause == "strategy" and self._unbooked.reason.code == "no_forecast":
            return f"{counted(hosts, 'host')} until there is a forecast"
        if cause == "spare" and hosts > (spares := self._situation.settings.policy.spare_hosts):
            return f"{counted(hosts, 'host')} to stand in for the {f'{spares} ' * (spares > 1)}largest"
        return counted(hosts, "spare host") if cause == "spare" else f"{counted(hosts, 'host')} {_CAUSES[cause][0]}"

    def _words(self, parts: tuple[HostsFor, ...], cpu: int, memory: int) -> str:
        builder, count = self._builder, sum(part.hosts for part in parts)
        coming = (builder.staying & ~self._situation.ledger.hosts_in(HostState.ON)).any()
        text = f"{counted(count, 'host')} {'will be' if coming else 'stays' if count == 1 else 'stay'} on"
        if parts:
            rest = ", ".join(part.text for part in parts[1:])
            text += f": {parts[0].text}" + (f", plus {rest}" if rest else "")
        first = parts[0].cause if parts else "cpu"
        short = first != "strategy" and builder.lack_of_capacity(builder.staying, keep=False)
        if short:
            wanted = {"memory": "memory", "memory-headroom": "memory_headroom", "spare-hosts": "the spare"}
            text += f"; that is too few for {wanted.get(short.code, 'the demand')}"
        why = builder.need.why(keep=not (short or self._woken_for_capacity)).words(self._situation.settings.zone)
        beyond_waking = first != "strategy" and not (short or self._woken_for_capacity)
        if beyond_waking and builder.spare_cores(builder.staying, keep=True) < -ROUNDING:
            why += f", but {core_count(builder.need.cores)} worth waking for"
        if first in ("cpu", "strategy"):
            return f"{text}; {why}"
        alone = [f"memory alone needs {counted(memory, 'host')}"] if memory and first != "memory" else []
        if not cpu:
            return "; ".join([text, *alone, why])
        return f"{text}; {' and '.join([*alone, f'CPU alone needs {self._cpu_words(cpu)}'])}: {why}"

    def _cpu_words(self, hosts: int) -> str:
        most = self._situation.max_cpu
        return counted(hosts, "host") + (f" (up to {most:.0%} busy)" if most < 1 and hosts else "")


def _needed(lack: Reason, prefix: str = "") -> Reason:
    return Reason(prefix + lack.code, "it is needed: {lack}", lack=lack)
