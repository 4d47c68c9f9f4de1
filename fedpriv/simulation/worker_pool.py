"""The pool of Ray workers that runs a round's chunks of clients, and a study's runs."""

import io
import logging
import os
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from fedpriv.errors import RunError
from fedpriv.resources import RaySize
from fedpriv.settings import plugin_code
from fedpriv.settings.plugin_code import Code, installed_modules, travelling_files
from fedpriv.simulation.ray_cluster import Node, connected, usable_nodes
from fedpriv.simulation.ray_runtime import ray_runtime, set_home

# A task that kills this many more workers, or fails on this many more nodes, is itself the cause.
_RETRIES = 2
# Another job may take a CPU that was free, and then Ray would wait for it without end.
_SECONDS_TO_START = 180
_GO_ON = "Go on with --resume, or for a study with the same command."
_LOG = logging.getLogger("fedpriv")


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

    def dump(self, value: Any, shared: Iterable[Any] = ()) -> Pickled:
        """`shared` are objects within `value` that never change, and that the next may hold."""
        import ray

        parts = {id(part): part for part in shared}
        self._stored = {
            key: self._stored.get(key) or (part, ray.put(part)) for key, part in parts.items()
        }
        indices = {key: index for index, key in enumerate(parts)}

        class Pickler(ray.cloudpickle.Pickler):
            def persistent_id(self, part: Any) -> int | None:
                return indices.get(id(part))

        file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        Pickler(file, protocol=5, buffer_callback=buffers.append).dump(value)
        return Pickled(file.getvalue(), buffers, [stored for _, stored in self._stored.values()])


class _Function(NamedTuple):
    """References to a pool's function. They go with every task, as a new worker knows nothing."""

    load_plugins: Any
    pickled: Any


class _Worker:
    """The Ray actor. It unpickles each function once."""

    def __init__(self) -> None:
        import ray

        self._loaded: _Function | None = None
        self._is_replacement: bool = ray.get_runtime_context().was_current_actor_reconstructed

    def load(self, function: _Function) -> None:
        import ray

        if function != self._loaded:
            ray.get(function.load_plugins)()
            self._function = ray.get(function.pickled).load()
            self._loaded = function

    def call(self, function: _Function, *arguments: Any) -> tuple[Any, bool]:
        """Returns the result, and whether this worker has just replaced one that died."""
        self.load(function)
        is_new, self._is_replacement = self._is_replacement, False
        return self._function(*arguments), is_new


@dataclass(eq=False)
class _Slot:
    """Room for one worker. `node` is None on this machine, and `actor` until it is needed."""

    node: Node | None = None
    actor: Any = None


@dataclass(eq=False)
class _Task:
    index: int
    arguments: tuple[Any, ...]
    slot: _Slot = field(default_factory=_Slot)
    result: Any = None
    nodes_failed: int = 0


class WorkerError(Exception):
    """A task that gave no result. Either it `raised`, or it killed every worker that tried it."""

    def __init__(self, error: Exception, node: Node | None) -> None:
        from ray.exceptions import RayError, RayTaskError

        super().__init__(str(error))
        self.node = node
        self.raised = isinstance(error, RayTaskError) and not isinstance(error.cause, RayError)


# What a running Ray offers: its slots, and what a worker calls to make the plugins known.
_Capacity = tuple[list[_Slot], Callable[[], None]]


class WorkerPool:
    """Calls one function on many tasks, in Ray actors. `this_machine` and `cluster` make one.

    A task is a tuple of arguments. Ray replaces a worker that dies, and runs its tasks again. The
    tasks of a node that is lost go to the others. Nothing starts before it is needed.
    """

    def __init__(
        self,
        runtime: AbstractContextManager[_Capacity],
        *,
        workers: int | None = None,
        warn: Callable[[str], None] = _LOG.warning,
    ) -> None:
        self._runtime: AbstractContextManager[_Capacity] | None = runtime
        self._most_workers = workers
        self._warn = warn
        self._cleanup = ExitStack()
        self._slots: list[_Slot] = []
        self._function: _Function | None = None

    def start(self) -> int:
        """Starts Ray or joins the cluster, and returns how many workers can run at once."""
        if self._runtime:
            self._slots, self._load_plugins = self._cleanup.enter_context(self._runtime)
            self._runtime = None
            self._cleanup.callback(lambda: self._remove(self._slots))
        return len(self._slots[: self._most_workers])

    def load(self, function: Pickled) -> None:
        """Sets the function that later tasks are given to. Call `start` first."""
        import ray

        self._function = _Function(ray.put(self._load_plugins), ray.put(function))

    def warm_up(self) -> None:
        """Has this machine's workers load the function now, so that a fault shows at once."""
        import ray

        if here := sum(slot.node is None for slot in self._slots):
            ray.get([slot.actor.load.remote(self._function) for slot in self._workers(here)])

    def map(self, tasks: Iterable[tuple[Any, ...]], count: int) -> Iterator[Any]:
        """Yields the results of `count` tasks in order, or raises WorkerError.

        Every result is needed, so a node on which a task keeps failing is given up.
        """
        # One task running and one waiting keep a worker busy, and bound the results in memory.
        for _, result in self._schedule(tasks, count, per_worker=2, in_order=True):
            if isinstance(result, WorkerError):
                raise result
            yield result

    def as_completed(
        self, tasks: Iterable[tuple[Any, ...]], count: int
    ) -> Iterator[tuple[int, Any]]:
        """Yields the index of each of `count` tasks as it ends, with its result or WorkerError."""
        return self._schedule(tasks, count, per_worker=1, in_order=False)

    def close(self) -> None:
        self._function = None
        self._cleanup.close()

    def _schedule(
        self, tasks: Iterable[tuple[Any, ...]], count: int, *, per_worker: int, in_order: bool
    ) -> Iterator[tuple[int, Any]]:
        import ray

        unsent = (_Task(index, arguments) for index, arguments in enumerate(tasks))
        pending: list[_Task] = []
        while True:
            # A cluster may have more room than there are tasks, and each actor costs memory.
            workers = self._workers(count) if count else []
            while len(pending) < per_worker * len(workers) and (task := next(unsent, None)):
                pending.append(task)
                self._send(task, workers, pending)
            if not pending:
                return
            for task in pending:
                if task.slot not in workers:
                    self._send(task, workers, pending)
            task = pending[0]
            if not in_order:
                (done,), _ = ray.wait([task.result for task in pending])
                task = next(task for task in pending if task.result == done)
            try:
                result = self._result_of(task)
            except WorkerError as error:
                if self._gives_up_node(task, error, even_if_it_answers=in_order):
                    continue
                result = error
            pending.remove(task)
            yield task.index, result

    def _send(self, task: _Task, workers: Sequence[_Slot], pending: Sequence[_Task]) -> None:
        load = Counter(other.slot for other in pending)
        task.slot = min(workers, key=load.__getitem__)
        task.result = task.slot.actor.call.remote(self._function, *task.arguments)

    def _result_of(self, task: _Task) -> Any:
        import ray

        try:
            result, is_from_new_worker = ray.get(task.result)
        except ray.exceptions.RayError as error:
            raise WorkerError(error, task.slot.node) from error
        if is_from_new_worker:
            _LOG.warning(
                "A Ray worker died and was replaced. If memory is short, lower engine.workers, or "
                "a study's workers."
            )
        return result

    def _gives_up_node(self, task: _Task, error: WorkerError, *, even_if_it_answers: bool) -> bool:
        """Removes the node's workers, unless the task is at fault. Raises RunError for the last."""
        node = error.node
        if node is None or error.raised or task.nodes_failed == _RETRIES:
            return False
        if not even_if_it_answers and _answers(task.slot.actor):
            return False
        task.nodes_failed += 1
        self._remove([slot for slot in self._slots if slot.node == node])
        if not self._slots:
            raise RunError(f"Every node was lost, or keeps failing: {error}\n{_GO_ON}") from error
        self._warn(f"The node {node.ip} was lost, or keeps failing. The others take over its work.")
        return True

    def _workers(self, wanted: int) -> list[_Slot]:
        """Returns up to that many slots, each with a running actor."""
        import ray

        wanted = min(wanted, self._most_workers or wanted)
        while new := [slot for slot in self._slots[:wanted] if slot.actor is None]:
            actor_class: Any = ray.remote(max_restarts=-1, max_task_retries=_RETRIES)(_Worker)
            for slot in new:
                # Asking for no CPU keeps a worker from waiting for ever on a Ray of the caller's.
                options = slot.node.options() | {"num_cpus": 1} if slot.node else {"num_cpus": 0}
                slot.actor = actor_class.options(**options).remote()
            starts = {slot.actor.__ray_ready__.remote(): slot for slot in new}
            _, late = ray.wait(list(starts), num_returns=len(new), timeout=_SECONDS_TO_START)
            if late:
                self._warn(f"{len(late)} of Ray's workers did not start in time, and are left out.")
                self._remove([starts[start] for start in late])
        if not self._slots:
            raise RunError(f"No Ray worker started. Wait until CPUs are free. {_GO_ON}")
        return self._slots[:wanted]

    def _remove(self, slots: Sequence[_Slot]) -> None:
        import ray

        self._slots = [slot for slot in self._slots if slot not in slots]
        for slot in slots:
            if slot.actor is not None:
                ray.kill(slot.actor)


def _answers(actor: Any) -> bool:
    import ray

    try:
        return bool(ray.get(actor.__ray_ready__.remote(), timeout=_SECONDS_TO_START))
    except ray.exceptions.RayError:
        return False


def this_machine(size: RaySize) -> WorkerPool:
    """Returns a pool on a private Ray, or on one that the caller has started."""

    @contextmanager
    def runtime() -> Iterator[_Capacity]:
        with ray_runtime(cpus=size.workers, object_store_bytes=size.object_store_bytes):
            imitate = partial(_imitate, sys.path, os.environ.get("HOME"), plugin_code.loaded())
            yield [_Slot() for _ in range(size.workers)], imitate

    return WorkerPool(runtime())


def cluster(
    address: str,
    code: Iterable[Code],
    *,
    workers: int | None,
    worker_bytes: int,
    warn: Callable[[str], None],
) -> WorkerPool:
    """Returns a pool that takes free CPUs from one node after another, up to `workers`."""
    code = list(code)

    @contextmanager
    def runtime() -> Iterator[_Capacity]:
        with connected(address):
            nodes = usable_nodes(address, installed_modules(code), worker_bytes, warn)
            turns = range(max(node.room for node in nodes))
            slots = [_Slot(node) for turn in turns for node in nodes if turn < node.room]
            yield slots, partial(plugin_code.receive, travelling_files(code))

    return WorkerPool(runtime(), workers=workers, warn=warn)


def _imitate(path: list[str], home: str | None, files: list[plugin_code.SourceFile]) -> None:
    """Gives a worker on this machine the import path, home and plugins of the main process."""
    sys.path += [folder for folder in path if folder not in sys.path]
    set_home(home)
    plugin_code.adopt(files)
