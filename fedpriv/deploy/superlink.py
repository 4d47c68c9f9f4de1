"""The server's side of Flower's SuperLink: its Control and Runtime routes, which no site reaches.

It takes the place of Flower's SuperExec, so no bundle is ever run, and of its Grid, which blocks
until a reply has been uploaded.
"""

import hashlib
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from itertools import islice

import tomli_w
from flwr.app import Message
from flwr.cli.build import build_fab_from_files
from flwr.proto import control_pb2, fab_pb2, message_pb2, runtime_pb2
from flwr.proto.node_pb2 import Node
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient

from fedpriv.deploy.agreement import Agreement
from fedpriv.deploy.flower_runtime import UNREACHABLE, Incoming, LostError, Outgoing, connect
from fedpriv.engine import wire

_ACQUIRE = frozenset({"/flwr.proto.Runtime/AcquireTask"})
_SELF = Node(node_id=wire.SERVER_NODE)
_MESSAGES_AT_ONCE = 16
_SECONDS_BETWEEN_ROLLS = 0.5
_SECONDS_BETWEEN_BEATS = 10


class SuperLink:
    """Carries messages to nodes by their names, and never raises or waits.

    It needs nothing that the SuperLink remembers. After any failure it registers the nodes again
    and starts another Flower run, so every connection then counts as new.
    """

    def __init__(self, address: str, authority: bytes, secret: bytes, agreement: Agreement) -> None:
        self._address, self._authority, self._secret = address, authority, secret
        members = agreement.federation_file.members
        self._keys = {name: member.node_key.encode() for name, member in members.items()}
        self._digest = agreement.digest
        self._run: _Run | None = None
        self._connections: dict[str, str] = {}
        self._next_roll = -math.inf
        # Why the SuperLink cannot be reached, while it cannot
        self.fault: str | None = None

    def connections(self) -> dict[str, str]:
        """Returns a mark for each node that is online. It changes when the node joins again."""
        if time.monotonic() >= self._next_roll:
            with self._surviving():
                self._run = self._run or self._start()
                self._connections, self.fault = self._run.connections(), None
            self._next_roll = time.monotonic() + _SECONDS_BETWEEN_ROLLS
        return self._connections

    def send(self, messages: Mapping[str, Message], seconds: float) -> None:
        """Each takes the place of any earlier one to its node."""
        with self._surviving():
            if self._run:
                self._run.send(messages, self._digest, seconds)

    def collect(self) -> dict[str, Message | None]:
        """Returns the replies that are whole, and None for each that will not come."""
        found: dict[str, Message | None] = {}
        with self._surviving():
            for name, reply in self._run.arrivals() if self._run else ():
                found[name] = reply
        return found

    def withdraw(self) -> None:
        """Takes back what is unanswered, so that no node spends on an exchange that is over."""
        with self._surviving():
            if self._run:
                self._run.withdraw()

    def close(self) -> None:
        run, self._run, self._connections = self._run, None, {}
        if run:
            with suppress(*UNREACHABLE):
                run.close()

    def _start(self) -> "_Run":
        return _Run(self._address, self._authority, self._secret, self._keys)

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except UNREACHABLE as error:
            said = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
            self.fault = f"the SuperLink at {self._address} does not answer ({said})"
            self.close()


class _Run:
    """One Flower run. It lasts until a request fails."""

    def __init__(
        self, address: str, authority: bytes, secret: bytes, keys: dict[str, bytes]
    ) -> None:
        with ExitStack() as stack:
            control = stack.enter_context(closing(connect(ControlHttpClient, address, authority)))
            self._nodes = _register(control, keys)
            # A server that was killed leaves its run open, and its messages on their way.
            for earlier in control.ListRuns(control_pb2.ListRunsRequest()).run_dict.values():
                if not earlier.finished_at:
                    control.StopRun(control_pb2.StopRunRequest(run_id=earlier.run_id))
            self._id = control.StartRun(control_pb2.StartRunRequest(fab=_empty_bundle())).run_id
            login = SuperExecAuthHttpInterceptor(master_secret=secret, protected_methods=_ACQUIRE)
            with closing(connect(RuntimeHttpClient, address, authority, login)) as tasks:
                wanted = runtime_pb2.AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
                if not (token := tasks.AcquireTask(wanted).token):
                    raise ValueError("it did not hand over the run, so another server may use it")
            self._client = connect(
                RuntimeHttpClient, address, authority, RuntimeTokenHttpInterceptor(token)
            )
            stack.callback(self._client.close)
            self._client.PullTaskInput(runtime_pb2.PullTaskInputRequest())
            stack.callback(control.StopRun, control_pb2.StopRunRequest(run_id=self._id))
            self.close = stack.pop_all().close
        self._last_beat = time.monotonic()
        # The node of each instruction that is unanswered, and the replies that lack parts
        self._awaited: dict[str, str] = {}
        self._arriving: dict[str, Incoming] = {}

    def connections(self) -> dict[str, str]:
        online = self._task.GetNodes(runtime_pb2.GetNodesRequest()).nodes
        marks = {node.node_id: f"{self._id} {node.last_activated_at}" for node in online}
        return {name: marks[node] for name, node in self._nodes.items() if node in marks}

    def send(self, messages: Mapping[str, Message], digest: str, seconds: float) -> None:
        for key in [key for key, name in self._awaited.items() if name in messages]:
            self._settle(key)
        names = iter(messages)
        while batch := {
            name: Outgoing.instruction(
                messages[name], digest, run=self._id, node=self._nodes[name], seconds=seconds
            )
            for name in islice(names, _MESSAGES_AT_ONCE)
        }:
            self._awaited |= {outgoing.id: name for name, outgoing in batch.items()}
            self._push(list(batch.values()))

    def arrivals(self) -> Iterator[tuple[str, Message | None]]:
        if unseen := self._awaited.keys() - self._arriving.keys():
            found = self._task.PullMessages(runtime_pb2.PullAppMessagesRequest(message_ids=unseen))
            for proto, tree in zip(found.messages_list, found.message_object_trees, strict=True):
                if (key := proto.metadata.reply_to_message_id) in unseen:
                    self._arriving[key] = Incoming(proto, tree)
        for key, incoming in list(self._arriving.items()):
            name, reply = self._awaited[key], None
            with suppress(LostError):
                if not incoming.fetch(self._pull):
                    continue
                reply = incoming.open()[0]
            # The SuperLink answers for a node that has gone, under its own id.
            is_own = reply and reply.metadata.src_node_id == self._nodes[name]
            yield name, reply if is_own else None
            self._settle(key)

    def withdraw(self) -> None:
        for key in list(self._awaited):
            self._settle(key)

    @property
    def _task(self) -> RuntimeHttpClient:
        """Without heartbeats the run ends after a minute. Between exchanges that does no harm."""
        if time.monotonic() > self._last_beat + _SECONDS_BETWEEN_BEATS:
            self._client.SendTaskHeartbeat(runtime_pb2.SendTaskHeartbeatRequest())
            self._last_beat = time.monotonic()
        return self._client

    def _push(self, batch: list[Outgoing]) -> None:
        taken = self._task.PushMessages(
            runtime_pb2.PushAppMessagesRequest(
                messages_list=[outgoing.proto for outgoing in batch],
                message_object_trees=[outgoing.tree for outgoing in batch],
            )
        )
        parts = {key: part for outgoing in batch for key, part in outgoing.parts.items()}
        for key in filter(set(taken.objects_to_push).__contains__, parts):
            request = message_pb2.PushObjectRequest(
                node=_SELF,
                run_id=self._id,
                session_id=taken.session_id,
                object_id=key,
                object_content=parts[key],
            )
            if not self._task.PushObject(request).stored:
                raise ValueError("it did not store a part of a message")

    def _pull(self, key: str) -> message_pb2.PullObjectResponse:
        request = message_pb2.PullObjectRequest(node=_SELF, run_id=self._id, object_id=key)
        return self._task.PullObject(request)

    def _settle(self, key: str) -> None:
        """Has the SuperLink drop an instruction, and any reply to it."""
        del self._awaited[key]
        reply = self._arriving.pop(key, None)
        for message in (key, *([reply.id] if reply else ())):
            self._task.ConfirmMessageReceived(
                message_pb2.ConfirmMessageReceivedRequest(
                    node=_SELF, run_id=self._id, message_object_id=message
                )
            )


def _register(control: ControlHttpClient, keys: dict[str, bytes]) -> dict[str, int]:
    """Returns each name's node id. No other key can log in afterwards."""
    nodes = control.ListNodes(control_pb2.ListNodesRequest()).nodes_info
    known = {node.public_key: node.node_id for node in nodes if not node.unregistered_at}
    for key in known.keys() - keys.values():
        control.UnregisterNode(control_pb2.UnregisterNodeRequest(node_id=known[key]))
    return {
        name: known.get(key)
        or control.RegisterNode(control_pb2.RegisterNodeRequest(public_key=key)).node_id
        for name, key in keys.items()
    }


@cache
def _empty_bundle() -> fab_pb2.Fab:
    """A run needs one that names two apps. Flower drops files from it, so ours do not go in it."""
    components = {"serverapp": "pinned:only", "clientapp": "pinned:only"}
    project = {
        "project": {"name": "fedpriv-run", "version": "1.0.0", "dependencies": []},
        "tool": {"flwr": {"app": {"publisher": "fedpriv", "components": components}}},
    }
    content = build_fab_from_files({"pyproject.toml": tomli_w.dumps(project).encode()})[0]
    return fab_pb2.Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content)
