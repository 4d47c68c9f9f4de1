"""Which items a user rated, from an update of the table of items."""

from typing import Literal

import numpy as np

from fedpriv.arrays import Doubles, Indices
from fedpriv.attacks.findings import TAIL, Finding, against_ceiling, mean_interval, sign_test
from fedpriv.attacks.interface import (
    Background,
    MessageAttack,
    MessageTruth,
    MessageView,
    NotApplicableError,
)
from fedpriv.models.network import trained_parameters

_SEEN = {
    "client_update": "a user's plain upload",
    "first_server": "the first server's share of a user's upload",
    "second_server": "the second server's share of a user's upload",
    "both_servers": "both servers' shares of a user's upload, put together",
    "aggregate": "the sum of a cohort that the user is in",
}


class RatedItems(MessageAttack):
    """Names the items that a user rated, from a plain upload, a sum or the servers' shares."""

    view: Literal["client_update", "first_server", "second_server", "both_servers", "aggregate"] = (
        "client_update"
    )
    method: Literal["support", "sign-split"] = "support"
    """`support` ranks the table's rows by their norm. `sign-split`, for training with sampled
    negatives, takes the smaller of the two groups of rows that point in opposite directions."""

    def description(self) -> str:
        return f"The attacker names the items that a user rated, from {_SEEN[self.view]}."

    def check(self, background: Background) -> None:
        if background.inputs.ndim > 1:
            raise NotApplicableError("The run has no table of rated items.")

    def guess(self, view: MessageView) -> list[Indices]:
        """Returns, for each sighting, the items that it names, the likeliest first."""
        items, width = trained_parameters(view.background.module)[0].shape
        rank = by_sign if self.method == "sign-split" else by_norm
        tables = (seen.update[: items * width].reshape(items, width) for seen in view.sightings)
        return [rank(table.astype(np.float64)) for table in tables]

    def score(self, guesses: list[Indices], truth: MessageTruth) -> Finding:
        counts = np.bincount(truth.inputs[: truth.train_count])
        popular = np.argsort(-counts, kind="stable")
        own, decoys, blind = np.array(
            [
                [
                    precision(ranking, truth.inputs[rows]),
                    precision(ranking, truth.inputs[decoy]),
                    precision(popular, truth.inputs[rows]),
                ]
                for ranking, source in zip(guesses, truth.sources, strict=True)
                for rows, decoy in zip(source.rows, source.decoys, strict=True)
            ]
        ).T
        ceiling, beats_ceiling = against_ceiling(own, decoys, truth.ceiling)
        p_value = max(sign_test(own, blind), sign_test(own, decoys))
        return Finding(
            metric="precision",
            value=float(own.mean()),
            baseline=float(blind.mean()),
            interval=mean_interval(own),
            beats_baseline=p_value <= TAIL,
            p_value=p_value,
            ceiling=ceiling,
            beats_ceiling=beats_ceiling,
            details={"users": len(own), "absent_users_score": float(decoys.mean())},
        )


def by_norm(table: Doubles) -> Indices:
    norms = np.linalg.norm(table, axis=1)
    return np.argsort(-norms, kind="stable")[: np.count_nonzero(norms)]


def by_sign(table: Doubles) -> Indices:
    """For training with sampled negatives, whose rows point against those of the rated items."""
    order = by_norm(table)
    signs = np.sign(table[order] @ table[order[:1]].sum(axis=0))
    sides = [signs == sign for sign in (1, -1) if (signs == sign).any()]
    rated = min(sides, key=np.sum, default=signs != 0)
    return np.concatenate([order[rated], order[~rated]])


def precision(ranking: Indices, rated: Indices) -> float:
    """Returns the share of hits among the first guesses, at most as many as items were rated."""
    return float(np.isin(ranking[: len(rated)], rated).mean()) if len(ranking) else 0.0
