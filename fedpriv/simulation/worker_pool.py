"""The pool of Ray workers that runs a round's chunks of clients, and a study's runs."""

import logging
import math
import os
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from fedpriv.errors import RunError
from fedpriv.resources import RaySize
from fedpriv.settings import plugin_code
from fedpriv.settings.plugin_code import Code, installed_modules, travelling_files
from fedpriv.simulation.pickling import Pickled
from fedpriv.simulation.ray_cluster import Node, Roster, connected
from fedpriv.simulation.ray_runtime import ray_runtime, set_home

# A task that kills this many more workers, or fails on this many more nodes, is itself the cause.
_RETRIES = 2
# Another job may take a CPU that was free, and then Ray would wait for it without end.
_SECONDS_TO_START = 180
_GO_ON = "Go on with --resume, or for a study with the same command."
_LOG = logging.getLogger("fedpriv")


class _Function(NamedTuple):
    """References to a pool's function. A worker that has replaced another needs them again."""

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

    def call(self, function: _Function | None, *arguments: Any) -> tuple[Any, bool]:
        """Returns the result, and whether this worker has just replaced one that died.

        Without a function it calls the last one, and gives None if it has none.
        """
        if function:
            self.load(function)
        is_new, self._is_replacement = self._is_replacement, False
        return self._loaded and self._function(*arguments), is_new


@dataclass(eq=False)
class Slot:
    """Room for one worker. `node` is None on this machine, and `actor` until it is needed."""

    node: Node | None = None
    cpus: int = 1
    actor: Any = None
    # What `call_each` has seen the worker load. Ray's count of references costs the head time.
    function: _Function | None = None


@dataclass(eq=False)
class _Task:
    index: int
    arguments: tuple[Any, ...]
    slot: Slot = field(default_factory=Slot)
    result: Any = None
    nodes_failed: int = 0


class WorkerError(Exception):
    """A task that gave no result. Either it `raised`, or it killed every worker that tried it."""

    def __init__(self, error: Exception, node: Node | None) -> None:
        from ray.exceptions import RayError, RayTaskError

        super().__init__(str(error))
        self.node = node
        self.raised = isinstance(error, RayTaskError) and not isinstance(error.cause, RayError)


class LostError(Exception):
    """A worker is gone, with all that it held. Others can take its work."""


def not_set_up(error: Exception, node: Node | None = None) -> RunError:
    where = f" on the node {node.ip}" if node else ""
    return RunError(
        f'Ray could not be set up{where}: {error}\nSet engine.backend to "local" to do without it.'
    )


@contextmanager
def explaining_failures() -> Iterator[None]:
    """Turns a task that could not be done into the error that ends a run."""
    try:
        yield
    except (WorkerError, LostError) as error:
        if isinstance(error, WorkerError) and error.raised:
            raise not_set_up(error, error.node) from error
        raise RunError(
            f"A Ray worker failed, and so did those that replaced it: {error}\nIf it ran out "
            "of memory, lower engine.workers, and go on with --resume."
        ) from error


class _Capacity(NamedTuple):
    """What a running Ray offers."""

    slots: list[Slot]
    # What a worker calls to make the plugins known
    load_plugins: Callable[[], None]
    newcomers: Callable[[], list[Node]] = list


class WorkerPool:
    """Calls one function on many tasks, in Ray actors. `this_machine` and `cluster` make one.

    A task is a tuple of arguments. Ray replaces a worker that dies, and runs its tasks again. The
    tasks of a node that is lost go to the others, and a node that joins is used. Nothing starts
    before it is needed.
    """

    def __init__(
        self,
        runtime: AbstractContextManager[_Capacity],
        *,
        workers: int | None = None,
        on_gpus: bool = False,
        warn: Callable[[str], None] = _LOG.warning,
    ) -> None:
        self._runtime: AbstractContextManager[_Capacity] | None = runtime
        self._most_cpus = workers
        self._on_gpus = on_gpus
        self._cpus_each = 1
        self._warn = warn
        self._cleanup = ExitStack()
        self._slots: list[Slot] = []
        self._function: _Function | None = None

    def start(self) -> int:
        """Starts Ray or joins the cluster, and returns how many workers can run at once."""
        if self._runtime:
            capacity = self._cleanup.enter_context(self._runtime)
            self._slots, self._load_plugins, self._newcomers = capacity
            self._runtime = None
            self._cleanup.callback(lambda: self._remove(self._slots))
        return len(self._slots[: self._most_cpus])

    @property
    def is_cluster(self) -> bool:
        return any(slot.node for slot in self._slots)

    def regroup(self, most_cpus: int) -> None:
        """Lets each of a cluster's workers have up to that many of its node's CPUs."""
        if not self.is_cluster or self._on_gpus or most_cpus == self._cpus_each:
            return
        self._cpus_each = most_cpus
        nodes = dict.fromkeys(slot.node for slot in self._slots if slot.node and slot.node.room > 1)
        self._remove([slot for slot in self._slots if slot.node in nodes])
        self._slots += _slots_on(list(nodes), most_cpus)

    def load(self, function: Pickled) -> None:
        """Sets the function that later tasks are given to. Call `start` first."""
        import ray

        self._function = _Function(ray.put(self._load_plugins), ray.put(function))

    def warm_up(self) -> None:
        """Has this machine's workers load the function now, so that a fault shows at once."""
        import ray

        if here := sum(slot.node is None for slot in self._slots):
            ray.get([slot.actor.load.remote(self._function) for slot in self.workers(here)])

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

    def call_each(self, calls: Iterable[tuple[Slot, tuple[Any, ...]]]) -> Iterator[Any]:
        """Has each of some workers call the function at once, and yields the results in order.

        A worker that was replaced gives None. Raises LostError if a node is gone, and WorkerError
        for any other failure.
        """
        sent = deque[_Task]()
        for slot, arguments in calls:
            function = None if slot.function is self._function else self._function
            sent.append(_Task(0, (), slot, slot.actor.call.remote(function, *arguments)))
        while sent:
            task = sent.popleft()
            try:
                result = self._result_of(task)
                task.slot.function = self._function
                # What killed one worker may have killed others too.
                for slot in self._slots if result is None else ():
                    slot.function = None
                yield result
            except WorkerError as error:
                if self._gives_up_node(task, error, even_if_it_answers=True):
                    raise LostError from error
                raise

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
            workers = self.workers(count) if count else []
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

    def _send(self, task: _Task, workers: Sequence[Slot], pending: Sequence[_Task]) -> None:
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

    def workers(self, cpus: int) -> list[Slot]:
        """Returns slots with that many CPUs, or with all there are, each with a running actor."""
        import ray

        self._slots += _slots_on(self._newcomers(), self._cpus_each)
        while new := [slot for slot in self._first_slots(cpus) if slot.actor is None]:
            actor_class: Any = ray.remote(max_restarts=-1, max_task_retries=_RETRIES)(_Worker)
            for slot in new:
                # Asking for no CPU keeps a worker from waiting for ever on a Ray of the caller's.
                options = {"num_cpus": 0, "num_gpus": int(self._on_gpus)}
                if slot.node:
                    options |= slot.node.options() | {"num_cpus": slot.cpus}
                slot.actor = actor_class.options(**options).remote()
            starts = {slot.actor.__ray_ready__.remote(): slot for slot in new}
            _, late = ray.wait(list(starts), num_returns=len(new), timeout=_SECONDS_TO_START)
            if late:
                self._warn(f"{len(late)} of Ray's workers did not start in time, and are left out.")
                self._remove([starts[start] for start in late])
        if not self._slots:
            raise RunError(f"No Ray worker started. Wait until CPUs are free. {_GO_ON}")
        return self._first_slots(cpus)

    def _first_slots(self, cpus: int) -> list[Slot]:
        chosen, taken, most = [], 0, self._most_cpus or sys.maxsize
        for slot in self._slots:
            if taken >= min(cpus, most):
                break
            if slot.actor is None:
                slot.cpus = min(slot.cpus, most - taken)
            chosen.append(slot)
            taken += slot.cpus
        return chosen

    def _remove(self, slots: Sequence[Slot]) -> None:
        import ray

        self._slots = [slot for slot in self._slots if slot not in slots]
        for slot in slots:
            if slot.actor is not None:
                ray.kill(slot.actor)


def _slots_on(nodes: list[Node], most_cpus: int) -> list[Slot]:
    """Cuts each node's room into even parts, and lists one of each node's before any second."""
    counts = {node: math.ceil(node.room / most_cpus) for node in nodes}
    return [
        Slot(node, len(range(turn, node.room, count)))
        for turn in range(max(counts.values(), default=0))
        for node, count in counts.items()
        if turn < count
    ]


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
        gpus = size.workers * size.on_gpus
        with ray_runtime(cpus=size.workers, object_store_bytes=size.object_store_bytes, gpus=gpus):
            imitate = partial(_imitate, sys.path, os.environ.get("HOME"), plugin_code.loaded())
            yield _Capacity([Slot() for _ in range(size.workers)], imitate)

    return WorkerPool(runtime(), on_gpus=size.on_gpus)


def cluster(
    address: str,
    code: Iterable[Code],
    *,
    workers: int | None,
    worker_bytes: int,
    warn: Callable[[str], None],
    on_gpus: bool = False,
) -> WorkerPool:
    """Returns a pool that takes free CPUs from one node after another, up to `workers`."""
    code = list(code)

    @contextmanager
    def runtime() -> Iterator[_Capacity]:
        with connected(address):
            modules = installed_modules(code)
            roster = Roster(address, modules, worker_bytes=worker_bytes, on_gpus=on_gpus, warn=warn)
            slots = _slots_on(roster.first(), most_cpus=1)
            receive = partial(plugin_code.receive, travelling_files(code))
            yield _Capacity(slots, receive, roster.newcomers)

    return WorkerPool(runtime(), workers=workers, on_gpus=on_gpus, warn=warn)


def _imitate(path: list[str], home: str | None, files: list[plugin_code.SourceFile]) -> None:
    """Gives a worker on this machine the import path, home and plugins of the main process."""
    sys.path += [folder for folder in path if folder not in sys.path]
    set_home(home)
    plugin_code.adopt(files)
