"""One pool of a Slurm cluster."""

import time
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace

import numpy as np

from powerd.cluster.ports import Finding, Platform
from powerd.cluster.reasons import Reason
from powerd.cluster.snapshot import Hosts, Snapshot
from powerd.errors import PlatformError
from powerd.platforms.slurm.checks import check_pool, sleep_hazards
from powerd.platforms.slurm.commands import slurm_for
from powerd.platforms.slurm.configuration import SlurmConf, read_conf
from powerd.platforms.slurm.jobs import ArrivalTracker, read_jobs
from powerd.platforms.slurm.nodes import (
    ASLEEP_REASON,
    DRAINED_REASON,
    MAINTENANCE_REASON,
    NO_REASON,
    POWER_REASONS,
    SHUT_DOWN_REASON,
    WAKE_FAILED_REASON,
    SlurmNode,
    node_named,
    read_nodes,
    read_reservations,
    within,
)
from powerd.platforms.slurm.queue import in_reach, queue_bookings
from powerd.settings.root import Settings

_CONF_TICKS = 5
_PAUSE = 0.25
_EXCLUDED = Reason("excluded", "slurm.conf excludes it from power saving")


class SlurmPlatform(Platform):
    batch = has_checks = True
    reboots_despite = frozenset({_EXCLUDED.code})

    def __init__(self, settings: Settings, *, read_only: bool) -> None:
        self._settings, self._read_only = settings, read_only
        self._slurm = slurm_for(settings)
        self._names = tuple(host.name for host in settings.hosts)
        self._boot = max((host.boot_time for host in settings.hosts), default=0.0)
        self._arrivals = ArrivalTracker()
        self._known: dict[str, SlurmNode] = {}
        self._job_counts: Counter[str] = Counter()
        self._observed_at = float("-inf")

    def observe(self, now: float) -> Snapshot:
        slurm, deadline = self._slurm, self._deadline()
        # What another pool read a moment ago will do, but never what this one has seen or changed since.
        since = max(time.monotonic() - self._settings.interval / 2, self._observed_at, slurm.changed_at)
        try:
            conf = self._conf(deadline)
            reservations = slurm.ask(read_reservations, since, deadline)
            nodes = slurm.ask(read_nodes, since, deadline)
            jobs = slurm.ask(read_jobs, since, deadline)
        except PlatformError as error:
            return Snapshot(now, self._hosts({}, str(error)), measured=bool(self._known))
        finally:
            self._observed_at = time.monotonic()
        mine = {name: nodes[name] for name in self._names if name in nodes}
        kept_up = conf.kept_up(nodes.values())
        nodes, jobs = in_reach(mine.values(), nodes, jobs)
        if not conf.allocates_memory:  # each job then shows the memory of its whole nodes, and holds none
            jobs = tuple(replace(job, memory_mib=0.0) for job in jobs)
        if conf.allocates_whole_nodes:
            jobs = tuple(replace(job, exclusive=True) for job in jobs)
        self._known |= mine
        self._job_counts = Counter(name for job in jobs if not job.ended for name in job.nodes)
        hosts = self._hosts(mine, "Slurm lists no node of that name in any partition", kept_up)
        sizes = zip(self._names, hosts.cores.tolist(), strict=True)
        pool = {name: (mine[name].type, cores) for name, cores in sizes if name in mine}
        usable = {name for name, node in mine.items() if not node.closed}
        return Snapshot(
            now,
            hosts,
            bookings=within([*reservations, *queue_bookings(jobs, nodes, now, self._boot)], usable, now),
            arrivals=self._arrivals.observe(jobs, pool, now),
        )

    def occupants(self, host: str) -> list[str]:
        """Suspended jobs hold no CPUs, and a job's epilog is in no queue, so both jobs and node are read."""
        deadline = self._deadline()
        jobs = self._slurm.ask(read_jobs, time.monotonic(), deadline)
        node = self._node(host, deadline)
        found = [f"job {job.id}" for job in jobs if not job.ended and host in job.nodes]
        if not found and (node.busy or not self._may_go_off(node) or "reserved" in node.states):
            raise PlatformError(f"Slurm shows {host} as {node.describe()}")
        return list(dict.fromkeys(found))

    def close_host(self, host: str) -> None:
        deadline = self._deadline()
        self._require_no_hazard(host, deadline)
        self._update(host, "DRAIN", deadline, DRAINED_REASON)

    def close_for_maintenance(self, host: str) -> None:
        """An administrator's own drain stays as it is, so that `open_host` does not lift it."""
        deadline = self._deadline()
        node = self._node(host, deadline)
        # A node that Slurm powers up keeps its drain, and loses the reason.
        if node.woke_unannounced or not (node.closed and node.out_of_service and node.reason):
            self._update(host, "DRAIN", deadline, MAINTENANCE_REASON)

    def after_shutdown(self, host: str) -> None:
        """Hands the node to Slurm's power saving, where it does not look failed and a job can wake it."""
        deadline = self._deadline()
        node = self._node(host, deadline)
        if not node.marked or node.waking:
            return
        if node.reason == MAINTENANCE_REASON:  # no job may wake it, and Slurm takes minutes to miss it
            if node.up:
                self._update(host, "NoResp", deadline)
            return
        if node.reason == DRAINED_REASON:
            self._update(host, "POWER_DOWN", deadline, SHUT_DOWN_REASON)
        # Slurm lifts the drain by itself. Lifting it too early would let a job onto the dying node.
        if not (node.up or node.handing_over):
            self._return_to_service(node, deadline)

    def before_wake(self, host: str) -> None:
        """Slurm sets a node DOWN that boots unannounced."""
        deadline = self._deadline()
        while (node := self._node(host, deadline)).handing_over:  # Slurm would ignore POWER_UP; the deadline ends this
            time.sleep(_PAUSE)
        # RESUME would take the reason away before SuspendProgram has read it. A site's own program never does.
        until, deadline = time.monotonic() + self._settings.timeouts.read / 2, self._deadline()
        while node.reason == SHUT_DOWN_REASON and "powering_down" in node.states and time.monotonic() < until:
            time.sleep(_PAUSE)
            node = self._node(host, deadline)
        if node.closed or node.waking or node.up:
            return
        if node.reason == MAINTENANCE_REASON and "powering_down" not in node.states:  # it stays closed
            if node.suspended:
                self._update(host, "POWER_UP", deadline)
            return
        # Slurm ignores POWER_UP until SuspendTimeout has passed, unless RESUME cuts that short.
        if node.out_of_service or "powering_down" in node.states:
            self._update(host, "RESUME", deadline)
        self._update(host, "POWER_UP", deadline)

    def open_host(self, host: str) -> None:
        deadline = self._deadline()
        node = self._node(host, deadline)
        if node.up and not node.out_of_service and node.reason in POWER_REASONS:
            self._update(host, None, deadline, NO_REASON)
        if not (node.marked or node.failed_to_wake or node.woke_unannounced):
            return
        self._return_to_service(node, deadline)
        # After RESUME a node is silent until slurmd has registered again, and may then seem to have rebooted again.
        if node.up and "down" in node.states:
            while "not_responding" in (node := self._node(host, deadline)).states or node.woke_unannounced:
                if node.woke_unannounced:
                    self._return_to_service(node, deadline)
                time.sleep(_PAUSE)

    def checks(self, snapshot: Snapshot) -> Iterable[Finding]:
        return check_pool(self._settings, self._slurm)

    def _may_go_off(self, node: SlurmNode) -> bool:
        return node.up and not node.closed

    def _require_no_hazard(self, host: str, deadline: float) -> None:
        node = self._node(host, deadline)
        if not self._may_go_off(node):
            raise PlatformError(f"Slurm shows {host} as {node.describe()}")
        if node.is_this_machine:
            raise PlatformError("powerd itself runs on it")
        settings = self._settings.hosts[self._names.index(host)]
        for hazard in sleep_hazards(self._conf(deadline), node, settings):
            raise PlatformError(f"{hazard.text}; {hazard.fix}")

    def _hosts(self, fresh: Mapping[str, SlurmNode], why_missing: str, kept_up: Container[str] = ()) -> Hosts:
        figures, problems = np.zeros((4, len(self._names))), {}
        for row, host in enumerate(self._settings.hosts):
            figures[:2, row] = host.cores or 0, host.memory_mib or 0
            if node := self._known.get(host.name):
                cores, mib = host.cores or node.type.cpus, host.memory_mib or node.type.memory_mib
                used_mib = mib * min(1.0, node.used_mib / node.type.memory_mib)
                figures[:, row] = cores, mib, cores * node.used_share, used_mib
            if host.name not in fresh:
                problems[row] = why_missing
            elif not fresh[host.name].up:
                problems[row] = f"Slurm shows it as {fresh[host.name].describe()}"
        nodes = [self._known.get(name) for name in self._names]
        rows = [(row, fresh[name]) for row, name in enumerate(self._names) if name in fresh]
        return replace(
            Hosts.idle(self._names, figures[0], figures[1]),
            readable=np.array([row not in problems for row in range(len(nodes))], np.bool_),
            fixed_cpu=figures[2],
            fixed_mib=figures[3],
            jobs=np.array([max(self._job_counts[n.name], n.busy) if n else 0 for n in nodes], np.int64),
            closed=np.array([bool(node and node.closed) for node in nodes], np.bool_),
            runs_powerd=np.array([bool(node and node.is_this_machine) for node in nodes], np.bool_),
            problems=problems,
            resting=frozenset(row for row, node in rows if node.resting),
            waking=frozenset(row for row, node in rows if node.waking),
            keep_on={row: _EXCLUDED for row, node in rows if node.name in kept_up},
            out_of_service={
                row: Reason("closed", "Slurm keeps it out of service, as {state}", state=node.describe())
                for row, node in rows
                if node.closed or node.failed_to_wake
            },
        )

    def _return_to_service(self, node: SlurmNode, deadline: float) -> None:
        if node.out_of_service:
            self._update(node.name, "RESUME" if "down" in node.states else "UNDRAIN", deadline, NO_REASON)

    def _node(self, host: str, deadline: float) -> SlurmNode:
        return node_named(self._slurm, host, time.monotonic(), deadline)

    def _conf(self, deadline: float) -> SlurmConf:
        try:
            return self._slurm.ask(read_conf, time.monotonic() - _CONF_TICKS * self._settings.interval, deadline)
        except PlatformError:
            self._slurm.forget(read_conf)
            raise

    def _update(self, host: str, state: str | None, deadline: float, reason: str | None = None) -> None:
        if self._read_only:
            raise PlatformError(f"{host} was not changed: this connection to Slurm is read-only")
        self._slurm.update(host, state, deadline, reason)

    def _deadline(self) -> float:
        return time.monotonic() + self._settings.timeouts.read


class PowerSavingPlatform(SlurmPlatform):
    """For SuspendProgram and ResumeProgram. Slurm has changed the node's state before it runs them."""

    def close_host(self, host: str) -> None:
        self._require_no_hazard(host, self._deadline())

    def after_shutdown(self, host: str) -> None:
        """Slurm's power saving has the node already. The sign of a sent shutdown must not outlast this sleep."""
        node = self._node(host, self._deadline())
        if node.reason == SHUT_DOWN_REASON and not node.handing_over:
            self._update(host, None, self._deadline(), ASLEEP_REASON if node.out_of_service else NO_REASON)

    def before_wake(self, host: str) -> None:
        """Slurm expects the boot already."""

    def open_host(self, host: str) -> None:
        """Takes a node that stays on out of power saving.

        After RESUME or POWER_UP, Slurm would wait for a boot. Only FUTURE clears a node's power flags. A job that
        has been given the node meanwhile is requeued now, as it would be after ResumeTimeout.
        """
        node = self._node(host, self._deadline())
        if node.up or node.rebooting_by_hand:  # which Slurm ends itself, with a reason that says so
            return
        if node.busy:  # Slurm refuses FUTURE for a node that has a job
            self._update(host, "DOWN", self._deadline(), WAKE_FAILED_REASON)
        self._update(host, "FUTURE", self._deadline())
        if node.out_of_service:  # FUTURE has cleared an administrator's drain too
            self._update(host, "DOWN", self._deadline(), node.reason or "out of service before power saving")
        else:
            self._update(host, "RESUME", self._deadline(), NO_REASON if node.busy else None)

    def _may_go_off(self, node: SlurmNode) -> bool:
        return node.suspended


class RebootPlatform(PowerSavingPlatform):
    """For ResumeProgram or RebootProgram, when Slurm wants a running node to boot again."""

    def occupants(self, host: str) -> list[str]:
        deadline = self._deadline()
        jobs = self._slurm.ask(read_jobs, time.monotonic(), deadline)
        self._require_no_hazard(host, deadline)
        return [f"job {job.id}" for job in jobs if not (job.ended or job.starting) and host in job.nodes]

    def _may_go_off(self, node: SlurmNode) -> bool:
        return node.waking or node.rebooting_by_hand
