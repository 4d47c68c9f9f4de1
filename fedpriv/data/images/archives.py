"""CIFAR-10 and EMNIST, which are each published as one archive."""

import gzip
import hashlib
import os
import tarfile
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np

from fedpriv.data.files import LARGEST_FILE, read_content, require_size
from fedpriv.data.images import named
from fedpriv.data.images.named import NamedImages, Shelf, cached_folder, pair_of
from fedpriv.errors import InputError

_CIFAR_SHAPE = (3, 32, 32)
_CIFAR_RECORD = 1 + 3 * 32 * 32
_CIFAR_CLASSES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)
_DIGITS, _CAPITALS = "0123456789", "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
# The other small letters look like their capitals, and share those classes.
_MERGED = f"{_DIGITS}{_CAPITALS}abdefghnqrt"
_EMNIST_CLASSES = {
    "balanced": _MERGED,
    "bymerge": _MERGED,
    "byclass": f"{_DIGITS}{_CAPITALS}{_CAPITALS.lower()}",
    "letters": _CAPITALS,
    "digits": _DIGITS,
    "mnist": _DIGITS,
}


class _Archived(NamedImages):
    """Its `path` is the archive, or a folder with its files."""

    url: ClassVar[str]
    checksum: ClassVar[str]

    def usual_folder(self) -> Path:
        fix = "Set data.path to a copy of that file, or to the folder that it unpacks to."
        folder = cached_folder(self.name, {self.url: self.checksum}, Path.read_bytes, fix)
        return folder / self.url.rpartition("/")[2]


class Cifar10(_Archived):
    """60,000 colour images in 10 classes (Krizhevsky, 2009), in binary files. Downloaded."""

    name = "cifar-10"
    url = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
    checksum = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
    image_shape = _CIFAR_SHAPE

    @property
    def class_names(self) -> tuple[str, ...]:
        return _CIFAR_CLASSES

    def read_shelf(self, source: Path, *, test: bool) -> Shelf:
        names = ["test_batch.bin"] if test else [f"data_batch_{n}.bin" for n in range(1, 6)]
        found = {source.name: read_content(source)} if source.suffix == ".bin" else {}
        found = found or _members(source, names, "cifar-10-batches-bin")
        if not found:
            raise InputError(
                f"{source} holds no {names[0]}. Set data.path to CIFAR-10's binary version: its "
                "archive, or the folder of .bin files. The Python version is never unpickled."
            )
        for name, content in found.items():
            if not content or len(content) % _CIFAR_RECORD:
                raise InputError(
                    f"{name} in {source} holds {len(content):,} bytes, and an image takes "
                    f"{_CIFAR_RECORD:,}. It is damaged; fetch it again."
                )
        content = b"".join(found[name] for name in sorted(found))
        records = np.frombuffer(content, dtype=np.uint8).reshape(-1, _CIFAR_RECORD)
        notes = [f"{source} lacks {name}." for name in names if name not in found]
        return Shelf(
            origin=source,
            images=records[:, 1:].reshape(-1, *_CIFAR_SHAPE),
            labels=records[:, 0],
            digests=(hashlib.sha256(content).hexdigest(),),
            notes=() if source.suffix == ".bin" else tuple(notes),
        )


class Emnist(_Archived):
    """Handwritten digits and letters (Cohen, Afshar, Tapson and van Schaik, 2017). Downloaded."""

    name = "emnist"
    url = "https://biometrics.nist.gov/cs_links/EMNIST/gzip.zip"
    checksum = "fb9bb67e33772a9cc0b895e4ecf36d2cf35be8b709693c3564cea2a019fcda8e"

    subset: Literal["balanced", "byclass", "bymerge", "letters", "digits", "mnist"] = "balanced"
    """Which of the published splits to read."""

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(_EMNIST_CLASSES[self.subset])

    def read_shelf(self, source: Path, *, test: bool) -> Shelf:
        start = f"emnist-{self.subset}-{'test' if test else 'train'}"
        names = [f"{start}-images-idx3-ubyte", f"{start}-labels-idx1-ubyte"]
        if os.path.isfile(source):  # noqa: PTH113 - Path's own raises on a name that is too long
            found = _members(source, [f"{name}.gz" for name in names], "")
            if len(found) < len(names):
                raise InputError(f"{source} lacks {names[0]}.gz or its labels. Check data.path.")
            paths, contents = [source / name for name in found], list(found.values())
        else:
            folder = source / "gzip" if os.path.isdir(source / "gzip") else source  # noqa: PTH112
            paths = [named.find(folder, name) for name in names]
            contents = list(map(read_content, paths))
        shelf = pair_of(paths, contents)
        # The files hold each image mirrored along its diagonal, and count letters from 1.
        labels = shelf.labels.astype(np.int64) - (self.subset == "letters")
        return shelf._replace(images=shelf.images.swapaxes(2, 3), labels=labels)


def _members(source: Path, names: Sequence[str], inner: str) -> dict[str, bytes]:
    """Returns those of the named files that a folder or an archive has. Nothing is unpacked."""
    if not os.path.isfile(source):  # noqa: PTH113
        paths = [folder / name for name in names for folder in (source, source / inner)]
        return {path.name: read_content(path) for path in paths if os.path.isfile(path)}  # noqa: PTH113
    found = {}
    try:
        if zipfile.is_zipfile(source):
            with zipfile.ZipFile(source) as zipped:
                for entry in zipped.infolist():
                    if (name := Path(entry.filename).name) in names:
                        with zipped.open(entry) as packed:
                            file = gzip.open(packed) if name.endswith(".gz") else packed  # noqa: SIM115
                            found[name] = file.read(LARGEST_FILE + 1)
                        require_size(source, len(found[name]))
        else:
            with tarfile.open(source, "r|*") as tar:
                for member in tar:
                    require_size(source, member.offset_data + member.size)
                    if (name := Path(member.name).name) in names and member.isfile():
                        found[name] = tar.extractfile(member).read()  # type: ignore[union-attr]
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile, tarfile.TarError) as error:
        raise InputError(
            f"{source} cannot be read as an archive ({error}). Fetch it again."
        ) from error
    return {name: found[name] for name in names if name in found}
