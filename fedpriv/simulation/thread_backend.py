"""The backend that answers chunks of clients on threads of this process."""

import statistics
import time
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from flwr.clientapp import ClientApp

from fedpriv.engine import wire
from fedpriv.engine.client import BatchedClientApp
from fedpriv.simulation.clients import Chunk, ChunkResult, answer_chunk
from fedpriv.simulation.transport import LocalBackend
from fedpriv.threads import ThreadPool

_TRIALS = 3
# An exchange that takes longer is mostly arithmetic, and too dear to try on one thread.
_LONGEST_TRIAL_SECONDS = 0.25


class ThreadBackend(LocalBackend):
    """Torch lets go of the interpreter's lock while it computes, so threads cost nothing to start.

    On a tiny model they mostly pass the lock about. So short exchanges are timed both ways, and
    go the faster one. The results are the same.
    """

    def __init__(self, threads: int) -> None:
        self._pool = ThreadPool(threads, partial(torch.set_num_threads, 1))
        self._app: ClientApp | None = None
        self._seconds = {shared: deque[float](maxlen=_TRIALS) for shared in (True, False)}

    def answer(self, app: ClientApp, chunks: Sequence[Chunk]) -> Iterator[ChunkResult]:
        is_ours = isinstance(app, BatchedClientApp) and app.half.runs_on_threads
        if (
            self._pool.count == 1
            or not is_ours
            or not chunks
            or wire.is_query(chunks[0].messages[0])
        ):
            yield from super().answer(app, chunks)
            return
        if app is not self._app:
            self._app = app
            for seconds in self._seconds.values():
                seconds.clear()
        shared, start = self._threads_pay(), time.perf_counter()
        yield from (self._pool.map if shared else map)(partial(answer_chunk, app), chunks)
        self._seconds[shared].append(time.perf_counter() - start)

    def close(self) -> None:
        self._app = None
        self._pool.close()

    def _threads_pay(self) -> bool:
        shared, alone = self._seconds[True], self._seconds[False]
        if len(shared) < _TRIALS or statistics.median(shared) > _LONGEST_TRIAL_SECONDS:
            return True
        return len(alone) == _TRIALS and statistics.median(shared) < statistics.median(alone)
