"""Finds the nodes of a cluster that have room, and checks that they would compute what we do."""

import hashlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from fedpriv.engine.ray_cluster import WITHOUT_IT, setting
from fedpriv.errors import InputError
from fedpriv.fingerprint import own_code

_LIBRARIES = ("torch", "numpy", "scipy", "flwr")
_PROCESSOR = "processor"
_MISSING = "missing"
# Ray takes a moment to count the CPUs of a run that has just ended as free.
_SECONDS_FOR_CPUS = 5
_SECONDS_TO_REPORT = 120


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
            from fedpriv.engine.ray_nodes import software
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
