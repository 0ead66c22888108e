"""Durations and sizes as people type them."""

import re
from typing import Annotated

from pydantic import BeforeValidator, Field

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_MIB = {"": 1, "m": 1, "g": 1024, "t": 1024**2}
_PART = r"(\d+(?:\.\d+)?)\s*(ms|min|s|m|h|d|w)\s*"


def parse_duration(text: str) -> float:
    """Seconds in `90s`, `5m` or `1h30m`. A bare number is seconds."""
    text = text.strip().lower()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    if not re.fullmatch(f"({_PART})+", text):
        raise ValueError(f"{text!r} is not a duration such as 90s, 5m, 1h30m or 2d")
    return sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_PART, text))


def parse_mib(text: str) -> float:
    """MiB in `512M`, `8G` or `1.5TiB`. A bare number is MiB, as for virt-install."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([mgt])(?:i?b)?)?", text.strip().lower())
    if not found:
        raise ValueError(f"{text!r} is not a size such as 512M or 8G")
    return float(found[1]) * _MIB[found[2] or ""]


Seconds = Annotated[
    float, BeforeValidator(lambda value: parse_duration(value) if isinstance(value, str) else value), Field(ge=0)
]
Mebibytes = Annotated[
    float, BeforeValidator(lambda value: parse_mib(value) if isinstance(value, str) else value), Field(ge=0)
]
