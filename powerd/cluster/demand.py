"""A pool's expected demand."""

from dataclasses import dataclass

from powerd.cluster.columns import Floats

SHORTAGE_PRICE = 40.0
"""Of unserved demand, against a running host. At this price the top of a 95% band is about the right capacity."""


@dataclass(frozen=True, eq=False)
class Bands:
    """Entry i is for the step that begins i steps after `start`."""

    start: float
    forecast: Floats
    low80: Floats
    high80: Floats
    low95: Floats
    high95: Floats


@dataclass(frozen=True, slots=True)
class Capacity:
    """What is worth having on, given the forecast and the prices of waste, shortage and boots."""

    cores: float
    """Worth waking hosts for."""
    keep_cores: float
    """Worth keeping on, because a shorter sleep would not repay the boot. At least `cores`."""
    memory_mib: float
    keep_mib: float
    until: float
    confidence: float
    """The estimated chance that demand stays at or under `top` until then, or under `cores` if there is none."""
    keep_confidence: float | None = None
    """The same for `keep_cores`, if it is known."""
    top: float | None = None
    """The highest point of the forecast's band until then."""


@dataclass(frozen=True, eq=False)
class DemandOutlook:
    samples: int
    """How many samples it rests on."""
    newest: float
    """The end of the newest sample."""
    model: str
    """The model in use, in a few words."""
    problem: str | None
    """Set while the forecast is a fallback. Nothing is put to sleep then."""
    cpu: Bands | None
    """Of CPU use or of allocated vCPUs, whichever capacity follows. None until there is a sample."""
    memory: Bands | None
    recent_times: Floats
    """The starts of the latest samples, oldest first. If there are that many, they reach back two weeks, or at
    least a day for steps of seconds."""
    recent_cpu: Floats
    recent_mib: Floats
    capacity: Capacity | None = None
    """None until there is a sample."""
