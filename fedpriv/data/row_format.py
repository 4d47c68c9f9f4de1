"""The form of a row: its inputs' names, shapes and types, and its kind of label. It is public.

Inputs are one array with a row for each record. Several named inputs are the fields of a
structured array, so that rows are chosen, hashed and sent alike whatever they hold.
"""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, NonNegativeInt

from fedpriv.errors import InputError

# The label of a token that is neither trained on nor scored, as in torch.
IGNORED = -100

# A row has one "class" or one "number", "several" yes-or-no labels, several "numbers", or a class
# for each of its "tokens".
LabelKind = Literal["class", "number", "several", "numbers", "tokens"]
WideKind = Literal["several", "numbers", "tokens"]
LABEL_WORDS: dict[LabelKind, str] = {
    "class": "one class for each row",
    "number": "one number for each row",
    "several": "several labels for each row",
    "numbers": "several numbers for each row",
    "tokens": "a label for each token",
}
_LABEL_TYPES = {"class": np.int64, "tokens": np.int64, "several": np.bool_}


def label_kind(labels: NDArray[Any]) -> LabelKind:
    """The array's type and axes say it, so an array of no rows does too."""
    if labels.ndim == 1:
        return "number" if labels.dtype.kind == "f" else "class"
    return (
        "numbers" if labels.dtype.kind == "f" else "several" if labels.dtype == bool else "tokens"
    )


def named_inputs(arrays: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
    """Returns one structured array. Inputs named "0", "1" and so on are passed by position."""
    fields = [(name, array.dtype, array.shape[1:]) for name, array in arrays.items()]
    inputs = np.empty(len(next(iter(arrays.values()))), dtype=fields)
    for name, array in arrays.items():
        inputs[name] = array
    return inputs


def parts_of(inputs: NDArray[Any]) -> list[NDArray[Any]]:
    """Returns a view of each named input, or else the one array."""
    return [inputs[name] for name in inputs.dtype.names] if inputs.dtype.names else [inputs]


def row_size(inputs: NDArray[Any]) -> int:
    return sum(math.prod(part.shape[1:]) for part in parts_of(inputs))


def as_matrix(inputs: NDArray[Any]) -> NDArray[np.float32]:
    """Returns [rows, numbers]: all of a row's inputs, side by side."""
    parts = [part.reshape(len(part), math.prod(part.shape[1:])) for part in parts_of(inputs)]
    return np.ascontiguousarray(parts[0] if len(parts) == 1 else np.hstack(parts), np.float32)


class _Format(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class InputFormat(_Format):
    name: str | None = None
    shape: tuple[NonNegativeInt, ...]
    type: Literal["float32", "int64", "bool"] = "float32"


class RowFormat(_Format):
    inputs: tuple[InputFormat, ...]
    labels: LabelKind = "class"
    label_shape: tuple[NonNegativeInt, ...] = ()

    @classmethod
    def of(cls, inputs: NDArray[Any], labels: NDArray[Any]) -> Self:
        types = {"f": "float32", "b": "bool"}
        described = [
            {"name": name, "shape": part.shape[1:], "type": types.get(part.dtype.kind, "int64")}
            for name, part in zip(inputs.dtype.names or [None], parts_of(inputs), strict=True)
        ]
        return cls.model_validate(
            {"inputs": described, "labels": label_kind(labels), "label_shape": labels.shape[1:]}
        )

    @classmethod
    def plain(cls, input_shape: tuple[int, ...], classes: int) -> Self:
        """Returns that of one array of real numbers, with one label for each row."""
        inputs = (InputFormat(shape=input_shape),)
        return cls(inputs=inputs, labels="class" if classes > 1 else "number")

    @classmethod
    def stored(cls, data: Mapping[str, Any]) -> Self:
        """Takes a summary's `data`, which has a `row_format` unless that is plain."""
        if data.get("row_format"):
            return cls.model_validate(data["row_format"])
        return cls.plain(tuple(data["input_shape"]), data["classes"])

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(part.name for part in self.inputs if part.name is not None)

    @property
    def has_plain_inputs(self) -> bool:
        return not self.names and self.inputs[0].type == "float32"

    @property
    def has_one_label(self) -> bool:
        return self.labels in ("class", "number")

    @property
    def is_plain(self) -> bool:
        return self.has_plain_inputs and self.has_one_label

    def made_up_inputs(self, count: int) -> NDArray[Any]:
        """Returns rows of ones. Zeros would be empty sequences to a model that pads with 0."""
        arrays = {p.name or "": np.ones((count, *p.shape), p.type) for p in self.inputs}
        return named_inputs(arrays) if self.names else arrays[""]

    def conformed(self, inputs: NDArray[Any], origin: str) -> NDArray[Any]:
        """Returns other rows' inputs in this order and these types, or raises InputError."""
        given = dict(zip(inputs.dtype.names or [""], parts_of(inputs), strict=True))
        arrays = {}
        for part in self.inputs:
            own = given.get(name := part.name or "")
            if own is not None and own.shape[1:] == part.shape:
                arrays[name] = cast = own.astype(part.type, copy=False)
                if part.type == "float32" or np.array_equal(cast, own):
                    continue
            raise InputError(
                f"{origin} gives inputs of {self.of(inputs, np.zeros(0)).described()}, and the "
                f"run has {self.described()}. Give it rows of that form."
            )
        return named_inputs(arrays) if self.names else arrays[""]

    def made_up_labels(self, count: int) -> NDArray[Any]:
        return np.ones((count, *self.label_shape), _LABEL_TYPES.get(self.labels, np.float32))

    def described(self, rows: int | str = "n") -> str:
        """Returns the inputs in words, for a batch of so many rows."""
        return ", ".join(
            f"{f'{part.name}: ' if part.name else ''}{part.type} "
            f"[{', '.join(map(str, [rows, *part.shape]))}]"
            for part in self.inputs
        )
