"""Cuts the bundled `fashion-mnist-12k` from the full set, and prints its checksums.

Usage: python scripts/cut_fashion_mnist_12k.py FOLDER_WITH_THE_FULL_SET
"""

import gzip
import hashlib
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedpriv.data.images import named
from fedpriv.data.images.named import FILES, FashionMnist12k


def write(name: str, values: NDArray[np.uint8]) -> None:
    content = named.encode(values)
    target = FashionMnist12k().usual_folder() / f"{name}.gz"
    target.write_bytes(gzip.compress(content, mtime=0))
    print(hashlib.sha256(content).hexdigest(), name)


def main(folder: Path) -> None:
    for images_name, labels_name, per_class in ((*FILES[:2], 1000), (*FILES[2:], 200)):
        images, labels = named.read(folder, images_name), named.read(folder, labels_name)
        firsts = [np.flatnonzero(labels == label)[:per_class] for label in np.unique(labels)]
        kept = np.sort(np.concatenate(firsts))
        write(images_name, images[kept])
        write(labels_name, labels[kept])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
