"""What a model made of some rows, for any kind of label, in a form that always fits in memory."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedpriv.arrays import Doubles, Indices
from fedpriv.data.row_format import IGNORED, LabelKind, label_kind
from fedpriv.tasks.scores import label_log_probabilities, labels_auc, regression_utility, utility


class Fits(NamedTuple):
    """For each row: the usual loss summed over its labels, how many are right, and their count."""

    loss: Doubles
    right: Doubles
    labels: Doubles

    @property
    def mean_loss(self) -> Doubles:
        """A row without a label has zero."""
        return self.loss / np.maximum(self.labels, 1)

    def at(self, places: Indices) -> "Fits":
        return Fits(*(part[places] for part in self))


class TokenAnswers(NamedTuple):
    """Each is [rows, tokens], and means nothing where a token has no label."""

    loss: NDArray[Any]
    chosen: NDArray[Any]
    # How many classes the model puts before the true one
    ranks: NDArray[Any]


@dataclass(frozen=True)
class Answers:
    """`outputs` is [rows, outputs]. For tokens it is [labelled tokens, classes], if it is kept."""

    labels: NDArray[Any]
    outputs: NDArray[Any] | None
    tokens: TokenAnswers | None = None

    @property
    def kind(self) -> LabelKind:
        return label_kind(self.labels)

    @property
    def is_real(self) -> bool:
        return self.labels.dtype.kind == "f"

    @cached_property
    def truth(self) -> NDArray[Any]:
        """The labels, or those of the tokens that have one."""
        return self.labels[self.labels != IGNORED] if self.tokens else self.labels

    @cached_property
    def chosen(self) -> NDArray[Any]:
        """The model's answer for each entry of `truth`."""
        if self.tokens:
            return self.tokens.chosen[self.labels != IGNORED]
        if self.kind == "class":
            return self._outputs.argmax(axis=1)
        outputs = self._outputs.reshape(self.labels.shape)
        return outputs if self.is_real else outputs > 0

    @cached_property
    def ranks(self) -> NDArray[Any]:
        """How many classes come before each true one. A tie goes to the earlier, as in `chosen`."""
        if self.tokens:
            return self.tokens.ranks[self.labels != IGNORED]
        return ranks_of(self._outputs, self.labels)

    @cached_property
    def fits(self) -> Fits:
        labels = self.labels.reshape(len(self.labels), -1)
        counts = np.full(len(labels), float(labels.shape[1]))
        if self.tokens:
            has_label = labels != IGNORED
            loss = np.where(has_label, self.tokens.loss, 0).sum(axis=1, dtype=np.float64)
            right = (self.tokens.chosen == labels).sum(axis=1, dtype=np.float64)
            return Fits(loss, right, has_label.sum(axis=1, dtype=np.float64))
        if self.is_real:
            errors = self._outputs.astype(np.float64) - labels
            return Fits(np.square(errors).sum(axis=1) / 2, 0 * counts, counts)
        right = (self.chosen.reshape(labels.shape) == labels).sum(axis=1, dtype=np.float64)
        if self.kind == "class":
            return Fits(-label_log_probabilities(self._outputs, self.labels), right, counts)
        outputs = self._outputs.astype(np.float64)
        return Fits(np.logaddexp(0, np.where(labels, -outputs, outputs)).sum(axis=1), right, counts)

    @property
    def _outputs(self) -> NDArray[Any]:
        assert self.outputs is not None
        return self.outputs

    def utility(self, label_scale: float) -> dict[str, float | None]:
        """Returns the usual scores, by name. Each label counts once, in whichever row it is."""
        if self.is_real:
            return regression_utility(self._outputs, self.labels, label_scale)
        if self.kind == "class":
            return utility(self._outputs, self.labels)
        loss, right, count = (float(part.sum()) for part in self.fits)
        accuracy, loss = (right / count, loss / count) if count else (np.nan, np.nan)
        if self.tokens:
            return {"accuracy": accuracy, "loss": loss, "perplexity": float(np.exp(loss))}
        return {"accuracy": accuracy, "auc": labels_auc(self._outputs, self.labels), "loss": loss}


def ranks_of(logits: NDArray[Any], labels: Indices) -> Indices:
    """Takes [n, classes] and [n]."""
    own = logits[np.arange(len(labels)), labels][:, None]
    is_earlier = np.arange(logits.shape[1]) < labels[:, None]
    return np.count_nonzero((logits > own) | ((logits == own) & is_earlier), axis=1)
