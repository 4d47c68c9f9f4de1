"""SecEmb (arXiv 2505.12453): a recommender whose servers learn neither items nor single updates."""

from collections.abc import Iterable
from typing import Annotated

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from pydantic import Field

from fedpriv.engine import wire
from fedpriv.engine.strategy import Strategy, received_mean
from fedpriv.errors import InputError
from fedpriv.privacy.facts import RowExchange, RowLayout, RunFacts, Traits
from fedpriv.privacy.settings import ValueBits
from fedpriv.settings.base import Count, Positive

# With fewer, more than one user in a thousand loses an item for a round.
_LEAST_BUCKETED_SLOTS = 20
_MANY_LEAVES = 10**9


class SecEmb(Strategy):
    """Trains an item table through two servers, each user fetching and sending only a few rows."""

    client = "recommending"

    layout: RowLayout = "bucketed"
    """`flat` is the paper's protocol, and `bucketed` a faster one. `ideal` and `plain` hide
    nothing."""
    slots: Annotated[int, Field(ge=1, le=10**5)] = 200
    """How many items a user fetches and updates in a round. It is public, so do not derive it from
    users' counts."""
    server_learning_rate: Positive = 2.0
    """A factor on the mean update."""
    min_cohort: Count = 2
    """The second server refuses a sum of fewer users; not under `central`, where a refusal would
    show the cohort's size."""
    value_bits: ValueBits | None = None
    """The width of a user's whole numbers. By default the most that cannot overflow, given the
    noise and `privacy.clip_norm`, which is 30 by default here."""

    def traits(self) -> Traits:
        rows = RowExchange(
            layout=self.layout,
            slots=self.slots,
            value_bits=self.value_bits,
            min_cohort=self.min_cohort,
        )
        return Traits(rows=rows, usual_clip_norm=30.0)

    def check(self, facts: RunFacts) -> None:
        if self.min_cohort > facts.cohort_size:
            raise InputError(
                f"strategy.min_cohort = {self.min_cohort} is more than the "
                f"{facts.cohort_size:g} clients of a round, so the second server would refuse "
                "the sums. Lower it, or sample more clients."
            )

    def warnings(self) -> list[str]:
        facts, (items, _) = self.facts.plan.facts, next(iter(self.facts.shapes.values()))
        leaves = facts.rounds * facts.cohort_size * min(self.slots, items) * items
        if self.layout == "flat" and leaves > _MANY_LEAVES:
            return [
                f'strategy.layout = "flat" makes each server expand {leaves:.2g} leaves, at about '
                'ten million a second. "bucketed" gives the same sums far sooner.'
            ]
        if self.layout == "bucketed" and self.slots < _LEAST_BUCKETED_SLOTS:
            return [f"With strategy.slots = {self.slots}, now and then an item finds no free bin."]
        return []

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.instructions(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        return wire.pack(self.sent + self.server_learning_rate * received_mean(replies)), None
