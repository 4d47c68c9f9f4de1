"""The Grid that sums the cohort's updates and adds the central noise.

It is the only path to a central guarantee. The strategy writes to one node, which stands for
the whole cohort, and gets one reply. So it learns neither who took part nor how many did.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from numpy.typing import DTypeLike, NDArray

from fedpriv.arrays import Doubles
from fedpriv.engine import flower, wire
from fedpriv.engine.cohort_grid import CohortGrid
from fedpriv.errors import RunError
from fedpriv.privacy import exact
from fedpriv.privacy.correlation import CorrelatedNoise

COHORT_NODE = 0


class SummingGrid(CohortGrid):
    """Replies with the mean update, also for an empty cohort."""

    def get_node_ids(self) -> Iterable[int]:
        return [COHORT_NODE]

    def exchange(self, messages: list[Message], timeout: float | None) -> list[Message]:
        if [message.metadata.dst_node_id for message in messages] != [COHORT_NODE]:
            raise RunError("A strategy that needs the sum must send one message to the cohort.")
        phase = self._use_phase(messages)
        content = self._stamped(messages[0].content)
        # Adaptive clipping moves it while the sum is taken.
        if (clip_norm := self._bound) is None:
            mean = self._mean_by_rows(self._instructions(content, phase), timeout)
        else:
            # Equal weights and a public divisor, so one client moves the mean by a known amount.
            total = self.revealed_sum = self._bounded_sum(content, phase, timeout)
            mean = self._with_noise(total, clip_norm, phase) / self._plan.protocol.cohort_size
        with np.errstate(over="ignore"):
            record = wire.pack(mean.astype(np.float32))
        return [Message(RecordDict({wire.ARRAYS: record}), reply_to=messages[0])]

    def _mean_by_rows(self, instructions: list[Message], timeout: float | None) -> Doubles:
        """Plain federated averaging, for runs with neither clipping nor noise."""
        total, rows = np.zeros(self._update_size), 0.0
        for reply, _, updates in self._uploads(instructions, np.float32, timeout):
            for update, weight in zip(updates, _metric(reply, wire.ROWS), strict=False):
                if 0 < weight < math.inf and np.isfinite(update).all():
                    total += update * np.float64(weight)
                    rows += weight
        return total / (rows or 1)

    def _bounded_sum(self, content: RecordDict, phase: str, timeout: float | None) -> Doubles:
        """Returns the sum of the cohort's updates. Subclasses get it without seeing them."""
        plan, instructions = self._plan, self._instructions(content, phase)
        total, centred_count = np.zeros(self._update_size), 0.0
        row = np.empty_like(total)
        for reply, _, updates in self._uploads(instructions, np.float32, timeout):
            fitted = _metric(reply, wire.FITTED) if plan.adaptive else []
            for place, update in enumerate(updates):
                row[:] = update
                if self._bounded(row):
                    total += row
                    centred_count += 0.5 if fitted[place : place + 1] == [1] else -0.5
        if plan.adaptive and self.clip_norm:
            count = self._noisy_count(centred_count, plan.adaptive.count_std, phase)
            cohort = plan.protocol.cohort_size
            self.clip_norm = plan.adaptive.next_clip_norm(self.clip_norm, count, cohort)
        return total

    def _noisy_count(self, centred_count: float, std: float, phase: str) -> float:
        stream = self._rules.randomness.secret(f"count noise {phase}", round=self.round)
        if not (self._plan.draws_exactly and std):
            return centred_count + float(stream.normal(1)[0]) * std
        count = np.array([centred_count])
        return float(exact.with_noise(count, bound=0.5, multiplier=2 * std, stream=stream)[0])

    def _bounded(self, update: Doubles) -> bool:
        """Clips again, in place, what a client should have. Returns False if it is not finite."""
        norm, bound = self._rules.randomizer.norm(update), self._bound_on_replies
        if bound is not None and bound < norm < math.inf:
            update *= bound / norm
        if bound is not None and self._plan.noise_is_exact:
            update[:] = exact.on_grid(update, bound)
        return math.isfinite(norm)

    def _with_noise(self, total: Doubles, clip_norm: float, phase: str) -> Doubles:
        plan, randomizer = self._plan, self._rules.randomizer
        noise_std = np.float64(plan.server_multiplier * clip_norm * plan.update_scale)
        if not noise_std:
            return total
        stream = self._rules.randomness.secret(f"server noise {phase}", round=self.round)
        if plan.draws_exactly:
            bound, multiplier = clip_norm * plan.update_scale, plan.server_multiplier
            noisy = exact.with_noise(total, bound=bound, multiplier=multiplier, stream=stream)
        elif correlated := self._correlated_noise:
            noisy = (
                total + correlated.unit_noise(total.size, round=self.round, phase=phase) * noise_std
            )
        else:
            noisy = total + randomizer.unit_noise(total.size, stream) * noise_std
        return randomizer.released(noisy)

    @cached_property
    def _correlated_noise(self) -> CorrelatedNoise | None:
        correlation = self._rules.plan.protocol.correlation
        return CorrelatedNoise(correlation, self._rules.randomness) if correlation else None

    def _instructions(self, content: RecordDict, phase: str) -> list[Message]:
        """Returns the same content for each node that hosts a client of the cohort."""
        per_node, kind = self._rules.clients_per_node, wire.message_type(phase)
        if per_node == 1:
            return self.number(Message(content, flower.node_of(c), kind) for c in self._cohort)
        return self.number(
            Message(
                RecordDict({**content, wire.HOSTED: ConfigRecord({wire.CLIENTS: list(clients)})}),
                flower.node_of(node),
                kind,
            )
            for node, clients in groupby(self._cohort, lambda client: client // per_node)
        )

    def _addressed(
        self, content: RecordDict, parts: Mapping[int, ArrayRecord], message_type: str
    ) -> list[Message]:
        """Returns a message for each client in `parts`, with its own part beside the content."""
        return self.number(
            Message(RecordDict({**content, wire.PROTOCOL: part}), flower.node_of(c), message_type)
            for c, part in parts.items()
        )

    def _uploads(
        self, instructions: list[Message], dtype: DTypeLike, timeout: float | None
    ) -> Iterator[tuple[Message, list[int], NDArray[Any]]]:
        """Yields each well-formed reply, the clients that it speaks for, and a row for each."""
        asked = {message.metadata.dst_node_id: message for message in instructions}
        for reply in self._replies(instructions, timeout):
            if self._rules.clients_per_node == 1:
                clients, shape = [flower.sender_of(reply)], [self._update_size]
            else:
                hosted = wire.hosted_in(asked[reply.metadata.src_node_id])
                clients = sorted(set(wire.hosted_in(reply)).intersection(hosted))
                shape = [len(clients), self._update_size]
            if (rows := wire.checked_vector(reply, dtype, *shape)) is not None:
                yield reply, clients, rows.reshape(len(clients), self._update_size)


def _metric(reply: Message, key: str) -> list[float]:
    """Returns the value for each client that the reply speaks for, as far as it gives them."""
    record = reply.content.get(wire.METRICS)
    value = record.get(key, []) if isinstance(record, MetricRecord) else []
    return list(value) if isinstance(value, list) else [value]
