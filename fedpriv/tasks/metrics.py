"""Further scores that an experiment asks for: built-in ones by name, and the user's functions."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fedpriv.data.dataset import Dataset
from fedpriv.data.row_format import IGNORED, LABEL_WORDS, LabelKind
from fedpriv.errors import InputError
from fedpriv.settings import plugins
from fedpriv.settings.base import did_you_mean, show
from fedpriv.settings.plugins import OBJECT_PREFIX
from fedpriv.tasks.answers import Answers

_TOP = re.compile(r"top_([1-9][0-9]{0,8})")
_MOST_LOGITS = 2**26
_OF_CLASSES: tuple[LabelKind, ...] = ("class", "tokens", "several")

_log = logging.getLogger("fedpriv")


def _counts(answers: Answers, classes: int, *, is_pooled: bool) -> tuple[Any, Any, Any]:
    """Returns how often each class was found, was chosen and was true.

    Of two classes only the second counts, and of more those that occur, as in scikit-learn.
    """
    truth, chosen = answers.truth, answers.chosen
    if answers.kind == "several":
        counts = np.stack([marks.sum(axis=0) for marks in (truth & chosen, chosen, truth)])
    else:
        size = max(classes, chosen.max(initial=0) + 1)
        counts = np.stack(
            [np.bincount(c, minlength=size) for c in (truth[truth == chosen], chosen, truth)]
        )
        counts = counts[:, 1:] if size == 2 and not is_pooled else counts[:, counts.any(axis=0)]
    found, said, true = counts.sum(axis=1, keepdims=True) if is_pooled else counts
    return found, said, true


def _f_score(recalls: float, answers: Answers, data: Dataset, *, is_pooled: bool = False) -> float:
    """`recalls` is the weight of recall in the harmonic mean: 0 gives precision."""
    found, said, true = _counts(answers, data.classes, is_pooled=is_pooled)
    divisors = (1 - recalls) * said + recalls * true
    return float(np.mean(found / np.where(divisors > 0, divisors, 1)))


def _top(count: int, answers: Answers, data: Dataset) -> float:
    return float(np.mean(answers.ranks < count))


def _mean_absolute_error(answers: Answers, data: Dataset) -> float:
    return float(np.abs(answers.chosen - answers.truth).mean()) * data.label_scale


def _own(function: Callable[..., Any], answers: Answers, data: Dataset) -> float:
    """Real numbers are in the label's own unit. It gets copies, which it may change."""
    if not answers.is_real:
        return float(function(np.array(answers.outputs), answers.truth.copy()))
    centre = (data.preprocessing or {}).get("label", {}).get("centre", 0.0)
    sides = (answers.chosen, answers.truth)
    return float(function(*(centre + data.label_scale * own.astype(np.float64) for own in sides)))


_Measure = Callable[[Answers, Dataset], float]
_BUILT_IN: dict[str, tuple[_Measure, tuple[LabelKind, ...]]] = {
    "f1": (partial(_f_score, 0.5), _OF_CLASSES),
    "micro_f1": (partial(_f_score, 0.5, is_pooled=True), _OF_CLASSES),
    "precision": (partial(_f_score, 0.0), _OF_CLASSES),
    "recall": (partial(_f_score, 1.0), _OF_CLASSES),
    "mae": (_mean_absolute_error, ("number", "numbers")),
}


@dataclass(frozen=True)
class Metrics:
    measures: Mapping[str, _Measure]
    # The names of the user's
    own: tuple[str, ...]

    @classmethod
    def named(cls, asked: Mapping[str, Any], kind: LabelKind) -> "Metrics":
        """Takes `evaluation.metrics`. Raises InputError."""
        own = [n for n, source in asked.items() if callable(source) or ":" in source]
        measures = {
            name: partial(_own, _function(source, name)) if name in own else _built_in(source, kind)
            for name, source in asked.items()
        }
        return cls(measures, tuple(own))

    @property
    def reads_outputs(self) -> bool:
        return bool(self.own)

    def require_working(self, data: Dataset) -> None:
        """Tries the user's on made-up outputs for the test rows. Raises InputError."""
        for name in self.own:
            _try(self.measures[name], f"evaluation.metrics.{name}", data)

    def of(self, answers: Answers, data: Dataset) -> dict[str, float | None]:
        """One that fails has no value, so that it cannot end a run whose budget is being spent."""
        found: dict[str, float | None] = dict.fromkeys(self.measures)
        if not len(answers.truth) or np.isnan(answers.fits.loss).any():
            return found
        for name, measure in self.measures.items():
            try:
                found[name] = measure(answers, data)
            except Exception as error:
                _log.warning("evaluation.metrics.%s has no value this time: %r", name, error)
        return found


def _built_in(name: str, kind: LabelKind) -> _Measure:
    measure, kinds = _BUILT_IN.get(name, (None, ()))
    if top := _TOP.fullmatch(name):
        measure, kinds = partial(_top, int(top[1])), ("class", "tokens")
    if measure is None:
        known = [*_BUILT_IN, "top_5"]
        raise InputError(
            f"evaluation.metrics has {show(name)}, which is not built in. "
            f"{did_you_mean(name, known)}"
            f'Use {", ".join(known)} or another top_K, or name your own as "file.py:function".'
        )
    if kind not in kinds:
        raise InputError(
            f"evaluation.metrics has {show(name)}, which is not for data with {LABEL_WORDS[kind]}. "
            "Remove it."
        )
    return measure


def _function(source: Any, name: str) -> Callable[..., Any]:
    key = f"evaluation.metrics.{name}"
    if isinstance(source, str) and source.startswith(OBJECT_PREFIX):
        raise InputError(
            f"{key} was given from Python, and a run folder holds no code. Give it again, or save "
            'it in a file and name it as "file.py:function".'
        )
    return source if callable(source) else plugins.lookup("model", source, key=key)


def _try(measure: _Measure, key: str, data: Dataset) -> None:
    labels = data.labels[data.test_rows]
    if data.label_kind == "tokens":
        labels = labels[labels != IGNORED]
        if (logits := len(labels) * data.classes) > _MOST_LOGITS:
            raise InputError(
                f"{key} would be given {logits:,} logits, and the limit is {_MOST_LOGITS:,}. Use "
                "fewer test rows, or a built-in metric, which needs no logits to be kept."
            )
    if not len(labels):
        return
    outputs = np.random.default_rng(0).standard_normal((len(labels), data.classes), np.float32)
    try:
        measure(Answers(labels, outputs), data)
    except Exception as error:
        is_real = labels.dtype.kind == "f"
        shape = list(labels.shape if is_real else outputs.shape)
        raise InputError(
            f"{key} does not work: {error!r}. It must take NumPy arrays of "
            f"{'predictions' if is_real else 'logits'} {shape} and labels {list(labels.shape)}, "
            "in that order, and return one number."
        ) from error
