"""What the controller needs from the world. Adapters and the simulated cluster provide it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from powerd.cluster.ledger import Ledger
from powerd.cluster.records import Energy, Event, Request, Reservation, Sample, Supply, VmSample
from powerd.cluster.snapshot import Snapshot
from powerd.cluster.states import HostRecord, MoveRecord, Power
from powerd.cluster.status import PoolStatus, VmStatus
from powerd.errors import PlatformError

Level = Literal["ok", "warning", "failure"]


@dataclass(frozen=True, slots=True)
class Finding:
    level: Level
    """A `warning` costs savings or needs a look. With a `failure`, powerd cannot do its job."""
    subject: str
    text: str
    fix: str = ""


class Capabilities(NamedTuple):
    """What a platform declares about itself, each as an attribute. One that it leaves out has the default here."""

    batch: bool = False
    """It is a batch scheduler, and its snapshots have `arrivals`."""
    migrates: bool = False
    """It has `migrate` and `recover`."""
    switches_workers: bool = False
    """It has `switch_worker` for any VMs that it lists. Defining that method declares it too."""
    reports_uuids: bool = False
    """It has `system_uuids`."""
    has_checks: bool = False
    """It has `checks`."""
    reads_uri: bool = False
    """It reads each host at the host's `uri`, which is thus known to be that machine's own address."""
    shuts_down: bool = False
    """It has `shut_down_host`, which then takes the place of a BMC's graceful shutdown."""
    reboots_despite: frozenset[str] = frozenset()
    """The codes of those reasons in `keep_on` that forbid only a sleep. No other host needs such a host."""
    advice: Mapping[str, str] = {}
    """The fix that `powerd doctor` gives, by the code of a reason, or `unreadable` for a host that does not answer."""

    @classmethod
    def of(cls, platform: "Platform") -> "Capabilities":
        return cls._make(cls.declared(platform, name) for name in cls._fields)

    @classmethod
    def declared(cls, platform: "Platform", name: str) -> Any:
        if name == "switches_workers" and not hasattr(platform, name):
            return getattr(type(platform), "switch_worker", Platform.switch_worker) is not Platform.switch_worker
        return getattr(platform, name, cls._field_defaults[name])


class Platform(Protocol):
    """One pool. Built as `Platform(settings.for_pool(name), read_only=...)`, without any I/O. See docs/platforms.md.

    Every call ends within a deadline, and raises PlatformError if it fails. All but `observe` run in worker
    threads, beside one another. If it is read-only, every call that would change something raises.
    A subclass needs only `observe`, `occupants`, and the methods that its `Capabilities` name.
    """

    def observe(self, now: float) -> Snapshot:
        """Never raises, and takes at most one read time-out: a host that does not answer is not `readable`."""

    def occupants(self, host: str) -> list[str]:
        """A fresh read of everything that is on the host or arriving there, in any state."""

    def close_host(self, host: str) -> None:
        """Keep new work off a host: when its drain starts, and before it sleeps. Safe to repeat."""
        return

    def close_for_maintenance(self, host: str) -> None:
        """The same for `powerd drain`. The host may be down, and may reboot, before `open_host`. Safe to repeat."""
        self.close_host(host)

    def note_drained(self, hosts: frozenset[str]) -> None:
        """The hosts of all pools that an operator has drained. They may reboot, so a quorum must not count on them."""
        return

    def shut_down_host(self, host: str) -> None:
        """Asks the host of that name to power itself off gracefully."""
        raise PlatformError("this platform cannot shut hosts down")

    def after_shutdown(self, host: str) -> None:
        """The host has been asked to shut down, or is off. Safe to repeat."""
        return

    def before_wake(self, host: str) -> None:
        """The host is about to be powered on. That goes ahead even if this fails."""
        return

    def open_host(self, host: str) -> None:
        """Undo `close_host`, after a wake or when the drain or the sleep is called off. Safe to repeat."""
        return

    def migrate(self, move: MoveRecord, timeout: float) -> None:
        """Returns when the VM is on the target. Aborts after `timeout` seconds."""
        raise PlatformError("this platform cannot move VMs")

    def recover(self, move: MoveRecord) -> bool:
        """Tidy up after a move that a crash interrupted, and say whether the VM arrived. Safe to repeat."""
        return False

    def switch_worker(self, host: str, vm_id: str, on: bool) -> None:
        """Start or resume a VM, or ask it to shut down."""
        raise PlatformError("this platform cannot start or stop VMs")

    def system_uuids(self) -> Mapping[str, str]:
        """By host, in lower case and as last read. It does no I/O."""
        return {}

    def checks(self, snapshot: Snapshot) -> Iterable[Finding]:
        """What `powerd doctor` reports beyond the snapshot. It changes nothing."""
        return ()

    def disconnect(self) -> None:
        """Release connections and threads."""
        return


@runtime_checkable
class Remembers(Protocol):
    """Something with knowledge that should outlive a restart. A platform may be one."""

    def dump(self) -> bytes: ...

    def load(self, checkpoint: bytes, /) -> None: ...


class PowerDriver(Protocol):
    """One host's switch. Built as `Driver(host_settings)`, without any I/O.

    One that sets `uses_platform = True` is built as `Driver(host_settings, platform)`, and may act through it.
    Every call ends within a deadline, and raises PowerError if it fails. Commands only ask: they return before the
    host has changed, and asking for the state that it is already in is no error.
    """

    def status(self) -> Power: ...

    def power_on(self) -> None: ...

    def shut_down(self) -> None:
        """Gracefully."""

    def cut_power(self) -> None: ...

    def watts(self) -> float | None:
        """None if it has no meter."""


@dataclass(slots=True)
class TickRecord:
    """What one tick adds to the database for one pool. Whatever is None has not changed."""

    time: float
    host_names: tuple[str, ...]
    ledger: Ledger | None = None
    events: list[Event] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    supply: list[Supply] = field(default_factory=list)
    energy: list[Energy] = field(default_factory=list)
    status: PoolStatus | None = None
    inventory: tuple[VmStatus, ...] | None = None
    checkpoints: Mapping[str, bytes] = field(default_factory=dict)
    """By name; each overwrites the one before."""
    forgotten_hosts: tuple[str, ...] = ()
    """Hosts that have left the configuration, and whose records are to be deleted."""
    vm_samples: list[VmSample] = field(default_factory=list)


class Store(Protocol):
    """The database as the daemon uses it, in one mode. Every call raises StoreError if it fails."""

    @property
    def term(self) -> int:
        """Rises each time this process takes the lock. Another controller may have acted in between."""

    def leads(self) -> bool:
        """Whether this process holds the controller's lock right now. Never raises; callable from any thread."""

    @property
    def unreachable(self) -> str | None:
        """The cause, if `leads` last said no for want of an answer, and not because another holds the lock."""

    def announce(self, name: str, hosts: Sequence[str], now: float) -> None:
        """Tells the other controllers which hosts this one runs on. Needs no lock."""

    def controller_hosts(self, since: float) -> Mapping[str, Sequence[str]]:
        """What controllers have announced since then, by their names."""

    def status(self, pool: str) -> PoolStatus | None:
        """Of the last tick that was stored."""

    def host_records(self) -> Mapping[str, HostRecord]:
        """By name, those that have left the configuration included."""

    def inventory(self, pool: str) -> tuple[VmStatus, ...]:
        """As last stored."""

    def ledger(self, pool: str, host_names: Sequence[str]) -> Ledger:
        """Host records follow the host's name, whichever pool it was in. An unknown host gets a new record."""

    def history(self, pool: str, since: float, until: float) -> list[Sample]:
        """Oldest first."""

    def checkpoint(self, pool: str, name: str) -> bytes | None: ...

    def requests(self) -> list[Request]:
        """Those not yet handled, oldest first."""

    def reservations(self, now: float) -> list[Reservation]:
        """Those that have not ended."""

    def save(self, records: Mapping[str, TickRecord], handled: Sequence[Request]) -> None:
        """Commit a tick, by pool, in one durable transaction. Also applies retention from time to time."""
