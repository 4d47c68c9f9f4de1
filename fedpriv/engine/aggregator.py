"""The aggregator: how a cohort's updates become their sum. This one sees each of them."""

from collections.abc import Callable, Collection
from itertools import chain, repeat
from typing import Any

import numpy as np
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from numpy.typing import NDArray

from fedpriv.arrays import Doubles
from fedpriv.engine import wire
from fedpriv.engine.client_half import ClientHalf
from fedpriv.engine.cohort import Cohort
from fedpriv.engine.sums import Entry, PartialSum, SumSpec
from fedpriv.engine.transport import Transport
from fedpriv.engine.uplink import Uplink
from fedpriv.privacy.policy import ClientPolicy


class SumLostError(Exception):
    """Too few clients were left for a hidden sum to be revealed."""


class Aggregator:
    """The server's side of a sum. `uplink` makes a client's side, and must pickle."""

    def __init__(self) -> None:
        self.uplink: Callable[[ClientHalf, ClientPolicy], Uplink] = Uplink
        # A second server, which runs on the node after the clients'.
        self.helper: ClientApp | None = None
        # Whether one message can speak for many simulated clients.
        self.can_share_nodes = True

    def update_size(self, asked_for: int) -> int:
        """Returns how many numbers a client's update has, given how many the strategy reads."""
        return asked_for

    def enrol(
        self, due: list[int], isolated: Collection[int], transport: Transport
    ) -> tuple[list[int], dict[str, Any]]:
        """Returns the drawn clients that the sum counts on, and what each must be told."""
        return [client for client in due if client not in isolated], {}

    def nothing(self, cohort: Cohort) -> PartialSum:
        return PartialSum(np.zeros(cohort.stage.update_size))

    def total(self, cohort: Cohort, content: RecordDict, phase: str, spec: SumSpec) -> PartialSum:
        """Sends the content to the cohort, and returns the sum. It may raise SumLostError.

        Each chunk is summed first, so that the bytes are the same wherever that is done.
        """
        key, randomizer = wire.ROWS if spec.by_rows else wire.FITTED, cohort.noise.randomizer
        summed = self.nothing(cohort)
        for chunk in cohort.reduce(cohort.instructions(content, phase), spec):
            if isinstance(chunk, PartialSum):
                summed.merge(chunk)
                continue
            entries: list[Entry] = []
            for asked, reply in chunk:
                if rows := cohort.rows_in(asked, reply, np.float32):
                    entries += map(Entry, *rows, chain(_metric(reply, key), repeat(None)))
            if len(entries) > 1:
                summed.merge(self.nothing(cohort).add(entries, spec, randomizer))
            elif entries:
                summed.add(entries, spec, randomizer)
        cohort.reject(summed.rejected)
        return summed

    def seen_in(self, reply: Message, cohort: Cohort, servers: Collection[int]) -> NDArray[Any]:
        """Returns what these servers together read as a reply's updates, laid out as the sum is.

        It is for attacks in a simulation, which call it as the reply arrives.
        """
        return wire.vector_of(reply)

    def own_noise(self, cohort: Cohort) -> Doubles | float:
        """Returns the noise in `total` that this server has added itself, and so can take off."""
        return 0.0


def _metric(reply: Message, key: str) -> list[float]:
    """Returns the value for each client that the reply speaks for, as far as it gives them."""
    record = reply.content.get(wire.METRICS)
    value = record.get(key, []) if isinstance(record, MetricRecord) else []
    return list(value) if isinstance(value, list) else [value]
