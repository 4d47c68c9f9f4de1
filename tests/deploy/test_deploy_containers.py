"""Deployments under a real Docker engine."""

import pytest
from containers import Engine, bases

import fedpriv

pytestmark = pytest.mark.long


@pytest.fixture
def engine(monkeypatch):
    for variable, value in bases().items():
        monkeypatch.setenv(variable, value)
    with Engine() as made:
        yield made


def test_the_demo_runs_to_a_report(engine, tmp_path):
    demo = engine.demo(tmp_path / "clone")
    demo.compose("up", "--detach")
    demo.compose("wait", "server")
    run = demo.folder / "runs/deployment"
    summary = fedpriv.load(run).summary
    assert (summary["status"], summary["cost"]["client_updates"]) == ("completed", 15)
    assert summary["utility"]["accuracy"] > 0.65
    assert "Against the server" in (run / "report.html").read_text()
