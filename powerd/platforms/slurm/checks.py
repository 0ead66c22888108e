"""Whether slurm.conf agrees with powerd's configuration, and whether powerd and SlurmUser have their rights."""

import math
import os
import pwd
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from powerd.cluster.ports import Finding
from powerd.cluster.reasons import size, some_names, span
from powerd.errors import PlatformError
from powerd.platforms.identity import own_name
from powerd.platforms.slurm.commands import Slurm
from powerd.platforms.slurm.configuration import SlurmConf, read_conf
from powerd.platforms.slurm.nodes import NodeType, SlurmNode, read_nodes
from powerd.settings.hosts import HostSettings
from powerd.settings.root import Settings

PROGRAMS = {"SuspendProgram": "powerd-slurm-suspend", "ResumeProgram": "powerd-slurm-resume"}
_SUBJECT = "slurm.conf"
_LONG_SUSPEND_TIME = 31_536_000
_SHORT_SUSPEND_TIME = 86400

Member = tuple[HostSettings, SlurmNode]


def _check_rights(conf: SlurmConf) -> Iterator[Finding]:
    slurm_user = conf.text("SlurmUser")
    if os.geteuid() and not slurm_user.endswith(f"({os.geteuid()})"):
        text = f"this user is neither root nor {slurm_user}, so Slurm may refuse to drain nodes or to show all jobs"
        yield Finding("warning", "Slurm", text, "run powerd as SlurmUser, or give its user AdminLevel=Administrator")


def _password_is_private(conf: SlurmConf, host: HostSettings) -> bool:
    """slurmctld gives its programs an empty environment, and only root can read systemd's credentials."""
    user = conf.text("SlurmUser")
    if getattr(host.power, "password_credential", None):
        return not user.endswith("(0)")
    if (file := getattr(host.power, "password_file", None)) and own_name() in conf.controllers:
        with suppress(KeyError, OSError):  # a user or file that is unknown here proves nothing
            return not _may_read(pwd.getpwnam(user.partition("(")[0]), file.resolve())
    return bool(getattr(host.power, "password_env", None))


def _may_read(user: pwd.struct_passwd, file: Path) -> bool:
    groups = os.getgrouplist(user.pw_name, user.pw_gid)

    def allows(path: Path, access: int) -> bool:
        """An access list gets the benefit of the doubt."""
        facts = path.stat()
        shift = 6 if facts.st_uid == user.pw_uid else 3 if facts.st_gid in groups else 0
        return bool(facts.st_mode >> shift & access) or "system.posix_acl_access" in os.listxattr(path)

    return not user.pw_uid or (allows(file, os.R_OK) and all(allows(folder, os.X_OK) for folder in file.parents))


def sleep_hazards(conf: SlurmConf, node: SlurmNode, host: HostSettings) -> Iterator[Finding]:
    """Why the daemon refuses to put this node to sleep."""
    if not conf.saves_power:
        fix = f"set SuspendProgram, ResumeProgram and SuspendTime={_LONG_SUSPEND_TIME}, and restart slurmctld"
        yield Finding("failure", _SUBJECT, "Slurm's power saving is off, so a sleeping node would look failed", fix)
    if (timeout := conf.seconds("ResumeTimeout", node)) < host.boot_time:
        text = f"ResumeTimeout is {timeout:.0f} s, so Slurm would mark a boot of {host.boot_time:.0f} s as failed"
        yield Finding("failure", _SUBJECT, text, f"set ResumeTimeout={math.ceil(2 * host.boot_time)} or more")
    if Path(conf.text("ResumeProgram")).name == PROGRAMS["ResumeProgram"] and _password_is_private(conf, host):
        text = "ResumeProgram could not read its power driver's password, so no job could wake it"
        yield Finding("failure", host.name, text, "use a password_file that SlurmUser can read")
    if "cloud" in node.states and conf.release < (23, 2) and "cloud" not in conf.text("PrivateData").lower():
        text = "Slurm hides a CLOUD node while it is powered down, so powerd could not wake it"
        yield Finding("failure", _SUBJECT, text, "add cloud to PrivateData")
    if conf.runs_slurmctld(node):
        yield Finding("failure", host.name, "slurmctld runs on it", "set always_on for it")
    if conf.unknown_sets:
        text = f"any node may be in SuspendExcNodes, since {conf.unknown_sets}"
        yield Finding("failure", _SUBJECT, text, "set slurm.conf to a copy that this user can read, or name the nodes")
    if conf.excludes(node):
        yield Finding("warning", host.name, "slurm.conf excludes it from power saving", "set always_on for it")


def check_pool(settings: Settings, slurm: Slurm) -> list[Finding]:
    since = time.monotonic() - settings.timeouts.read
    deadline = time.monotonic() + settings.timeouts.read
    try:
        nodes, conf = slurm.ask(read_nodes, since, deadline), slurm.ask(read_conf, since, deadline)
    except PlatformError as error:
        return [Finding("failure", "Slurm", str(error), "check that `sinfo` works for this user")]
    members = [(host, nodes[host.name]) for host in settings.hosts if host.name in nodes]
    switched = [(host, node) for host, node in members if host.power and not host.always_on]
    findings = [
        *(hazard for host, node in switched for hazard in sleep_hazards(conf, node, host)),
        *_programs(conf),
        *_timeouts(conf, switched, settings),
        *_check_rights(conf),
        *_mixed_pool(members),
    ]
    if conf.saves_power and members:
        findings += _suspend_times(conf, members, settings)
    if not any(finding.subject == _SUBJECT and finding.level != "ok" for finding in findings):
        findings.append(Finding("ok", _SUBJECT, "power saving is on, and its time-outs leave room for these nodes"))
    return _merged(findings)


def _merged(findings: Sequence[Finding]) -> list[Finding]:
    subjects: dict[Finding, dict[str, None]] = {}
    for finding in findings:
        subjects.setdefault(replace(finding, subject=""), {})[finding.subject] = None
    return [replace(finding, subject=some_names(list(names))) for finding, names in subjects.items()]


def _programs(conf: SlurmConf) -> Iterator[Finding]:
    folder = Path(sys.executable).parent
    for key, ours in PROGRAMS.items():
        if (program := conf.text(key)) and Path(program).name != ours:
            text = f"{key} is {program}; unless that calls {ours}, it must switch these nodes itself"
            yield Finding("warning", _SUBJECT, text, f"set {key}={folder / ours}")
    # A name with no folder is a PowerAction, which no command shows.
    reboots = conf.text("RebootProgram")
    on_the_node = "/" in reboots and "reboot_from_controller" not in conf.text("SlurmctldParameters").lower()
    if conf.release >= (26, 5) and (on_the_node or not reboots):
        cause = "runs on the node, so a sleeping one" if reboots else "is not set, so a node"
        action = f"PowerAction=powerd Location=slurmctld Program={folder / PROGRAMS['ResumeProgram']}"
        text = f"RebootProgram {cause} goes down when it is given a job with --reboot"
        yield Finding("warning", _SUBJECT, text, f"add `{action}`, and set RebootProgram=powerd")
    if conf.text("SuspendRate").split()[:1] not in ([], ["0"]):
        text = f"SuspendRate is {conf.text('SuspendRate')}, so nodes that are already off may wait to be marked so"
        yield Finding("warning", _SUBJECT, text, "set SuspendRate=0; limits.shutdowns paces the daemon")


def _timeouts(conf: SlurmConf, switched: Sequence[Member], settings: Settings) -> Iterator[Finding]:
    racks = Counter(host.rack for host, _ in switched if host.rack)
    for host, node in switched:
        waves = max(1, math.ceil(racks[host.rack or ""] / settings.limits.boots_per_rack))
        needed = math.ceil((waves + 0.5) * host.boot_time)
        if host.boot_time <= (timeout := conf.seconds("ResumeTimeout", node)) < needed:
            cause = f"a rack that boots in {waves} waves" if waves > 1 else "a slow boot"
            text = f"ResumeTimeout is {timeout:.0f} s, which leaves too little room for {cause}"
            yield Finding(
                "failure" if timeout < waves * host.boot_time else "warning",
                _SUBJECT,
                text,
                f"set ResumeTimeout={needed} or more",
            )
        if (timeout := conf.seconds("SuspendTimeout", node)) < host.shutdown_seconds:
            text = f"SuspendTimeout is {timeout:.0f} s, so a job may be given a node that is still shutting down"
            yield Finding("warning", _SUBJECT, text, f"set SuspendTimeout={math.ceil(host.shutdown_seconds)} or more")


def _mixed_pool(members: Sequence[Member]) -> Iterator[Finding]:
    kinds: dict[NodeType, list[str]] = {}
    for host, node in members:
        # Equal machines report slightly different memory, and features often only name a rack.
        memory_mib = 2 ** round(math.log2(node.type.memory_mib))
        kinds.setdefault(node.type._replace(memory_mib=memory_mib, features=frozenset()), []).append(host.name)
    if len(kinds) > 1:
        listed = "; ".join(f"{some_names(names, 2)}: {_describe(kind)}" for kind, names in kinds.items())
        text = f"it mixes node types or partitions, so idle nodes of one kind can hide a shortage of another ({listed})"
        yield Finding("warning", f"pool {members[0][0].pool}", text, "give each kind its own `pool`")


def _describe(kind: NodeType) -> str:
    gpus = f", {kind.gpus} {'/'.join(sorted(kind.gpu_models)) or 'untyped'} GPUs" if kind.gpus else ""
    return f"{kind.cpus} CPUs, about {size(kind.memory_mib)}{gpus}, in {','.join(sorted(kind.partitions))}"


def _suspend_times(conf: SlurmConf, members: Sequence[Member], settings: Settings) -> Iterator[Finding]:
    timed = [(host, node) for host, node in members if not conf.excludes(node)]
    idle = min((conf.suspend_time(node) for _, node in timed), default=math.inf)
    rule = f"Slurm suspends a node after {span(idle)} of idling" if idle < math.inf else "Slurm suspends no node"
    if settings.mode == "dry-run":
        yield Finding("ok", "Slurm", f"dry-run: powerd only logs; {rule}, and wakes nodes for jobs")
    elif idle < _SHORT_SUSPEND_TIME:
        text = f"{rule}, also one that powerd keeps on for expected jobs"
        yield Finding("warning", _SUBJECT, text, f"set SuspendTime={_LONG_SUSPEND_TIME}")
    else:
        yield Finding("ok", "Slurm", "powerd decides which nodes sleep and wakes them ahead; a job wakes any it needs")
    for host, node in timed:
        if (host.always_on or not host.power) and conf.suspend_time(node) < _LONG_SUSPEND_TIME:
            text = "powerd never switches it off, but Slurm would mark it powered down when it idles"
            yield Finding("warning", host.name, text, "add it to SuspendExcNodes")
