"""Puts a pool's situation into the words and figures that commands and the dashboard show."""

from collections.abc import Callable, Mapping
from functools import cache

from powerd.cluster.columns import NOWHERE, Floats
from powerd.cluster.outlook import Bands
from powerd.cluster.reasons import Reason, counted, some_names
from powerd.cluster.situation import Situation
from powerd.cluster.snapshot import Hosts, Snapshot, VmState
from powerd.cluster.states import UNASKED, HostRecord, HostState
from powerd.cluster.status import (
    Breakdown,
    ForecastPoint,
    HostStatus,
    PlatformFloor,
    PoolStatus,
    QuorumStatus,
    VmStatus,
)
from powerd.control.failures import Alarms, silent_sleepers
from powerd.policy.day_plan import day_plan

_FORECAST_POINTS = 12
_STATE_WORDS = {
    HostState.UNKNOWN: "it does not answer, so it is left alone",
    HostState.ON: "it has just come into service",
    HostState.DRAINING: "its VMs are moving away, and then it will sleep",
    HostState.STOPPING: "it has been asked to shut down",
    HostState.ASLEEP: "it is not needed",
    HostState.BOOTING: "it is not ready yet",
    HostState.OFF: "powerd did not switch it off; `powerd resume` with its name hands it over",
    HostState.QUARANTINED: "it failed to wake",
    HostState.STUCK: "it did not power off",
}


def pool_status(
    pool: str,
    situation: Situation,
    sentence: str,
    stay_reasons: Mapping[int, Reason],
    breakdown: Breakdown | None,
    watts: Floats,
    alarms: Alarms,
    last: PoolStatus | None = None,
) -> PoolStatus:
    snapshot, ledger, demand = situation.snapshot, situation.ledger, situation.outlook.demand
    hosts, now, zone = snapshot.hosts, situation.now, situation.settings.zone
    cpu, vcpus, memory_mib = snapshot.demand
    share = hosts.cores * situation.serving / max(1e-9, float(hosts.cores @ situation.serving))
    columns = {
        "cores": hosts.cores,
        "memory_mib": hosts.memory_mib + hosts.huge_mib,
        "cpu": snapshot.host_cpu + share * snapshot.divisible_cpu,
        "used_mib": snapshot.host_mib + share * snapshot.divisible_mib,
        "vms": snapshot.occupants - hosts.jobs,
        "watts": watts,
        "boot_seconds": situation.boot_seconds,
    }
    figures = zip(*(column.tolist() for column in columns.values()), strict=True)
    words: Callable[[Reason], str] = cache(lambda why: why.words(zone))  # hosts of one size share a verdict
    silent = {row for row in silent_sleepers(situation) if not ledger.hosts[row].maintenance}
    silent = silent.difference(hosts.resting, hosts.waking, hosts.out_of_service)

    def why(row: int, record: HostRecord) -> str:
        if record.maintenance and not record.lost:
            return _drain_words(record, int(snapshot.occupants[row]), int(hosts.jobs[row]))
        if record.state is HostState.ON and row in stay_reasons:
            return words(stay_reasons[row])
        return _state_words(record, hosts, row, row in silent)

    statuses = tuple(
        HostStatus(
            name=hosts.names[row],
            state=record.label,
            since=record.maintenance.since
            if record.maintenance and record.label != record.state.label
            else record.since,
            why=why(row, record),
            silent=row in silent,
            paused_until=_if_after(record.paused_until, now),
            held_until=_if_after(record.held_until, now),
            unproved=None if record.unproved in ("", UNASKED) else record.unproved,
            expected_down=_is_expected_down(record, situation.settings.mode == "live"),
            drain=("off" if record.maintenance.off else "on") if record.maintenance else None,
            **dict(zip(columns, values, strict=True)),
        )
        for row, (record, values) in enumerate(zip(ledger.hosts, figures, strict=True))
    )
    return PoolStatus(
        pool=pool,
        time=now,
        interval=situation.settings.interval,
        sentence=sentence,
        cpu=cpu,
        vcpus=vcpus,
        memory_mib=memory_mib,
        capacity_cores=float(hosts.cores @ situation.serving),
        capacity_mib=float(columns["memory_mib"] @ situation.serving),
        samples=demand.samples,
        model=demand.model,
        forecast=_points(demand.cpu, situation.settings.forecast.step),
        hosts=statuses,
        under_way=under_way(situation),
        bookings=situation.outlook.bookings,
        paused_until=_if_after(ledger.paused_until, now),
        failures=alarms.standing(situation),
        notices=(*alarms.notices, *_wake_only_notices(situation)),
        plan=day_plan(situation, last.plan if last else None),
        breakdown=breakdown,
        floor=platform_floor(hosts),
    )


def platform_floor(hosts: Hosts) -> PlatformFloor:
    names = hosts.names
    quorums = (
        QuorumStatus(name, {names[row]: count for row, count in votes.items()}, least, spares, fewest)
        for name, votes, least, spares, fewest in hosts.quorums
    )
    runs_powerd = tuple(names[row] for row in hosts.runs_powerd.nonzero()[0])
    return PlatformFloor(runs_powerd, tuple(names[row] for row in hosts.keep_on), tuple(quorums))


def _wake_only_notices(situation: Situation) -> list[str]:
    hosts = [situation.settings.hosts[row] for row in situation.fleet.wake_only.nonzero()[0].tolist()]
    return [f"{some_names([host.name for host in hosts])} cannot sleep; {hosts[0].sleep_obstacle}"] if hosts else []


def _is_expected_down(record: HostRecord, live: bool) -> bool:
    """Not while a host that failed to wake is tried again, or its alarm would come and go."""
    resting = record.state in (HostState.STOPPING, HostState.ASLEEP, HostState.BOOTING)
    # A drain is real in either mode. Its operator may have shut down the VMs that could not leave.
    idle = record.maintenance and record.state in (HostState.UNKNOWN, HostState.OFF) and not record.ran_vms
    return bool((live and resting) or record.is_drained or idle) and not record.failures and not record.lost


def _drain_words(record: HostRecord, occupants: int, jobs: int) -> str:
    """How far an operator's drain has got."""
    assert record.maintenance
    if record.is_drained:
        power = {HostState.ON: "on", HostState.UNKNOWN: "not answering"}.get(record.state, "off")
        return f"it is empty and {power}, and out of service until `powerd resume`"
    if obstacles := record.maintenance.obstacles:
        return f"its drain cannot end: {obstacles[0]}" + (f" (and {len(obstacles) - 1} more)" if obstacles[1:] else "")
    if record.state is not HostState.ON:
        return f"an operator drains it, and it is {record.state.label}"
    left = counted(jobs, "job") if jobs else counted(occupants, "VM")
    return "an operator drains it: " + (f"{left} left" if occupants else "it is empty, and waits for the other hosts")


def _state_words(record: HostRecord, hosts: Hosts, row: int, silent: bool) -> str:
    if silent:
        return f"{_STATE_WORDS[record.state]}; the real host does not answer ({hosts.problems[row]})"
    if record.lost and record.state is HostState.OFF:
        return "it went off with work running"
    if row in hosts.out_of_service and record.state in (HostState.UNKNOWN, HostState.ASLEEP, HostState.OFF):
        return hosts.out_of_service[row].words()
    detail = hosts.problems.get(row, "") if record.state is HostState.UNKNOWN else record.problem
    return _STATE_WORDS[record.state] + (f" ({detail})" if detail else "")


def _if_after(moment: float, now: float) -> float | None:
    return moment if moment > now else None


def _points(bands: Bands | None, step: float) -> tuple[ForecastPoint, ...]:
    if bands is None:
        return ()
    columns = (bands.forecast, bands.low80, bands.high80, bands.low95, bands.high95)
    rows = enumerate(zip(*(column[:_FORECAST_POINTS].tolist() for column in columns), strict=True))
    return tuple(ForecastPoint(bands.start + ahead * step, *figures) for ahead, figures in rows)


def under_way(situation: Situation) -> tuple[str, ...]:
    ledger = situation.ledger
    busy = (HostState.BOOTING, HostState.DRAINING, HostState.STOPPING)
    hosts = zip(situation.fleet.names, ledger.hosts, strict=True)
    return (
        *(f"{name} is {record.state.label}" for name, record in hosts if record.state in busy),
        *(f"{move.vm_name} is moving to {move.target}" for move in ledger.moves.values() if move.started is not None),
    )


def inventory(snapshot: Snapshot) -> tuple[VmStatus, ...]:
    vms, names = snapshot.vms, snapshot.hosts.names
    states = [state.name.lower().replace("_", " ") for state in VmState]
    columns = (column.tolist() for column in (vms.state, vms.really_on, vms.host, vms.vcpus, vms.memory_mib))
    return tuple(
        VmStatus(
            vms.names[row],
            vms.ids[row],
            None if host == NOWHERE else names[host],
            states[state],
            vcpus,
            mib,
            vms.blockers[row].words() if row in vms.blockers else None,
            None if shadow == host else names[shadow],
        )
        for row, (state, host, shadow, vcpus, mib) in enumerate(zip(*columns, strict=True))
        if state != VmState.ABSENT
    )
