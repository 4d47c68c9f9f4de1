"""Where Ray's workers may run: on this machine, or on the nodes of a cluster."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from fedpriv.engine.ray_cluster import connected
from fedpriv.engine.ray_nodes import Node, usable_nodes
from fedpriv.engine.ray_runtime import ray_runtime, set_home
from fedpriv.engine.resources import RaySize
from fedpriv.experiment.plugin_code import Code, installed_modules, travelling_files
from fedpriv.settings import plugin_files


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
            places, partial(_as_here, sys.path, os.environ.get("HOME"), plugin_files.loaded())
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
        yield Hosts(places, partial(plugin_files.receive, travelling_files(code)))


def _as_here(path: list[str], home: str | None, files: list[plugin_files.SourceFile]) -> None:
    sys.path += [place for place in path if place not in sys.path]
    set_home(home)
    plugin_files.adopt(files)
