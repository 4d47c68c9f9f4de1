"""The part that strategies share when `strategy.rule` chooses how updates are combined."""

import math
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from flwr.app import Message, MetricRecord
from pydantic import PrivateAttr, model_validator

from fedpriv.arrays import Floats, State
from fedpriv.engine import wire
from fedpriv.engine.strategy import Strategy, received_mean, received_updates
from fedpriv.errors import RunError
from fedpriv.privacy.protocol import Protocol
from fedpriv.robustness.geometry import pairwise_bytes
from fedpriv.robustness.rule import Rule, Verdict, verdict_fault
from fedpriv.settings import plugins
from fedpriv.settings.places import place_of

from .covariance_filter import filter_by_covariance
from .rules import after_mixing

_ROOM = "Room for hidden attackers, in clip norms"
# At 1 the attackers can cancel an honest update of full length.
_ALARMING_ROOM = 0.5


class RuledStrategy(Strategy):
    rule: str = "mean"
    """How the updates are combined."""
    rule_options: dict[str, Any] | None = None
    """The rule's options."""
    mix_neighbours: bool = False
    """First replaces each of n updates by the mean of its n - f nearest, itself included."""

    _rule: Rule = PrivateAttr()

    @model_validator(mode="after")
    def _load_rule(self) -> Self:
        self._rule = plugins.build("rule", self.rule, self.rule_options, key="strategy.rule")
        return self

    def reads_each_update(self) -> bool:
        return self.rule != "mean" or self.mix_neighbours

    def check(self, protocol: Protocol) -> None:
        if self.reads_each_update():
            protocol.require_honest_majority(self.malicious or 0)
        self._rule.check(protocol.large_cohort, self.malicious or 0)

    def bytes_held(self, count: int, size: int) -> int:
        if not self.reads_each_update():
            return 0
        working = self._rule.working_bytes(count, size)
        if self.rule != "mean" and self.malicious:
            # Under the clients' noise, the filter measures the room for attackers.
            working = max(working, pairwise_bytes(count))
        if self.mix_neighbours:
            # The mixed updates are doubles, and are made from a copy in doubles.
            working += 2 * 8 * count * size + pairwise_bytes(count)
        return super().bytes_held(count, size) + working

    def warnings(self) -> list[str]:
        if self.reads_each_update() and not self.malicious:
            return [
                "strategy.malicious = 0, so most robust rules give the plain mean. Set it to the "
                "number of bad clients to allow for."
            ]
        return []

    def preview(self, updates: Floats) -> Floats:
        malicious = min(self.malicious or 0, (len(updates) - 1) // 2)
        return self._judge(updates, malicious, dict(self.state)).update.astype(np.float32)

    def combine(self, replies: Iterable[Message]) -> tuple[Floats | None, MetricRecord]:
        """Returns the round's update, or None if the honest replies may be a minority."""
        if not self.reads_each_update():
            return received_mean(replies), MetricRecord()
        clients, updates, rejected = received_updates(replies)
        # No honest client sends a malformed update.
        malicious = max((self.malicious or 0) - rejected, 0)
        if 2 * malicious >= len(clients):
            self.report_no_quorum(
                "Some rounds were skipped, because too few clients replied to outnumber "
                f"strategy.malicious = {self.malicious}. Sample more clients."
            )
            return None, MetricRecord()
        verdict = self._judge(updates, malicious, self.state)
        metrics = MetricRecord()
        if verdict.weights is not None:
            metrics[wire.JUDGED], metrics[wire.WEIGHTS] = clients, verdict.weights.tolist()
        if self.rule != "mean" and malicious and self.facts.plan.client_multiplier:
            metrics[_ROOM] = self._room(updates, malicious, verdict.spread)
        return verdict.update.astype(np.float32), metrics

    def _judge(self, updates: Floats, malicious: int, state: State) -> Verdict:
        if self.mix_neighbours:
            return after_mixing(self._rule, updates, malicious, state)
        verdict = self._rule.aggregate(updates, malicious, state)
        if fault := verdict_fault(verdict, *updates.shape):
            raise RunError(f"{place_of(type(self._rule), 'aggregate')}: {fault}")
        return verdict

    def _room(self, updates: Floats, malicious: int, spread: float | None) -> float:
        """Returns how far attackers can move the mean while staying inside the noise's spread."""
        if spread is None:
            spread = filter_by_covariance(updates, malicious).spread or 0.0
        plan = self.facts.plan
        records = plan.protocol.records
        signal = (plan.clip_norm or 0) * (
            records.step_size * plan.releases[0].steps if records else 1
        )
        room = math.sqrt(malicious * spread / len(updates)) / (signal or math.inf)
        if room > _ALARMING_ROOM:
            self.warn(
                f"The privacy noise leaves room for {self.malicious} attackers to hide in it and "
                "undo the honest updates, whichever rule is used. Privacy is unaffected. To see "
                'it, set poisoning.name = "hidden-ascent".'
            )
        return room
