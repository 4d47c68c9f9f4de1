"""Forgets clients of the Adult census, and sets each mode beside retraining.

docs/forgetting.md has the command, the method and the results.
"""

import argparse
import logging
import tempfile
import tomllib
from pathlib import Path

import numpy as np

import fedpriv
from fedpriv.data.kinds import anchor_paths
from fedpriv.models.network import flat_weights

EXPERIMENT = Path(__file__).parents[1] / "real/adult.toml"
QUIET = {"evaluation.every": 0, "engine.backend": "local"}


def measure(folder: Path, partition: str, weight_decay: float, seed: int) -> str:
    experiment = tomllib.loads(EXPERIMENT.read_text(encoding="utf-8"))
    anchor_paths(experiment["data"], folder)
    changes = {"seed": seed, "data.partition": partition, "training.weight_decay": weight_decay}
    with tempfile.TemporaryDirectory() as out:
        fedpriv.run(experiment | {"privacy": {"mode": "none"}}, overrides=QUIET | changes, out=out)
        runs = [fedpriv.forget(out, seed, mode=mode) for mode in ("verified", "retrain")]
    verified, retrained = (100 * run.summary["utility"]["accuracy"] for run in runs)
    apart = np.linalg.norm(np.subtract(*(flat_weights(run.model).numpy() for run in runs)))
    return (
        f"| {partition} | {weight_decay:g} | {seed} | {runs[0].summary['rounds']} | "
        f"{verified:.2f}% | {retrained:.2f}% | {verified - retrained:+.2f} | {apart:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="it holds the folder adult")
    parser.add_argument("--partitions", nargs="+", default=["iid"])
    parser.add_argument("--weight-decays", type=float, nargs="+", default=[1e-3])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    logging.getLogger("fedpriv").setLevel(logging.ERROR)
    print("| Partition | Decay | Seed | Rounds | Verified | Retrained | Points | Weights apart |")
    for partition in arguments.partitions:
        for decay in arguments.weight_decays:
            for seed in range(arguments.seeds):
                print(measure(arguments.folder.absolute(), partition, decay, seed), flush=True)


if __name__ == "__main__":
    main()
