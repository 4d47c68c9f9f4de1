"""Turns a delimited text file into rows of cells, each with its number for messages."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from fedpriv.data.limits import read_content
from fedpriv.data.raw_rows import RawRows, Row
from fedpriv.data.spellings import is_value
from fedpriv.errors import InputError
from fedpriv.settings.validation import show

_SEPARATORS = "\t;|,"
_LINES_EXAMINED = 100
_QUOTED = re.compile(r'(?<![^\s;,|])"(?:[^"]++|"")*+"')
_EXCELS_HINT = re.compile(r"sep=(.)\s*")
# It stands in for a separator of several characters, which the csv module does not take.
_UNIT_SEPARATOR = "\x1f"
_LAST_LINE = "\x1e"


def read_delimited(path: Path, encoding: str | None, separator: str | None) -> RawRows:
    import chardet

    content = read_content(path)
    encoding = encoding or chardet.detect(content, max_bytes=len(content) + 1)["encoding"]
    if encoding is None:
        raise _not_text(path, "it looks like binary data")
    lines = _lines(path, io.TextIOWrapper(io.BytesIO(content), encoding, newline=""))
    first = list(itertools.islice(lines, _LINES_EXAMINED))
    if first:
        first[0] = first[0].removeprefix("\ufeff")
        if hint := _EXCELS_HINT.fullmatch(first[0]):
            separator, first[0] = separator or hint[1], "\n"
    separator = separator or _separator_of([line for line in first if line.strip()])
    return RawRows(
        origin=str(path),
        rows=_rows(path, itertools.chain(first, lines), separator),
        separator=separator,
        guesses=[
            f"The text is {encoding} (data.encoding).",
            f"Cells are separated by {show(separator)} (data.separator).",
        ],
    )


def _lines(path: Path, text: TextIO) -> Iterator[str]:
    try:
        yield from text
    except UnicodeError as error:
        raise _not_text(path, str(error)) from None


def _not_text(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path} cannot be read as text ({cause}). Set data.encoding to the file's encoding, "
        "or save it as CSV in UTF-8."
    )


def _separator_of(lines: list[str]) -> str:
    # A quoted cell may hold any mark, and run over several lines.
    bare = re.findall(r"[^\r\n]+", _QUOTED.sub("_", "".join(lines)))
    if _agree([line.count("::") for line in lines], least=2):
        return "::"
    found = {mark: sum(mark in line for line in bare) for mark in _SEPARATORS}
    # Titles do not count against a mark, however many they are.
    below = list(itertools.dropwhile(set(_SEPARATORS).isdisjoint, bare))
    likely = [
        mark for mark, count in found.items() if 4 * count > len(below if below[1:] else bare)
    ]
    # A mark that every line has equally often is not there by chance.
    steady = [mark for mark in likely if _agree([line.count(mark) for line in below])] or likely
    if not steady:
        words = [line.split() for line in bare]
        widths = [len(own) if any(map(is_value, own)) else 0 for own in words]
        return " " if _agree(widths, least=2) else ","
    if len(steady) == 1:
        return steady[0]
    # Marks also turn up inside cells. The true one is in the header too, and cuts out clean values.
    return max(steady, key=lambda mark: (found[mark], _share_of_values(below, mark)))


def _share_of_values(lines: list[str], mark: str) -> float:
    cells = [cell for line in lines for cell in line.split(mark)]
    return sum(is_value(cell.strip()) for cell in cells) / len(cells)


def _agree(counts: list[int], least: int = 1) -> bool:
    """Tells whether most lines have one count, which is at least `least`."""
    return any(n >= least and 2 * times > len(counts) for n, times in Counter(counts).items())


def _rows(path: Path, lines: Iterator[str], separator: str) -> Iterator[Row]:
    if separator == " ":
        lines = (line.replace("\t", " ") for line in lines)
    if len(separator) > 1:
        lines = (line.replace(separator, _UNIT_SEPARATOR) for line in lines)
    mark = _UNIT_SEPARATOR if len(separator) > 1 else separator
    # A quote that is never closed swallows this line too, and so gives itself away.
    reader = csv.reader(itertools.chain(lines, [_LAST_LINE]), delimiter=mark, skipinitialspace=True)
    number = 0
    try:
        for number, cells in enumerate(reader, start=1):
            if cells and cells[-1].endswith(_LAST_LINE) and cells != [_LAST_LINE]:
                raise InputError(
                    f"{path}, row {number}, column {len(cells)}: a quote is opened and never "
                    'closed. Close it; a quote inside quotes is written twice, as "".'
                )
            yield number, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise InputError(
            f"{path}, row {number + 1}: {error}. Check it for a quote that is never closed, and "
            "that data.separator and data.encoding suit the file."
        ) from None
