"""How many processors and how much memory this process may use, also in a container."""

import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass

import joblib
import psutil

from fedpriv.errors import InputError

# A worker that has imported torch and Flower, and Ray's own processes.
_WORKER_BYTES = 500 * 10**6
_RAY_BYTES = 500 * 10**6
_LEAST_STORE_BYTES = 200 * 10**6
# Replies that wait in the store, and copies in a worker, are counted in models.
_MODELS_PER_WORKER = 6
_MODELS_PER_THREAD = 20
# Ray refuses to start with more.
_LARGEST_STORE_ON_MACOS = 2**31


@dataclass(frozen=True, kw_only=True)
class RaySize:
    workers: int
    object_store_bytes: int
    # Whether each worker takes a GPU
    on_gpus: bool = False


def ray_is_available() -> bool:
    return sys.platform != "win32" and importlib.util.find_spec("ray") is not None


def allowed_store_bytes(wanted: int) -> int:
    """Returns the most of that which Ray's object store may have on this system."""
    return min(wanted, _LARGEST_STORE_ON_MACOS) if sys.platform == "darwin" else wanted


def visible_cpus() -> int:
    """Counts those that the process may run on, within its container's quota."""
    return int(joblib.cpu_count())


def threads_that_fit(wanted: int, model_bytes: int) -> int:
    each = _MODELS_PER_THREAD * model_bytes
    return wanted if wanted * each < _WORKER_BYTES else max(min(wanted, free_bytes() // each), 1)


def machine_limits() -> tuple[int, int]:
    """Returns the CPUs, and the bytes of free memory, that this process may use."""
    from ray._private import utils

    return visible_cpus(), int(utils.estimate_available_memory())


def size_ray(
    asked_workers: int | None,
    *,
    data_bytes: int,
    model_bytes: int,
    warn: Callable[[str], None],
    gpus: int | None = None,
) -> RaySize:
    """Returns as many workers as fit, up to those asked for. Raises InputError if none fits.

    Given a number of `gpus`, each worker takes one.
    """
    least = _LEAST_STORE_BYTES + data_bytes
    if (allowed := allowed_store_bytes(least)) < least:
        raise InputError(
            f'engine.backend = "ray" needs {least / 1e9:.1f} GB of shared memory for the data, and '
            f'on macOS Ray takes at most {allowed / 1e9:.1f} GB. Set it to "local".'
        )
    cpus, memory = machine_limits()
    # While the actors change to a reference run, the store holds the data twice.
    shared = _LEAST_STORE_BYTES + 2 * data_bytes
    each = worker_bytes(model_bytes)
    fitting = (memory - _RAY_BYTES - shared) // each
    if fitting < 1:
        raise InputError(
            f'engine.backend = "ray" needs {(_RAY_BYTES + shared + each) / 1e9:.1f} GB of memory '
            f'for one worker, and {memory / 1e9:.1f} GB are free. Set it to "local".'
        )
    workers = min(asked_workers or cpus, cpus, fitting, gpus or cpus)
    if asked_workers and workers < asked_workers:
        chips = f"{gpus} GPUs, {cpus} CPUs" if gpus else f"{cpus} CPUs"
        warn(
            f"engine.workers = {asked_workers} is more than {chips} and {memory / 1e9:.1f} GB "
            f"of free memory allow. At most {workers} will run; the result is the same."
        )
    store = shared + workers * _in_flight(model_bytes)
    return RaySize(workers=workers, object_store_bytes=store, on_gpus=bool(gpus))


def worker_bytes(model_bytes: int) -> int:
    return _WORKER_BYTES + 2 * _in_flight(model_bytes)


def _in_flight(model_bytes: int) -> int:
    return _MODELS_PER_WORKER * max(model_bytes, 4 * 10**6)


def free_bytes() -> int:
    """Ray knows a container's limit, but is slow to import: ask only when it matters."""
    free = machine_limits()[1] if ray_is_available() else psutil.virtual_memory().available
    process = psutil.Process()
    # Batch systems limit a job's address space, as `ulimit -v` does.
    if hasattr(process, "rlimit") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        return min(free, max(limit - process.memory_info().vms, 0))
    return free
