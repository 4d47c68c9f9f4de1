"""The only module that touches Flower's internals. They are those of Flower 1.42."""

from abc import abstractmethod
from collections.abc import Iterable
from copy import copy

from flwr.app import Array, ArrayRecord, Error, Message, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

CLIENT_RAISED = ErrorCode.CLIENT_APP_RAISED_EXCEPTION
CLIENT_DECLINED = ErrorCode.MOD_FAILED_PRECONDITION
SERVER_REJECTED = ErrorCode.UNKNOWN

_FIRST_NODE = SUPERLINK_NODE_ID + 1
_SIMULATED_RUN = 1


def node_of(client: int) -> int:
    return client + _FIRST_NODE


def client_of(node: int) -> int:
    return node - _FIRST_NODE


def sender_of(reply: Message) -> int:
    return client_of(reply.metadata.src_node_id)


def error_reply(instruction: Message, code: int, reason: str) -> Message:
    return Message(Error(code, reason), reply_to=instruction)


def set_message_id(message: Message, message_id: str) -> None:
    # There is no setter. Flower's own in-memory Grid does the same.
    message.metadata.__dict__["_message_id"] = message_id


def private_copy(message: Message) -> Message:
    """Returns new records around the same bytes, for a ClientApp that may empty them."""
    content = RecordDict()
    for name, record in message.content.items():
        if isinstance(record, ArrayRecord):
            arrays = {key: Array(a.dtype, a.shape, a.stype, a.data) for key, a in record.items()}
            content[name] = ArrayRecord(arrays)
        else:
            content[name] = type(record)({key: copy(value) for key, value in record.items()})  # type: ignore[misc]
    return Message(content, metadata=copy(message.metadata))  # type: ignore[call-overload]


def _run_id() -> int:
    """Gives the process the identity without which Flower refuses to make a Message."""
    try:
        return TaskIdentity.run_id
    except RuntimeError:
        TaskIdentity.run_id = TaskIdentity.task_id = _SIMULATED_RUN
        TaskIdentity.node_id = SUPERLINK_NODE_ID
        return _SIMULATED_RUN


class SynchronousGrid(Grid):
    """A Grid whose nodes answer at once. Subclasses write `exchange` and `get_node_ids`."""

    def __init__(self) -> None:
        self._run = Run.create_empty(_run_id())
        self._messages_sent = 0
        self._uncollected: dict[str, Message] = {}

    @abstractmethod
    def exchange(self, messages: list[Message], timeout: float | None) -> list[Message]:
        """Delivers messages, which already have their ids, and returns the replies."""

    @property
    def run(self) -> Run:
        return self._run

    def set_run(self, run: Run) -> None:
        self._run = run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        numbered = self.number(messages)
        return self.exchange(numbered, timeout) if numbered else []

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        pushed = list(messages)
        for reply in self.send_and_receive(pushed):
            self._uncollected[reply.metadata.reply_to_message_id] = reply
        return [message.metadata.message_id for message in pushed]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._uncollected.pop(key) for key in message_ids if key in self._uncollected]

    def number(self, messages: Iterable[Message]) -> list[Message]:
        numbered = list(messages)
        for message in numbered:
            self._messages_sent += 1
            set_message_id(message, str(self._messages_sent))
        return numbered
