"""The audit of a release runs on made-up rows under each kind of noise, and can fail."""

from pathlib import Path

import pytest
from releasable import files_in, trained

import fedpriv
from fedpriv.privacy.clipping import Randomizer
from fedpriv.releases import releasing, synthetic_audit
from fedpriv.releases.synthetic_audit import audit_on_synthetic_rows


@pytest.mark.parametrize(
    ("privacy", "strategy", "task"),
    [
        ({"mode": "central", "unit": "person", "adjacency": "add-remove"}, {}, "classification"),
        ({"mode": "distributed", "unit": "record"}, {}, "regression"),
        ({"mode": "correlated"}, {"name": "cafcor", "malicious": 16}, "classification"),
        ({"mode": "distributed"}, {"name": "secemb"}, "ratings"),
        ({"mode": "central", "adjacency": "replace"}, {"name": "private-fedrep"}, "regression"),
    ],
)
def test_it_needs_none_of_the_runs_data(monkeypatch, privacy, strategy, task):
    monkeypatch.setattr(synthetic_audit, "_TRIALS", 20)
    privacy = {"unit": "client", "adjacency": "zero-out", "randomness": "secure"} | privacy
    checks = audit_on_synthetic_rows({"privacy": privacy, "strategy": strategy}, task)
    assert checks and all(0 <= check.lower_bound < check.claim for check in checks)


@pytest.mark.slow
def test_halved_noise_stops_the_release(monkeypatch):
    """The audit is seeded, and would refute correct noise for one seed in a million."""
    monkeypatch.setattr(releasing, "_onnx_file", lambda *_: None)
    trained(privacy__unit="client", privacy__randomizer="laplace")
    found = fedpriv.release("run", out="sound").summary["audit"]
    assert max(check["lower_bound"] / check["claim"] for check in found) > 0.5
    assert b"no more than is allowed" in files_in("sound")["report.html"]

    add_noise = Randomizer.add_noise
    monkeypatch.setattr(Randomizer, "add_noise", lambda r, u, std, s: add_noise(r, u, std / 2, s))
    with pytest.raises(fedpriv.RunError, match="more than the claimed epsilon"):
        fedpriv.release("run", out="broken")
    assert not Path("broken").exists()
