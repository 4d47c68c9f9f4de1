"""FedCEO (arXiv 2402.07002): federated averaging, and now and then a low-rank shrinkage."""

import math
from collections.abc import Iterable, Iterator
from typing import Annotated

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from pydantic import Field

from fedpriv.arrays import Floats
from fedpriv.engine import wire
from fedpriv.engine.strategy import Strategy, received_updates
from fedpriv.settings.base import Count, NonNegative, Positive

from .operators import as_matrices, largest_singular_value, shrink

# About neutral on an MLP. On a large convolutional network, five times this is ruinous.
_USUAL_RELATIVE_THRESHOLD = 0.02
_LOG_OF_LARGEST_GROWTH = 100


class FedCeo(Strategy):
    """Averages, and every few rounds shrinks the singular values of the clients' stacked models."""

    alternatives = (("threshold", "relative_threshold"),)

    interval: Count = 10
    """Rounds from one shrinkage to the next."""
    threshold: NonNegative | None = None
    """How far singular values are lowered. It is 1 / (2 lambda) in the authors' terms."""
    relative_threshold: NonNegative | None = Field(
        default_factory=lambda options: (
            _USUAL_RELATIVE_THRESHOLD if options.get("threshold") is None else None
        )
    )
    """The threshold as a share of the top singular value that one interval's noise gives the
    largest layer, m x n: (deviation on the sum) sqrt(`interval`) (sqrt(m) + sqrt(n)). By default
    0.02."""
    growth: Annotated[float, Field(gt=0, le=10)] = 1.0
    """The j-th shrinkage uses the threshold times this to the power j. It is the authors' theta."""
    personalize: bool = False
    """Shrinks the whole stack, and starts each of its clients from its own result. The server then
    reads each update."""
    server_learning_rate: Positive = 1.0
    """A factor on each update."""

    def reads_each_update(self) -> bool:
        return self.personalize

    def bytes_held(self, count: int, size: int) -> int:
        # Measured: the starts, the models and their transforms, some in doubles, make ten copies.
        return 5 * super().bytes_held(count, size)

    def splits_central_noise(self) -> bool:
        return self.personalize

    def warnings(self) -> list[str]:
        if self.interval > self.facts.plan.facts.rounds:
            return [f"strategy.interval = {self.interval} is past the last round: nothing shrinks."]
        if self._threshold_in(self.interval) == 0:
            return ["FedCEO's threshold is 0, so nothing shrinks. Set strategy.threshold above 0."]
        return []

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = self.instructions(server_round, arrays, config, grid)
        starts = self._personal_starts()
        for message in messages:
            if (client := wire.client_of(message.metadata.dst_node_id)) in starts:
                own = wire.pack(starts[client])
                message.content = RecordDict({wire.ARRAYS: own, wire.CONFIG: config})
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        clients, updates, _ = received_updates(replies)
        starts = self._personal_starts()
        self.state.clear()
        if not clients:
            return None, None
        began = np.stack([starts.get(client, self.sent) for client in clients])
        models = began + self.server_learning_rate * updates
        metrics = MetricRecord()
        if server_round % self.interval == 0 and np.isfinite(models).all():
            metrics = self._shrink(models, server_round)
            if self.personalize:
                self.state.update(clients=np.array(clients), starts=models)
        mean = models.mean(axis=0)
        if (server_round + 1) % self.interval == 0 and np.isfinite(mean).all():
            self._warn_of_zeroing(mean, server_round + 1)
        return wire.pack(mean), metrics

    def _personal_starts(self) -> dict[int, Floats]:
        """Only the round after a shrinkage has any, for the clients that were in it."""
        if not self.state:
            return {}
        return dict(zip(self.state["clients"].tolist(), self.state["starts"], strict=True))

    def _threshold_in(self, server_round: int) -> float:
        first = self.threshold
        if first is None:
            # The top singular value that the noise of one interval gives the largest layer.
            shape = max(self.facts.shapes.values(), key=math.prod)
            sides = as_matrices(np.broadcast_to(0, (1, *shape))).shape[1:]
            noise = self.server_learning_rate * self.facts.plan.noise_std_on_sum
            top = noise * math.sqrt(self.interval) * sum(map(math.sqrt, sides))
            first = (self.relative_threshold or 0) * top
        exponent = server_round // self.interval * math.log(self.growth)
        return first * math.exp(min(exponent, _LOG_OF_LARGEST_GROWTH))

    def _shrink(self, models: Floats, server_round: int) -> MetricRecord:
        """Shrinks each layer of the [k, d] models in place."""
        threshold = self._threshold_in(server_round)
        if not self.personalize:
            # The mean of K shrunken models is their mean, shrunken by a K-th of the threshold.
            threshold /= self.facts.plan.facts.cohort_size
        metrics = MetricRecord()
        for name, layer in self._layers(models):
            layer[...], rank = shrink(layer, threshold)
            if layer.ndim > 2:
                metrics[f"Kept rank/{name}"] = rank
                if rank == 0:
                    self.warn(f'FedCEO zeroed the layer "{name}". Lower its threshold.')
        return metrics

    def _warn_of_zeroing(self, mean: Floats, next_shrinkage: int) -> None:
        facts = self.facts.plan.facts
        coming = range(next_shrinkage, facts.rounds + 1, self.interval)
        highest = max(map(self._threshold_in, {*coming[:1], *coming[-1:]}), default=0)
        for name, layer in self._layers(mean[None]):
            if layer.ndim > 2 and highest > facts.cohort_size * largest_singular_value(layer[0]):
                self.warn(
                    f'FedCEO\'s threshold is on course to zero the layer "{name}", after which a '
                    "ReLU network stays at chance. Lower the threshold, or strategy.growth."
                )

    def _layers(self, models: Floats) -> Iterator[tuple[str, Floats]]:
        """Yields each parameter's name and its view, [k, ...], into the flat models."""
        start = 0
        for name, shape in self.facts.shapes.items():
            stop = start + math.prod(shape)
            yield name, models[:, start:stop].reshape(len(models), *shape)
            start = stop
