"""Our strategies inside an ordinary ServerApp, with their sampling, noise and ledger."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, BinaryIO, NoReturn

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy
from pydantic import Field

from fedpriv.crypto.signing_keys import read_private_key
from fedpriv.engine.cohort_grid import CohortGrid, ServerRules
from fedpriv.engine.guarded_round import play_guarded
from fedpriv.engine.strategy import Facts
from fedpriv.engine.summing_grid import SummingGrid
from fedpriv.errors import InputError, RunError
from fedpriv.experiment.sections import DEFAULT_STRATEGY
from fedpriv.experiment.tables import TrainingSettings
from fedpriv.flower.layout import Layout
from fedpriv.flower.server_settings import read_server_settings
from fedpriv.flower.stock_nodes import StockNodes, await_nodes
from fedpriv.guard.admission import Rulebook
from fedpriv.guard.loop import Guard
from fedpriv.paths import user_path
from fedpriv.privacy.claims import state_claims
from fedpriv.privacy.ledger import Ledger
from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.privacy.signatures import Signer
from fedpriv.privacy.warnings import plan_warnings
from fedpriv.report.guarding import ending_sentence, guard_warnings
from fedpriv.settings.base import Count, Settings
from fedpriv.settings.validation import plain, show, validate
from fedpriv.watcher import Warnings

_Evaluate = Callable[[int, ArrayRecord], MetricRecord | None]

_LOG = logging.getLogger("flwr")


class _Options(Settings):
    num_nodes: Count
    ledger: Annotated[str, Field(min_length=1)] | None = None


class PrivateStrategy(Strategy):
    """Runs a strategy of ours on stock ClientApps, which reply with their full weights.

    `strategy`, `privacy`, `sampling` and `guard` are an experiment's tables; a strategy may be a
    bare name or class. `num_nodes` is the federation's public size, and `ledger` a new file. With
    a `seed` the noise repeats, and whoever knows it can remove the noise. `key` is the file of a
    private key that signs the ledger.
    """

    def __init__(
        self,
        strategy: str | type | Mapping[str, Any] = DEFAULT_STRATEGY,
        *,
        num_nodes: int,
        privacy: Mapping[str, Any],
        sampling: Mapping[str, Any] | None = None,
        guard: Mapping[str, Any] | None = None,
        ledger: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        key: str | os.PathLike[str] | None = None,
    ) -> None:
        self._options = validate(_Options, plain({"num_nodes": num_nodes, "ledger": ledger}))
        self._settings = read_server_settings(strategy, privacy, sampling, guard, seed)
        if key is not None and ledger is None:
            raise InputError("A key signs the ledger's file, and there is none. Give `ledger` too.")
        self._key = None if key is None else read_private_key(key)
        self._ledger: Ledger | None = None
        self._plan: PrivacyPlan | None = None
        self._guard: Guard | None = None

    @property
    def guard(self) -> dict[str, Any]:
        """What the rules did, as in a run's summary. It is empty until `start` is called."""
        return self._guard.describe() if self._guard else {}

    @property
    def claims(self) -> list[dict[str, Any]]:
        """One for each observer, as in a run's summary. It is empty until `start` is called."""
        if not (self._plan and self._ledger):
            return []
        return [asdict(claim) for claim in state_claims(self._plan.terms, self._ledger.spending)]

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: _Evaluate | None = None,
    ) -> Result:
        """Like Flower's, but no client is asked to evaluate, and clients' metrics are dropped.

        If a guard rule stops the run it returns the last model, and if one aborts it, it raises.
        """
        if self._ledger:
            raise InputError(
                "This strategy has spent its budget on an earlier start, and its claims cover that "
                "alone. Give one start all the rounds."
            )
        if not (
            isinstance(initial_arrays, ArrayRecord) and (layout := Layout(initial_arrays)).size
        ):
            raise InputError("initial_arrays holds no real weights. Give the model's ArrayRecord.")
        settings, nodes = self._settings, self._options.num_nodes
        plan = settings.plan(nodes, num_rounds)
        book = settings.rulebook(plan)
        inner = StockNodes(
            grid,
            await_nodes(grid, nodes, timeout),
            layout,
            plan=plan,
            randomizer=settings.randomizer,
            config=train_config or ConfigRecord(),
            timeout=timeout,
        )
        with self._new_ledger(book) as ledger:
            kind = CohortGrid if plan.protocol.reads_each_update else SummingGrid
            cohorts = kind(inner, self._rules(book, ledger, layout))
            self._guard = cohorts.guard
            result = self._play(plan, ledger, cohorts, layout, evaluate_fn or (lambda *_: None))
        self.summary()
        return result

    def summary(self) -> None:
        for claim in self.claims:
            _LOG.info("Privacy: %s", claim)

    def configure_train(self, *_: Any, **__: Any) -> Iterable[Message]:
        _refuse_a_single_step()

    def aggregate_train(self, *_: Any, **__: Any) -> tuple[None, None]:
        _refuse_a_single_step()

    def configure_evaluate(self, *_: Any, **__: Any) -> Iterable[Message]:
        return []

    def aggregate_evaluate(self, *_: Any, **__: Any) -> None:
        return None

    def _rules(self, book: Rulebook, ledger: Ledger, layout: Layout) -> ServerRules:
        settings, nodes = self._settings, self._options.num_nodes
        return ServerRules(
            plan=book.plan,
            rulebook=book,
            sampler=settings.sampling.plugin,
            randomizer=settings.randomizer,
            randomness=settings.randomness,
            ledger=ledger,
            sizes=np.ones(nodes, dtype=np.int64),
            pairwise_masks=False,
            phases=settings.strategy.plugin.phases,
            update_size=layout.size,
            opening_size=0,
            clients_per_node=1,
            helper=nodes,
        )

    def _play(
        self,
        plan: PrivacyPlan,
        ledger: Ledger,
        cohorts: CohortGrid,
        layout: Layout,
        evaluate: _Evaluate,
    ) -> Result:
        facts = Facts(
            plan=plan,
            shapes=layout.shapes,
            learning_rate=TrainingSettings().learning_rate,
            randomness=self._settings.randomness.detached("strategy"),
        )
        strategy = self._settings.strategy.plugin.started(facts)
        weights, result, warnings = layout.first(), Result(), Warnings(_LOG.name)
        warnings.tell(*plan_warnings(plan), *strategy.warnings())
        guard, round = cohorts.guard, 0
        while True:
            warnings.tell(*strategy.take_raised_warnings())
            result.arrays = layout.record(weights)
            if (scores := evaluate(round, result.arrays)) is not None:
                result.evaluate_metrics_serverapp[round] = scores
            if not guard.allows(round + 1):
                break
            round += 1
            played = play_guarded(round, strategy.play_round, weights, strategy, cohorts)
            weights = weights if played.weights is None else played.weights
            if played.metrics:
                result.train_metrics_clientapp[round] = MetricRecord(played.metrics)
        ledger.finish(
            round, status=guard.status, model_sha256=hashlib.sha256(weights.data).hexdigest()
        )
        ledger.seal({})
        if guard.is_aborted:
            raise RunError(ending_sentence(self.guard["ending"]))
        warnings.tell(*guard_warnings(self.guard))
        return result

    @contextmanager
    def _new_ledger(self, book: Rulebook) -> Iterator[Ledger]:
        plan = book.plan
        with ExitStack() as resources:
            file, signer = None, None
            if self._options.ledger:
                signer = Signer(path := user_path(self._options.ledger), self._key)
                file = resources.enter_context(_new_file(path, signer))
            ledger = Ledger(self._settings.randomness.secret("run id").read(16).hex(), file, signer)
            ledger.admit(plan.terms, {"experiment": self._settings.content(plan)}, book.tables())
            self._plan, self._ledger = plan, ledger
            yield ledger


def _new_file(path: Path, signer: Signer) -> BinaryIO:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("xb")
        # Signatures that outlived their ledger are of no use.
        signer.path.unlink(missing_ok=True)
        return file
    except OSError as error:
        raise InputError(
            f"ledger = {show(str(path))} cannot be created: {error.strerror}. Give the path of "
            "a new file; a ledger is never overwritten."
        ) from None


def _refuse_a_single_step() -> NoReturn:
    raise RunError(
        "PrivateStrategy samples, adds the noise and charges the ledger in `start`, so it cannot "
        "be wrapped in another strategy or driven step by step. Call its `start`."
    )
