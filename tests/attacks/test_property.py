import numpy as np
import pytest
import torch

from fedpriv.attacks.methods.property_inference import _logistic_fit
from support import leakage_of, local_noise

BATCHES = {
    "rounds": 1,
    "data": {"name": "fashion-mnist-12k", "clients": 156, "features": "pixels"},
    "model": {"name": "mlp", "hidden": [32]},
    "training": {"steps": 1, "batch_size": 64, "learning_rate": 1.0},
    "privacy": {"mode": "none"},
}
SMALL = {"data__downscale": 2, "data__clients": 60, "data__rows_per_client": 20}
PROPERTY = {"name": "property"}


def test_the_fit_is_the_minimum_of_the_penalised_logistic_loss():
    generator = np.random.default_rng(0)
    rows, classes = generator.normal(0, 0.1, (20, 50)), np.arange(20) % 2 == 0
    weights, offset = (
        torch.tensor(part, requires_grad=True) for part in _logistic_fit(rows, classes)
    )
    logits, targets = torch.tensor(rows) @ weights + offset, torch.tensor(1.0 * classes)
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
    (100 * loss + weights @ weights / 2).backward()
    assert weights.grad.norm() < 0.01 * weights.norm()


@pytest.mark.slow
def test_it_finds_mirrored_images_until_there_is_noise():
    found = leakage_of(BATCHES, PROPERTY, privacy=local_noise(1.2))
    assert found["control"]["value"] > 0.95
    assert found["value"] < found["ceiling"] < 0.9


@pytest.mark.slow
def test_it_finds_no_property_where_there_is_none():
    found = leakage_of(BATCHES, PROPERTY | {"share": 0.0}, data__clients=400)
    assert found["value"] == pytest.approx(0.5, abs=0.1)
    assert found["members"] == found["non_members"] == 200


def test_a_guarantee_for_records_gives_it_no_ceiling():
    privacy = local_noise(1.0, unit="record")
    found = leakage_of(BATCHES, PROPERTY | {"shadows": 20}, privacy=privacy, **SMALL)
    assert (found["ceiling"], found["ceiling_from"]) == (None, None)


def test_it_works_on_the_sums_of_small_cohorts():
    attack = PROPERTY | {"view": "aggregate", "rounds": 60, "shadows": 30, "share": 1.0}
    changes = {"rounds": 60, "sampling__clients_per_round": 2, "training__learning_rate": 0.001}
    found = leakage_of(BATCHES, attack, **SMALL | changes)
    assert found["verdict"] == "leakage found"
    assert found["value"] < found["control"]["value"]
