"""A stand-in for a Ray cluster within this process. All that crosses to a node is pickled."""

import pickle
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import count
from types import SimpleNamespace

import ray

from fedpriv.simulation import ray_cluster, worker_pool

THERE = {"engine.backend": "ray", "engine.address": "127.0.0.1:1"}


@dataclass(frozen=True)
class Reference:
    number: int


class PretendRay:
    """`calls` holds (node, method, bytes) for each call to a host. `before` is run ahead of one."""

    def __init__(self, monkeypatch, *cpus, gpus=0):
        self.nodes, self.actors, self.calls, self.before = {}, [], [], lambda node, method: None
        self.store, self._numbers = {}, count()
        for each in cpus:
            self.join(each, gpus)
        context = SimpleNamespace(was_current_actor_reconstructed=False)
        for name, value in {
            "put": self.put,
            "get": self.get,
            "wait": lambda references, **_: (references, []),
            "remote": lambda **_: lambda code: _Remote(self, code),
            "kill": self.actors.remove,
            "nodes": self._listed,
            "get_runtime_context": lambda: context,
            "_private.state.available_resources_per_node": lambda: self.nodes,
        }.items():
            monkeypatch.setattr(f"ray.{name}", value)
        monkeypatch.setattr(worker_pool, "connected", nullcontext)
        monkeypatch.setattr(ray_cluster, "_SECONDS_BETWEEN_LOOKS", -1)
        monkeypatch.setattr(ray_cluster, "_SECONDS_FOR_CPUS", 0)
        monkeypatch.setattr(ray_cluster.Node, "options", lambda node: {"node": node.id})

    def join(self, cpus, gpus=0):
        self.nodes[f"n{next(self._numbers):05}"] = {"CPU": cpus, "GPU": gpus, "memory": 1e12}

    def put(self, value):
        buffers, reference = [], Reference(next(self._numbers))
        content = ray.cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        self.store[reference] = content, [bytes(buffer.raw()) for buffer in buffers]
        return reference

    def get(self, reference, timeout=None):
        if isinstance(reference, list):
            return list(map(self.get, reference))
        if reference not in self.store:
            raise ray.exceptions.RayActorError
        content, buffers = self.store[reference]
        return pickle.loads(content, buffers=buffers)

    def size_of(self, reference):
        content, buffers = self.store[reference]
        return len(content) + sum(map(len, buffers))

    def _listed(self):
        return [{"NodeID": n, "NodeManagerAddress": n, "Alive": True} for n in self.nodes]


class _Remote:
    def __init__(self, cluster, code, options=None):
        self._cluster, self._code, self._options = cluster, code, options

    def options(self, **options):
        return _Remote(self._cluster, self._code, options)

    def remote(self):
        if isinstance(self._code, type):
            return _Actor(self._cluster, self._code, self._options)
        return self._cluster.put(self._code())


class _Actor:
    def __init__(self, cluster, kind, options):
        self._cluster, self._kind, self.options = cluster, kind, options
        self.__ray_ready__ = SimpleNamespace(remote=lambda: cluster.put(True))
        self.call = SimpleNamespace(remote=self._call)
        self.restart()
        cluster.actors.append(self)

    def restart(self):
        self.worker = self._kind()

    def _call(self, function, *arguments):
        cluster, node = self._cluster, self.options["node"]
        cluster.before(node, arguments[1])
        if node not in cluster.nodes:
            return Reference(-1)
        sent = cluster.put(arguments)
        cluster.calls.append((node, arguments[1], cluster.size_of(sent)))
        given = (cluster.get(a) if isinstance(a, Reference) else a for a in cluster.get(sent))
        return cluster.put(self.worker.call(function, *given))
