"""Takes the place of Flower's SuperExec, so it needs Flower's internals. They are those of 1.42.

Flower's own executor unpacks and runs whatever bundle it is handed, in a new process for each
message. Here a bundle is only ever read, and the party answers with the code that it has installed.
"""

import hashlib
import io
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any, TypeVar

import httpx
from flwr.app import Message
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import SubStatus
from flwr.common.serde import fab_to_proto, run_from_proto
from flwr.proto import control_pb2, runtime_pb2
from flwr.serverapp import Grid
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.fab import Fab
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.protobuf.client import ProtobufClient
from flwr.supercore.run import RunNotRunningException
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid
from flwr.supernode.runtime import run_clientapp

from fedpriv.errors import RunError

_Client = TypeVar("_Client", bound=ProtobufClient)

UNREACHABLE = httpx.HTTPError
_ACQUIRE = frozenset({"/flwr.proto.Runtime/AcquireTask"})
_MANIFEST = ".info/CONTENT"
# Flower packs at most 10 MB. This bounds what a hostile bundle can unpack to.
_LARGEST_BUNDLE = 10**8
_SECONDS_TO_START = 30


def pack_bundle(files: Mapping[str, bytes]) -> bytes:
    return build_fab_from_files(files)[0]


def unpack_bundle(bundle: bytes) -> dict[str, bytes]:
    """Returns no files for one that is damaged or too large."""
    with suppress(Exception), zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        if sum(entry.file_size for entry in archive.infolist()) <= _LARGEST_BUNDLE:
            return {name: archive.read(name) for name in archive.namelist() if name != _MANIFEST}
    return {}


class NodeExecutor:
    """Answers the messages that a SuperNode on this machine has fetched."""

    def __init__(self, address: str, secret: bytes) -> None:
        self._address = address
        self._tasks = _task_source(address, None, secret)

    def answer_next(self, answer: Callable[[Message, bytes], Message]) -> bool:
        """Returns False if none waits. `answer` gets a message and the bundle of its run."""
        if not (token := _acquire(self._tasks, TaskType.CLIENT_APP)):
            return False
        login = RuntimeTokenHttpInterceptor(token)
        with _connect(RuntimeHttpClient, self._address, None, login) as task, _working_on(task):
            message, context, _, bundle = run_clientapp.pull_task_input(task)
            run_clientapp.push_message(task, answer(message, bundle.content), context)
        return True

    def close(self) -> None:
        self._tasks.close()


class SuperLink:
    """The Control and Runtime routes, which only the server reaches."""

    def __init__(self, address: str, authority: bytes, secret: bytes) -> None:
        self._address = address
        self._authority = authority
        self._control = _connect(ControlHttpClient, address, authority)
        self._tasks = _task_source(address, authority, secret)

    def register(self, public_keys: Iterable[str]) -> list[int]:
        """Returns each key's node id. A key keeps the id that it was first given."""
        nodes = self._control.ListNodes(control_pb2.ListNodesRequest()).nodes_info
        known = {node.public_key: node.node_id for node in nodes if not node.unregistered_at}
        return [
            known.get(key)
            or self._control.RegisterNode(control_pb2.RegisterNodeRequest(public_key=key)).node_id
            for key in map(str.encode, public_keys)
        ]

    @contextmanager
    def run(self, bundle: bytes, *, patience: float) -> Iterator[Grid]:
        """Starts a Flower run, and yields its Grid, which retries for `patience` seconds."""
        # A server that was killed leaves its run open, and its messages on their way.
        for earlier in self._control.ListRuns(control_pb2.ListRunsRequest()).run_dict.values():
            if not earlier.finished_at:
                self._control.StopRun(control_pb2.StopRunRequest(run_id=earlier.run_id))
        fab = fab_to_proto(Fab(hashlib.sha256(bundle).hexdigest(), bundle, {}))
        self._control.StartRun(control_pb2.StartRunRequest(fab=fab))
        grid = HttpGrid(self._address, root_certificates=self._authority, token=self._token())
        grid._retry_invoker.max_time = patience
        try:
            with closing(grid), _working_on(grid._runtime_client):
                given = grid._runtime_client.PullTaskInput(runtime_pb2.PullTaskInputRequest())
                TaskIdentity.task_id, TaskIdentity.run_id = given.task_id, given.run.run_id
                TaskIdentity.node_id = given.context.node_id
                grid.set_run(run_from_proto(given.run))
                yield grid
        except RunNotRunningException:
            raise RunError("The run was stopped at the SuperLink. Start it again.") from None

    def close(self) -> None:
        self._control.close()
        self._tasks.close()

    def _token(self) -> str:
        for _ in range(_SECONDS_TO_START):
            if token := _acquire(self._tasks, TaskType.SERVER_APP):
                return token
            time.sleep(1)
        raise RunError(
            f"The SuperLink at {self._address} did not hand over the run. Check that no other "
            "server uses it."
        )


def _connect(kind: type[_Client], address: str, authority: bytes | None, *logins: Any) -> _Client:
    """Without an authority it speaks plain HTTP, which is for loopback alone."""
    return kind.from_server_address(address, authority is None, authority, interceptors=logins)


def _task_source(address: str, authority: bytes | None, secret: bytes) -> RuntimeHttpClient:
    login = SuperExecAuthHttpInterceptor(master_secret=secret, protected_methods=_ACQUIRE)
    return _connect(RuntimeHttpClient, address, authority, login)


def _acquire(tasks: RuntimeHttpClient, kind: TaskType) -> str:
    return tasks.AcquireTask(runtime_pb2.AcquireTaskRequest(supported_task_types=[kind])).token


@contextmanager
def _working_on(task: RuntimeHttpClient) -> Iterator[None]:
    """Sends the heartbeats without which Flower takes a task for dead, and then its status."""
    heartbeat, status = HeartbeatSender(make_task_heartbeat_fn_http(task)), SubStatus.FAILED
    heartbeat.start()
    try:
        yield
        status = SubStatus.COMPLETED
    finally:
        if heartbeat.is_running:
            heartbeat.stop()
        with suppress(UNREACHABLE, RunNotRunningException):
            task.PushTaskOutput(runtime_pb2.PushTaskOutputRequest(sub_status=status))
