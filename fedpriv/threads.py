"""A pool of threads whose results come in order, and on which a task may spread its own parts."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_POOL: ContextVar["ThreadPool | None"] = ContextVar("pool", default=None)


class ThreadPool:
    """No thread starts before there is a task for it."""

    def __init__(self, count: int, prepare: Callable[[], None] | None = None) -> None:
        """Each thread first calls `prepare`."""
        self.count = count
        self._executor = ThreadPoolExecutor(count, "fedpriv", prepare)

    def map(
        self, function: Callable[[_Item], _Result], items: Iterable[_Item], *, helps: bool = False
    ) -> Iterator[_Result]:
        """Takes items only as threads come free, which bounds the results in memory.

        With `helps` the caller does what no thread has begun. A task must, or all might wait.
        """
        pending: deque[tuple[_Item, Future[_Result]]] = deque()

        def oldest() -> _Result:
            item, future = pending.popleft()
            return function(item) if helps and future.cancel() else future.result()

        try:
            for item in items:
                # The context carries NumPy's error settings, and this pool.
                task = self._executor.submit(copy_context().run, self._within, function, item)
                pending.append((item, task))
                if len(pending) > self.count:
                    yield oldest()
            while pending:
                yield oldest()
        finally:
            wait([future for _, future in pending if not future.cancel()])

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def _within(self, function: Callable[[Any], _Result], item: Any) -> _Result:
        _POOL.set(self)
        return function(item)


def on_idle_threads(
    function: Callable[[_Item], _Result], items: Iterable[_Item]
) -> Iterator[_Result]:
    """Is `map`, with the help of the pool that runs the caller, if one does."""
    pool = _POOL.get()
    return pool.map(function, items, helps=True) if pool else map(function, items)
