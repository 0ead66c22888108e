"""Writes values as YAML that any reader takes for what they are."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress

import yaml


def inline(value: object) -> str:
    """On one line, with quotes only where they are needed."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{inline(key)}: {inline(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(inline, value)) + "]"
    if isinstance(value, float):
        return f"{value:.15g}"
    if value is None or isinstance(value, int):
        return json.dumps(value)
    text = str(value)
    with suppress(ValueError):  # from what looks like a date and is none
        if re.fullmatch(r"[\w/][\w/.:+@-]*(?<!:)", text) and yaml.safe_load(text) == text:
            return text
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=float("inf")).strip()
