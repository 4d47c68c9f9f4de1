"""FedCEO beside DP-FedAvg on full Fashion-MNIST, with the same tuning for both.

docs/fedceo.md has the command, the method and the results.
"""

import argparse
import tempfile
from pathlib import Path

import tuning
from torch import nn

FEDERATION = {
    "data": {"name": "fashion-mnist", "clients": 100, "features": "standardised"},
    "sampling": {"name": "fixed", "clients_per_round": 10},
}


def large_convolutional_net() -> nn.Module:
    """The paper's LeNet-5 for one channel of 28 x 28: 845,000 weights."""
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(32, 64, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(1024, 512), nn.ReLU()),
        *(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)),
    )


def fedceo(**options: float | bool) -> dict[str, object]:
    return {"strategy": {"name": "fedceo", **options}}


MLP = FEDERATION | {
    "rounds": 100,
    "model": {"name": "mlp", "bias": False},
    "training": {"learning_rate": 0.1, "batch_size": 32, "steps": 3},
    "privacy": {"mode": "central", "noise_multiplier": 1.0, "clip_norm": 0.07},
}
# The authors' own randomizer, at their heaviest noise.
CNN = FEDERATION | {
    "rounds": 40,
    "model": {"name": large_convolutional_net},
    "training": {"batch_size": 32, "steps": 2},
    "privacy": {"mode": "local", "unit": "record", "noise_multiplier": 2.0, "clip_norm": 1.0},
}
REGIMES = {
    "mlp": (
        MLP,
        {
            "DP-FedAvg": [
                {"privacy.clip_norm": norm} for norm in (0.03, 0.05, 0.07, 0.1, 0.14, 0.2)
            ],
            "FedCEO": [
                {"privacy.clip_norm": norm} | fedceo(relative_threshold=share)
                for norm in (0.05, 0.07, 0.1)
                for share in (0.02, 0.05)
            ],
            "FedCEO, untuned": [fedceo(threshold=0.159)],
        },
    ),
    "cnn": (
        CNN,
        {
            "DP-FedAvg": [
                {"training.learning_rate": rate}
                for rate in (0.18, 0.25, 0.3, 0.35, 0.42, 0.5, 0.6, 0.7, 1.0)
            ],
            "FedCEO": [
                {"training.learning_rate": rate}
                | fedceo(relative_threshold=share, interval=5, personalize=True)
                for share, rates in (
                    (0.005, (0.35, 0.5)),
                    (0.02, (0.25, 0.35, 0.5, 1.0)),
                    (0.1, (0.25, 0.5, 1.0)),
                )
                for rate in rates
            ],
        },
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("regime", choices=list(REGIMES))
    parser.add_argument("--data", type=Path, required=True, help="the full Fashion-MNIST folder")
    arguments = parser.parse_args()
    base, variants = REGIMES[arguments.regime]
    with tempfile.TemporaryDirectory() as scratch:
        splits = tuning.make_splits(arguments.data, Path(scratch))
        for name, candidates in variants.items():
            best = tuning.tuned(base, candidates, splits)
            print(f"{name}: {tuning.test_accuracy(base, best, splits)} with {best}", flush=True)


if __name__ == "__main__":
    main()
