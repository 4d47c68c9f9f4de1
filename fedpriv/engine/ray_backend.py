"""Runs chunks on long-lived Ray actors. An actor holds a copy of the ClientApp and no state."""

import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from flwr.clientapp import ClientApp

from fedpriv.engine.chunks import Chunk, ChunkResult, answer_chunk
from fedpriv.engine.ray_runtime import ray_runtime, set_home
from fedpriv.errors import RunError
from fedpriv.models.network import single_thread

# One chunk in training and one waiting keep an actor busy, and bound the replies in memory.
_CHUNKS_PER_WORKER = 2


class _Worker:
    def __init__(self, import_path: list[str], home: str | None) -> None:
        sys.path += [place for place in import_path if place not in sys.path]
        set_home(home)

    def load(self, app: ClientApp) -> None:
        self._app = app

    def answer(self, chunk: Chunk) -> ChunkResult:
        with single_thread():
            return answer_chunk(self._app, chunk)


class RayBackend:
    """Starts Ray when it is first needed."""

    name = "ray"

    def __init__(self, *, workers: int, object_store_bytes: int) -> None:
        self._workers = workers
        self._object_store_bytes = object_store_bytes
        self._cleanup = ExitStack()
        self._actors: list[Any] = []
        self._app: ClientApp | None = None

    def load(self, app: ClientApp) -> None:
        """Gives the actors `app`. They share its data, read-only, through the object store."""
        import ray

        if app is self._app:
            return
        try:
            if not self._actors:
                self._start()
            shared = ray.put(app)
            ray.get([actor.load.remote(shared) for actor in self._actors])
        except Exception as error:
            raise RunError(
                f'Ray could not be set up: {error}\nSet engine.backend to "local" to do without it.'
            ) from error
        self._app = app

    def answer(self, app: ClientApp, chunks: list[Chunk]) -> Iterator[ChunkResult]:
        self.load(app)
        pending: deque[Any] = deque()
        for number, chunk in enumerate(chunks):
            if len(pending) == _CHUNKS_PER_WORKER * len(self._actors):
                yield _result(pending.popleft())
            pending.append(self._actors[number % len(self._actors)].answer.remote(chunk))
        while pending:
            yield _result(pending.popleft())

    def close(self) -> None:
        self._cleanup.close()
        self._actors, self._app = [], None

    def _start(self) -> None:
        import ray

        self._cleanup.enter_context(
            ray_runtime(cpus=self._workers, object_store_bytes=self._object_store_bytes)
        )
        # Asking for no CPU keeps the actors from waiting for ever on a Ray of the caller's.
        worker: Any = ray.remote(num_cpus=0)(_Worker)
        for _ in range(self._workers):
            self._actors.append(worker.remote(sys.path, os.environ.get("HOME")))
            self._cleanup.callback(ray.kill, self._actors[-1])


def _result(reference: Any) -> ChunkResult:
    import ray

    try:
        return ray.get(reference)
    except ray.exceptions.RayError as error:
        raise RunError(
            f"A Ray worker failed: {error}\nIf it ran out of memory, lower engine.workers."
        ) from error
