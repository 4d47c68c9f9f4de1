"""What holds for any of a user's files: their kind, their place, and limits on their size."""

import gzip
import json
import os
import shlex
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedpriv.errors import InputError
from fedpriv.paths import user_path

# Also for a file once it is unpacked, as a small compressed one could otherwise fill the memory.
LARGEST_FILE = 2**30
MOST_FILES = 10**6
MOST_COLUMNS = 10**4
MOST_CELLS = 2 * 10**8
MOST_CATEGORIES = 10**4
# In the inputs of all rows together, at four bytes each.
MOST_NUMBERS = 10**9
DEEPEST_FOLDER = 8
MOST_AXES = 6

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
# The stems of files that lie beside the data, and tell about it.
ABOUT_THE_DATA = ("readme", "licence", "license")
_KEYS_OF_TEXT = {"text_column", "one_text_per", "tokenizer", "characters"}
_FOLDERS_EXAMINED = 20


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


def usual_name(table: Mapping[str, Any]) -> str | None:
    """Returns the source that a table without a `name` stands for, if anything in it tells."""
    if "inputs" in table:
        return "arrays"
    if table.keys() & _KEYS_OF_TEXT:
        return "text"
    path = table.get("path")
    first = path[0] if isinstance(path, list) and path else path
    if isinstance(first, str) and first.lower().endswith(".npz"):
        return "arrays"
    kind = kind_at(user_path(first)) if isinstance(first, str) else None
    if kind != "text" and ("frame" in table or "label" in table):
        return "table"
    return kind or (None if path is None else "table")


def kind_at(path: Path) -> str:
    if path.suffix.lower() in (".npz", ".npy"):
        return "arrays"
    if is_saved_by_hugging_face(path):
        return "huggingface"
    for number, (_, _, files) in zip(range(_FOLDERS_EXAMINED), os.walk(path), strict=False):
        suffixes = {Path(file).suffix.lower() for file in files}
        if ".npz" in suffixes:
            return "arrays"
        # A plot may lie beside tables, and a list of files beside the folders of images.
        if suffixes.intersection(IMAGE_SUFFIXES) and (number or suffixes <= set(IMAGE_SUFFIXES)):
            return "image-folder"
    return "text" if _holds_folders_of_texts(path) else "table"


def _holds_folders_of_texts(path: Path) -> bool:
    """A .txt file at the top may well be a table, and no table is looked for further down."""
    for number, (_, _, names) in zip(range(_FOLDERS_EXAMINED), os.walk(path), strict=False):
        files = [Path(name.lower()) for name in names if not name.startswith(".")]
        if not number and any(file.stem not in ABOUT_THE_DATA for file in files):
            return False
        if number and any(file.suffix in TEXT_SUFFIXES for file in files):
            return True
    return False


def is_saved_by_hugging_face(folder: Path) -> bool:
    markers = (["dataset_dict.json"], ["state.json", "dataset_info.json"])
    return any(all(os.path.isfile(folder / name) for name in own) for own in markers)  # noqa: PTH113


def anchor_paths(table: dict[str, Any], folder: Path) -> None:
    """Makes the paths of an experiment file's `[data]` table relative to its `folder`."""

    def anchored(path: Any) -> Any:
        return str(folder / user_path(path)) if isinstance(path, str) and path else path

    for key in table.keys() & {"path", "test_path", "catalogue"}:
        given = table[key]
        table[key] = list(map(anchored, given)) if isinstance(given, list) else anchored(given)
    # Any other is an id on a hub.
    if table.get("tokenizer") != "bytes" and isinstance(name := table.get("tokenizer"), str):
        table["tokenizer"] = anchored(name) if os.path.isdir(anchored(name)) else name  # noqa: PTH112


@contextmanager
def explaining_moves(source: object) -> Iterator[None]:
    """Adds to an error about a missing file of a data source the `--set` that mends it."""
    try:
        yield
    except InputError as error:
        for key in ("path", "test_path", "catalogue"):
            given = getattr(source, key, None) or []
            paths = list(map(str, given if isinstance(given, list) else [given]))
            lost = [path for path in paths if not os.path.lexists(user_path(path))]
            if any(Path(path).name in str(error) for path in lost):
                moved = [f"NEW_FOLDER/{Path(p).name}" if p in lost else p for p in paths]
                value = json.dumps(moved, ensure_ascii=False) if moved[1:] else moved[0]
                raise InputError(
                    f"{error} If it has moved, add --set {shlex.quote(f'data.{key}={value}')}, or "
                    "give that key in `overrides` in Python."
                ) from error
        raise
