"""The loss that a run's settings ask for, checked against its data and model."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from fedpriv.data.dataset import Dataset
from fedpriv.errors import InputError
from fedpriv.experiment.schema import Experiment
from fedpriv.models.losses import Loss
from fedpriv.settings import plugins
from fedpriv.settings.plugins import OBJECT_PREFIX
from fedpriv.settings.validation import did_you_mean, one_of, show


def loss_for(experiment: Experiment) -> Loss:
    training, data = experiment.training, experiment.population.data
    if "loss" in experiment.client_half.ignores:
        return Loss()
    if training.loss is not None:
        return _custom_loss(training.loss, training.table()["loss"], data)
    if (asked := training.class_weights) is None:
        return Loss()
    given = f"training.class_weights = {show(asked)}"
    if experiment.task != "classification":
        raise InputError(f"{given} needs classes, and this task is {experiment.task}. Remove it.")
    if isinstance(asked, str):
        if experiment.data.plugin.splitter.has_claim:
            raise InputError(
                f"{given} counts the labels without noise, so one row would change every "
                "other's weight. Give weights from public knowledge, as a table by label."
            )
        counts = np.bincount(data.labels[experiment.population.partition.rows])
        present = np.flatnonzero(counts)
        weights = np.ones(data.classes)
        weights[present] = counts.sum() / (len(present) * counts[present])
        return Loss(class_weights=tuple(weights.tolist()))
    if isinstance(asked, Mapping):
        return Loss(class_weights=_in_class_order(asked, data, given))
    if len(asked) != data.classes:
        raise InputError(
            f"{given} has {len(asked)} weights for {data.classes} classes. Give one for each, in "
            f"the order {show(_class_names(data))}."
        )
    return Loss(class_weights=tuple(asked))


def _class_names(data: Dataset) -> list[str]:
    return list(data.class_names or map(str, range(data.classes)))


def _in_class_order(asked: Mapping[str, float], data: Dataset, given: str) -> tuple[float, ...]:
    names = _class_names(data)
    for name in (name for name in asked if name not in names):
        raise InputError(
            f"{given} names {show(name)}, which is not a class. {did_you_mean(name, names)}"
            f"Use {one_of(names[:20])}."
        )
    return tuple(asked.get(name, 1.0) for name in names)


def _custom_loss(source: str | Callable[..., Any], name: str, data: Dataset) -> Loss:
    """Tries it on made-up outputs, so that a fault shows before any work."""
    if isinstance(source, str) and source.startswith(OBJECT_PREFIX):
        raise InputError(
            f'training.loss = "{name}" was given from Python, and a run folder holds no code. '
            'Give it again, or save it in a file and set training.loss to "file.py:function".'
        )
    found = source if callable(source) else plugins.lookup("model", source, key="training.loss")
    outputs = torch.full((3, data.classes), 0.5, requires_grad=True)
    labels = torch.from_numpy(np.ones(3, dtype=data.labels.dtype))
    try:
        loss = Loss(custom=found() if isinstance(found, type) else found)
        torch.autograd.grad(loss.mean(outputs, labels), outputs)
    except Exception as error:
        wanted = f"logits [n, {data.classes}] and class numbers [n]"
        if labels.is_floating_point():
            wanted = "predictions [n] and labels [n]"
        raise InputError(
            f'training.loss = "{name}" does not work: {error!r}. It must take {wanted}, and '
            "return a tensor with a gradient: the mean loss, or each row's."
        ) from error
    return loss
