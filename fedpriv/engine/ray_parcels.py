"""Packs objects for Ray's workers, so that a large part that recurs crosses to a node only once."""

import io
import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Parcel:
    content: bytes
    # Arrays, which Ray hands to a node's workers without a copy
    buffers: list[pickle.PickleBuffer]
    # References to the parts that are in Ray's store by themselves
    stored: list[Any]

    def open(self) -> Any:
        import ray

        unpickler = _Unpickler(io.BytesIO(self.content), buffers=self.buffers)
        unpickler.parts = ray.get(self.stored)
        return unpickler.load()


class _Unpickler(pickle.Unpickler):
    parts: list[Any]

    def persistent_load(self, place: int) -> Any:
        return self.parts[place]


class Packer:
    """Remembers the stored parts of its last parcel, and lets Ray free all earlier ones."""

    def __init__(self) -> None:
        # The part is held too, so that no other object can take its id.
        self._stored: dict[int, tuple[Any, Any]] = {}

    def pack(self, thing: Any, recurring: Iterable[Any]) -> Parcel:
        """`recurring` are objects within `thing` that never change, and that the next may hold."""
        import ray

        parts = {id(part): part for part in recurring}
        self._stored = {
            key: self._stored.get(key) or (part, ray.put(part)) for key, part in parts.items()
        }
        places = {key: place for place, key in enumerate(parts)}

        class Pickler(ray.cloudpickle.Pickler):
            def persistent_id(self, part: Any) -> int | None:
                return places.get(id(part))

        file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        Pickler(file, protocol=5, buffer_callback=buffers.append).dump(thing)
        return Parcel(file.getvalue(), buffers, [stored for _, stored in self._stored.values()])
