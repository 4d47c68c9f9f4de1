"""Starts Ray on this machine without any call to the outside."""

import logging
import os
import shutil
import signal
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from fedpriv.offline import switch_off_outside_calls
from fedpriv.resources import allowed_store_bytes

_SECONDS_TO_EXIT = 2
# Ray puts sockets in its folder, and a socket's path may have only about 100 bytes.
_SHORT_TEMPORARY_FOLDER = "/tmp"


@contextmanager
def ray_runtime(*, cpus: int, object_store_bytes: int, gpus: int = 0) -> Iterator[None]:
    """Runs a private Ray. One that the caller has started is used, and left running."""
    switch_off_outside_calls()
    import ray

    if ray.is_initialized():
        yield
        return
    folder = Path(tempfile.mkdtemp(prefix="fedpriv-", dir=_SHORT_TEMPORARY_FOLDER))
    others = _descendants()
    started: set[psutil.Process] = set()
    try:
        with launching(), _launch_environment(folder):
            try:
                ray.init(
                    # "local" ignores RAY_ADDRESS, and a count of TPUs skips the probe for them.
                    address="local",
                    resources={"TPU": 0},
                    num_cpus=cpus,
                    num_gpus=gpus,
                    include_dashboard=False,
                    object_store_memory=allowed_store_bytes(object_store_bytes),
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                    _temp_dir=str(folder),
                )
            finally:
                started = _descendants() - others
        yield
    finally:
        with interrupts_deferred():
            for process in list(started):
                with suppress(psutil.Error):
                    started.update(process.children(recursive=True))
            ray.shutdown()
            _forget_token()
            _end(started)
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def launching() -> Iterator[None]:
    """Goes around `ray.init`."""
    with interrupts_deferred(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        yield


@contextmanager
def _launch_environment(folder: Path) -> Iterator[None]:
    """Ray asks the cloud metadata services where it runs, unless its home holds this file."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    home = os.environ.get("HOME")
    os.environ["HOME"] = str(folder)
    _forget_token()
    try:
        yield
    finally:
        set_home(home)


def _forget_token() -> None:
    """Where Ray asks for a token, it makes one in its home, and would keep it for the next Ray."""
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    AuthenticationTokenLoader.instance().reset_cache()


def set_home(home: str | None) -> None:
    if home is None:
        os.environ.pop("HOME", None)
    else:
        os.environ["HOME"] = home


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Ray cannot clean up after a start or stop that was cut short.

    This also takes back the handler for SIGTERM, which Ray replaces.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    try:
        with ExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM):
                handler = signal.signal(number, lambda received, _: caught.append(received))
                stack.callback(signal.signal, number, handler or signal.SIG_DFL)
            yield
    finally:
        if caught:
            signal.raise_signal(caught[0])


def _descendants() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


def _end(processes: set[psutil.Process]) -> None:
    """Kills what Ray's own shutdown has left, such as its agents and idle workers."""
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=_SECONDS_TO_EXIT)
