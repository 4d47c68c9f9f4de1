"""Measures fedpriv's speed beside its peers, then its scale and the guard's cost. It needs Linux.

The systems take turns, each in a new process, so that a busy machine slows all of them alike.
docs/reference/benchmarks.md has the command and the method.
"""

import argparse
import statistics
from pathlib import Path
from typing import NamedTuple

import guard_cost
import scale
from turns import Measurement, Row, System, exit_unless_met, measure, print_rows, spread

# A slower system gets fewer rounds. The peers get the same, so that their accuracies compare.
OUR_ROUNDS, PEER_ROUNDS = {"W1": 300, "W2": 30}, {"W1": 12, "W2": 6}
SYSTEMS = {
    "pfl": System("pfl", PEER_ROUNDS),
    "fedpriv": System("fedpriv", OUR_ROUNDS),
    "centralised training": System("centralised", {"W1": 60, "W2": 4}),
    "fedpriv, local DP": System("fedpriv", {"W1": 300}, variant="local"),
    "fedpriv, unequal clients": System("fedpriv", {"W1": 300}, variant="unequal"),
    "fedpriv, record-level DP": System("fedpriv", {"W1": 60, "W2": 8}, variant="record"),
    "Opacus": System("opacus", {"W1": 3, "W2": 1}),
    "fedpriv, two cores": System("fedpriv", {"W1": 300, "W2": 100}, cores=2, variant="auto"),
    "Flower, two cores": System("flower", PEER_ROUNDS, cores=2),
}
BRIEFLY = System("fedpriv", PEER_ROUNDS)


class Ratio(NamedTuple):
    """The first system's rate over the second's, which for a cost should be at most the target."""

    label: str
    systems: tuple[str, str]
    targets: dict[str, float]
    is_cost: bool = False


RATIOS = [
    Ratio("Over pfl, one core", ("fedpriv", "pfl"), {"W1": 3.5, "W2": 2.2}),
    Ratio(
        "Over Flower, two cores", ("fedpriv, two cores", "Flower, two cores"), {"W1": 25, "W2": 6}
    ),
    Ratio("Share of centralised", ("fedpriv", "centralised training"), {"W1": 0.6, "W2": 0.85}),
    Ratio("Cost of local over central DP", ("fedpriv", "fedpriv, local DP"), {"W1": 1.6}, True),
    Ratio("Cost of unequal clients", ("fedpriv", "fedpriv, unequal clients"), {"W1": 1.5}, True),
    Ratio(
        "Record-level DP over Opacus", ("fedpriv, record-level DP", "Opacus"), {"W1": 2, "W2": 2}
    ),
]
WORKLOADS = ("W1", "W2")
PARTS = ("speed", "scale", "guard")

Turns = dict[tuple[str, str], list[Measurement]]


def take_turns(arguments: argparse.Namespace) -> Turns:
    turns: Turns = {}
    for workload in WORKLOADS:
        for _ in range(arguments.repeats):
            for name, system in SYSTEMS.items():
                if workload in system.rounds and system.script not in arguments.without:
                    peers = arguments.peers if system.script == "pfl" else None
                    found = measure(system, workload, arguments.data, peers)
                    turns.setdefault((name, workload), []).append(found)
    return turns


def rates(turns: Turns, name: str, workload: str) -> list[float]:
    return [turn["rate"] for turn in turns.get((name, workload), [])]


def print_rates(turns: Turns, data: Path) -> None:
    print("| Client updates per second | W1 | W2 |\n|---|---|---|")
    for name in SYSTEMS:
        cells = [rates(turns, name, workload) for workload in WORKLOADS]
        if any(cells):
            print(f"| {name} | {' | '.join(spread(cell, 0) if cell else '' for cell in cells)} |")
    print(f"\n| Accuracy, % | W1, {PEER_ROUNDS['W1']} rounds | W2, {PEER_ROUNDS['W2']} rounds |")
    print("|---|---|---|")
    ours = [f"{100 * measure(BRIEFLY, workload, data)['accuracy']:.1f}" for workload in WORKLOADS]
    print(f"| fedpriv | {' | '.join(ours)} |")
    for name, system in SYSTEMS.items():
        if system.rounds is PEER_ROUNDS and (name, "W1") in turns:
            cells = [[100 * turn["accuracy"] for turn in turns[name, each]] for each in WORKLOADS]
            print(f"| {name} | {' | '.join(spread(cell, 1) for cell in cells)} |")
    print()


def ratio_rows(turns: Turns) -> list[Row]:
    rows = []
    for ratio in RATIOS:
        for workload, target in ratio.targets.items():
            pairs = zip(*(rates(turns, name, workload) for name in ratio.systems), strict=False)
            if values := [first / second for first, second in pairs]:
                middle = statistics.median(values)
                bound = f"at {'most' if ratio.is_cost else 'least'} {target:g}"
                met = middle <= target if ratio.is_cost else middle >= target
                rows.append(Row(f"{ratio.label}, {workload}", spread(values, 2), bound, met))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the full Fashion-MNIST folder")
    parser.add_argument("--peers", type=Path, default=Path(".peers"), help="where pfl is installed")
    parser.add_argument("--without", nargs="+", choices=["pfl", "flower", "opacus"], default=[])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    rows: list[Row] = []
    if "speed" in arguments.parts:
        if "pfl" not in arguments.without and not (arguments.peers / "pfl").is_dir():
            parser.error(
                f"pfl is not in {arguments.peers}. Install it as docs/reference/benchmarks.md says."
            )
        turns = take_turns(arguments)
        print_rates(turns, arguments.data)
        rows += ratio_rows(turns)
    if "scale" in arguments.parts:
        rows += scale.rows()
    if "guard" in arguments.parts:
        rows += guard_cost.rows(arguments.data)
    print_rows(rows)
    exit_unless_met(rows)


if __name__ == "__main__":
    main()
