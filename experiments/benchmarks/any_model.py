"""Measures five ordinary classes beside pfl and Opacus, in rows for each CPU second on one thread.

The systems take turns in one process, and each one's median round after the first counts.
docs/reference/benchmarks.md has the command and the method.
"""

import argparse
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

import classes
import numpy as np
import on_opacus
import on_pfl
import torch
from opacus.validators import ModuleValidator
from torch import Tensor, nn
from turns import spread
from workload import Recipe

from fedpriv.runs.runner import carry_out, locate
from fedpriv.watcher import Watcher, quietly

_USUAL = Recipe(rounds=0, learning_rate=0.05, clip_norm=1.0, clock=time.process_time)
# Each with the rows of one client.
LEVELS = {
    "client": (replace(_USUAL, cohort=20, batch_size=10), 50),
    "record": (replace(_USUAL, cohort=4, batch_size=64), 128),
}
# A run prices its epsilon some twenty times, so short rounds need a long run to show their cost.
ROUNDS = {"tabular": 100, "resnet": 3}
OTHER_ROUNDS = 5
FIVE = list(classes.MODELS)[:5]


class Clock(Watcher):
    def __init__(self) -> None:
        self.round_ends: list[float] = []

    def round_ended(self, metrics: Mapping[str, Any]) -> None:
        self.round_ends.append(time.process_time())


def experiment(
    model: nn.Module, inputs: Tensor, labels: Tensor, recipe: Recipe, level: str, test: list[Tensor]
) -> dict[str, Any]:
    """Its noise follows the seed, as the peers' does."""
    data = {
        "inputs": inputs.flatten(0, 1).numpy(),
        "labels": labels.flatten().numpy(),
        "client_ids": np.arange(len(labels)).repeat(labels.shape[1]),
        "test_inputs": test[0].numpy(),
        "test_labels": test[1].numpy(),
    }
    return {
        "rounds": recipe.rounds,
        "data": data,
        "model": model,
        "training": {
            "learning_rate": recipe.learning_rate,
            "batch_size": recipe.batch_size,
            "epochs": 1,
        },
        "sampling": {"name": "fixed", "clients_per_round": recipe.cohort},
        "privacy": {
            "mode": "central" if level == "client" else "local",
            "unit": level,
            "clip_norm": recipe.clip_norm,
            "noise_multiplier": recipe.noise_multiplier,
            "randomness": "seeded",
        },
        "evaluation": {"every": 0, "per_client": False},
        "engine": {"backend": "local"},
    }


def on_fedpriv(name: str, rows: tuple[Tensor, Tensor], recipe: Recipe, level: str) -> list[float]:
    test = [part[0] for part in classes.made_up_rows(name, 1, 10)]
    # The last round is also scored, which no peer's is.
    longer, clock = replace(recipe, rounds=recipe.rounds + 1), Clock()
    given = experiment(classes.first_model(name), *rows, longer, level, test)
    with TemporaryDirectory() as folder, quietly():
        run = carry_out(*locate(given, folder, None, resume=False, key=None), clock)
    assert run.summary["engine"]["kernel"] == "batched", run.summary["engine"]
    return clock.round_ends[:-1]


def turn(name: str, level: str) -> tuple[float, float]:
    """Returns fedpriv's rate and the peer's."""
    recipe, each = LEVELS[level]
    recipe = replace(recipe, rounds=ROUNDS.get(name, OTHER_ROUNDS))
    rows = classes.made_up_rows(name, recipe.cohort, each)

    def rate(round_ends: list[float]) -> float:
        return recipe.cohort * each / float(np.median(np.diff(round_ends[-recipe.rounds :])))

    ours = rate(on_fedpriv(name, rows, recipe, level))
    if name not in FIVE:
        return ours, np.nan
    if level == "client":
        return ours, rate(on_pfl.train(classes.first_model(name), *rows, recipe))
    # Opacus puts its own LSTM in the place of torch's.
    models = {ghost: ModuleValidator.fix(classes.first_model(name)) for ghost in (False, True)}
    return ours, max(rate(on_opacus.train(m, *rows, recipe, ghost=g)) for g, m in models.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=classes.MODELS, default=classes.MODELS)
    parser.add_argument("--levels", nargs="+", choices=LEVELS, default=LEVELS)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for level in arguments.levels:
        turns = defaultdict(list)
        for _ in range(arguments.repeats):
            for name in arguments.models:
                turns[name].append(turn(name, level))
        peer, medians = "pfl" if level == "client" else "Opacus", []
        print(f"| {level.title()} level | fedpriv | {peer} | Ratio |\n|---|---|---|---|")
        for name, pairs in turns.items():
            ours, theirs = np.transpose(pairs)
            cells = [spread(list(ours), 0), "", ""]
            if name in FIVE:
                cells[1:] = spread(list(theirs), 0), spread(list(ours / theirs), 2)
                medians.append(np.median(ours / theirs))
            print(f"| {name} | {' | '.join(cells)} |")
        print(f"| Geometric mean | | | {statistics.geometric_mean(medians):.2f} |\n", flush=True)


if __name__ == "__main__":
    main()
