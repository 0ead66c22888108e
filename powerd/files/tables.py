"""Opens a CSV or Parquet file, whatever it is called."""

from collections.abc import Iterable
from pathlib import Path

from powerd.errors import BadInputError
from powerd.files.delimited import read_delimited
from powerd.files.table import Table

MAX_BYTES = 1024**3

_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a ZIP archive; save the sheet as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV UTF-8",
    b"\x1f\x8b": "compressed; unpack it with gunzip",
}


def read_table(path: Path, known: Iterable[str], max_bytes: int = MAX_BYTES) -> Table:
    """`known` are names that columns may have. They tell the header from any title above it."""
    try:
        if path.exists() and not path.is_file():
            raise BadInputError(f"{path} is not a regular file")
        if path.stat().st_size > max_bytes:
            raise BadInputError(f"{path} is larger than the limit of {max_bytes // 1024**2:,} MiB")
        with path.open("rb") as file:
            opening = file.read(4)
        for signature, problem in _OTHER_FORMATS.items():
            if opening.startswith(signature):
                raise BadInputError(f"{path} is {problem}")
        if opening == b"PAR1":
            from powerd.files.arrow import read_parquet

            table = read_parquet(path)
        else:
            table = read_delimited(path, known)
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror or error}") from error
    if not table.length:
        raise table.error("there are no rows below the header")
    return table
