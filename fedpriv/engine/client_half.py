"""The interfaces of a strategy's client half: the code that makes updates from private data."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedpriv.arrays import Doubles, Floats, Indices, State
from fedpriv.data.dataset import Dataset, TaskKind
from fedpriv.data.partitions import Partition
from fedpriv.experiment.settings import TrainingSettings
from fedpriv.models.heads import Shares, ridge_heads
from fedpriv.models.network import Network
from fedpriv.privacy.dp_sgd import DpSgdSampler
from fedpriv.randomness import Randomness
from fedpriv.settings import plugins
from fedpriv.tasks.supervised import SupervisedTask
from fedpriv.tasks.task import Task

# Larger chunks fall out of the processor's cache, and gain nothing more from batching.
_LARGEST_CHUNK = 64
_MOST_CLIENTS_ON_A_NODE = 500
_WEIGHTS_PER_CHUNK = 750_000
# The keys of `[training]` that only the built-in trainer reads.
TRAINERS_KEYS = ("optimizer", "momentum", "schedule", "warmup_rounds", "augmentation")


@dataclass(frozen=True, kw_only=True)
class Site:
    """What a process that hosts clients knows for the whole run."""

    data: Dataset
    partition: Partition
    task: Task
    training: TrainingSettings
    randomness: Randomness
    device: str = "cpu"
    # The rounds over which clients follow `training.schedule`. 0 where the server applies it.
    scheduled_rounds: int = 0

    @property
    def supervised(self) -> SupervisedTask:
        """The task, for code that needs its model or its loss."""
        if not isinstance(self.task, SupervisedTask):
            raise TypeError(f"This needs a model, and a {type(self.task).__name__} has none.")
        return self.task

    @property
    def network(self) -> Network:
        return self.supervised.network

    @property
    def ridge(self) -> float:
        """The penalty on a personal head. A run that fits any has it filled in."""
        assert self.training.ridge is not None
        return self.training.ridge


@dataclass(frozen=True, kw_only=True)
class Turn:
    """One phase of one round for k clients. Each list has an entry for each client."""

    phase: str
    round: int
    update_size: int
    clients: list[int]
    models: list[Floats]
    # Where a model holds only some rows of a table, which they are. Otherwise the list is empty.
    table_rows: list[Indices]
    configs: list[Mapping[str, Any]]
    # Empty at first. What is put here comes back on the client's next turn.
    states: list[State]
    # Under record-level DP, what each step must go through. Otherwise the list is empty.
    samplers: list[DpSgdSampler]
    # The named arrays that the strategy sent beside each model.
    received: list[State] = field(default_factory=list)


class ClientHalf(ABC):
    """A plugin that is written once, for k clients at a time. One client is the case k = 1.

    It cannot reply by itself: all that it returns passes through the client's randomizer.
    """

    tasks: ClassVar[tuple[TaskKind, ...]] = ("classification",)
    shares: ClassVar[Shares] = "model"
    # For thousands of tiny clients: one node hosts a chunk of them, and one message carries it.
    shares_nodes: ClassVar[bool] = False
    # The keys of `[training]` that it does not read.
    ignores: ClassVar[tuple[str, ...]] = ()
    # Claims depend on this, so states are thrown away unless it is set.
    keeps_state: ClassVar[bool] = False
    # Record-level DP is refused unless the half takes every step through the turn's guards.
    runs_dp_sgd: ClassVar[bool] = False
    takes_one_step: ClassVar[bool] = False
    # How the half trains, for the run's record.
    kernel_note: str = "its own"
    # Where it trains. Only the batched kernel follows `site.device`.
    device: str = "cpu"
    # Whether `updates_on_device` gives what `updates` would.
    leaves_updates_on_device: bool = False
    # Whether `updates` may be called for several turns at once, each on a thread.
    runs_on_threads: bool = False
    # Whether one client is work enough for a turn, so that a few may each have a core.
    fills_a_turn_alone: bool = False
    # Arrays by row, of which a turn reads its clients' rows alone. A cluster sends only those.
    row_arrays: tuple[NDArray[Any], ...] = ()

    def __init__(self, site: Site) -> None:
        self.site = site
        most = _MOST_CLIENTS_ON_A_NODE if self.shares_nodes else _LARGEST_CHUNK
        # The most clients in one turn. It may depend on the model and the data, and nothing else.
        self.chunk_size = min(max(_WEIGHTS_PER_CHUNK // site.task.size, 1), most)

    @classmethod  # noqa: B027
    def check(cls, site: Site) -> None:
        """Raises InputError if it cannot train this model on this data."""

    @classmethod
    def final_rows(cls, rows: Indices) -> Indices:
        """Returns those of k clients' rows, [k, m], on which they fit their last heads."""
        return rows

    @classmethod
    def final_heads(cls, features: Doubles, targets: Doubles, ridge: float) -> Doubles:
        """Returns [k, f, c] heads for [k, m, f] features and [k, m, c] targets."""
        return ridge_heads(features, targets, ridge)

    def warnings(self) -> list[str]:
        if self.device == self.site.device:
            return []
        return [
            f'engine.device = "{self.site.device}" has no effect: only the batched kernel runs '
            f"on a GPU, and this run's is {self.kernel_note}. It trains on the CPU."
        ]

    def work(self, client: int, round: int) -> tuple[Indices, float]:
        """Returns the rows behind an update, and its size over their mean gradient's.

        Only the measures of leakage read it.
        """
        return self.site.partition.rows_of(client), 1.0

    def table_rows(self, client: int) -> Indices:
        """Returns the rows that a client trains, for a strategy that exchanges rows."""
        raise NotImplementedError(f"{type(self).__name__} trains no table.")

    @classmethod
    def step_size(cls, training: TrainingSettings) -> float:
        """Returns the factor between a step's mean gradient and its part of the update."""
        return training.learning_rate

    def updates_on_device(self, turn: Turn) -> Tensor:
        """Leaves the updates on `device`, for the engine to clip and sum them there."""
        raise NotImplementedError(f"{type(self).__name__} trains on the CPU.")

    @abstractmethod
    def updates(self, turn: Turn) -> Floats:
        """Returns [k, update_size]. Row i may depend on no client but `turn.clients[i]`."""


class SgdHalf(ClientHalf):
    """Write `updates`, and call `train` in it.

    It cannot run DP-SGD: nothing bounds one record's part in what a subclass adds to the steps.
    """

    tasks = ("classification", "regression")

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._sgd: Any = plugins.find("client", "local-sgd", key="client")(site)
        self.chunk_size, self.kernel_note = self._sgd.chunk_size, self._sgd.kernel_note
        self.device = self._sgd.device

    def train(self, turn: Turn, corrections: Floats | None = None) -> Floats:
        """Returns [k, d]: each client's change in the weights, trained as `[training]` says.

        `corrections`, [k, d], is added to the gradient in every step.
        """
        if corrections is not None:
            shape = (len(turn.clients), self.site.task.size)
            corrections = np.broadcast_to(corrections, shape).astype(np.float32)
        return self._sgd.train(turn, corrections)

    def steps(self, turn: Turn) -> Floats:
        """Returns [k, 1]: how many steps each client takes. One without rows takes none."""
        counts = [[self._sgd.steps(client, turn.round)] for client in turn.clients]
        return np.array(counts, dtype=np.float32)

    def stacked(self, states: list[State], name: str) -> Floats:
        """Returns [k, d]: the vector of that name in each of `states`, or zeros if it has none."""
        zeros = np.zeros(self.site.task.size, dtype=np.float32)
        return np.stack([state.get(name, zeros) for state in states])

    def work(self, client: int, round: int) -> tuple[Indices, float]:
        return self._sgd.work(client, round)
