"""Joins a Ray cluster, and finds the nodes that can compute what this machine would."""

import hashlib
import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from fedpriv.errors import InputError
from fedpriv.resources import ray_is_available
from fedpriv.settings.base import show
from fedpriv.settings.plugin_code import own_code
from fedpriv.simulation.ray_runtime import interrupts_deferred, launching

_ADDRESS = re.compile(r"(?:[\w.-]+|\[[\da-fA-F:.]+\]):\d{1,5}")
_SECONDS_TO_ANSWER = 10
_WITHOUT_IT = 'To run on this machine instead, set engine.backend to "local".'

_LIBRARIES = ("torch", "numpy", "scipy", "flwr")
_PROCESSOR = "processor"
_MISSING = "missing"
# Ray takes a moment to count the CPUs of a run that has just ended as free.
_SECONDS_FOR_CPUS = 5
_SECONDS_TO_REPORT = 120


def _setting(address: str) -> str:
    return f"engine.address = {show(address)}"


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Joins a cluster. Raises InputError within seconds, where Ray itself would try for minutes."""
    if not _ADDRESS.fullmatch(address):
        raise InputError(
            f"{_setting(address)} is not the host and port of a cluster's head. Write it as "
            '`ray start --head` prints it, like "10.0.0.1:6379".'
        )
    if not ray_is_available():
        raise InputError(f"{_setting(address)} needs Ray, on Linux or macOS. {_WITHOUT_IT}")
    import ray
    from ray._private.services import find_node_ids

    nodes = _node_ids(address)
    if ray.is_initialized():
        if ray.get_runtime_context().get_node_id() not in nodes:
            raise InputError(
                f"{_setting(address)} is not the Ray that this program has joined already, and "
                "it can join only one. Call ray.shutdown() first, or remove the setting."
            )
        yield
        return
    if nodes.isdisjoint(find_node_ids()):
        raise InputError(
            f"{_setting(address)} is a Ray cluster, but this machine is none of its nodes. Run "
            f"fedpriv on one, or join with `ray start --address={address} --num-cpus=0`."
        )
    try:
        with launching():
            try:
                ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
            except (ConnectionError, RuntimeError) as error:
                raise InputError(
                    f"{_setting(address)} cannot be joined: "
                    f"{error.__cause__ or error}\n{_WITHOUT_IT}"
                ) from error
        yield
    finally:
        with interrupts_deferred():
            ray.shutdown()


def _node_ids(address: str) -> set[str]:
    """Asks the head directly, since Ray's own client has no way to give up early."""
    import grpc
    from ray._private.grpc_utils import init_grpc_channel
    from ray.core.generated.gcs_service_pb2 import GetAllNodeInfoRequest  # type: ignore[attr-defined]
    from ray.core.generated.gcs_service_pb2_grpc import NodeInfoGcsServiceStub

    with init_grpc_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        ask = NodeInfoGcsServiceStub(channel).GetAllNodeInfo
        try:
            reply = ask(GetAllNodeInfoRequest(), timeout=_SECONDS_TO_ANSWER)
        except grpc.RpcError as error:
            raise InputError(
                f"No Ray cluster answers at {_setting(address)}: {error.details()}. Check that the "
                f"head runs, and that this is the port that it prints, usually 6379. {_WITHOUT_IT}"
            ) from None
    return {node.node_id.hex() for node in reply.node_info_list}


@dataclass(frozen=True)
class Node:
    """A machine of the cluster."""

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
    """Returns the nodes that have room for a worker and run our software, or raises InputError.

    `modules` hold the plugins that are not sent to the nodes, and must be installed there.
    """
    import ray

    deadline = time.monotonic() + _SECONDS_FOR_CPUS
    while not (nodes := _with_room(worker_bytes)):
        if time.monotonic() > deadline:
            raise InputError(
                f"No node of {_setting(address)} has a free CPU and {worker_bytes / 1e9:.1f} GB of "
                f"memory. Add a node, or wait for other jobs to end. {_WITHOUT_IT}"
            )
        time.sleep(0.2)

    # It is local, so that it is pickled whole, and runs also where there is no fedpriv.
    def report() -> dict[str, str]:
        try:
            from fedpriv.simulation.ray_cluster import software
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
            require_same(here, there, f"The node {node.ip} of {_setting(address)}", warn)
            usable.append(node)
    if not usable:
        raise InputError(f"No node of {_setting(address)} could start a worker. {_WITHOUT_IT}")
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


def _with_room(worker_bytes: int) -> list[Node]:
    import ray
    from ray._private.state import available_resources_per_node

    free, nodes = available_resources_per_node(), []
    for node in sorted(ray.nodes(), key=lambda node: node["NodeManagerAddress"]):
        has = free.get(node["NodeID"], {}) if node["Alive"] else {}
        if room := int(min(has.get("CPU", 0), has.get("memory", 0) // worker_bytes)):
            nodes.append(Node(node["NodeID"], node["NodeManagerAddress"], room))
    return nodes
