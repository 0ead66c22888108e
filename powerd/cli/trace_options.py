"""The options of every command that reads a trace. In this order, they are the fields of `TraceColumns`."""

from typing import Annotated, Any

import typer

from powerd.files.options import DateOrder, DecimalMark


def _option(flag: str, explanation: str, metavar: str | None = None) -> Any:
    return typer.Option(flag, help=explanation, metavar=metavar, rich_help_panel="Reading the trace")


TimeColumn = Annotated[str | None, _option("--time-column", "The column of times.", "NAME")]
CpuColumn = Annotated[str | None, _option("--cpu-column", "The column of CPU demand. 'web*' adds up several.", "NAME")]
VmColumn = Annotated[str | None, _option("--vm-column", "The column of VM names.", "NAME")]
VcpusColumn = Annotated[str | None, _option("--vcpus-column", "The column of allocated vCPUs.", "NAME")]
MemoryColumn = Annotated[str | None, _option("--memory-column", "The column of allocated memory.", "NAME")]
CpuUnit = Annotated[
    str | None,
    _option("--cpu-unit", "cores, millicores, percent (of the row's vCPUs), or the cores that 1 stands for.", "UNIT"),
]
MemoryUnit = Annotated[str | None, _option("--memory-unit", "bytes, KiB, MiB, GiB or TiB.", "UNIT")]
Decimal = Annotated[DecimalMark | None, _option("--decimal", "The decimal mark, if 1.234 could mean either.")]
Dates = Annotated[DateOrder | None, _option("--dates", "The order in dates, if 01/02/2024 could mean either.")]
