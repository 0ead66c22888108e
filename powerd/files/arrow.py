"""Parquet, a column at a time. Buffers are read directly, since pyarrow's `to_numpy` imports all of pandas."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from powerd.cluster.columns import Mask
from powerd.errors import BadInputError
from powerd.files.table import MAX_ROWS, Figures, Table, Texts

_TICKS_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def read_parquet(path: Path) -> Table:
    with _explained(path):
        file = pq.ParquetFile(path)
        fields = [field for field in file.schema_arrow if not _is_row_number(field)]
        length = file.metadata.num_rows
        if length > MAX_ROWS:
            raise BadInputError(f"{path} has {length:,} rows, more than the limit of {MAX_ROWS:,}")
        words = [field.name for field in fields if field.type in (pa.string(), pa.large_string())]
        file = pq.ParquetFile(path, read_dictionary=words)

    def column(index: int) -> Texts | Figures:
        with _explained(path):
            return _convert(file.read([fields[index].name], use_threads=False).column(0))

    return Table(path, [field.name.strip() for field in fields], length, column)


def _is_row_number(field: Any) -> bool:
    return bool(field.name.startswith("__index_level_") and pa.types.is_integer(field.type))


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise BadInputError(f"cannot read {path} as Parquet: {error}") from error


def _convert(column: Any) -> Texts | Figures:
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("s"))
    kind = column.type
    if pa.types.is_timestamp(kind):
        ticks, blank = _unpack(column.combine_chunks(), np.int64)
        whole, part = np.divmod(ticks, _TICKS_A_SECOND[kind.unit])
        seconds = part / _TICKS_A_SECOND[kind.unit]
        seconds += whole
        seconds[blank] = np.nan
        return Figures(seconds, blank, "utc" if kind.tz else "local")
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        raw, blank = _unpack(column.combine_chunks(), kind.to_pandas_dtype())
        values = raw.astype(np.float64)
        values[blank] = np.nan
        return Figures(values, blank)
    if kind != pa.dictionary(pa.int32(), pa.string()):
        column = column.cast(pa.string()).dictionary_encode()
    encoded = column.combine_chunks()
    distinct = [(text or "").strip() for text in encoded.dictionary.to_pylist()]
    codes, blank = _unpack(encoded.indices, np.int32)
    if blank.any():
        return Texts([*distinct, ""], np.where(blank, np.int32(len(distinct)), codes))
    return Texts(distinct, codes)


def _unpack(array: Any, dtype: Any) -> tuple[NDArray[Any], Mask]:
    validity, data = array.buffers()
    rows = slice(array.offset, array.offset + len(array))
    values = np.frombuffer(data, dtype, rows.stop)[rows]
    if not array.null_count:
        return values, np.zeros(len(array), np.bool_)
    return values, np.unpackbits(np.frombuffer(validity, np.uint8), bitorder="little")[rows] == 0
