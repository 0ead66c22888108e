"""What pyarrow reads and writes. Its buffers are used directly, since its `to_numpy` imports all of pandas."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv as pcsv
import pyarrow.parquet as pq
from numpy.typing import NDArray

from powerd.cluster.columns import Mask
from powerd.errors import BadInputError
from powerd.files.table import MAX_ROWS, Figures, Table, Texts

_ENCODED = pa.dictionary(pa.int32(), pa.string())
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
            converted = _convert(file.read([fields[index].name], use_threads=False).column(0))
        pa.default_memory_pool().release_unused()
        return converted

    return Table(path, [field.name.strip() for field in fields], length, column)


def read_regular_csv(path: Path, skip_lines: int, delimiter: str, width: int) -> list[Texts] | None:
    """None unless all rows have this width."""
    names = list(map(str, range(width)))
    try:
        with pa.OSFile(str(path)) as file:
            table = pcsv.read_csv(
                file,
                pcsv.ReadOptions(skip_rows=skip_lines, column_names=names, block_size=8 * 1024**2),
                pcsv.ParseOptions(delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False),
                pcsv.ConvertOptions(column_types=dict.fromkeys(names, _ENCODED)),
            )
    except ValueError:
        return None
    return [_texts(column) for column in table.columns]


def write_parquet(path: Path, columns: Mapping[str, Sequence[Any]]) -> None:
    """`timestamp` holds epoch seconds. NaN becomes null."""
    arrays = {name: pa.array(values, from_pandas=True) for name, values in columns.items()}
    arrays["timestamp"] = pa.array([round(time * 1000) for time in columns["timestamp"]], pa.timestamp("ms", "UTC"))
    with path.open("wb") as file:
        pq.write_table(pa.table(arrays), file)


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
        per_second = _TICKS_A_SECOND[kind.unit]
        # A float cannot hold a count of nanoseconds.
        seconds = ticks // 1000 / 10**6 if per_second > 10**6 else ticks / per_second
        seconds[blank] = np.nan
        return Figures(seconds, blank, "utc" if kind.tz else "local")
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        raw, blank = _unpack(column.combine_chunks(), kind.to_pandas_dtype())
        values = raw.astype(np.float64)
        values[blank] = np.nan
        return Figures(values, blank)
    return _texts(column if kind == _ENCODED else column.cast(pa.string()).dictionary_encode())


def _texts(column: Any) -> Texts:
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
