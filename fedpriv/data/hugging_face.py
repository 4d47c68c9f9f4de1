"""A Hugging Face data set of table rows, arrays or images, from a folder or from the hub."""

import io
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
from numpy.typing import NDArray

from fedpriv.arrays import Flags, Floats
from fedpriv.data.arrays import are_images, table_of_arrays
from fedpriv.data.dataset import Features
from fedpriv.data.files import is_saved_by_hugging_face, require_shape
from fedpriv.data.images.folders import ImageSource, decode_images
from fedpriv.data.images.named import cache_folder
from fedpriv.data.own_data import OwnData, Sides, paths_in
from fedpriv.data.preprocessing import Preprocessing
from fedpriv.data.tables.cells import name_key
from fedpriv.data.tables.formats import spread
from fedpriv.data.tables.source import TableFeatures, TableSource
from fedpriv.data.tables.table import Table, listed
from fedpriv.errors import InputError
from fedpriv.settings.base import one_of, show

if TYPE_CHECKING:
    import pandas as pd

_log = logging.getLogger("fedpriv")


class HuggingFace(ImageSource, TableSource):
    """A Hugging Face data set, from a folder or the hub. It needs the extra `huggingface`."""

    alternatives = (*TableSource.alternatives, ("path", "repository"))  # type: ignore[assignment]

    label: str = "label"
    features: Features | TableFeatures | None = None  # type: ignore[assignment]
    """For images as for the named sets, and for columns as for a table."""
    repository: str | None = None
    """An id on the hub. Only local folders have been tested."""
    subset: str | None = None
    """The repository's configuration."""
    split: str = "train"
    """The split to train on."""
    test_split: str | None = None
    """The split to test on. By default `test`, or `validation` if the labels of `test` are
    hidden."""

    def may_bring_test_rows(self) -> bool:
        return True

    def read_sides(self) -> Sides:
        if len(paths := paths_in(self.path)) != 1 and not self.repository:
            raise InputError(
                "Set data.path to one data set's folder, or data.repository to its id."
            )
        source = self.repository or paths[0]
        splits = self._splits(source)
        training = self._table(source, splits, self.split, "split")
        test = self.read(paths_in(self.test_path), test=True)
        is_split_here = test or "test_share" in self.model_fields_set
        name = self.test_split or (None if is_split_here else self._usual_test(splits, training))
        return Sides(
            [training], [self._table(source, splits, name, "test_split")] if name else test
        )

    def read(self, paths: Sequence[Path], *, test: bool) -> list[Table]:
        tables = []
        for path in paths:
            splits = self._splits(path)
            name = (self.test_split or "test") if test and len(splits) > 1 else self.split
            tables.append(self._table(path, splits, name, "test_split" if test else "split"))
        return tables

    def require_declared(self) -> None:
        if self.size:
            OwnData.require_declared(self)
            self.require_declared_images()
        else:
            super().require_declared()

    def inputs_of(
        self, tables: Sequence[Table], training: Flags | None
    ) -> tuple[Floats, Preprocessing]:
        tensor = tables[0].tensor if tables else None
        has_images = tensor is not None if tables else self.size
        if has_images and self.features in get_args(TableFeatures):
            raise InputError(
                f'data.features = "{self.features}" is for the columns of a table, and these rows '
                "are images or arrays. Remove it."
            )
        if tensor is not None and not are_images(tensor):
            return self.tensor_inputs(tables, None)
        if has_images:
            return self.image_inputs(tables)
        self.refuse_edge_features()
        return super().inputs_of(tables, training)

    def _splits(self, source: str | Path) -> dict[str, Any]:
        try:
            import datasets
        except ImportError:
            raise InputError(
                'data.name = "huggingface" needs the package datasets. Install the project with '
                'its extra, as in pip install "PATH[huggingface]".'
            ) from None
        # The library would report each load to its makers, also of local files.
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
        cache = cache_folder("huggingface")
        if isinstance(source, str):
            _log.warning("Fetching %s from the Hugging Face hub into %s.", source, cache)
        elif not source.is_dir():
            raise InputError(f"{source} is not a folder. Set data.path to a data set's folder.")
        try:
            if isinstance(source, Path) and is_saved_by_hugging_face(source):
                loaded = datasets.load_from_disk(str(source))
            else:
                loaded = datasets.load_dataset(str(source), self.subset, cache_dir=str(cache))
        # The library has many errors of its own, and passes on those of others.
        except Exception as error:
            raise InputError(
                f"{source} cannot be loaded as a Hugging Face data set: {error!r}. Check "
                "data.path or data.repository, and data.subset."
            ) from error
        return dict(loaded) if isinstance(loaded, dict) else {self.split: loaded}

    def _usual_test(self, splits: dict[str, Any], training: Table) -> str | None:
        """Benchmarks hide the labels of their test split, and write -1 in their place."""

        def is_hidden(name: str) -> bool:
            rows = splits[name].data
            labels = [n for n in rows.column_names if name_key(n) == name_key(self.label)]
            return bool(labels) and set(rows[labels[0]].unique().to_pylist()) <= {-1, None}

        names = [name for name in ("test", "validation") if name in splits and name != self.split]
        if "test" not in names:
            return None
        usable = next((name for name in names if not is_hidden(name)), None)
        if usable != "test":
            instead = "the split validation is" if usable else "a share of the training rows is"
            training.notes.append(f"The labels of the split test are hidden, so {instead} scored.")
        return usable

    def _table(self, source: str | Path, splits: dict[str, Any], name: str, key: str) -> Table:
        """Takes each column as its feature declares it."""
        import datasets

        if name not in splits:
            raise InputError(
                f"{source} has no split {show(name)}. Set data.{key} to {one_of(splits)}."
            )
        split, origin = splits[name], f"{source} ({name})"
        require_shape(origin, rows=len(split), columns=len(split.features))
        kept = set(map(name_key, self._kept))
        used = {
            name: own
            for name, own in split.features.items()
            if self.column(name).type != "ignore" or name_key(name) in kept
        }
        images = [column for column, own in used.items() if isinstance(own, datasets.Image)]
        # A run that was admitted without its arrays and its classes' order goes on without them.
        declares = not self.splitter.is_admitted
        whole = images[0] if images else self._whole_array(split, list(used)) if declares else None
        # Images, sound and video are stored as bytes and a path, which are no inputs.
        left = [n for n, own in used.items() if hasattr(own, "decode") and n != whole]
        frame = _frame_of(split, [n for n in used if n not in (whole, *left)])
        classes = {n: own.names for n, own in used.items() if isinstance(own, datasets.ClassLabel)}
        for column, names in classes.items():
            # -1 has no name, and so counts as missing.
            frame[column] = frame[column].map(dict(enumerate(names)))
        frame = spread(frame, origin) if declares and not whole else frame
        frame[[column for column in split.features if column not in used]] = None
        table = self.read_table(frame, skips=key == "split", finds_sums=False)
        table.origin, table.categories = origin, classes if declares else {}
        if whole and len(table):
            table.tensor = self._tensor(split, whole, table, are_files=bool(images))
            left += [cells.name for cells in self._unstated(table)]
        if left:
            beside = f"Beside {show(whole)}, the" if whole else "The"
            table.notes.append(f"{beside} columns {listed(left)} were left out.")
        return table

    def _tensor(self, split: Any, column: str, table: Table, *, are_files: bool) -> NDArray[Any]:
        if not are_files:
            return _arrays_of(split, column, table.origin)[table.row_numbers - 1]
        stored = split.with_format("arrow")[:][column].to_pylist()
        files = [(f"{table.origin}, row {n}", _file_of(stored[n - 1])) for n in table.row_numbers]
        return decode_images(files, self.sides, self.colour)

    def _whole_array(self, split: Any, used: list[str]) -> str | None:
        """Returns the column of arrays that is the model's input as it stands, if there is one."""
        roles = {name_key(name) for name in self.roles() if name}
        inputs = [n for n in used if name_key(n) not in roles and self.column(n).type != "ignore"]
        axes = {column: _axes_and_type(split, column)[0] for column in inputs}
        arrays = [column for column in inputs if axes[column]]
        if len(arrays) != 1 or any(column.type != "ignore" for column in self._stated().values()):
            return None
        return arrays[0] if inputs == arrays or axes[arrays[0]] > 1 else None


def _frame_of(split: Any, names: list[str]) -> "pd.DataFrame":
    """The library's own conversion gives its arrays a type that pandas cannot work with."""
    import pyarrow

    rows = split.with_format("arrow")[:].select(names)
    plain = [(own.name, getattr(own.type, "storage_type", own.type)) for own in rows.schema]
    frame = rows.cast(pyarrow.schema(plain)).to_pandas(integer_object_nulls=True)
    return frame.reindex(range(len(split)))


def _axes_and_type(split: Any, column: str) -> tuple[int, Any]:
    """For a column of anything but arrays or sequences of numbers, the axes are 0."""
    from pyarrow import types

    kind = split.data.schema.field(column).type
    kind, axes = getattr(kind, "storage_type", kind), 0
    while hasattr(kind, "value_type"):
        kind, axes = kind.value_type, axes + 1
    is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
    return (axes, kind.to_pandas_dtype()) if is_number else (0, None)


def _arrays_of(split: Any, column: str, origin: str) -> NDArray[Any]:
    values = split.with_format("numpy", columns=[column])[:][column]
    if values.dtype == object:
        row = next((n for n, own in enumerate(values) if np.shape(own) != np.shape(values[0])), 0)
        raise InputError(
            f"{origin}, row {row + 1}: the column {show(column)} has another shape here than in "
            "other rows. Pad or cut its rows to one shape."
        )
    # The library widens bytes, by which images are known.
    if _axes_and_type(split, column)[1] == np.uint8 and values.dtype.kind in "iu":
        values = values.astype(np.uint8)
    tensor = table_of_arrays(origin, {"inputs": values}).tensor
    assert tensor is not None
    return tensor


def _file_of(image: dict[str, Any] | None) -> Path | io.BytesIO:
    stored = image or {}
    if stored.get("path") and not stored.get("bytes"):
        return Path(stored["path"])
    return io.BytesIO(stored.get("bytes") or b"")
