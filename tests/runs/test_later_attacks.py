import json
import shutil
from pathlib import Path

import pytest
import tomli_w
from visits import COLUMNS, experiment_for, saved, visits

import fedpriv
from support import LOCAL, write_idx

ATTACKS = [{"name": "membership", "references": 2}, {"name": "inversion", "clients": 8}]
ONE_IMAGE_EACH = LOCAL | {
    "data.clients": 300,
    "privacy.noise_multiplier": 1e-3,
    "sampling.rate": 0.1,
}


@pytest.fixture
def recorded(tiny):
    return fedpriv.run(tiny, overrides=ONE_IMAGE_EACH | {"attacks": ATTACKS}, out="run")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_recorded_and_replayed_views_give_the_runs_own_results(recorded):
    for replay, source in ((False, "recorded"), (True, "replayed")):
        again = fedpriv.attack("run", replay=replay).summary
        assert (again["leakage"], again["views"]) == (recorded.summary["leakage"], source)
        assert again["warnings"] == recorded.summary["warnings"]


def test_a_run_without_attacks_is_played_again_and_its_files_stay(
    tiny, recorded, command, tmp_path
):
    fedpriv.run(tiny, overrides=ONE_IMAGE_EACH, out="plain")
    before = contents(tmp_path / "plain")
    for folder in ("attack", "attack-2"):
        done = command("attack", "plain", "--attack", "inversion", "--set", "attacks.0.clients=8")
        assert (done.status, "leakage found" in done.out) == (0, True)
        summary = json.loads((tmp_path / "plain" / folder / "summary.json").read_text())
        assert summary["leakage"] == recorded.summary["leakage"][1:]
        assert "Without the defence" in (tmp_path / "plain" / folder / "report.html").read_text()
    assert contents(tmp_path / "plain") == before


def test_a_secure_run_is_attacked_on_what_it_recorded(tiny):
    changes = ONE_IMAGE_EACH | {"attacks": ATTACKS, "privacy.randomness": "secure"}
    own = fedpriv.run(tiny, overrides=changes, out="run").summary["leakage"]
    again = fedpriv.attack("run").summary["leakage"]
    # The controls are trained anew, and repeat only if they are seeded.
    assert again == own
    assert not any("on_a_copy" in found for found in again)
    (fewer,) = fedpriv.attack("run", [{"name": "inversion", "clients": 3}]).summary["leakage"]
    assert fewer["examples"] == own[1]["examples"][:3]
    (more,) = fedpriv.attack("run", [{"name": "inversion", "clients": 9}]).summary["leakage"]
    assert more["on_a_copy"]


def test_a_secure_run_that_recorded_nothing_is_attacked_on_its_model_and_on_a_copy(command):
    table = {"label": "outcome", "client_column": "hospital", "columns": COLUMNS}
    experiment = experiment_for(path=saved(visits(300), "visits.csv"), **table) | {"rounds": 3}
    found = []
    for out in ("one", "other"):
        fedpriv.run(experiment, overrides=LOCAL | {"privacy.randomness": "secure"}, out=out)
        tried = [ATTACKS[0] | {"noise_sweep": [2.0]}, "inversion"]
        found.append(fedpriv.attack(out, tried).summary)
    (model, messages), (other_model, other_messages) = (summary["leakage"] for summary in found)
    assert (model["value"] != other_model["value"], "on_a_copy" in model) == (True, False)
    assert (messages, messages["on_a_copy"]) == (other_messages, True)
    assert all(model[key] == other_model[key] for key in ("control", "noise_sweep"))
    assert messages["examples"] == []
    assert (found[0]["views"], found[0]["warnings"]) == ("copied", found[1]["warnings"])
    done = command("attack", "one")
    assert (done.status, "seeded copy" in " ".join(done.out.split())) == (0, True)
    assert "seeded copy of the run" in Path("one/attack/report.html").read_text()


def test_more_references_than_were_recorded_are_refused_unless_it_is_played_again(
    recorded, command, tmp_path
):
    done = command("attack", "run", "--set", "attacks.0.references=4")
    assert (done.status, "more than the 2 reference models" in done.err) == (2, True)
    assert not (tmp_path / "run/attack").exists()
    more = fedpriv.attack("run", [{"name": "membership"}], replay=True)
    assert more.summary["leakage"][0]["references"] == 4


def test_a_failed_control_is_inconclusive_and_nothing_is_called_safe(tiny, tmp_path):
    fedpriv.run(tiny, overrides=LOCAL | {"training.learning_rate": 0}, out="run")
    (found,) = fedpriv.attack("run", "inversion", out="later").summary["leakage"]
    assert found["verdict"] == found["control"]["verdict"] == "inconclusive"
    page = (tmp_path / "later/report.html").read_text()
    assert "says nothing about the defence" in page
    assert " safe" not in page


def test_a_replay_that_differs_from_the_ledger_says_so(recorded, tmp_path):
    changed = recorded._experiment | {"strategy": {"server_learning_rate": 2.0}}
    (tmp_path / "run/experiment.toml").write_text(tomli_w.dumps(changed))
    again = fedpriv.attack("run", "inversion", replay=True)
    assert "does not give the models in its ledger" in again.summary["warnings"][0]


def test_changed_data_is_refused(tiny, small_data, tmp_path):
    shutil.copytree(small_data, "data")
    fedpriv.run(tiny, overrides={"data.path": "data"}, out="run")
    write_idx(tmp_path / "data/t10k-labels-idx1-ubyte.gz", [0] * 100)
    with pytest.raises(fedpriv.InputError, match="no longer that of the run"):
        fedpriv.attack("run")


def test_bad_input_gets_one_message(tiny, recorded, command, tmp_path):
    fedpriv.run(tiny, out="other")
    shutil.copy("run/views.safetensors", "other")
    cases = {
        ("nowhere",): "does not hold a whole run",
        ("run", "--attack", "inversoin"): 'Did you mean "inversion"',
        ("run", "--set", "privacy.epsilon=1"): "another run",
        ("run", "--out", "run"): "never overwrites",
        ("other",): "another run's",
    }
    for arguments, named in cases.items():
        done = command("attack", *arguments)
        assert (done.status, named in done.err) == (2, True)
    (tmp_path / "run/views.safetensors").write_bytes(b"cut")
    assert "--replay" in command("attack", "run").err
