"""Forgets clients of the Adult census, and sets the verified mode beside retraining.

docs/guides/forgetting.md has the command, the method and the results.
"""

import argparse
import logging
import tempfile
import tomllib
from pathlib import Path

import numpy as np

import fedpriv
from fedpriv.data.files import anchor_paths
from fedpriv.models.network import flat_weights

EXPERIMENT = Path(__file__).parents[1] / "real/adult.toml"
QUIET = {"evaluation.every": 0, "evaluation.per_client": False, "engine.backend": "local"}
# One full-batch step at every client is gradient descent on the pooled loss.
UNTIL_CONVERGED = {
    "rounds": 150,
    "sampling": {"name": "all"},
    "training.epochs": 1,
    "training.batch_size": 10**5,
    "training.learning_rate": 1.0,
    "strategy.server_momentum": 0.93,
}


def measure(folder: Path, partition: str, weight_decay: float, seed: int) -> str:
    experiment = tomllib.loads(EXPERIMENT.read_text(encoding="utf-8"))
    experiment["privacy"] = {"mode": "none"}
    anchor_paths(experiment["data"], folder)
    changes = {"seed": seed, "data.partition": partition, "training.weight_decay": weight_decay}
    with tempfile.TemporaryDirectory() as out:
        fedpriv.run(experiment, overrides=QUIET | changes, out=out)
        verified, repeated = (fedpriv.forget(out, seed, mode=m) for m in ("verified", "retrain"))
    without = QUIET | changes | {"data.forgotten": [seed]}
    converged = fedpriv.run(experiment, overrides=without | UNTIL_CONVERGED)
    cells = [partition, f"{weight_decay:g}", seed, verified.summary["rounds"]]
    cells += [f"{verified.summary['utility']['accuracy']:.2%}"]
    cells += [beside(verified, run) for run in (converged, repeated)]
    return f"| {' | '.join(map(str, cells))} |"


def beside(verified: fedpriv.Run, other: fedpriv.Run) -> str:
    ours, theirs = (100 * run.summary["utility"]["accuracy"] for run in (verified, other))
    apart = np.linalg.norm((flat_weights(verified.model) - flat_weights(other.model)).numpy())
    return f"{theirs:.2f}% ({ours - theirs:+.2f} points, weights {apart:.2f} apart)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="it holds the folder adult")
    parser.add_argument("--partitions", nargs="+", default=["iid"])
    parser.add_argument("--weight-decays", type=float, nargs="+", default=[1e-3])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    logging.getLogger("fedpriv").setLevel(logging.ERROR)
    print("| Partition | Decay | Seed | Rounds | Verified | Until converged | As the run was |")
    for partition in arguments.partitions:
        for decay in arguments.weight_decays:
            for seed in range(arguments.seeds):
                print(measure(arguments.folder.absolute(), partition, decay, seed), flush=True)


if __name__ == "__main__":
    main()
