"""A model for one user, from a finished run and that user's own rows. Nothing is sent anywhere."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from fedpriv.data.dataset import Task
from fedpriv.errors import InputError
from fedpriv.experiment.checking import read_named
from fedpriv.experiment.matching import half_of
from fedpriv.experiment.tables import USUAL_RIDGE
from fedpriv.models.heads import as_targets, under_the_head
from fedpriv.models.network import outputs_of
from fedpriv.models.recommenders import fit_user


def personal_model(
    model: nn.Module,
    experiment: Mapping[str, Any],
    data: Mapping[str, Any],
    inputs: Any,
    labels: Any,
) -> nn.Module:
    """`data` is the summary's entry of that name."""
    task: Task = data.get("task", "classification")
    rows, truth = _checked(task, data, inputs, labels)
    half = half_of(read_named("strategy", experiment["strategy"]).plugin)
    ridge = experiment["training"].get("ridge", USUAL_RIDGE[task])
    body = model if task == "ratings" else under_the_head(model, half.shares)
    if body is None:
        raise InputError("This run's model has no linear layer to fit again. End it with one.")
    features = outputs_of(body, rows, np.arange(len(rows))).astype(np.float64)
    if task == "ratings":
        weights, offset = fit_user(features, truth, ridge)
        head = weights[:, None]
    else:
        targets, offset = as_targets(truth, data["classes"]), 0.0
        head = half.final_heads(features[None], targets[None], ridge)[0]
    # skip_init leaves the caller's random generator alone.
    layer = nn.utils.skip_init(nn.Linear, *head.shape)
    layer.load_state_dict(
        {"weight": torch.tensor(head.T), "bias": torch.full(head.shape[1:], offset)}
    )
    last = nn.Identity() if task == "classification" else nn.Flatten(-2)
    return nn.Sequential(body, layer, last).eval()


def _checked(
    task: Task, data: Mapping[str, Any], inputs: Any, labels: Any
) -> tuple[NDArray[Any], NDArray[Any]]:
    shape = [] if task == "ratings" else data["input_shape"]
    try:
        rows, truth = (np.asarray(given, dtype=np.float64) for given in (inputs, labels))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"inputs and labels are not arrays of numbers: {error}") from None
    if truth.ndim != 1 or not len(truth) or list(rows.shape) != [len(truth), *shape]:
        wanted = ", ".join(map(str, ["n", *shape]))
        raise InputError(
            f"inputs have the shape {list(rows.shape)} and labels {list(truth.shape)}. Give "
            f"[{wanted}] and [n], with n at least 1."
        )
    if not (np.isfinite(rows).all() and np.isfinite(truth).all()):
        raise InputError("inputs or labels hold NaN or infinity. Leave those rows out.")
    if task == "ratings":
        return _numbers(rows, data["input_shape"][0], "inputs", "items"), truth
    if task == "classification":
        truth = _numbers(truth, data["classes"], "labels", "classes")
    return rows.astype(np.float32), truth


def _numbers(values: NDArray[Any], count: int, name: str, things: str) -> NDArray[Any]:
    if not np.isin(values, np.arange(count)).all():
        raise InputError(f"{name} must be the numbers of {things}, from 0 to {count - 1}.")
    return values.astype(np.int64)
