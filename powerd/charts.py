"""What all pictures share. Matplotlib is slow to import, so import this only when one is asked for."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import tzinfo
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from powerd.errors import BadInputError

_FORMATS = (".png", ".svg", ".pdf")


def check_picture_name(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise BadInputError(f"{path}: the name of a picture must end in {', '.join(_FORMATS)}")


@contextmanager
def picture(path: Path, rows: int = 1, height: float = 4.5, width: float = 12) -> Iterator[list[Axes]]:
    """Axes one above another with a shared x axis, saved when the block ends."""
    check_picture_name(path)
    # Names are text, even with dollar signs in them.
    with mpl.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield list(figure.subplots(rows, sharex=True, squeeze=False)[:, 0])
        try:
            figure.savefig(path, dpi=120)
        except OSError as error:
            raise BadInputError(f"cannot write {path}: {error.strerror}") from error


def as_dates(epoch_seconds: ArrayLike) -> Any:
    return (np.asarray(epoch_seconds) * 1000).astype("datetime64[ms]")


def time_axis(axes: Axes, zone: tzinfo) -> None:
    locator = dates.AutoDateLocator(tz=zone)  # type: ignore[no-untyped-call]
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, tz=zone))  # type: ignore[no-untyped-call]
