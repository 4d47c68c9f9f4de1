"""Sites train on named inputs and tokens, under a server that holds no row."""

from pathlib import Path

import numpy as np
import pytest
from torch import nn

import fedpriv
from deployments import DirectLink, edit
from support import weights_of

IDS = np.random.default_rng(0).integers(1, 9, (40, 5))
ROWS = {"input_ids": IDS, "attention_mask": IDS % 2, "labels": (IDS + 1) % 9}
MODELS = """
from torch import nn
from torch.nn import functional


class Tagger(nn.Linear):
    def __init__(self):
        super().__init__(9, 9)

    def forward(self, input_ids, attention_mask):
        return super().forward(functional.one_hot(input_ids, 9) * attention_mask[..., None].float())


def normed():
    return nn.Sequential(nn.Linear(5, 2), nn.BatchNorm1d(2))
"""
TOKENS = {
    "shape": {"input_ids": [5], "attention_mask": [5]},
    "integers": True,
    "label_kind": "tokens",
    "classes": 9,
}

pytestmark = pytest.mark.usefixtures("without_image")


def experiment_of(model, **data):
    Path("models.py").write_text(MODELS)
    return {
        "rounds": 2,
        "data": {"path": ["site-0.npz", "site-1.npz"], "test_path": "test.npz"} | data,
        "model": {"name": f"models.py:{model}"},
        "training": {"steps": 1, "batch_size": 20},
        "privacy": {"mode": "none"},
    }


def save(rows):
    for name, part in (("site-0", slice(15)), ("site-1", slice(15, 30)), ("test", slice(30, 40))):
        np.savez(f"{name}.npz", **{key: own[part] for key, own in rows.items()})


@pytest.mark.parametrize("flags", [(), ("--own-data",)], ids=["bundled", "own files"])
def test_sites_reach_the_simulations_model(init, flags):
    save(ROWS)
    done = init(experiment := experiment_of("Tagger", **TOKENS), *flags)
    assert done.status == 0, done.err
    for site in ("site-0", "site-1") if flags else ():
        edit(Path("d", site, "site.toml"), data=str(Path(f"{site}.npz").absolute()))
    deployed, simulated = DirectLink(Path("d").absolute()).run(), fedpriv.run(experiment)
    assert weights_of(deployed) == pytest.approx(weights_of(simulated), abs=1e-6)
    assert deployed.summary["data"]["row_format"] == simulated.summary["data"]["row_format"]


def test_a_server_does_not_take_the_sites_unknown_sizes_for_batches_of_one(init):
    save({"inputs": IDS, "labels": IDS[:, 0] % 2})
    done = init(experiment_of("normed", shape=[5], columns={"label": {"categories": [0, 1]}}))
    assert done.status == 0, done.err
    assert isinstance(DirectLink(Path("d").absolute()).run().model[1], nn.BatchNorm1d)
