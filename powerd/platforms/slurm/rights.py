"""Whether powerd's user may change nodes, and whether SlurmUser can read what its programs need."""

import os
import pwd
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from powerd.platforms.findings import Finding
from powerd.platforms.identity import own_name
from powerd.platforms.slurm.configuration import SlurmConf
from powerd.settings.hosts import HostSettings


def check_rights(conf: SlurmConf) -> Iterator[Finding]:
    slurm_user = conf.text("SlurmUser")
    if os.geteuid() and not slurm_user.endswith(f"({os.geteuid()})"):
        text = f"this user is neither root nor {slurm_user}, so Slurm may refuse to drain nodes or to show all jobs"
        yield Finding("warning", "Slurm", text, "run powerd as SlurmUser, or give its user AdminLevel=Administrator")


def password_is_private(conf: SlurmConf, host: HostSettings) -> bool:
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
