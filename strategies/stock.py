"""Flower's own strategies in an experiment. Their code aggregates; ours does the rest.

One that needs only the mean gets it as a single reply, after any central noise, so all that it
does and keeps is post-processing.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp import strategy as stock
from pydantic import Field, model_validator

from fedpriv.arrays import Floats, State
from fedpriv.engine import wire
from fedpriv.engine.strategy import Strategy, received_mean, received_updates
from fedpriv.errors import InputError
from fedpriv.privacy.facts import RunFacts
from fedpriv.settings import plugins
from fedpriv.settings.base import Count, Decay, NonNegative, Positive

_DECIDED_ELSEWHERE = {
    "fraction_train": "the claim rests on how the cohort is drawn. Set sampling.rate",
    "min_train_nodes": "the claim rests on how the cohort is drawn. Set sampling.clients_per_round",
    "min_available_nodes": "all clients are there from the start. Remove it",
    "fraction_evaluate": "clients' scores would leave them without noise. Set evaluation.every",
    "min_evaluate_nodes": "clients' scores would leave them without noise. Remove it",
    "weighted_by_key": "a client's own weight could raise its influence. Remove it",
    "eta_l": "Flower only prints it. Set training.learning_rate",
}
# The attributes in which Flower's strategies keep arrays from round to round.
_BY_NAME, _IN_ORDER = ("m_t", "v_t"), ("momentum_vector",)

_OWN_LOOP = "To run it as it is, with no guarantee from us, use fedpriv.simulate."
_TREES = f"combines XGBoost's trees, and an experiment trains a PyTorch module. {_OWN_LOOP}"
_REASONS = {
    "QFedAvg": "weighs each update by its client's training loss, which would leave the client "
    f"without noise. {_OWN_LOOP}",
    "FedXgbBagging": _TREES,
    "FedXgbCyclic": _TREES,
    **{
        name: "draws noise from NumPy's global generator and adds it after the inner strategy, "
        'where no ledger sees it. Name the inner strategy, such as "flower-fedavg", and set '
        'privacy.mode = "central".'
        for name in stock.__all__
        if name.startswith("DifferentialPrivacy")
    },
}


class Stock(Strategy):
    """Makes Flower's object anew in each round, so that all of its state is in the checkpoint."""

    original: ClassVar[type[stock.FedAvg]]

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_is_decided_elsewhere(cls, table: dict[str, Any]) -> dict[str, Any]:
        for key in sorted(table.keys() & _DECIDED_ELSEWHERE.keys()):
            raise InputError(f"strategy.{key} cannot be used: {_DECIDED_ELSEWHERE[key]}.")
        return table

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        with _quiet():
            self._configured(server_round, wire.unpack(arrays), config)
        return self.instructions(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if self.reads_each_update():
            _, updates, _ = received_updates(replies)
        else:
            updates = received_mean(replies)[None]
        weights = self._aggregated(server_round, self.sent, updates, self.state)
        if weights is None:
            self.report_no_quorum(
                f"Some rounds were skipped, because too few clients replied for "
                f"{self.original.__name__}. Sample more clients."
            )
        return (None if weights is None else wire.pack(weights)), None

    def _options(self) -> dict[str, Any]:
        return self.model_dump(exclude={"malicious"})

    def _configured(self, server_round: int, start: Floats, config: ConfigRecord) -> stock.FedAvg:
        """With a fraction of 0 it notes the model and fills the config, but asks no Grid."""
        made = self.original(fraction_train=0.0, **self._options())
        no_grid: Any = None
        made.configure_train(server_round, wire.pack(start.astype(np.float64)), config, no_grid)
        return made

    def _aggregated(
        self, server_round: int, start: Floats, updates: Floats, state: State
    ) -> Floats | None:
        # In float32, adding the start and taking it away again would round small updates off.
        replies = [_stock_reply(start.astype(np.float64) + update) for update in updates]
        with _quiet(), wire.cheap_collections():
            made = self._configured(server_round, start, ConfigRecord())
            for name, kept in state.items():
                setattr(made, name, {wire.FLAT: kept} if name in _BY_NAME else [kept])
            arrays, _ = made.aggregate_train(server_round, replies)
        for name in (*_BY_NAME, *_IN_ORDER):
            if held := getattr(made, name, None):
                state[name] = held[wire.FLAT if name in _BY_NAME else 0]
        return None if arrays is None else wire.unpack(arrays).astype(np.float32)


class RobustStock(Stock):
    # Measured: how many times over the updates are held, since Flower's code works in doubles.
    copies: ClassVar[int] = 8

    def bytes_held(self, count: int, size: int) -> int:
        return self.copies * 4 * count * size

    def reads_each_update(self) -> bool:
        return True

    def check(self, facts: RunFacts) -> None:
        facts.require_honest_majority(self._allowed_for)

    def preview(self, updates: Floats) -> Floats:
        combined = self._aggregated(1, np.zeros_like(updates[0]), updates, {})
        return updates.mean(axis=0) if combined is None else combined

    @property
    def _allowed_for(self) -> int:
        return self.malicious or 0


class SelectingStock(RobustStock):
    num_malicious_nodes: Annotated[int, Field(ge=0, le=10**7)] | None = None
    """By default `malicious`."""

    def _options(self) -> dict[str, Any]:
        return super()._options() | {"num_malicious_nodes": self._allowed_for}

    @property
    def _allowed_for(self) -> int:
        given = self.num_malicious_nodes
        return super()._allowed_for if given is None else given

    def _require_cohort(self, least: int, reason: str, facts: RunFacts) -> None:
        if facts.cohort_size < least:
            raise InputError(
                f"{self.original.__name__} needs {least} clients in a round for {reason}, and a "
                f"round has {facts.cohort_size:g}. Lower that setting, or sample more clients."
            )


def _stock_reply(weights: Any) -> Message:
    content = RecordDict(
        {wire.ARRAYS: wire.pack(weights), wire.METRICS: MetricRecord({wire.ROWS: 1})}
    )
    return wire.unasked_reply(content)


@contextmanager
def _quiet() -> Iterator[None]:
    """Flower would log, in every round, counts that are not the cohort's."""
    logger = logging.getLogger("flwr")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


class FedAvg(Stock):
    """Flower's FedAvg."""

    original = stock.FedAvg


class FedAvgM(Stock):
    """Flower's FedAvgM: momentum on the server."""

    original = stock.FedAvgM

    server_learning_rate: Positive = 1.0
    """A factor on the step."""
    server_momentum: Decay = 0.0
    """The share of the last step that is kept."""


class FedProx(Stock):
    """Flower's FedProx: clients are pulled towards the server's model."""

    original = stock.FedProx

    proximal_mu: NonNegative = 0.0
    """The strength of the pull."""


class FedAdagrad(Stock):
    """Flower's FedAdagrad."""

    original = stock.FedAdagrad

    eta: Positive = 0.1
    """The server's learning rate."""
    tau: Positive = 1e-3
    """Added to the root of the second moment."""


class FedAdam(Stock):
    """Flower's FedAdam, which corrects the bias of its moments."""

    original: ClassVar[type[stock.FedAvg]] = stock.FedAdam

    eta: Positive = 0.1
    """The server's learning rate."""
    beta_1: Decay = 0.9
    """The decay of the first moment."""
    beta_2: Decay = 0.99
    """The decay of the second moment."""
    tau: Positive = 1e-3
    """Added to the root of the second moment."""


class FedYogi(FedAdam):
    """Flower's FedYogi."""

    original = stock.FedYogi

    eta: Positive = 0.01


class FedMedian(RobustStock):
    """Flower's FedMedian. It reads each update."""

    original = stock.FedMedian


class FedTrimmedAvg(RobustStock):
    """Flower's FedTrimmedAvg. It reads each update."""

    original = stock.FedTrimmedAvg

    beta: Annotated[float, Field(ge=0, lt=0.5)] = 0.2
    """The share that is cut from each end."""


class Krum(SelectingStock):
    """Flower's Krum. It reads each update."""

    original = stock.Krum


class MultiKrum(SelectingStock):
    """Flower's MultiKrum. It reads each update."""

    original = stock.MultiKrum

    num_nodes_to_select: Count = 1
    """How many of the best updates are averaged."""

    def check(self, facts: RunFacts) -> None:
        super().check(facts)
        count = self.num_nodes_to_select
        self._require_cohort(count, f"strategy.num_nodes_to_select = {count}", facts)


class Bulyan(SelectingStock):
    """Flower's Bulyan. It reads each update."""

    original = stock.Bulyan
    copies = 12

    def check(self, facts: RunFacts) -> None:
        count = self._allowed_for
        self._require_cohort(4 * count + 3, f"strategy.num_malicious_nodes = {count}", facts)


def stock_entry_point(given: Any) -> str | None:
    """Takes a class or its name. Returns None if it is not a strategy of Flower's kind.

    Raises InputError for one that is, but that cannot run in an experiment.
    """
    kind = _stock_class(given) if isinstance(given, str) else given
    if not isinstance(kind, type) or issubclass(kind, plugins.interface("strategy")):
        return None
    name = kind.__name__
    if hasattr(kind, "configure_fit"):
        raise InputError(
            f"The strategy {name} has Flower's legacy interface. Name one from "
            f'flwr.serverapp.strategy, such as "flower-fedavg". {_OWN_LOOP}'
        )
    if not issubclass(kind, stock.Strategy):
        return None
    if getattr(stock, name, None) is not kind or kind is stock.Strategy:
        raise InputError(
            f"The strategy {name} is not one of Flower's own, so what it reads of the updates and "
            "what it keeps are unknown. Make it a subclass of fedpriv.plugins.Strategy, which "
            f"declares both. {_OWN_LOOP}"
        )
    if name in _REASONS:
        raise InputError(f"Flower's strategy {name} cannot be used: it {_REASONS[name]}")
    return f"flower-{name.lower()}"


def _stock_class(name: str) -> Any:
    for known in stock.__all__:
        if name in (known, f"flower-{known.lower()}"):
            return getattr(stock, known)
    return None
