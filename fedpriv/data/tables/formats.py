"""Files that state their own columns and types: Parquet, JSON, ARFF and LIBSVM."""

import codecs
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedpriv.data.files import require_shape, require_size
from fedpriv.data.tables.table import Cells, Table, table_of_frame
from fedpriv.errors import InputError
from fedpriv.settings.base import show

if TYPE_CHECKING:
    import pandas as pd

PARQUET = (".parquet", ".pq")
_TEXT_FORMATS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "JSON"),
    **dict.fromkeys((".libsvm", ".svm", ".svmlight"), "LIBSVM"),
    ".arff": "ARFF",
}
FORMAT_SUFFIXES = tuple(_TEXT_FORMATS)
# How they begin. LIBSVM's own files have no suffix, and JSON Lines is often saved as .txt.
_BEGINNINGS = {
    "JSON": rb'\s*(\[\s*)?\{\s*"',
    "ARFF": rb"(?i)(\s*+%.*+)*+\s*@relation\s",
    "LIBSVM": rb"(\s*+(#.*+|[-+.\d]++(?=\n)))*+\s*[-+.,\de]++([ \t]+(qid|\d+):[-+.\deE]++)++\s",
}
_HEAD_BYTES = 2**16

_PACKED = ".zip .tar .tgz .bz2 .xz .zst .lzma .7z .rar"
_NOT_READ = (
    ".xls .xlsb .ods .numbers .doc .docx .pdf .rtf .xml .html .htm .yaml .yml .toml .sql .ipynb "
    ".pkl .pickle .joblib .pt .safetensors .npy .npz .mat .mtx .h5 .hdf5 .nc .feather .arrow .orc "
    ".avro .tfrecord .db .sqlite .sqlite3 .mdb .accdb .dbf .sav .dta .sas7bdat .xpt .rds .rdata "
    ".rda"
)
# A download that failed leaves a web page under the table's name.
_DOCUMENT = rb"(?i)\s*(<(\?xml|!doctype|html|table)\b|%PDF-|\{\\rtf)"
FORMATS_READ = "Save it as CSV, .xlsx, Parquet, JSON Lines, ARFF or LIBSVM."

_ARFF_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ARFF_VALUE = rf"""{_ARFF_QUOTED}|[^\s,{{}}%'"][^,\t{{}}%]*+"""
_ARFF_VALUES = re.compile(rf"({_ARFF_VALUE})|%.*")
_ARFF_PAIR = re.compile(rf"(\d{{1,9}})\s+({_ARFF_VALUE})")
_ARFF_SPARSE = re.compile(rf"(\{{\s*(?:{_ARFF_PAIR.pattern}[\s,]*)*+\}})\s*(?:%.*)?")
_ARFF_ATTRIBUTE = re.compile(
    rf"(?i)@attribute\s+({_ARFF_QUOTED}|[^\s{{]+)\s*"
    r"(?:\{(.*)\}|(numeric|real|integer)\b|string\b|date\b)"
)


def format_of(path: Path, *, is_delimited: bool) -> str | None:
    """Returns "JSON", "ARFF", "LIBSVM" or None, and refuses a kind of file that is not read."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _PACKED.split():
        raise InputError(f"{path} is a {suffix} archive, a kind that is not read. Unpack it first.")
    head = b"" if is_delimited else _head_of(path)
    if suffix in _NOT_READ.split() or re.match(_DOCUMENT, head):
        kind = f"a {suffix} file" if suffix in _NOT_READ.split() else "a web page or a document"
        raise InputError(f"{path} is {kind}, a kind that is not read as a table. {FORMATS_READ}")
    fitting = (name for name, beginning in _BEGINNINGS.items() if re.match(beginning, head))
    return next(fitting, None) or _TEXT_FORMATS.get(suffix)


def _head_of(path: Path) -> bytes:
    """Returns a file's first characters, as far as they are ASCII in any encoding."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    # Whatever is wrong with the file is reported when it is read.
    with suppress(OSError, EOFError, zlib.error), opener(path, "rb") as file:
        marks = codecs.BOM_UTF8 + codecs.BOM_UTF16
        head = bytes(file.read(_HEAD_BYTES)).replace(b"\0", b"").replace(b"\r", b"\n")
        return head.lstrip(marks) + b"\n"
    return b""


def read_text(format: str, origin: str, lines: Iterator[str], skip_rows: Collection[int]) -> Table:
    """Takes a format that `format_of` has named."""
    reader = {"JSON": _read_json, "ARFF": _read_arff, "LIBSVM": _read_libsvm}[format]
    text = "\n".join(line.rstrip("\r\n") for line in lines).removeprefix("\ufeff")
    table = reader(origin, text, skip_rows)
    table.guesses.append(f"The format is {format}.")
    return table


def read_parquet(path: Path, wanted: Sequence[str], skip_rows: Collection[int]) -> Table:
    """Nested columns are spread only if their parts are `wanted`, as by a model that has them."""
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
    table = table_of_frame(frame, str(path), skip_rows)
    if all(map(table.find, wanted)):
        return table
    return table_of_frame(spread(frame, str(path)), str(path), skip_rows)


def spread(frame: "pd.DataFrame", origin: str) -> "pd.DataFrame":
    """Gives each part of a nested column a column of its own, such as `x_1` or `address_town`.

    Lists that differ in length stay as they are.
    """
    import pandas as pd

    parts = []
    for name, series in frame.items():
        cells = series.dropna().tolist() if series.dtype.kind == "O" else []
        if cells and all(isinstance(cell, dict) for cell in cells):
            inner = _frame_of(cells, origin)
        elif cells and _are_even_lists(cells):
            require_shape(origin, rows=len(cells), columns=len(cells[0]))
            inner = pd.DataFrame(cells, columns=range(1, len(cells[0]) + 1))
        else:
            parts.append(series.to_frame())
            continue
        inner = inner.set_axis(series.dropna().index).reindex(series.index)
        parts.append(spread(inner.add_prefix(f"{name}_"), origin))
    return pd.concat(parts, axis="columns") if parts else frame


def _are_even_lists(cells: list[Any]) -> bool:
    are_lists = all(isinstance(cell, list | np.ndarray) for cell in cells)
    return are_lists and len(set(map(len, cells))) == 1 and len(cells[0]) > 0


def _frame_of(records: Sequence[dict[str, Any]], origin: str) -> "pd.DataFrame":
    import pandas as pd

    names = list(dict.fromkeys(itertools.chain.from_iterable(records)))
    require_shape(origin, rows=len(records), columns=len(names))
    # As objects, whole numbers with gaps keep their last digits.
    return pd.DataFrame(records, columns=names, dtype=object)


def _read_json(origin: str, text: str, skip_rows: Collection[int]) -> Table:
    """Takes an object on each line, a list of objects, or LEAF's layout."""
    try:
        rows = list(_json_values(text))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{origin} is not valid JSON. {error}. Correct it: JSON has no comments, no comma "
            "before a closing bracket, and double quotes only."
        ) from None
    if len(rows) == 1 and isinstance(only := rows[0], list):
        rows = only
    elif len(rows) == 1 and isinstance(only, dict) and "user_data" in only:
        rows = list(_leaf_rows(origin, only))
    elif len(rows) == 1 and isinstance(only, dict) and _holds_a_table(only):
        rows = [None]
    for number, row in enumerate(rows, start=1):
        if number in skip_rows:
            rows[number - 1] = {}
        elif not isinstance(row, dict):
            raise InputError(
                f"{origin}, row {number}: this is not an object with one row's values, so the JSON "
                "is of a kind that is not read. Save an object for each row, as pandas does with "
                'orient="records", or use the layout of LEAF.'
            )
    if not any(rows):
        raise InputError(f"{origin} is empty. Give a file that holds rows.")
    try:
        return table_of_frame(spread(_frame_of(rows, origin), origin), origin, skip_rows)
    except RecursionError:
        raise InputError(f"{origin} is nested too deeply to be a table. Flatten it.") from None


def _json_values(text: str) -> Iterator[Any]:
    decoder, start = json.JSONDecoder(object_pairs_hook=_without_repeats), re.compile(r"\S")
    end = 0
    while found := start.search(text, end):
        value, end = decoder.raw_decode(text, found.start())
        yield value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The decoder would keep a key's last value in silence."""
    if len(found := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"An object has the key {show(max(found, key=keys.count))} twice")
    return found


def _holds_a_table(only: dict[str, Any]) -> bool:
    """Tells an object of whole columns, or one that wraps a list of rows, from a single row."""
    nested = [value for value in only.values() if isinstance(value, list | dict)]
    wraps = any(isinstance(own, list) and own and isinstance(own[0], dict) for own in nested)
    return wraps or len(nested) == len(only) > 1


def _leaf_rows(origin: str, leaf: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """LEAF (Caldas et al., 2018) gives each user a list `x` of inputs and a list `y` of labels."""
    try:
        users, width = leaf["user_data"], 0
        counts = dict(zip(map(str, leaf["users"]), map(int, leaf["num_samples"]), strict=True))
        for user in dict.fromkeys([*counts, *users]):
            own = users.get(user, {})
            if (lengths := set(map(len, own.values())) or {0}) != {counts.get(user)}:
                raise InputError(
                    f"{origin}: num_samples gives the user {show(user)} {counts.get(user, 'no')} "
                    f"rows, and user_data gives {' and '.join(map(str, sorted(lengths)))}. Make "
                    "users, num_samples, x and y agree."
                )
            for x in (x for x in own.get("x", ()) if isinstance(x, list)):
                if len(x) != (width := width or len(x)):
                    raise InputError(
                        f"{origin}: the user {show(user)} has an x of {len(x):,} values, and "
                        f"earlier ones have {width:,}. Give all one length."
                    )
            for values in zip(*own.values(), strict=True):
                yield {"user_id": user, **dict(zip(own, values, strict=True))}
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        raise InputError(
            f"{origin} is not in the layout of LEAF. Give it the lists users and num_samples, of "
            "one length, and under user_data the lists x and y for each user."
        ) from None


def _read_arff(origin: str, text: str, skip_rows: Collection[int]) -> Table:
    """SciPy's reader is no help here: it takes no strings, sparse rows or letters beyond ASCII."""
    import pandas as pd

    stripped = enumerate(map(str.strip, text.split("\n")), start=1)
    lines = ((f"{origin}, line {n}", line) for n, line in stripped if line[:1] not in "%")
    header = itertools.takewhile(lambda pair: not pair[1].lower().startswith("@data"), lines)
    attributes = [_Attribute(*pair) for pair in header if pair[1][:9].lower() != "@relation"]
    rows: list[list[Any]] = []
    for number, (place, line) in enumerate(lines, start=1):
        require_shape(origin, rows=number, columns=len(attributes))
        is_skipped = number in skip_rows
        rows.append([None] * len(attributes) if is_skipped else _arff_row(place, line, attributes))
    if not attributes or not rows:
        raise InputError(f"{origin} has no @attribute, or no row under @data. Give a whole file.")
    frame = pd.DataFrame(rows, columns=[own.name for own in attributes], dtype=object)
    table = table_of_frame(frame, origin, skip_rows)
    named = zip(table.frame.columns, attributes, strict=True)
    table.categories = {name: list(own.categories) for name, own in named if own.categories}
    return table


class _Attribute:
    """A column as an ARFF header declares it."""

    def __init__(self, place: str, line: str) -> None:
        if not (found := _ARFF_ATTRIBUTE.match(line)):
            raise InputError(
                f"{place}: {show(line)} is neither @data nor an ARFF @attribute that is numeric, "
                "nominal, a string or a date. Correct it."
            )
        self.name, self.is_number = _unquoted(found[1]), bool(found[3])
        values = filter(None, _ARFF_VALUES.findall(found[2] or ""))
        self.categories = dict.fromkeys(map(_unquoted, values))

    @property
    def zero(self) -> str:
        """What a sparse row means by leaving this column out."""
        return repr(next(iter(self.categories))) if self.categories else "0" * self.is_number

    def cell(self, place: str, written: str) -> str | float | None:
        if written.strip() == "?":
            return None
        value = _unquoted(written)
        if self.categories and value not in self.categories:
            raise InputError(
                f"{place}: {show(value)} is not among the values that the @attribute "
                f"{show(self.name)} declares. Correct it, or add it there."
            )
        # What is no number stays text, and is refused like such a cell of any other table.
        with suppress(ValueError):
            if self.is_number:
                return int(value) if value.isdecimal() else float(value)
        return value


def _arff_row(place: str, line: str, attributes: list[_Attribute]) -> list[Any]:
    values: list[str] = []
    if sparse := _ARFF_SPARSE.fullmatch(line):
        given = {int(index): value for index, value in _ARFF_PAIR.findall(sparse[1])}
        values = [given.pop(index, own.zero) for index, own in enumerate(attributes)]
        values += given.values()
    elif not line.startswith("{"):
        values = list(filter(None, _ARFF_VALUES.findall(line)))
    if len(values) != len(attributes):
        raise InputError(
            f"{place}: this is no ARFF row with a value for each of the {len(attributes)} "
            "attributes. Write ? for a missing value, quote one that holds a comma, and remove "
            "any weight."
        )
    return [own.cell(place, value) for own, value in zip(attributes, values, strict=True)]


def _unquoted(value: str) -> str:
    if not value.startswith(("'", '"')):
        return value.strip()
    return re.sub(r"\\(.)", lambda escape: " " if escape[1] in "nrt" else escape[1], value[1:-1])


class _SparseTable(Table):
    """A feature that is 0 in every row is not in the file, and is found all the same."""

    def find(self, name: str) -> Cells | None:
        import pandas as pd

        if (cells := super().find(name)) or not re.fullmatch(r"x_\d+", name):
            return cells
        return Cells(pd.Series(np.zeros(len(self)), name=name))


def _read_libsvm(origin: str, text: str, skip_rows: Collection[int]) -> Table:
    """The feature with the index 7 is the column `x_7`, whether indices start at 0 or at 1."""
    import pandas as pd
    from sklearn.datasets import load_svmlight_file

    file = io.BytesIO(text.encode(errors="replace"))
    try:
        inputs, labels, queries = load_svmlight_file(file, zero_based=True, query_id=True)
    except (ValueError, OverflowError, IndexError) as error:
        line = file.getvalue().count(b"\n", 0, max(file.tell() - 1, 0)) + 1
        raise InputError(
            f"{origin}, line {line}: this is no LIBSVM row ({error}). Write one label, and then "
            "index:value with rising indices, as in 1 3:0.5 7:2."
        ) from None
    first = int(0 not in inputs.indices)
    require_shape(origin, rows=len(labels), columns=inputs.shape[1] - first + 1)
    names = [f"x_{index}" for index in range(first, inputs.shape[1])]
    frame = pd.DataFrame(inputs[:, first:].toarray(), columns=names)
    if len(queries) == len(labels):
        frame.insert(0, "query_id", queries)
    frame.insert(0, "label", labels)
    return _SparseTable(origin=origin, frame=table_of_frame(frame, origin, skip_rows).frame)
