"""Runs cells one after another in this process, or side by side on Ray."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from fedpriv.engine.ray_runtime import ray_runtime, set_home
from fedpriv.studies.cells import Job, Outcome, run_cell

# Jobs and summaries are small. This is about the least that Ray accepts.
_OBJECT_STORE_BYTES = 256 * 2**20


class Pool(ExitStack):
    def __init__(self, workers: int) -> None:
        super().__init__()
        self._workers = workers
        self._task: Any = None

    def run(self, jobs: Mapping[str, Job]) -> Iterator[tuple[str, Outcome]]:
        """Yields each cell as it ends."""
        if self._workers == 1 or not jobs:
            yield from ((key, run_cell(job)) for key, job in jobs.items())
            return
        import ray

        if self._task is None:
            self.enter_context(
                ray_runtime(cpus=self._workers, object_store_bytes=_OBJECT_STORE_BYTES)
            )
            self._task = ray.remote(num_cpus=0, max_retries=1)(_on_worker)
        waiting, running = list(jobs.items())[::-1], dict[Any, str]()
        while waiting or running:
            while waiting and len(running) < self._workers:
                key, job = waiting.pop()
                packed = ray.cloudpickle.dumps(job)
                running[self._task.remote(packed, sys.path, os.environ.get("HOME"))] = key
            (done,), _ = ray.wait(list(running))
            try:
                outcome = ray.get(done)
            except ray.exceptions.RayError as error:
                outcome = {"error": f"Its worker died. If memory is short, lower workers. {error}"}
            yield running.pop(done), outcome


def _on_worker(packed: bytes, path: list[str], home: str | None) -> Outcome:
    """The job is unpacked last, since it may name classes that only the caller's path finds."""
    import ray

    sys.path[:] = path
    set_home(home)
    return run_cell(ray.cloudpickle.loads(packed))
