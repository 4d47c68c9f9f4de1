"""A user's folder of images or texts: the files under it, and its folders `train` and `test`."""

import os
from collections.abc import Collection
from pathlib import Path

from fedpriv.data.files import DEEPEST_FOLDER, MOST_FILES
from fedpriv.data.tables.cells import natural_order
from fedpriv.data.tables.table import listed
from fedpriv.errors import InputError

_TRAIN, _TEST = ("train", "training"), ("test", "testing", "val", "valid", "validation")


def files_under(folder: Path, suffixes: Collection[str], what: str, notes: list[str]) -> list[Path]:
    """Returns those of one kind, such as "images", in an order that is the same on every system."""
    wanted, others = list[Path](), list[Path]()
    for place, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        if len(Path(place).relative_to(folder).parts) > DEEPEST_FOLDER:
            raise InputError(
                f"{place} lies more than {DEEPEST_FOLDER} folders deep, the limit. Flatten "
                "the folders, or remove a link that leads in a circle."
            )
        for path in (Path(place, name) for name in files if not name.startswith(".")):
            (wanted if path.suffix.lower() in suffixes else others).append(path)
        if len(wanted) + len(others) > MOST_FILES:
            raise InputError(f"{folder} holds over {MOST_FILES:,} files, the limit.")
    if not wanted:
        raise InputError(f"{folder} holds no file that ends in {listed(suffixes)}.")
    if others:
        names = sorted(str(path.relative_to(folder)) for path in others)
        notes.append(f"In {folder}, these are not {what} and were not read: {listed(names, 3)}.")
    return sorted(wanted, key=lambda path: [natural_order(part.lower()) for part in path.parts])


def folder_for(path: Path, notes: list[str], *, test: bool) -> Path:
    """Returns the side that is asked for, where the folder has sides, or else the folder."""
    if not (training := _side_in(path, _TRAIN)):
        return path
    notes += [] if test else [f"In {path}, only {training.name} is trained on."]
    return (_side_in(path, _TEST) or path) if test else training


def folders_of_tests(paths: Collection[Path]) -> list[Path]:
    """Returns the test side of each of those folders that has both sides."""
    return list(filter(None, (_side_in(path, _TEST) for path in paths if _side_in(path, _TRAIN))))


def _side_in(folder: Path, names: Collection[str]) -> Path | None:
    found = {path.name.lower(): path for path in folder.glob("*/") if path.is_dir()}
    return next((found[name] for name in names if name in found), None)
