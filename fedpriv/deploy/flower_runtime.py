"""How a message crosses Flower's SuperLink. It uses the internals of Flower 1.42.

Flower's own clients send each record and array in a request of its own, and wait for each. Here a
message's content is one string of bytes. A short one goes inside the message, which so arrives
whole or not at all. A long one goes in numbered parts, and whoever waits for those never blocks.
"""

import secrets
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from typing import Any, TypeVar

import httpx
from flwr.app import ConfigRecord, Message, Metadata, RecordDict
from flwr.app.message.arraychunk import ArrayChunk
from flwr.common import serde
from flwr.common.serde_utils import metadata_from_proto
from flwr.proto import message_pb2, recorddict_pb2
from flwr.supercore.inflatable.inflatable_object import get_object_id
from flwr.supercore.protobuf.client import ProtobufClient

from fedpriv.engine import wire

_Client = TypeVar("_Client", bound=ProtobufClient)

# A request raises ValueError if something else answers in the SuperLink's place.
UNREACHABLE = (httpx.HTTPError, ValueError)

_ENVELOPE, _CONTENT, _DIGEST = "fedpriv", "content", "digest"
_MOST_BYTES_INSIDE = 2**18
# Flower gives up on an upload that brings no whole part for three minutes.
_BYTES_A_PART = 2**20
_NUMBER_BYTES = 4
# The SuperLink drops a reply with its instruction, so an instruction outlives its deadline.
_SECONDS_TO_COLLECT = 60
_TIMEOUT = httpx.Timeout(30, connect=10)
# The SuperLink closes a connection that has been idle for 5 seconds.
_LIMITS = httpx.Limits(keepalive_expiry=4)


class LostError(Exception):
    """The SuperLink no longer has a part of a message."""


def connect(
    kind: type[_Client], address: str, authority: bytes, *logins: Any, by_proxy: bool = False
) -> _Client:
    """With `by_proxy` it obeys HTTPS_PROXY and NO_PROXY, which Flower's constructor always does."""
    trust = ssl.create_default_context(cadata=authority.decode())
    client = kind.__new__(kind)
    client._base_url, client._interceptors = f"https://{address}", logins
    client._retry_invoker = None
    client._client = httpx.Client(
        verify=trust, timeout=_TIMEOUT, limits=_LIMITS, trust_env=by_proxy
    )
    return client


def bytes_of(content: RecordDict) -> bytes:
    return serde.recorddict_to_proto(content).SerializeToString(deterministic=True)


def content_of(packed: bytes) -> RecordDict:
    return serde.recorddict_from_proto(recorddict_pb2.RecordDict.FromString(packed))


class Outgoing:
    """A message as it is pushed: `proto` and `tree` first, and then any `parts`."""

    def __init__(self, message: Message, digest: str = "") -> None:
        self.id, self.parts = secrets.token_hex(32), dict[str, bytes]()
        if message.has_content():
            packed = memoryview(bytes_of(message.content))
            if len(packed) > _MOST_BYTES_INSIDE:
                for number, start in enumerate(range(0, len(packed), _BYTES_A_PART)):
                    numbered = number.to_bytes(_NUMBER_BYTES) + packed[start:][:_BYTES_A_PART]
                    part = ArrayChunk(memoryview(numbered)).deflate()
                    self.parts[get_object_id(part)] = part
            envelope = {_CONTENT: b"" if self.parts else bytes(packed), _DIGEST: digest}
            message = _holding(RecordDict({_ENVELOPE: ConfigRecord(envelope)}), message.metadata)  # type: ignore[arg-type]
        self.proto = serde.message_to_proto(message)
        self.proto.metadata.message_id = self.id
        children = [message_pb2.ObjectTree(object_id=key) for key in self.parts]
        self.tree = message_pb2.ObjectTree(object_id=self.id, children=children)

    @classmethod
    def instruction(
        cls, message: Message, digest: str, *, run: int, node: int, seconds: float
    ) -> "Outgoing":
        """`digest` is that of the agreement, and `seconds` are left until the deadline."""
        metadata = Metadata(
            run_id=run,
            message_id="",
            src_node_id=wire.SERVER_NODE,
            dst_node_id=node,
            reply_to_message_id="",
            group_id="",
            created_at=time.time(),
            ttl=seconds + _SECONDS_TO_COLLECT,
            message_type=message.metadata.message_type,
        )
        return cls(_holding(message.content, metadata), digest)

    @classmethod
    def reply(cls, message: Message) -> "Outgoing":
        message.metadata.ttl += _SECONDS_TO_COLLECT
        return cls(message)


class Incoming:
    """A message whose parts may still be on their way."""

    def __init__(self, proto: message_pb2.Message, tree: message_pb2.ObjectTree) -> None:
        self.id, self.run = tree.object_id, proto.metadata.run_id
        self._proto, self._parts = proto, list[bytes]()
        self._lacking = list(dict.fromkeys(child.object_id for child in reversed(tree.children)))

    def fetch(self, pull: Callable[[str], message_pb2.PullObjectResponse]) -> bool:
        """Takes the parts that have come, and tells whether that was all. Raises LostError."""
        while self._lacking:
            if not (found := pull(self._lacking[-1])).object_found:
                raise LostError
            if not found.object_available:
                return False
            self._lacking.pop()
            self._parts.append(found.object_content)
        return True

    def open(self) -> tuple[Message, str]:
        """Returns the message, which expires at its deadline, and its sender's digest.

        One that cannot be read has no content and no digest.
        """
        metadata = metadata_from_proto(self._proto.metadata)
        metadata.ttl -= _SECONDS_TO_COLLECT
        # The bytes are another party's, and each layer has errors of its own.
        with suppress(Exception):
            if (sent := serde.message_from_proto(self._proto)).has_error():
                return sent, ""
            envelope = wire.config_of(sent, _ENVELOPE)
            numbered = sorted(bytes(ArrayChunk.inflate(part).data) for part in self._parts)
            packed = b"".join(part[_NUMBER_BYTES:] for part in numbered) or envelope[_CONTENT]
            return _holding(content_of(packed), metadata), str(envelope[_DIGEST])
        return _holding(RecordDict(), metadata), ""


def _holding(content: RecordDict, metadata: Metadata) -> Message:
    return Message(content, metadata=copy(metadata))  # type: ignore[call-overload]
