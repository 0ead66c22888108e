"""Reasons are codes and numbers until someone reads them."""

from datetime import UTC, datetime, tzinfo
from string import Formatter
from types import FunctionType, MethodType
from typing import Any


class Reason:
    """Why something was done or left undone.

    `template` is a constant `str.format` string; names and other users' text go in `facts`. Beyond the usual
    formats it knows `{x:clock}` for epoch seconds, `{x:span}` for seconds, `{x:mib}` for memory, `{x:n}` for a
    quantity, `{x:cores}` for "1 core" or "1.5 cores", `{x:names}` for a list, and `{x:count host}` for "1 host" or
    "2 hosts". A fact may be another reason, or a function that gives the fact once it is read.
    """

    __slots__ = ("code", "facts", "template")

    def __init__(self, code: str, template: str, /, **facts: Any) -> None:
        self.code, self.template, self.facts = code, template, facts

    def words(self, zone: tzinfo = UTC) -> str:
        """One line of text, whatever the facts hold."""
        return printable(_Wording(zone).format(self.template, **self.facts))

    def __repr__(self) -> str:
        return f"Reason({self.code}: {self.words()})"


class _Wording(Formatter):
    def __init__(self, zone: tzinfo) -> None:
        self.zone = zone

    def format_field(self, value: Any, format_spec: str) -> str:
        if isinstance(value, FunctionType | MethodType):
            value = value()
        if isinstance(value, Reason):
            return value.words(self.zone)
        match format_spec.split(" ", 1):
            case ["clock"]:
                return f"{datetime.fromtimestamp(value, self.zone):%H:%M}"
            case ["span"]:
                return span(value)
            case ["mib"]:
                return size(value)
            case ["n"]:
                return quantity(value)
            case ["cores"]:
                return core_count(value)
            case ["names"]:
                return some_names(value)
            case ["count", noun]:
                return counted(value, noun)
        return format(value, format_spec)


def printable(text: str) -> str:
    """Escapes line breaks and terminal codes, so that a name cannot pass for a line of the log."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def span(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{quantity(seconds / length)} {unit}"
    return f"{seconds:.0f} s"


def size(mib: float) -> str:
    return f"{quantity(mib / 1024)} GiB" if mib >= 1024 else f"{mib:.0f} MiB"


def quantity(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 10 else f"{value:.1f}".removesuffix(".0")


def core_count(cores: float) -> str:
    return "1 core" if (number := quantity(cores)) == "1" else f"{number} cores"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some_names(names: list[str] | tuple[str, ...], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
