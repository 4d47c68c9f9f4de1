"""Turns a delimited text file into rows of cells, each with its number for messages."""

import codecs
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from fedpriv.errors import InputError

LARGEST_FILE = 2**30
# The separator shows within the first lines, and finding it is slow on more.
_CHARACTERS_EXAMINED = 20_000


def _known_codec(name: str) -> str:
    try:
        "".encode(codecs.lookup(name).name)
    except LookupError:
        raise ValueError('is not a text encoding. Set it to one such as "utf-8".') from None
    return name


TextEncoding = Annotated[str, AfterValidator(_known_codec)]


def read_rows(path: Path, encoding: str | None) -> list[tuple[int, list[str]]]:
    """Returns the rows that are not empty, with their cells stripped of spaces."""
    import clevercsv

    try:
        if path.stat().st_size > LARGEST_FILE:
            raise InputError(f"{path} is larger than 1 GiB, the limit. Give a part of it.")
        rows = clevercsv.read_table(str(path), encoding=encoding, num_chars=_CHARACTERS_EXAMINED)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check data.path.") from None
    except UnicodeError as error:
        raise InputError(
            f"{path} cannot be read as text ({error}). Set data.encoding to the file's encoding."
        ) from None
    except (clevercsv.exceptions.NoDetectionResult, clevercsv.exceptions.Error) as error:
        raise InputError(
            f"{path} is not a table of delimited text ({error!r}). Save it as CSV, or if it is, "
            "set data.encoding to its encoding."
        ) from None
    stripped = ([cell.strip() for cell in row] for row in rows)
    return [(number, cells) for number, cells in enumerate(stripped, start=1) if any(cells)]
