"""The share of an MLP run that the guard and the ledger take.

A run cannot be made without them, and the difference of two runs would be lost in the noise. So
this times every way into them during one whole `fedpriv.run`, waits for the disk included.

    python experiments/benchmarks/guard_cost.py /usr/share/datasets/fashion-mnist
"""

import inspect
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from on_fedpriv import experiment
from turns import Rows, print_rows
from workload import Task

import fedpriv
from fedpriv.engine.cohort import Cohort
from fedpriv.engine.server import Server
from fedpriv.engine.strategy import Strategy
from fedpriv.experiment import schema
from fedpriv.guard.guard import Drift, Guard, Memory
from fedpriv.ledger.entries import Ledger
from fedpriv.ledger.signatures import Signer
from fedpriv.privacy.samplers import CohortSampler
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.runner import Runner

ROUNDS = 300
_COUNTED_CLASSES = (Guard, Drift, Memory, Ledger, Signer)
_COUNTED = (
    (schema, "admit"),
    (Runner, "_new_ledger"),
    # All of a round that is not the strategy's: the checks, the charge, and the model's hash.
    (Server, "run_round"),
    # It hashes the run's files, and signs that.
    (RunFolder, "conclude"),
)
_NOT_COUNTED = ((Strategy, "play_round"), (CohortSampler, "draw"))


class Stopwatch:
    """Runs while the innermost of the wrapped functions is one that counts."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._counts = [False]
        self._since = 0.0

    def wrapped(self, function: Callable[..., Any], *, counts: bool) -> Callable[..., Any]:
        def timed(*arguments: Any, **options: Any) -> Any:
            with self._within(counts):
                result = function(*arguments, **options)
                return iter(list(result)) if inspect.isgenerator(result) else result

        return timed

    @contextmanager
    def _within(self, counts: bool) -> Iterator[None]:
        self._lap()
        self._counts.append(counts)
        try:
            yield
        finally:
            self._lap()
            self._counts.pop()

    def _lap(self) -> None:
        now = time.perf_counter()
        self.seconds += (now - self._since) * self._counts[-1]
        self._since = now


def guarded_run(settings: dict[str, Any]) -> tuple[float, float, dict[str, Any]]:
    """Returns the seconds in guard and ledger, those of the whole call, and the run's summary."""
    watch, run = Stopwatch(), fedpriv.run
    methods = [
        (kind, name)
        for kind in _COUNTED_CLASSES
        for name, member in vars(kind).items()
        if inspect.isfunction(member) and (name == "__init__" or not name.startswith("_"))
    ]
    # The last one checks each reply's sender and frame.
    counted = (*methods, *_COUNTED, (Cohort, "_accepted"))
    with tempfile.TemporaryDirectory() as folder, ExitStack() as patches:
        for place in (*counted, *_NOT_COUNTED):
            timed = watch.wrapped(getattr(*place), counts=place in counted)
            patches.enter_context(patch.object(*place, timed))
        start = time.perf_counter()
        summary = run(settings, out=folder).summary
        return watch.seconds, time.perf_counter() - start, summary


def rows(data: Path, rounds: int = ROUNDS) -> Rows:
    torch.set_num_threads(1)
    plain = experiment(Task("MLP", rounds, data))
    seconds, whole, summary = guarded_run(plain)
    shares = {"": (seconds / whole, seconds / summary["cost"]["training_seconds"])}
    # The costliest case: the cap lies inside the plan, so admission must search for its round.
    cap = {"max_epsilon": summary["privacy"][0]["epsilon"]}
    seconds, whole, summary = guarded_run(plain | {"rounds": 2 * rounds, "guard": cap})
    if (summary["status"], summary["rounds"]) != ("stopped", rounds):
        raise RuntimeError(f"The cap of {rounds} rounds ended the run at {summary['rounds']}.")
    shares[", stopped by a cap"] = seconds / whole, seconds / summary["cost"]["training_seconds"]
    return {
        f"Guard and ledger on the MLP{case}": (
            f"{of_call:.1%} of the whole call; {of_rounds:.1%} of its rounds' time"
        )
        for case, (of_call, of_rounds) in shares.items()
    }


if __name__ == "__main__":
    print_rows(rows(Path(sys.argv[1])))
