"""A real slurmctld and one slurmd for each node, in network, UTS and PID namespaces of their own."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

import powerd
from powerd.cluster.records import Request
from powerd.platforms.slurm.notation import release_in
from powerd.platforms.slurm.platform import SlurmPlatform
from powerd.settings.loading import load_settings
from powerd.store.client import Client

CPU_NODES = ("n1", "n2", "n3")

SLURM_CONF = """
ClusterName=lab
SlurmctldHost=lab(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
SlurmdSpoolDir={folder}/spool-%n
ProctrackType=proctrack/pgid
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
GresTypes=gpu
SlurmdParameters=config_overrides
SlurmctldParameters=power_save_interval=1
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1,sbatch_wait_nodes
NodeName=n[1-3] NodeAddr=127.0.0.1 Port=[17001-17003] CPUs=4 RealMemory=1000
NodeName=g1 NodeAddr=127.0.0.1 Port=17004 CPUs=4 RealMemory=1000 Gres=gpu:k80:2
PartitionName=cpu Nodes=n[1-3] Default=YES
PartitionName=gpu Nodes=g1
"""
POWER_SAVING = """
SuspendProgram={folder}/powerd-slurm-suspend
ResumeProgram={folder}/powerd-slurm-resume
SuspendTime=31536000
SuspendRate=0
SuspendTimeout=2
ResumeTimeout=90
"""
RELEASE = release_in(subprocess.getoutput("slurmctld -V")) or (0, 0)
if RELEASE >= (26, 5):
    POWER_SAVING += "PowerAction=powerd Location=slurmctld Program={folder}/powerd-slurm-resume\nRebootProgram=powerd\n"
# A node's power is its slurmd, and -b reports a new boot time. A boot takes a second, or as long as NODE.slow exists.
# Like a real one, it outlasts the moment that Slurm needs to take up a request for it.
SWITCH = """
cd {folder}
case $1 in
  status) if [ -d $2.on ]; then echo on; else echo off; fi ;;
  on) if [ -e $2.broken ]; then echo "no power" >&2; exit 1; fi
      if mkdir $2.on; then
        echo "on $2 $(date +%s.%N)" >>power.log
        setsid ./switch boot $2 >/dev/null 2>&1 &
      fi ;;
  boot) while [ -e $2.slow ] || sinfo -h -N -n $2 -O StateComplete: | grep -qw power_up; do sleep 0.2; done
      sleep 1.1; slurmd -b -N $2 ;;
  off) echo "off $2 $(date +%s.%N)" >>power.log; kill -KILL $(cat $2.pid); rmdir $2.on ;;
esac
"""
# With loopback alone, Slurm's address look-ups fail.
START = """
hostname lab
ip link set lo up
ip link add v0 type veth peer name v1
ip address add 198.51.100.1/32 dev v0
ip link set v0 up
slurmctld
for node in n1 n2 n3 g1; do mkdir $node.on; slurmd -b -N $node; done
touch started
sleep 600 & wait
"""


def wait_for(condition, what, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(0.1)
    return result


class SlurmLab:
    def __init__(self, folder, power_saving=POWER_SAVING):
        self.folder = folder
        self.config = folder / "powerd.yaml"
        for name in ("state", "bin"):
            (folder / name).mkdir()
        (folder / "slurm.conf").write_text((SLURM_CONF + power_saving).format(folder=folder))
        (folder / "gres.conf").write_text("NodeName=g1 Name=gpu Type=k80 File=/dev/null,/dev/zero\n")
        (folder / "power.log").touch()
        (folder / "programs.log").touch()
        self._script("switch", SWITCH.format(folder=folder))
        for request in ("suspend", "resume"):
            call = f"from powerd.platforms.slurm.programs import {request}; {request}()"
            run = f'exec {sys.executable} -c "{call}" --config {self.config} "$@" 2>>{folder}/programs.log'
            late = f"while [ -e {folder}/{request}.late ]; do sleep 0.1; done"
            # slurmctld empties the environment, and another copy of powerd may be the installed one.
            source = f"export PYTHONPATH={Path(powerd.__file__).parents[1]}"
            self._script(f"powerd-slurm-{request}", f"{source}\n{late}\n{run}")
        switch = str(self.folder / "switch")
        commands = {"on": "on", "shutdown": "off", "status": "status"}
        power = {"driver": "command"} | {key: [switch, word, "{name}"] for key, word in commands.items()}
        self.host_defaults = {"boot_time": "4s", "rack": "a", "power": power}
        self.configure()
        self._environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
        namespaces = ["unshare", "--pid", "--net", "--uts", "--mount-proc", "--kill-child"]
        self._process = subprocess.Popen([*namespaces, "bash", "-ec", START], cwd=folder, env=self._environment)

    def wait_until_up(self):
        wait_for((self.folder / "started").exists, "Slurm to start")
        init = subprocess.check_output(["pgrep", "-P", str(self._process.pid)], text=True).strip()
        self.inside = ["nsenter", "-t", init, "--pid", "--net", "--uts", "--mount", f"--wd={self.folder}"]
        for name in ("sinfo", "squeue", "scontrol"):
            enter = f"nsenter -t {init} --net --uts"
            self._script(f"bin/{name}", f'echo {name} "$*" >>{self.folder}/commands.log\nexec {enter} {name} "$@"')
        wait_for(lambda: {self.state(node) for node in (*CPU_NODES, "g1")} == {"idle"}, "the nodes to register")

    def cycle(self, node):
        self.powerd("doctor", "--cycle", node, "--yes", "--trust-bmc")  # as the command driver always needs

    @contextmanager
    def holding(self, name):
        """Holds up a boot, as `n1.slow`, or the start of a program, as `resume.late`."""
        (self.folder / name).touch()
        yield
        (self.folder / name).unlink()

    def wait_for_programs(self):
        wait_for(lambda: not self.run("pgrep", "-f", "[p]owerd-slurm-|[s]lurm.programs", check=False), "them to end")

    def suspend(self, *nodes):
        """As an administrator would."""
        self.update(",".join(nodes), "State=POWER_DOWN")
        wait_for(
            lambda: all(self.switch("status", node) == "off" and "powered_down" in self.state(node) for node in nodes),
            "Slurm to suspend them",
        )

    def stop(self):
        self._process.kill()
        self._process.wait()

    def configure(self, **changes):
        settings = {
            "mode": "live",
            "platform": "slurm",
            "interval": "0.5s",
            "database": f"sqlite:///{self.folder}/powerd.db",
            "forecast": {"step": "1s"},
            "timeouts": {"read": "60s"},
            "host_defaults": self.host_defaults,
            "hosts": [{"name": "n[1-3]", "pool": "cpu"}, {"name": "g1", "pool": "gpu"}],
        }
        self.config.write_text(yaml.safe_dump(settings | changes))

    def platform(self, pool="cpu", *overrides, read_only=False):
        """In this process, with Slurm's commands entering the lab."""
        paths = [f"slurm.bin_folder={self.folder}/bin", f"slurm.conf={self.folder}/slurm.conf"]
        return SlurmPlatform(load_settings(self.config, [*paths, *overrides]).for_pool(pool), read_only=read_only)

    def run(self, *command, check=True):
        done = subprocess.run([*self.inside, *command], env=self._environment, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def powerd(self, *words):
        return self.run(sys.executable, "-m", "powerd", "--config", self.config, *words)

    def prove(self, *nodes):
        """Stores what `doctor --cycle` would."""
        settings = load_settings(self.config)
        Client.for_settings(settings).add_requests(
            Request("proved", time.time(), host.name, facts={"fingerprint": host.power.fingerprint})
            for host in settings.hosts
            if host.name in nodes
        )

    @contextmanager
    def daemon(self):
        log = self.folder / "daemon.log"
        command = f"echo $$ >daemon.pid; exec {sys.executable} -m powerd --config {self.config} run"
        process = self.start("sh", "-c", command, log=log)
        try:
            yield log
        finally:
            self.run("sh", "-c", "kill -KILL $(cat daemon.pid)", check=False)
            process.wait()
            print(log.read_text())

    def said(self):
        """What Slurm's two programs have logged."""
        return (self.folder / "programs.log").read_text()

    def run_job(self, node):
        """A batch job waits for slurmctld's next half-minute round after a boot. On 22.05, srun does not."""
        assert self.run("timeout", "80", "srun", "-w", node, "printenv", "SLURMD_NODENAME") == node

    def start(self, *command, log):
        with log.open("w") as output:
            return subprocess.Popen([*self.inside, *command], env=self._environment, stdout=output, stderr=output)

    def submit(self, *options, script="sleep 300"):
        return self.run("sbatch", "--parsable", *options, "--wrap", script)

    def job_state(self, job):
        return self.run("squeue", "-h", "-t", "all", "-j", job, "-o", "%T")

    def state(self, node):
        """sinfo repeats it for each partition."""
        return self.run("sinfo", "-h", "-N", "-n", node, "-O", "StateComplete:", check=False).partition("\n")[0]

    def reason(self, node):
        return self.run("sinfo", "-h", "-N", "-n", node, "-O", "Reason:")

    def update(self, node, *words):
        self.run("scontrol", "update", f"NodeName={node}", *words)

    def switch(self, word, node):
        return self.run(self.folder / "switch", word, node)

    def switched(self, word):
        """Each node that was switched that way, and when."""
        lines = map(str.split, (self.folder / "power.log").read_text().splitlines())
        return [(node, float(when)) for said, node, when in lines if said == word]

    def _script(self, name, text):
        path = Path(self.folder, name)
        path.write_text(f"#!/bin/sh\nPATH={os.environ['PATH']}\n{text}\n")
        path.chmod(0o755)


@contextmanager
def running_lab(folder, power_saving):
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "unshare", "nsenter", "ip"))):
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client and iproute2")
    if subprocess.run(["unshare", "--pid", "--net", "--fork", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make namespaces")
    lab = SlurmLab(folder, power_saving)
    try:
        lab.wait_until_up()
        yield lab
    finally:
        lab.stop()
