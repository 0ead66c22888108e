"""Values to columns and back."""

import math
from functools import cache
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from powerd.cluster.records import Sample
from powerd.errors import StoreError

T = TypeVar("T")


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    # pydantic takes no configuration for a bare dataclass, but passes that of a union down to it.
    return TypeAdapter(kind | None, config=ConfigDict(ser_json_inf_nan="constants"))


def encode(kind: Any, value: object, *, without: set[str] | None = None) -> str:
    """NumPy's scalars are written as plain numbers."""
    adapter = _adapter(kind)
    return adapter.dump_json(value, exclude=without, warnings=False, fallback=lambda scalar: scalar.item()).decode()


def decode(kind: type[T], body: str) -> T:
    key: Any = kind
    try:
        value: T = _adapter(key).validate_json(body)
    except ValidationError as error:
        raise StoreError(f"the database holds a damaged {kind.__name__}: {error.errors()[0]['msg']}") from None
    return value


def sample_row(pool: str, sample: Sample) -> dict[str, Any]:
    """What is unknown is NaN in a sample and NULL in a row."""
    known = (figure if math.isfinite(figure) else None for figure in sample)
    return dict(zip(Sample._fields, known, strict=True), pool=pool)
