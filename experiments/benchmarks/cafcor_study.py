"""The ready experiment `cafcor` under each trust model and attack, and then under each rule.

docs/cafcor.md has the command, the method and the results.
"""

import argparse
import tempfile
from pathlib import Path

import tuning

from fedpriv.data.images import FashionMnist12k

RATES = (0.01, 0.03, 0.1, 0.3, 1.0)
TRUST_MODELS = {
    "central, mean": {
        "privacy": {"mode": "central", "adjacency": "replace"},
        "strategy.rule": "mean",
    },
    "correlated, CAF": {},
    "local, CAF": {"privacy.mode": "local"},
}
ATTACKS = ("alie", "sign-flip", "label-flip", "hidden-ascent")
RULES = ("caf", "mean", "trimmed-mean", "median", "multi-krum")
STRONG_FOE = {"poisoning": {"name": "foe", "tau": 100}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the full Fashion-MNIST folder")
    with tempfile.TemporaryDirectory() as scratch:
        bundled = FashionMnist12k().usual_folder()
        splits = tuning.make_splits(parser.parse_args().data, Path(scratch), bundled)
        print(f"| Noise and rule | Learning rate | {' | '.join(ATTACKS)} |")
        for name, changes in TRUST_MODELS.items():
            candidates = [changes | {"training.learning_rate": rate} for rate in RATES]
            best = tuning.tuned("cafcor", candidates, splits)
            cells = [
                tuning.test_accuracy("cafcor", {**best, "poisoning.name": attack}, splits)
                for attack in ATTACKS
            ]
            print(
                f"| {name} | {best['training.learning_rate']} | {' | '.join(cells)} |", flush=True
            )
        cells = [
            tuning.test_accuracy("cafcor", STRONG_FOE | {"strategy.rule": rule}, splits)
            for rule in RULES
        ]
        print(f"| Rule | {' | '.join(RULES)} |\n| FOE, tau 100 | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
