"""The platform against a real slurmctld."""

import time

import pytest

from powerd.errors import PlatformError
from tests.platforms.slurm.lab import POWER_SAVING, RELEASE, wait_for

pytestmark = pytest.mark.lab


def look(platform):
    return platform.observe(time.time())


def put_to_sleep(slurm, platform, node):
    platform.close_host(node)
    assert platform.occupants(node) == []
    slurm.switch("off", node)
    platform.after_shutdown(node)


def texts(platform, level):
    return " | ".join(f"{f.subject}: {f.text}; {f.fix}" for f in platform.checks(look(platform)) if f.level == level)


def test_a_job_counts_by_its_dominant_resource_and_arrives_once(slurm):
    cpu, gpu = slurm.platform("cpu"), slurm.platform("gpu")
    assert look(cpu).arrivals == look(gpu).arrivals == ()
    jobs = [slurm.submit("-p", "gpu", "--gres=gpu:2"), slurm.submit("-w", "n2", "--mem=750")]
    wait_for(lambda: {slurm.job_state(job) for job in jobs} == {"RUNNING"}, "the jobs to run")
    cpus, gpus = look(cpu), look(gpu)
    assert cpus.hosts.readable.all()
    assert cpus.hosts.fixed_cpu.tolist() == [0, 3, 0]
    assert cpus.hosts.fixed_mib.tolist() == [0, 750, 0]
    assert cpus.hosts.jobs.tolist() == [0, 1, 0]
    assert gpus.hosts.fixed_cpu.tolist() == [4]
    assert (cpus.arrivals, gpus.arrivals) == (((3, 3),), ((4, 4),))
    assert look(cpu).arrivals == ()


def test_a_suspended_job_still_occupies_its_node(slurm):
    job = slurm.submit("-w", "n1")
    wait_for(lambda: slurm.job_state(job) == "RUNNING", "the job to run")
    slurm.run("scontrol", "suspend", job)
    assert slurm.platform().occupants("n1") == [f"job {job}"]
    assert look(slurm.platform()).occupants.tolist() == [1, 0, 0]


def test_only_jobs_that_nodes_would_help_and_reservations_are_booked(slurm):
    held = slurm.submit("--hold")
    slurm.submit(f"--dependency=afterok:{held}")
    slurm.run("sbatch", "-N9", "--wrap", "true", check=False)  # 22.05 queues it, and 24.11 refuses it
    later = slurm.submit("--begin=now+2hours", "-N2", "-t10")
    for name, node, flags in (("class room", "n3,g1", "daily"), ("repair", "n1", "maint"), ("x", "n2", "time_float")):
        words = [f"ReservationName={name}", "StartTime=now+5hours", "Duration=60", "Users=root", f"Flags={flags}"]
        slurm.run("scontrol", "create", "reservation", *words, f"Nodes={node}")
    reservation, job = look(slurm.platform()).bookings
    assert (reservation.label, reservation.named_hosts) == ("reservation class room", ("n3",))
    assert reservation.end - reservation.start == 3600
    assert (job.label, len(job.named_hosts), round(job.end - job.start)) == (f"job {later}", 2, 600)
    assert job.start == pytest.approx(time.time() + 7200, abs=90)


def test_a_sleeping_node_never_looks_failed_and_comes_back_when_woken_at_once(slurm):
    platform = slurm.platform()
    put_to_sleep(slurm, platform, "n1")
    wait_for(lambda: "power_down" not in slurm.state("n1"), "Slurm to take the node over")
    platform.after_shutdown("n1")
    assert {"down", "drain"}.isdisjoint(slurm.state("n1").split("+"))
    hosts = look(platform).hosts
    assert (hosts.readable.tolist(), hosts.closed.any(), hosts.cores[0]) == ([False, True, True], False, 4)
    with slurm.holding("n1.slow"):
        platform.before_wake("n1")
        assert look(platform).hosts.waking == {0}
    wait_for(lambda: look(platform).hosts.readable[0], "the node to answer")
    platform.open_host("n1")
    assert slurm.state("n1") == "idle"


def test_doctor_cycles_a_node_that_goes_down_faster_than_slurm_notices(slurm):
    slurm.cycle("n2")
    assert [node for node, _ in slurm.switched("off") + slurm.switched("on")] == ["n2", "n2"]
    assert slurm.state("n2") == "idle"


def test_a_sleeping_node_that_someone_switches_on_is_returned_to_service(slurm):
    platform = slurm.platform()
    put_to_sleep(slurm, platform, "n1")
    wait_for(lambda: look(platform).hosts.resting == {0}, "the node to rest")
    slurm.switch("on", "n1")
    wait_for(lambda: look(platform).hosts.readable[0], "the node to answer")
    assert slurm.state("n1") == "down"
    platform.open_host("n1")
    assert (slurm.state("n1"), slurm.reason("n1")) == ("idle", "none")


def test_a_node_that_boots_after_resume_timeout_is_returned_to_service(slurm_with):
    slurm = slurm_with(POWER_SAVING.replace("ResumeTimeout=90", "ResumeTimeout=4"))
    platform = slurm.platform()
    put_to_sleep(slurm, platform, "n1")
    wait_for(lambda: look(platform).hosts.resting == {0}, "the node to rest")
    with slurm.holding("n1.slow"):
        platform.before_wake("n1")
        slurm.switch("on", "n1")
        wait_for(lambda: "ResumeTimeout reached" in slurm.reason("n1"), "Slurm to give up")
        assert not look(platform).hosts.closed[0]
    wait_for(lambda: look(platform).hosts.readable[0], "the node to answer")
    platform.open_host("n1")
    assert (slurm.state("n1"), slurm.reason("n1")) == ("idle", "none")


def test_the_nodes_that_slurm_conf_excludes_stay_on(slurm_with):
    excluded = "io,n[1-2]:1" if RELEASE >= (24, 5) else "n[1-2]:1,n3"
    slurm = slurm_with(f"{POWER_SAVING}NodeSet=io Nodes=n3\nSuspendExcNodes={excluded}")
    assert look(slurm.platform()).hosts.keep_on.keys() == {0, 2}
    with pytest.raises(PlatformError, match="excludes it"):
        slurm.platform().close_host("n3")


def test_a_node_whose_suspend_time_is_infinite_stays_on(slurm_with):
    slurm = slurm_with(f"{POWER_SAVING}PartitionName=login Nodes=n2 SuspendTime=INFINITE")
    assert look(slurm.platform()).hosts.keep_on.keys() == {1}
    with pytest.raises(PlatformError, match="excludes it"):
        slurm.platform().close_host("n2")


def test_a_sleep_that_is_called_off_undrains_the_node(slurm):
    platform = slurm.platform()
    platform.close_host("n1")
    assert slurm.state("n1") == "idle+drain"
    assert not look(platform).hosts.closed.any()
    platform.open_host("n1")
    platform.open_host("n1")
    assert "drain" not in slurm.state("n1")
    assert slurm.reason("n1") == "none"


def test_a_node_that_an_administrator_drained_is_left_alone(slurm):
    platform = slurm.platform()
    platform.close_host("n2")
    slurm.update("n2", "State=DRAIN", "Reason=disk | powerd: asleep")
    assert look(platform).hosts.closed.tolist() == [False, True, False]
    for call in (platform.close_host, platform.occupants):
        with pytest.raises(PlatformError, match="disk"):
            call("n2")
    for call in (platform.after_shutdown, platform.before_wake, platform.open_host):
        call("n2")
    assert (slurm.state("n2"), slurm.reason("n2")) == ("idle+drain", "disk | powerd: asleep")


def test_a_read_only_platform_changes_nothing(slurm):
    with pytest.raises(PlatformError, match="read-only"):
        slurm.platform(read_only=True).close_host("n1")
    assert slurm.state("n1") == "idle"


def test_pools_share_one_run_of_each_command(slurm, monkeypatch):
    monkeypatch.setenv("SINFO_PARTITION", "gpu")
    for pool in ("cpu", "gpu"):
        assert look(slurm.platform(pool, "interval=1h")).hosts.readable.all()
    commands = (slurm.folder / "commands.log").read_text().strip().split("\n")
    assert {command.split()[0] for command in commands} == {"sinfo", "squeue", "scontrol"}
    assert len(commands) == len(set(commands))


def test_nodes_keep_their_last_figures_while_slurmctld_is_frozen(slurm):
    job = slurm.submit("-w", "n1", "-c2")
    wait_for(lambda: slurm.job_state(job) == "RUNNING", "the job to run")
    platform = slurm.platform("cpu", "timeouts.read=3s")
    wait_for(lambda: look(platform).hosts.readable.all(), "a first look")
    slurm.run("sh", "-c", "kill -STOP $(cat slurmctld.pid)")
    hosts = look(platform).hosts
    assert not hosts.readable.any()
    assert hosts.fixed_cpu.tolist() == [2, 0, 0]
    assert "no answer" in hosts.problems[0]


def test_no_node_sleeps_while_slurm_would_take_it_for_failed(slurm_with):
    slurm = slurm_with("")
    platform = slurm.platform("cpu", "hosts.n1.boot_time=5m")
    with pytest.raises(PlatformError, match="power saving is off"):
        platform.close_host("n2")
    assert slurm.state("n2") == "idle"
    failures = texts(platform, "failure")
    assert "power saving is off" in failures
    assert "ResumeTimeout is 60 s" in failures
    assert "set ResumeTimeout=600" in failures


def test_doctor_passes_a_sound_configuration_and_flags_mixed_pools_and_slow_racks(slurm):
    assert texts(slurm.platform(), "failure") == texts(slurm.platform(), "warning") == ""
    assert "powerd only logs" in texts(slurm.platform("cpu", "mode=dry-run"), "ok")
    assert "2 k80 GPUs" in texts(slurm.platform("cpu", "hosts.g1.pool=cpu"), "warning")
    slow = slurm.platform("cpu", "limits.boots_per_rack=1", "hosts.n1.boot_time=40s")
    assert "3 waves" in texts(slow, "failure")


def test_a_node_whose_password_slurms_program_could_not_read_stays_on(slurm):
    platform = slurm.platform("cpu", "hosts.n1.power.password_env=BMC_PASSWORD")
    with pytest.raises(PlatformError, match="password_file"):
        platform.close_host("n1")


def test_a_node_that_cannot_be_powered_on_is_set_down_and_can_be_tried_again(slurm):
    platform = slurm.platform()
    put_to_sleep(slurm, platform, "n1")
    (slurm.folder / "n1.broken").touch()
    platform.before_wake("n1")
    wait_for(lambda: slurm.reason("n1") == "powerd: could not be powered on", "the failure")
    hosts = look(platform).hosts
    assert (hosts.readable[0], hosts.closed[0], hosts.resting, hosts.waking) == (False, False, set(), set())
    job = slurm.submit("-w", "n1")
    wait_for(lambda: "ReqNodeNotAvail" in slurm.run("squeue", "-h", "-o", "%r"), "Slurm to give up on the job")
    assert [booking.named_hosts for booking in look(platform).bookings] == [("n1",)]
    slurm.run("scancel", job)
    (slurm.folder / "n1.broken").unlink()
    platform.before_wake("n1")
    wait_for(lambda: slurm.state("n1") == "idle", "the node to take jobs")
