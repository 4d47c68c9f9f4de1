import pytest

from fedpriv.forgetting import forget
from fedpriv.releases import releasing
from fedpriv.runs import runner


@pytest.fixture(autouse=True)
def _no_operators_report(monkeypatch):
    for module in (runner, forget):
        monkeypatch.setattr(module, "render_page", lambda *_: "report")


@pytest.fixture
def quick(monkeypatch):
    """Leaves out the audit and the ONNX file, which take seconds and have tests of their own."""
    monkeypatch.setattr(releasing, "audit_on_synthetic_rows", lambda *_: [])
    monkeypatch.setattr(releasing, "_onnx_file", lambda *_: None)
