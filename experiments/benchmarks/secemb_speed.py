"""The time of a SecEmb round in each layout. docs/reference/benchmarks.md has the results."""

import logging
import statistics

import fedpriv


def seconds_a_round(layout: str, rounds: int) -> float:
    quiet = {"evaluation.every": 0, "engine.backend": "local"}
    run = fedpriv.run("secemb", overrides=quiet | {"strategy.layout": layout, "rounds": rounds})
    return run.summary["cost"]["training_seconds"] / rounds


def main() -> None:
    logging.getLogger("fedpriv").setLevel(logging.ERROR)
    turns = [(seconds_a_round("bucketed", 5), seconds_a_round("flat", 1)) for _ in range(3)]
    bucketed, flat = map(statistics.median, zip(*turns, strict=True))
    ratio = statistics.median(slow / fast for fast, slow in turns)
    print(f"A round takes {bucketed:.2f} s bucketed and {flat:.1f} s flat: {ratio:.0f} times more.")


if __name__ == "__main__":
    main()
