"""What a `[data]` table means before it is checked: its kind of source, and where its paths lie."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedpriv.paths import user_path

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
_FOLDERS_EXAMINED = 20


def usual_name(table: Mapping[str, Any]) -> str | None:
    """Returns the source that a table without a `name` stands for, if anything in it tells."""
    if "inputs" in table:
        return "arrays"
    path = table.get("path")
    first = path[0] if isinstance(path, list) and path else path
    if isinstance(first, str) and first.lower().endswith(".npz"):
        return "arrays"
    if "frame" in table or "label" in table:
        return "table"
    if isinstance(first, str):
        return kind_at(user_path(first))
    return None if path is None else "table"


def kind_at(path: Path) -> str:
    if path.suffix.lower() in (".npz", ".npy"):
        return "arrays"
    for number, (_, _, files) in zip(range(_FOLDERS_EXAMINED), os.walk(path), strict=False):
        suffixes = {Path(file).suffix.lower() for file in files}
        if ".npz" in suffixes:
            return "arrays"
        # A plot may lie beside tables, and a list of files beside the folders of images.
        if suffixes.intersection(IMAGE_SUFFIXES) and (number or suffixes <= set(IMAGE_SUFFIXES)):
            return "image-folder"
    return "table"


def anchor_paths(table: dict[str, Any], folder: Path) -> None:
    """Makes the paths of an experiment file's `[data]` table relative to its `folder`."""

    def anchored(path: Any) -> Any:
        return str(folder / user_path(path)) if isinstance(path, str) and path else path

    for key in table.keys() & {"path", "test_path"}:
        given = table[key]
        table[key] = list(map(anchored, given)) if isinstance(given, list) else anchored(given)
