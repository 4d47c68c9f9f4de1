"""Applies a finished run to new rows, and fits one user's own head. Nothing is sent anywhere."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from scipy import special
from torch import nn

from fedpriv.arrays import Doubles
from fedpriv.data.arrays import given_in, side_of
from fedpriv.data.dataset import TaskKind
from fedpriv.data.given import INPUTS, given_rows, pad
from fedpriv.data.new_rows import NewRows, read_new_rows
from fedpriv.data.partitions import Partition
from fedpriv.data.preprocessing import Preprocessing
from fedpriv.data.row_format import RowFormat
from fedpriv.data.tables.cells import spelled
from fedpriv.errors import InputError
from fedpriv.experiment.matching import half_of
from fedpriv.experiment.sections import read_named
from fedpriv.experiment.settings import USUAL_RIDGE
from fedpriv.models.architectures import fit_user
from fedpriv.models.calling import by_token, call, logits_in, tensors_of, token_blocks, two_sided
from fedpriv.models.heads import as_targets, under_the_head
from fedpriv.models.network import outputs_of, single_thread
from fedpriv.paths import user_path
from fedpriv.runs.certificate import CUSTOM
from fedpriv.runs.text_prediction import next_token_columns
from fedpriv.settings.base import show

if TYPE_CHECKING:
    from fedpriv.runs.result import Run


_log = logging.getLogger("fedpriv")


def personal_model(
    model: nn.Module,
    experiment: Mapping[str, Any],
    data: Mapping[str, Any],
    inputs: Any,
    labels: Any,
) -> nn.Module:
    """`data` is the summary's entry of that name."""
    task: TaskKind = data.get("task", "classification")
    if (form := RowFormat.stored(data)).names or not form.has_one_label:
        raise InputError(
            "A personal head needs one input and one label for each row, and this run has more. "
            "Train `model` further yourself."
        )
    rows, truth = _checked(task, data, inputs, labels)
    if experiment["strategy"]["name"] == CUSTOM:
        raise InputError(
            "A personal head is fitted as the strategy says, and this release's strategy is its "
            "owner's code, which a release does not hold. Fit a head on `model` yourself."
        )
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
    task: TaskKind, data: Mapping[str, Any], inputs: Any, labels: Any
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
    return RowFormat.stored(data).conformed(rows, "The array"), truth


def _numbers(values: NDArray[Any], count: int, name: str, things: str) -> NDArray[Any]:
    if not np.isin(values, np.arange(count)).all():
        raise InputError(f"{name} must be the numbers of {things}, from 0 to {count - 1}.")
    return values.astype(np.int64)


def _read(run: "Run", rows: Any, reading: Mapping[str, Any]) -> tuple[Preprocessing, NewRows]:
    run._require_model()
    if (saved := preprocessing_of(run)) is None:
        raise InputError(
            "This run saved no preprocessing, so new rows cannot be encoded as its own were. "
            "Restore its preprocessing.json, run the experiment again, or call `run.model` on "
            "encoded inputs."
        )
    source = user_path(rows) if isinstance(rows, str | os.PathLike) else rows
    if saved.array_shape is None:
        return saved, read_new_rows(source, saved, reading)
    form = RowFormat.stored(run.summary["data"])
    if saved.padding is not None:
        source = _padded(source, form, saved.padding)
    new = read_new_rows(source, saved, reading)
    return saved, replace(new, inputs=form.conformed(new.inputs, new.table.origin))


def _padded(source: Any, form: RowFormat, padding: Mapping[str, int]) -> dict[str, Any]:
    """Returns the inputs, padded or cut as the run's own sequences were."""
    if isinstance(source, Path):
        given = side_of(given_in(source), test=True)
    else:
        given = given_rows("The array", {INPUTS: source})
    steps = {part.name or "": part.shape[0] for part in form.inputs if part.shape}
    lengths = {name: steps[name] for name in padding if name in given.inputs}
    given.others.clear()
    pad([given], lengths, {n: padding[n] for n in lengths}, has_claim=False, has_token_labels=False)
    for note in given.notes:
        _log.warning("%s", note)
    return given.inputs


def _wide_columns(model: nn.Module, new: NewRows, data: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Returns the predictions for rows that have several labels, or one for each token."""
    form, rows = RowFormat.stored(data), np.arange(len(new.inputs))
    if form.labels == "tokens":
        chosen = []
        with torch.no_grad():
            for block in token_blocks(rows, form.label_shape[0], data["classes"]):
                logits = logits_in(call(model, form.names, tensors_of(new.inputs, block)))
                chosen += (
                    two_sided(by_token(logits, len(block), *form.label_shape)).argmax(2).tolist()
                )
        return [("prediction", [" ".join(map(str, own)) for own in chosen])]
    outputs = outputs_of(model, new.inputs, rows).astype(np.float64).reshape(len(rows), -1)
    if form.labels == "numbers":
        return [(f"prediction {n}", own) for n, own in enumerate(outputs.T)]
    chosen = [" ".join(map(str, np.flatnonzero(own > 0))) for own in outputs]
    chances = [(f"probability of {n}", own) for n, own in enumerate(special.expit(outputs).T)]
    return [("prediction", chosen), *chances]


def encoded(run: "Run", rows: Any) -> NDArray[Any]:
    _, new = _read(run, rows, {})
    for note in dict.fromkeys(new.table.notes):
        _log.warning("%s", note)
    return new.inputs


def predict(
    run: "Run", rows: Any, *, keep: Sequence[str] = (), reading: Mapping[str, Any] | None = None
) -> pd.DataFrame:
    """Returns a row for each one given. `keep` names columns to copy beside the prediction."""
    (saved, new), data = _read(run, rows, reading or {}), run.summary["data"]
    columns = list(new.names.items())
    for cells in (new.table.column(name, "--keep") for name in keep):
        spellings = np.array(list(map(spelled, cells.distinct)), dtype=object)
        columns.append((cells.name, spellings[cells.codes]))
    with single_thread():
        if RowFormat.stored(data).has_one_label:
            columns += _predictions(run, saved, new)
        elif saved.text and new.windows:
            columns += next_token_columns(run.model, new.windows, saved.text.tokenizer)
        else:
            columns += _wide_columns(run.model, new, data)
    if run.summary["status"] == "diverged":
        new.table.notes.append("The run diverged, so do not rely on its model's predictions.")
    for note in dict.fromkeys(new.table.notes):
        _log.warning("%s", note)
    frame = pd.DataFrame(dict(enumerate(values for _, values in columns)))
    return frame.set_axis([name for name, _ in columns], axis="columns")


def _predictions(run: "Run", saved: Preprocessing, new: NewRows) -> list[tuple[str, Any]]:
    data = run.summary["data"]
    outputs: NDArray[Any]
    if is_shared := run.summary["model"].get("shared", "model") == "model" and saved.items is None:
        outputs = outputs_of(run.model, new.inputs, np.arange(len(new.inputs)))
    else:
        outputs = _own_outputs(run, saved, new)
    outputs = outputs.astype(np.float64).reshape(len(new.inputs), -1)
    if data["classes"] == 1:
        centre, scale = (saved.label.centre, saved.label.scale) if saved.label else (0, 1)
        return [("prediction", centre + scale * outputs[:, 0])]
    names, outputs = class_names(saved, data), two_sided(torch.from_numpy(outputs)).numpy()
    chosen = np.array(names, dtype=object)[outputs.argmax(axis=1)]
    chosen[np.isnan(outputs).any(axis=1)] = None
    # A personal head is fitted by least squares, so its scores are no logits.
    word = "probability" if is_shared else "score"
    scores = special.softmax(outputs, axis=1) if is_shared else outputs
    return [
        ("prediction", chosen),
        *((f"{word} of {name}", scores[:, n]) for n, name in enumerate(names)),
    ]


def class_names(saved: Preprocessing | None, data: Mapping[str, Any]) -> Sequence[str]:
    """A release has them in its preprocessing alone."""
    named = data.get("class_names") or (saved and saved.label and saved.label.class_names)
    return named or list(map(str, range(data["classes"])))


def preprocessing_of(run: "Run") -> Preprocessing | None:
    data = run.summary["data"]
    if run._preprocessing is not None:
        return Preprocessing.restored(run._preprocessing)
    if data.get("synthetic") and data.get("task") == "ratings":
        return Preprocessing(items=list(map(str, range(data["input_shape"][0]))))
    if data.get("synthetic"):
        return Preprocessing(array_shape=data["input_shape"])
    return None


def _own_outputs(run: "Run", saved: Preprocessing, new: NewRows) -> Doubles:
    """Each client's head is fitted on its rows that have a label, and applied to all its rows."""
    is_usable = np.ones(len(new.inputs), dtype=bool)
    if new.ratings is not None:
        labels, is_usable = new.ratings, new.inputs >= 0
        is_known = ~np.isnan(labels) & is_usable
    elif saved.label and new.table.find(saved.label.name):
        labels, is_known = saved.label.labels([new.table])
    else:
        column = f" {show(saved.label.name)}" if saved.label else ""
        raise InputError(
            "In this run each client fits a head of its own, and these rows have no labels to fit "
            f"one on. Add some rows with the label{column}, or call `run.personalize`."
        )
    owners = new.owners(run._experiment["data"].get("client_column"))
    by_owner = Partition.by_owner(np.flatnonzero(is_usable), owners[is_usable], owners.max() + 1)
    outputs = np.full((len(owners), run.summary["data"]["classes"]), np.nan)
    for rows in map(by_owner.rows_of, range(len(by_owner))):
        if len(known := rows[is_known[rows]]):
            model = run.personalize(new.inputs[known], labels[known])
            outputs[rows] = outputs_of(model, new.inputs, rows).reshape(len(rows), -1)
    if unserved := int(np.isnan(outputs[is_usable, 0]).sum()):
        new.table.notes.append(
            f"{unserved:,} rows get no prediction, as their clients have no labelled row here."
        )
    return outputs
