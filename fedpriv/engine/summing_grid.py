"""The Grid that sums the cohort's updates and adds the central noise.

It is the only path to a central guarantee. The strategy writes to one node, which stands for
the whole cohort, and gets one reply. So it learns neither who took part nor how many did.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain, groupby, repeat
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from numpy.typing import DTypeLike, NDArray

from fedpriv.arrays import Doubles
from fedpriv.engine import wire
from fedpriv.engine.adding import Entry, PartialSum, SumSpec
from fedpriv.engine.cohort_grid import CohortGrid
from fedpriv.errors import RunError
from fedpriv.privacy import exact_noise
from fedpriv.privacy.noise_across_rounds import CorrelatedNoise
from fedpriv.simulation.transport import SimulationGrid

COHORT_NODE = 0


class SummingGrid(CohortGrid):
    """Replies with the mean update, also for an empty cohort."""

    # Only fedpriv's own clients may be asked to, and only if no reply is late or encoded.
    lets_chunks_sum = False

    def get_node_ids(self) -> Iterable[int]:
        return [COHORT_NODE]

    def exchange(self, messages: list[Message], timeout: float | None) -> list[Message]:
        if [message.metadata.dst_node_id for message in messages] != [COHORT_NODE]:
            raise RunError("A strategy that needs the sum must send one message to the cohort.")
        phase = self._use_phase(messages)
        content = self._stamped(messages[0].content)
        # Adaptive clipping moves it while the sum is taken.
        if (clip_norm := self._bound) is None:
            partial_sum = self._tally(content, phase, SumSpec(by_rows=True), timeout)
            mean = partial_sum.total / (partial_sum.count or 1)
        else:
            # Equal weights and a public divisor, so one client moves the mean by a known amount.
            total = self.revealed_sum = self._bounded_sum(content, phase, timeout)
            mean = self._with_noise(total, clip_norm, phase) / self._plan.facts.cohort_size
        with np.errstate(over="ignore"):
            record = wire.pack(mean.astype(np.float32))
        return [Message(RecordDict({wire.ARRAYS: record}), reply_to=messages[0])]

    def _bounded_sum(self, content: RecordDict, phase: str, timeout: float | None) -> Doubles:
        """Returns the sum of the cohort's updates. Subclasses get it without seeing them."""
        plan, partial_sum = self._plan, self._tally(content, phase, self._adding, timeout)
        if plan.adaptive and self.clip_norm:
            self.revealed_count = partial_sum.count
            count = self._noisy_count(partial_sum.count, plan.adaptive.count_std, phase)
            cohort = plan.facts.cohort_size
            self.clip_norm = plan.adaptive.next_clip_norm(self.clip_norm, count, cohort)
        return partial_sum.total

    @property
    def _adding(self) -> SumSpec:
        return SumSpec(bound=self._bound_on_replies, on_grid=self._plan.noise_is_exact)

    def _tally(
        self, content: RecordDict, phase: str, spec: SumSpec, timeout: float | None
    ) -> PartialSum:
        """Sums each chunk first, so that the bytes are the same wherever that is done."""
        is_direct = isinstance(self._inner, SimulationGrid) and not self.listener
        takes_sums = self.lets_chunks_sum and is_direct
        if takes_sums:
            content = RecordDict({**content, wire.SUMMED: spec.record()})
        instructions = self._instructions(content, phase)
        asked = {message.metadata.dst_node_id: message for message in instructions}
        key, randomizer = wire.ROWS if spec.by_rows else wire.FITTED, self._rules.randomizer
        partial_sum = PartialSum(np.zeros(self._update_size))
        for replies in self._replies_by_chunk(instructions, timeout):
            entries: list[Entry] = []
            for reply in replies:
                if takes_sums and wire.is_sum(reply):
                    partial_sum.merge(PartialSum.carried_by(reply))
                elif rows := self._rows_in(reply, asked, np.float32):
                    entries += map(Entry, *rows, chain(_metric(reply, key), repeat(None)))
            if len(entries) > 1:
                partial_sum.merge(
                    PartialSum(np.zeros(self._update_size)).add(entries, spec, randomizer)
                )
            elif entries:
                partial_sum.add(entries, spec, randomizer)
        self._reject(partial_sum.rejected)
        return partial_sum

    def _noisy_count(self, centred_count: float, std: float, phase: str) -> float:
        stream = self._rules.randomness.secret(f"count noise {phase}", round=self.round)
        if not (self._plan.draws_exactly and std):
            return centred_count + float(stream.normal(1)[0]) * std
        count = np.array([centred_count])
        return float(exact_noise.with_noise(count, bound=0.5, multiplier=2 * std, stream=stream)[0])

    def _bounded(self, update: Doubles) -> bool:
        return self._adding.fits(update, self._rules.randomizer)

    def _with_noise(self, total: Doubles, clip_norm: float, phase: str) -> Doubles:
        plan, randomizer = self._plan, self._rules.randomizer
        noise_std = np.float64(plan.server_multiplier * clip_norm * plan.update_scale)
        if not noise_std:
            return total
        stream = self._rules.randomness.secret(f"server noise {phase}", round=self.round)
        if plan.draws_exactly:
            bound, multiplier = clip_norm * plan.update_scale, plan.server_multiplier
            noisy = exact_noise.with_noise(total, bound=bound, multiplier=multiplier, stream=stream)
        elif correlated := self._correlated_noise:
            noisy = (
                total + correlated.unit_noise(total.size, round=self.round, phase=phase) * noise_std
            )
        else:
            noisy = total + randomizer.unit_noise(total.size, stream) * noise_std
        return randomizer.released(noisy)

    @cached_property
    def _correlated_noise(self) -> CorrelatedNoise | None:
        correlation = self._rules.plan.facts.correlation
        if correlation is None:
            return None
        return CorrelatedNoise(correlation, self._rules.randomness, self.last_lost)

    def _instructions(self, content: RecordDict, phase: str) -> list[Message]:
        """Returns the same content for each node that hosts a client of the cohort."""
        per_node, kind = self._rules.clients_per_node, wire.message_type(phase)
        if per_node == 1:
            return self.number(Message(content, wire.node_of(c), kind) for c in self._cohort)
        return self.number(
            Message(
                RecordDict({**content, wire.HOSTED: ConfigRecord({wire.CLIENTS: list(clients)})}),
                wire.node_of(node),
                kind,
            )
            for node, clients in groupby(self._cohort, lambda client: client // per_node)
        )

    def _addressed(
        self, content: RecordDict, parts: Mapping[int, ArrayRecord], message_type: str
    ) -> list[Message]:
        """Returns a message for each client in `parts`, with its own part beside the content."""
        return self.number(
            Message(RecordDict({**content, wire.PROTOCOL: part}), wire.node_of(c), message_type)
            for c, part in parts.items()
        )

    def _uploads(
        self, instructions: list[Message], dtype: DTypeLike, timeout: float | None
    ) -> Iterator[tuple[Message, list[int], NDArray[Any]]]:
        """Yields each well-formed reply, the clients that it speaks for, and a row for each."""
        asked = {message.metadata.dst_node_id: message for message in instructions}
        for reply in self._replies(instructions, timeout):
            if rows := self._rows_in(reply, asked, dtype):
                yield reply, *rows

    def _rows_in(
        self, reply: Message, asked: Mapping[int, Message], dtype: DTypeLike
    ) -> tuple[list[int], NDArray[Any]] | None:
        """Returns the clients that a well-formed reply speaks for, and a row for each."""
        if self._rules.clients_per_node == 1:
            hosted = clients = [wire.sender_of(reply)]
            shape = [self._update_size]
        else:
            hosted = wire.hosted_in(asked[reply.metadata.src_node_id])
            clients = sorted(set(wire.hosted_in(reply)).intersection(hosted))
            shape = [len(clients), self._update_size]
        if (rows := wire.checked_vector(reply, dtype, *shape)) is None:
            self._reject(hosted)
            return None
        return clients, rows.reshape(len(clients), self._update_size)


def _metric(reply: Message, key: str) -> list[float]:
    """Returns the value for each client that the reply speaks for, as far as it gives them."""
    record = reply.content.get(wire.METRICS)
    value = record.get(key, []) if isinstance(record, MetricRecord) else []
    return list(value) if isinstance(value, list) else [value]
