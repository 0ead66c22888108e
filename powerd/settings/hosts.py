"""One entry of `hosts`."""

from pydantic import Field

from powerd.settings.power import PowerSettings
from powerd.settings.section import Section
from powerd.settings.units import Mebibytes, Seconds

DEFAULT_POOL = "default"


class HostSettings(Section):
    name: str = Field(min_length=1)
    """The host's name in logs and commands; for Slurm, its node name."""

    uri: str | None = None
    """Its libvirt URI."""

    pool: str = DEFAULT_POOL
    """Hosts of one pool can exchange work. Each pool has its own forecast and floor."""

    rack: str | None = None
    """Hosts of one rack share a limit on concurrent boots."""

    always_on: bool = False
    """Never power this host off."""

    cores: float | None = Field(default=None, gt=0)
    """Its CPU capacity. Unset: the logical CPUs that the platform reports."""

    memory_mib: Mebibytes | None = Field(default=None, gt=0)
    """The memory that VMs may use. Unset: what the platform reports, less `reserved_mib`."""

    reserved_mib: Mebibytes | None = None
    """Memory kept for the host itself. Unset: none if `memory_mib` is given, else 1 GiB plus 2% of the total."""

    boot_time: Seconds = Field(default=300, gt=0)
    """How long it takes from power-on to ready. powerd replaces this with what it observes."""

    shutdown_time: Seconds | None = None
    """How long a graceful shutdown takes. Unset: half of `boot_time`."""

    watts: tuple[float, ...] = Field(default=(150, 400), min_length=2)
    """Power drawn at evenly spaced loads: idle and peak, or a SPECpower table of eleven figures."""

    off_watts: float = Field(default=0, ge=0)
    """Power drawn while it is off."""

    power: PowerSettings | None = None
    """How to switch it. A host without this never sleeps."""

    @property
    def shutdown_seconds(self) -> float:
        return self.boot_time / 2 if self.shutdown_time is None else self.shutdown_time

    def usable_mib(self, reported_mib: float) -> float:
        """The memory that VMs may use, given the total that the platform reports."""
        if self.memory_mib is not None:
            return max(0.0, self.memory_mib - (self.reserved_mib or 0))
        reserved = 1024 + 0.02 * reported_mib if self.reserved_mib is None else self.reserved_mib
        return max(0.0, reported_mib - reserved)
