"""What every platform must do. Each has a fixture that gives a `Rig`."""

import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from uuid import uuid4

import numpy as np
import pytest

from powerd.cluster.fleet import Fleet
from powerd.cluster.ledger import Ledger
from powerd.cluster.ports import Capabilities, Platform, TickRecord
from powerd.cluster.states import HostRecord, HostState
from powerd.control.pool import Adapters
from powerd.errors import PlatformError
from powerd.files.swf import LoggedJob
from powerd.settings.hosts import HostSettings
from powerd.settings.loading import load_settings
from powerd.simulation.batch.cluster import BatchCluster
from powerd.simulation.batch.scheduler import BatchNodes, BatchScheduler
from powerd.simulation.cluster import SimulatedCluster
from powerd.simulation.dry_run import dry_run_adapters
from powerd.store.database import open_for_daemon
from tests.faults.drill import one_pool
from tests.lab.fixtures import HOSTS, lab  # noqa: F401
from tests.lab.waiting import wait_until
from tests.platforms.libvirt.conftest import move, platform  # noqa: F401
from tests.platforms.proxmox.conftest import new_site  # noqa: F401
from tests.platforms.slurm.conftest import slurm, slurm_with  # noqa: F401
from tests.policy.pools import Vm, on, pool

PAGE = (Path(__file__).parents[2] / "docs" / "platforms.md").read_text()
NODES = tuple(f"node{n}" for n in range(1, 6))


@dataclass
class Rig:
    """Three or more empty hosts."""

    names: tuple[str, ...]
    platform: Platform
    start_work: Callable[[], object]
    """One job, or a VM named web, on the first host."""
    silence: Callable[[], object]
    """The third host stops answering."""
    read_only: Platform | None = None
    """None if nothing in it is real."""
    is_closed: Callable[[str], bool] | None = None
    """None if it cannot close a host."""
    now: Callable[[], float] = time.time

    def observe(self):
        return self.platform.observe(self.now())


@pytest.fixture
def libvirt_rig(lab, platform):  # noqa: F811
    work, silence = lambda: lab.guest("host1", "web"), lambda: lab.kill_libvirtd("host3")
    return Rig(tuple(HOSTS), platform(), work, silence, platform(read_only=True))


@pytest.fixture
def slurm_rig(slurm):  # noqa: F811
    return Rig(
        ("n1", "n2", "n3"),
        slurm.platform(),
        lambda: slurm.submit("-w", "n1"),
        lambda: (slurm.switch("off", "n3"), slurm.update("n3", "State=NoResp")),
        slurm.platform(read_only=True),
        lambda node: "drain" in slurm.state(node),
    )


@pytest.fixture
def proxmox_rig(new_site):  # noqa: F811
    site = new_site()
    work, silence = lambda: site.pve.add("web", "pve1"), lambda: site.pve.crash("pve3")
    return Rig(tuple(site.pve.nodes), site.platform(), work, silence, site.platform(read_only=True))


@pytest.fixture
def simulated_rig():
    empty, busy = pool(on(3)), pool(on(3), [Vm("web", 0)])
    cluster = SimulatedCluster(empty.fleet)
    cluster.feed(empty.snapshot)
    return Rig(empty.fleet.names, cluster, lambda: cluster.feed(busy.snapshot), lambda: cluster.switch_off(2))


@pytest.fixture
def dry_run_rig(simulated_rig):
    fleet = Fleet([HostSettings(name=name) for name in simulated_rig.names])
    return replace(simulated_rig, platform=dry_run_adapters(Adapters(simulated_rig.platform, {}), fleet).platform)


@pytest.fixture
def batch_rig():
    hosts = [HostSettings(name=name, cores=4) for name in NODES]
    scheduler = BatchScheduler([LoggedJob(1, 1000, 1, 1000)], BatchNodes(hosts, 1, 0.0))

    def silence():
        scheduler.nodes.switch_off(2)
        scheduler.run_until(500)

    return Rig(
        NODES, BatchCluster(scheduler, hosts), lambda: scheduler.run_until(2), silence, now=lambda: scheduler.now
    )


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The package in docs/platforms.md, installed."""
    package, site = tmp_path_factory.mktemp("package"), tmp_path_factory.mktemp("site")
    for name, text in re.findall(r"```(?:python|toml)\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        (package / name).write_text(text)
    install = ["install", "--no-index", "--no-build-isolation", "--target", site, package]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    return site


@pytest.fixture
def farm(tmp_path):
    for name in NODES:
        (folder := tmp_path / "hosts" / name).mkdir(parents=True)
        (folder / "up").touch()
        (folder / "uuid").write_text(str(uuid4()))
    config = re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1]
    (tmp_path / "config.yaml").write_text(f"{config}database: sqlite:///powerd.db\n")
    return tmp_path / "hosts"


@pytest.fixture
def example_rig(site, farm, monkeypatch):
    settings = load_settings(None, ["hosts=['node[1-5]']"])  # first, so that this process never sees its entry points
    with monkeypatch.context() as patch:
        patch.syspath_prepend(site)
        module = importlib.import_module("farm")
    settings = settings.model_copy(update={"farm": module.FarmSettings(folder=farm)})
    return Rig(
        NODES,
        module.Farm(settings, read_only=False),
        (farm / "node1" / "web.job").touch,
        (farm / "node3" / "up").unlink,
        module.Farm(settings, read_only=True),
        lambda host: (farm / host / "closed").exists(),
    )


REAL = [pytest.param(name, marks=pytest.mark.lab) for name in ("libvirt", "slurm")]


@pytest.fixture(params=["simulated", "dry_run", "batch", "example", "proxmox", *REAL])
def rig(request):
    return request.getfixturevalue(f"{request.param}_rig")


def test_it_shows_hosts_and_work_and_does_what_it_declares(rig):
    can, (first, second, *_) = Capabilities.of(rig.platform), rig.names
    before = rig.observe()
    assert (before.hosts.names, before.occupants.sum(), rig.platform.occupants(first)) == (rig.names, 0, [])
    assert before.hosts.readable.all()
    assert before.hosts.cores.all()
    assert not before.hosts.cores.flags.writeable
    rig.start_work()
    seen = []
    wait_until(lambda: seen.append(rig.observe()) or seen[-1].occupants.any())
    assert sum(len(snapshot.arrivals) for snapshot in seen) == can.batch
    busy = rig.observe()
    assert rig.platform.occupants(first)
    assert (np.flatnonzero(busy.occupants).tolist(), before.occupants.sum()) == ([0], 0)
    assert np.isfinite(busy.demand).all()
    assert not busy.arrivals
    assert set(rig.platform.system_uuids()) == (set(rig.names) if can.reports_uuids else set())
    if can.has_checks:
        assert {finding.level for finding in rig.platform.checks(busy)} <= {"ok", "warning", "failure"}
    if can.migrates:
        planned = move(busy, "web", second)
        if rig.read_only:
            with pytest.raises(PlatformError):
                rig.read_only.migrate(planned, 60)
        assert not rig.platform.recover(planned)
        rig.platform.migrate(planned, 60)
        assert (rig.platform.occupants(first), rig.platform.occupants(second)) == ([], ["web"])
        assert rig.observe().vms.host[busy.vms.row_of[planned.vm_id]] == 1
        assert rig.platform.recover(planned)


def test_closing_is_undone_and_a_silent_host_is_never_taken_for_empty(rig):
    _, host, silent, *_ = rig.names
    rig.observe()
    if rig.is_closed:
        with pytest.raises(PlatformError):
            rig.read_only.close_host(host)
        assert not rig.is_closed(host)
    for call, closed in (rig.platform.close_host, True), (rig.platform.open_host, False):
        for _ in range(2):
            call(host)
            wait_until(lambda: rig.observe().hosts.readable[1])
            assert not rig.observe().hosts.closed[1]
            assert not rig.is_closed or rig.is_closed(host) == closed
    rig.silence()
    wait_until(lambda: not rig.observe().hosts.readable[2])
    hosts = rig.observe().hosts
    assert (hosts.names, hosts.readable[:2].all(), hosts.cores[2] > 0) == (rig.names, True, True)
    assert not rig.read_only or hosts.problems[2]
    with pytest.raises(PlatformError):
        rig.platform.occupants(silent)
    rig.platform.disconnect()


def test_the_example_runs_and_its_floor_holds_for_every_command(site, farm, powerd, tmp_path):
    def up():
        return [name for name in NODES if (farm / name / "up").exists()]

    env = {"PYTHONPATH": str(site), "POWERD_CONFIG": str(tmp_path / "config.yaml")}
    assert json.loads(powerd("doctor", "--json", env=env).stdout)["can_sleep"] == {"default": 2}
    assert "it is the farm's file server" in powerd("doctor", "--cycle", "node1", "--yes", env=env, status=1).stderr
    quick = ["--set=mode=live", "--set=interval=0.25", "--set=forecast.step=1", "--set=host_defaults.boot_time=1"]
    log = tmp_path / "log"
    with log.open("w") as output:
        command = [sys.executable, "-m", "powerd", *quick, "run"]
        daemon = subprocess.Popen(command, env=os.environ | env, stdout=output, stderr=output)
    try:
        wait_until(lambda: len(up()) == 3 and "the farm's majority needs 3 votes" in log.read_text(), 60, log.read_text)
        first, lost, _ = up()
        assert first == "node1"
        (farm / lost / "up").unlink()
        wait_until(lambda: len(up()) == 3 and not any((farm / n / "closed").exists() for n in up()), 60, log.read_text)
    finally:
        daemon.terminate()
        with suppress(subprocess.TimeoutExpired):
            daemon.wait(30)
        daemon.kill()
    refusal = powerd("doctor", "--cycle", up()[1], "--yes", env=env, status=1).stderr
    assert "the farm's majority needs 3 votes, and 2 would be left" in refusal


def test_the_example_is_right_about_a_part_of_its_pool_and_knows_where_powerd_runs(example_rig, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "node3.example.org")
    example_rig.platform.names = ("node2", "node3")
    hosts = example_rig.observe().hosts
    assert (hosts.keep_on, hosts.quorums[0].least, hosts.runs_powerd.tolist()) == ({}, 0, [False, True])


def test_a_platform_switches_workers_only_if_it_has_the_method(example_rig):
    class Undeclared:
        def switch_worker(self, host, vm_id, on):
            pass

    assert not Capabilities.of(example_rig.platform).switches_workers
    assert Capabilities.of(Undeclared()).switches_workers


@pytest.fixture
def farm_env(site, farm, tmp_path):
    with (config := tmp_path / "config.yaml").open("a") as file:
        file.write("timeouts: {boot: 1}\n")
    config.write_text(config.read_text().replace("host_defaults: {", "host_defaults: {boot_time: 1, "))
    return {"PYTHONPATH": str(site), "POWERD_CONFIG": str(config), "STATE_DIRECTORY": str(tmp_path)}


def closed_hosts(farm):
    return [name for name in NODES if (farm / name / "closed").exists()]


def store_tick(store, at, records):
    """Of a daemon that has these records of the farm."""
    drill = one_pool()
    drill.tick()
    status = drill.store.statuses["main"]
    hosts = tuple(replace(status.hosts[0], name=name) for name in NODES)
    status = replace(status, pool="default", time=at, hosts=hosts)
    store.save({"default": TickRecord(at, NODES, Ledger(records), status=status)}, [])


@pytest.mark.parametrize(
    ("daemon", "command"),
    [
        (None, "powerd wake --all --wait"),
        (None, "powerd wake --asleep"),
        (None, "powerd.daemon.rescue"),
        ("dry-run", "powerd wake --all --wait"),
        ("live", "powerd wake --all --wait"),
    ],
)
def test_closed_hosts_are_opened_unless_a_live_daemon_is_there_to_do_it(farm, farm_env, tmp_path, daemon, command):
    url, at = f"sqlite:///{tmp_path}/powerd.db", time.time() - (1 if daemon else 3600)
    states = (HostState.ON, HostState.DRAINING, HostState.STOPPING, HostState.STUCK)
    records = (HostRecord(HostState.ON, 1), *(HostRecord(state, 1, closed=True) for state in states))
    for name in NODES:  # the first not by powerd
        (farm / name / "closed").touch()
    with closing(open_for_daemon(url, "live")) as store:
        store_tick(store, at, records)
    with ExitStack() as running:
        if daemon:
            store_tick(running.enter_context(closing(open_for_daemon(url, daemon))), at + 1, records)
        subprocess.run([sys.executable, "-m", *command.split()], env=os.environ | farm_env, check=True)
    assert closed_hosts(farm) == (list(NODES) if daemon == "live" else ["node1"])


def test_a_sleeper_that_the_database_has_forgotten_is_opened_after_a_wake_without_waiting(farm, farm_env, powerd):
    (farm / "node4" / "up").unlink()
    for name in ("node1", "node4"):  # the first not by powerd
        (farm / name / "closed").touch()
    assert "node4: powered on" in powerd("wake", "--all", env=farm_env).stdout
    command = [sys.executable, "-m", "powerd", "--set=mode=live", "--set=timeouts.boot=60", "run"]
    with subprocess.Popen(command, env=os.environ | farm_env) as daemon:
        try:
            wait_until(lambda: "node4" not in closed_hosts(farm), 30)
        finally:
            daemon.terminate()
    assert "node1" in closed_hosts(farm)


def test_a_cycle_that_leaves_a_host_closed_says_so_and_records_it(farm, farm_env, powerd):
    never_ready = "--set=hooks.ready=[{command: ['false']}]"
    failed = powerd(never_ready, "doctor", "--cycle", "node2", "--yes", env=farm_env, status=1)
    assert "node2 may stay closed" in failed.stderr
    assert closed_hosts(farm) == ["node2"]
    powerd("wake", "node2", env=farm_env)
    assert not closed_hosts(farm)
    assert "closed" not in powerd("doctor", "--cycle", "node3", "--yes", env=farm_env).stderr


@pytest.mark.parametrize("model", ["farm_settings:FarmSetings", "farm_settings"])
def test_a_settings_model_that_cannot_be_loaded_is_named(site, farm_env, powerd, tmp_path, model):
    broken = shutil.copytree(site, tmp_path / "broken")
    (points,) = broken.glob("*/entry_points.txt")
    points.write_text(points.read_text().replace("farm_settings:FarmSettings", model))
    said = powerd("doctor", env=farm_env | {"PYTHONPATH": str(broken)}, status=1).stdout
    assert f"the farm platform's settings model, {model}, cannot be loaded" in said


def test_doctor_goes_on_after_a_power_driver_that_raises_anything(site, farm_env, powerd, tmp_path):
    broken = shutil.copytree(site, tmp_path / "broken")
    for module in broken.glob("*.py"):
        module.write_text(module.read_text().replace("def status(self):", "def status(self):\n        {}['oops']"))
    said = powerd("doctor", env=farm_env | {"PYTHONPATH": str(broken)}, status=1).stdout
    assert "KeyError('oops')" in said
    assert "5 hosts answered" in said
