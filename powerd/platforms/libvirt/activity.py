"""What a domain is doing that rules out moving it just now."""

from collections.abc import Sequence

from powerd.cluster.reasons import Reason
from powerd.cluster.snapshot import VmState
from powerd.platforms.libvirt.connection import Domain, api, unless

_STUCK_MILLISECONDS = 1000
_OPERATIONS = {
    api.VIR_DOMAIN_JOB_OPERATION_BACKUP: Reason("backup_running", "a backup of it is running"),
    api.VIR_DOMAIN_JOB_OPERATION_MIGRATION_IN: Reason("migrating", "it is still arriving on its host"),
    api.VIR_DOMAIN_JOB_OPERATION_MIGRATION_OUT: Reason("migrating", "someone is migrating it"),
}
_BUSY = Reason("busy", "libvirt is busy with it")
_UNSETTLED = {
    api.VIR_DOMAIN_SHUTDOWN: "shutting down",
    api.VIR_DOMAIN_CRASHED: "crashed",
    api.VIR_DOMAIN_PMSUSPENDED: "suspended to memory",
    api.VIR_DOMAIN_NOSTATE: "in an unknown state",
}
_PAUSES = {
    api.VIR_DOMAIN_PAUSED_IOERROR: "paused after an I/O error",
    api.VIR_DOMAIN_PAUSED_MIGRATION: "paused by a migration",
    api.VIR_DOMAIN_PAUSED_STARTING_UP: "starting",
}
_HARMLESS_PAUSES = (api.VIR_DOMAIN_PAUSED_USER, api.VIR_DOMAIN_PAUSED_FROM_SNAPSHOT)


def vm_state(state: int) -> VmState:
    """Whatever is neither running nor shut off still holds memory."""
    if state in (api.VIR_DOMAIN_RUNNING, api.VIR_DOMAIN_BLOCKED, api.VIR_DOMAIN_SHUTDOWN):
        return VmState.RUNNING
    return VmState.SHUT_OFF if state == api.VIR_DOMAIN_SHUTOFF else VmState.PAUSED


def unsettled(state: int, cause: int) -> Reason | None:
    """A VM that a person paused can move, and stays paused."""
    what = _UNSETTLED.get(state)
    if state == api.VIR_DOMAIN_PAUSED and cause not in _HARMLESS_PAUSES:
        what = _PAUSES.get(cause, "paused by libvirt")
    return Reason("unsettled", "it is {what}", what=what) if what else None


def running_job(domain: Domain, drives: Sequence[str]) -> Reason | None:
    """For an active domain."""
    control, _, milliseconds = domain.controlInfo()
    # The calls below queue behind whatever holds QEMU's monitor.
    if control == api.VIR_DOMAIN_CONTROL_ERROR or milliseconds > _STUCK_MILLISECONDS:
        return _BUSY
    try:
        job = unless(api.VIR_ERR_NO_SUPPORT, domain.jobStats)
        if job and job["type"] != api.VIR_DOMAIN_JOB_NONE:
            return _OPERATIONS.get(job.get("operation"), _BUSY)
        for drive in drives if job else ():
            if domain.blockJobInfo(drive):
                return Reason("block_job", "a block job is running on its disk {drive}", drive=drive)
    except api.libvirtError:
        # It has just stopped or lost a disk, or it is an incoming migration, of which libvirt gives no figures.
        if not domain.connect().isAlive():
            raise
        return _BUSY
    return None
