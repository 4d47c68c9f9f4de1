import json
import re
import shutil
import sys

import pytest
import torch
from safetensors import safe_open
from torch import nn

import fedpriv
from fedpriv.runs import runner
from support import CENTRAL, LOCAL, read_lines, weights_of

FILES = {
    "experiment.toml",
    "summary.json",
    "metrics.jsonl",
    "ledger.jsonl",
    "ledger.jsonl.sig",
    "model.safetensors",
    "report.html",
    "preprocessing.json",
    "checkpoint.safetensors",
}


def test_a_run_is_one_folder_that_opens_again(tiny, tmp_path):
    run = fedpriv.run(tiny, overrides=CENTRAL | {"rounds": 3}, out=tmp_path / "a/b")
    folder = tmp_path / "a/b"
    assert {path.name for path in folder.iterdir()} == FILES
    stored = json.loads((folder / "summary.json").read_text(), parse_constant=pytest.fail)
    assert (stored["format"], stored["status"], stored["rounds"]) == (2, "completed", 3)
    assert stored["privacy"][1] == {
        "observer": "server",
        "unit": "client",
        "adjacency": "add-remove",
        "epsilon": None,
        "delta": None,
        "simulated": True,
    }
    assert stored["cost"]["bytes_up"] == stored["cost"]["bytes_down"] == 15 * 7850 * 4
    assert torch.__version__.startswith(stored["versions"]["torch"])
    assert stored["versions"]["fedpriv"] == fedpriv.__version__
    with safe_open(folder / "model.safetensors", "pt") as model:
        assert (sorted(model.keys()), model.metadata()) == (["output.bias", "output.weight"], None)
    again = fedpriv.load(folder)
    assert again.summary == run.summary == stored
    assert again.metrics == run.metrics == read_lines(folder / "metrics.jsonl")
    assert (weights_of(again) == weights_of(run)).all()
    assert run.metrics[-1]["epsilon"] == stored["privacy"][0]["epsilon"]


def test_the_reported_accuracy_is_the_returned_models(tiny, small_data):
    from fedpriv.data.images.named import FashionMnist

    run = fedpriv.run(tiny, overrides={"model.name": "cnn", "training.learning_rate": 0.3})
    data = FashionMnist().read(small_data, "pixels")
    logits, labels = run.model(torch.tensor(data.inputs[300:])), torch.tensor(data.labels[300:])
    assert {name: run.summary["utility"][name] for name in ("accuracy", "loss")} == pytest.approx(
        {
            "accuracy": (logits.argmax(dim=1) == labels).float().mean().item(),
            "loss": nn.functional.cross_entropy(logits, labels).item(),
        }
    )


def test_without_a_folder_nothing_is_written_and_torch_is_left_as_it_was(tiny, tmp_path):
    torch.set_num_threads(2)
    state = torch.get_rng_state()
    with torch.no_grad():
        fedpriv.run(tiny, overrides={"model.name": "sample_plugins:with_dropout"})
    assert list(tmp_path.iterdir()) == []
    assert torch.get_num_threads() == 2
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "changes",
    [
        {"model.name": "sample_plugins:tied_and_frozen"},
        {"privacy": {"mode": "central", "epsilon": 3, "clipping": "adaptive"}, "model.name": "mlp"},
        {"privacy": {"mode": "local", "epsilon": 8}, "data.partition": "shards"},
        LOCAL | {"privacy.client_budget": 12, "strategy.server_optimizer": "adam"},
        {
            "privacy": {"mode": "correlated", "epsilon": 8},
            "strategy.name": "cafcor",
            "poisoning": {"name": "foe", "clients": [1]},
        },
        {
            "privacy": {"mode": "local", "unit": "record", "epsilon": 8},
            "strategy": {"name": "fedceo", "interval": 1},
        },
    ],
)
def test_the_resolved_experiment_gives_the_same_bytes(tiny, tmp_path, changes):
    first = fedpriv.run(tiny, overrides=changes | {"sampling.rate": 0.6}, out="first")
    fedpriv.run("first/experiment.toml", out="second")
    for name in ("experiment.toml", "model.safetensors", "ledger.jsonl", "metrics.jsonl"):
        assert (tmp_path / "first" / name).read_bytes() == (tmp_path / "second" / name).read_bytes()
    assert (weights_of(fedpriv.load("second")) == weights_of(first)).all()


def test_a_model_may_be_a_function_or_a_module_beside_the_file(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = "from torch.nn import *\nmake = lambda: Sequential(Flatten(), Linear(784, 10))"
    (tmp_path / "study").mkdir()
    (tmp_path / "study/beside_the_file.py").write_text(source)
    given = fedpriv.run(
        tiny | {"model": lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 10))}, out="study"
    )
    named = fedpriv.run("study/experiment.toml", overrides={"model.name": "beside_the_file:make"})
    assert (weights_of(given) == weights_of(named)).all()


def test_a_run_never_overwrites_a_file(tiny, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    fedpriv.run(tiny, out=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(fedpriv.InputError, match="already holds"):
        fedpriv.run(tiny, out=tmp_path)
    with pytest.raises(fedpriv.InputError, match="cannot be used as the run's folder"):
        fedpriv.run(tiny, out=tmp_path / "notes.txt")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(("every", "scored"), [(1, [1, 2, 3, 4, 5]), (2, [2, 4, 5]), (0, [5])])
def test_there_is_a_line_for_each_round_and_scores_where_asked(tiny, every, scored):
    metrics = fedpriv.run(tiny, overrides={"rounds": 5, "evaluation.every": every}).metrics
    assert [line["round"] for line in metrics] == [1, 2, 3, 4, 5]
    assert [line["round"] for line in metrics if "accuracy" in line] == scored


def test_a_killed_run_opens_with_the_epsilon_of_its_ledger(
    tiny, tmp_path, sample_plugins, monkeypatch
):
    # Without its last step, the folder is as a kill in round 3 would leave it.
    monkeypatch.setattr(runner.Runner, "_finish", lambda *_: None)
    monkeypatch.setattr("fedpriv.runs.checkpointer._SECONDS_BETWEEN_CHECKPOINTS", 0)
    changes = CENTRAL | {"strategy.name": "interrupting"}
    with pytest.raises(KeyboardInterrupt):
        fedpriv.run(tiny, overrides=changes | {"rounds": 9}, out="killed")
    monkeypatch.undo()
    killed = fedpriv.load(tmp_path / "killed")
    assert (killed.summary["status"], killed.summary["rounds"]) == ("incomplete", 2)
    assert killed.summary["privacy"][0]["epsilon"] == fedpriv.epsilon(
        sampling="all", rate=1, noise_multiplier=1, rounds=3, delta=1e-5
    )
    assert weights_of(killed).any()
    assert "incomplete after 2 rounds" in killed._repr_html_()


def test_a_folder_that_holds_no_run_or_a_newer_one_says_so(tiny, tmp_path):
    with pytest.raises(fedpriv.InputError, match="does not hold a whole run"):
        fedpriv.load(tmp_path)
    summary = fedpriv.run(tiny, out="run").summary
    (tmp_path / "run/model.safetensors").write_bytes(b"damaged")
    with pytest.raises(fedpriv.InputError, match="does not hold weights"):
        weights_of(fedpriv.load("run"))
    (tmp_path / "run/summary.json").write_text(json.dumps(summary | {"format": 3}))
    with pytest.raises(fedpriv.InputError, match=r"format 3.*Upgrade"):
        fedpriv.load("run")


@pytest.mark.parametrize(
    ("changes", "phrases", "plots"),
    [
        ({}, ["no DP guarantee, against anyone", "no ceiling"], 3),
        ({"privacy.clip_norm": 1}, ["without noise it hides nothing"], 3),
        (
            CENTRAL | {"sampling.rate": 0.5},
            ["must trust the server", "counts on sampling", "knows the seed"],
            4,
        ),
        (
            LOCAL | {"privacy.randomness": "secure"},
            ["nobody has to trust", "drawn exactly", "each client spent"],
            4,
        ),
    ],
)
def test_the_report_says_who_is_protected_and_loads_nothing(
    tiny, tmp_path, changes, phrases, plots
):
    attacked = {"attacks": [{"name": "membership", "references": 2}], "seed": 918273645}
    fedpriv.run(tiny, overrides=changes | attacked, out="run")
    page = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert all(phrase in page for phrase in phrases)
    assert page.count('src="data:image/svg+xml') == page.count("src=") == plots
    assert not re.search(r"https?://|href=|<script|\bsafe\b|918273645", page)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids such names")
def test_a_users_text_stays_text(tiny, small_data, tmp_path, command):
    name = '<script>[red]"{{7*7}}:smile:'
    fedpriv.run(
        tiny, overrides={"data.path": shutil.copytree(small_data, tmp_path / name)}, out="a"
    )
    shutil.copy("a/experiment.toml", f"{name}.toml")
    result = command("run", f"{name}.toml")
    page = (tmp_path / "runs" / name / "report.html").read_text(encoding="utf-8")
    assert name in result.out
    assert "<script>" not in page
    assert "&lt;script&gt;[red]&#34;{{7*7}}" in page
