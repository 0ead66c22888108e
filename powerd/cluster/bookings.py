"""Capacity that is promised to someone."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Booking:
    """Capacity that must be up from `start` to `end`. Work that starts in that time uses it up."""

    label: str
    start: float
    end: float
    cores: float = 0.0
    memory_mib: float = 0.0
    whole_hosts: int = 0
    named_hosts: tuple[str, ...] = ()
    """These very hosts must be up. With one name, `cores` and `memory_mib` are room held on that host."""
    workers: tuple[str, ...] = ()
    """Worker VMs that must be running."""
    urgent: bool = False
    """It belongs to an urgent workflow, which later urgent ones wait for and do not pre-empt."""
    profile: str | None = None
    """The application profile of the VM that room is held for."""
    huge: bool = False
    """The room that is held is in huge pages."""
