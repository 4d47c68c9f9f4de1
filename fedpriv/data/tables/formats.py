"""Files that state their own columns and types, and so need no guess about their layout."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from fedpriv.data.files import require_shape, require_size
from fedpriv.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

_NOT_READ = (".xls", ".xlsb", ".ods", ".numbers", ".json", ".jsonl", ".zip", ".pkl", ".pickle")


def _read_parquet(path: Path) -> "pd.DataFrame":
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            about = file.metadata
            require_shape(str(path), rows=about.num_rows, columns=about.num_columns)
            groups = map(about.row_group, range(about.num_row_groups))
            require_size(path, sum(group.total_byte_size for group in groups))
            # Whole numbers with gaps would become floats, which lose the last digits of an id.
            frame: pd.DataFrame = file.read().to_pandas(integer_object_nulls=True)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, pyarrow.ArrowException) as error:
        raise InputError(f"{path} cannot be read as Parquet ({error}). Save it again.") from error
    return frame


# By a file's suffix. A folder's files with these suffixes count as tables.
FRAME_READERS: dict[str, Callable[[Path], "pd.DataFrame"]] = {
    ".parquet": _read_parquet,
    ".pq": _read_parquet,
}


def read_frame(path: Path) -> "pd.DataFrame | None":
    """Returns None for a file that is to be read as a workbook or as delimited text."""
    suffix = path.suffix.lower()
    if suffix in _NOT_READ:
        raise InputError(f"{path} is of a kind that is not read. Save it as CSV or .xlsx.")
    return FRAME_READERS[suffix](path) if suffix in FRAME_READERS else None
