"""Turns a study's best arm into an experiment whose noise is secret on own data."""

import itertools
from collections.abc import Sequence
from contextlib import chdir
from pathlib import Path
from typing import Any

from fedpriv.errors import InputError
from fedpriv.experiment.overrides import apply_overrides, dotted
from fedpriv.experiment.schema import load_experiment
from fedpriv.studies.scores import ArmResult

_RANDOMNESS = "privacy.randomness"
# Each has values that only seeded noise allows. Those whose loss changes least come first.
_OF_A_SIMULATION = ("privacy.masks", "strategy.layout", "privacy.adjacency", "poisoning")


def for_real_use(best: ArmResult, folder: Path) -> dict[str, Any]:
    """Returns its settings, less the seeding and the fewest others that would stop it running."""
    (written,) = (each.content for each in best.arm.candidates if each.tuned == best.tuned)
    unseeded = [] if best.settings["privacy"].get("randomness") == "secure" else [_RANDOMNESS]
    choices = (
        [*unseeded, *some]
        for count in range(len(_OF_A_SIMULATION) + 1)
        for some in itertools.combinations(_OF_A_SIMULATION, count)
    )
    # Where none helps, running it gives the user the reason.
    dropped = next((keys for keys in choices if _loads(_without(written, keys), folder)), unseeded)
    return _without(best.settings, ["engine", *dropped])


def _without(content: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    present = {*content, *dict(dotted(content))}
    return apply_overrides(content, {key: None for key in keys if key in present})


def _loads(content: dict[str, Any], folder: Path) -> bool:
    try:
        with chdir(folder):
            load_experiment(content)
    except InputError:
        return False
    return True
