"""The whole configuration."""

from typing import Literal, Self
from zoneinfo import ZoneInfo

from pydantic import Field

from powerd.settings.forecast import ForecastSettings
from powerd.settings.hosts import HostSettings
from powerd.settings.jobs import JobSettings
from powerd.settings.placement import PlacementSettings
from powerd.settings.policy import PolicySettings
from powerd.settings.safety import HookSettings, LimitSettings, TimeoutSettings
from powerd.settings.section import Section
from powerd.settings.slurm import SlurmSettings
from powerd.settings.units import Seconds
from powerd.settings.web import HttpSettings, ReportSettings
from powerd.settings.windows import WindowSetting

Mode = Literal["dry-run", "live"]


class PoolSettings(Section):
    platform: str | None = None
    """The pool's platform, if it differs from the top-level one."""

    policy: PolicySettings = Field(default_factory=PolicySettings)
    """Any keys of `policy` that differ for this pool."""


class LogSettings(Section):
    format: Literal["text", "json"] = "text"
    """`text` for the journal, or `json` with one object a line."""


class Settings(Section):
    mode: Mode = "dry-run"
    """`dry-run` only logs what it would do. `live` moves VMs and switches hosts."""

    interval: Seconds = Field(default=60, gt=0, le=3600)
    """The time between ticks."""

    database: str = "sqlite:////var/lib/powerd/powerd.db"
    """An SQLAlchemy URL, for SQLite or PostgreSQL."""

    timezone: str = "UTC"
    """The zone that people's days follow, such as Europe/Berlin. Seasons, windows and printed times use it."""

    platform: str = "libvirt"
    """What runs the work: `libvirt` or `slurm`."""

    quiet_windows: tuple[WindowSetting, ...] = ()
    """Times in which nothing sleeps or moves, such as `mon-fri 08:00-18:00`. Hosts still wake."""

    rotate_after: Seconds | None = Field(default=None, gt=0)
    """Wake a host that has slept this long, so that a dead one is found before it is needed. Unset: 2016 forecast
    steps, which is a week."""

    log: LogSettings = Field(default_factory=LogSettings)
    forecast: ForecastSettings = Field(default_factory=ForecastSettings)
    policy: PolicySettings = Field(default_factory=PolicySettings)
    placement: PlacementSettings = Field(default_factory=PlacementSettings)
    limits: LimitSettings = Field(default_factory=LimitSettings)
    timeouts: TimeoutSettings = Field(default_factory=TimeoutSettings)
    hooks: HookSettings = Field(default_factory=HookSettings)
    jobs: JobSettings = Field(default_factory=JobSettings)
    slurm: SlurmSettings = Field(default_factory=SlurmSettings)
    report: ReportSettings = Field(default_factory=ReportSettings)

    http: HttpSettings | None = None
    """The read-only dashboard, JSON API and Prometheus metrics. Off unless set."""

    pools: dict[str, PoolSettings] = Field(default_factory=dict)
    """Settings that differ by pool, under the pool's name."""

    hosts: tuple[HostSettings, ...] = ()
    """The hosts that powerd watches."""

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.timezone)

    @property
    def pool_names(self) -> list[str]:
        return list(dict.fromkeys(host.pool for host in self.hosts))

    def for_pool(self, name: str) -> Self:
        """These settings as one pool sees them. Its `hosts` are in the order of that pool's snapshots."""
        pool = self.pools.get(name, PoolSettings())
        differing = {key: getattr(pool.policy, key) for key in pool.policy.model_fields_set}
        return self.model_copy(
            update={
                "platform": pool.platform or self.platform,
                "policy": self.policy.model_copy(update=differing),
                "hosts": tuple(host for host in self.hosts if host.pool == name),
            }
        )

    def in_steps(self, setting: float | None, steps: float) -> float:
        """A wait in seconds that, if it is unset, scales with the forecast step."""
        return steps * self.forecast.step if setting is None else setting

    @property
    def min_on(self) -> float:
        return self.in_steps(self.policy.min_on, 3)

    @property
    def min_off(self) -> float:
        return self.in_steps(self.policy.min_off, 1)

    @property
    def vm_cooldown(self) -> float:
        return self.in_steps(self.policy.vm_cooldown, 6)
