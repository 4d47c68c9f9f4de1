"""The clauses for attacks, which measure a run that has ended and play no part in it."""

from collections.abc import Mapping
from typing import Any

from fedpriv.attacks.findings import NOT_APPLICABLE
from fedpriv.contract.candidate import CENTRAL, LOCAL, BreachError, Candidate, require
from fedpriv.contract.in_a_run import NOT_FINITE, THIN_COHORTS, accepted, completed


def finding(candidate: Candidate) -> None:
    """It also settles on the first small experiment that the attack applies to."""
    for content in candidate.contents():
        candidate.content = content
        run = completed(candidate.experiment({}))
        if run.summary["leakage"][0]["verdict"] != NOT_APPLICABLE:
            run._repr_html_()
            return
    raise BreachError("It applies to none of the small experiments, so it went untested.", "check")


def determinism(candidate: Candidate) -> None:
    require(
        _entry(candidate) == _entry(candidate),
        "Two runs with one seed give other findings. Draw from view.background.randomness alone.",
    )


def non_finite_input(candidate: Candidate) -> None:
    _measure(candidate, NOT_FINITE)


def dropouts(candidate: Candidate) -> None:
    _measure(candidate, *THIN_COHORTS)


def ceiling(candidate: Candidate) -> None:
    """A finding that beats a true guarantee fails the run, so it would be a false alarm."""
    loud = (mode | {"privacy.noise_multiplier": 100.0} for mode in (LOCAL, CENTRAL))
    completed(accepted(candidate, *loud)[0])


def _measure(candidate: Candidate, *changes: Mapping[str, Any]) -> None:
    for experiment in accepted(candidate, *changes):
        completed(experiment)


def _entry(candidate: Candidate) -> dict[str, Any]:
    (entry,) = completed(candidate.experiment({})).summary["leakage"]
    return {key: value for key, value in entry.items() if key != "seconds"}
