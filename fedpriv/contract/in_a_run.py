"""The clauses that play a small run: those of every kind, of strategies and of data."""

import json
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import tomli_w

from fedpriv.contract.candidate import (
    CENTRAL,
    LOCAL,
    BreachError,
    Candidate,
    NotForItError,
    Trial,
    reloaded,
    require,
)
from fedpriv.data.dataset import Dataset, PooledSource
from fedpriv.errors import InputError
from fedpriv.experiment.schema import Experiment
from fedpriv.randomness import Randomness
from fedpriv.runs.preparation import prepare_site
from fedpriv.runs.result import Run
from fedpriv.runs.runner import carry_out
from fedpriv.settings.base import validate
from fedpriv.watcher import Watcher

NOT_FINITE = {"poisoning.name": "non-finite", "poisoning.clients": 1}
# Some clients missing, all of them missing, and cohorts that are small or empty from the start.
THIN_COHORTS = ({"sampling.dropout_rate": 0.4}, {"sampling.dropout_rate": 0.999})
SMALL_COHORTS = {"sampling.rate": 0.15, "rounds": 8}

# Batched and single products round differently, by far less than this share of an update.
_ROUNDING = 1e-2


def options(candidate: Candidate) -> None:
    require("name" not in candidate.cls.model_fields, 'No option may be called "name".', "name")
    made = candidate.make()
    for key, value in made.table().items():
        try:
            stored = tomllib.loads(tomli_w.dumps({key: value}))
            validate(candidate.cls, made.table() | stored)
        except (TypeError, InputError) as error:
            raise BreachError(
                f"The option {key} = {value!r} does not come back from experiment.toml ({error}) "
                "Use numbers, flags, text, lists and tables.",
                key,
            ) from None


def shapes(candidate: Candidate) -> None:
    Trial(candidate.experiment({})).play()


def determinism(candidate: Candidate) -> None:
    first, second = (Trial(candidate.experiment({})).play() for _ in range(2))
    _require_same(
        candidate,
        first,
        second,
        "Two runs with one seed differ in round {round}. Draw only from the streams that fedpriv "
        "hands over, and keep nothing in a global or on the class.",
    )


def non_finite_input(candidate: Candidate) -> None:
    experiment = candidate.experiment({})
    site = prepare_site(experiment)
    column = "inputs" if site.data.inputs.dtype.kind == "f" else "labels"
    values = getattr(site.data, column).copy()
    values[site.partition.rows_of(0)], values[site.partition.rows_of(1)] = np.nan, np.inf
    spoilt = replace(site, data=replace(site.data, **{column: values}))
    with np.errstate(all="ignore"):
        Trial(experiment, site=spoilt).play(when=", when two clients' rows are not finite")
    if candidate.kind != "poisoner":
        # Poisoners attack shared classifiers alone.
        with suppress(NotForItError):
            Trial(*accepted(candidate, NOT_FINITE)).play(when=", when a client sends NaN")


def dropouts(candidate: Candidate) -> None:
    keeps_sampling = candidate.kind in ("sampler", "dataset")
    thinner = THIN_COHORTS if keeps_sampling else (*THIN_COHORTS, SMALL_COHORTS)
    for experiment in accepted(candidate, *thinner):
        Trial(experiment).play(when=", when few clients reply, or none")


def saved_state(candidate: Candidate) -> None:
    experiment = candidate.experiment({})
    if not experiment.strategy.plugin.state_is_complete:
        raise NotForItError("it declares that a run must be played again from round 1")
    unbroken, resumed = Trial(experiment).play(until=2), Trial(candidate.experiment({}))
    resumed.server.restore(reloaded(unbroken.server.snapshot()))
    _require_same(
        candidate,
        unbroken.play(),
        resumed.play(),
        "A run that is resumed from a checkpoint differs in round {round}. Keep all that outlasts "
        "a round in the state that fedpriv hands over, and nothing on self.",
    )


def whole_run(candidate: Candidate) -> None:
    completed(candidate.experiment({}))


def completed(experiment: Experiment) -> Run:
    run = carry_out(experiment, None, Watcher())
    status = run.summary["status"]
    require(status == "completed", f"A small run ends as {status}.")
    try:
        json.dumps([run.summary, run.metrics], allow_nan=False)
    except (TypeError, ValueError) as error:
        raise BreachError(f"The run's summary cannot be stored: {error}.", "score") from None
    return run


def accepted(candidate: Candidate, *changes: Mapping[str, Any]) -> list[Experiment]:
    """Returns the experiment under each change that is not refused. Refusing is no breach."""
    experiments, refusals = [], []
    for change in changes:
        try:
            experiments.append(candidate.experiment(change))
        except InputError as refusal:
            refusals.append(refusal)
    if not experiments:
        raise NotForItError(f"such a run is refused: {refusals[0]}")
    return experiments


def _require_same(candidate: Candidate, first: Trial, second: Trial, message: str) -> None:
    for round, model in second.models.items():
        sent = (key for key in second.updates if key[0] == round and key in first.updates)
        if not all(np.array_equal(first.updates[key], second.updates[key]) for key in sent):
            owner = first.half if candidate.kind == "strategy" else None
            raise BreachError(message.format(round=round), "updates", owner=owner)
        require(np.array_equal(first.models[round], model), message.format(round=round))


def each_client_alone(candidate: Candidate) -> None:
    """A clip bounds one client's part only if no other client's update depends on it."""
    experiment = candidate.experiment({"rounds": 2})
    together, singly = Trial(experiment).play(), Trial(experiment, singly=True).play()
    for (round, phase, client), update in together.updates.items():
        gap = np.linalg.norm(update - singly.updates[round, phase, client])
        if gap > _ROUNDING * np.linalg.norm(update) + 1e-6:
            raise BreachError(
                f"In round {round}, client {client}'s update changes with the clients that are "
                "trained beside it, so no privacy claim would hold. Make row i depend on entry i "
                "of the turn's lists alone.",
                "updates",
                owner=together.half,
            )


def private_runs(candidate: Candidate) -> None:
    selection = CENTRAL | {"privacy.randomizer": "exponential"}
    for experiment in accepted(candidate, CENTRAL, LOCAL, selection):
        completed(experiment)


def rows(candidate: Candidate) -> None:
    source = candidate.make()
    data = source.load(Randomness(0))
    require(isinstance(data, Dataset), f"load returned a {type(data).__name__}, not a Dataset.")
    inputs, labels = data.inputs, data.labels
    require(
        isinstance(inputs, np.ndarray) and (source.task == "ratings" or inputs.dtype == np.float32),
        "The inputs must be a NumPy array of float32.",
    )
    require(np.shape(labels) == (len(inputs),), "There must be one label for each row of inputs.")
    require(np.isfinite(inputs).all() and np.isfinite(labels).all(), "Some values are not finite.")
    require(0 < data.train_count <= len(labels), "train_count must be from 1 to the rows' number.")
    if source.task == "classification":
        require(
            labels.dtype == np.int64 and labels.min() >= 0 and labels.max() < data.classes,
            f"The labels must be int64, from 0 to classes - 1 = {data.classes - 1}.",
        )
    require(
        isinstance(source, PooledSource)
        if data.owners is None
        else len(data.owners) == len(labels),
        "Give each row's client in `owners`, or subclass PooledSource, which deals the rows out.",
    )
    again = candidate.make().load(Randomness(0))
    require(
        _are_same(data, again) and data.sha256 == again.sha256,
        "One seed gives two sets. Draw from `randomness` alone.",
    )


def _are_same(first: Dataset, second: Dataset) -> bool:
    return np.array_equal(first.inputs, second.inputs) and np.array_equal(
        first.labels, second.labels
    )
