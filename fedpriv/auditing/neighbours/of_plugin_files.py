"""Neighbours for a plugin's data source, made by editing a copy of a file that its options name.

The file's layout is unknown, so an edit changes one number or repeats one line. It counts only if
what the plugin then loads has the shape of a neighbour.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from fedpriv.auditing.neighbours.neighbour import Loader, Neighbour
from fedpriv.data.dataset import Dataset
from fedpriv.experiment.checking import Named
from fedpriv.experiment.schema import Experiment
from fedpriv.paths import user_path

# Writes the changed file to the path that it is given.
_Edit = Callable[[Path], object]
_TEXT = (".csv", ".tsv", ".tab", ".txt", ".data", ".dat", ".json", ".jsonl")
_NUMBER = re.compile(rb"(?<![\w.])\d+(?:\.\d+)?(?![\w.])")
# A file with fewer may hold settings, whose numbers belong to no unit.
_FEWEST_NUMBERS = 50
_NUMBERS_TRIED = 4


def of_plugin_files(experiment: Experiment, load: Loader) -> Iterator[list[Neighbour]]:
    source, grows = experiment.data.plugin, experiment.plan.terms.unit != "record"

    def changed(key: str, given: Path, file: Path, edit: _Edit) -> Experiment | None:
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, given.name)
            if given.is_dir():
                shutil.copytree(given, copy, copy_function=os.symlink)
            target = copy / file.relative_to(given)
            target.unlink(missing_ok=True)
            edit(target)
            moved = type(source).model_validate(source.table() | {key: str(copy)})
            try:
                other = load(data=Named(experiment.data.name, moved))
                rows = other.population.loaded
            # The edit may have broken the file, in a way that the plugin does not expect.
            except Exception:
                return None
        return other if _is_neighbour(experiment.population.loaded, rows, grows=grows) else None

    for key, value in source.table().items():
        if not (isinstance(value, str) and value and os.path.exists(user_path(value))):  # noqa: PTH110
            continue
        given = user_path(value).absolute()
        files = sorted(given.rglob("*")) if given.is_dir() else [given]
        for file in [file for file in files if file.suffix.lower() in (*_TEXT, ".npz")][:2]:
            edits = _edits_of_arrays if file.suffix.lower() == ".npz" else _edits_of_text
            for place, edit in edits(file):
                load_it = partial(changed, key, given, file, edit)
                yield [Neighbour(unit=f"{place} of {file}", change="replace", load=load_it)]


def _edits_of_text(file: Path) -> Iterator[tuple[str, _Edit]]:
    content = file.read_bytes()
    if len(_NUMBER.findall(content[: 2**20])) < _FEWEST_NUMBERS:
        return
    lines = content.splitlines(keepends=True)

    def write(place: int, new: bytes, path: Path) -> None:
        path.write_bytes(b"".join([*lines[:place], new, *lines[place + 1 :]]))

    # The first line may be a header, and the last may lack its line break.
    for place in dict.fromkeys([min(1, len(lines) - 1), max(len(lines) - 2, 0), len(lines) // 2]):
        line = lines[place]
        yield f"a copy of line {place + 1:,}", partial(write, place, 2 * line)
        # A whole number is more likely an id or a label.
        numbers = sorted(_NUMBER.finditer(line), key=lambda found: b"." not in found[0])
        for found in numbers[:_NUMBERS_TRIED]:
            new = line[: found.start()] + b"99" + line[found.start() :]
            yield f"a number in line {place + 1:,}", partial(write, place, new)


def _edits_of_arrays(file: Path) -> Iterator[tuple[str, _Edit]]:
    with np.load(file, allow_pickle=False) as stored:
        arrays = dict(stored)
    name = max(arrays, key=lambda key: arrays[key].size)
    if arrays[name].size < _FEWEST_NUMBERS:
        return
    count = len(arrays[name])

    def repeat(row: int, path: Path) -> None:
        rows = np.insert(np.arange(count), row, row)
        grown = {key: a[rows] if a.shape[:1] == (count,) else a for key, a in arrays.items()}
        np.savez(path, **grown)

    def enlarge(row: int, path: Path) -> None:
        values = arrays[name].copy()
        values.flat[row * values[0].size] = 100 if values.dtype.kind != "f" else 1e3
        np.savez(path, **arrays | {name: values})

    for row in (0, count - 1, count // 2):
        yield f"a copy of row {row + 1:,}", partial(repeat, row)
        yield f"a number in row {row + 1:,}", partial(enlarge, row)


def _is_neighbour(one: Dataset, other: Dataset, *, grows: bool) -> bool:
    """An edit of an id moves a row from one client or person to another, and so changes two."""
    added = len(other.labels) - len(one.labels)
    if added not in (0, grows):
        return False
    for before, after in ((one.owners, other.owners), (one.persons, other.persons)):
        if before is not None and after is not None:
            (ids, counts), (new_ids, new_counts) = (
                np.unique(held, return_counts=True) for held in (before, after)
            )
            if not np.array_equal(ids, new_ids) or np.abs(counts - new_counts).sum() != added:
                return False
    return True
