"""Canary records and persons in a whole run of DP-SGD, on a model of 22 weights."""

import numpy as np
import pytest

import fedpriv
from fedpriv.attacks.audit.whole_run import least_shift
from fedpriv.privacy import policy
from fedpriv.privacy.dp_sgd import DpSgdSampler
from fedpriv.randomness import Stream
from support import FALSE_ALARM


def whole_run(unit, mode, rounds=12, rows=1600, **privacy):
    """Correct code is refuted with a chance of at most FALSE_ALARM."""
    generator, persons = np.random.default_rng(0), np.arange(rows) // (2 if unit == "person" else 1)
    data = {
        "inputs": generator.normal(size=(rows, 10)).astype(np.float32),
        "labels": generator.integers(0, 2, rows),
        "client_ids": persons % (10 if mode == "distributed" else 2),
        "person_ids": persons,
        "columns": {"label": {"categories": [0, 1]}},
    }
    experiment = {
        "rounds": rounds,
        "data": data,
        "sampling": {"name": "all"},
        "training": {"steps": 1, "batch_size": 60},
        "privacy": {"mode": mode, "unit": unit, "epsilon": 2.0, "randomness": "seeded"} | privacy,
    }
    result = fedpriv.audit(experiment, trials=100, confidence=1 - FALSE_ALARM)
    return result["no_canary_clients_because"] or result["checks"][-1]


def weaken_the_noise(patch):
    normal, discrete = Stream.normal, policy.discrete_gaussian
    patch.setattr(Stream, "normal", lambda self, count: normal(self, count) / 8)
    patch.setattr(policy, "discrete_gaussian", lambda scale, *rest: discrete(scale / 8, *rest))


def draw_everyone(patch):
    drawn = DpSgdSampler._drawn

    def at_rate_one(guard):
        guard._rate = 1.0
        return drawn(guard)

    patch.setattr(DpSgdSampler, "_drawn", at_rate_one)


@pytest.mark.parametrize(
    ("unit", "mode", "faults"),
    [
        ("record", "local", (weaken_the_noise, draw_everyone)),
        ("person", "central", (weaken_the_noise, draw_everyone)),
        # This claim takes no credit for the batches.
        ("person", "distributed", (weaken_the_noise,)),
    ],
)
def test_it_passes_correct_code_and_refutes_broken_noise_and_broken_batches(unit, mode, faults):
    correct = whole_run(unit, mode)
    assert correct["method"] == f"canary {unit}s, approximate"
    assert correct["lower_bound"] < correct["claim"]
    for fault in faults:
        with pytest.MonkeyPatch.context() as patch:
            fault(patch)
            assert whole_run(unit, mode)["exceeds_claim"], fault.__name__


def test_an_audit_of_secure_noise_repeats():
    first, second = (
        whole_run("record", "local", 5, randomness="secure", epsilon=8.0) for _ in "ab"
    )
    assert first == second
    assert first["lower_bound"] > 0


def test_too_few_units_get_a_reason_and_no_bound():
    assert whole_run("person", "local", rows=30) == "the run has under 20 persons"


@pytest.mark.parametrize("dimension", [2, 5, 50])
def test_unused_canaries_stay_within_the_margin_in_any_dimension(dimension):
    """At most 1% may pass it. Were it 1%, 160 of 10,000 would come once in 10^7 seeds."""
    directions = np.random.default_rng(0).normal(size=(10_000, 10, dimension))
    scores = np.sqrt(dimension) * directions[..., 0] / np.linalg.norm(directions, axis=2)
    assert sum(least_shift(some, 0.01) > 0 for some in scores) < 160
