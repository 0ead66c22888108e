"""What a user may say about a file that does not explain itself."""

from dataclasses import dataclass
from typing import Literal

DecimalMark = Literal["point", "comma"]
DateOrder = Literal["day-first", "month-first"]


@dataclass(frozen=True)
class TraceColumns:
    """Whatever is None is worked out from the file."""

    time: str | None = None
    cpu: str | None = None
    vm: str | None = None
    vcpus: str | None = None
    memory: str | None = None
    cpu_unit: str | None = None
    """`cores`, `millicores`, `percent` of the row's vCPUs, or the number of cores that 1 stands for."""
    memory_unit: str | None = None
    decimal: DecimalMark | None = None
    dates: DateOrder | None = None
