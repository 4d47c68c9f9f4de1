"""Pickles values for Ray's workers, with their large parts stored once or left out."""

import io
import math
import mmap
import pickle
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Pickled:
    """A value that Ray leaves unopened, since it may name plugins that a worker must load first."""

    content: bytes
    # Arrays, which Ray hands to a node's workers read-only and without a copy
    buffers: list[pickle.PickleBuffer]
    # References to the parts that are in Ray's store by themselves
    stored: list[Any]

    def load(self) -> Any:
        import ray

        parts = ray.get(self.stored)

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, index: int) -> Any:
                return parts[index]

        return Unpickler(io.BytesIO(self.content), buffers=self.buffers).load()


class SharingPickler:
    """Pickles a series of values, and stores a part that they have in common only once."""

    def __init__(self) -> None:
        # Only the last value's parts, so Ray can free earlier ones. Each is held beside its
        # reference, so that no other object can take its id.
        self._stored: dict[int, tuple[Any, Any]] = {}

    def dump(
        self, value: Any, shared: Iterable[Any] = (), blank: Iterable[NDArray[Any]] = ()
    ) -> Pickled:
        """`shared` are objects within `value` that never change, and that the next may hold.

        `blank` are arrays within it that arrive as zeros, which take no memory until they are set.
        """
        import ray

        blanks = set(map(id, blank))
        parts = {id(part): part for part in shared}
        self._stored = {
            key: self._stored.get(key) or (part, ray.put(part)) for key, part in parts.items()
        }
        indices = {key: index for index, key in enumerate(parts)}

        class Pickler(ray.cloudpickle.Pickler):
            def persistent_id(self, part: Any) -> int | None:
                return indices.get(id(part))

            def reducer_override(self, part: Any) -> Any:
                if id(part) in blanks:
                    return _untouched_zeros, (part.shape, part.dtype)
                return super().reducer_override(part)

        file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        Pickler(file, protocol=5, buffer_callback=buffers.append).dump(value)
        return Pickled(file.getvalue(), buffers, [stored for _, stored in self._stored.values()])


def _untouched_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """NumPy's own zeros ask for huge pages, of which a few scattered rows would touch all."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize or 1, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.ndarray(shape, dtype, memory)
