"""The `placement` section."""

from pydantic import Field

from powerd.settings.interference import InterferenceSettings
from powerd.settings.section import Section


class PlacementSettings(Section):
    memory_overcommit: float = Field(default=1.0, ge=1, le=4)
    """How much configured VM memory a host may hold, as a multiple of its own. Huge pages are never overcommitted."""

    pinned: tuple[str, ...] = ()
    """VMs that never move, by name or by a pattern such as `db-*`."""

    interference: InterferenceSettings | None = None
    """Ranks hosts by hardware counters from InfluxDB 1.x. Off unless set."""
