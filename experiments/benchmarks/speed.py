"""Measures fedpriv beside pfl and stock Flower, and prints a table. It needs Linux.

The systems take turns, each in a new process, so that a busy machine slows all of them alike.
docs/speed.md has the command and the method.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

# Cores, then rounds of W1 and W2. A slower system gets fewer rounds, for a similar time.
SYSTEMS = {
    "fedpriv": (1, {"W1": 150, "W2": 15}),
    "pfl": (1, {"W1": 40, "W2": 6}),
    "flower": (2, {"W1": 5, "W2": 4}),
    "simulate": (1, {"W1": 15}),
}
TARGETS = {"pfl": {"W1": 2.0, "W2": 1.5}, "flower": {"W1": 12.0, "W2": 3.0}}
MOST_MEGABYTES = 1000

Measurement = dict[str, float]


def measure(system: str, workload: str, data: Path, peers: Path) -> Measurement:
    cores, rounds = SYSTEMS[system]
    script = Path(__file__).resolve().with_name(f"on_{system}.py")
    import_path = [script.parent, *([peers.resolve()] if system == "pfl" else [])]
    allowed = sorted(os.sched_getaffinity(0))[-cores:]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            [sys.executable, script, workload, str(rounds[workload]), data],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, import_path))},
            stdout=output,
            stderr=errors,
            preexec_fn=lambda: os.sched_setaffinity(0, allowed),
        )
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        errors.seek(0)
        if status:
            sys.exit(f"{system} failed on {workload}:\n{errors.read()}")
        found = json.loads(output.read().splitlines()[-1])
    found["megabytes"] = usage.ru_maxrss * 1024 / 1e6
    print(f"{workload} {system}, {rounds[workload]} rounds: {found}", file=sys.stderr)
    return found


def spread(values: list[float], digits: int) -> str:
    middle, low, high = statistics.median(values), min(values), max(values)
    return f"{middle:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def column(workload: str, turns: list[dict[str, Measurement]]) -> tuple[dict[str, str], bool]:
    """Returns one workload's cells, and whether it met every target."""
    whole = [turn["fedpriv"]["whole_call_rate"] for turn in turns]
    cells = {"fedpriv, whole call": spread(whole, 0)}
    for system in turns[0]:
        cells[f"{system}, rounds alone"] = spread([turn[system]["rate"] for turn in turns], 0)
    megabytes = max(turn["fedpriv"]["megabytes"] for turn in turns)
    met = megabytes < MOST_MEGABYTES
    for peer in (peer for peer in TARGETS if peer in turns[0]):
        ratios = [rate / turn[peer]["rate"] for rate, turn in zip(whole, turns, strict=True)]
        target = TARGETS[peer][workload]
        cells[f"fedpriv's whole call over {peer}"] = f"{spread(ratios, 1)}; target {target:g}"
        met = met and statistics.median(ratios) >= target
    cells["fedpriv's peak memory"] = f"{megabytes:,.0f} MB"
    return cells, met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the full Fashion-MNIST folder")
    parser.add_argument("--peers", type=Path, default=Path(".peers"), help="where pfl is installed")
    parser.add_argument("--against", nargs="*", choices=list(TARGETS), default=list(TARGETS))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if "pfl" in arguments.against and not (arguments.peers / "pfl").is_dir():
        parser.error(f"pfl is not in {arguments.peers}. Install it there as docs/speed.md says.")
    columns = {}
    for workload in ("W1", "W2"):
        turns = [
            {
                system: measure(system, workload, arguments.data, arguments.peers)
                for system in ("fedpriv", *arguments.against)
            }
            for _ in range(arguments.repeats)
        ]
        columns[workload] = column(workload, turns)
    print("| Client updates per second | W1 | W2 |\n|---|---|---|")
    for label in columns["W1"][0]:
        print(f"| {label} | {' | '.join(cells[label] for cells, _ in columns.values())} |")
    if not all(met for _, met in columns.values()):
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
