"""The Johnson-Lindenstrauss classifier, and the exponential mechanism under it."""

import math

import numpy as np
import pytest
from scipy import special, stats

import fedpriv
from fedpriv import InputError
from fedpriv.clients.randomizers import Exponential
from fedpriv.engine import wire
from fedpriv.experiment.schema import load_experiment
from fedpriv.randomness import Stream
from support import FALSE_ALARM, played, uploads_in

JL = {
    "rounds": 1,
    "data": {"name": "synthetic-margin"},
    "model": {"rank": 1},
    "privacy": {"mode": "central", "epsilon": 1.0, "randomizer": "exponential"},
    "strategy": {"name": "jl-classifier"},
}


@pytest.mark.parametrize("dimensions", [50, 500])
def test_it_classifies_at_a_pure_epsilon_of_1_whatever_the_dimension(dimensions):
    summary = fedpriv.run(JL, overrides={"data.dimensions": dimensions}).summary
    public, server = summary["privacy"]
    assert summary["utility"]["accuracy"] > 0.9
    assert (public["epsilon"], public["delta"]) == (pytest.approx(1, abs=0.01), 0)
    assert server["epsilon"] is None


def test_a_candidate_is_picked_in_proportion_to_exp_of_epsilon_n_score_over_2():
    """Summed scores are n (1 - 2 loss), so the exponent is epsilon times the sum over 4."""
    std, randomizer = load_experiment(JL).plan.noise_std_on_sum, Exponential()
    sums = np.array([0.0, 2.0, 4.0, 8.0])
    noise = std * randomizer.unit_noise(4 * 20_000, Stream(bytes(32))).reshape(-1, 4)
    picks = np.sum([randomizer.released(sums + row) for row in noise], axis=0)
    assert stats.chisquare(picks, 20_000 * special.softmax(sums / 4)).pvalue > FALSE_ALARM


def test_a_score_is_the_least_margin_loss_of_the_two_heads():
    federation, seen = played(JL, {"data.clients": 3, "strategy.candidates": 20})
    data, sent = federation.transport.app.half.site.data, wire.vector_of(seen[0][0])
    projection, candidates = sent[:400].reshape(8, 50), sent[400:].reshape(20, 8)
    assert np.abs(projection) == pytest.approx(1 / math.sqrt(8))
    margins = (2 * data.labels[:10, None] - 1) * (data.inputs[:10] @ projection.T @ candidates.T)
    losses = np.minimum(np.mean(margins <= 0.1, axis=0), np.mean(-margins <= 0.1, axis=0))
    assert uploads_in(seen)[0][0] == pytest.approx(1 - 2 * losses, abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"privacy.randomizer": "gaussian"}, "by the exponential mechanism"),
        ({"privacy.mode": "local"}, "needs a trusted server"),
        ({"privacy.secure_aggregation": True}, "Gaussian noise only"),
        (
            {"data.name": "fashion-mnist-12k", "model.name": "subspace"},
            "linear basis for two classes",
        ),
    ],
)
def test_a_setting_that_cannot_work_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        fedpriv.run(JL, overrides=changes)
