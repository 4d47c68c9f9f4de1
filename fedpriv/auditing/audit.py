"""Sets lower bounds on epsilon beside an experiment's claim. It can refute, and never certify."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from fedpriv.arrays import Doubles, Flags
from fedpriv.auditing import bounds, in_training
from fedpriv.auditing.bench import Bench
from fedpriv.auditing.neighbours.neighbour import Loader
from fedpriv.auditing.neighbours.trials import neighbour_test
from fedpriv.auditing.noise_bench import NoiseBench
from fedpriv.auditing.observers import observer_words, readings
from fedpriv.engine.client_half import Site
from fedpriv.errors import InputError
from fedpriv.experiment.reading import Source
from fedpriv.experiment.schema import Experiment, load_experiment
from fedpriv.models.repeatable import single_thread
from fedpriv.privacy.accountant import Accountant
from fedpriv.privacy.claims import privacy_curve, state_claims
from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.privacy.settings import USUAL_DELTA
from fedpriv.runs.preparation import prepare_site
from fedpriv.settings.base import Settings
from fedpriv.settings.validation import plain, validate
from fedpriv.watcher import Watcher

FORMAT = 1
_USUAL_TRIALS, _TRIALS_WHERE_SLOW = 30_000, 3_000
_MOST_IN_ONE_RUN = 10_000
_SHARES_GUESSED = (0.01, 0.03, 0.1, 0.3)
# A clip of each coordinate alone would pass a canary that lies along one axis.
_WIDTH = 8


class _Options(Settings):
    trials: Annotated[int, Field(ge=100, le=500_000)] | None = None
    confidence: Annotated[float, Field(ge=0.5, le=1 - 1e-9)]


@dataclass(frozen=True, kw_only=True)
class _Check:
    subject: str
    method: str
    canaries: int
    lower_bound: float
    claim: float

    def entry(self) -> dict[str, Any]:
        return asdict(self) | {"exceeds_claim": self.lower_bound > self.claim}


def audit(
    experiment: Source = "quickstart",
    *,
    overrides: Mapping[str, Any] | None = None,
    trials: int | None = None,
    confidence: float = 0.99,
) -> dict[str, Any]:
    """Returns the claims, the `checks` with their lower bounds, and the `neighbours` tried.

    `refuted` is true if a bound is too high, or one unit moved what it may not. `trials` is the
    number on each side. Raises InputError if the experiment claims nothing.
    """
    load = partial(load_experiment, experiment, overrides)
    return audit_experiment(load, trials, confidence, Watcher())


def audit_experiment(
    load: Loader, trials: int | None, confidence: float, watcher: Watcher
) -> dict[str, Any]:
    """It loads the experiment anew for each neighbour, since a default can follow the data."""
    experiment = load()
    result = canary_audit(experiment, trials, confidence, watcher)
    with single_thread():
        neighbours = neighbour_test(experiment, load, watcher)
    refuted = result["refuted"] or any(entry["faults"] for entry in neighbours)
    return result | {"neighbours": neighbours, "refuted": refuted}


def canary_audit(
    experiment: Experiment, trials: int | None, confidence: float, watcher: Watcher
) -> dict[str, Any]:
    options = validate(_Options, plain({"trials": trials, "confidence": confidence}))
    plan = experiment.plan
    if not plan.noise_multiplier:
        raise InputError(
            "The experiment adds no noise, so it has no epsilon to test. Set privacy.mode and "
            "privacy.epsilon, with a strategy whose clients send something."
        )
    with single_thread():
        site = prepare_site(experiment)
        benches = dict(_benches(experiment))
        skipped = in_training.obstacle(experiment, site)
        each = len(readings(plan)) * (4 if plan.protocol.law == "gaussian" else 2)
        methods = each * len(benches) + (not skipped)
        tail, checks = (1 - options.confidence) / methods, []
        count = options.trials or (_TRIALS_WHERE_SLOW if _is_slow(plan) else _USUAL_TRIALS)
        for subject, bench in benches.items():
            watcher.stage_began(f"Trials of {subject}", 1)
            scores, is_in = bench.trials(2 * count)
            for reading, some in zip(readings(plan), scores, strict=True):
                checks += _bench_checks(subject + reading, bench, some, is_in, tail)
            watcher.round_ended({"round": 1})
        if not skipped:
            checks.append(_training_check(experiment, site, tail, watcher))
    entries = [check.entry() for check in checks]
    return {
        "format": FORMAT,
        "privacy": [asdict(claim) for claim in state_claims(plan.terms, plan.forecast())],
        "mode": plan.terms.mode,
        "exact_noise": plan.noise_is_exact,
        "observer": observer_words(plan),
        "unit": plan.terms.unit,
        "adjacency": plan.terms.adjacency,
        "delta": plan.terms.delta,
        "confidence": options.confidence,
        "checks": entries,
        "no_canary_clients_because": skipped,
        "refuted": any(entry["exceeds_claim"] for entry in entries),
    }


def _is_slow(plan: PrivacyPlan) -> bool:
    two_servers = plan.protocol.has_two_servers
    return two_servers or plan.terms.mode == "correlated" or plan.protocol.law == "gumbel"


def _benches(experiment: Experiment) -> Iterator[tuple[str, Bench | NoiseBench]]:
    plan = experiment.plan
    subject = "one step" if plan.protocol.records else "one exchange"
    if plan.terms.clients_per_person > 1:
        subject += " at one client"
    yield subject, Bench(experiment, plan, _WIDTH)
    if plan.protocol.correlation:
        yield "the noise of all rounds", NoiseBench(plan, experiment.top.seed)
    if plan.protocol.law == "laplace":
        # Laplace noise hides a canary least when it lies along one axis.
        yield f"{subject}, along an axis", Bench(experiment, plan, 1)
    if plan.opening:
        yield "the private start", Bench(experiment, plan.opening, _WIDTH)


def _bench_checks(
    subject: str, bench: Bench | NoiseBench, scores: Doubles, is_in: Flags, tail: float
) -> list[_Check]:
    terms, release = bench.plan.terms, bench.release
    assert terms.adjacency is not None and terms.delta is not None
    delta, claim = terms.delta, terms.epsilon_of(Accountant({release: 1}, terms.adjacency))
    inside, outside = scores[is_in], scores[~is_in]
    # All thresholds and numbers of guesses are fixed beforehand, and share the chance of error.
    deviation = release.noise_multiplier / (2 if terms.adjacency == "replace" else 1)
    thresholds = [0.5, 0.9, *(deviation * np.arange(1, 9) / 2)]
    errors = [bounds.error_rates(inside, outside, t, tail / len(thresholds)) for t in thresholds]
    once = min(len(scores), _MOST_IN_ONE_RUN)
    guessed = [
        (once, guesses, bounds.right_guesses(scores[:once], is_in[:once], guesses))
        for guesses in (2 * math.ceil(share * once / 2) for share in _SHARES_GUESSED)
    ]
    each = tail / len(guessed)
    found = {
        "repeated trials": (len(scores), max(bounds.plain_bound(*e, delta) for e in errors)),
        "one run": (once, max(bounds.one_run_bound(*tally, delta, each) for tally in guessed)),
    }
    if bench.plan.protocol.law == "gaussian":
        mu = bounds.gaussian_shift(*bounds.error_rates(inside, outside, 0.5, tail))
        found["repeated trials, Gaussian"] = len(scores), bounds.epsilon_of_shift(mu, delta)
        mu = max(bounds.one_run_shift(*tally, each) for tally in guessed)
        found["one run, Gaussian"] = once, bounds.epsilon_of_shift(mu, delta)
    return [
        _Check(subject=subject, method=method, canaries=count, lower_bound=bound, claim=claim)
        for method, (count, bound) in sorted(found.items(), reverse=True)
    ]


def _training_check(experiment: Experiment, site: Site, tail: float, watcher: Watcher) -> _Check:
    scores, spending = in_training.canary_scores(experiment, site, watcher)
    # The method gets a delta to report at, also where the claim's is 0.
    terms = replace(experiment.plan.terms, delta=experiment.plan.terms.delta or USUAL_DELTA)
    curve = privacy_curve(terms, spending)
    assert curve is not None and terms.delta is not None
    mu = in_training.least_shift(scores, tail)
    # The opposite canary would score as far below 0.
    mu *= 2 if terms.adjacency == "replace" else 1
    return _Check(
        subject="the whole run",
        method=f"canary {terms.unit}s, approximate",
        canaries=len(scores),
        lower_bound=bounds.epsilon_of_shift(mu, terms.delta),
        claim=terms.epsilon_of(curve),
    )
