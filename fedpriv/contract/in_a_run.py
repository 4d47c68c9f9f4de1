"""The clauses that every kind shares. Each plays a small federation that uses the plugin."""

import json
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import tomli_w

from fedpriv.contract.candidate import BreachError, Candidate, NotForItError, require
from fedpriv.contract.trial import Trial, reloaded
from fedpriv.errors import InputError
from fedpriv.experiment.schema import Experiment
from fedpriv.runs.preparation import prepare_site
from fedpriv.runs.result import Run
from fedpriv.runs.runner import carry_out
from fedpriv.settings.validation import validate
from fedpriv.watcher import Watcher

NOT_FINITE = {"poisoning.name": "non-finite", "poisoning.clients": 1}
# Some clients missing, all of them missing, and cohorts that are small or empty from the start.
THIN_COHORTS = ({"sampling.dropout_rate": 0.4}, {"sampling.dropout_rate": 0.999})
SMALL_COHORTS = {"sampling.rate": 0.15, "rounds": 8}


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
    resumed.federation.restore(reloaded(unbroken.federation.snapshot()))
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
