"""Runs one system on one workload in a new process, pinned to its cores. It needs Linux."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

Measurement = dict[str, float]
# What was measured, and its figure
Rows = dict[str, str]


@dataclass(frozen=True)
class System:
    """`script` names a file on_<script>.py here, and `variant` is handed to it."""

    script: str
    rounds: dict[str, int]
    cores: int = 1
    variant: str = ""


def measure(system: System, workload: str, data: Path, peers: Path | None = None) -> Measurement:
    script = Path(__file__).resolve().with_name(f"on_{system.script}.py")
    import_path = [script.parent, *([peers.resolve()] if peers else [])]
    allowed = sorted(os.sched_getaffinity(0))[-system.cores :]
    rounds = system.rounds[workload]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            [sys.executable, script, workload, str(rounds), data, system.variant],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, import_path))},
            stdout=output,
            stderr=errors,
            preexec_fn=lambda: os.sched_setaffinity(0, allowed),
        )
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        errors.seek(0)
        if status:
            sys.exit(f"{system.script} failed on {workload}:\n{errors.read()}")
        found = json.loads(output.read().splitlines()[-1])
    found["megabytes"] = usage.ru_maxrss * 1024 / 1e6
    print(f"{workload} {system.script} {system.variant}, {rounds} rounds: {found}", file=sys.stderr)
    return found


def spread(values: list[float], digits: int) -> str:
    middle, low, high = statistics.median(values), min(values), max(values)
    return f"{middle:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def print_rows(rows: Rows) -> None:
    print("| | Measured |\n|---|---|")
    for label, measured in rows.items():
        print(f"| {label} | {measured} |")
    print(flush=True)
