"""The score, time and memory of one experiment under each kind of `data.features`.

docs/guides/data.md has the commands and the results.
"""

import argparse
import logging
import resource
import statistics
import time

import fedpriv
from fedpriv.experiment.reading import parse_overrides

QUIET = {"attacks": [], "evaluation": {"every": 0, "per_client": False}, "engine.backend": "local"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment")
    parser.add_argument("kinds", nargs="+", help="the largest last, since the peak only rises")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    changes = QUIET | parse_overrides(given.set, [])
    for kind in given.kinds:
        start, scores = time.process_time(), []
        for seed in range(given.seeds):
            own = changes | {"data.features": kind, "seed": seed, "privacy.randomness": "seeded"}
            utility = fedpriv.run(given.experiment, overrides=own).summary["utility"]
            scores.append(100 * utility["accuracy"] if "accuracy" in utility else utility["rmse"])
        seconds = (time.process_time() - start) / given.seeds
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        print(
            f"{kind}: {statistics.mean(scores):.2f} ({min(scores):.2f} to {max(scores):.2f}), "
            f"{seconds:.0f} CPU seconds a run, {peak:.1f} GB",
            flush=True,
        )


if __name__ == "__main__":
    main()
