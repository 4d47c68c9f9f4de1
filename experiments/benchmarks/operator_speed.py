"""Times FedCEO's shrinkage beside a plain loop, and CAF beside ByzFL's. One thread each.

docs/reference/benchmarks.md has the command and the results.
"""

import argparse
import importlib
import statistics
import sys
import time
import types
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedpriv.models.network import single_thread
from fedpriv.strategies import caf, shrink_stack

STACKS = ((10, 64, 784), (50, 64, 784), (10, 512, 1600))
# Small enough to keep most ranks, which is the slowest case for the fast form.
THRESHOLD = 1.0


def plain_shrinkage(weights: Any, threshold: float) -> Any:
    spectrum = np.fft.fft(weights.astype(np.float64), axis=0)
    for number, matrix in enumerate(spectrum):
        left, values, right = np.linalg.svd(matrix, full_matrices=False)
        spectrum[number] = (left * np.maximum(values - threshold, 0)) @ right
    return np.fft.ifft(spectrum, axis=0).real


def byzfl_caf(peers: Path) -> Any:
    # ByzFL's top-level module imports its whole benchmark, and with it torchvision.
    package = types.ModuleType("byzfl")
    package.__path__ = [str(peers / "byzfl")]
    sys.modules["byzfl"] = package
    return importlib.import_module("byzfl.aggregators.aggregators").CAF


def compare(name: str, ours: Callable[[], Any], theirs: Callable[[], Any]) -> None:
    turns = []
    for _ in range(5):
        seconds = []
        for work in (ours, theirs):
            start = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - start)
        turns.append(seconds)
    ratio = statistics.median(slow / fast for fast, slow in turns)
    fast, slow = 1000 * np.median(turns, axis=0)
    print(f"| {name} | {fast:,.0f} | {slow:,.0f} | {ratio:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=Path(".peers"), help="where ByzFL is")
    peers = parser.parse_args().peers
    if not (peers / "byzfl").is_dir():
        parser.error(
            f"ByzFL is not in {peers}. Install it there as docs/reference/benchmarks.md says."
        )
    generator = np.random.default_rng(0)
    print("| Operator | fedpriv, ms | The other, ms | Ratio |\n|---|---|---|---|")
    with single_thread():
        for shape in STACKS:
            stack = generator.standard_normal(shape, dtype=np.float32)
            both = (partial(work, stack, THRESHOLD) for work in (shrink_stack, plain_shrinkage))
            compare(f"Shrinkage, {' x '.join(map(str, shape))}", *both)
        updates = torch.from_numpy(generator.standard_normal((100, 100_000), dtype=np.float32))
        updates[:10] = updates[10:].mean(dim=0) + 1.5 * updates[10:].std(dim=0)
        both = (partial(caf, updates, 10), partial(byzfl_caf(peers)(10), updates))
        compare("CAF, 100 x 100,000, with 10 rows of ALIE", *both)


if __name__ == "__main__":
    main()
