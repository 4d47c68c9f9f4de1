"""A user's images as a data set: a folder for each class, perhaps inside one for each site."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Annotated, Any

import numpy as np
from pydantic import Field

from fedpriv.arrays import Flags, Floats, Octets
from fedpriv.data.arrays import LABEL, TensorSource, table_of_arrays
from fedpriv.data.files import IMAGE_SUFFIXES, require_numbers
from fedpriv.data.folders import files_under, folder_for, folders_of_tests
from fedpriv.data.own_data import Roles, Sides, paths_in
from fedpriv.data.preprocessing import Preprocessing
from fedpriv.data.roles import are_few, site_names
from fedpriv.data.tables.table import Table
from fedpriv.errors import InputError

# Pillow reads some other formats by starting programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "F")

_Side = Annotated[int, Field(ge=1, le=4096)]


def image_files(folder: Path, notes: list[str]) -> list[Path]:
    """Returns the images under a folder, in an order that is the same on every system."""
    if not os.path.isdir(folder):  # noqa: PTH112 - Path's own raises on a name that is too long
        raise InputError(f"{folder} is not a folder. Give one with a folder for each class.")
    return files_under(folder, IMAGE_SUFFIXES, "images", notes)


def decode_images(
    sources: Sequence[tuple[str, Path | IO[bytes]]], size: Sequence[int] | None, colour: bool | None
) -> Octets:
    """Returns [n, channels, height, width] for pairs of a name and a file.

    Without a `size` the images must agree in theirs, and without `colour` any one decides for it.
    """
    decoded: list[Octets] = []
    for name, source in sources:
        decoded.append(pixels := _decode(name, source, size, colour))
        require_numbers(len(sources) * pixels.size, "Lower data.size.")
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


class ImageSource(TensorSource):
    size: _Side | Annotated[list[_Side], Field(min_length=2, max_length=2)] | None = None
    """The side, or the height and width, to stretch each image to. By default all must have one
    size."""
    colour: bool | None = None
    """Whether images have three channels or one. By default any colour image decides."""

    @property
    def sides(self) -> list[int] | None:
        return [self.size] * 2 if isinstance(self.size, int) else self.size

    def require_declared_images(self) -> None:
        if not self.size or self.colour is None:
            raise InputError(
                "data.size or data.colour is missing, so the sites' images could differ in shape. "
                "Set both, such as size = [64, 64] and colour = true."
            )

    def image_inputs(self, tables: Sequence[Table]) -> tuple[Floats, Preprocessing]:
        if not tables:
            shape = [3 if self.colour else 1, *(self.sides or ())]
            return self.pictured(np.zeros((0, *shape), dtype=np.uint8))
        tensors = [table.tensor for table in tables if table.tensor is not None]
        channels = max(tensor.shape[1] for tensor in tensors)
        for table, tensor in zip(tables, tensors, strict=True):
            if tensor.shape[2:] != tensors[0].shape[2:]:
                raise InputError(f"The images of {table.origin} differ in size. Set data.size.")
            table.tensor = np.broadcast_to(tensor, (len(tensor), channels, *tensor.shape[2:]))
        if channels > 1 and self.colour is None and self.splitter.estimates:
            coloured = sum(int((t != t[:, :1]).any(axis=(1, 2, 3)).sum()) for t in tensors)
            if are_few(coloured, sum(map(len, tensors))) or not coloured:
                raise InputError(
                    f"Only {coloured} of the images have colours, and in a run with noise so few "
                    "may not decide the model's shape. Set data.colour to true or false."
                )
        return self.tensor_inputs(tables, None)


class ImageFolder(ImageSource):
    """Your own images, as CLASS/image.png or SITE/CLASS/image.png."""

    def roles(self) -> Roles:
        return Roles(LABEL, None, None)

    def read_sides(self) -> Sides:
        training, test = super().read_sides()
        within = folders_of_tests(paths_in(self.path))
        return Sides(training, test or self.read(within, test=True))

    def read(self, paths: Sequence[Path], *, test: bool) -> list[Table]:
        tables = []
        for path, site in zip(paths, site_names(paths), strict=True):
            notes: list[str] = []
            folder = folder_for(path, notes, test=test)
            others = [] if test else paths_in(self.test_path)
            files = image_files(folder, notes)
            files = [file for file in files if not any(map(file.is_relative_to, others))]
            for name, found in _by_site(folder, files).items():
                own = self.splitter.images_in_order(found)
                images = decode_images([(str(f), f) for f in own], self.sides, self.colour)
                labels = [file.parent.name for file in own]
                table = table_of_arrays(str(folder / name), {"inputs": images, LABEL: labels})
                table.site = name or (site if len(paths) > 1 else "")
                table.notes += notes
                tables.append(table)
        return tables

    def require_declared(self) -> None:
        super().require_declared()
        self.require_declared_images()

    def inputs_of(
        self, tables: Sequence[Table], training: Flags | None
    ) -> tuple[Floats, Preprocessing]:
        return self.image_inputs(tables)


def _by_site(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    if not files:
        raise InputError(f"All images in {folder} are also in data.test_path. Keep the two apart.")
    sites: dict[str, list[Path]] = {}
    depth = len(files[0].relative_to(folder).parts)
    for file in files:
        parts = file.relative_to(folder).parts
        if len(parts) != depth or depth not in (2, 3):
            raise InputError(
                f"{file} does not lie as the images of {folder} must: all as CLASS/image, or all "
                "as SITE/CLASS/image. Move it, or change data.path."
            )
        sites.setdefault(parts[0] if depth == 3 else "", []).append(file)
    return sites
