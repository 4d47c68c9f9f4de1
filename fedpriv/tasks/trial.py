"""The check before a run: a copy of the model is scored, and trained on, with some real rows.

The rows decide only whether the run is refused. The copy is thrown away, and what the run keeps
of the trial, which is how to call its loss, is found on made-up rows.
"""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedpriv.arrays import Indices
from fedpriv.data.dataset import Dataset
from fedpriv.data.row_format import IGNORED, RowFormat, parts_of
from fedpriv.errors import InputError
from fedpriv.models.calling import by_token, call, logits_in, tensors_of
from fedpriv.models.network import Network, for_training, single_thread, trained_parameters
from fedpriv.tasks.loss import Loss, WeightsKept
from fedpriv.tasks.supervised import SupervisedTask

# A larger batch shows nothing new, and could take long.
_LARGEST_BATCH = 256
_ROUNDING = 1e-4
_ONE_VALUE = "Expected more than 1 value per channel"


@dataclass(frozen=True, kw_only=True)
class Trial:
    data: Dataset
    model_name: str
    loss_name: str | None = None
    # Those that training will meet. The smallest and the largest are tried.
    batch_sizes: Sequence[int]
    # Each record's or person's gradient is taken by itself.
    parts_records: bool = False

    def passed_by(self, network: Network, loss: Loss) -> Loss:
        """Returns the loss as the run must call it. Raises InputError."""
        if not len(self.data.labels) and self._format.has_plain_inputs:
            inputs, labels = self._format.made_up_inputs(2), self._format.made_up_labels(2)
            made_up = replace(self.data, inputs=inputs, labels=labels)
            return replace(self, data=made_up).passed_by(network, loss)
        with torch.random.fork_rng(devices=[]), single_thread():
            # Made-up ids may be unfit for a sound model, so then only parties with rows try it.
            if len(self.data.labels):
                self._score(module := network.module())
                self._refuse_unshifted_labels(module)
                if (self.data.preprocessing or {}).get("text"):
                    self._suit_texts(module)
            if loss.custom:
                loss = self._suited(loss, network)
            if len(self.data.labels) and self.batch_sizes:
                self._train(for_training(network.module()), copy.deepcopy(loss))
        return loss

    @cached_property
    def _format(self) -> RowFormat:
        return self.data.row_format

    @cached_property
    def _telling_rows(self) -> Indices:
        """The rows with the largest and smallest id and the most padding, then the first ones."""
        found = []
        for part in parts_of(self.data.inputs):
            if part.dtype.kind == "i":
                within = tuple(range(1, part.ndim))
                found += [part.max(within).argmax(), part.min(within).argmin()]
                found.append(np.sum(part != 0, axis=within).argmin())
        first = range(min(len(self.data.labels), _LARGEST_BATCH))
        return np.array(list(dict.fromkeys([*found, *first])))

    def _forward(self, module: nn.Module, rows: Indices) -> Any:
        try:
            output = call(module, self._format.names, tensors_of(self.data.inputs, rows))
            shape = list(logits_in(output).shape)
        except Exception as error:
            raise self._unfit(
                f"does not work{_when(module, rows)}: {error!r}", len(rows)
            ) from error
        if not self._fits(shape, len(rows)):
            raise self._unfit(f"gives outputs of shape {shape}{_when(module, rows)}", len(rows))
        return output

    def _fits(self, shape: list[int], rows: int) -> bool:
        """An axis of length 1 may be missing, as after `squeeze`, or be there for nothing."""
        classes, kind = self.data.classes, self._format.labels
        widths = {classes, 1} if classes == 2 and kind in ("class", "tokens") else {classes}
        if kind != "tokens":
            return any(_squeezed(shape) == _squeezed([rows, width]) for width in widths)
        # A vocabulary is often rounded up, to more entries than its tokenizer has.
        widths |= {width for width in shape if width > classes}
        tokens = self._format.label_shape[0]
        return any(
            _squeezed(shape) == _squeezed([rows, tokens, width]) or shape == [rows, width, tokens]
            for width in widths
        )

    def _unfit(self, fault: str, rows: int) -> InputError:
        what = "predictions" if self._format.labels in ("number", "numbers") else "logits"
        tokens = self._format.label_shape if self._format.labels == "tokens" else ()
        return InputError(
            f'model.name = "{self.model_name}" {fault}. It must map inputs of '
            f"{self._format.described(rows)} to {what} of shape "
            f"{[rows, *tokens, self.data.classes]}."
        )

    @torch.no_grad()
    def _score(self, module: nn.Module) -> None:
        telling = 2 + 3 * sum(part.type == "int64" for part in self._format.inputs)
        # Two at a time, since a row's logits may be millions.
        for rows in np.resize(self._telling_rows, ((telling + 1) // 2, 2)):
            self._forward(module, rows)

    def _refuse_unshifted_labels(self, module: nn.Module) -> None:
        """Hugging Face's own loss shifts them, so its users are used to giving the inputs again."""
        labels, ids = self.data.labels, parts_of(self.data.inputs)[0]
        if not (hasattr(module, "generate") and self._format.labels == "tokens"):
            return
        if labels.shape == ids.shape and np.all((labels == ids) | (labels == IGNORED)):
            raise InputError(
                "Each token's label is that token itself, so the model would learn to copy. "
                "Labels are not shifted here: give ids[:, :-1] as the inputs, and ids[:, 1:] as "
                "the labels."
            )

    @torch.no_grad()
    def _suit_texts(self, module: nn.Module) -> None:
        """Either fault would train without an error, and the second would score very well."""
        ids = parts_of(self.data.inputs)[0]
        if ids.dtype.kind == "f":
            raise InputError(
                f'model.name = "{self.model_name}" would read the numbers of tokens as amounts. '
                'Set it to "lstm", "transformer" or a model that starts with an embedding.'
            )
        if self._format.labels != "tokens":
            return
        # Both rows have the same first token, and differ in all the others.
        rows = torch.ones(2, ids.shape[1], dtype=torch.int64)
        rows[1, 1:] = 2
        one, other = (by_token(logits_in(module(row)), *row.shape)[0, 0] for row in rows.split(1))
        if (one - other).abs().max() > _ROUNDING * one.abs().max():
            raise InputError(
                f'model.name = "{self.model_name}" lets a token see later ones, so it would copy '
                "the next token and not predict it. Use a causal model, or set data.label."
            )

    def _suited(self, loss: Loss, network: Network) -> Loss:
        """Finds out whether it takes all that the model returns, and has class weights."""
        if loss.custom is functional.binary_cross_entropy or isinstance(loss.custom, nn.BCELoss):
            raise self._unusable(
                "takes probabilities, and scores are made from logits. Drop the "
                "model's last Sigmoid, and use BCEWithLogitsLoss"
            )
        output, labels = self._made_up_output(network), self._format.made_up_labels(3)
        whole = [] if isinstance(output, Tensor) else [replace(loss, takes_whole_output=True)]
        for way in (*whole, loss):
            try:
                with WeightsKept() as weights:
                    way.mean(output, torch.from_numpy(labels))
            # If neither way works, training on real rows shows why.
            except Exception:
                continue
            if weights.found is not None and self.parts_records:
                return replace(way, class_weights=tuple(weights.found.tolist()))
            return way
        return loss

    def _made_up_output(self, network: Network) -> Any:
        inputs = tensors_of(self._format.made_up_inputs(3), np.arange(3))
        try:
            return call(for_training(network.module()), network.names, inputs)
        except Exception:
            tokens = self._format.label_shape if self._format.labels == "tokens" else ()
            return torch.zeros(3, *tokens, self.data.classes)

    def _train(self, module: nn.Module, loss: Loss) -> None:
        largest = min(max(self.batch_sizes), _LARGEST_BATCH)
        for size in sorted({largest, min(*self.batch_sizes, largest)}, reverse=True):
            rows = np.resize(self._telling_rows, size)
            try:
                output = self._forward(module, rows)
            except InputError as error:
                # A client skips a last batch that is too short for BatchNorm.
                if size < largest and _ONE_VALUE in str(error):
                    continue
                raise
            try:
                value = loss.mean(output, torch.from_numpy(self.data.labels[rows]))
                if logits_in(output).requires_grad and not value.requires_grad:
                    raise ValueError("its result has no gradient")
            except Exception as error:
                raise self._unusable(f"does not work{_when(module, rows)}: {error!r}") from error
            try:
                torch.autograd.grad(value, trained_parameters(module), allow_unused=True)
            except Exception as error:
                raise InputError(
                    f'model.name = "{self.model_name}" fails in the backward pass: {error!r}. Look '
                    "for a step that works in place, or that detaches the outputs."
                ) from error

    def _unusable(self, fault: str) -> InputError:
        classes, kind = self.data.classes, self._format.labels
        wanted = {
            "class": f"logits [n, {classes}] and class numbers [n]",
            "number": "predictions [n] and labels [n]",
            "several": f"logits [n, {classes}] and labels [n, {classes}] of 0 or 1",
            "numbers": f"predictions [n, {classes}] and labels [n, {classes}]",
            "tokens": f"logits [n, tokens, {classes}] and class numbers [n, tokens]",
        }[kind]
        name = f'training.loss = "{self.loss_name}"' if self.loss_name else "The loss"
        return InputError(
            f"{name} {fault}. It must take {wanted}, and return a tensor with a gradient: the "
            "mean loss, or each row's."
        )


def idle_output_warnings(task: SupervisedTask, rows: RowFormat) -> list[str]:
    """Tells of weights, such as an auxiliary head's, that reach only outputs which no loss sees."""
    if task.loss.takes_whole_output:
        return []
    with suppress(Exception), torch.random.fork_rng(devices=[]), single_thread():
        module = for_training(task.network.module())
        output = call(module, task.network.names, tensors_of(rows.made_up_inputs(2), np.arange(2)))
        parts = output.values() if isinstance(output, Mapping) else output
        if isinstance(output, Tensor) or not (whole := [p for p in parts if _has_gradient(p)]):
            return []
        idle = _reached(module, whole) - _reached(module, [logits_in(output)])
        return [
            f'The model\'s weight "{name}" only affects an output that is not its logits, so it is '
            "not trained. Give a training.loss that takes all of the model's output."
            for name in sorted(idle)[:1]
        ]
    return []


def _has_gradient(part: Any) -> bool:
    return isinstance(part, Tensor) and part.requires_grad


def _reached(module: nn.Module, outputs: Sequence[Tensor]) -> set[str]:
    named = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    totals = [output.sum() for output in outputs]
    found = torch.autograd.grad(totals, list(named.values()), allow_unused=True, retain_graph=True)
    return {name for name, gradient in zip(named, found, strict=True) if gradient is not None}


def _squeezed(shape: list[int]) -> list[int]:
    return [length for length in shape if length != 1]


def _when(module: nn.Module, rows: Indices) -> str:
    return f" when it trains on a batch of {len(rows)}" if module.training else ""
