"""Runs a study's cells: one after another in this process, or side by side on a worker pool."""

import hashlib
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fedpriv import resources
from fedpriv.errors import InputError
from fedpriv.experiment.sections import read_fixed
from fedpriv.experiment.settings import EngineSettings
from fedpriv.settings.plugin_code import Code
from fedpriv.simulation.worker_pool import (
    SharingPickler,
    WorkerError,
    WorkerPool,
    cluster,
    this_machine,
)
from fedpriv.studies.cells import CellJob, Loaded, Outcome, run_cell
from fedpriv.studies.study import Study
from fedpriv.watcher import Warnings

# Jobs and summaries are small. This is about the least that Ray accepts.
_OBJECT_STORE_BYTES = 256 * 2**20
# Starting Ray, and torch in each worker, takes about half of this.
_SECONDS_THAT_REPAY_RAY = 30
_DIED = "died. If memory is short, lower workers"


class CellRunner:
    """Runs a study's cells. `code` is that of all their plugins."""

    def __init__(self, study: Study, code: Iterable[Code]) -> None:
        self._address = read_fixed(EngineSettings, "engine", study.base.content).address
        self._asked_workers = study.settings.workers
        self._code = code
        self._pool: WorkerPool | None = None
        self._data = _SentData()

    def size_for(self, *, runs: int, seconds: float, on_cpu: bool) -> int:
        """Returns how many cells will run at a time. It joins the cluster, or raises InputError."""
        if self._address is not None and runs:
            if not on_cpu:
                raise InputError(
                    "A cluster trains on its CPUs. Remove engine.address, or set engine.device "
                    'to "cpu".'
                )
            self._pool = cluster(
                self._address,
                self._code,
                workers=min(self._asked_workers or runs, runs),
                worker_bytes=resources.worker_bytes(model_bytes=0),
                warn=Warnings().tell,
            )
            return self._pool.start()
        # Workers would queue for the one GPU.
        usual = resources.visible_cpus() if on_cpu and seconds > _SECONDS_THAT_REPAY_RAY else 1
        workers = min(self._asked_workers or usual, runs)
        if workers <= 1 or not resources.ray_is_available():
            return 1
        size = resources.RaySize(workers=workers, object_store_bytes=_OBJECT_STORE_BYTES)
        self._pool = this_machine(size)
        return workers

    def run(self, jobs: Mapping[str, CellJob]) -> Iterator[tuple[str, Outcome]]:
        """Yields each cell as it ends."""
        if not (jobs and self._pool):
            yield from ((key, run_cell(job)) for key, job in jobs.items())
            return
        self._pool.start()
        self._pool.load(SharingPickler().dump(_run_sent_cell))
        keys = list(jobs)
        for index, outcome in self._pool.as_completed(map(self._task, jobs.values()), len(jobs)):
            if isinstance(outcome, WorkerError):
                fault = "could not load it" if outcome.raised else _DIED
                outcome = {"error": f"Its worker {fault}. {outcome}"}
            yield keys[index], outcome

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def _task(self, job: CellJob) -> tuple[bytes, Any]:
        import ray

        return ray.cloudpickle.dumps(job), None if self._address is None else self._data.of(job)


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


def _run_sent_cell(job: bytes, data: Loaded | None) -> Outcome:
    """The job stays pickled until the worker has loaded the plugins that it names."""
    return run_cell(pickle.loads(job), data)
