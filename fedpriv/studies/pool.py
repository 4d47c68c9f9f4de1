"""Runs cells one after another in this process, or side by side on Ray: here, or on a cluster."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from fedpriv import resources
from fedpriv.errors import InputError, RunError
from fedpriv.experiment.plugin_code import Code
from fedpriv.experiment.sections import read_fixed
from fedpriv.experiment.settings import EngineSettings
from fedpriv.simulation.worker_pool import Hosts, Place, cluster, lost_sentence, this_machine
from fedpriv.studies.cells import CellJob, Loaded, Outcome, run_cell
from fedpriv.studies.study import Study
from fedpriv.watcher import Warnings

# Jobs and summaries are small. This is about the least that Ray accepts.
_OBJECT_STORE_BYTES = 256 * 2**20
# Starting Ray, and torch in each worker, takes about half of this.
_SECONDS_THAT_REPAY_RAY = 30


class Pool(ExitStack):
    def __init__(self, study: Study, code: Iterable[Code]) -> None:
        """`code` is that of all the cells' plugins."""
        super().__init__()
        self._address = read_fixed(EngineSettings, "engine", study.base.content).address
        self._asked_workers = study.settings.workers
        self._code = code
        self._warn = Warnings().tell
        self._workers = 1
        self._hosts: Hosts | None = None
        self._data = _SentData()

    def size_for(self, *, runs: int, seconds: float, on_cpu: bool) -> int:
        """Returns how many cells will run at a time. It joins the cluster, or raises InputError."""
        # Workers would queue for the one GPU.
        usual = resources.visible_cpus() if on_cpu and seconds > _SECONDS_THAT_REPAY_RAY else 1
        asked = self._asked_workers or usual
        if self._address is not None and runs:
            if not on_cpu:
                raise InputError(
                    "A cluster trains on its CPUs. Remove engine.address, or set engine.device "
                    'to "cpu".'
                )
            each = resources.worker_bytes(model_bytes=0)
            self._open(cluster(self._address, self._code, worker_bytes=each, warn=self._warn))
            asked = min(self._asked_workers or runs, len(self._idle))
        self._workers = max(min(asked, runs), 1) if resources.ray_is_available() else 1
        return self._workers

    def run(self, jobs: Mapping[str, CellJob]) -> Iterator[tuple[str, Outcome]]:
        """Yields each cell as it ends."""
        if not jobs or (self._workers == 1 and not self._hosts):
            yield from ((key, run_cell(job)) for key, job in jobs.items())
            return
        import ray

        if not self._hosts:
            size = resources.RaySize(workers=self._workers, object_store_bytes=_OBJECT_STORE_BYTES)
            self._open(this_machine(size))
        waiting, running = list(jobs)[::-1], dict[Any, tuple[str, Place]]()
        while waiting or running:
            while waiting and self._idle and len(running) < self._workers:
                key, place = waiting.pop(), self._idle.pop()
                running[self._start(jobs[key], place)] = key, place
            if not running:
                raise RunError("Every node was lost. The same command goes on from here.")
            (done,), _ = ray.wait(list(running))
            key, place = running.pop(done)
            if outcome := self._outcome(done, place):
                self._idle.append(place)
                yield key, outcome
            else:
                waiting.append(key)

    def _open(self, hosts: AbstractContextManager[Hosts]) -> None:
        import ray

        self._hosts = self.enter_context(hosts)
        self._idle = self._hosts.places[::-1]
        self._task = ray.remote(max_retries=1)(_on_worker)

    def _start(self, job: CellJob, place: Place) -> Any:
        import ray

        assert self._hosts is not None
        data = self._data.of(job) if place.node else None
        task = self._task.options(**place.options)
        return task.remote(self._hosts.settle, ray.cloudpickle.dumps(job), data)

    def _outcome(self, done: Any, place: Place) -> Outcome | None:
        """Returns None if the node was lost, and not the cell at fault."""
        import ray
        from ray.exceptions import OutOfMemoryError, RayError, RayTaskError, WorkerCrashedError

        try:
            return ray.get(done)
        except RayTaskError as error:
            return {"error": f"Its worker could not load it. {error}"}
        except RayError as error:
            if not place.node or isinstance(error, WorkerCrashedError | OutOfMemoryError):
                return {"error": f"Its worker died. If memory is short, lower workers. {error}"}
            self._idle = [other for other in self._idle if other.node != place.node]
            self._warn(lost_sentence(place.node))
            return None


class _SentData:
    """Puts each cell's data in Ray's store, once, for nodes that cannot read its files."""

    def __init__(self) -> None:
        self._by_source: dict[bytes, Any] = {}
        self._by_digest: dict[bytes, Any] = {}

    def of(self, job: CellJob) -> Any:
        import ray

        # The model decides how images are scaled.
        name = _digest([job.splitter, *map(job.content.get, ("data", "model", "seed"))])
        if name not in self._by_source:
            # Many sources give the same rows under every seed.
            if (digest := _digest(data := job.load_data())) not in self._by_digest:
                self._by_digest[digest] = ray.put(data)
            self._by_source[name] = self._by_digest[digest]
        return self._by_source[name]


def _digest(thing: Any) -> bytes:
    import ray

    return hashlib.sha256(ray.cloudpickle.dumps(thing)).digest()


def _on_worker(settle: Callable[[], None], packed: bytes, data: Loaded | None) -> Outcome:
    """The job is unpacked last, since it may name classes that only `settle` makes known."""
    import ray

    settle()
    return run_cell(ray.cloudpickle.loads(packed), data)
