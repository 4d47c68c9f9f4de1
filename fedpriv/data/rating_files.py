"""Reads user, item and rating from files laid out as MovieLens's and MovieTweetings's are."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedpriv.arrays import Doubles, Indices
from fedpriv.data.tables import read_rows
from fedpriv.errors import InputError
from fedpriv.settings.validation import one_of, show

_USUAL_FILES = ("ratings.csv", "ratings.dat", "u.data")
# How the columns' names may begin, once they are in lower case and bare of other marks.
_NAMES = {
    "user": ("user", "uid", "customer", "client", "member", "reviewer"),
    "item": ("item", "iid", "movie", "film", "product", "book", "isbn", "asin", "business"),
    "rating": ("rating", "score", "stars", "overall"),
}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_WHOLE_NUMBER = re.compile(r"0*(\d{1,30})(?:[.,]0+)?")
_LARGEST_RATING = 1e6
_LAYOUT = "Each row must hold a user, an item and a rating."

_Row = tuple[int, list[str]]


def read_ratings(
    path: Path, encoding: str | None
) -> tuple[Indices, Indices, Doubles, tuple[str, ...]]:
    """Returns users, items and ratings, sorted, and warnings. Both are numbered by ascending id."""
    path = _file_in(path) if path.is_dir() else path
    rows, columns, titles = _body(path, read_rows(path, encoding))
    for number, cells in rows:
        for role, column in zip(_NAMES, columns, strict=True):
            if column >= len(cells) or not cells[column]:
                raise InputError(f"{path}, row {number}: the {role} is missing. {_LAYOUT}")
    users, items = (_numbered([cells[column] for _, cells in rows]) for column in columns[:2])
    ratings = _ratings(path, rows, columns[2])
    order = np.lexsort((items, users))
    repeats = np.flatnonzero((np.diff(users[order]) == 0) & (np.diff(items[order]) == 0))
    if len(repeats):
        first, second = (rows[place][0] for place in order[repeats[0] : repeats[0] + 2])
        raise InputError(
            f"{path}, rows {first} and {second}: one user rates one item twice, and it is not "
            "clear which counts. Keep one rating for each user and item."
        )
    warnings = [
        "The items, and the number of users, were read from the ratings. They count as public, and "
        "no guarantee covers them: an item that one user alone rated shows that user's interest."
    ]
    if titles:
        warnings.append(f"{path} was read from row {rows[0][0]}. Above it is {show(titles)}.")
    return users[order], items[order], ratings[order], tuple(warnings)


def _file_in(folder: Path) -> Path:
    for name in _USUAL_FILES:
        if (folder / name).is_file():
            return folder / name
    raise InputError(
        f"{folder} holds no {one_of(_USUAL_FILES)}. Set data.path to the file of ratings itself."
    )


def _body(path: Path, rows: list[_Row]) -> tuple[list[_Row], list[int], list[str]]:
    """Returns the rows of ratings, the three columns' places, and any titles that came first."""
    start = next((i for i, (_, cells) in enumerate(rows) if _is_table_row(cells)), len(rows))
    titles = [" ".join(filter(None, cells)) for _, cells in rows[:start]]
    rows = rows[start:]
    if not rows:
        raise InputError(f"{path} has no row of three columns. {_LAYOUT}")
    number, first = rows[0]
    # The separator "::" reads as two with an empty column between them.
    columns = sorted({place for _, cells in rows for place, cell in enumerate(cells) if cell})[:3]
    if not any(map(_NUMBER.fullmatch, first)):
        columns, rows = _named_columns(path, number, first), rows[1:]
    if not rows:
        raise InputError(f"{path} has a header and no ratings. {_LAYOUT}")
    usual = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    for number, cells in rows:
        if any(cells[max(usual, len(first)) :]):
            raise InputError(
                f"{path}, row {number}: it has more columns than the other rows. Put a value that "
                "holds the separator, such as a decimal comma, in quotes."
            )
    return rows, columns, titles


def _is_table_row(cells: list[str]) -> bool:
    filled = list(filter(None, cells))
    # A short row of numbers is a damaged rating, which must not pass for a title.
    return len(filled) >= 3 or (len(filled) == 2 and all(map(_NUMBER.fullmatch, filled)))


def _named_columns(path: Path, number: int, header: list[str]) -> list[int]:
    names = [re.sub("[^a-z]", "", cell.partition(":")[0].lower()) for cell in header]
    columns = []
    for role, beginnings in _NAMES.items():
        exact = [p for p, name in enumerate(names) if name.removesuffix("id") in beginnings]
        found = exact or [p for p, name in enumerate(names) if name.startswith(beginnings)]
        if len(found) != 1:
            raise InputError(
                f"{path}, row {number}: the header {show(header)} has {len(found)} columns that "
                f'could be the {role}. Name one column "{role}", and no other like it.'
            )
        columns += found
    return columns


def _numbered(ids: Sequence[str]) -> Indices:
    """Ids that are all whole numbers compare as numbers, so 007, 7 and 7.0 are one."""
    distinct = set(ids)
    numbers = {id: int(match[1]) for id in distinct if (match := _WHOLE_NUMBER.fullmatch(id))}
    keys: Mapping[str, Any] = (
        numbers if len(numbers) == len(distinct) else {id: id for id in distinct}
    )
    ranks = {key: rank for rank, key in enumerate(sorted(set(keys.values())))}
    return np.array([ranks[keys[id]] for id in ids], dtype=np.int64)


def _ratings(path: Path, rows: list[_Row], column: int) -> Doubles:
    """A rating is never in the thousands, so a comma in one is a decimal comma."""
    values = {}
    for number, cells in rows:
        if (text := cells[column]) not in values:
            values[text] = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan
            if not abs(values[text]) <= _LARGEST_RATING:
                raise InputError(
                    f"{path}, row {number}: the rating {show(text)} is not a number of ordinary "
                    "size. Correct it, or remove the row. Without a header, the columns are read "
                    "as user, item, rating."
                )
    return np.array([values[cells[column]] for _, cells in rows])
