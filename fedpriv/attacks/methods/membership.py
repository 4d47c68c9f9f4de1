"""Membership inference on the final model: was this record, or this client, in the training?

`target` has an entry for each record, and `references` and `inside` a row for each reference.
An offline score uses only the references that did not train on the record.
"""

from dataclasses import replace
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, field_validator, model_validator
from scipy import special

from fedpriv.arrays import Doubles, Flags, Floats, Indices
from fedpriv.attacks.findings import Finding, Truth, auc_finding, auc_with_interval
from fedpriv.attacks.interface import FinalModelView, ModelAttack, Unit
from fedpriv.settings.base import OnlyWith
from fedpriv.tasks.scores import label_log_probabilities

# LeakPro's weight for offline BASE, and the weight for offline RMIA where none can be tuned.
_BASE_WEIGHT = 0.33
_USUAL_RMIA_WEIGHT = 0.3
_LEAST_DEVIATION = 1e-12

_CALIBRATED = OnlyWith("method", "base", "lira", "rmia")
_NAMES = {"base": "BASE", "lira": "LiRA", "rmia": "RMIA"}


def log_odds(logits: Floats, labels: Indices) -> Doubles:
    """Returns ln(p / (1 - p)) of the label, without the rounding of a p near 1."""
    wide, is_label = logits.astype(np.float64), np.arange(logits.shape[1]) == labels[:, None]
    return wide[is_label] - special.logsumexp(np.where(is_label, -np.inf, wide), axis=1)


def base(target: Doubles, references: Doubles, inside: Flags, *, offline: bool) -> Doubles:
    """BASE (arXiv 2505.24089), on the labels' log probabilities."""
    if offline:
        return target - _BASE_WEIGHT * _log_mean(references, ~inside)
    return target - _log_mean(references, np.ones_like(inside))


def rmia(target: Doubles, references: Doubles, inside: Flags, *, offline: bool) -> Doubles:
    """RMIA at gamma = 1, on the labels' log probabilities. The population is all the records."""
    if offline:
        ratios = _offline_ratios(target, references, inside, _tuned_weight(references, inside))
    else:
        ratios = base(target, references, inside, offline=False)
    return np.searchsorted(np.sort(ratios), ratios) / len(ratios)


def lira(target: Doubles, references: Doubles, inside: Flags, *, offline: bool) -> Doubles:
    """LiRA (arXiv 2112.03570), on the labels' log odds, with one variance for all records."""
    centre_out, deviation_out = _fit(references, ~inside)
    if offline:
        return (target - centre_out) / deviation_out
    centre_in, deviation_in = _fit(references, inside)
    far_out, far_in = (target - centre_out) / deviation_out, (target - centre_in) / deviation_in
    return (far_out**2 - far_in**2) / 2 + np.log(deviation_out / deviation_in)


def _log_mean(logs: Doubles, chosen: Flags) -> Doubles:
    return special.logsumexp(logs, axis=0, b=chosen / chosen.sum(axis=0))


def _fit(references: Doubles, chosen: Flags) -> tuple[Doubles, float]:
    centres = references.mean(axis=0, where=chosen)
    squares = np.sum((references - centres) ** 2, where=chosen)
    return centres, max(float(np.sqrt(squares / (chosen.sum() - len(centres)))), _LEAST_DEVIATION)


def _offline_ratios(target: Doubles, references: Doubles, inside: Flags, weight: float) -> Doubles:
    typical = (1 + weight) / 2 * np.exp(_log_mean(references, ~inside)) + (1 - weight) / 2
    return target - np.log(typical)


def _tuned_weight(references: Doubles, inside: Flags) -> float:
    """Attacks the first reference with all but itself and its twin."""
    if len(references) < 4:
        return _USUAL_RMIA_WEIGHT

    def auc(weight: float) -> float:
        ratios = _offline_ratios(references[0], references[2:], inside[2:], weight)
        return auc_with_interval(ratios[inside[0]], ratios[~inside[0]])[0]

    return max(np.linspace(0, 1, 11).tolist(), key=auc)


class Membership(ModelAttack):
    """Was this record or client trained on? BASE, LiRA, RMIA or a threshold on the loss."""

    label_kinds = (*ModelAttack.label_kinds, "several", "tokens")

    method: Literal["base", "lira", "rmia", "loss"] = "base"
    """For the label's probability p, and p_k under each reference: `base` is ln p - ln mean(p_k),
    and `rmia` that ratio's rank among all records. `lira` is a ratio of normal densities on the log
    odds, with pooled variances. `loss` is ln p alone. For a label on each token, p is their
    geometric mean."""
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
        signal = log_odds if self.method == "lira" else label_log_probabilities
        target = signal(view.logits, view.labels)
        if self.method == "loss":
            return target
        references = np.stack([signal(logits, view.labels) for logits in view.reference_logits])
        method = {"base": base, "lira": lira, "rmia": rmia}[self.method]
        return method(target, references, view.in_reference, offline=self.offline)
