"""Clients' replies without a run. Flower makes no message in a process that has no Grid."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from flwr.app import Message, RecordDict

from fedpriv.engine import flower, wire


class _Echo(flower.SynchronousGrid):
    def get_node_ids(self) -> Iterable[int]:
        return []

    def exchange(self, messages: list[Message], timeout: float | None) -> list[Message]:
        return [Message(message.content, reply_to=message) for message in messages]


def replies_of(updates: Any) -> list[Message]:
    return _Echo().send_and_receive(
        Message(RecordDict({wire.ARRAYS: wire.pack(update)}), flower.node_of(client), "train")
        for client, update in enumerate(np.asarray(updates, dtype=np.float32))
    )
