"""Small runs that may be released, and ways to look at and to forge a release."""

import json
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from visits import COLUMNS, saved, visits

import fedpriv
from fedpriv.runs import certificate

NET = """
from torch import nn

def build(input_shape, classes):
    return nn.Sequential(nn.Linear(input_shape[0], 4), nn.Tanh(), nn.Linear(4, classes))
"""
UNSAVED_NET = """
import torch

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(7, 2)
        self.shift = torch.randn(7)

    def forward(self, input):
        return super().forward(input + self.shift)
"""


def experiment(frame=None, **data):
    usual = {"label": "outcome", "client_column": "hospital"}
    usual["columns"] = COLUMNS | {"patient_id": {"type": "ignore"}}
    usual["path"] = saved(visits(120) if frame is None else frame)
    return {
        "rounds": 2,
        "data": {key: value for key, value in (usual | data).items() if value is not None},
        "training": {"steps": 1, "batch_size": 16, "learning_rate": 0.5},
        "privacy": {"mode": "local", "unit": "record", "noise_multiplier": 2.0},
        "evaluation": {"every": 0, "per_client": False},
        "engine": {"backend": "local"},
    }


def trained(content=None, out="run", **changes):
    """ "a__b" stands for the key "a.b"."""
    overrides = {key.replace("__", "."): value for key, value in changes.items()}
    return fedpriv.run(content or experiment(), out=out, overrides=overrides)


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def certificate_in(folder):
    return json.loads(Path(folder, "certificate.json").read_text())


def forge(folder, change):
    """Changes the certificate in place, and signs it with a new key, as anyone could."""
    change(stated := certificate_in(folder))
    content, key = json.dumps(stated).encode(), Ed25519PrivateKey.generate()
    signed = {"format": 1, "key": key.public_key().public_bytes_raw().hex()}
    signed["signature"] = key.sign(certificate._message(content)).hex()
    Path(folder, "certificate.json").write_bytes(content)
    Path(folder, "certificate.json.sig").write_text(json.dumps(signed))
