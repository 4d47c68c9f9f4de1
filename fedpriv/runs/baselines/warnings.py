"""Warns of a model that is no better than trivial, or than training alone, and names the cause."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from fedpriv.experiment.schema import Experiment
from fedpriv.report import baselines
from fedpriv.report.baselines import ALONE, NO_NOISE, NO_PRIVACY, RUN, TRIVIAL, error_of
from fedpriv.report.text import score_text
from fedpriv.runs.diagnosis import unit_that_is_meant

# A model has learnt something once it has this share less error than the trivial predictor.
_LEAST_GAIN = 0.05
_GOOD_AUC = 0.75


def baseline_warnings(experiment: Experiment, summary: Mapping[str, Any]) -> Iterator[str]:
    """`summary` needs `utility`, `data` and `not_private`."""
    if not (found := baselines.baselines_in(summary)):
        return
    metric, scores = found["metric"], baselines.scores_in(summary)
    errors = {name: error_of(metric, score) for name, score in scores.items()}
    # On few test rows, chance alone moves an error by about this share of itself.
    gain = max(_LEAST_GAIN, 1 / math.sqrt(summary["data"]["test_rows"] or math.inf))
    if TRIVIAL in found and errors[RUN] >= (bar := (1 - min(gain, 0.5)) * errors[TRIVIAL]):
        guess = baselines.GUESSES[found[TRIVIAL]["kind"]]
        otherwise = _why_nothing_is_learnt(summary, errors.get(ALONE, math.inf) < bar)
        yield (
            f"The model is {'hardly' if errors[RUN] < errors[TRIVIAL] else 'no'} better than "
            f"answering with {guess}: {_against(metric, scores[RUN], scores[TRIVIAL])}. "
            f"{_cause(experiment, errors, bar, otherwise)}"
        )
    elif ALONE in found:
        own = found[ALONE].get("run_on_those_rows", summary["utility"])[metric]
        if error_of(metric, own) >= errors[ALONE]:
            # Privacy is the cause if a twin, on all rows, gains most of what is lacking on those.
            bar = errors[RUN] - (error_of(metric, own) - errors[ALONE]) / 2
            yield (
                "The model is no better than each client training alone: "
                f"{_against(metric, own, scores[ALONE])}. "
                f"{_cause(experiment, errors, bar, _why_alone_is_enough(experiment))}"
            )


def _against(metric: str, own: float, other: float) -> str:
    return f"{score_text(metric, own)} against {score_text(metric, other)}"


def _cause(experiment: Experiment, errors: Mapping[str, float], bar: float, otherwise: str) -> str:
    """The first thing without which the error would be under `bar` is taken for the cause."""
    if errors.get(NO_NOISE, math.inf) < bar:
        return f"The likely cause is the noise: the run does better without it. {_less(experiment)}"
    if errors.get(NO_PRIVACY, math.inf) < bar:
        if NO_NOISE not in errors and experiment.plan.noise_multiplier:
            return f"The likely cause is the noise, or else the clipping. {_less(experiment)}"
        return (
            "The likely cause is steps of the wrong length: the run does better without clipping, "
            "at another step size. Change privacy.clip_norm or the learning rates, or leave them "
            "out."
        )
    if experiment.poisoners:
        return "The likely cause is the poisoners. Try another strategy.rule."
    if experiment.plan.noise_multiplier and not errors.keys() & {NO_NOISE, NO_PRIVACY}:
        return (
            "The likely cause is the noise, which evaluation.baselines = true would confirm. "
            f"{_less(experiment)}"
        )
    return otherwise


def _less(experiment: Experiment) -> str:
    """Returns how to get less noise."""
    if unit := unit_that_is_meant(experiment):
        return f'With so few clients, set privacy.unit = "{unit}".'
    if experiment.privacy.mode == "local":
        return 'Raise privacy.epsilon, or set privacy.mode = "distributed", which adds less.'
    return f"Raise privacy.epsilon, or train a smaller model or on more {experiment.privacy.unit}s."


def _why_nothing_is_learnt(summary: Mapping[str, Any], clients_learn: bool) -> str:
    if (auc := summary["utility"].get("auc") or 0) >= _GOOD_AUC:
        return (
            "The likely cause is a rare class: the model ranks rows well, with an AUC of "
            f"{auc:.2f}, and seldom picks that class. Set training.class_weights, or use another "
            "threshold."
        )
    if clients_learn:
        return (
            "Clients do better alone, so the likely cause is too little training, or clients whose "
            "rows differ. Raise rounds or the learning rates, or set evaluation.fine_tune = true."
        )
    return (
        "The likely cause is too little training, or inputs that say little about the label. Raise "
        "rounds, and check the label and the columns."
    )


def _why_alone_is_enough(experiment: Experiment) -> str:
    remedy = "" if experiment.is_personal else ", or set evaluation.fine_tune = true"
    return (
        "The likely cause is not privacy: the clients' rows differ, or each has enough of its own, "
        f"or the run is too short. Raise rounds{remedy}."
    )
