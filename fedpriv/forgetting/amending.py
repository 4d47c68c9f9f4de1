"""The three modes that start from the run's model: covered, estimate and verified."""

import itertools
import time
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from safetensors import torch as safetensors_torch

from fedpriv.arrays import Doubles
from fedpriv.experiment.overrides import apply_overrides
from fedpriv.forgetting import newton
from fedpriv.forgetting.conditions import encodes_as_stored, linear_part
from fedpriv.forgetting.convex import ConvexLoss
from fedpriv.forgetting.outcome import Outcome
from fedpriv.forgetting.request import Request
from fedpriv.models.network import flat_weights
from fedpriv.privacy.calibration import calibrate
from fedpriv.privacy.claims import Terms
from fedpriv.privacy.curves import gaussian_epsilon
from fedpriv.randomness import Randomness
from fedpriv.report.numbers import claim_text, counted, simulated_mark
from fedpriv.runs.result import Run
from fedpriv.runs.scorers import scorer_for
from fedpriv.runs.stored_model import model_bytes
from fedpriv.runs.summary import describe_setup

USUAL_EPSILON, USUAL_DELTA = 1.0, 1e-5
_BYTES = 8
_NO_NOISE: dict[str, Any] = {
    "mode": "none",
    "randomizer": "gaussian",
    "clip_norm": None,
    "clipping": "fixed",
    "noise_multiplier": 0.0,
    "accounted_as": None,
    "max_participations": None,
    "randomness": "secure",
    "simulated_because": [],
}
_NOT_PRIVATE = (
    "The gradients and the Hessian of this step had no noise, and lie outside the run's DP budget. "
    "So this folder has no DP guarantee for any client."
)
_SHARED = ("title", "mechanism", "strategy", "weighting", "data", "model", "versions", "utility")


class NotVerifiedError(Exception):
    """The bound stayed above the tolerance. The message is a clause."""


@dataclass(frozen=True, kw_only=True)
class Amended:
    """A model, and the parts of a run that describe it."""

    outcome: Outcome
    terms: Terms
    model: bytes
    run: Run


def covered(request: Request) -> Amended:
    started, origin, claim = time.perf_counter(), request.origin, request.origin.claims[0]
    assert claim.epsilon is not None
    compared_with = "a run without the client"
    if claim.adjacency == "zero-out":
        compared_with = "a run in which the client sent zeros"
    statements = [
        f"Client {request.client} was already covered, so the model is unchanged. By client-level "
        f"DP under {claim.adjacency}, it is within {claim_text(asdict(claim))} of "
        f"{compared_with}. That is for whoever sees the models, not for the server."
    ]
    if origin.forgotten:
        statements.append(
            "That figure is for one client. For several that were covered, the epsilons add up."
        )
    guarantee = {
        "epsilon": claim.epsilon,
        "delta": claim.delta,
        "compared_with": compared_with,
    }
    kept = (*_SHARED, "engine", "deployment", "poisoning", "warnings")
    summary = {key: origin.summary[key] for key in kept if key in origin.summary}
    content = apply_overrides(origin.run._experiment, request.changes)
    summary["cost"] = _cost(started, updates=0, up=0, down=0)
    return Amended(
        outcome=Outcome(
            request=request, mode="covered", guarantee=guarantee, statements=statements
        ),
        terms=origin.ledger.terms,
        model=origin.model,
        run=Run(summary, [], content, lambda: origin.run.model, origin.run._preprocessing),
    )


def estimated(request: Request) -> Amended:
    step = _Step(request)
    statements = [
        f"This is an estimate, with no certificate: one Newton step against client "
        f"{request.client}'s gradient, with the test rows as the surrogate set. It assumes that "
        "the run reached the optimum, which local steps and noise prevent.",
        _NOT_PRIVATE,
    ]
    if not encodes_as_stored(request, request.site):
        statements.append("The preprocessing is still the one fitted with the client's rows.")
    outcome = Outcome(request=request, mode="estimate", guarantee=None, statements=statements)
    return step.amended(outcome, step.start(), [])


def verified(request: Request) -> Amended:
    step, options = _Step(request), request.options
    epsilon, delta = options.epsilon or USUAL_EPSILON, options.delta or USUAL_DELTA
    noise_std = options.tolerance * calibrate(lambda z: gaussian_epsilon(delta, 1 / z), epsilon)
    rounds = newton.descent(step.start(), step.remaining.gradient, step.surrogate)
    bounds = []
    for reached, bound in itertools.islice(rounds, options.max_rounds):
        weights = reached
        bounds.append(bound)
        if bound <= options.tolerance:
            break
    else:
        raise NotVerifiedError(
            f"after {counted(options.max_rounds, 'round')} the distance from the optimum could "
            f"still be {min(bounds):.3g}, and the tolerance is {options.tolerance:g}"
        )
    # Noise that followed the seed could be removed, and the certificate would be empty.
    noise = Randomness(0, secure=True).secret("certificate").fine_normal(len(weights))
    guarantee = {
        "epsilon": epsilon,
        "delta": delta,
        "compared_with": "the remaining clients' optimum under the same noise",
        "tolerance": options.tolerance,
        "noise_std": noise_std,
        "strong_convexity": step.remaining.ridge,
    }
    mark = simulated_mark(asdict(request.origin.claims[0]))
    statements = [
        f"The removal of client {request.client} is certified. The remaining clients' gradients "
        f"showed the weights to be within {options.tolerance:g} of the optimum of their pooled "
        f"loss, and secret noise of deviation {noise_std:.4g} was added. So the model is within "
        f"epsilon {epsilon:g}{mark} at delta {delta:g} of that optimum with the same noise. The "
        "certificate covers the model, not the rest of this folder.",
        _NOT_PRIVATE,
    ]
    outcome = Outcome(request=request, mode="verified", guarantee=guarantee, statements=statements)
    return step.amended(outcome, weights + noise_std * noise, bounds)


class _Step:
    """The losses of a run whose model is linear in its trained weights."""

    def __init__(self, request: Request) -> None:
        self._started, self._request = time.perf_counter(), request
        site, data = request.origin.site, request.origin.site.data
        linear = linear_part(site)
        assert linear is not None
        self._everyone = ConvexLoss(
            features=linear[1],
            labels=data.labels,
            rows=site.partition.rows,
            outputs=data.classes,
            ridge=site.training.weight_decay,
            has_bias=linear[0].bias is not None,
            class_weights=site.network.loss.class_weights,
        )
        self._leaving = self._everyone.on(site.partition.rows_of(request.client))
        self.surrogate = self._everyone.on(data.test_rows)
        self.remaining = replace(
            self._everyone.on(site.partition.rows[site.partition.owners != request.client]),
            class_weights=request.site.network.loss.class_weights,
        )

    def start(self) -> Doubles:
        """Returns the estimate, or the run's own weights if the client has gone."""
        origin = self._request.origin
        module = origin.site.network.module()
        module.load_state_dict(safetensors_torch.load(origin.model))
        weights, rows = flat_weights(module).numpy().astype(np.float64), len(self._everyone.rows)
        if self._request.options.client_gone:
            return weights
        return newton.estimate(weights, leaving=self._leaving, surrogate=self.surrogate, rows=rows)

    def amended(self, outcome: Outcome, weights: Doubles, bounds: list[float]) -> Amended:
        request, origin = self._request, self._request.origin
        scored = request if encodes_as_stored(request, request.site) else origin
        site, released, size = scored.site, weights.astype(np.float32), len(weights)
        answers = len(bounds) * int(np.sum(request.site.partition.sizes > 0))
        leaving = int(not request.options.client_gone)
        hessian = leaving * size * (size + 1) // 2 if size <= newton.MOST_DENSE else 0
        messages = leaving + answers
        summary = describe_setup(scored.experiment, site) | {
            "utility": scorer_for(scored.experiment, site)(released),
            "mechanism": _NO_NOISE,
            "weighting": "rows",
            "engine": {"backend": "local", "kernel": "Newton steps"},
            "cost": _cost(self._started, messages, messages * size + hessian, messages * size),
        }
        if poisoners := request.experiment.poisoners:
            summary["poisoning"] = origin.summary["poisoning"] | {"clients": poisoners}
        metrics = [
            {"round": round, "not_private": {"distance_bound": bound}}
            for round, bound in enumerate(bounds, start=1)
        ]
        module, content = site.network.module(released), request.experiment.content()
        return Amended(
            outcome=outcome,
            terms=Terms(mode="none", unit=origin.ledger.terms.unit),
            model=model_bytes(module),
            run=Run(summary, metrics, content, lambda: module, origin.run._preprocessing),
        )


def _cost(started: float, updates: int, up: int, down: int) -> dict[str, Any]:
    """`up` and `down` count numbers."""
    seconds = time.perf_counter() - started
    traffic = {"client_updates": updates, "bytes_up": _BYTES * up, "bytes_down": _BYTES * down}
    return {"seconds": seconds, "training_seconds": seconds, **traffic}
