"""Reads and writes the idx files in which MNIST and Fashion-MNIST are published."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedpriv.data.limits import read_content
from fedpriv.errors import InputError

_UNSIGNED_BYTES = b"\x00\x00\x08"


def find(folder: Path, name: str) -> Path:
    """Returns the file `name` under any spelling that the usual mirrors and unpackers give it."""
    if not folder.is_dir():
        raise InputError(
            f'data.path = "{folder}" is not a folder. Set it to the folder that holds {name}.gz.'
        )
    # torchvision keeps the files in a folder named raw.
    for place in (folder, folder / "raw"):
        for spelling in (name, name.replace("-idx", ".idx")):
            for path in (place / f"{spelling}.gz", place / spelling):
                if path.is_file():
                    return path
    raise InputError(
        f'data.path = "{folder}" holds neither {name}.gz nor {name}. '
        "Set it to the folder with the four idx files."
    )


def parse(content: bytes, *, dimensions: int, path: Path) -> NDArray[np.uint8]:
    header = 4 + 4 * dimensions
    if len(content) < header or content[:4] != _UNSIGNED_BYTES + bytes([dimensions]):
        raise InputError(
            f"{path} is not an idx file of {'labels' if dimensions == 1 else 'images'}. "
            "Fetch it again; if it is compressed, its name must end in .gz."
        )
    shape = np.frombuffer(content, dtype=">u4", count=dimensions, offset=4).tolist()
    if len(content) - header != math.prod(shape) or 0 in shape:
        raise InputError(
            f"{path} declares the shape {shape} and holds {len(content) - header} values. "
            "It is damaged or empty; fetch it again."
        )
    return np.frombuffer(content, dtype=np.uint8, offset=header).reshape(shape)


def encode(values: NDArray[np.uint8]) -> bytes:
    """Inverts `parse`."""
    shape = np.array(values.shape, dtype=">u4")
    return _UNSIGNED_BYTES + bytes([values.ndim]) + shape.tobytes() + values.tobytes()


def read(folder: Path, name: str) -> NDArray[np.uint8]:
    path = find(folder, name)
    return parse(read_content(path), dimensions=3 if "images" in name else 1, path=path)
