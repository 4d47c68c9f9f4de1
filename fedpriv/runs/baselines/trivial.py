"""The trivial predictor: it ignores its inputs, and answers as the training labels do."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor, nn

from fedpriv.arrays import Doubles
from fedpriv.data.dataset import Dataset
from fedpriv.data.row_format import IGNORED
from fedpriv.engine.client_half import Site
from fedpriv.experiment.schema import Experiment
from fedpriv.models.network import Network
from fedpriv.runs.scoring import metrics_for, scorer_for
from fedpriv.tasks.answers import Answers

# Added to each count, so that a label which was never trained on is not impossible.
_UNSEEN = 0.5


class _Constant(nn.Module):
    def __init__(self, answer: Doubles, places: tuple[int, ...]) -> None:
        super().__init__()
        self.answer = nn.Parameter(torch.tensor(answer, dtype=torch.float32))
        self._places = places

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.answer.expand(len(inputs[0]), *self._places, -1).clone()


def trivial_predictor(experiment: Experiment, site: Site) -> dict[str, Any]:
    """It is scored as a model is, so it has each of the run's scores."""
    data = site.data
    answer = _answer(data)
    if experiment.task == "ratings":
        labels = experiment.population.personal_tests.labels
        answers = Answers(labels, np.tile(answer, (len(labels), 1)))
        own = metrics_for(experiment, site).of(answers, data)
        return {"scores": {"rmse": answers.utility(1)["rmse"]} | own, "kind": "number"}
    network = Network(_Constant(answer, data.labels.shape[1:] * (data.label_kind == "tokens")))
    site = replace(site, task=replace(site.supervised, network=network))
    score = scorer_for(replace(experiment, is_personal=False), site)
    return {"scores": score(network.first_weights()), "kind": data.label_kind}


def _answer(data: Dataset) -> Doubles:
    """Returns the labels' mean, or the logits of their frequencies."""
    labels = data.labels[: data.train_count]
    if data.label_kind in ("number", "numbers"):
        return labels.reshape(len(labels), -1).mean(axis=0, dtype=np.float64)
    if data.label_kind == "several":
        return special.logit((labels.sum(axis=0) + _UNSEEN) / (len(labels) + 2 * _UNSEEN))
    return np.log(np.bincount(labels[labels != IGNORED], minlength=data.classes) + _UNSEEN)
