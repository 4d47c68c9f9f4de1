"""Measures `fedpriv.simulate` beside Flower's own simulation of the same apps. It needs Linux.

The two take turns, each in a new process. docs/reference/benchmarks.md has the method.
"""

import argparse
import os
from pathlib import Path

from turns import System, measure, spread

SYSTEMS = {
    "simulate": System("simulate", {"MLP": 15}),
    "flower": System("flower", {"MLP": 5}, cores=2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the full Fashion-MNIST folder")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    rates: dict[str, list[float]] = {"simulate": [], "flower": []}
    loads = []
    for _ in range(arguments.repeats):
        for system, found in rates.items():
            found.append(measure(SYSTEMS[system], "MLP", arguments.data)["rate"])
            loads.append(os.getloadavg()[0])
    ratios = [ours / theirs for ours, theirs in zip(*rates.values(), strict=True)]
    print("| MLP | Median (range) |\n|---|---|")
    for system, found in rates.items():
        print(f"| {system}, client updates per second | {spread(found, 0)} |")
    print(f"| simulate over flower | {spread(ratios, 1)} |")
    print(f"| Load average | {spread(loads, 1)} |")


if __name__ == "__main__":
    main()
