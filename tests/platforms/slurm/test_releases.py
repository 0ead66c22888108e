"""What Slurm's releases print, from stand-ins for its commands."""

import sys
import time
from contextlib import nullcontext

import pytest

from powerd.errors import PlatformError
from powerd.platforms.slurm.platform import SlurmPlatform
from powerd.platforms.slurm.settings import SlurmSettings
from powerd.settings.hosts import HostSettings
from powerd.settings.root import with_platform_sections

NODE = {"PartitionName": "cpu", "StateComplete": "idle", "Reason": "none", "CPUsState": "0/8/0/8", "Memory": "8000"}
JOB = {"ArrayJobID": "7", "State": "PENDING", "Reason": "Resources", "PriorityLong": "1", "Partition": "cpu"}
JOB |= {"NumNodes": "1", "NumCPUs": "1", "TimeLimit": "1:00:00", "EligibleTime": "1"}
CONF = {"SuspendProgram": "off", "ResumeProgram": "on", "SuspendTime": "31536000 sec", "ResumeTimeout": "900 sec"}
TABLE = """#!{python} -IS
import sys
if "--version" in sys.argv:
    sys.exit(print("slurm {release}.1"))
fields = [field.partition(":")[0] for field in sys.argv[-1].removeprefix("--Format=").split(",")]
if "Exclusive" in fields and "{release}" < "26.05":
    sys.exit("Invalid job format specification: Exclusive")
for row in {rows}:
    print("\\x1f".join(row.get(field, "(null)") for field in fields) + "\\x1e")
"""
SCONTROL = """#!/bin/sh
case "$*" in
  update*) echo "$*" >>$0.log ;;
  *) for subject; do :; done; if [ -e {folder}/$subject ]; then cat {folder}/$subject; fi ;;
esac"""


@pytest.fixture
def cluster(tmp_path):
    """Six nodes, n1 to n6. A node's keyword changes its row, and any other goes into `scontrol show config`."""

    def build(release="24.11", jobs=(), **changes):
        names = [f"n{number}" for number in range(1, 7)]
        nodes = [NODE | {"NodeList": name} | changes.pop(name, {}) for name in names]
        conf = CONF | {"SLURM_VERSION": f"{release}.1", "SLURM_CONF": tmp_path / "slurm.conf"} | changes
        (tmp_path / "config").write_text("".join(f"{key} = {value}\n" for key, value in conf.items()))
        scripts = {
            "sinfo": TABLE.format(python=sys.executable, release=release, rows=nodes),
            "squeue": TABLE.format(python=sys.executable, release=release, rows=[JOB | job for job in jobs]),
            "scontrol": SCONTROL.format(folder=tmp_path),
        }
        for name, text in scripts.items():
            (tmp_path / name).write_text(text)
            (tmp_path / name).chmod(0o755)
        hosts = [HostSettings(name=name) for name in names]
        settings = with_platform_sections()(slurm=SlurmSettings(bin_folder=tmp_path), hosts=hosts)
        return SlurmPlatform(settings, read_only=False)

    return build


def kept_on(platform):
    return [row + 1 for row in platform.observe(time.time()).hosts.keep_on]


@pytest.mark.parametrize(
    ("states", "reason", "closed", "returned"),
    [
        ("down+powered_down", "none : ResumeTimeout reached", False, True),
        ("down+powered_down", "powerd: asleep : ResumeTimeout reached", False, True),
        ("down", "old repair : ResumeTimeout reached", True, True),
        ("down", "powerd: asleep : ResumeTimeout reached : Node unexpectedly rebooted", True, True),
        ("down", "powerd: asleep", True, True),
        ("down", "none", True, True),
        ("down+drain+not_responding", "powerd: going to sleep : Not responding", False, True),
        ("idle+drain", "powerd: going to sleep : Kill task failed", True, False),
        ("down+not_responding", "powerd: asleep : Not responding", True, False),
        ("down+not_responding", "ResumeTimeout reached : Not responding", True, False),
        ("down", "bad disk : Node unexpectedly rebooted", True, False),
        ("down+drain+powered_down", "bad disk : ResumeTimeout reached", True, False),
    ],
)
def test_of_reasons_that_pile_up_only_those_of_a_sleep_or_a_wake_are_lifted(
    cluster, tmp_path, states, reason, closed, returned
):
    platform = cluster(n1={"StateComplete": states, "Reason": reason})
    assert platform.observe(time.time()).hosts.closed[0] == closed
    (tmp_path / "scontrol.log").touch()
    with (tmp_path / "scontrol").open("a") as script:  # an update puts the node back into service
        script.write(f"\nif [ $1 = update ]; then sed -i 's/{states}/idle/' {tmp_path}/sinfo; fi")
    platform.open_host("n1")
    assert ("State=RESUME" in (tmp_path / "scontrol.log").read_text()) == returned


@pytest.mark.parametrize(
    ("release", "text", "kept"),
    [
        ("22.05", "n[1-3]:2,n[4,6]", [1, 2, 4, 6]),
        ("22.05", "n5,n[1-3]:1", [1]),
        ("23.02", "n5,n[1-3]:1", [1, 5]),
        ("23.02", "n[4,6],n[1-2]:1,n5,n[2-3]:1", [1, 2, 4, 5, 6]),
        ("23.11", "n2,login", [2]),
        ("24.11", "n[2-3]", [2, 3]),
        ("24.11", "ALL", [1, 2, 3, 4, 5, 6]),
    ],
)
def test_excluded_nodes_and_the_count_of_a_group_stay_on(cluster, release, text, kept):
    assert kept_on(cluster(release, SuspendExcNodes=text)) == kept


def test_only_nodes_that_can_take_jobs_fill_a_count_and_none_is_woken_for_it(cluster):
    asleep, drained = {"StateComplete": "idle+powered_down"}, {"StateComplete": "idle+drain", "Reason": "fan"}
    assert kept_on(cluster(SuspendExcNodes="n[1-5]:2,n6", n1=asleep, n2=drained, n6=asleep)) == [3, 4]


def test_nodes_in_an_excluded_state_stay_on(cluster):
    assert kept_on(cluster(SuspendExcStates="down,drain,cloud", n2={"StateComplete": "idle+cloud"})) == [2]


@pytest.mark.parametrize(
    ("release", "private", "hidden"),
    [("22.05", "none", True), ("22.05", "cloud,jobs", False), ("23.02", "none", False)],
)
def test_a_cloud_node_sleeps_only_if_slurm_goes_on_showing_it(cluster, tmp_path, release, private, hidden):
    platform = cluster(release, n1={"StateComplete": "idle+cloud"}, PrivateData=private)
    with pytest.raises(PlatformError, match="PrivateData") if hidden else nullcontext():
        platform.close_host("n1")
    assert (tmp_path / "scontrol.log").exists() != hidden


def test_node_sets_are_read_from_slurm_conf_and_what_it_includes(cluster, tmp_path):
    (tmp_path / "slurm.conf").write_text("#NodeSet=io Nodes=n1\ninclude %c.d/*.conf\nNodeSet=other Nodes=n1\n")
    (tmp_path / "lab.d").mkdir()
    (tmp_path / "lab.d/sets.conf").write_text('nodeset=io \\\n  Nodes="n[2-3]" # Nodes=n1\nNodeSet=fast Feature=nvme\n')
    fast = {"Features": "ib,nvme"}
    platform = cluster(ClusterName="lab", SuspendExcNodes="io,fast:1,login", n5=fast, n6=fast)
    assert kept_on(platform) == [2, 3, 5]
    with pytest.raises(PlatformError, match="excludes it"):
        platform.close_host("n2")


def test_no_node_sleeps_while_a_node_set_cannot_be_read(cluster):
    with pytest.raises(PlatformError, match=r"io may be a NodeSet, and \S+slurm.conf cannot be read"):
        cluster(SuspendExcNodes="io").close_host("n1")


@pytest.mark.parametrize(
    ("release", "fields", "nodes"),
    [
        ("25.11", {"OverSubscribe": "OK"}, 1),
        ("25.11", {"OverSubscribe": "NO"}, 4),
        ("25.11", {"OverSubscribe": "TOPO"}, 4),
        ("26.05", {"OverSubscribe": "NO", "Exclusive": "NO"}, 1),
        ("26.05", {"OverSubscribe": "NO", "Exclusive": "USER"}, 1),
        ("26.05", {"OverSubscribe": "NO", "Exclusive": "NODE"}, 4),
        ("26.11", {"OverSubscribe": "NO", "Exclusive": "TOPO"}, 4),
    ],
)
def test_small_tasks_share_a_node_unless_they_are_exclusive(cluster, release, fields, nodes):
    bookings = cluster(release, [fields | {"ArrayTaskID": "1-4"}]).observe(time.time()).bookings
    assert len({name for booking in bookings for name in booking.named_hosts}) == nodes


def test_small_tasks_take_a_node_each_where_slurm_allocates_whole_nodes(cluster):
    platform = cluster(jobs=[{"OverSubscribe": "OK", "ArrayTaskID": "1-4"}], SelectType="select/linear")
    assert len(platform.observe(time.time()).bookings) == 4


def test_a_nodes_own_suspend_time_decides_whether_it_may_sleep(cluster, tmp_path):
    times = enumerate(["600", "INFINITE", "600", "600", "600", "INFINITE"], 1)
    (tmp_path / "node").write_text("".join(f"NodeName=n{n} State=IDLE SuspendTime={text} \n" for n, text in times))
    assert kept_on(cluster("26.05", SuspendTime="INFINITE")) == [2, 6]


@pytest.mark.parametrize(
    ("release", "conf", "warned"),
    [
        ("24.11", {}, False),
        ("26.05", {}, True),
        ("26.05", {"RebootProgram": "/sbin/reboot"}, True),
        ("26.05", {"RebootProgram": "/bin/by-bmc", "SlurmctldParameters": "reboot_from_controller"}, False),
        ("26.05", {"RebootProgram": "powerd"}, False),
    ],
)
def test_doctor_says_when_nothing_would_boot_a_node_for_a_jobs_reboot(cluster, release, conf, warned):
    platform = cluster(release, **conf)
    assert any("--reboot" in finding.text for finding in platform.checks(platform.observe(0))) == warned


def test_the_cause_of_a_commands_failure_is_kept(cluster, tmp_path):
    platform = cluster()
    said = ["error: Munge encode failed: No such file", "slurm_load_partitions: Protocol authentication error"]
    (tmp_path / "sinfo").write_text("#!/bin/sh\n" + "".join(f"echo '{line}' >&2\n" for line in said * 9) + "exit 1")
    assert platform.observe(0).hosts.problems[0] == f"sinfo failed: {'; '.join(said)}"


def test_a_reserved_node_is_demand_only_while_it_is_in_service(cluster):
    states = ("idle+reserved", "idle+maintenance+reserved", "idle+drain+reserved", "down+reserved+not_responding")
    platform = cluster(**{f"n{number}": {"StateComplete": state} for number, state in enumerate(states, 1)})
    assert platform.observe(time.time()).hosts.fixed_cpu.tolist() == [8, 0, 0, 0, 0, 0]


def test_a_node_whose_unnamed_gpus_are_taken_is_full(cluster):
    row = {"StateComplete": "mixed", "CPUsState": "1/7/0/8", "Gres": "gpu:2(S:0)", "GresUsed": "gpu:(null):2(IDX:0-1)"}
    assert cluster(n1=row).observe(time.time()).hosts.fixed_cpu[0] == 8
