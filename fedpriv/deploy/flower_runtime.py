"""A party's side of Flower's SuperNode and SuperLink. It uses the internals of Flower 1.42.

It takes the place of Flower's SuperExec, which unpacks and runs whatever bundle it is handed, in a
new process for each message. Here a bundle is only ever read, and the party answers with the code
that it has installed.
"""

import hashlib
import io
import logging
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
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

from fedpriv.deploy import layout, services, tether
from fedpriv.deploy.agreement import Agreement
from fedpriv.errors import RunError

_Client = TypeVar("_Client", bound=ProtobufClient)
_Answer = Callable[[Message, Agreement], Message]

UNREACHABLE = httpx.HTTPError
_ACQUIRE = frozenset({"/flwr.proto.Runtime/AcquireTask"})
_MANIFEST = ".info/CONTENT"
# Flower packs at most 10 MB. This bounds what a hostile bundle can unpack to.
_LARGEST_BUNDLE = 10**8
_SECONDS_TO_START = 30
_SECONDS_BETWEEN_POLLS = 0.2
_COLOUR = re.compile(r"\x1b\[[\d;]*m")

_log = logging.getLogger("fedpriv.deploy")


class SuperNode:
    """One life of a `flower-supernode` process, whose messages this process answers."""

    def __init__(self, party: Path, address: str, patience: float) -> None:
        self._online = party / layout.ONLINE
        self._said: deque[str] = deque(maxlen=12)
        self._resources = ExitStack()
        self.has_joined = False
        secret, port = secrets.token_hex(32).encode(), _free_port()
        secret_file = Path(self._resources.enter_context(tempfile.TemporaryDirectory()), "secret")
        secret_file.write_bytes(secret)
        command = services.supernode(address, port, secret_file, max(patience, 1))
        self._process = subprocess.Popen(
            [sys.executable, "-I", tether.__file__, *services.installed(command)],
            cwd=party,
            # Flower tells that the node has joined only in a line of this level.
            env=services.environment() | {"FLWR_LOG_LEVEL": "INFO"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        self._address = f"127.0.0.1:{port}"
        self._tasks = self._resources.enter_context(
            closing(_task_source(self._address, None, secret))
        )

    @property
    def last_words(self) -> str:
        said = " ".join(self._said)
        cause = re.search(r"initialize the connection to the SuperLink\.(.*?)(For more|$)", said)
        return (cause[1] if cause else said).strip() or "nothing."

    def serve(self, answer: _Answer) -> None:
        """Returns when the process ends. `answer` gets each message, and the bundle of its run."""
        while self._process.poll() is None:
            with suppress(UNREACHABLE):
                if self.has_joined and (token := _acquire(self._tasks, TaskType.CLIENT_APP)):
                    self._answer(token, answer)
                    continue
            time.sleep(_SECONDS_BETWEEN_POLLS)

    def close(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._process.wait()
        self._listener.join()
        self._online.unlink(missing_ok=True)
        self._resources.close()

    def _answer(self, token: str, answer: _Answer) -> None:
        login = RuntimeTokenHttpInterceptor(token)
        with _connect(RuntimeHttpClient, self._address, None, login) as task, _working_on(task):
            message, context, _, bundle = run_clientapp.pull_task_input(task)
            run_clientapp.push_message(task, answer(message, _unpacked(bundle.content)), context)

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                level, _, text = _COLOUR.sub("", line).strip().partition(":")
                if found := re.search(r"SuperNode ID: (\d+)", line):
                    self._online.write_text(found[1])
                    self.has_joined = True
                    _log.info("Joined as node %s.", found[1])
                elif level.strip() == "WARNING" and "EXPERIMENTAL" not in text:
                    _log.info("Flower: %s", text.strip())
                elif level.strip() not in ("INFO", "WARNING", ""):
                    self._said.append(_COLOUR.sub("", line).strip())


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
    def run(self, agreement: Agreement, *, patience: float) -> Iterator[Grid]:
        """Starts a Flower run, and yields its Grid, which retries for `patience` seconds."""
        bundle = build_fab_from_files(agreement.files)[0]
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


def _unpacked(bundle: bytes) -> Agreement:
    """One that is damaged or too large has no files."""
    with suppress(Exception), zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        if sum(entry.file_size for entry in archive.infolist()) <= _LARGEST_BUNDLE:
            names = (name for name in archive.namelist() if name != _MANIFEST)
            return Agreement({name: archive.read(name) for name in names})
    return Agreement({})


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


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
