"""Runs the experiments of experiments/real from their raw files, each beside three baselines.

docs/guides/data.md has the command, the method and the results.
"""

import argparse
import logging
import statistics
import tomllib
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LogisticRegression, Ridge

import fedpriv
from fedpriv.data.dataset import Dataset
from fedpriv.data.files import anchor_paths
from fedpriv.data.population import Population
from fedpriv.experiment.schema import load_experiment

EXPERIMENTS = Path(__file__).parents[1] / "real"
# Seeded, so that the figures can be had again.
QUIET = {"evaluation.every": 0, "engine.backend": "local", "privacy.randomness": "seeded"}
NOISY_SECEMB = {
    "rounds": 5,
    "sampling": {"name": "all"},
    "privacy": {"mode": "distributed", "epsilon": 8, "delta": 1e-5, "clip_norm": 1.0},
    "strategy": {"layout": "ideal", "server_learning_rate": 20.0},
}
# With noise, SecEmb's items must come from a public list.
CATALOGUES = {"ml-latest-small": "movies.csv", "movietweetings-100k": "movies.dat"}
# Further runs of an experiment, beside the one that its file describes.
VARIANTS = {
    "parkinsons": {"fine-tuned": {"evaluation.fine_tune": True}},
    "ml-latest-small": {"with noise": NOISY_SECEMB},
    # With noise, all 16,554 users count in the divisor, and not just the 1,154 that send anything.
    "movietweetings-100k": {"with noise": NOISY_SECEMB | {"strategy.server_learning_rate": 287.0}},
}


def score_of(experiment: dict[str, Any], changes: dict[str, Any]) -> float:
    scores = fedpriv.run(experiment, overrides=QUIET | changes).summary["utility"]
    return scores.get("accuracy") or scores["rmse"]


def predicted(data: Dataset, rows: Any, asked: Any, *, trivially: bool = False) -> Any:
    """Fits scikit-learn's linear model, or the commonest class or the mean, on `rows`."""
    if data.classes == 1:
        model = DummyRegressor() if trivially else Ridge(alpha=0.01)
    elif trivially or len(set(data.labels[rows])) == 1:
        model = DummyClassifier()
    else:
        model = LogisticRegression(max_iter=1000)
    return model.fit(data.inputs[rows], data.labels[rows]).predict(data.inputs[asked])


def scored(data: Dataset, predictions: Any, asked: Any) -> float:
    if data.classes > 1:
        return float(np.mean(predictions == data.labels[asked]))
    return float(np.sqrt(np.mean(np.square(predictions - data.labels[asked]))) * data.label_scale)


def score_alone(population: Population) -> float:
    """Each client predicts its own test rows, or all of them if they have no client."""
    data, tests = population.data, population.data.test_rows
    clients = range(population.clients)
    asked = [tests if data.owners is None else tests[data.owners[tests] == c] for c in clients]
    found = [predicted(data, population.partition.rows_of(c), asked[c]) for c in clients]
    return scored(data, np.concatenate(found), np.concatenate(asked))


def baselines(experiment: dict[str, Any]) -> dict[str, float]:
    loaded = load_experiment(experiment)
    data = loaded.population.data
    rows, tests = data.train_rows, data.test_rows
    scores = {"trivial": scored(data, predicted(data, rows, tests, trivially=True), tests)}
    if loaded.task != "ratings":
        scores["alone"] = score_alone(loaded.population)
        return scores | {"pooled": scored(data, predicted(data, rows, tests), tests)}
    # With every user in every round and nothing hidden, this is gradient descent on the pool.
    in_the_clear = {"sampling": {"name": "all"}, "strategy.layout": "plain"}
    scores["alone"] = score_of(experiment, {"strategy.name": "local-only"})
    return scores | {"pooled": score_of(experiment, in_the_clear)}


def measure(name: str, folder: Path, seeds: int) -> None:
    experiment = tomllib.loads((EXPERIMENTS / f"{name}.toml").read_text(encoding="utf-8"))
    anchor_paths(experiment["data"], folder)
    turns = []
    for seeded in (experiment | {"seed": seed} for seed in range(seeds)):
        runs = {"federated": {}} | VARIANTS.get(name, {})
        if name in CATALOGUES:
            runs["with noise"] |= {"data.catalogue": str(folder / name / CATALOGUES[name])}
        turns.append({k: score_of(seeded, v) for k, v in runs.items()} | baselines(seeded))
    for column in turns[0]:
        values = [turn[column] for turn in turns]
        spread = statistics.stdev(values) if seeds > 1 else 0
        print(f"| {name} | {column} | {statistics.fmean(values):.4f} ± {spread:.4f} |", flush=True)


def main() -> None:
    names = sorted(path.stem for path in EXPERIMENTS.glob("*.toml"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="it holds a folder for each data set")
    parser.add_argument("--only", choices=names, nargs="+", default=names)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    logging.getLogger("fedpriv").setLevel(logging.ERROR)
    for name in arguments.only:
        measure(name, arguments.folder.absolute(), arguments.seeds)


if __name__ == "__main__":
    main()
