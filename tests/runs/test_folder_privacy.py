"""A run's folder is its owner's alone, and what it hands to others confirms no guess at a row."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest

import fedpriv
from fedpriv.experiment.schema import load_experiment
from fedpriv.forgetting import forget
from fedpriv.runs import later_attacks, runner
from fedpriv.runs.folder import RunFolder
from support import ROOT, read_lines

SEEDED = {"privacy.randomness": "seeded"}
LOSS_ATTACK = [{"name": "membership", "method": "loss"}]


@pytest.fixture(autouse=True)
def _own_table(monkeypatch):
    for name in ("typed.toml", "visits.csv"):
        shutil.copy(ROOT / "tests/stored/0.1.0" / name, name)
    # The page is made of these alone, and its plots would take most of the time.
    for module in (runner, forget, later_attacks):
        monkeypatch.setattr(module, "render_page", lambda *parts: json.dumps(parts))
    usual = os.umask(0o022)
    yield
    os.umask(usual)


def run(out, changes=None):
    return fedpriv.run("typed.toml", overrides={"rounds": 2, **(changes or {})}, out=out)


def modes_in(folder):
    """Returns the folder's own mode, and those of its files."""
    own, *others = (stat.S_IMODE(p.stat().st_mode) for p in (Path(folder), *Path(folder).iterdir()))
    return own, set(others)


def admitted(folder):
    return read_lines(Path(folder, "ledger.jsonl"))[0]


def change_a_cell():
    header, first, *others = Path("visits.csv").read_text().splitlines()
    cells = first.split(",")
    cells[2] = str(int(cells[2]) + 1)
    Path("visits.csv").write_text("\n".join([header, ",".join(cells), *others]))


@pytest.mark.parametrize("exists", [False, True])
def test_the_folders_of_a_run_an_attack_and_a_forgetting_are_private(exists):
    for name in ("run", "attack", "retrain") if exists else ():
        Path(name).mkdir()
    watched = [{"name": "inversion", "method": "labels"}]
    run("run", {"privacy.mode": "local", "attacks": watched})
    assert {"views.safetensors", "checkpoint-clients-1.msgpack"} <= set(os.listdir("run"))  # noqa: PTH208
    fedpriv.attack("run", LOSS_ATTACK, out="attack")
    fedpriv.forget("run", 0, mode="retrain", out="retrain")
    assert [modes_in(name) for name in ("run", "attack", "retrain")] == [(0o700, {0o600})] * 3


def test_a_folder_with_the_users_other_files_keeps_its_mode_and_theirs():
    Path("mine").mkdir()
    Path("mine/notes.txt").touch()
    run("mine")
    assert stat.S_IMODE(Path("mine/notes.txt").stat().st_mode) == 0o644
    Path("mine/notes.txt").unlink()
    assert modes_in("mine") == (0o755, {0o600})


def test_a_demos_folder_can_be_opened_to_the_host(tiny):
    fedpriv.run(tiny, out="run")
    RunFolder("run", resume=True).open_to_all()
    assert modes_in("run") == (0o755, {0o644})


def test_no_file_holds_the_plain_digest_and_only_one_holds_the_key():
    digest = load_experiment("typed.toml").population.data.sha256
    run("run", {"tracking.tensorboard": "board"})
    fedpriv.attack("run", LOSS_ATTACK, out="attack")
    fedpriv.forget("run", 0, mode="covered", out="covered")
    (key,) = json.loads(Path("run/digest.key").read_text())["keys"]
    written = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert [path for path in written if digest[:12].encode() in written[path]] == []
    assert {path.name for path in written if key.encode() in written[path]} == {"digest.key"}
    keyed = [admitted(name)["body"]["manifest"]["data_hmac"] for name in ("run", "covered")]
    assert keyed[0] != keyed[1]


def test_a_seeded_run_repeats_its_model_under_a_fresh_key_and_its_id_ignores_the_rows():
    # The masks are drawn from the run's id, and do not cancel under a median.
    changes = SEEDED | {"privacy.mode": "correlated", "privacy.masks": "pairwise"}
    changes |= {"strategy.name": "cafcor", "strategy.rule": "median"}
    for name in "abc":
        if name == "c":
            change_a_cell()
        run(name, changes)
    models = [Path(name, "model.safetensors").read_bytes() for name in "abc"]
    assert models[0] == models[1]
    assert len({admitted(name)["body"]["manifest"]["data_hmac"] for name in "abc"}) == 3
    assert len({admitted(name)["run"] for name in "abc"}) == 1


def test_the_key_is_needed_to_know_the_data_again_but_not_to_verify():
    run("run")
    fedpriv.forget("run", 0, mode="covered", out="covered")
    uses = (
        lambda: fedpriv.attack("run", LOSS_ATTACK),
        lambda: fedpriv.forget("run", 1, mode="retrain"),
        lambda: fedpriv.run("run", resume=True),
        lambda: fedpriv.forget("covered", 1, mode="retrain"),
    )
    assert all(use().summary["status"] == "completed" for use in uses)
    change_a_cell()
    for use in uses:
        with pytest.raises(fedpriv.InputError, match="data is no longer"):
            use()
    for name in ("run", "covered"):
        Path(name, "digest.key").unlink()
        assert fedpriv.verify(name)
    for use in uses:
        with pytest.raises(fedpriv.InputError, match=r"digest\.key is missing"):
            use()


def test_a_kill_between_the_key_and_the_ledgers_first_line_strands_nothing():
    run("whole")
    Path("run").mkdir()
    shutil.copy("whole/digest.key", "run")
    Path("run/ledger.jsonl").write_bytes(Path("whole/ledger.jsonl").read_bytes()[:500])
    fedpriv.run("typed.toml", overrides={"rounds": 2}, out="run", resume=True)
    assert fedpriv.verify("run")
    assert Path("run/digest.key").read_bytes() != Path("whole/digest.key").read_bytes()
