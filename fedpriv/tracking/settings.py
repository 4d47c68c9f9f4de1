"""The `[tracking]` table, and what it lets a tracker be sent.

A log is read by more people than a run's folder. So whatever is not known to be covered by the
guarantee, or to be a score on the test rows, is left out or is labelled.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from fedpriv.paths import user_path
from fedpriv.settings.base import Settings

SQLITE = "sqlite:///"

_Text = Annotated[str, Field(min_length=1, max_length=4096)]

Table = Mapping[str, Any]

NOT_PRIVATE = "not_private/"
_OBSERVERS = ("public", "server")
_OF_THE_MECHANISM = {"epsilon": "privacy/epsilon_public", "clip_norm": "privacy/clip_norm"}


class TrackingSettings(Settings):
    tensorboard: _Text | None = None
    """The folder to log to, from the working directory. Each run gets a folder in it."""
    mlflow: _Text | None = None
    """An MLflow server, as `"http://host:5000"`, or a database file, as `"sqlite:///mlflow.db"`."""
    mlflow_experiment: _Text = "fedpriv"
    """The MLflow experiment that the runs are filed under. It is made if it is missing."""
    not_private: bool = False
    """Also logs what no guarantee covers, under names that start with `not_private/`: the seed,
    the updates' norms, the strategy's numbers, leakage, cost and a study's tuning runs."""

    # Paths are made absolute, so that a run that resumes elsewhere finds the same log.
    @field_validator("tensorboard")
    @classmethod
    def _is_a_folder(cls, folder: str) -> str:
        if "://" in folder:
            raise ValueError("is a URL. Give a folder on this machine.")
        return str(user_path(folder).absolute())

    @field_validator("mlflow")
    @classmethod
    def _is_a_place(cls, place: str) -> str:
        if place.startswith(SQLITE) and (file := place.removeprefix(SQLITE)):
            return f"{SQLITE}{user_path(file).absolute()}"
        url = urlsplit(place)
        if url.scheme not in ("http", "https") or not url.hostname:
            raise ValueError(
                'is neither a server nor a database file. Write it like "http://host:5000" or '
                f'"{SQLITE}mlflow.db".'
            )
        if url.username:
            raise ValueError(
                "holds a login, which would be written into the run's folder and report. Put it in "
                "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD."
            )
        return place


def settings_of(content: Table) -> dict[str, Any]:
    """Returns the experiment's settings by their dotted keys."""
    tables = {key: value for key, value in content.items() if key not in ("tracking", "seed")}
    seed = f"{NOT_PRIVATE}seed" if _noise_follows_seed(content) else "seed"
    return dict(_leaves(tables, ".")) | {seed: content["seed"]}


def numbers_of_round(line: Table) -> dict[str, float]:
    """Takes a line of `metrics.jsonl`, whose other plain numbers are scores."""
    named = {}
    for key, value in line.items():
        if isinstance(value, Mapping):
            named[NOT_PRIVATE + ("updates" if key == "not_private" else key)] = value
        elif key != "round":
            named[_OF_THE_MECHANISM.get(key, f"utility/{key}")] = value
    return _numbers(named)


def numbers_of_result(summary: Table) -> dict[str, float]:
    epsilons = {f"epsilon_{claim['observer']}": claim["epsilon"] for claim in _claims(summary)}
    if any(claim["epsilon"] and claim["simulated"] for claim in _claims(summary)):
        epsilons["epsilon_is_simulated"] = 1
    leakage = {
        f"{found['attack']}/{found['view']}/{found['metric']}": found["value"]
        for found in summary["leakage"]
    }
    uncovered = {"leakage": leakage, "cost": summary["cost"]}
    return _numbers({"result": {**summary["utility"], **epsilons}, NOT_PRIVATE[:-1]: uncovered})


def note_on(content: Table, summary: Table | None = None) -> str:
    """Says what the epsilons mean. Without a summary the run is still going."""
    privacy = content["privacy"]
    if privacy["mode"] == "none":
        return "This run has no DP guarantee, against anyone."
    sentences = [
        "privacy/epsilon_public is what has been spent against whoever sees the models: unit "
        f"{privacy['unit']}, adjacency {privacy.get('adjacency')}, delta {privacy.get('delta')}.",
        *map(_claim_sentence, _claims(summary) if summary else ()),
        f"No guarantee covers the scores, or anything under {NOT_PRIVATE}.",
    ]
    if _noise_follows_seed(content):
        sentences.append(
            "The noise follows the seed, and whoever knows or guesses the seed can remove it. So "
            "these epsilons are simulated."
        )
    if summary and summary["data"].get("tests_repeat_training"):
        sentences.append("The test rows repeat training rows, so the scores are training scores.")
    return " ".join(sentences)


def _claims(summary: Table) -> list[Table]:
    return [claim for claim in summary["privacy"] if claim["observer"] in _OBSERVERS]


def _claim_sentence(claim: Table) -> str:
    against = f'Against the observer "{claim["observer"]}"'
    if claim["epsilon"] is None:
        return f"{against} the run has no guarantee."
    mark = " (simulated)" if claim["simulated"] else ""
    return (
        f"{against} the run has result/epsilon_{claim['observer']}{mark}: "
        f"unit {claim['unit']}, adjacency {claim['adjacency']}, delta {claim['delta']}."
    )


def _noise_follows_seed(content: Table) -> bool:
    privacy = content["privacy"]
    return bool(privacy["mode"] != "none" and privacy.get("randomness") != "secure")


def _numbers(table: Table) -> dict[str, float]:
    return {
        name: float(value)
        for name, value in _leaves(table, "/")
        if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
    }


def _leaves(table: Table, joint: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        # MLflow refuses other signs in a name, and a key may be a user's column or class.
        name = prefix + re.sub(r"[^\w/-]", "_", str(key))
        if isinstance(value, Mapping):
            yield from _leaves(value, joint, name + joint)
        else:
            yield name, value
