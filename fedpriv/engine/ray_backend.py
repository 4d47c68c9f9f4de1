"""Runs chunks on long-lived Ray actors. An actor holds a copy of the ClientApp and no state.

So Ray can replace one that dies, and send it the same chunks again.
"""

import logging
import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from flwr.clientapp import ClientApp

from fedpriv.engine.chunks import Chunk, ChunkResult, answer_chunk
from fedpriv.engine.ray_runtime import ray_runtime, set_home
from fedpriv.errors import RunError
from fedpriv.models.network import single_thread
from fedpriv.settings import plugin_files

# One chunk in training and one waiting keep an actor busy, and bound the replies in memory.
_CHUNKS_PER_WORKER = 2
# A chunk that kills this many more workers is itself the cause.
_RETRIES = 2


@dataclass(frozen=True)
class _Job:
    """Goes with every chunk, since a new worker knows nothing. `app` is a reference to it."""

    app: Any
    # They must have run before the app is unpickled.
    sources: Any


class _Worker:
    def __init__(self, import_path: list[str], home: str | None) -> None:
        sys.path += [place for place in import_path if place not in sys.path]
        set_home(home)
        self._job: _Job | None = None

    def load(self, job: _Job) -> None:
        import ray

        plugin_files.adopt(ray.get(job.sources))
        self._app: ClientApp = ray.get(job.app)
        self._job = job

    def answer(self, job: _Job, chunk: Chunk) -> tuple[ChunkResult, bool]:
        """Also tells whether this worker has just taken the place of one that died."""
        if is_new := self._job is None:
            self.load(job)
        with single_thread():
            return answer_chunk(self._app, chunk), is_new


class RayBackend:
    """Starts Ray when it is first needed."""

    name = "ray"

    def __init__(self, *, workers: int, object_store_bytes: int) -> None:
        self._workers = workers
        self._object_store_bytes = object_store_bytes
        self._cleanup = ExitStack()
        self._actors: list[Any] = []
        self._app: ClientApp | None = None
        self._job: _Job | None = None

    def load(self, app: ClientApp) -> None:
        """Gives the actors `app`. They share its data, read-only, through the object store."""
        import ray

        if app is self._app:
            return
        try:
            if not self._actors:
                self._start()
            self._job = _Job(ray.put(app), ray.put(plugin_files.loaded()))
            ray.get([actor.load.remote(self._job) for actor in self._actors])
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
            actor = self._actors[number % len(self._actors)]
            pending.append(actor.answer.remote(self._job, chunk))
        while pending:
            yield _result(pending.popleft())

    def close(self) -> None:
        self._job = None
        self._cleanup.close()
        self._actors, self._app = [], None

    def _start(self) -> None:
        import ray

        self._cleanup.enter_context(
            ray_runtime(cpus=self._workers, object_store_bytes=self._object_store_bytes)
        )
        # Asking for no CPU keeps the actors from waiting for ever on a Ray of the caller's.
        worker: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=_RETRIES)(_Worker)
        for _ in range(self._workers):
            self._actors.append(worker.remote(sys.path, os.environ.get("HOME")))
            self._cleanup.callback(ray.kill, self._actors[-1])


def _result(reference: Any) -> ChunkResult:
    import ray

    try:
        result, is_from_new_worker = ray.get(reference)
    except ray.exceptions.RayError as error:
        raise RunError(
            f"A Ray worker failed, and so did those that replaced it: {error}\nIf it ran out of "
            "memory, lower engine.workers, and go on with --resume."
        ) from error
    if is_from_new_worker:
        logging.getLogger("fedpriv").warning(
            "A Ray worker died and was replaced. If memory is short, lower engine.workers."
        )
    return result
