"""The clauses for strategies and their client halves."""

import numpy as np

from fedpriv.contract.candidate import CENTRAL, LOCAL, BreachError, Candidate
from fedpriv.contract.in_a_run import accepted, completed
from fedpriv.contract.trial import Trial

# Batched and single products round differently, by far less than this share of an update.
_ROUNDING = 1e-2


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
