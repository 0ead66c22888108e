"""The `forecast` section."""

from typing import Literal

from pydantic import Field

from powerd.settings.section import Section
from powerd.settings.units import Seconds

SHORTEST_STEP, LONGEST_STEP = 1, 3600


class ForecastSettings(Section):
    step: Seconds = Field(default=300, ge=SHORTEST_STEP, le=LONGEST_STEP)
    """Demand is recorded and forecast as means over this long. Most other waits scale with it."""

    model: Literal["holt-winters", "simple"] = "holt-winters"
    """`holt-winters` finds the season by itself. `simple` is plain exponential smoothing with textbook bands."""

    follow: Literal["cpu", "vcpus"] = "cpu"
    """What capacity follows: `cpu` in use and waited for, or allocated `vcpus`. Memory always has to fit."""
