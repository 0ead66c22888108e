"""What `powerd doctor` reports."""

from dataclasses import dataclass
from typing import Literal

Level = Literal["ok", "warning", "failure"]


@dataclass(frozen=True, slots=True)
class Finding:
    level: Level
    """A `warning` costs savings or needs a look. With a `failure`, powerd cannot do its job."""
    subject: str
    text: str
    fix: str = ""
