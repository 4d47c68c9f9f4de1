"""The time and memory that reading a table takes, beside those for one a tenth as long or wide.

docs/reference/benchmarks.md has the method and the results.
"""

import statistics
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd

from fedpriv.data.tables.source import TableSource
from fedpriv.randomness import Randomness

# A name, a file's ending, and the smaller and the larger table's rows and groups of four columns.
CASES = (
    ("CSV, rows", "csv", (10_000, 2), (100_000, 2)),
    ("CSV, columns", "csv", (200, 25), (200, 250)),
    ("Parquet, rows", "parquet", (10_000, 2), (100_000, 2)),
    ("Excel, rows", "xlsx", (1000, 2), (10_000, 2)),
)
LARGEST_RATIO = 13


def written(path: Path, rows: int, groups: int) -> Path:
    generator = np.random.default_rng(0)
    columns = {"site": generator.integers(rows // 50, size=rows), "y": np.arange(rows) % 2}
    for group in range(groups):
        columns |= {
            f"amount {group}": generator.normal(size=rows).round(6),
            f"count {group}": generator.integers(100, size=rows),
            f"kind {group}": generator.choice(list("abcdefgh"), rows),
            f"day {group}": np.datetime64("2020-01-01") + generator.integers(999, size=rows),
        }
    frame = pd.DataFrame(columns)
    write = {".csv": frame.to_csv, ".parquet": frame.to_parquet, ".xlsx": frame.to_excel}
    write[path.suffix](path, index=False)
    return path


def seconds_for(path: Path) -> float:
    started = time.process_time()
    TableSource(path=str(path), label="y", client_column="site").load(Randomness(0))
    return time.process_time() - started


def peak_bytes_for(path: Path) -> int:
    tracemalloc.start()
    seconds_for(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main() -> None:
    worst = 0.0
    with tempfile.TemporaryDirectory() as folder:
        for name, ending, *shapes in CASES:
            paths = [written(Path(folder, f"{n}.{ending}"), *s) for n, s in enumerate(shapes)]
            seconds_for(paths[0])
            turns = [list(map(seconds_for, paths)) for _ in range(3)]
            slower = statistics.median(large / small for small, large in turns)
            small, large = map(peak_bytes_for, paths)
            worst = max(worst, slower, large / small)
            seconds = statistics.median(turn[1] for turn in turns)
            cells = f"{seconds:.1f} s | {slower:.1f} | {large / 1e6:.0f} MB | {large / small:.1f}"
            print(f"| {name} | {cells} |", flush=True)
    if worst > LARGEST_RATIO:
        sys.exit("Ten times the data took far more than ten times as much.")


if __name__ == "__main__":
    main()
