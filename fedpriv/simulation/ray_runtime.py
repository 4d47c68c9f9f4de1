"""Starts Ray on this machine without any call to the outside, or joins a cluster."""

import logging
import os
import re
import shutil
import signal
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from fedpriv.errors import InputError
from fedpriv.offline import switch_off_outside_calls
from fedpriv.resources import ray_is_available
from fedpriv.settings.base import show

_SECONDS_TO_EXIT = 2
# Ray puts sockets in its folder, and a socket's path may have only about 100 bytes.
_SHORT_TEMPORARY_FOLDER = "/tmp"

_ADDRESS = re.compile(r"(?:[\w.-]+|\[[\da-fA-F:.]+\]):\d{1,5}")
_SECONDS_TO_ANSWER = 10
WITHOUT_IT = 'To run on this machine instead, set engine.backend to "local".'


@contextmanager
def ray_runtime(*, cpus: int, object_store_bytes: int) -> Iterator[None]:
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
                    num_gpus=0,
                    include_dashboard=False,
                    object_store_memory=object_store_bytes,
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
    try:
        yield
    finally:
        set_home(home)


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


def setting(address: str) -> str:
    return f"engine.address = {show(address)}"


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Raises InputError within seconds, where Ray itself would go on trying for minutes."""
    if not _ADDRESS.fullmatch(address):
        raise InputError(
            f"{setting(address)} is not the host and port of a cluster's head. Write it as "
            '`ray start --head` prints it, like "10.0.0.1:6379".'
        )
    if not ray_is_available():
        raise InputError(f"{setting(address)} needs Ray, on Linux or macOS. {WITHOUT_IT}")
    import ray
    from ray._private.services import find_node_ids

    nodes = _node_ids(address)
    if ray.is_initialized():
        if ray.get_runtime_context().get_node_id() not in nodes:
            raise InputError(
                f"{setting(address)} is not the Ray that this program has joined already, and "
                "it can join only one. Call ray.shutdown() first, or remove the setting."
            )
        yield
        return
    if nodes.isdisjoint(find_node_ids()):
        raise InputError(
            f"{setting(address)} is a Ray cluster, but this machine is none of its nodes. Run "
            f"fedpriv on one, or join with `ray start --address={address} --num-cpus=0`."
        )
    try:
        with launching():
            try:
                ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
            except (ConnectionError, RuntimeError) as error:
                raise InputError(
                    f"{setting(address)} cannot be joined: {error.__cause__ or error}\n{WITHOUT_IT}"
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
                f"No Ray cluster answers at {setting(address)}: {error.details()}. Check that the "
                f"head runs, and that this is the port that it prints, usually 6379. {WITHOUT_IT}"
            ) from None
    return {node.node_id.hex() for node in reply.node_info_list}
