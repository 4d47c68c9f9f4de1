import math

import numpy as np
import pytest
from flwr.app import ConfigRecord

import fedpriv
from fedpriv.engine import wire
from fedpriv.strategies import shrink_stack
from support import CENTRAL, federation_of, has_normal_spread, next_grid, weights_of

CLIPPED = {"privacy.clip_norm": 0.5, "model.name": "cnn", "training.learning_rate": 0.05}


def fedceo(**options):
    return {"strategy": {"name": "fedceo", **options}}


@pytest.mark.parametrize("personalize", [False, True])
def test_it_is_fedavg_until_the_interval_and_then_shrinks_every_tensor(tiny, personalize):
    changes = CLIPPED | fedceo(interval=2, threshold=1.2, growth=1.5, personalize=personalize)
    averaged = fedpriv.run(tiny, overrides=CLIPPED).model.state_dict()
    run = fedpriv.run(tiny, overrides=changes)
    for name, tensor in run.model.state_dict().items():
        expected = shrink_stack(averaged[name][None], 1.2 * 1.5 / 5)[0]
        assert tensor.numpy() == pytest.approx(expected.numpy(), abs=1e-6)
        assert not np.allclose(tensor, averaged[name], atol=1e-4)
    ranks = run.metrics[1]["strategy"]
    assert "strategy" not in run.metrics[0]
    assert set(ranks) == {f"Kept rank/{name}" for name in averaged if name.endswith("weight")}
    filters = run.model.conv1.weight.detach().flatten(1).numpy()
    assert ranks["Kept rank/conv1.weight"] == np.linalg.matrix_rank(filters, tol=1e-5) < 16


def test_the_threshold_grows_geometrically_from_the_noise_level(tiny):
    changes = CENTRAL | {"privacy.clip_norm": 0.07, "model.name": "mlp"} | fedceo(growth=1.04)
    strategy = federation_of(tiny, changes).strategy
    first = 0.02 * 0.07 * math.sqrt(10) * (8 + 28)
    assert [strategy._threshold_in(round) for round in (10, 30)] == pytest.approx(
        [first * 1.04, first * 1.04**3]
    )


def test_only_the_shrunken_cohort_starts_from_its_own_model_and_only_once(tiny):
    changes = {"rounds": 4, "data.clients": 8, "sampling.clients_per_round": 5}
    changes |= fedceo(interval=2, threshold=0.01, personalize=True)
    federation = federation_of(tiny, changes)

    def starts(round):
        twin = federation_of(tiny, changes)
        twin.restore(federation.snapshot())
        arrays, grid = wire.pack(twin.weights), next_grid(twin)
        asked = twin.strategy.configure_train(round, arrays, ConfigRecord(), grid)
        return {wire.client_of(m.metadata.dst_node_id): wire.vector_of(m) for m in asked}

    def personal(round):
        return {c for c, start in starts(round).items() if (start != federation.weights).any()}

    federation.run_round()
    shrunken = set(starts(2))
    federation.run_round()
    assert federation.snapshot()["strategy/starts"].mean(axis=0) == pytest.approx(
        federation.weights
    )
    assert set() < personal(3) == shrunken & set(starts(3)) < set(starts(3))
    federation.run_round()
    assert personal(4) == set()


def test_without_personal_models_the_claim_is_that_of_central_dp(tiny):
    changes = CENTRAL | {"sampling.rate": 0.5}
    claims = [fedpriv.run(tiny, overrides=changes | s).summary["privacy"] for s in ({}, fedceo())]
    assert claims[0] == claims[1]


@pytest.mark.parametrize(("multiplier", "epsilon"), [(1, 91.817), (2, 33.104)])
def test_personal_models_earn_only_what_one_share_of_the_noise_does(tiny, multiplier, epsilon):
    changes = CENTRAL | fedceo(personalize=True, threshold=0)
    changes |= {"rounds": 10, "data.clients": 10, "training.learning_rate": 0}
    run = fedpriv.run(tiny, overrides=changes | {"privacy.noise_multiplier": multiplier})
    assert [(c["observer"], c["adjacency"], c["epsilon"]) for c in run.summary["privacy"]] == [
        (observer, "zero-out", pytest.approx(epsilon, abs=1e-3))
        for observer in ("public", "server")
    ]
    # The shares add up to the central noise, and the server adds none.
    assert has_normal_spread(weights_of(run), multiplier * 0.5 * math.sqrt(10) / 10)
    assert "its share of the central noise" in run._repr_html_()


def test_personal_models_are_calibrated_to_the_cap_and_refuse_add_remove(tiny):
    changes = fedceo(personalize=True) | {"rounds": 20, "sampling.rate": 0.3}
    changes |= {"privacy": {"mode": "central", "epsilon": 8}}
    summary = fedpriv.run(tiny, overrides=changes).summary
    assert summary["mechanism"]["max_participations"] == 11
    assert all(7.92 <= claim["epsilon"] <= 8 for claim in summary["privacy"])
    for unsound in ({"privacy.adjacency": "add-remove"}, {"privacy.clipping": "adaptive"}):
        with pytest.raises(fedpriv.InputError, match=next(iter(unsound))):
            fedpriv.run(tiny, overrides=changes | unsound)


def test_the_warning_comes_before_a_layer_is_zeroed(tiny):
    changes = {"model.name": "mlp", "rounds": 6} | fedceo(interval=2, threshold=0.01, growth=10)
    federation = federation_of(tiny, changes)
    results = [federation.run_round() for _ in range(6)]
    raised = federation.strategy.take_raised_warnings()
    assert 'on course to zero the layer "hidden1.weight"' in raised[0]
    ranks = [result.strategy_metrics["Kept rank/hidden1.weight"] for result in results[1::2]]
    assert ranks[0] == 64
    assert ranks[-1] == 0
    assert any("zeroed" in warning for warning in raised[1:])


def test_a_mild_threshold_warns_of_nothing_and_its_ranks_are_plotted(tiny):
    run = fedpriv.run(tiny, overrides=CENTRAL | {"model.name": "mlp"} | fedceo(interval=1))
    assert not any("FedCEO" in warning for warning in run.summary["warnings"])
    assert "Kept rank, by round" in run._repr_html_()


@pytest.mark.slow
def test_the_ready_experiment_reaches_70_percent():
    summary = fedpriv.run("fedceo").summary
    assert summary["utility"]["accuracy"] >= 0.70
    assert summary["privacy"][0]["epsilon"] <= 4
    assert summary["warnings"] == []
