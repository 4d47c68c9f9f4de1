"""Trains again from the start without the client, with new noise, and adds up the privacy."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from fedpriv.forgetting.conditions import keeps_a_class
from fedpriv.forgetting.history import Account, joint_claims
from fedpriv.forgetting.outcome import Outcome
from fedpriv.forgetting.request import Mode, Request
from fedpriv.report.numbers import claim_text
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.result import Run
from fedpriv.runs.runner import Conductor
from fedpriv.watcher import Watcher

_OWN_CLASS = (
    "A class that was read from the data is no remaining client's, and keeps its name and its "
    "output. To lose it, train on a file without those rows."
)


def retrained(
    request: Request, passed_over: dict[Mode, str], folder: RunFolder | None, watcher: Watcher
) -> Run:
    statements = [
        f"The model was trained again from the start without client {request.client}, and any "
        "scales and categories of the inputs were fitted without it. The other clients kept their "
        "ids and rows."
    ]
    outcome = Outcome(
        request=request,
        mode="retrain",
        guarantee={"epsilon": 0.0, "delta": 0.0, "compared_with": "a run without the client"},
        statements=statements + ([_OWN_CLASS] if keeps_a_class(request) else []),
        passed_over=passed_over,
    )
    with ExitStack() as resources:
        return _Retraining(outcome, folder, resources).conduct(watcher)


class _Retraining(Conductor):
    def __init__(self, outcome: Outcome, folder: RunFolder | None, resources: ExitStack) -> None:
        self._outcome = outcome
        super().__init__(outcome.request.experiment, folder, resources)
        outcome.enter(self._ledger)

    def _summary(self, status: str, utility: Mapping[str, Any]) -> dict[str, Any]:
        summary, described = super()._summary(status, utility), self._outcome.described()
        own = Account.of(self._experiment.plan.terms, self._ledger.spending)
        joint = joint_claims([*self._outcome.request.origin.accounts, own])
        described["retraining_alone"] = alone = summary["privacy"]
        if alone[0]["epsilon"]:
            described["statements"].insert(1, _what_adds_up(alone[0], asdict(joint[0])))
        # Each client's own figure would leave out the earlier runs.
        summary.pop("participation", None)
        return summary | {"privacy": list(map(asdict, joint)), "forgetting": described}


def _what_adds_up(alone: Mapping[str, Any], joint: Mapping[str, Any]) -> str:
    together = (
        "An earlier model has no DP guarantee, so together they have none."
        if joint["epsilon"] is None
        else f"With the earlier models it composes to {claim_text(joint)}, which is "
        "what this folder claims."
    )
    return (
        f"Retraining drew new noise, and alone it spent {claim_text(alone)}, as the "
        f"figures by round show. {together}"
    )
