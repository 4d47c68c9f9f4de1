"""Runs chunks of clients on Ray's workers.

So Ray can replace one that dies, and the chunks of a node that is lost can go to another.
"""

import io
import itertools
import logging
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass
from typing import Any

from flwr.clientapp import ClientApp

from fedpriv.engine.client import BatchedClientApp
from fedpriv.errors import RunError
from fedpriv.models.network import single_thread
from fedpriv.simulation.chunks import Chunk, ChunkResult, answer_chunk
from fedpriv.simulation.worker_pool import Crew, Hosts, Place, is_from_the_code

# One chunk in training and one waiting keep an actor busy, and bound the replies in memory.
_CHUNKS_PER_WORKER = 2
# A chunk that kills this many more workers, or fails on this many more nodes, is itself the cause.
_RETRIES = 2
# Ray puts a smaller array into the call itself, which is quicker than its store.
_WORTH_STORING_BYTES = 50_000
_LOG = logging.getLogger("fedpriv")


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


@dataclass(frozen=True)
class _Job:
    """Goes with every chunk, since a new worker knows nothing. It holds only references."""

    number: int
    settle: Any
    app: Any


class _Worker:
    def __init__(self) -> None:
        import ray

        self._job_number: int | None = None
        self._is_replacement: bool = ray.get_runtime_context().was_current_actor_reconstructed

    def load(self, job: _Job) -> None:
        import ray

        if job.number != self._job_number:
            ray.get(job.settle)()
            self._app: ClientApp = ray.get(job.app).open()
            self._job_number = job.number

    def answer(self, job: _Job, chunk: Parcel) -> tuple[ChunkResult, bool]:
        """Also tells whether this worker has just taken the place of one that died."""
        self.load(job)
        is_news, self._is_replacement = self._is_replacement, False
        with single_thread():
            return answer_chunk(self._app, chunk.open()), is_news


@dataclass
class _Call:
    chunk: Parcel
    place: Place
    result: Any
    nodes_failed: int = 0


class RayBackend:
    """Enters `hosts` when it is first needed, and uses at most `workers` of its places at once."""

    name = "ray"

    def __init__(
        self,
        hosts: AbstractContextManager[Hosts],
        *,
        workers: int | None = None,
        warn: Callable[[str], None] = _LOG.warning,
    ) -> None:
        self._unopened = hosts
        self._most_workers = workers
        self._warn = warn
        self._cleanup = ExitStack()
        self._crew: Crew | None = None
        self._app: ClientApp | None = None
        self._job = _Job(0, None, None)
        self._app_packer, self._chunk_packer = Packer(), Packer()

    def open(self) -> Crew:
        if self._crew is None:
            hosts = self._cleanup.enter_context(self._unopened)
            crew = Crew(hosts, _Worker, retries=_RETRIES, warn=self._warn)
            self._crew = self._cleanup.enter_context(closing(crew))
        return self._crew

    def load(self, app: ClientApp) -> None:
        """Gives the actors `app`. Those of a node share its data, read-only, in Ray's store."""
        import ray

        if app is self._app:
            return
        try:
            crew = self.open()
            # An attack's reference runs have other apps, and mostly the same data.
            data = [app.half.site.data.inputs] if isinstance(app, BatchedClientApp) else []
            packed = ray.put(self._app_packer.pack(app, data))
            self._job = _Job(self._job.number + 1, ray.put(crew.hosts.settle), packed)
            # Here a fault must show while `auto` can still stay in one process.
            if here := [place for place in crew.hosts.places if not place.node]:
                ray.get(
                    [crew.actor(place).load.remote(self._job) for place in crew.hire(len(here))]
                )
        except Exception as error:
            raise _not_set_up(error, "") from error
        self._app = app

    def answer(self, app: ClientApp, chunks: Sequence[Chunk]) -> Iterator[ChunkResult]:
        self.load(app)
        # A cluster may have more places than the round has chunks, and each actor costs memory.
        wanted = min(len(chunks), self._most_workers or len(chunks))
        turns = (self._place(turn, wanted) for turn in itertools.count())
        pending: deque[_Call] = deque()
        for chunk in chunks:
            if len(pending) >= _CHUNKS_PER_WORKER * len(self.open().hire(wanted)):
                yield self._next_result(pending, turns)
            pending.append(self._call(self._chunk_packer.pack(chunk, _models(chunk)), next(turns)))
        while pending:
            yield self._next_result(pending, turns)

    def close(self) -> None:
        self._job, self._app, self._crew = _Job(0, None, None), None, None
        self._app_packer, self._chunk_packer = Packer(), Packer()
        self._cleanup.close()

    def _place(self, turn: int, wanted: int) -> Place:
        places = self.open().hire(wanted)
        return places[turn % len(places)]

    def _call(self, chunk: Parcel, place: Place, nodes_failed: int = 0) -> _Call:
        result = self.open().actor(place).answer.remote(self._job, chunk)
        return _Call(chunk, place, result, nodes_failed)

    def _next_result(self, pending: deque[_Call], turns: Iterator[Place]) -> ChunkResult:
        import ray

        while True:
            try:
                result, is_from_new_worker = ray.get(pending[0].result)
                break
            except ray.exceptions.RayError as error:
                self._go_on_without_node(pending, turns, error)
        pending.popleft()
        if is_from_new_worker:
            _LOG.warning(
                "A Ray worker died and was replaced. If memory is short, lower engine.workers."
            )
        return result

    def _go_on_without_node(
        self, pending: deque[_Call], turns: Iterator[Place], error: Exception
    ) -> None:
        """Sends the calls on the first one's node to other nodes, or raises RunError."""
        failed, node = pending[0], pending[0].place.node
        if node and is_from_the_code(error):
            raise _not_set_up(error, f" on the node {node.ip}") from error
        if not node or failed.nodes_failed == _RETRIES or not self.open().give_up(node):
            raise RunError(
                f"A Ray worker failed, and so did those that replaced it: {error}\nIf it ran out "
                "of memory, lower engine.workers, and go on with --resume."
            ) from error
        failed.nodes_failed += 1
        for number, call in enumerate(list(pending)):
            if call.place.node == node:
                pending[number] = self._call(call.chunk, next(turns), call.nodes_failed)


def _models(chunk: Chunk) -> list[bytes]:
    """Returns the large arrays of the first message. The round's others mostly hold them too."""
    records = chunk.messages[0].content.array_records.values()
    arrays = (array.data for record in records for array in record.values())
    return [data for data in arrays if len(data) > _WORTH_STORING_BYTES]


def _not_set_up(error: Exception, where: str) -> RunError:
    return RunError(
        f'Ray could not be set up{where}: {error}\nSet engine.backend to "local" to do without it.'
    )
