"""The published scores of passive membership inference. A high score means member.

`target` has an entry for each record, and `references` and `inside` a row for each reference.
An offline score uses only the references that did not train on the record.
"""

import numpy as np
from scipy import special

from fedpriv.arrays import Doubles, Flags, Floats, Indices
from fedpriv.attacks.roc import auc_with_interval

# LeakPro's weight for offline BASE, and the weight for offline RMIA where none can be tuned.
_BASE_WEIGHT = 0.33
_USUAL_RMIA_WEIGHT = 0.3
_LEAST_DEVIATION = 1e-12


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
