"""The most that the readers take. Each is checked before the work that it bounds."""

import gzip
import zipfile
import zlib
from pathlib import Path

from fedpriv.errors import InputError

# Also for a file once it is unpacked, as a small compressed one could otherwise fill the memory.
LARGEST_FILE = 2**30
MOST_FILES = 10**6
MOST_COLUMNS = 10**4
MOST_CELLS = 10**8
MOST_CATEGORIES = 10**4
# In the inputs of all rows together, at four bytes each.
MOST_NUMBERS = 10**9
DEEPEST_FOLDER = 8
MOST_AXES = 6


def require_size(path: Path, size: int) -> None:
    if size > LARGEST_FILE:
        raise InputError(f"{path} holds more than 1 GiB, the limit for one file. Use a part of it.")


def require_shape(origin: str, *, rows: int, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(
            f"{origin} has {columns:,} columns, and the limit is {MOST_COLUMNS:,}. Keep fewer, or "
            "save the numbers as arrays in an .npz file."
        )
    if rows * columns > MOST_CELLS:
        raise InputError(f"{origin} has more than {MOST_CELLS:,} cells, the limit. Use a part.")


def require_numbers(count: int, fix: str) -> None:
    if count > MOST_NUMBERS:
        raise InputError(
            f"The inputs would take {count:,} numbers, and the limit is {MOST_NUMBERS:,}. {fix}"
        )


def require_small_archive(path: Path) -> None:
    """For formats that are zip files. The unpacker stops at the sizes that the index states."""
    with zipfile.ZipFile(path) as archive:
        require_size(path, sum(member.file_size for member in archive.infolist()))


def read_content(path: Path) -> bytes:
    """Returns a file's bytes, decompressed if its name ends in .gz."""
    try:
        require_size(path, size := path.stat().st_size)
        if path.suffix.lower() != ".gz":
            return path.read_bytes()
        with gzip.open(path) as file:
            # No stream of this format grows by more.
            content = file.read(min(LARGEST_FILE, 1100 * size) + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"{path} cannot be read: {error}. Check its path, or fetch it again."
        ) from error
    require_size(path, len(content))
    return content
