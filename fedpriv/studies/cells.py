"""A cell is one run of a study. It is known by all that its result depends on."""

import hashlib
import time
import traceback
from collections.abc import Mapping
from contextlib import chdir, suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from fedpriv.data.population import Population
from fedpriv.errors import InputError, RunError
from fedpriv.experiment.schema import Experiment, load_experiment
from fedpriv.lab.laboratory import whole_federations
from fedpriv.privacy.ledger import canonical
from fedpriv.runs.quiet import quietly
from fedpriv.runs.runner import carry_out
from fedpriv.studies.validation import validating_population
from fedpriv.watcher import Watcher

# A cell's result: its run's `summary`, or the text of its `error`
Outcome = dict[str, Any]
_ROUNDS_TIMED = 2


@dataclass(frozen=True, kw_only=True)
class Job:
    content: dict[str, Any]
    # Where the user's own modules are looked for
    folder: Path
    # Set for a run that tunes: the share of the training rows on which it is scored
    validation_share: float | None = None

    def experiment(self) -> Experiment:
        share = self.validation_share
        populate = partial(validating_population, share=share) if share else Population
        with chdir(self.folder):
            return load_experiment(self.content, populate=populate)


def cell_key(job: Job, experiment: Experiment, data_sha256: str) -> str:
    """`experiment` is the job's, under any seed and with its attacks."""
    settings = experiment.content() | {"seed": job.content["seed"]}
    if not job.content.get("attacks"):
        settings["attacks"] = []
    code = {key: found.digest for key, found in experiment.code.items()}
    known_by = [settings, job.validation_share, data_sha256, code, _own_code()]
    return hashlib.sha256(canonical(known_by)).hexdigest()[:32]


def run_cell(job: Job) -> Outcome:
    try:
        with quietly():
            return {"summary": carry_out(job.experiment(), None, Watcher()).summary}
    except (InputError, RunError) as error:
        return {"error": str(error)}
    except Exception:
        return {"error": traceback.format_exc()}


def estimate_seconds(job: Job) -> tuple[float, float]:
    """Times the first rounds. Returns a guess for a whole run without its attacks, and with."""
    clock, started = _Stopwatch(), time.perf_counter()
    with quietly(), suppress(Exception):
        experiment = job.experiment()
        with suppress(_Timed):
            carry_out(experiment, None, clock)
        before, *_, previous, last = clock.times[0], *clock.times
        training = (last - previous) * experiment.top.rounds
        alone = before - started + training
        return alone, alone + training * whole_federations(experiment)
    return 0.0, 0.0


class _Timed(Exception):
    pass


class _Stopwatch(Watcher):
    def __init__(self) -> None:
        self.times: list[float] = []

    def stage_began(self, name: str, rounds: int) -> None:
        self.times.append(time.perf_counter())
        self._last = min(rounds, _ROUNDS_TIMED)

    def round_ended(self, metrics: Mapping[str, Any]) -> None:
        self.times.append(time.perf_counter())
        if metrics["round"] == self._last:
            raise _Timed


@cache
def _own_code() -> str:
    """Researchers edit the built-in parts too, and the version number does not show that."""
    digest = hashlib.sha256()
    for package in ("fedpriv", "fedpriv.clients", "fedpriv.strategies"):
        for path in sorted(Path(str(import_module(package).__file__)).parent.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
