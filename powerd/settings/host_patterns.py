"""Finds the defaults and ranges that keep a list of hosts short: the reverse of host_ranges."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from powerd.settings.host_ranges import fill, number_in

Entry = dict[str, Any]

_SAMPLE = 8


def condense(hosts: Sequence[Entry]) -> tuple[Entry, list[Entry]]:
    """`host_defaults` and `hosts` that stand for exactly these hosts, in this order."""
    defaults = _shared({host["name"]: {k: v for k, v in host.items() if k not in ("name", "power")} for host in hosts})
    powers = {host["name"]: host["power"] for host in hosts if host.get("power")}
    drivers = Counter(power["driver"] for power in powers.values())
    driver = max(drivers, key=drivers.__getitem__, default=None)
    if drivers[driver] >= max(2, len(hosts) / 2):
        defaults["power"] = _shared({name: power for name, power in powers.items() if power["driver"] == driver})
    return defaults, _in_ranges([_without(host, defaults) for host in hosts])


def _shared(entries: Mapping[str, Entry]) -> Entry:
    """For each key that all have, the value or template that at least half follow."""
    shared = {}
    sample = list(entries)[:: max(1, len(entries) // _SAMPLE)]
    for key in next(iter(entries.values())):
        if all(key in entry for entry in entries.values()):
            scored = [
                (sum(_gives(template, name, entry[key]) for name, entry in entries.items()), template)
                for sampled in sample
                for template in _templates(entries[sampled][key], sampled)
            ]
            followers, best = max(scored, key=lambda pair: pair[0])
            if followers >= max(2, len(entries) / 2):
                shared[key] = best
    return shared


def _templates(value: Any, name: str) -> list[Any]:
    """Ways to write a host's value, the plainest first."""
    if not isinstance(value, str):
        return [value]
    templates = [value, value.replace(name, "{name}")]
    if (number := number_in(name)) is not None:
        for digits in re.finditer(r"[0-9]{1,9}", value):
            offset = int(digits[0]) - number
            for width in ("", f":0{len(digits[0])}"):
                placeholder = "{n" + (f"{offset:+}" if offset else "") + width + "}"
                templates.append(value[: digits.start()] + placeholder + value[digits.end() :])
    return templates


def _gives(template: Any, name: str, value: Any) -> bool:
    try:
        return bool((fill(template, name, number_in(name)) if isinstance(template, str) else template) == value)
    except ValueError:
        return False


def _without(host: Entry, defaults: Entry) -> Entry:
    def own(entry: Entry, usual: Entry) -> Entry:
        return {k: v for k, v in entry.items() if k not in usual or not _gives(usual[k], host["name"], v)}

    rest = own(host, defaults)
    if usual := defaults.get("power"):
        power = host.get("power")
        rest["power"] = own(power, usual) if power and power["driver"] == usual["driver"] else power
        if rest["power"] == {}:
            del rest["power"]
    return rest


def _in_ranges(entries: list[Entry]) -> list[Entry]:
    def run_of(numbered: tuple[int, Entry]) -> object:
        """Equal for neighbours that count up and are otherwise alike."""
        row, entry = numbered
        found = _split(entry["name"])
        return (found[1], int(found[2]) - row, found[3], entry | {"name": ""}) if found else row

    short = []
    for _, numbered in groupby(enumerate(entries), run_of):
        run = [entry for _, entry in numbered]
        first, last = _split(run[0]["name"]), _split(run[-1]["name"])
        if first and last and len(run) > 1 and _evenly_padded([entry["name"] for entry in run], first):
            run = [run[0] | {"name": f"{first[1]}[{first[2]}-{last[2]}]{first[3]}"}]
        short += run
    return short


def _split(name: str) -> re.Match[str] | None:
    """Before, at and after the digits that `number_in` reads."""
    address = r"((?:\d+\.){3})(\d{1,3})()"
    return re.fullmatch(address, name) or re.fullmatch(
        r"(?a)(?![\d.]+$)([^.]*?)(?<!\d)(\d{1,9})([^\d.]*(?:\..*)?)", name
    )


def _evenly_padded(names: list[str], first: re.Match[str]) -> bool:
    numbers = (str(int(first[2]) + offset).zfill(len(first[2])) for offset in range(len(names)))
    return names == [f"{first[1]}{number}{first[3]}" for number in numbers]
