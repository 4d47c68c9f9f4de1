"""A stock app's named weights, seen as one flat vector."""

import math

import numpy as np
from flwr.app import Array, ArrayRecord, Message

from fedpriv.arrays import Floats


class Layout:
    """Only real numbers are in the vector. Other arrays, such as counters, never change."""

    def __init__(self, record: ArrayRecord) -> None:
        self._first = {name: array.numpy() for name, array in record.items()}
        self.shapes = {name: a.shape for name, a in self._first.items() if a.dtype.kind == "f"}
        self.size = sum(map(math.prod, self.shapes.values()))

    def first(self) -> Floats:
        return _flat([self._first[name] for name in self.shapes])

    def record(self, vector: Floats) -> ArrayRecord:
        arrays, start = dict(self._first), 0
        for name, shape in self.shapes.items():
            part = vector[start : start + math.prod(shape)]
            if name.endswith("running_var"):
                # Noise can take BatchNorm's variance below zero, where every output is NaN.
                part = np.maximum(part, 0)
            arrays[name] = part.reshape(shape).astype(self._first[name].dtype)
            start += len(part)
        return ArrayRecord({name: Array(values) for name, values in arrays.items()})

    def weights_in(self, reply: Message) -> Floats | None:
        """Returns None unless the reply has one record of arrays, with these names and shapes."""
        try:
            (record,) = reply.content.array_records.values()
            parts = [record[name].numpy() for name in self.shapes]
            fits = [part.shape for part in parts] == list(self.shapes.values())
            return _flat(parts) if fits else None
        except (ValueError, KeyError, TypeError, EOFError):
            return None


def _flat(parts: list[Floats]) -> Floats:
    with np.errstate(over="ignore"):
        return np.concatenate([part.ravel() for part in parts], dtype=np.float32)
