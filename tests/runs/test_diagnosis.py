"""A failure is never "completed", and finding it changes neither the model nor the ledger."""

from pathlib import Path

import pytest
import tomli_w
from faults import small
from torch import nn

import fedpriv
from fedpriv import resources
from support import CENTRAL

CLASSES = {"name": "synthetic-classes", "clients": 8}
MLP = {"name": "mlp"}


@pytest.fixture(autouse=True)
def _no_report(monkeypatch):
    monkeypatch.setattr("fedpriv.runs.runner.render_page", lambda *_: "report")


def line(rate):
    """Gradient descent on x = +-1 and y = x multiplies the error by 1 - rate in each round."""
    Path("line.csv").write_text("x,y\n" + "1,1\n-1,-1\n" * 8)
    Path("test.csv").write_text("x,y\n1.5,1.5\n-1.5,-1.5\n")
    data = {"path": "line.csv", "test_path": "test.csv", "label": "y", "clients": 1}
    data["columns"] = {"x": {"type": "number"}, "y": {"type": "number"}}
    return small(4, data=data, training={"learning_rate": rate, "steps": 1, "batch_size": 16})


@pytest.mark.parametrize(
    ("rate", "status"), [(1.5, "completed"), (2.7, "completed"), (2.9, "diverged")]
)
def test_a_model_has_exploded_at_a_hundred_times_its_first_loss(rate, status):
    summary = fedpriv.run(line(rate)).summary
    assert summary["utility"]["mse"] == pytest.approx(1.5**2 * (1 - rate) ** 8, rel=1e-4)
    assert summary["status"] == status


@pytest.mark.parametrize(
    ("tables", "changes", "reason"),
    [
        ({"data": CLASSES}, {"training.learning_rate": 1e10}, "times its first test loss"),
        ({"data": CLASSES, "model": MLP}, {"training.learning_rate": 1e30}, "outputs are not"),
        ({"data": CLASSES, "model": MLP}, CENTRAL | {"privacy.noise_multiplier": 1e30}, "outputs"),
        ({"data": CLASSES}, CENTRAL | {"strategy.server_learning_rate": 1e8}, "exploded"),
        (
            {"data": CLASSES, "evaluation": {"fine_tune": True}},
            {"training.learning_rate": 1e10},
            "to weights of",
        ),
        ({}, {"training.learning_rate": 1e30, "training.steps": 5}, "last update was finite"),
    ],
    ids=["loss", "outputs", "outputs by noise", "server's step", "no loss", "stuck"],
)
def test_a_ruined_model_has_diverged(tables, changes, reason):
    summary = fedpriv.run(small(2, **tables), overrides=changes).summary
    assert (summary["status"], reason in summary["divergence"]) == ("diverged", True)


def test_the_verdict_changes_no_model_and_no_ledger(command, monkeypatch):
    experiment = small(2, data=CLASSES, strategy={"server_learning_rate": 1e8})
    experiment["privacy"] = {"mode": "central", "noise_multiplier": 1.0}
    Path("e.toml").write_text(tomli_w.dumps(experiment))
    done = command("run", "e.toml", "--out", "judged")
    assert (done.status, "The run diverged: the model exploded" in done.err) == (1, True)
    assert "completed" not in done.out
    assert "diverged after 2 rounds" in repr(verified := fedpriv.verify("judged"))
    assert verified.passed
    assert command("run", "judged", "--resume").status == 1
    monkeypatch.setattr("fedpriv.runs.diagnosis.why_diverged", lambda *_: None)
    assert command("run", "e.toml", "--out", "unjudged").status == 0
    for name in ("model.safetensors", "ledger.jsonl"):
        assert Path("judged", name).read_bytes() == Path("unjudged", name).read_bytes()


SKIP = {"id": "all", "metric": "model_change", "op": ">", "threshold": 0, "action": "SKIP"}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"sampling.rate": 1e-9}, "no client sent"),
        (CENTRAL | {"sampling.dropout_rate": 0.999999}, "no client sent"),
        (CENTRAL | {"training.learning_rate": 1e30, "training.steps": 5}, "no update was finite"),
        ({"training.learning_rate": 0}, "first weights"),
        ({"guard.rules": [SKIP]}, "first weights"),
    ],
    ids=["nobody drawn", "noise alone", "nothing finite", "no rate", "all withheld"],
)
def test_a_run_that_took_no_step_says_so(changes, reason):
    run = fedpriv.run(small(2), overrides=changes)
    assert "Status: took no step in 2 rounds" in repr(run)
    assert any(reason in warning for warning in run.summary["warnings"])


@pytest.mark.parametrize(
    "guard", [{"max_epsilon": 2}, {"rules": [SKIP | {"metric": "epsilon", "action": "ABORT"}]}]
)
def test_training_alone_spends_nothing_of_a_guards_limit(guard):
    summary = fedpriv.run(small(2, strategy={"name": "local-only"}, guard=guard)).summary
    assert (summary["status"], summary["privacy"][0]["epsilon"]) == ("completed", 0)
    assert ("took_no_step" in summary, summary["guard"]["fired"]) == (False, [])


def test_a_model_that_cannot_fit_is_refused_before_it_is_built_or_anything_is_written(monkeypatch):
    monkeypatch.setattr(resources, "free_bytes", lambda: 10**8)
    with pytest.raises(fedpriv.InputError, match=r"weights or more.* 0\.10 GB are free"):
        fedpriv.run(small(model=MLP | {"hidden": [2**14] * 100}), out="run")
    # This one could be built, but not trained.
    with pytest.raises(fedpriv.InputError, match="Choose a smaller model"):
        fedpriv.run(small(model=MLP | {"hidden": [1500, 1500]}), out="run")
    assert not Path("run").exists()
    # The check is over, and leaves the caller's own modules alone.
    nn.Linear(4000, 4000, device="meta")
