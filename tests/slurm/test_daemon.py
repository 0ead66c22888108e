"""`powerd run` beside a real Slurm."""

import sys
from contextlib import contextmanager

import pytest

from tests.slurm.lab import CPU_NODES, wait_for

pytestmark = pytest.mark.lab


@contextmanager
def daemon(slurm):
    log = slurm.folder / "daemon.log"
    command = f"echo $$ >daemon.pid; exec {sys.executable} -m powerd --config {slurm.config} run"
    process = slurm.start("sh", "-c", command, log=log)
    try:
        yield log
    finally:
        slurm.run("sh", "-c", "kill -KILL $(cat daemon.pid)", check=False)
        process.wait()
        print(log.read_text())


def asleep(slurm):
    return [node for node in CPU_NODES if "powered_down" in slurm.state(node)]


def run_job(slurm, node):
    """srun starts as soon as its node is up, where a batch job waits for slurmctld's next half-minute round."""
    assert slurm.run("srun", "-w", node, "printenv", "SLURMD_NODENAME") == node


def test_after_a_dry_run_idle_nodes_sleep_and_a_job_wakes_one_with_and_without_the_daemon(slurm):
    slurm.configure(mode="dry-run")
    with daemon(slurm) as log:
        wait_for(lambda: "would power off" in log.read_text(), "a decision")
    assert slurm.switched("off") == []
    assert "update_node" not in (slurm.folder / "slurmctld.log").read_text()
    slurm.configure(mode="live")
    with daemon(slurm) as log:
        wait_for(lambda: len(asleep(slurm)) == 2, "two nodes to sleep")
        first, second = asleep(slurm)
        assert sorted(node for node, _ in slurm.switched("off")) == [first, second]
        assert slurm.run("sinfo", "--list-reasons", "--noheader", "--states=down,drain,fail") == ""
        assert slurm.run("srun", "printenv", "SLURMD_NODENAME") not in (first, second)
        run_job(slurm, first)
        assert "failed" not in log.read_text()
    if slurm.switch("status", second) == "on":  # the daemon expected more jobs
        wait_for(lambda: slurm.state(second) == "idle", "the node to be up")
        slurm.update(second, "State=POWER_DOWN")
        wait_for(lambda: second in asleep(slurm), "Slurm to suspend it")
    run_job(slurm, second)
    assert slurm.switched("on")[-1][0] == second


def test_a_slurm_reservation_wakes_its_node_before_it_opens(slurm):
    slurm.update("n[2-3]", "State=POWER_DOWN")
    wait_for(lambda: asleep(slurm) == ["n2", "n3"], "Slurm to suspend two nodes")
    slurm.configure(host_defaults=slurm.host_defaults | {"boot_time": "60s"})
    words = ["ReservationName=course", "StartTime=now+60seconds", "Duration=10", "Users=root", "Nodes=n3"]
    slurm.run("scontrol", "create", "reservation", *words)
    with daemon(slurm):
        wait_for(lambda: slurm.state("n3") == "idle", "the reserved node to be up")
    assert "State=INACTIVE" in slurm.run("scontrol", "show", "reservation")
    assert [node for node, _ in slurm.switched("on")] == ["n3"]
