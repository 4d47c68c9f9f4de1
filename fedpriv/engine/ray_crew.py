"""The actors of one run, each in its place. They start on demand, and a lost node's are let go."""

from collections.abc import Callable
from typing import Any

from fedpriv.engine.ray_hosts import Hosts, Place
from fedpriv.engine.ray_nodes import Node, lost_sentence
from fedpriv.errors import RunError

# Another job may take a CPU that was free, and then Ray would wait for it without end.
_SECONDS_TO_START = 180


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
