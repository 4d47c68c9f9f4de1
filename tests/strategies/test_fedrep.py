"""Linear Private FedRep, and its baselines."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from dp_accounting import GaussianDpEvent
from dp_accounting.pld import PLDAccountant

import fedpriv
from fedpriv import InputError
from fedpriv.clients.personal import pair_moments
from fedpriv.engine import wire
from fedpriv.engine.cohort import SummingGrid
from fedpriv.experiment.schema import load_experiment
from fedpriv.models.heads import packed, unpacked
from support import (
    charges_in,
    federation_of,
    has_normal_spread,
    played,
    tapped,
    uploads_in,
    weights_of,
)

READY = "private-fedrep"
FEW = {"data.clients": 30}
NO_PRIVACY = {"privacy": {"mode": "none", "clip_norm": None}}
RANDOM_START = {"strategy.start_share": 0}


def mse_of(changes):
    return fedpriv.run(READY, overrides=changes).summary["utility"]["mse"]


def means_given_to(federation, monkeypatch):
    """Records what the strategy gets, which is the noisy mean."""
    exchange, means = SummingGrid.exchange, []

    def recording(messages, timeout):
        replies = exchange(messages, timeout)
        means.append(wire.vector_of(replies[0]))
        return replies

    monkeypatch.setattr(SummingGrid, "exchange", recording)
    return means


@pytest.mark.parametrize(
    ("epsilon", "mu"), [(1, 0.23670), (2, 0.44833), (4, 0.83786), (6, 1.19630), (8, 1.53155)]
)
def test_the_start_and_the_rounds_share_one_exact_budget(epsilon, mu):
    plan = load_experiment(READY, {"privacy.epsilon": epsilon}).plan
    start, rounds = (2 / plan.opening.noise_multiplier) ** 2, 5 * (2 / plan.noise_multiplier) ** 2
    # Calibration stops just under the target.
    assert mu * 0.999 < math.sqrt(start + rounds) < mu + 1e-5
    assert start / (start + rounds) == pytest.approx(0.3)


def test_the_noise_has_the_reference_values_and_another_accountant_agrees(tmp_path):
    plan = load_experiment(READY).plan
    assert plan.opening.noise_std_on_sum / 20_000 == pytest.approx(1.54263e-3, rel=1e-3)
    assert plan.noise_std_on_sum / 20_000 == pytest.approx(5.64546e-4, rel=1e-3)
    public, server = fedpriv.run(READY, overrides=FEW, out="run").summary["privacy"]
    charges, oracle = charges_in(tmp_path / "run"), PLDAccountant()
    for charge in charges:
        oracle.compose(GaussianDpEvent(float(charge["release"]["noise_multiplier"]) / 2))
    assert len(charges) == 6
    assert public["epsilon"] == pytest.approx(oracle.get_epsilon(1e-6), abs=1e-4)
    assert (public["adjacency"], server["epsilon"]) == ("replace", None)


def test_the_start_is_charged_beside_each_clients_cap():
    changes = FEW | {"privacy.mode": "local", "sampling.rate": 0.2}
    summary = fedpriv.run(READY, overrides=changes).summary
    mechanism = summary["mechanism"]
    squares = mechanism["start"]["noise_multiplier"] ** -2
    squares += mechanism["max_participations"] / mechanism["noise_multiplier"] ** 2
    assert mechanism["max_participations"] < 5
    assert 2 * math.sqrt(squares) == pytest.approx(0.23670, rel=1e-3)


def test_a_users_moment_is_the_mean_over_pairs_of_different_rows():
    generator = np.random.default_rng(0)
    inputs, labels = generator.standard_normal((1, 5, 7), "f4"), generator.standard_normal((1, 5))
    scaled = inputs[0] * labels[0][:, None]
    expected = np.mean([np.outer(a, b) for a, b in itertools.permutations(scaled, 2)], axis=0)
    (moment,) = pair_moments(inputs, labels)
    assert unpacked(moment) == pytest.approx(expected, abs=1e-5)
    assert np.linalg.norm(moment) == pytest.approx(np.linalg.norm(expected), rel=1e-5)


@pytest.mark.slow
def test_without_noise_the_start_alone_finds_the_subspace():
    changes = NO_PRIVACY | {"rounds": 1, "strategy.server_learning_rate": 1e-9}
    assert fedpriv.run(READY, overrides=changes).summary["utility"]["subspace_distance"] < 0.1


def test_an_upload_is_minus_autograds_gradient_and_holds_nothing_else():
    federation = federation_of(READY, FEW | NO_PRIVACY | RANDOM_START)
    data, seen = federation.transport.app.half.site.data, tapped(federation)
    basis = torch.tensor(federation.weights.reshape(2, 50), dtype=torch.float64, requires_grad=True)
    federation.run_round()
    inputs, labels = (torch.tensor(part[70:75]).double() for part in (data.inputs, data.labels))
    head = torch.linalg.lstsq((inputs @ basis.T).detach(), labels[:, None]).solution[:, 0]
    (inputs @ basis.T @ head - labels).square().mean().backward()
    assert uploads_in(seen)[0][7] == pytest.approx(-basis.grad.reshape(-1).numpy(), abs=1e-4)


def test_a_private_reply_holds_one_clipped_row_for_each_user_and_no_head():
    _, seen = played(READY, {"data.clients": 1200})
    assert len(seen) == 2 * 3
    for asked, reply in seen:
        size, bound = (1275, 2.0) if wire.phase_of(asked) == "start" else (100, 0.5)
        norms = np.linalg.norm(wire.vector_of(reply).astype(np.float64), axis=1)
        assert sorted(reply.content) == [wire.ARRAYS, wire.HOSTED]
        assert wire.payload_bytes(reply) == 4 * size * len(wire.hosted_in(asked))
        assert norms.min() < 0.9 * bound < norms.max() <= bound


def test_the_basis_is_orthonormal_after_each_round():
    federation = federation_of(READY, FEW)
    for _ in range(5):
        federation.run_round()
        basis = federation.weights.reshape(2, 50)
        assert basis @ basis.T == pytest.approx(np.eye(2), abs=1e-6)


@pytest.mark.parametrize(("changes", "bound"), [({}, 2.0), (RANDOM_START, 0.5)])
@pytest.mark.parametrize("label", [1e6, np.nan])
def test_one_user_moves_a_mean_by_twice_the_clip_over_n_at_most(changes, bound, label, monkeypatch):
    means = []
    for is_changed in (False, True):
        federation = federation_of(READY, FEW | changes)
        if is_changed:
            half = federation.transport.app.half
            labels = np.where(half.site.data.owners == 7, label, half.site.data.labels)
            half.site = replace(half.site, data=replace(half.site.data, labels=labels))
        given = means_given_to(federation, monkeypatch)
        federation.run_round()
        means.append(given[0])
    assert 0 < np.linalg.norm(means[0] - means[1]) <= 2 * bound / 30 + 1e-4


def test_the_added_noise_has_the_planned_spread(monkeypatch):
    federation = federation_of(READY, FEW | {"data.dimensions": 400})
    federation.transport.app.half.site.data.labels[:] = 0
    given = means_given_to(federation, monkeypatch)
    for _ in range(5):
        federation.run_round()
    assert has_normal_spread(given[0], 1.54263e-3 * 20_000 / 30)
    assert has_normal_spread(np.concatenate(given[1:]), 5.64546e-4 * 20_000 / 30)


@pytest.mark.slow
def test_the_ready_experiment_meets_the_papers_size_at_a_true_epsilon_of_1():
    summary = fedpriv.run(READY).summary
    assert summary["data"]["clients"] == 20_000
    assert summary["utility"]["mse"] < 0.0005
    assert 0.99 < summary["privacy"][0]["epsilon"] <= 1


@pytest.mark.parametrize(
    "changes",
    [{}, {"strategy.batches": "disjoint"}, {"privacy.mode": "distributed"}],
    ids=str,
)
def test_2000_users_at_epsilon_8(changes):
    assert mse_of({"data.clients": 2000, "privacy.epsilon": 8} | changes) < 0.001


def test_hosted_users_give_the_bits_of_users_with_a_node_and_masks_each():
    changes = FEW | {"privacy.mode": "distributed", "rounds": 1}
    hosted, masked = (
        fedpriv.run(READY, overrides=changes | {"privacy.masks": masks})
        for masks in ("simulated", "pairwise")
    )
    assert weights_of(hosted).tobytes() == weights_of(masked).tobytes()


def test_training_alone_has_the_error_of_least_squares_and_sends_nothing():
    changes = {"strategy.name": "local-only", "data.clients": 5000}
    summary = fedpriv.run(READY, overrides=changes).summary
    assert summary["utility"]["mse"] == pytest.approx(1 - 10 / 50, abs=0.01)
    assert summary["cost"]["bytes_up"] == 0
    assert [claim["epsilon"] for claim in summary["privacy"]] == [0, 0]


def test_altmin_without_noise_or_clipping_solves_the_normal_equations():
    strategy = {"name": "priv-altmin", "feature_clip": 1e3, "label_clip": 1e3, "start_share": 0}
    changes = NO_PRIVACY | {"data.clients": 300, "strategy": strategy}
    federation = federation_of(READY, changes)
    data, start = federation.transport.app.half.site.data, federation.weights.reshape(2, 50)
    inputs, labels = data.inputs.reshape(300, 10, 50)[:, :5], data.labels.reshape(300, 10)[:, :5]
    heads = np.linalg.pinv(inputs @ start.T) @ labels[..., None]
    design = np.einsum("uk,umd->umkd", heads[..., 0], inputs).reshape(1500, 100)
    expected = np.linalg.qr(np.linalg.lstsq(design, labels.reshape(-1))[0].reshape(2, 50).T).Q
    federation.run_round()
    basis = federation.weights.reshape(2, 50)
    assert basis.T @ basis == pytest.approx(expected @ expected.T, abs=5e-3)


def test_altmin_learns_under_noise_but_less_than_fedrep():
    changes = {"data.clients": 3000, "privacy.epsilon": 8}
    altmin = mse_of(changes | {"strategy.name": "priv-altmin", "rounds": 1})
    assert mse_of(changes) < altmin < 0.1


def test_packing_keeps_a_symmetric_matrix_and_its_length():
    matrix = np.random.default_rng(0).standard_normal((6, 6), "f4")
    matrix += matrix.T
    assert unpacked(packed(matrix)) == pytest.approx(matrix, abs=1e-6)
    assert np.linalg.norm(packed(matrix)) == pytest.approx(np.linalg.norm(matrix))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"strategy.name": "secemb"}, 'set strategy.name to .*"local-only"'),
        ({"model.name": "mlp"}, 'set model.name to "subspace"'),
        ({"model.rank": 51}, "model.rank"),
        ({"data.rank": 51}, "above data.dimensions"),
        ({"strategy.start_share": 1}, "strategy.start_share"),
        ({"strategy.warm_start": 0.5}, "strategy.warm_start"),
        ({"privacy.unit": "record"}, "can run DP-SGD"),
        ({"privacy.randomizer": "exponential"}, "needs the sums"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        fedpriv.run(READY, overrides=FEW | changes)
