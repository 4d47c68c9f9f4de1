"""The named sets of grey images, and the features made from them."""

import hashlib
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedpriv.arrays import Floats
from fedpriv.data import idx
from fedpriv.data.dataset import DataPath, Dataset, Features
from fedpriv.data.download import cached_folder
from fedpriv.data.pooled import PooledSource
from fedpriv.errors import InputError
from fedpriv.randomness import Randomness

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_CLASSES = 10
_NORMALISED_LENGTH = 10
_BLOCK_ROWS = 256


class IdxImages(PooledSource):
    """A set that is published as four idx files."""

    name: ClassVar[str]
    url: ClassVar[str]
    # SHA-256 of each of FILES, decompressed.
    checksums: ClassVar[tuple[str, ...]]

    path: DataPath | None = None
    features: Features | None = None
    downscale: Annotated[int, Field(ge=1, le=28)] | None = None

    def suited_to(self, features: Features) -> Self:
        return self.model_copy(update={"features": self.features or features})

    def load(self, randomness: Randomness) -> Dataset:
        folder = Path(self.path) if self.path else None
        return self.thinned(self.read(folder, self.features or "pixels"), randomness)

    def usual_folder(self) -> Path:
        return cached_folder(self.name, self.url, dict(zip(FILES, self.checksums, strict=True)))

    def read(self, folder: Path | None, features: Features) -> Dataset:
        source = folder or self.usual_folder()
        paths = [idx.find(source, file) for file in FILES]
        contents = [idx.read_content(path) for path in paths]
        digests = tuple(hashlib.sha256(content).hexdigest() for content in contents)
        if digests != self.checksums and folder is None:
            raise InputError(
                f"The copy of {self.name} in {source} fails its checksum. "
                "Delete the download, or reinstall fedpriv if the set came with it."
            )
        train_images, train_labels = _read_pair(paths[:2], contents[:2])
        test_images, test_labels = _read_pair(paths[2:], contents[2:])
        if train_images.shape[1:] != test_images.shape[1:]:
            raise InputError(
                f"{paths[0]} and {paths[2]} hold images of different sizes. Use files of one set."
            )
        differs = (
            f'The files in data.path = "{source}" are not the published {self.name}: '
            "their checksums differ. The results describe these files."
        )
        images = np.concatenate([train_images, test_images])
        return Dataset(
            inputs=to_features(_downscaled(images, self.downscale or 1), features),
            labels=np.concatenate([train_labels, test_labels]).astype(np.int64),
            train_count=len(train_labels),
            classes=_CLASSES,
            sha256=hashlib.sha256("".join(digests).encode()).hexdigest(),
            warnings=() if digests == self.checksums else (differs,),
        )


class FashionMnist(IdxImages):
    """70,000 images of clothes in 10 classes (Xiao, Rasul and Vollgraf, 2017). Downloaded."""

    name = "fashion-mnist"
    url = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
    checksums = (
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    )


class FashionMnist12k(IdxImages):
    """The first 1,000 training and 200 test images of each Fashion-MNIST class. Included."""

    name = "fashion-mnist-12k"
    checksums = (
        "d33512cfdc636a0d8972818e6659995be209a88891df7fa2109d7895922c8985",
        "620cb8e3b9348037c5ff9a07b02d773ab165330e072dfd19e0d21c59f8042dcf",
        "15a92dd1e9b16ea361928086e77df4dfa890c255c00b5a8c8162c1040ce8eef1",
        "234596aeb6eb48133ec99a62541f90bc0728c9559a681f1e0638037462458f2c",
    )

    def usual_folder(self) -> Path:
        return Path(__file__).with_name(self.name)


class Mnist(IdxImages):
    """70,000 handwritten digits (LeCun, Cortes and Burges). Downloaded."""

    name = "mnist"
    url = "https://ossci-datasets.s3.amazonaws.com/mnist/"
    checksums = (
        "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
        "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    )


def to_features(images: NDArray[Any], features: Features) -> Floats:
    """Returns [n, 1, height, width]. Each image is treated alone, so this costs no privacy."""
    pixels = images.reshape(len(images), -1)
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
    return rows.reshape(len(images), 1, *images.shape[1:])


def _downscaled(images: NDArray[np.uint8], factor: int) -> NDArray[Any]:
    """Returns the mean of each square of pixels."""
    count, height, width = images.shape
    if height % factor or width % factor:
        raise InputError(
            f"data.downscale = {factor} does not divide images of {height} x {width} pixels. "
            "Set it to a number that does."
        )
    squares = images.reshape(count, height // factor, factor, width // factor, factor)
    return images if factor == 1 else squares.mean(axis=(2, 4), dtype=np.float32)


def _read_pair(
    paths: list[Path], contents: list[bytes]
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    images = idx.parse(contents[0], dimensions=3, path=paths[0])
    labels = idx.parse(contents[1], dimensions=1, path=paths[1])
    if len(images) != len(labels):
        raise InputError(
            f"{paths[0]} holds {len(images)} images, but {paths[1]} holds {len(labels)} labels. "
            "Use files of one set."
        )
    if labels.max() >= _CLASSES:
        raise InputError(
            f"{paths[1]} holds the label {labels.max()}, and this set's labels are 0 to "
            f"{_CLASSES - 1}. Check data.name and data.path."
        )
    return images, labels
