"""The Grids that a strategy gets. Each serves one round, whose cost has been charged."""

import math
from collections.abc import Callable, Iterable

import numpy as np
from flwr.app import Message, RecordDict

from fedpriv.arrays import Doubles
from fedpriv.engine import wire
from fedpriv.engine.aggregator import Aggregator, SumLostError
from fedpriv.engine.cohort import Cohort
from fedpriv.engine.sensor import Sensor
from fedpriv.engine.sums import SumSpec
from fedpriv.errors import RunError

COHORT_NODE = 0


class CohortGrid(wire.SynchronousGrid):
    """Shows a strategy the round's cohort as the nodes, and gives it each checked reply.

    A malformed update reaches it as an error, and a client that declined or failed not at all.
    """

    def __init__(self, cohort: Cohort, sensor: Sensor) -> None:
        super().__init__()
        self.round = cohort.round
        self._cohort, self._sensor = cohort, sensor
        self._phases_left = cohort.stage.phases

    def get_node_ids(self) -> Iterable[int]:
        return [wire.node_of(c) for c in sorted(self._cohort.clients + self._cohort.barred)]

    def exchange(self, messages: list[Message]) -> list[Message]:
        cohort = self._cohort
        if not {message.metadata.dst_node_id for message in messages} <= set(self.get_node_ids()):
            raise RunError("The strategy wrote to a client that is not in this round's cohort.")
        self._use_phase(messages)
        for message in messages:
            message.content = cohort.stamped(message.content)
        unsent = {message.metadata.dst_node_id: message for message in messages}
        # A robust rule counts an isolated client as one of the malicious that it allows for.
        replies = {
            node: wire.error_reply(unsent.pop(node), wire.SERVER_REJECTED, "It is isolated.")
            for node in unsent.keys() & map(wire.node_of, cohort.barred)
        }
        bound = cohort.mechanism.bound_on_replies(cohort.noise)
        for asked, reply in cohort.replies(list(unsent.values())):
            update = wire.checked_vector(reply, np.float32, cohort.stage.update_size)
            checked = None if update is None else update.copy()
            if checked is None or not math.isfinite(cohort.noise.randomizer.clip(checked, bound)):
                cohort.reject([wire.sender_of(reply)])
                reply = wire.error_reply(asked, wire.SERVER_REJECTED, "It is malformed.")
            elif bound is not None:
                reply.content[wire.ARRAYS] = wire.pack(checked)
            replies[asked.metadata.dst_node_id] = reply
        return [replies[node] for node in sorted(replies)]

    def _use_phase(self, messages: list[Message]) -> str:
        """Refuses an exchange that the round's charge does not cover."""
        phase, *others = {wire.phase_of(message) for message in messages}
        if others or phase not in self._phases_left:
            raise RunError(
                f'The strategy sent "{phase}" in round {self.round}, but the round was charged '
                f"for the phases {list(self._cohort.stage.phases)}, each once and in order. "
                "Declare every exchange in the strategy's `phases`."
            )
        self._phases_left = self._phases_left[self._phases_left.index(phase) + 1 :]
        self._cohort.arrivals.append(0)
        self._sensor.drifted_settings()
        return phase


class SummingGrid(CohortGrid):
    """Shows one node that stands for the whole cohort, and replies with the noisy mean update.

    It is the only path to a central guarantee: the strategy learns neither who took part nor how
    many did.
    """

    def __init__(
        self,
        cohort: Cohort,
        sensor: Sensor,
        aggregator: Aggregator,
        lose_sum: Callable[[Cohort], None],
    ) -> None:
        super().__init__(cohort, sensor)
        self._aggregator, self._lose_sum = aggregator, lose_sum

    def get_node_ids(self) -> Iterable[int]:
        return [COHORT_NODE]

    def exchange(self, messages: list[Message]) -> list[Message]:
        if [message.metadata.dst_node_id for message in messages] != [COHORT_NODE]:
            raise RunError("A strategy that needs the sum must send one message to the cohort.")
        phase = self._use_phase(messages)
        mean = self._mean(self._cohort.stamped(messages[0].content), phase)
        with np.errstate(over="ignore"):
            record = wire.pack(mean.astype(np.float32))
        return [Message(RecordDict({wire.ARRAYS: record}), reply_to=messages[0])]

    def _mean(self, content: RecordDict, phase: str) -> Doubles:
        cohort = self._cohort
        mechanism, noise = cohort.mechanism, cohort.noise
        if cohort.clip_norm is None:
            summed = self._aggregator.total(cohort, content, phase, SumSpec(by_rows=True))
            return summed.total / (summed.count or 1)
        spec = SumSpec(bound=mechanism.bound_on_replies(noise), on_grid=mechanism.noise_is_exact)
        try:
            summed = self._aggregator.total(cohort, content, phase, spec)
        except SumLostError:
            self._lose_sum(cohort)
            summed = self._aggregator.nothing(cohort)
        cohort.revealed_sum = summed.total
        noisy = mechanism.add_noise(summed.total, noise, self.round, phase)
        if cohort.stage.plan.adaptive:
            cohort.revealed_count = summed.count
            mechanism.adapt(summed.count, noise, self.round, phase)
        # Equal weights and a public divisor, so one client moves the mean by a known amount.
        return noisy / cohort.stage.plan.facts.cohort_size
