"""The ways to name a plugin, its options, and what a run records of its code."""

import hashlib
import sys
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import tomli_w

import fedpriv
from fedpriv import resources
from fedpriv.deploy.adapting import content_with_files, plugin_files
from fedpriv.experiment.schema import load_experiment
from fedpriv.plugins import Positive, Rule, StepStrategy, Verdict
from fedpriv.settings import plugins
from fedpriv.strategies.rules import GeometricMedian
from support import LOCAL, read_lines, weights_of

RULE = """\
from fedpriv.plugins import Positive, Rule, Verdict

class Scaled(Rule):
    factor: Positive = 2.0

    def aggregate(self, updates, malicious, state):
        return Verdict(self.factor * updates.mean(axis=0))
"""
FOR_WORKERS = """\
import functools
import numpy as np
from torch import nn
from fedpriv.plugins import *

@functools.cache
def half():
    return 0.5

class Halved(nn.Linear):
    def forward(self, inputs):
        return half() * super().forward(inputs.flatten(1))

class Net(Model):
    def build(self, input_shape, classes):
        return Halved(784, classes)

class Short(Encoder):
    def payload_bytes(self, size):
        return 2 * size
    def encode(self, update, stream):
        return update.astype("<f2").tobytes()
    def decode(self, payload, size):
        return np.frombuffer(payload, "<f2")
"""
CELL_FOR_WORKERS = """\
import numpy as np
from fedpriv.plugins import *

class Client(SgdHalf):
    keeps_state = True
    def updates(self, turn):
        sums = self.stacked(turn.states, "sum") + self.train(turn)
        for state, total in zip(turn.states, sums):
            state["sum"] = total
        return sums

class Summing(StepStrategy):
    client = Client
    def step(self, model, update):
        return model + update

class Tight(Randomizer):
    law = "gaussian"
    factor: Positive = 1.0
    def norm(self, update):
        return self.factor * float(np.sqrt(np.sum(update**2)))
    def unit_noise(self, size, stream):
        return stream.normal(size)
"""


def cell(source):
    names = {"__name__": "__main__"}
    exec(source, names)
    return names


def manifest_of(folder):
    return read_lines(Path(folder) / "ledger.jsonl")[0]["body"]["manifest"]


@pytest.fixture
def study(tiny, tmp_path):
    """An experiment's file, away from the working directory, that names a rule beside it."""
    (tmp_path / "my study").mkdir()
    (tmp_path / "my study/rules.py").write_text(RULE)
    content = tiny | {"rounds": 1, "strategy": {"rule": "rules.py:Scaled"}}
    (tmp_path / "my study/mine.toml").write_text(tomli_w.dumps(content))
    return tmp_path / "my study/mine.toml"


def test_a_file_is_found_beside_the_experiment_and_gets_its_options(study, tiny):
    plain = weights_of(fedpriv.run(tiny | {"rounds": 1, "training": {"learning_rate": 0.05}}))
    assert weights_of(fedpriv.run(study)) == pytest.approx(2 * plain, abs=1e-6)
    tripled = fedpriv.run(study, overrides={"strategy.rule_options.factor": 3})
    assert weights_of(tripled) == pytest.approx(3 * plain, abs=1e-6)


def test_a_runs_record_names_the_file_its_digest_and_its_defaults(study):
    first = fedpriv.run(study, out="first")
    stored = tomllib.loads(Path("first/experiment.toml").read_text())["strategy"]
    assert stored["rule"] == f"{study.parent / 'rules.py'}:Scaled"
    assert stored["rule_options"] == {"factor": 2.0}
    digest = hashlib.sha256((study.parent / "rules.py").read_bytes()).hexdigest()
    assert manifest_of("first")["code"] == {"strategy.rule": f"sha256:{digest}"}
    assert (weights_of(fedpriv.run("first/experiment.toml")) == weights_of(first)).all()


def test_an_edited_file_is_loaded_anew(study):
    before, digests = weights_of(fedpriv.run(study)), load_experiment(study).code_digests
    (study.parent / "rules.py").write_text(RULE.replace("2.0", "4.0"))
    assert weights_of(fedpriv.run(study)) == pytest.approx(2 * before, abs=1e-6)
    assert load_experiment(study).code_digests != digests


def test_files_can_be_moved_with_their_experiment(study, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = "from torch.nn import *\nmake = lambda: Sequential(Flatten(), Linear(784, 10))"
    (study.parent / "model_beside.py").write_text(source)
    changes = {"model.name": "model_beside:make"}
    experiment, expected = load_experiment(study, changes), fedpriv.run(study, overrides=changes)
    files = plugin_files(experiment)
    assert [file.name for file in files] == ["model_beside.py", "rules.py"]
    (tmp_path / "bundle").mkdir()
    moved = {file: file.rename(tmp_path / "bundle" / file.name).name for file in files}
    # A loaded experiment does not need its files any more.
    (tmp_path / "bundle/e.toml").write_text(tomli_w.dumps(content_with_files(experiment, moved)))
    assert (weights_of(fedpriv.run("bundle/e.toml")) == weights_of(expected)).all()


def test_a_notebooks_class_is_recorded_as_one(tiny, monkeypatch):
    fedpriv.run(tiny, overrides={"strategy.rule": cell(RULE)["Scaled"]}, out="run")
    assert manifest_of("run")["experiment"]["strategy"]["rule"].startswith("<notebook>:Scaled")
    with pytest.raises(fedpriv.InputError, match=r"only in this notebook.*file\.py:Scaled"):
        plugin_files(load_experiment("run/experiment.toml"))
    monkeypatch.setattr(plugins, "_IN_MEMORY", {})
    with pytest.raises(fedpriv.InputError, match="was a class in a notebook"):
        fedpriv.run("run/experiment.toml")


def test_a_cell_that_is_run_again_gives_a_class_of_its_own(tiny):
    old, new = cell(RULE)["Scaled"], cell(RULE.replace("2.0", "4.0"))["Scaled"]
    runs = [fedpriv.run(tiny | {"rounds": 1, "strategy": {"rule": r}}) for r in (old, new, old)]
    assert weights_of(runs[1]) == pytest.approx(2 * weights_of(runs[0]), abs=1e-6)
    assert (weights_of(runs[2]) == weights_of(runs[0])).all()


def test_a_change_to_a_notebooks_client_half_changes_the_digest(tiny):
    sources = (CELL_FOR_WORKERS, CELL_FOR_WORKERS.replace("+ self.train", "- self.train"))
    loaded = [load_experiment(tiny | {"strategy": cell(source)["Summing"]}) for source in sources]
    assert loaded[0].code_digests != loaded[1].code_digests


def test_an_installed_class_goes_by_its_entry_point(tiny):
    experiment = load_experiment(tiny, {"strategy.rule": GeometricMedian})
    assert (experiment.content()["strategy"]["rule"], experiment.code) == ("geometric-median", {})


def test_naming_another_part_drops_the_options_that_it_lacks(tiny):
    resolved = load_experiment(tiny, {"strategy.rule": "geometric-median"}).content()
    changed = load_experiment(resolved, {"strategy.rule": "centered-clipping"}).content()
    assert changed["strategy"]["rule_options"] == {"steps": 3, "radius": 100.0}


def test_an_option_may_be_called_after_a_kind(tiny):
    class Own(StepStrategy):
        rule: str = "first"

        def step(self, model, update):
            return model

    experiment = load_experiment(tiny | {"strategy": {"name": Own, "rule": "second"}})
    assert experiment.content()["strategy"]["rule"] == "second"


class Unfinished(Rule):
    pass


class WithOption(Rule):
    factor: Positive = 1.0

    def aggregate(self, updates, malicious, state):
        return Verdict(updates[0, :1])


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        ({"rule": WithOption, "rule_options": {"factor": -1}}, "rule_options.factor = -1.*above 0"),
        ({"rule": WithOption, "rule_options": {"factor": "2"}}, "written like 4 or 0.5"),
        ({"rule": WithOption, "rule_options": {"facter": 2}}, "mean strategy.rule_options.factor"),
        ({"rule": WithOption()}, "Give the class itself"),
        ({"rule": Unfinished}, r"test_plugin_loading\.py:\d+: Unfinished lacks aggregate"),
        ({"name": WithOption}, "not a strategy.*fedpriv.plugins.Strategy"),
        ({"rule": "rules.py"}, "names no class"),
        ({"rule": "absent.py:Scaled"}, "cannot be read.*No such file"),
        ({"rule": "rules.py:Scald"}, "It defines Scaled"),
        ({"rule": "syntax.py:Scaled"}, r"syntax\.py:3: SyntaxError"),
        ({"rule": "raising.py:Scaled"}, r"raising\.py:8: ZeroDivisionError"),
        ({"rule": "importing.py:Scaled"}, r"importing\.py:1: ModuleNotFound.*several files"),
    ],
)
def test_a_mistake_gets_its_place_and_its_fix(tiny, strategy, message):
    Path("rules.py").write_text(RULE)
    Path("syntax.py").write_text(RULE.replace("(Rule):", "(Rule)"))
    Path("raising.py").write_text(f"{RULE}1 / 0\n")
    Path("importing.py").write_text("import my_helpers\n")
    with pytest.raises(fedpriv.InputError, match=message):
        load_experiment(tiny | {"strategy": strategy})


def test_a_file_may_have_a_byte_order_mark_and_windows_line_ends(study):
    (study.parent / "rules.py").write_bytes(RULE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert fedpriv.run(study).summary["status"] == "completed"


def test_a_verdict_of_the_wrong_shape_is_not_broadcast(tiny):
    with pytest.raises(
        fedpriv.RunError, match=r"test_plugin_loading\.py:\d+: The verdict's update"
    ):
        fedpriv.run(tiny, overrides={"strategy.rule": WithOption})


def test_a_name_that_two_packages_provide_is_refused(tiny, monkeypatch):
    rival, listed = EntryPoint("krum", "other:Krum", "fedpriv.rule"), plugins._entry_points
    monkeypatch.setattr(
        plugins, "_entry_points", lambda kind: [*listed(kind), *[rival] * (kind == "rule")]
    )
    with pytest.raises(fedpriv.InputError, match=r"several installed packages.*other:Krum"):
        load_experiment(tiny, {"strategy.rule": "krum"})


@pytest.mark.slow
@pytest.mark.skipif(not resources.ray_is_available(), reason="needs Ray")
def test_files_and_cells_give_the_same_model_on_rays_workers(tiny, monkeypatch):
    monkeypatch.setattr(resources, "machine_limits", lambda: (2, 10**10))
    Path("parts.py").write_text(FOR_WORKERS)
    names = cell(CELL_FOR_WORKERS)
    changes = LOCAL | {
        "strategy.name": names["Summing"],
        "privacy.randomizer": names["Tight"],
        "privacy.randomizer_options.factor": 2.0,
        "privacy.encoder": "parts.py:Short",
        "model.name": "parts.py:Net",
    }
    here = fedpriv.run(tiny, overrides=changes | {"engine.backend": "local"})
    there = fedpriv.run(tiny, overrides=changes | {"engine": {"backend": "ray", "workers": 1}})
    assert there.summary["engine"]["backend"] == "ray"
    assert (weights_of(there) == weights_of(here)).all()
