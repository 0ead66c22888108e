"""The `policy` and `forecast` sections."""

from typing import Literal

from pydantic import Field

from powerd.settings.section import Seconds, Section


class PolicySettings(Section):
    strategy: str = "forecast"
    """How much capacity to keep: `forecast`, `threshold`, `n-backup`, `just-in-time` or `always-on`."""

    selector: str = "efficiency"
    """Which hosts sleep and wake first: `efficiency`, `best-fit`, `round-robin` or `random`."""

    risk: float = Field(default=1.0, ge=0.01, le=100)
    """The balance between saving and risk. 2 accepts about twice the chance of a CPU shortage, 0.5 about half."""

    min_hosts: int = Field(default=1, ge=0)
    """The fewest hosts that stay on."""

    spare_hosts: int = Field(default=1, ge=0)
    """Keep room, in CPU and memory, to lose this many of the largest running hosts."""

    max_cpu: float = Field(default=0.9, gt=0, le=1)
    """The share of a host's cores that powerd plans to fill, except on Slurm. A burst or a failure may use the rest."""

    max_batch_cpu: float = Field(default=1.0, gt=0, le=1)
    """The same for Slurm pools. Slurm hands out whole cores, so its nodes need no headroom."""

    boot_wh: float | None = Field(default=None, ge=0, le=1e6)
    """The price of a boot's wear and risk, in watt-hours. Raise it for fewer, longer sleeps. Unset: what an average
    host draws idle in six forecast steps (30 minutes) or three boot times, whichever is longer."""

    move_wh: float | None = Field(default=None, gt=0, le=1e6)
    """The price of a migration, in watt-hours, and as much again for each 64 GiB. Raise it for fewer moves. Unset: what
    an average host draws idle in 0.6 forecast steps (3 minutes)."""

    migrate: bool = True
    """Whether VMs may be moved. If not, only hosts that are already empty sleep."""

    min_on: Seconds | None = None
    """A host stays on for at least this long. Unset: 15 minutes, or 5 for Slurm."""

    min_off: Seconds | None = None
    """A host stays off for at least this long, unless there is a real shortage. Unset: 5 minutes."""

    vm_cooldown: Seconds | None = None
    """A VM stays put for this long after a move, unless its host is short of CPU or memory. Unset: 30 minutes."""

    backup_hosts: int = Field(default=1, ge=0)
    """How many empty hosts the `n-backup` strategy keeps on."""

    seed: int = 0
    """The seed of the `random` selector."""


SHORTEST_STEP, LONGEST_STEP = 1, 3600


class ForecastSettings(Section):
    step: Seconds = Field(default=300, ge=SHORTEST_STEP, le=LONGEST_STEP)
    """Demand is recorded and forecast as means over this long. Most waits that are unset scale with it: the times
    given for them are for 5 minutes."""

    model: str = "holt-winters"
    """`holt-winters` finds the season by itself. `simple` is plain exponential smoothing with textbook bands."""

    follow: Literal["cpu", "vcpus"] = "cpu"
    """What capacity follows: `cpu` in use and waited for, or allocated `vcpus`. Memory always has to fit."""

    @property
    def unit(self) -> str:
        return "cores" if self.follow == "cpu" else "vCPUs"
