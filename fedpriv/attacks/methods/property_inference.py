"""Property inference (arXiv 1805.04049): something about a client that the task does not need."""

from collections import defaultdict
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from scipy import optimize, special

from fedpriv.arrays import Doubles, Flags, Floats
from fedpriv.attacks.findings import Finding, Truth, auc_finding
from fedpriv.attacks.interface import (
    Background,
    MessageAttack,
    MessageTruth,
    MessageView,
    NotApplicableError,
    Watch,
)

_INVERSE_PENALTY = 100.0


class PropertyInference(MessageAttack):
    """Tells which clients have a property that the task does not need: mirrored inputs."""

    plants = True

    view: Literal["client_update", "aggregate"] = "client_update"
    clients: Annotated[int, Field(ge=2, le=10**5)] = 400
    share: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The share of a marked client's inputs that are mirrored along the last axis."""
    rounds: Annotated[int, Field(ge=1, le=1000)] = 3
    """How many rounds the attacker watches."""
    shadows: Annotated[int, Field(ge=4, le=4000)] = 400
    """How many clients of both kinds the attacker trains in each round, on test rows."""

    def description(self) -> str:
        seen = "single updates" if self.view == "client_update" else "the cohorts' sums"
        return (
            f"In a copy of the run, half of the clients have {self.share:.0%} of their inputs "
            f"mirrored. The server tries to tell which, from {seen}."
        )

    def watch(self) -> Watch:
        return Watch(
            view=self.view,
            first_round=self.first_round,
            rounds=self.rounds,
            clients=self.clients,
            repeats=True,
        )

    def check(self, background: Background) -> None:
        if background.inputs.ndim < 2:
            raise NotApplicableError("Ratings have no inputs that could be mirrored.")

    def plant(self, inputs: NDArray[Any]) -> NDArray[Any]:
        count = round(self.share * len(inputs))
        return np.concatenate([inputs[:count, ..., ::-1], inputs[count:]])

    def shadow_clients(self) -> int:
        return self.shadows

    def guess(self, view: MessageView) -> dict[int, float]:
        """Returns each client's mean score over the sightings that it had a part in."""
        fitted = {
            round: _logistic_fit(_unit_rows(shadows.updates), shadows.planted)
            for round, shadows in view.shadows.items()
        }
        scores = defaultdict(list)
        for sighting in view.sightings:
            weights, offset = fitted[sighting.round]
            score = float(_unit_rows(sighting.update[None])[0] @ weights + offset)
            for client in sighting.clients:
                scores[client].append(score)
        return {client: float(np.mean(some)) for client, some in scores.items()}

    def score(self, guesses: dict[int, float], truth: MessageTruth) -> Finding:
        planted = truth.planted[list(guesses)]
        if planted.all() or not planted.any():
            raise NotApplicableError("Too few clients were seen to have some of both kinds.")
        scores = np.array(list(guesses.values()))
        return auc_finding(scores, Truth(is_member=planted, ceiling=truth.ceiling))


def _unit_rows(updates: Floats) -> Doubles:
    rows = np.nan_to_num(updates).astype(np.float64)
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(norms > 0, norms, 1)


def _logistic_fit(rows: Doubles, classes: Flags) -> tuple[Doubles, float]:
    """Fits within the span of the rows, which are far fewer than their columns."""
    squares, vectors = np.linalg.eigh(rows @ rows.T)
    lengths = np.sqrt(np.maximum(squares, 1e-9))
    features, signs = vectors * lengths, np.where(classes, 1.0, -1.0)

    def loss(point: Doubles) -> tuple[float, Doubles]:
        weights, margins = point[:-1], signs * (features @ point[:-1] + point[-1])
        slopes = -_INVERSE_PENALTY * signs * special.expit(-margins)
        value = weights @ weights / 2 - _INVERSE_PENALTY * special.log_expit(margins).sum()
        return value, np.append(weights + slopes @ features, slopes.sum())

    best = optimize.minimize(loss, np.zeros(len(rows) + 1), jac=True, method="L-BFGS-B").x
    return (vectors @ (best[:-1] / lengths)) @ rows, float(best[-1])
