"""The options of every command that reads a trace."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, signature
from typing import Annotated, Any

import typer

from powerd.files.options import DateOrder, DecimalMark, TraceColumns


def _option(flag: str, explanation: str, metavar: str | None = None) -> Any:
    return typer.Option(flag, help=explanation, metavar=metavar, rich_help_panel="Reading the file")


Decimal = Annotated[DecimalMark | None, _option("--decimal", "The decimal mark, if 1.234 could mean either.")]

_BY_FIELD = {
    "time": Annotated[str | None, _option("--time-column", "The column of times.", "NAME")],
    "cpu": Annotated[str | None, _option("--cpu-column", "The column of CPU demand. 'web*' adds up several.", "NAME")],
    "vm": Annotated[str | None, _option("--vm-column", "The column of VM names.", "NAME")],
    "vcpus": Annotated[str | None, _option("--vcpus-column", "The column of allocated vCPUs.", "NAME")],
    "memory": Annotated[str | None, _option("--memory-column", "The column of allocated memory.", "NAME")],
    "cpu_unit": Annotated[
        str | None,
        _option("--cpu-unit", "cores, millicores, percent (of the vCPUs), or the cores that 1 stands for.", "UNIT"),
    ],
    "memory_unit": Annotated[str | None, _option("--memory-unit", "bytes, KiB, MiB, GiB or TiB.", "UNIT")],
    "decimal": Decimal,
    "dates": Annotated[DateOrder | None, _option("--dates", "The order in dates, if 01/02/2024 could mean either.")],
}


def with_trace_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer one option for each field of `TraceColumns`, in place of the command's `columns` parameter."""

    @wraps(command)
    def gathered(**given: Any) -> None:
        columns = TraceColumns(**{field: given.pop(field) for field in _BY_FIELD})
        command(**given, columns=columns)

    own = [parameter for name, parameter in signature(command).parameters.items() if name != "columns"]
    added = [Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind) for name, kind in _BY_FIELD.items()]
    gathered.__signature__ = signature(command).replace(parameters=own + added)  # type: ignore[attr-defined]
    return gathered
