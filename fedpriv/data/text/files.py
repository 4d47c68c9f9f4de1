"""Reads texts into a table: from plain files, or from a table's own file."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fedpriv.data.files import ABOUT_THE_DATA, TEXT_SUFFIXES, read_content
from fedpriv.data.folders import files_under
from fedpriv.data.tables.cells import Cell, name_key, spelled
from fedpriv.data.tables.reading import TABLE_SUFFIXES, Reading, require_file
from fedpriv.data.tables.table import Table, listed, table_of_frame
from fedpriv.errors import InputError

# The table's columns. A file is named by its path within the folder that was given.
TEXT, FILE, FOLDER, SPEAKER = "text", "file", "folder", "speaker"

Piece = Literal["file", "line", "paragraph", "speech"]

_PIECES = {
    "file": re.compile(r"(?s)\S.*"),
    "line": re.compile(r"\S.*"),
    **dict.fromkeys(("paragraph", "speech"), re.compile(r"\S.*(?:\n.*\S.*)*")),
}
_NO_SEPARATOR = "\x1f"
_LONGEST_NAME = 1000
_LINE_END = re.compile(r"\r\n?")


def as_text(cell: Cell) -> str:
    """Removes the differences that only show how a text was saved."""
    if not isinstance(cell, str):
        return spelled(cell)
    plain = unicodedata.normalize("NFC", cell).replace("\N{NO-BREAK SPACE}", " ")
    lines = _LINE_END.sub("\n", plain).split("\n")
    return "\n".join(map(str.rstrip, lines)).removeprefix("\ufeff").strip()


def table_with_texts(reading: Reading, source: Any, wanted: Sequence[str], *, skips: bool) -> Table:
    """Reads a table's file or a DataFrame, in which the first of `wanted` holds the texts.

    No row is guessed away, since any text looks like a footnote.
    """
    changes: dict[str, Any] = {"skip_rows": (skips and reading.skip_rows) or []}
    if isinstance(source, Path) and not reading.separator and _has_only(wanted[0], source):
        # Then its commas and semicolons are those of sentences.
        changes["separator"] = _NO_SEPARATOR
    return reading.model_copy(update=changes).read_table(source, wanted=wanted, finds_sums=False)


def _has_only(column: str, path: Path) -> bool:
    require_file(path)
    first = next(iter(read_content(path)[:_LONGEST_NAME].splitlines()), b"")
    return name_key(first.decode(errors="replace")).strip('"') == name_key(column)


def is_a_table(path: Path) -> bool:
    """Goes by the name. A .txt file may be either, and counts as text."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix in TABLE_SUFFIXES and suffix not in TEXT_SUFFIXES and not os.path.isdir(path)  # noqa: PTH112


def text_files(root: Path, notes: list[str], others: Collection[Path] = ()) -> list[Path]:
    """Returns the file itself, or the texts under a folder that are not among the `others`."""
    if not os.path.isdir(root):  # noqa: PTH112 - Path's own raises on a name that is too long
        require_file(root)
        return [root]
    found = files_under(root, TEXT_SUFFIXES, "texts", notes)
    about = [file for file in found if file.parent == root and file.stem.lower() in ABOUT_THE_DATA]
    if about:
        notes.append(f"In {root}, these were not read: {listed(file.name for file in about)}.")
    files = [f for f in found if f not in about and not any(map(f.is_relative_to, others))]
    if not files:
        raise InputError(f"{root} holds no texts but those that are tested on. Check data.path.")
    return files


def table_of_texts(files: Sequence[Path], root: Path, piece: Piece, encoding: str | None) -> Table:
    """`root` is the folder that holds the files, or the one file itself."""
    import pandas as pd

    rows = []
    for file in files:
        name = file.name if file == root else file.relative_to(root).as_posix()
        for row in _rows_in(file, piece, encoding):
            rows.append(row | {FILE: name, FOLDER: file.parent.name})
    if not rows:
        raise InputError(f"{root} holds no text. Check the path.")
    return table_of_frame(pd.DataFrame(rows), str(root))


def new_texts(
    source: Any, column: str, piece: Piece | None, reading: Reading
) -> tuple[Table, dict[str, Any]]:
    """Reads texts to predict on. Returns them under `column`, with what tells them apart.

    `source` is a list of texts, a DataFrame or a Path. `piece` is None for a run on a table.
    """
    import pandas as pd

    notes: list[str] = []
    if isinstance(source, list | tuple | pd.Series | np.ndarray):
        if not len(source) or not all(isinstance(text, str) for text in source):
            raise InputError("This run takes texts. Give a list of strings, a table or a path.")
        source = pd.DataFrame({column: list(source)})
    if isinstance(source, Path) and (os.path.isdir(source) or (piece and not is_a_table(source))):  # noqa: PTH112
        files = text_files(source, notes)
        table = table_of_texts(files, source, piece or "file", reading.encoding)
        names = {FILE: table.frame[FILE].to_numpy()}
        if piece not in (None, "file"):
            names[piece] = table.frame.groupby(FILE).cumcount().to_numpy() + 1
        frame = table.frame.drop(columns=column if column != TEXT else [], errors="ignore")
        return replace(table, frame=frame.rename(columns={TEXT: column}), notes=notes), names
    table = table_with_texts(reading, source, [column], skips=True)
    table.require_rows()
    return table, {"row": table.row_numbers}


def _rows_in(file: Path, piece: Piece, encoding: str | None) -> Iterator[dict[str, str]]:
    content = _content_of(file, encoding)
    if piece == "file" and not content.strip():
        # An empty file keeps its place, as a row without a text does.
        yield {TEXT: ""}
    for found in _PIECES[piece].finditer(content):
        if piece != "speech":
            yield {TEXT: found[0]}
            continue
        heading, _, words = found[0].partition("\n")
        speaker, colon, rest = heading.rpartition(":")
        if not (speaker.strip() and colon) or rest.strip():
            line = content.count("\n", 0, found.start()) + 1
            raise InputError(
                f"{file}, line {line}: a speech must begin with a line that holds its speaker and "
                'a colon, such as "ROMEO:". Add that line, remove the empty line above this one, '
                "or change data.one_text_per."
            )
        yield {TEXT: words, SPEAKER: speaker.strip()}


def _content_of(file: Path, encoding: str | None) -> str:
    import chardet

    content = read_content(file)
    try:
        encoding = encoding or chardet.detect(content, max_bytes=len(content) + 1)["encoding"]
        text = content.decode(encoding or "utf-8")
    except UnicodeError as error:
        raise InputError(
            f"{file} cannot be read as text ({error}). Set data.encoding to the file's encoding, "
            "or save it in UTF-8."
        ) from None
    if "\0" in text:
        raise InputError(f"{file} holds binary data. Take it out, or set data.encoding.")
    return _LINE_END.sub("\n", text.removeprefix("\ufeff"))
