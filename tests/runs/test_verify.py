"""`fedpriv verify` passes every untouched kind of run, and fails every altered one."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import tomli_w
from flower_apps import served, shifting_client, zeros
from resumable import EXPERIMENTS, Killed, stopped
from visits import COLUMNS, experiment_for, saved, visits

import fedpriv
from deployments import DirectLink, images, run_folder, write
from fedpriv.flower import PrivateStrategy
from fedpriv.forgetting import forget
from fedpriv.ledger.entries import canonical, leaf_hash
from fedpriv.ledger.signatures import MerkleTree, Signer, leaf_of, write_new_key
from fedpriv.runs import checkpointer, runner
from fedpriv.runs.folder import digests_in
from support import CENTRAL, read_lines

SECURE = {"privacy.randomness": "secure"}
LEDGER, SIGNATURES = Path("run/ledger.jsonl"), Path("run/ledger.jsonl.sig")
STOPS = {"guard.max_epsilon": 7.0, "rounds": 4}


@pytest.fixture(autouse=True)
def _no_plots(monkeypatch):
    for module in (runner, forget):
        monkeypatch.setattr(module, "render_page", lambda *_: "report")


@pytest.fixture
def keys():
    for name in ("mine", "other"):
        write_new_key(Path(name))


@pytest.fixture
def restore(tiny):
    """Leaves a private run in `run`, and returns a function that makes it untouched again."""
    fedpriv.run(tiny, overrides=CENTRAL, out="run")
    shutil.copytree("run", "untouched")
    return lambda: shutil.copytree("untouched", "run", dirs_exist_ok=True)


def failed(path="run", key=None):
    verdict = fedpriv.verify(path, key=key)
    names = {check["name"] for check in verdict.checks if not check["passed"]}
    assert bool(verdict) == verdict.passed == (not names)
    return names


def write_chained(entries):
    """Writes a ledger as a forger would, with the chain computed again."""
    lines = []
    for seq, entry in enumerate(entries):
        previous = leaf_hash(lines[-1]) if lines else "0" * 64
        lines.append(canonical(entry | {"seq": seq, "prev": previous}))
    LEDGER.write_bytes(b"".join(line + b"\n" for line in lines))


def sign_anew():
    """Does what the key's holder can, so that only the checks of content are left."""
    SIGNATURES.unlink()
    tree, signer, run_id = MerkleTree(), Signer(LEDGER), read_lines(LEDGER)[0]["run"]
    for line in LEDGER.read_bytes().splitlines():
        tree.add(leaf_of(line))
        signer.checkpoint(run_id, tree)
    signer.seal(run_id, tree, digests_in(Path("run")))


def alterations(entries):
    for at, entry in enumerate(entries):
        before, after = entries[:at], entries[at + 1 :]
        yield before + after
        yield before
        yield [*before, entry, entry, *after]
        yield [*before, entry | {"body": entry["body"] | {"note": 1}}, *after]
        if after:
            yield [*before, after[0], entry, *after[1:]]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        CENTRAL | SECURE,
        CENTRAL | STOPS,
        CENTRAL | {"strategy.server_learning_rate": 1e100},
        {"strategy.name": "local-only"},
        *(EXPERIMENTS[name] for name in ("fedavg local", "fedavg records", "cafcor sampled")),
        *(EXPERIMENTS[name] for name in ("private-fedrep linear", "secemb distributed")),
    ],
    ids=[
        "none",
        "secure",
        "stopped",
        "diverged",
        "silent",
        "local",
        "records",
        "skipping",
        "opening",
        "dropouts",
    ],
)
def test_an_untouched_run_passes_with_the_epsilon_of_its_summary(tiny, changes):
    summary = fedpriv.run(tiny, overrides=changes, out="run").summary
    assert failed() == set()
    assert fedpriv.verify("run").privacy == summary["privacy"]
    assert (summary["status"] == "stopped") == ("guard.max_epsilon" in changes)


def test_no_change_to_the_ledger_passes_whatever_is_done_to_chain_and_signatures(restore):
    entries, signatures = read_lines(LEDGER), SIGNATURES.read_bytes().splitlines(keepends=True)
    for altered in alterations(entries):
        LEDGER.write_bytes(b"".join(canonical(entry) + b"\n" for entry in altered))
        SIGNATURES.write_bytes(b"".join(signatures))
        assert failed() & {"chain", "signatures"}
        write_chained(altered)
        for kept in range(len(signatures) + 1):
            SIGNATURES.write_bytes(b"".join(signatures[:kept]))
            assert failed() & {"chain", "signatures", "ending"}


def test_a_bit_changed_in_any_bound_file_fails(restore):
    for name, check in {
        "model.safetensors": "model",
        "ledger.jsonl": "chain",
        "ledger.jsonl.sig": "signatures",
        **dict.fromkeys(digests_in(Path("run")), "files"),
    }.items():
        content = bytearray((path := Path("run", name)).read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
        assert check in failed(), name
        path.unlink()
        assert bool(failed()) == (name not in ("metrics.jsonl", "report.html")), name
        restore()
    assert failed() == set()


def test_other_damage_to_the_ends_of_ledger_and_signatures_fails(restore):
    for path, damage, check in (
        (LEDGER, lambda old: old[:-9], "ending"),
        (LEDGER, lambda old: old + b'{"body"', "ending"),
        (LEDGER, lambda old: old + b"[]\n", "chain"),
        (LEDGER, lambda old: old[:-2] + b" }\n", "chain"),
        (SIGNATURES, lambda old: old.split(b"\n", 1)[1], "signatures"),
        (SIGNATURES, lambda old: old[:-9], "signatures"),
    ):
        path.write_bytes(damage(path.read_bytes()))
        assert check in failed()
        restore()


def test_windows_line_ends_change_nothing(restore):
    for path in (path for path in Path("run").iterdir() if path.suffix != ".safetensors"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert failed() == set()


def test_a_validly_signed_run_fails_for_what_it_holds(tiny):
    fedpriv.run(tiny, overrides=CENTRAL | STOPS, out="run")
    shutil.copytree("run", "untouched")
    entries = read_lines(LEDGER)
    at = {entry["type"]: entry["seq"] for entry in entries}
    late = [entries[at[kind]] | {"round": 4} for kind in ("charge", "release")]
    for altered, checks in (
        (entries, set()),
        (entries[:1] + entries[2:], {"transitions", "commands", "epsilon"}),
        (entries[: at["ack"]] + entries[-1:], {"commands"}),
        (entries[:-1] + late + entries[-1:], {"transitions", "epsilon"}),
        (entries + entries[-1:], {"transitions"}),
    ):
        write_chained(altered)
        sign_anew()
        assert failed() == checks
    for name, old, new, check in (
        ("summary.json", '"epsilon": 6.', '"epsilon": 2.', "epsilon"),
        ("summary.json", '"unit": "client"', '"unit": "person"', "epsilon"),
        ("summary.json", '"stopped"', '"completed"', "ending"),
        ("experiment.toml", "clip_norm = 0.5", "clip_norm = 0.4", "experiment"),
    ):
        path = shutil.copytree("untouched", Path("run"), dirs_exist_ok=True) / name
        path.write_text(path.read_text().replace(old, new))
        sign_anew()
        assert failed() == {check}


def test_only_a_given_key_shows_origin_and_catches_a_run_that_was_signed_anew(tiny, keys, command):
    Path("tiny.toml").write_text(tomli_w.dumps(tiny))
    assert command("run", "tiny.toml", "--out", "run", "--key", "mine").status == 0
    alone, with_key = command("verify", "run"), command("verify", "run", "--key", "mine.pub")
    assert (alone.status, "shows consistency, not origin" in alone.out) == (0, True)
    assert (with_key.status, "This shows origin" in with_key.out) == (0, True)
    assert "do not prove that noise was added" in with_key.out
    assert not json.loads(command("verify", "run", "--json").out)["shows_origin"]
    assert command("verify", "run", "--key", "other.pub").status == 1
    for wrong in (
        ["run", "--key", "mine"],
        ["run", "--key", "none"],
        ["none"],
        ["tiny.toml"],
        ["."],
    ):
        assert command("verify", *wrong).status == 2
    owner = read_lines(SIGNATURES)[-1]["key"]
    sign_anew()
    assert (failed(), failed(key="mine.pub")) == (set(), {"key"})
    forger = read_lines(SIGNATURES)[-1]["key"]
    SIGNATURES.write_text(SIGNATURES.read_text().replace(forger, owner))
    assert failed(key="mine.pub") == {"signatures"}


@pytest.mark.parametrize("changes", [CENTRAL, CENTRAL | SECURE], ids=["seeded", "secure"])
@pytest.mark.parametrize("by", [Killed, KeyboardInterrupt])
@pytest.mark.parametrize("after", [("release", 2), ("command", 3)], ids=lambda entry: entry[0])
def test_a_stopped_run_passes_once_it_has_an_ending(tiny, changes, by, after):
    with stopped(*after, by=by):
        fedpriv.run(tiny, overrides=changes | STOPS, out="run")
    assert ("incomplete" in repr(fedpriv.verify("run"))) == bool(failed()) == (by is Killed)
    fedpriv.run("run", resume=True)
    assert failed() == set()
    assert len({line["key"] for line in read_lines(SIGNATURES)}) == 2
    assert any("was resumed" in said for said in fedpriv.verify("run").statements)


def test_a_kill_at_every_sync_never_passes_and_resumes_to_a_pass(tiny, monkeypatch):
    with stopped("release", 1, by=KeyboardInterrupt):
        fedpriv.run(tiny, overrides=CENTRAL, out="run")
    copies = []
    with monkeypatch.context() as patch:
        patch.setattr(checkpointer, "_SECONDS_BETWEEN_CHECKPOINTS", 10**6)
        patch.setattr(
            os, "fsync", lambda _: copies.append(shutil.copytree("run", f"{len(copies)}"))
        )
        fedpriv.run("run", resume=True)
    assert len(copies) > 10
    for copy in copies:
        assert failed(copy)
        fedpriv.run(copy, resume=True)
        assert failed(copy) == set()


def test_a_resume_needs_the_lasting_key_and_signs_no_altered_ledger(tiny, keys):
    with stopped("charge", 3):
        fedpriv.run(tiny, overrides=CENTRAL | SECURE | {"rounds": 3}, out="run", key="mine")
    with pytest.raises(fedpriv.InputError, match="signed with a lasting key"):
        fedpriv.run("run", resume=True)
    entries = read_lines(LEDGER)
    write_chained([entries[0], entries[1] | {"round": 2}, *entries[2:]])
    with pytest.raises(fedpriv.InputError, match="not the one that was signed"):
        fedpriv.run("run", resume=True, key="mine")
    write_chained(entries)
    fedpriv.run("run", resume=True, key="mine")
    verdict = fedpriv.verify("run", key="mine.pub")
    assert verdict.shows_origin
    assert not any("was resumed" in said for said in verdict.statements)


def test_each_mode_of_forgetting_passes_with_the_composed_epsilon(keys):
    table = {"label": "outcome", "client_column": "hospital", "columns": COLUMNS}
    experiment = experiment_for(path=saved(visits(150), "visits.csv"), **table) | {"rounds": 2}
    first = fedpriv.run(experiment, overrides=CENTRAL | {"training.weight_decay": 0.05}, out="run")
    for mode in ("covered", "estimate", "verified", "retrain"):
        summary = fedpriv.forget("run", 0, mode=mode, out=mode, key="mine").summary
        assert failed(mode, "mine.pub") == set()
        assert fedpriv.verify(mode).privacy == summary["privacy"]
    assert summary["privacy"][0]["epsilon"] > first.summary["privacy"][0]["epsilon"]
    entries = read_lines(LEDGER)
    write_chained(entries[:1] + entries[3:])
    with pytest.raises(fedpriv.InputError, match="damaged"):
        fedpriv.forget("run", 0)
    shutil.rmtree("run")
    summary = Path("estimate").rename("run") / "summary.json"
    summary.write_text(summary.read_text().replace('"certified": false', '"certified": true'))
    sign_anew()
    assert failed() == {"forgetting"}


def test_a_deployed_run_passes_with_the_key_that_its_server_names(small_data):
    experiment = images(small_data, privacy={"mode": "local", "noise_multiplier": 2.0})
    sites = DirectLink(write(Path("deployed").absolute(), experiment))
    server = sites.folder / "server"
    write_new_key(server / "mine")
    with (server / "server.toml").open("a") as settings:
        settings.write('key = "mine"\n')
    sites.run()
    assert failed(run_folder(server), server / "mine.pub") == set()


def test_the_ledger_of_a_private_strategy_passes_alone(keys):
    privacy = {"mode": "central", "noise_multiplier": 1.0}
    strategy = PrivateStrategy(num_nodes=3, privacy=privacy, ledger=LEDGER, key="mine")
    served(lambda grid: strategy.start(grid, zeros(), 2), shifting_client(lambda _: 0.1), 3)
    assert failed(LEDGER, "mine.pub") == failed("run") == set()
    assert fedpriv.verify(LEDGER).privacy == strategy.claims
    write_chained(read_lines(LEDGER)[:-1])
    assert failed(LEDGER) == {"ending", "signatures"}


def test_naming_the_ledger_of_a_folder_skips_no_check(restore):
    Path("run/model.safetensors").write_bytes(b"")
    assert failed(LEDGER) == {"model"}


@pytest.mark.parametrize(("version", "remedy"), [(1, "Run the experiment again"), (99, "Upgrade")])
def test_a_format_that_was_never_released_is_refused_in_one_sentence(restore, version, remedy):
    admit, *later = read_lines(LEDGER)
    write_chained([admit | {"body": admit["body"] | {"format": version}}, *later])
    (check,) = fedpriv.verify("run").checks
    assert (check["passed"], remedy in check["finding"]) == (False, True)
    for use in (
        fedpriv.attack,
        partial(fedpriv.forget, client=0),
        partial(fedpriv.run, resume=True),
    ):
        with pytest.raises(fedpriv.InputError, match=f"format {version}, .*{remedy}"):
            use("run")
