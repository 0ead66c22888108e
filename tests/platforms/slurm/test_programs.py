"""SuspendProgram and ResumeProgram, as a real slurmctld runs them."""

import sys
import time
from contextlib import closing

import pytest

from powerd.store.database import open_for_daemon
from tests.lab.postgres import postgres, postgres_url  # noqa: F401
from tests.platforms.slurm.lab import CPU_NODES, POWER_SAVING, wait_for

pytestmark = pytest.mark.lab


def assert_refused_and_usable(slurm, **reasons):
    for node, reason in reasons.items():
        start = f"{node} was not switched"
        wait_for(lambda start=start: start in slurm.said(), f"the refusal of {node}")
        assert reason in slurm.said().partition(start)[2].splitlines()[0]
        wait_for(lambda node=node: slurm.state(node) == "idle", f"{node} to take jobs")
    assert slurm.switched("off") == slurm.switched("on") == []


def assert_takes_jobs_after_a_refusal(slurm, node):
    """22.05 now and then asks for a boot first, which ends an srun."""
    try:
        slurm.run_job(node)
    except AssertionError:
        wait_for(lambda: f"{node} never went off" in slurm.said(), "the return to service", 10)
        slurm.run_job(node)


def with_hook(slurm, script):
    slurm.configure(hooks={"before_sleep": [{"command": ["/bin/sh", "-c", script], "timeout": "80s"}]})


def test_slurms_programs_switch_nodes_for_a_job_one_at_a_time_without_the_daemon(slurm):
    slurm.configure(limits={"boots_per_rack": 1})
    slurm.prove("n1", "n2")
    slurm.update("n[1-2]", "State=POWER_DOWN")
    wait_for(lambda: len(slurm.switched("off")) == 2, "the shutdowns")
    wait_for(lambda: all("powered_down" in slurm.state(node) for node in ("n1", "n2")), "the nodes to rest")
    (slurm.folder / "powerd.db").write_text("Waking needs no database, and so no proof.")
    for node in ("n1", "n2"):  # two runs of the program, side by side
        slurm.submit("-w", node)
        wait_for(lambda node=node: "powering_up" in slurm.state(node) or slurm.switched("on"), "Slurm's request")
    wait_for(lambda: len(slurm.switched("on")) == 2, "the boots")
    (_, first), (_, second) = slurm.switched("on")
    assert second - first > 1


def test_always_on_paused_unproved_and_unknown_nodes_stay_on_and_take_jobs(slurm):
    slurm.configure(hosts=[{"name": "n1", "always_on": True}, {"name": "n[2-3]"}])
    slurm.prove("n1", "n2")
    slurm.powerd("pause", "n2")
    slurm.update("n[1-3],g1", "State=POWER_DOWN")
    assert_refused_and_usable(slurm, n1="always_on", n2="paused", n3="doctor --cycle n3", g1="not among powerd's")
    for node in CPU_NODES:
        assert_takes_jobs_after_a_refusal(slurm, node)


def test_a_pause_of_the_cluster_that_the_daemon_has_taken_counts(slurm):
    slurm.prove("n1")
    slurm.powerd("pause")
    slurm.powerd("run", "--once")
    slurm.update("n1", "State=POWER_DOWN")
    assert_refused_and_usable(slurm, n1="the cluster is paused")


def test_a_pause_that_is_typed_while_the_hooks_run_counts(slurm):
    with_hook(slurm, f"{sys.executable} -m powerd --config {slurm.config} pause n1")
    slurm.prove("n1")
    slurm.update("n1", "State=POWER_DOWN")
    assert_refused_and_usable(slurm, n1="it is paused")


def test_the_last_look_comes_after_the_last_wait_for_the_switch(slurm):
    # After the hook, the switch is asked once by the checks, and once more in the turn that sends the command.
    status = f"""cd {slurm.folder}
        if [ -e checked ]; then touch waiting; until [ -e go ]; do sleep 0.1; done; fi
        if [ -e hooked ]; then touch checked; fi
        echo on"""
    slurm.host_defaults["power"]["status"] = ["/bin/sh", "-c", status]
    with_hook(slurm, f"/bin/touch {slurm.folder}/hooked")
    slurm.prove("n1")
    slurm.update("n1", "State=POWER_DOWN")
    wait_for(lambda: (slurm.folder / "waiting").exists() and "powered_down" in slurm.state("n1"), "a slow switch")
    job = slurm.submit("-w", "n1")
    wait_for(lambda: slurm.job_state(job) == "CONFIGURING", "the job to be given the node")
    (slurm.folder / "go").touch()
    wait_for(lambda: f"n1 was not switched: a last look found job {job}" in slurm.said(), "the refusal")
    wait_for(lambda: slurm.job_state(job) == "PENDING", "the job to be requeued")
    # sinfo may go on showing the node as mixed until some node changes, so a job shows that it is usable.
    assert_takes_jobs_after_a_refusal(slurm, "n1")
    assert slurm.switched("off") == slurm.switched("on") == []


def test_nodes_stay_on_while_the_database_or_the_configuration_cannot_be_read(slurm):
    slurm.prove("n1", "n2")
    (slurm.folder / "powerd.db").write_text("This is no database, as SQLite will find out.")
    slurm.update("n1", "State=POWER_DOWN")
    assert_refused_and_usable(slurm, n1="cannot use the database")
    slurm.configure(no_such_setting=1)
    slurm.update("n2", "State=POWER_DOWN")
    wait_for(lambda: "no_such_setting" in slurm.said() and slurm.state("n2") == "idle", "the node to take jobs")


def test_a_proof_does_not_pass_to_another_nodes_switch(slurm):
    slurm.prove("n1")
    power = slurm.host_defaults["power"]
    of_n2 = power | {key: [*power[key][:2], "n2"] for key in ("on", "shutdown", "status")}
    slurm.configure(hosts=[{"name": "n1", "power": of_n2}])
    slurm.update("n1", "State=POWER_DOWN")
    assert_refused_and_usable(slurm, n1="doctor --cycle n1")


def test_a_refusal_does_not_return_a_node_to_service_that_an_administrator_took_out(slurm):
    slurm.update("n1", "State=DOWN", "Reason=bad disk")
    slurm.update("n1", "State=POWER_DOWN")
    wait_for(lambda: "n1 was not switched" in slurm.said(), "the refusal")
    assert (slurm.state("n1"), slurm.reason("n1")) == ("down", "bad disk")
    slurm.update("n1", "State=RESUME")
    assert_takes_jobs_after_a_refusal(slurm, "n1")


def test_a_node_that_stayed_on_does_not_wait_for_a_boot_and_one_that_is_off_is_still_woken(slurm):
    slurm.update("n[1-2],g1", "State=POWER_DOWN")
    assert_refused_and_usable(slurm, n1="doctor --cycle", n2="doctor --cycle", g1="doctor --cycle")
    slurm.configure(hosts=[{"name": "n[1-3]"}])
    with slurm.holding("suspend.late"):  # so that Slurm takes them for off, as 22.05 does by chance
        slurm.update("n[1-2],g1", "State=POWER_DOWN")
        wait_for(lambda: all("powered_down" in slurm.state(node) for node in ("n1", "n2", "g1")), "Slurm")
        slurm.switch("off", "n2")
        job = slurm.submit("-w", "n1")
        slurm.update("n2,g1", "State=POWER_UP")
        wait_for(lambda: "n1 never went off" in slurm.said() and slurm.job_state(job) == "PENDING", "the requeue")
        wait_for(lambda: slurm.state("n2") == slurm.state("g1") == "idle", "the others to take jobs", 60)
        slurm.run_job("n1")
        assert [node for node, _ in slurm.switched("on")] == ["n2"]


def test_a_node_that_slurm_has_not_suspended_keeps_its_power_and_its_job(slurm):
    slurm.prove("n1", "n2")
    job = slurm.submit("-w", "n1")
    wait_for(lambda: slurm.job_state(job) == "RUNNING", "the job to run")
    slurm.run(slurm.folder / "powerd-slurm-suspend", "n[1-2]", check=False)
    assert_refused_and_usable(slurm, n2="Slurm shows n2 as idle")
    assert "n1 was not switched" in slurm.said()
    assert slurm.job_state(job) == "RUNNING"


def test_the_machines_of_the_program_and_of_a_standby_stay_on(slurm, postgres, postgres_url):  # noqa: F811
    # The lab has a network of its own, so the server is reached through its socket.
    url = f"postgresql://powerd@/{postgres_url.rpartition('/')[2]}?host={postgres.folder}&port={postgres.port}"
    slurm.configure(database=url, database_login={"password_file": str(postgres.folder / "password")})
    slurm.prove("n1", "n2")
    with closing(open_for_daemon(postgres_url, "live")) as store:
        store.announce("standby", ["n1"], time.time() + 600)
    slurm.run("hostname", "n2")
    slurm.update("n[1-2]", "State=POWER_DOWN")
    assert_refused_and_usable(slurm, n1="its standby", n2="powerd itself runs on it")


def test_a_late_resume_program_leaves_a_node_off_that_has_gone_to_sleep_again(slurm):
    slurm.prove("n1")
    slurm.suspend("n1")
    with slurm.holding("resume.late"):
        slurm.update("n1", "State=POWER_UP")
        slurm.switch("on", "n1")
        wait_for(lambda: slurm.state("n1") == "idle", "the node to be up")
        slurm.suspend("n1")
    wait_for(lambda: "n1 was not switched: Slurm no longer waits for it" in slurm.said(), "the program to end")
    assert slurm.switch("status", "n1") == "off"


def test_a_resume_program_that_has_missed_the_end_of_a_boot_does_not_start_another(slurm):
    slurm.prove("n1")
    slurm.suspend("n1")
    # The program has found the node on, and its second question to the switch is answered only much later.
    status = f"""cd {slurm.folder}
        if mkdir asked; then echo on; exit; fi
        if mkdir asked-again; then while [ -e answer.late ]; do sleep 0.1; done; fi
        ./switch status n1"""
    slurm.host_defaults["power"]["status"] = ["/bin/sh", "-c", status]
    slurm.configure()
    with slurm.holding("answer.late"):
        slurm.update("n1", "State=POWER_UP")
        wait_for((slurm.folder / "asked-again").exists, "the second question")
        slurm.switch("on", "n1")
        wait_for(lambda: slurm.state("n1") == "idle", "the node to be up")
        slurm.switch("off", "n1")
    slurm.wait_for_programs()
    assert slurm.switch("status", "n1") == "off"


def test_a_node_that_powerd_once_had_asleep_obeys_an_administrators_power_down(slurm):
    slurm.prove("n1")
    platform = slurm.platform()
    platform.close_host("n1")
    slurm.switch("off", "n1")
    platform.after_shutdown("n1")
    wait_for(lambda: "powered_down" in slurm.state("n1"), "the node to rest")
    slurm.wait_for_programs()
    slurm.update("n1", "State=POWER_UP")
    wait_for(lambda: slurm.state("n1") == "idle", "the node to be up")
    assert slurm.reason("n1") == "none"
    slurm.suspend("n1")


def test_a_job_gets_its_reboot_from_a_proved_node_and_any_other_node_stays_in_service(slurm):
    slurm.prove("n1")
    proved, unproved = (slurm.submit("--reboot", "-w", node) for node in ("n1", "n2"))
    wait_for(lambda: slurm.switched("on") and slurm.state("n1") == "allocated", "the reboot")
    wait_for(lambda: "n2 was not switched" in slurm.said(), "the refusal")
    assert "doctor --cycle n2" in slurm.said()
    assert slurm.job_state(proved) in ("CONFIGURING", "RUNNING")
    wait_for(lambda: slurm.job_state(unproved) == "PENDING", "the job to be requeued")
    slurm.run_job("n2")
    assert [node for node, _ in slurm.switched("off") + slurm.switched("on")] == ["n1", "n1"]


def test_a_job_that_asks_for_a_reboot_only_wakes_a_sleeping_node(slurm):
    slurm.prove("n1")
    slurm.suspend("n1")
    slurm.submit("--reboot", "-w", "n1")
    wait_for(lambda: slurm.state("n1") == "allocated", "the boot")
    slurm.wait_for_programs()
    assert len(slurm.switched("off")) == len(slurm.switched("on")) == 1


def test_as_reboot_program_it_reboots_a_proved_node_for_an_administrator_and_no_other(slurm_with):
    on_controller = "SlurmctldParameters=power_save_interval=1,reboot_from_controller\n"
    as_path = on_controller + "RebootProgram={folder}/powerd-slurm-resume"
    slurm = slurm_with(POWER_SAVING + ("" if "RebootProgram" in POWER_SAVING else as_path))
    slurm.prove("n1")
    slurm.run("scontrol", "reboot", "asap", "nextstate=resume", "n[1-2]")
    wait_for(lambda: slurm.switched("on") and slurm.state("n1") == "idle", "the reboot")
    assert "doctor --cycle n2" in slurm.said()
    assert "reboot_issued" in slurm.state("n2")
    assert [node for node, _ in slurm.switched("off") + slurm.switched("on")] == ["n1", "n1"]
