"""A run's metrics: a line for each round, with its scores, its price and its diagnostics."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fedpriv.arrays import Floats
from fedpriv.engine import wire
from fedpriv.engine.client_half import Site
from fedpriv.engine.server import Callback, RoundResult, Server
from fedpriv.experiment.schema import Experiment
from fedpriv.privacy.claims import state_claims
from fedpriv.report.figures import guard_warnings
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.scoring import Utility, estimator_for
from fedpriv.watcher import Warnings, Watcher

# A clip norm this many times off the median norm is unlikely to be meant.
_FAR = 100

# Pricing costs as much as a small round, so it does not happen in every round.
_PRICES_PER_RUN = 10


def round_diagnostics(result: RoundResult, *, clips_updates: bool) -> dict[str, Any]:
    norms = result.update_norms[np.isfinite(result.update_norms)]
    found: dict[str, Any] = {
        "updates": len(result.update_norms),
        "non_finite_updates": len(result.update_norms) - len(norms),
    }
    if len(norms):
        quantiles = np.quantile(norms, [0.1, 0.5, 0.9]).tolist()
        found["update_norm"] = dict(zip(("p10", "median", "p90"), quantiles, strict=True))
        if clips_updates and result.clip_norm is not None:
            found["clipped_share"] = float(np.mean(norms > result.clip_norm))
    return found


def overall_diagnostics(metrics: list[dict[str, Any]]) -> dict[str, Any]:
    """Sums up the rounds. Each quantile is the median of the rounds' own."""
    rounds = [line["not_private"] for line in metrics]
    found: dict[str, Any] = {"non_finite_updates": sum(r["non_finite_updates"] for r in rounds)}
    if normed := [r["update_norm"] for r in rounds if "update_norm" in r]:
        found["update_norm"] = {
            name: float(np.median([norms[name] for norms in normed])) for name in normed[0]
        }
    if clipped := [r for r in rounds if "clipped_share" in r]:
        weights = [r["updates"] - r["non_finite_updates"] for r in clipped]
        shares = [r["clipped_share"] for r in clipped]
        found["clipped_share"] = float(np.average(shares, weights=weights))
    return found


def diagnostic_warnings(metrics: list[dict[str, Any]], *, adds_noise: bool) -> list[str]:
    overall = overall_diagnostics(metrics)
    warnings = []
    if lost := overall["non_finite_updates"]:
        warnings.append(
            f"{lost} updates were not finite, and were replaced by zero. Lower "
            "training.learning_rate, or the noise."
        )
    median = overall.get("update_norm", {}).get("median")
    if median and "clipped_share" in overall:
        # An adaptive clip norm is judged by where it spent the run, not by where it began.
        ratio = median / float(np.median([line["clip_norm"] for line in metrics]))
        setting = f"privacy.clip_norm = {metrics[0]['clip_norm']:g}"
        if ratio > _FAR:
            warnings.append(
                f"{setting} is {ratio:,.0f} times below the median update's norm, {median:.3g}, "
                "so the steps are tiny. Raise it, or strategy.server_learning_rate."
            )
        elif ratio < 1 / _FAR and adds_noise:
            warnings.append(
                f"{setting} is {1 / ratio:,.0f} times above the median update's norm, "
                f"{median:.3g}, so the noise is far larger than it need be. Lower it."
            )
    return warnings


class RuleWeights:
    """Each client's mean weight over the rounds that judged it, where 1 is an equal share."""

    def __init__(self) -> None:
        self._rounds: Counter[int] = Counter()
        self._shares: defaultdict[int, float] = defaultdict(float)

    def add(self, clients: list[int], weights: list[float]) -> None:
        self._rounds.update(clients)
        for client, weight in zip(clients, weights, strict=True):
            self._shares[client] += weight * len(clients)

    def snapshot(self) -> list[tuple[int, int, float]]:
        return [(client, rounds, self._shares[client]) for client, rounds in self._rounds.items()]

    def restore(self, snapshot: list[tuple[int, int, float]]) -> None:
        for client, rounds, share in snapshot:
            self._rounds[client], self._shares[client] = rounds, share

    def means(self) -> dict[int, float]:
        return {
            client: self._shares[client] / self._rounds[client] for client in sorted(self._rounds)
        }


def describe_poisoning(experiment: Experiment, rule_weights: RuleWeights) -> dict[str, Any]:
    """Returns the summary's `poisoning` and `rule_weights`, where the run has them."""
    described: dict[str, Any] = {}
    if experiment.poisoning:
        described["poisoning"] = experiment.poisoning.table() | {"clients": experiment.poisoners}
    if means := rule_weights.means():
        described["rule_weights"] = {"clients": list(means), "weights": list(means.values())}
    return described


def round_warnings(experiment: Experiment, server: Server) -> Iterator[str]:
    """Yields a sentence for each way in which rounds came to nothing."""
    if skipped := server.rounds_skipped:
        yield (
            f"{skipped} of the rounds drew fewer clients than privacy.min_cohort = "
            f"{experiment.privacy.min_cohort}, and were skipped."
        )
    if lost := server.sums_lost:
        limit = "privacy.dropout_share" if experiment.plan.secure_sum else "strategy.min_cohort"
        yield (
            f"{lost} of the sums were never unmasked, because fewer clients were left than "
            f"{limit} allows. They were charged, and taught the model nothing."
        )
    charged, planned = server.ledger.spending.events, experiment.plan.noise_multiplier
    if lost and planned and not all(event.noise_multiplier for event in charged):
        yield (
            "One client more or fewer can decide whether a secure sum is lost, which this "
            "run's analysis does not cover, so it has no guarantee. Where sites can fail, "
            'sample all of them and set privacy.adjacency to "zero-out".'
        )
    yield from guard_warnings(server.guard.describe())


class MetricsLog(Callback):
    """Scores and prices the rounds. It keeps what they have yielded, also if one of them raises."""

    def __init__(
        self,
        experiment: Experiment,
        site: Site,
        warnings: Warnings,
        score: Callable[[Floats], Utility],
    ) -> None:
        self._experiment = experiment
        self._score = score
        self._estimate = estimator_for(experiment, site)
        self._scored: tuple[Floats, Utility] | None = None
        self._warnings = warnings
        self.rule_weights = RuleWeights()
        self.lines: list[dict[str, Any]] = []
        # The warnings that the rounds have given.
        self.raised: list[str] = []

    def warn(self, *sentences: str) -> None:
        self.raised = list(dict.fromkeys([*self.raised, *sentences]))
        self._warnings.tell(*sentences)

    def utility(self, weights: Floats) -> Utility:
        """Scores the model, unless that has just been done."""
        if self._scored is None or self._scored[0] is not weights:
            self._scored = weights, self._score(weights)
        return self._scored[1]

    def after_round(self, server: Server, result: RoundResult) -> None:
        experiment, round, is_last = self._experiment, server.round, not server.goes_on()
        every = experiment.evaluation.every
        line: dict[str, Any] = {"round": round}
        if result.is_lost:
            line["lost"] = True
        if result.is_withheld:
            line["withheld"] = True
        if not result.diverged and (is_last or (every and round % every == 0)):
            estimate = None if is_last else self._estimate
            line |= (estimate or self.utility)(server.weights)
        if is_last or round % math.ceil(experiment.top.rounds / _PRICES_PER_RUN) == 0:
            spending = server.ledger.spending
            line["epsilon"] = state_claims(experiment.plan.guarantee, spending, rough=not is_last)[
                0
            ].epsilon
        if result.clip_norm is not None:
            line["clip_norm"] = result.clip_norm
        numbers = dict(result.strategy_metrics)
        self.rule_weights.add(numbers.pop(wire.JUDGED, []), numbers.pop(wire.WEIGHTS, []))
        if kept := {name: value for name, value in numbers.items() if np.isfinite(value).all()}:
            line["strategy"] = kept
        self.warn(*server.strategy.take_raised_warnings())
        diagnostics = round_diagnostics(result, clips_updates=experiment.privacy.unit == "client")
        self.lines.append(line | {"not_private": diagnostics})


class Reporter(Callback):
    """Passes each new line of the log to a watcher, and to the run's folder if one is given."""

    def __init__(self, log: MetricsLog, watcher: Watcher, folder: RunFolder | None = None) -> None:
        self._log, self._watcher, self._folder = log, watcher, folder

    def after_round(self, server: Server, result: RoundResult) -> None:
        if self._folder:
            self._folder.append_metrics(self._log.lines[-1])
        self._watcher.round_ended(self._log.lines[-1])
