"""A Hugging Face data set of table rows or of images, from a folder or from the hub."""

import io
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedpriv.arrays import Flags, Floats
from fedpriv.data.files import require_shape
from fedpriv.data.images.folders import ImageSource, decode_images
from fedpriv.data.images.named import cache_folder
from fedpriv.data.own_data import OwnData, Sides, paths_in
from fedpriv.data.preprocessing import Preprocessing
from fedpriv.data.tables.source import TableSource
from fedpriv.data.tables.table import Table, listed
from fedpriv.errors import InputError
from fedpriv.settings.base import one_of, show

_log = logging.getLogger("fedpriv")


class HuggingFace(ImageSource, TableSource):
    """A Hugging Face data set, from a folder or the hub. It needs the extra `huggingface`."""

    alternatives = (*TableSource.alternatives, ("path", "repository"))  # type: ignore[assignment]

    label: str = "label"
    repository: str | None = None
    """An id on the hub. Only local folders have been tested."""
    subset: str | None = None
    """The repository's configuration."""
    split: str = "train"
    """The split to train on. Its rows are images if a column holds any, and else a table."""
    test_split: str | None = None
    """The split to test on. By default `test`, if there is one."""

    def may_bring_test_rows(self) -> bool:
        return True

    def read_sides(self) -> Sides:
        if len(paths := paths_in(self.path)) != 1 and not self.repository:
            raise InputError(
                "Set data.path to one data set's folder, or data.repository to its id."
            )
        source = self.repository or paths[0]
        splits = self._splits(source)
        test = self.read(paths_in(self.test_path), test=True)
        is_split_here = test or "test_share" in self.model_fields_set
        if name := self.test_split or (None if is_split_here or "test" not in splits else "test"):
            test = [self._table(source, splits, name, "test_split")]
        return Sides([self._table(source, splits, self.split, "split")], test)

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
        has_images = tables[0].tensor is not None if tables else self.size
        return self.image_inputs(tables) if has_images else super().inputs_of(tables, training)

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
            markers = ("dataset_dict.json", "state.json")
            if isinstance(source, Path) and any((source / name).exists() for name in markers):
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

    def _table(self, source: str | Path, splits: dict[str, Any], name: str, key: str) -> Table:
        import datasets

        if name not in splits:
            raise InputError(
                f"{source} has no split {show(name)}. Set data.{key} to {one_of(splits)}."
            )
        split, origin = splits[name], f"{source} ({name})"
        require_shape(origin, rows=len(split), columns=len(split.features))
        frame, images = split.to_pandas(), []
        for column, feature in split.features.items():
            if isinstance(feature, datasets.ClassLabel):
                frame[column] = frame[column].map(dict(enumerate(feature.names)))
            elif isinstance(feature, datasets.Image):
                images.append(frame.pop(column))
        table = self.read_table(frame, skips=key == "split")
        table.origin = origin
        if images and len(table):
            files = [
                (f"{origin}, row {row}", _file_of(image)) for row, image in enumerate(images[0], 1)
            ]
            table.tensor = decode_images(files, self.sides, self.colour)
            if others := [*(i.name for i in images[1:]), *(c.name for c in self._unstated(table))]:
                table.notes.append(f"Beside the images, {listed(others)} were left out.")
        return table


def _file_of(image: dict[str, Any] | None) -> Path | io.BytesIO:
    stored = image or {}
    if stored.get("path") and not stored.get("bytes"):
        return Path(stored["path"])
    return io.BytesIO(stored.get("bytes") or b"")
