"""All that is needed to turn new rows into a model's inputs. It is saved with the model."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, ValidationError

from fedpriv.arrays import Floats
from fedpriv.data.dataset import Features
from fedpriv.data.encoders import Encoder
from fedpriv.data.table_files import Reading
from fedpriv.errors import InputError
from fedpriv.settings.base import Count, Settings
from fedpriv.settings.validation import show

FORMAT = 1
_NORMALISED_LENGTH = 10
_BLOCK_ROWS = 256


class Pictures(Settings):
    """Images of [channels, height, width] bytes, and the features made from them."""

    shape: Annotated[list[Count], Field(min_length=3, max_length=3)]
    features: Features
    downscale: Count = 1

    def inputs(self, images: NDArray[np.uint8]) -> Floats:
        return to_features(_downscaled(images, self.downscale), self.features)


class Preprocessing(Settings):
    format: Literal[1] = 1
    # Some of it was taken from private rows, and no guarantee covers that.
    fitted: bool = False
    label: Encoder | None = None
    # One of the next four says what the inputs are. Columns are in the order of the inputs.
    columns: list[Encoder] | None = None
    pictures: Pictures | None = None
    array_shape: list[Count] | None = None
    items: list[str] | None = None
    reading: Reading | None = None

    def saved(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)

    @classmethod
    def restored(cls, saved: Mapping[str, Any]) -> Self:
        if isinstance(saved, Mapping) and saved.get("format") != FORMAT:
            raise InputError(
                f"The run's preprocessing has format {show(saved.get('format'))}, and this fedpriv "
                f"reads format {FORMAT}. Upgrade fedpriv."
            )
        try:
            return cls.model_validate(saved)
        except ValidationError as error:
            fault = error.errors()[0]
            raise InputError(
                f"The run's preprocessing is damaged at {show(fault['loc'])}: {fault['msg']}. "
                "Restore preprocessing.json as the run wrote it."
            ) from None


def to_features(images: NDArray[Any], features: Features) -> Floats:
    """Returns [n, channels, height, width]. Each is treated alone, so this costs no privacy."""
    shape = images.shape[1:] if images.ndim == 4 else (1, *images.shape[1:])
    pixels = images.reshape(len(images), int(np.prod(shape)))
    rows = np.empty(pixels.shape, dtype=np.float32)
    length = _NORMALISED_LENGTH if features == "normalised" else rows.shape[1] ** 0.5
    # Blocks stay in the cache, and no step makes a second copy of the whole set.
    for start in range(0, len(rows), _BLOCK_ROWS):
        block = rows[start : start + _BLOCK_ROWS]
        block[:] = pixels[start : start + _BLOCK_ROWS]
        if features == "pixels":
            block /= 255
        else:
            block -= block.mean(axis=1, keepdims=True)
            lengths = np.linalg.norm(block, axis=1, keepdims=True)
            block *= length / np.where(lengths > 0, lengths, 1)
    return rows.reshape(len(images), *shape)


def _downscaled(images: NDArray[np.uint8], factor: int) -> NDArray[Any]:
    """Returns the mean of each square of pixels."""
    *others, height, width = images.shape
    if height % factor or width % factor:
        raise InputError(
            f"data.downscale = {factor} does not divide images of {height} x {width} pixels. "
            "Set it to a number that does."
        )
    if factor == 1:
        return images
    squares = images.reshape(*others, height // factor, factor, width // factor, factor)
    return squares.mean(axis=(-3, -1), dtype=np.float32)
