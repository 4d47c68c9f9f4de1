"""SecEmb's time and bytes in each layout, and its error on a file of ratings.

docs/secemb.md has the command, the method and the results.
"""

import argparse
import logging
import statistics
import sys
from pathlib import Path
from typing import Any

import fedpriv

QUIET = {"evaluation.every": 0, "engine.backend": "local"}
# Items and slots of the paper's five data sets.
CATALOGUES = ((1682, 200), (3883, 300), (10_681, 300), (62_423, 500), (93_386, 500))
LEAST_SPEED_RATIO = 20
NOISY = {
    "rounds": 5,
    "sampling": {"name": "all"},
    "privacy": {"mode": "distributed", "epsilon": 8, "delta": 1e-5, "clip_norm": 1.0},
    "strategy.server_learning_rate": 20.0,
}
VARIANTS = {
    "In the clear (`plain`)": {"strategy.layout": "plain"},
    "`bucketed`": {},
    "`bucketed`, `neural-recommender`": {"model.name": "neural-recommender"},
    "`bucketed`, `distributed` at epsilon 8": NOISY,
    "Each user's own mean (`local-only`)": {"strategy.name": "local-only"},
}


def summary_of(changes: dict[str, Any]) -> dict[str, Any]:
    return fedpriv.run("secemb", overrides=QUIET | changes).summary


def seconds_a_round(layout: str, rounds: int) -> float:
    cost = summary_of({"strategy.layout": layout, "rounds": rounds})["cost"]
    return cost["training_seconds"] / rounds


def compare_speed() -> bool:
    turns = [(seconds_a_round("bucketed", 5), seconds_a_round("flat", 1)) for _ in range(3)]
    bucketed, flat = map(statistics.median, zip(*turns, strict=True))
    ratio = statistics.median(slow / fast for fast, slow in turns)
    print(f"A round takes {bucketed:.2f} s bucketed and {flat:.1f} s flat: {ratio:.0f} times more.")
    return ratio >= LEAST_SPEED_RATIO


def compare_bytes() -> None:
    print("| Items | Slots | Dense | `flat` up | `flat` down | `bucketed` up | `bucketed` down |")
    for items, slots in CATALOGUES:
        one_user = {"rounds": 1, "sampling.clients_per_round": 1, "strategy.min_cohort": 1}
        sizes = one_user | {"data.items": items, "strategy.slots": slots}
        cells = []
        for layout in ("flat", "bucketed"):
            each = summary_of(sizes | {"strategy.layout": layout})["cost"]["per_user"]
            dense = each["dense_bytes"]
            cells += [f"{each[k]:,.0f} ({dense / each[k]:.1f})" for k in ("bytes_up", "bytes_down")]
        print(f"| {items:,} | {slots} | {dense:,} | {' | '.join(cells)} |", flush=True)


def compare_errors(ratings: Path) -> None:
    for name, changes in VARIANTS.items():
        summary = summary_of({"data.path": ratings} | changes)
        print(f"| {name} | {summary['utility']['rmse']:.6f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ratings", type=Path, help="a MovieLens file or folder")
    ratings = parser.parse_args().ratings
    logging.getLogger("fedpriv").setLevel(logging.ERROR)
    is_fast = compare_speed()
    compare_bytes()
    if ratings:
        compare_errors(ratings)
    if not is_fast:
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
