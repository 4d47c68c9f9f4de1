"""Membership inference on the final model: was this record, or this client, trained on?"""

from dataclasses import replace
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from fedpriv.arrays import Doubles
from fedpriv.attacks import membership_scores as scores
from fedpriv.attacks.findings import Finding
from fedpriv.attacks.interface import ModelAttack
from fedpriv.attacks.roc import auc_finding
from fedpriv.attacks.truths import Truth
from fedpriv.attacks.views import FinalModelView, Unit
from fedpriv.models.scoring import label_log_probabilities
from fedpriv.settings.base import OnlyWith

_CALIBRATED = OnlyWith("method", "base", "lira", "rmia")
_NAMES = {"base": "BASE", "lira": "LiRA", "rmia": "RMIA"}


class Membership(ModelAttack):
    """Was this record or client trained on? BASE, LiRA, RMIA or a threshold on the loss."""

    method: Literal["base", "lira", "rmia", "loss"] = "base"
    """For the label's probability p, and p_k under each reference: `base` is ln p - ln mean(p_k),
    and `rmia` that ratio's rank among all records. `lira` is a ratio of normal densities on the log
    odds, with pooled variances. `loss` is ln p alone."""
    unit: Unit = "record"
    """Whose membership to test. A client's score is the mean of its records'."""
    references: Annotated[int, Field(ge=2, le=256), _CALIBRATED] = 4
    """How many reference runs to train: an even number, and at least 4 for `lira`."""
    offline: Annotated[bool, _CALIBRATED] = False
    """Uses only the references that did not train on the record. BASE weighs them by 0.33; RMIA
    tunes its weight on one reference, or takes 0.3 if there are two."""

    @field_validator("references")
    @classmethod
    def _comes_in_pairs(cls, references: int) -> int:
        if references % 2:
            raise ValueError(
                f"is odd, but references train in pairs on opposite halves. Set it to "
                f"{references + 1}."
            )
        return references

    @model_validator(mode="after")
    def _can_fit_a_variance(self) -> Self:
        if self.method == "lira" and self.references < 4:
            raise ValueError(
                'attacks.method = "lira" fits a variance, which takes two references on each side. '
                "Set attacks.references to at least 4."
            )
        return self

    def description(self) -> str:
        help = "by its loss alone"
        if self.method != "loss":
            form = "offline" if self.offline else "online"
            help = f"by {form} {_NAMES[self.method]}, with {self.references} reference models"
        return (
            f"The attacker sees only the final model. It tries to tell the {self.unit}s that were "
            f"trained on from others like them, {help}."
        )

    def secret_unit(self) -> Unit:
        return self.unit

    def reference_runs(self) -> int:
        return 0 if self.method == "loss" else self.references

    def guess(self, view: FinalModelView) -> Doubles:
        # Logits that overflowed say nothing either way.
        with np.errstate(all="ignore"):
            by_record = np.nan_to_num(self._record_scores(view), posinf=0, neginf=0)
        owners = view.candidate_of_record
        return np.bincount(owners, by_record) / np.bincount(owners)

    def score(self, guesses: Doubles, truth: Truth) -> Finding:
        found = auc_finding(guesses, truth)
        return replace(found, details=found.details | {"references": self.reference_runs()})

    def _record_scores(self, view: FinalModelView) -> Doubles:
        signal = scores.log_odds if self.method == "lira" else label_log_probabilities
        target = signal(view.logits, view.labels)
        if self.method == "loss":
            return target
        references = np.stack([signal(logits, view.labels) for logits in view.reference_logits])
        method = {"base": scores.base, "lira": scores.lira, "rmia": scores.rmia}[self.method]
        return method(target, references, view.in_reference, offline=self.offline)
