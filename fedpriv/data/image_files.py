"""Finds image files in folders, and decodes them to arrays of one shape."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from fedpriv.arrays import Octets
from fedpriv.data import limits
from fedpriv.data.kinds import IMAGE_SUFFIXES
from fedpriv.data.spellings import natural_order
from fedpriv.data.tables import listed
from fedpriv.errors import InputError

# Pillow reads some other formats by starting programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "F")


def image_files(folder: Path, notes: list[str]) -> list[Path]:
    """Returns the images under a folder, in an order that is the same on every system."""
    if not os.path.isdir(folder):  # noqa: PTH112 - Path's own raises on a name that is too long
        raise InputError(f"{folder} is not a folder. Give one with a folder for each class.")
    images, others = list[Path](), list[Path]()
    for place, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        if len(Path(place).relative_to(folder).parts) > limits.DEEPEST_FOLDER:
            raise InputError(
                f"{place} lies more than {limits.DEEPEST_FOLDER} folders deep, the limit. Flatten "
                "the folders, or remove a link that leads in a circle."
            )
        for path in (Path(place, name) for name in files if not name.startswith(".")):
            (images if path.suffix.lower() in IMAGE_SUFFIXES else others).append(path)
        if len(images) + len(others) > limits.MOST_FILES:
            raise InputError(f"{folder} holds over {limits.MOST_FILES:,} files, the limit.")
    if not images:
        raise InputError(f"{folder} holds no file that ends in {listed(IMAGE_SUFFIXES)}.")
    if others:
        names = sorted(str(path.relative_to(folder)) for path in others)
        notes.append(f"In {folder}, these are not images and were not read: {listed(names, 3)}.")
    return sorted(images, key=lambda path: [natural_order(part.lower()) for part in path.parts])


def decode_images(
    sources: Sequence[tuple[str, Path | IO[bytes]]], size: Sequence[int] | None, colour: bool | None
) -> Octets:
    """Returns [n, channels, height, width] for pairs of a name and a file.

    Without a `size` the images must agree in theirs, and without `colour` any one decides for it.
    """
    decoded: list[Octets] = []
    for name, source in sources:
        decoded.append(pixels := _decode(name, source, size, colour))
        limits.require_numbers(len(sources) * pixels.size, "Lower data.size.")
        if pixels.shape[1:] != decoded[0].shape[1:]:
            raise InputError(
                f"{name} has {list(pixels.shape[1:])} pixels, and {sources[0][0]} has "
                f"{list(decoded[0].shape[1:])}. Set data.size, such as to [64, 64]."
            )
    shape = max(pixels.shape for pixels in decoded)
    return np.stack([np.broadcast_to(pixels, shape) for pixels in decoded])


def _decode(
    name: str, source: Path | IO[bytes], size: Sequence[int] | None, colour: bool | None
) -> Octets:
    from PIL import Image, ImageOps

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(source, formats=_FORMATS) as opened:
                # Cameras store the pixels unturned, with a note of which way is up.
                image: Any = ImageOps.exif_transpose(opened)
        is_grey = image.mode in _GREY_MODES
        if image.mode.startswith("I"):
            # Pillow would clip sixteen bits to eight, and not scale them.
            image = Image.fromarray((np.asarray(image) // 257).clip(0, 255).astype(np.uint8))
        image = image.convert("RGB" if (not is_grey if colour is None else colour) else "L")
        if size and image.size != (size[1], size[0]):
            image = image.resize((size[1], size[0]), Image.Resampling.BILINEAR)
    # Pillow's decoders raise many kinds of error on damage.
    except Exception as error:
        raise InputError(f"{name} cannot be read as an image ({error}). Replace it.") from error
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
