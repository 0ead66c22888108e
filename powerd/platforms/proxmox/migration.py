"""Moves one guest. A task that ends `OK` proves nothing, so the outcome is always read from where the guest is."""

import time
from collections.abc import Callable, Set
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote

from powerd.cluster.reasons import Reason, size
from powerd.cluster.states import MoveRecord
from powerd.errors import PlatformError, UnsettledMoveError, VmLostError
from powerd.platforms.proxmox.client import ApiError, Row, Session, is_set, understood
from powerd.platforms.proxmox.cluster import MIB, MIGRATION_TASKS, Cluster, Guest, guests_in, running_tasks
from powerd.platforms.proxmox.ha import HaStatus
from powerd.platforms.proxmox.inspection import Inspector, read_node
from powerd.platforms.proxmox.mobility import Needs, bar, blocker, objection

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 3.0
_SECONDS_TO_CANCEL = 15
# Once HA's manager has run for this long after a request, without acting on it, it has dropped it.
_HA_DROPS_AFTER = 300


def refusal(move: MoveRecord, cluster: Cluster, inspector: Inspector, now: float) -> Reason | None:
    """From fresh reads. HA and offline moves would copy local disks unasked, and nothing checks the target."""
    session, configuration, target = cluster.session, cluster.configuration, move.target
    guest = cluster.guests.get(move.vm_id)
    if guest is None or guest.node != move.source:
        return Reason("gone", "it is no longer on {node}", node=move.source)
    for node in (move.source, target):
        if node not in cluster.online or cluster.ha.in_maintenance(node):
            return Reason("offline", "{node} is offline or in maintenance", node=node)
    listed = {str(row["vmid"]): row["status"] for row in session.get(f"/nodes/{move.source}/{guest.kind}")}
    if listed.get(guest.id) != ("running" if move.live else "stopped"):
        return Reason("changed", "it was started or stopped since the move was planned")
    if (guest.status == "stopped") == move.live:  # the cluster's figure lags
        guest = guest._replace(status=listed[guest.id])
    traits = inspector.read_guest(cluster, guest, now)
    if why := blocker(guest, traits, configuration):
        return why
    if guest.kind == "qemu":
        preconditions = session.get(f"{guest.path}/migrate", target=target)
        if why := objection(preconditions):
            return why
        if target not in preconditions.get("allowed_nodes", [target]):
            return Reason("not_allowed", "Proxmox does not allow it on {node}", node=target)
    # The node tries each storage that it lists, and a backup server may well be off.
    storages = session.get(f"/nodes/{target}/storage", content="images" if guest.kind == "qemu" else "rootdir")
    cluster.active_storage[target] -= {row["storage"] for row in storages}
    cluster.active_storage[target] |= {row["storage"] for row in storages if is_set(row.get("active"))}
    needs = Needs.of(guest, traits, read_node(session, move.source), configuration)
    why = bar(needs, target, read_node(session, target), cluster, is_up=True) or _lack_of_memory(guest, target, session)
    return why and Reason(why.code, "{node} cannot take it: {why}", node=target, why=why)


def _lack_of_memory(guest: Guest, target: str, session: Session) -> Reason | None:
    memory = session.get(f"/nodes/{target}/status")["memory"]
    free = float(memory.get("available", memory["total"] - memory["used"])) / MIB
    if guest.status != "stopped" and free < guest.used_mib:
        return Reason("no_room", "it has only {free} of memory free", free=size(free))
    return None


class _Position(NamedTuple):
    guest: Guest | None
    unsettled: str
    """Why it may yet change."""
    tasks: list[Row]
    """The guest's migrations on the source, oldest first, without HA's requests for them."""


class Migration:
    def __init__(self, move: MoveRecord, connect: Callable[[], Session]) -> None:
        self._move, self._connect = move, connect
        self._upid = ""

    def run(self, session: Session, guest: Guest, timeout: float) -> None:
        move = self._move
        earlier = {task["upid"] for task in self._tasks(session)}
        try:
            live = {"online": 1} if guest.kind == "qemu" else {}
            self._upid = session.post(f"{guest.path}/migrate", target=move.target, **live)
        except ApiError as error:
            if not error.may_have_acted:
                raise
        if self._arrives(earlier, timeout):
            return
        late = f"it did not arrive within {timeout:.0f} s"
        if self._cancel():
            try:
                if self._arrives(earlier, _SECONDS_TO_CANCEL):
                    return
            except PlatformError as error:
                raise PlatformError(f"{late}, and was cancelled") from error
        raise UnsettledMoveError(f"{late}, and may still move")

    def settle(self) -> bool:
        """Whether it is on the target. Raises while that may still change."""
        move, session = self._move, self._connect()
        guest, unsettled, tasks = self._position(session)
        if unsettled:
            raise UnsettledMoveError(unsettled)
        if guest and guest.node == move.source and guest.ha_state and move.started is not None:
            tried = any(task["starttime"] >= int(move.started) for task in tasks)
            if not tried and HaStatus.read(session).clock < move.started + _HA_DROPS_AFTER:
                raise UnsettledMoveError("HA may still act on the request")
        return guest is not None and guest.node == move.target

    def _arrives(self, earlier: Set[str], seconds: float) -> bool:
        """False if that is still open after so long. Raises if the move has failed."""
        deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE
        while True:
            outcome = None
            with suppress(PlatformError), understood():  # the task goes on while an endpoint fails
                outcome = self._outcome(self._connect(), earlier)
            if outcome:
                raise VmLostError(f"it stopped: {outcome}") if self._has_stopped() else PlatformError(outcome)
            if outcome is not None or time.monotonic() >= deadline:
                return outcome is not None
            time.sleep(pause := min(_LONGEST_PAUSE, 1.5 * pause))

    def _outcome(self, session: Session, earlier: Set[str]) -> str | None:
        """None while it is open, empty if the guest has arrived, and otherwise why not."""
        own = None
        if self._upid and self._move.source in session.online:
            own = session.get(f"{self._task_path(self._upid)}/status")
            if own["status"] != "stopped":
                return None
        guest, unsettled, tasks = self._position(session)
        if unsettled:
            return None
        if guest and guest.node == self._move.target:
            return ""
        if guest is None or guest.node != self._move.source:
            return f"it is on {guest.node} instead" if guest else "it no longer exists"
        if own and (own["type"] != "hamigrate" or not own["exitstatus"].startswith(("OK", "WARNINGS"))):
            return self._cause(session, self._upid)
        new = [task["upid"] for task in tasks if task["upid"] not in earlier]
        return self._cause(session, new[-1]) if new else None

    def _has_stopped(self) -> bool:
        """Asked of the source itself, since the cluster's figure lags."""
        move = self._move
        with suppress(PlatformError), understood():
            listed = self._connect().get(f"/nodes/{move.source}/qemu") if move.live else ()
            return any(str(row["vmid"]) == move.vm_id and row["status"] == "stopped" for row in listed)
        return False

    def _position(self, session: Session) -> _Position:
        tasks = self._tasks(session)
        if running_tasks(tasks):
            return _Position(None, "its migration is still running", [])
        guest, unsettled = guests_in(session.get("/cluster/resources", type="vm")).get(self._move.vm_id), ""
        if guest and guest.lock == "migrate":
            unsettled = f"it is still locked; if no task is running, run `qm unlock {guest.id}` on {guest.node}"
        elif guest and guest.is_moving:
            unsettled = "HA is still moving it"
        elif guest and guest.node == self._move.target and guest.ha_state not in ("", "started", "stopped"):
            unsettled = f"its HA state is {guest.ha_state}"
        return _Position(guest, unsettled, [task for task in tasks if task["type"] != "hamigrate"])

    def _tasks(self, session: Session) -> list[Row]:
        if self._move.source not in session.online:
            return []
        tasks = session.get(f"/nodes/{self._move.source}/tasks", source="all", vmid=self._move.vm_id)
        return sorted((task for task in tasks if task["type"] in MIGRATION_TASKS), key=lambda task: task["starttime"])

    def _cancel(self) -> bool:
        """HA's own task is not the token's to stop, and a guest that has switched over must be left to finish."""
        with suppress(PlatformError), understood():
            if self._upid and ":hamigrate:" not in self._upid:
                session = self._connect()
                if guests_in(session.get("/cluster/resources", type="vm"))[self._move.vm_id].node == self._move.source:
                    session.delete(self._task_path(self._upid))
                    return True
        return False

    def _cause(self, session: Session, upid: str) -> str:
        lines = [line["t"] for line in session.get(f"{self._task_path(upid)}/log", limit=500)]
        errors = [line.partition("ERROR: ")[2] for line in lines if "ERROR: " in line]
        return f"it is still on {self._move.source}: {errors[0] if errors else 'its task ended without an error'}"

    def _task_path(self, upid: str) -> str:
        return f"/nodes/{self._move.source}/tasks/{quote(upid, safe='')}"
