"""Trains a LeNet on CIFAR-10 in fedpriv and in pfl, with the same settings, and compares accuracy.

There are 1,000 clients of 50 images, and 50 in a round.
"""

import argparse
from pathlib import Path

import any_model
import classes
import numpy as np
import on_pfl
import torch
from PIL import Image
from torch import Tensor
from workload import Recipe, accuracy

import fedpriv
from fedpriv.watcher import quietly

CLIENTS = 1000
RECIPE = Recipe(
    rounds=150, cohort=50, batch_size=10, learning_rate=0.1, clip_norm=0.5, noise_multiplier=0.1
)


def read(folder: Path) -> list[Tensor]:
    """Takes a folder of images for each class. Pixels go from -1 to 1."""
    names = sorted(path.name for path in folder.iterdir())
    files = sorted(folder.glob("*/*"))
    images = torch.from_numpy(np.stack([np.asarray(Image.open(file)) for file in files]))
    labels = torch.tensor([names.index(file.parent.name) for file in files])
    return [images.permute(0, 3, 1, 2).contiguous() / 127.5 - 1, labels]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds train/ and test/")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    train, test = read(arguments.data / "train"), read(arguments.data / "test")
    print("| Seed | fedpriv | pfl |\n|---|---|---|")
    for seed in range(arguments.seeds):
        torch.manual_seed(seed)
        np.random.seed(seed)  # noqa: NPY002 (pfl draws its cohorts from it)
        order, model = torch.randperm(len(train[1])).view(CLIENTS, -1), classes.LeNet()
        rows = [part[order] for part in train]
        given = any_model.experiment(model, *rows, RECIPE, "client", test) | {"seed": seed}
        with quietly():
            ours = accuracy(fedpriv.run(given).model, *test)
        on_pfl.train(model, *rows, RECIPE)
        print(f"| {seed} | {ours:.1%} | {accuracy(model, *test):.1%} |", flush=True)


if __name__ == "__main__":
    main()
