"""Ray's workers: where they run, the code that they need, and replacing one that dies."""

import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from fedpriv.errors import InputError, RunError
from fedpriv.experiment.plugin_code import Code, installed_modules, travelling_files
from fedpriv.resources import RaySize
from fedpriv.settings import plugin_code
from fedpriv.settings.plugin_code import own_code
from fedpriv.simulation.ray_runtime import WITHOUT_IT, connected, ray_runtime, set_home, setting

_LIBRARIES = ("torch", "numpy", "scipy", "flwr")
_PROCESSOR = "processor"
_MISSING = "missing"
# Ray takes a moment to count the CPUs of a run that has just ended as free.
_SECONDS_FOR_CPUS = 5
_SECONDS_TO_REPORT = 120

# Another job may take a CPU that was free, and then Ray would wait for it without end.
_SECONDS_TO_START = 180


@dataclass(frozen=True)
class Node:
    id: str
    ip: str
    # How many workers it has CPUs and memory for
    room: int

    def options(self) -> dict[str, Any]:
        """Returns the options that keep a Ray task or actor on this node."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        return {"scheduling_strategy": NodeAffinitySchedulingStrategy(self.id, soft=False)}


def usable_nodes(
    address: str, modules: list[str], worker_bytes: int, warn: Callable[[str], None]
) -> list[Node]:
    """`modules` hold the plugins that do not travel. Raises InputError."""
    import ray

    deadline = time.monotonic() + _SECONDS_FOR_CPUS
    while not (nodes := _with_room(worker_bytes)):
        if time.monotonic() > deadline:
            raise InputError(
                f"No node of {setting(address)} has a free CPU and {worker_bytes / 1e9:.1f} GB of "
                f"memory. Add a node, or wait for other jobs to end. {WITHOUT_IT}"
            )
        time.sleep(0.2)

    # It is local, so that it is pickled whole, and runs also where there is no fedpriv.
    def report() -> dict[str, str]:
        try:
            from fedpriv.simulation.worker_pool import software
        except ImportError as error:
            is_older = (error.name or "").startswith("fedpriv.")
            return {"fedpriv": "another version"} if is_older else {error.name or "": "missing"}
        return software(modules)

    task = ray.remote(num_cpus=0, max_retries=0)(report)
    asked = {node: task.options(**node.options()).remote() for node in nodes}
    here, usable = software(modules), []
    ray.wait(list(asked.values()), num_returns=len(asked), timeout=_SECONDS_TO_REPORT)
    for node, answer in asked.items():
        try:
            there = ray.get(answer, timeout=0)
        except ray.exceptions.RayError as error:
            warn(f"The node {node.ip} did not answer, and is left out: {error}")
        else:
            require_same(here, there, f"The node {node.ip} of {setting(address)}", warn)
            usable.append(node)
    if not usable:
        raise InputError(f"No node of {setting(address)} could start a worker. {WITHOUT_IT}")
    return usable


def software(modules: list[str]) -> dict[str, str]:
    """Returns what decides the bytes of an update, in this process."""
    found = {"fedpriv": f"source {own_code()[:12]}"}
    for name in (*_LIBRARIES, *modules):
        try:
            module = import_module(name)
        except ImportError:
            return found | {name: _MISSING}
        if name in _LIBRARIES:
            found[name] = f"version {module.__version__}"
        else:
            source = Path(str(module.__file__)).read_bytes()
            found[name] = f"source {hashlib.sha256(source).hexdigest()[:12]}"
    return found | {_PROCESSOR: import_module("torch").backends.cpu.get_cpu_capability()}


def require_same(
    here: Mapping[str, str], there: Mapping[str, str], node: str, warn: Callable[[str], None]
) -> None:
    for name, theirs in there.items():
        if theirs == here.get(name):
            continue
        if name == _PROCESSOR:
            warn(
                f"{node} computes with {theirs} and this machine with {here[name]}, so the last "
                "digits of a result may differ from those of one process."
            )
        elif theirs == _MISSING:
            raise InputError(
                f"{node} cannot import {name}. Install it there, for the Python that runs Ray."
            )
        else:
            raise InputError(
                f"{node} has another {name}: {theirs} there, and {here[name]} here. Install the "
                "same on every node, so that all compute and protect updates alike."
            )


def lost_sentence(node: Node) -> str:
    return f"The node {node.ip} was lost, or keeps failing. The others take over its work."


def _with_room(worker_bytes: int) -> list[Node]:
    import ray
    from ray._private.state import available_resources_per_node

    free, nodes = available_resources_per_node(), []
    for node in sorted(ray.nodes(), key=lambda node: node["NodeManagerAddress"]):
        has = free.get(node["NodeID"], {}) if node["Alive"] else {}
        if room := int(min(has.get("CPU", 0), has.get("memory", 0) // worker_bytes)):
            nodes.append(Node(node["NodeID"], node["NodeManagerAddress"], room))
    return nodes


@dataclass(frozen=True, eq=False)
class Place:
    """Room for one worker. `options` are those of the Ray task or actor that is to run there."""

    options: dict[str, Any]
    # None on this machine
    node: Node | None = None


@dataclass(frozen=True)
class Hosts:
    places: list[Place]
    # A worker calls it before it unpickles anything that may name a plugin.
    settle: Callable[[], None]


@contextmanager
def this_machine(size: RaySize) -> Iterator[Hosts]:
    with ray_runtime(cpus=size.workers, object_store_bytes=size.object_store_bytes):
        # Asking for no CPU keeps the workers from waiting for ever on a Ray of the caller's.
        places = [Place({"num_cpus": 0}) for _ in range(size.workers)]
        yield Hosts(
            places, partial(_as_here, sys.path, os.environ.get("HOME"), plugin_code.loaded())
        )


@contextmanager
def cluster(
    address: str,
    code: Iterable[Code],
    *,
    worker_bytes: int,
    warn: Callable[[str], None],
) -> Iterator[Hosts]:
    """Offers a place for each free CPU, on one node after another. Raises InputError."""
    code = list(code)
    with connected(address):
        nodes = usable_nodes(address, installed_modules(code), worker_bytes, warn)
        places = [
            Place(node.options() | {"num_cpus": 1}, node)
            for turn in range(max(node.room for node in nodes))
            for node in nodes
            if turn < node.room
        ]
        yield Hosts(places, partial(plugin_code.receive, travelling_files(code)))


def _as_here(path: list[str], home: str | None, files: list[plugin_code.SourceFile]) -> None:
    sys.path += [place for place in path if place not in sys.path]
    set_home(home)
    plugin_code.adopt(files)


class Crew:
    def __init__(
        self, hosts: Hosts, worker: type, *, retries: int, warn: Callable[[str], None]
    ) -> None:
        import ray

        self.hosts = hosts
        self._worker: Any = ray.remote(max_restarts=-1, max_task_retries=retries)(worker)
        self._warn = warn
        self._places = list(hosts.places)
        self._actors: dict[Place, Any] = {}

    def hire(self, count: int) -> list[Place]:
        """Returns the first `count` places, or all there are, each with a running actor."""
        import ray

        while new := [place for place in self._places[:count] if place not in self._actors]:
            for place in new:
                self._actors[place] = self._worker.options(**place.options).remote()
            starts = {self._actors[place].__ray_ready__.remote(): place for place in new}
            _, late = ray.wait(list(starts), num_returns=len(new), timeout=_SECONDS_TO_START)
            if late:
                self._warn(f"{len(late)} of Ray's workers did not start in time, and are left out.")
                self._dismiss([starts[start] for start in late])
        if not self._places:
            raise RunError("No Ray worker started. When CPUs are free, go on with --resume.")
        return self._places[:count]

    def actor(self, place: Place) -> Any:
        return self._actors[place]

    def give_up(self, node: Node) -> bool:
        """Tells whether any other node is left."""
        self._dismiss([place for place in self._places if place.node == node])
        if self._places:
            self._warn(lost_sentence(node))
        return bool(self._places)

    def close(self) -> None:
        self._dismiss(list(self._actors))

    def _dismiss(self, places: list[Place]) -> None:
        import ray

        for place in places:
            self._places.remove(place)
            if place in self._actors:
                ray.kill(self._actors.pop(place))


def is_from_the_code(error: Exception) -> bool:
    """Tells an exception that a worker raised from the loss of a process, node or object."""
    from ray.exceptions import RayError, RayTaskError

    return isinstance(error, RayTaskError) and not isinstance(error.cause, RayError)
