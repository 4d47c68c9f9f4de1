"""A study on a user's files repeats, keeps no digest of them, and recommends secret noise."""

import json
from pathlib import Path

import numpy as np
import pytest
from visits import COLUMNS, experiment_for, saved, visits

import fedpriv
from fedpriv.data.dataset import Dataset, DataSource
from fedpriv.experiment.schema import load_experiment
from fedpriv.studies.arms import arms_of
from fedpriv.studies.comparing import Schedule
from fedpriv.studies.comparison import Comparison
from fedpriv.studies.study import read_study


class Hospitals(DataSource):
    """A plugin's source that states its number of clients."""

    def client_count(self):
        return 3

    def load(self, randomness):
        rows = np.arange(60)
        inputs = (rows[:, None] % 2).astype(np.float32)
        counts = {"train_count": 45, "classes": 2}
        return Dataset(inputs=inputs, labels=rows % 2, owners=rows % 3, sha256="", **counts)


def study_of(privacy=None, **data):
    table = {"label": "outcome", "client_column": "hospital", "columns": COLUMNS} | data
    base = experiment_for(path=saved(visits(90)), **table) | {"rounds": 1}
    base["privacy"] = {"mode": "central", "noise_multiplier": 1.0} | (privacy or {})
    return {"base": base, "seeds": [0], "limits": {}}


def cells_in(folder):
    return sorted(Path(folder, "cells").glob("*.json"))


@pytest.fixture
def without_plots(monkeypatch):
    monkeypatch.setattr(Comparison, "_figures", [])


def test_it_repeats_says_simulated_and_recommends_secret_noise():
    study = study_of() | {"columns": ["auc"]}
    first, again = fedpriv.compare(study, out="s"), fedpriv.compare(study)
    assert first.table.drop(columns="seconds").equals(again.table.drop(columns="seconds"))
    assert first.table["simulated"].all()
    assert repr(first).count("(simulated)") == 2
    assert "(simulated)" in Path("s/table.tex").read_text()
    assert "against epsilon (simulated)" in Path("s/report.html").read_text()
    assert "randomness" not in Path("s/best.toml").read_text()
    claim = fedpriv.run("s/best.toml").summary["privacy"][0]
    assert (claim["simulated"], claim["epsilon"]) == (False, first.table["epsilon_public"][0])


@pytest.mark.parametrize(
    ("privacy", "adjacency", "resolved"),
    [
        ({"randomness": "seeded"}, "replace", "replace"),
        ({"secure_aggregation": True, "masks": "simulated"}, "replace", "replace"),
        ({}, "add-remove", "zero-out"),
    ],
)
def test_the_best_leaves_out_what_only_a_simulation_allows(privacy, adjacency, resolved):
    study = study_of(privacy) | {"adjacency": adjacency}
    study["base"]["data"] = {"name": Hospitals}
    best = load_experiment(fedpriv.compare(study).best)
    assert (best.privacy.is_secure, best.plan.guarantee.adjacency) == (True, resolved)


def test_the_folder_is_private_and_confirms_no_guess(without_plots, monkeypatch):
    study = study_of()
    for out in ("one", "other"):
        fedpriv.compare(study, out=out)
    assert [Path(p).stat().st_mode & 0o777 for p in ("one", "one/cells/key")] == [0o700, 0o600]
    assert cells_in("one")[0].name != cells_in("other")[0].name
    digest = load_experiment(study["base"]).population.data.sha256
    files = (path for path in Path("one").rglob("*") if path.is_file())
    assert not any(digest in path.read_text() for path in files)
    monkeypatch.delattr("fedpriv.studies.cells.run_cell")
    assert not fedpriv.compare(study, out="one").errors
    Path("one/cells/key").write_text("{")
    with pytest.raises(fedpriv.InputError, match="key is damaged"):
        fedpriv.compare(study, out="one")


def test_cells_from_before_there_was_a_key_are_kept_under_one(without_plots, monkeypatch):
    study = study_of()
    fedpriv.compare(study, out="s")
    (cell,), (arm,) = cells_in("s"), arms_of(read := read_study(study))
    bare, stored = Schedule(read, [arm]).final_cell(arm, 0, 0)[0], json.loads(cell.read_text())
    stored["summary"]["data"]["sha256"] = "the digest"
    cell.rename(cell.with_stem(bare)).write_text(json.dumps(stored))
    Path("s/cells/key").unlink()
    monkeypatch.delattr("fedpriv.studies.cells.run_cell")
    fedpriv.compare(study, out="s")
    (cell,) = cells_in("s")
    assert (bare in cell.name, "the digest" in cell.read_text()) == (False, False)


def test_a_note_tells_of_variants_with_different_test_rows():
    """A client that is one person is split by rows, unless the roster is hidden."""
    study = study_of({"unit": "person"}, person_column="hospital", test_share=0.4)
    study["base"]["training"] = {"steps": 1}
    hidden = {"name": "hidden", "set": {"privacy.population": 5}}
    local = {"name": "local", "set": {"privacy.mode": "local"}}
    for other, differ in ((hidden, True), (local, False)):
        said = repr(fedpriv.compare(study | {"variants": [{"name": "open"}, other]}))
        assert ("different test rows" in said) == differ
