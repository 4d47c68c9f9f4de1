"""The only module that touches Flower's internals. They are those of Flower 1.42."""

import gc
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from types import FrameType

from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.serverapp import Grid
from flwr.serverapp.strategy.strategy_utils import sample_nodes
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

CLIENT_RAISED = ErrorCode.CLIENT_APP_RAISED_EXCEPTION
CLIENT_DECLINED = ErrorCode.MOD_FAILED_PRECONDITION
SERVER_REJECTED = ErrorCode.UNKNOWN
SERVER_NODE = SUPERLINK_NODE_ID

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


def unasked_reply(content: RecordDict) -> Message:
    """Returns a message for code that reads nothing but the content."""
    _run_id()
    return Message(content, SERVER_NODE, "train")


def trained_content(name: str, weights: ArrayRecord) -> RecordDict:
    """Answers the record `name` in the form that stock strategies, legacy ones too, expect.

    They insist on a count of examples. With this one they weigh all clients alike.
    """
    if name != "fitins.parameters":
        return RecordDict({name: weights, "metrics": MetricRecord({"num-examples": 1})})
    return RecordDict(
        {
            "fitres.parameters": weights,
            "fitres.num_examples": MetricRecord({"num_examples": 1}),
            "fitres.metrics": ConfigRecord(),
            "fitres.status": ConfigRecord({"code": 0, "message": ""}),
        }
    )


def nodes_awaited_by(caller: FrameType) -> int:
    """Returns how many nodes Flower's sampler would wait for, or 0 for another caller."""
    is_sampler = caller.f_code is sample_nodes.__code__
    return int(caller.f_locals["min_available_nodes"]) if is_sampler else 0


@contextmanager
def cheap_collections() -> Iterator[None]:
    """Flower collects garbage whenever it empties a record, and torch's objects make that slow."""
    was_frozen = gc.get_freeze_count()
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()


def set_message_id(message: Message, message_id: str) -> None:
    # There is no setter. Flower's own in-memory Grid does the same.
    message.metadata.__dict__["_message_id"] = message_id


def array_of(dtype: str, shape: tuple[int, ...], stype: str, data: bytes) -> Array:
    """Flower's constructor takes longer to sort out its arguments than a model takes to copy."""
    array = Array.__new__(Array)
    array.__dict__.update(dtype=dtype, shape=shape, stype=stype, data=data, _is_dirty=True)
    return array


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
