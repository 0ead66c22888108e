"""`/metrics` and `/healthz`."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from typing import get_args

from flask import Blueprint, Response, request
from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from powerd.cluster.records import EventKind
from powerd.cluster.states import DRAINED, HostState
from powerd.cluster.status import LOSS_CODES, HostStatus, PoolStatus
from powerd.control.failures import CODES
from powerd.errors import StoreError
from powerd.reports.status import ClusterStatus, cluster_status, lasts
from powerd.settings.root import Mode
from powerd.store.client import Client
from powerd.units import JOULES_A_KWH
from powerd.web.query import Source

_MIB = 2**20
_COUNTED: tuple[EventKind, ...] = ("power_on", "power_off", "moved", "failure")
_OF_POOL: dict[str, tuple[str, Callable[[PoolStatus], float]]] = {
    "last_tick_timestamp_seconds": ("When the pool's last stored tick ran.", lambda pool: pool.time),
    "tick_interval_seconds": ("The time between ticks.", lambda pool: pool.interval),
    "demand_cores": ("CPU in use or waited for.", lambda pool: pool.cpu),
    "demand_vcpus": ("Allocated vCPUs.", lambda pool: pool.vcpus),
    "demand_memory_bytes": ("Memory that the work is given.", lambda pool: pool.memory_mib * _MIB),
    "capacity_cores": ("Cores of the hosts in service.", lambda pool: pool.capacity_cores),
    "capacity_memory_bytes": ("Memory of the hosts in service.", lambda pool: pool.capacity_mib * _MIB),
}
_OF_HOST: dict[str, tuple[str, Callable[[HostStatus], float]]] = {
    "host_cores": ("The host's size.", lambda host: host.cores),
    "host_demand_cores": ("The host's load.", lambda host: host.cpu),
    "host_expected_down": ("1 while the host is meant to be down.", lambda host: host.expected_down),
    "host_vms": ("VMs on the host.", lambda host: host.vms),
    "host_power_watts": ("The host's draw, from its BMC or else the model.", lambda host: host.watts),
}


class ClusterCollector(Collector):
    def __init__(self, source: Source) -> None:
        self._source, self._started = source, source.clock()

    def collect(self) -> Iterable[Metric]:
        source = self._source
        try:
            status = cluster_status(source.client, source.settings, source.clock())
            figures = [*_failures(status), *_cluster(status), *_pools(status), *_hosts(status), *self._past(status)]
        except StoreError:  # the scrape itself must work, or the alert would blame the process
            return _health(healthy=False, readable=False)
        return [*_health(healthy=status.daemon == "running", readable=True), *figures]

    def _past(self, status: ClusterStatus) -> Iterator[Metric]:
        view = self._source.client.in_mode(status.mode)
        # Counted from the start and not over all that is kept, since retention would make a counter fall.
        events = CounterMetricFamily("powerd_events", "Events since the start or last reload.", labels=["pool", "kind"])
        for pool in status.pools:
            for kind in _COUNTED:
                by_host = view.event_counts(kind, self._started, math.inf, pool.pool)
                events.add_metric([pool.pool, kind], sum(by_host.values()))
        yield events
        unserved = (row for pool in status.pools for row in _unserved(view, pool, self._source.settings.forecast.step))
        yield _gauge("unserved_cores", "CPU wanted and not given, in the last forecast step.", ["pool"], unserved)


def _unserved(view: Client, pool: PoolStatus, step: float) -> list[tuple[str, float]]:
    steps = view.supply(pool.pool, pool.time - 2 * (step + pool.interval), pool.time)
    return [(pool.pool, last.unserved) for last in steps[-1:]]


def _gauge(name: str, meaning: str, labels: list[str], rows: Iterable[tuple[str | float, ...]]) -> Metric:
    """A row is the values of the labels, and then the figure."""
    gauge = GaugeMetricFamily(f"powerd_{name}", meaning, labels=labels)
    for *values, figure in rows:
        gauge.add_metric([str(value) for value in values], float(figure))
    return gauge


def _health(*, healthy: bool, readable: bool) -> list[Metric]:
    return [
        _gauge("healthy", "1 if every pool has a recent tick, as in /healthz.", [], [(healthy,)]),
        _gauge("database_up", "1 if the database can be read.", [], [(readable,)]),
    ]


def _failures(status: ClusterStatus) -> Iterator[Metric]:
    """Each series exists at 0, so that an alert sees it change."""
    counts = Counter({(pool.pool, code): 0 for pool in status.pools for code in CODES})
    counts.update((failure.pool, failure.code) for failure in status.failures)
    yield _gauge("failures", "Failures that still stand.", ["pool", "code"], ((*key, n) for key, n in counts.items()))
    vms = ((pool.pool, sum(len(failure.vms) for failure in pool.failures)) for pool in status.pools)
    yield _gauge(
        "lost_vms", "VMs that went down with a host or in a move, and are not known to run again.", ["pool"], vms
    )
    lost = {failure.host for failure in status.failures if failure.code in LOSS_CODES}
    hosts = ((pool.pool, host.name, host.name in lost) for pool in status.pools for host in pool.hosts)
    yield _gauge("host_lost", "1 while the loss of the host, or of a VM on it, stands.", ["pool", "host"], hosts)
    unproved = ((pool.pool, sum(bool(host.unproved) for host in pool.hosts)) for pool in status.pools)
    yield _gauge("unproved_hosts", "Hosts whose switch is not proved to be their own.", ["pool"], unproved)


def _cluster(status: ClusterStatus) -> Iterator[Metric]:
    modes = ((mode, mode == status.mode) for mode in get_args(Mode))
    yield _gauge("mode", "1 for the mode that the figures are from. Those of dry-run are estimates.", ["mode"], modes)
    guessed = [(bool(status.savings.guess),)]
    yield _gauge("watts_guessed", "1 if the figures of energy and power rest on a guessed power curve.", [], guessed)
    for name, meaning, kwh in (
        ("energy_used_joules", "Energy used", status.savings.used_kwh),
        ("energy_saved_joules", "Energy saved against every host on", status.savings.saved_kwh),
    ):
        yield _gauge(
            name, f"{meaning}, in all the history that is kept.", ["mode"], [(status.mode, kwh * JOULES_A_KWH)]
        )


def _pools(status: ClusterStatus) -> Iterator[Metric]:
    pools = status.pools
    for name, (meaning, figure) in _OF_POOL.items():
        yield _gauge(name, meaning, ["pool"], ((pool.pool, figure(pool)) for pool in pools))
    paused = ((pool.pool, lasts(pool.paused_until, status.time)) for pool in pools)
    yield _gauge("paused", "1 while an operator has paused the pool.", ["pool"], paused)
    reserved = Counter(reservation.pool for reservation in status.reservations)
    yield _gauge("reservations", "Those that have not ended.", ["pool"], ((p.pool, reserved[p.pool]) for p in pools))
    bounds = (
        (pool.pool, bound, getattr(point, field))
        for pool in pools
        for point in pool.forecast[:1]
        for bound, field in {"expected": "forecast", "low95": "low95", "high95": "high95"}.items()
    )
    yield _gauge("forecast_demand", "For the next step, in the unit of forecast.follow.", ["pool", "bound"], bounds)


def _hosts(status: ClusterStatus) -> Iterator[Metric]:
    hosts = [(pool.pool, host) for pool in status.pools for host in pool.hosts]
    counts = Counter((pool, host.state) for pool, host in hosts)
    labels = (*(state.label for state in HostState), DRAINED)
    states = ((p.pool, label, status.mode, counts[p.pool, label]) for p in status.pools for label in labels)
    yield _gauge("hosts", "Hosts in each state.", ["pool", "state", "mode"], states)
    current = ((pool, host.name, host.state, status.mode, 1) for pool, host in hosts)
    meaning = "1, for the state that the host is in. In dry-run that is the state that it would be in."
    yield _gauge("host_state", meaning, ["pool", "host", "state", "mode"], current)
    for name, (meaning, figure) in _OF_HOST.items():
        yield _gauge(name, meaning, ["pool", "host"], ((pool, host.name, figure(host)) for pool, host in hosts))


def routes(source: Source) -> Blueprint:
    monitoring, registry = Blueprint("monitoring", __name__), CollectorRegistry()
    registry.register(ClusterCollector(source))

    @monitoring.get("/healthz")
    def health() -> tuple[dict[str, object], int]:
        try:
            published = source.published(source.clock())
        except StoreError as error:
            return {"daemon": "unknown", "last_tick": None, "notices": [str(error)], "failures": []}, 503
        answer = {"daemon": published.health, "last_tick": published.last_tick, "notices": published.notices}
        # Failures leave the status code alone: a probe that restarts the daemon would bring back no host.
        failures = [asdict(failure) for failure in published.failures]
        return {**answer, "failures": failures}, 200 if published.health == "running" else 503

    @monitoring.get("/metrics")
    def metrics() -> Response:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return Response(encode(registry), content_type=content_type)

    return monitoring
