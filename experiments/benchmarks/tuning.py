"""What the studies share: data with a validation split, and equal tuning for each variant."""

import logging
import statistics
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fedpriv
from fedpriv.data import idx
from fedpriv.data.images import FILES

Overrides = Mapping[str, Any]

TUNING_SEED = 100
FRESH_SEEDS = (0, 1, 2)
_VALIDATION_ROWS = 10_000


@dataclass(frozen=True)
class Splits:
    """Two data folders with the same training rows, scored on validation or on test images."""

    validation: Path
    test: Path


def make_splits(full_set: Path, scratch: Path, training_set: Path | None = None) -> Splits:
    """Validates on the full set's last 10,000 training images, which no run trains on.

    Training and test rows are those of `training_set`, or else the full set's others.
    """
    splits = Splits(scratch / "validation", scratch / "test")
    full = [idx.read(full_set, name) for name in FILES]
    held_out = [values[-_VALIDATION_ROWS:] for values in full[:2]]
    rest = [*(values[:-_VALIDATION_ROWS] for values in full[:2]), *full[2:]]
    if training_set:
        rest = [idx.read(training_set, name) for name in FILES]
    for folder, arrays in ((splits.validation, rest[:2] + held_out), (splits.test, rest)):
        folder.mkdir(parents=True)
        for name, values in zip(FILES, arrays, strict=True):
            (folder / name).write_bytes(idx.encode(values))
    return splits


def accuracy(base: Any, changes: Overrides, folder: Path, seed: int) -> float:
    logging.getLogger("fedpriv").setLevel(logging.ERROR)
    fixed = {"data.path": folder, "seed": seed, "evaluation.every": 0, "engine.backend": "local"}
    found = 100 * fedpriv.run(base, overrides={**changes, **fixed}).summary["utility"]["accuracy"]
    print(f"{folder.name}, seed {seed}: {found:.1f} with {dict(changes)}", file=sys.stderr)
    return found


def tuned(base: Any, candidates: list[Overrides], splits: Splits) -> Overrides:
    if len(candidates) == 1:
        return candidates[0]
    return max(candidates, key=lambda each: accuracy(base, each, splits.validation, TUNING_SEED))


def test_accuracy(base: Any, changes: Overrides, splits: Splits) -> str:
    """Returns the mean and the deviation over fresh seeds."""
    found = [accuracy(base, changes, splits.test, seed) for seed in FRESH_SEEDS]
    return f"{statistics.fmean(found):.1f} +- {statistics.stdev(found):.1f}"
