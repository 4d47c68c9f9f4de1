import hashlib
import io
import json

import pytest

import fedpriv
from fedpriv.ledger.entries import Ledger, leaf_hash, read_ledger
from fedpriv.privacy.claims import state_claims
from support import CENTRAL, LOCAL, federation_of, read_lines


def test_entries_have_the_reference_bytes():
    file = io.BytesIO()
    ledger = Ledger("r", file)
    for number, kind in enumerate(("admit", "charge", "final")):
        ledger.append(kind, number, {})
    leaves = [bytes.fromhex(leaf_hash(line)) for line in file.getvalue().splitlines()]
    assert leaves[0].hex() == "9ceac1077c165c5ca0519cc7b0e51ad2cd1a50ad6edc9d253c8b7b20e60aa279"
    left = hashlib.sha256(b"\x01" + leaves[0] + leaves[1]).digest()
    root = hashlib.sha256(b"\x01" + left + leaves[2]).hexdigest()
    assert root == "f1eaa6aafc5a9e254ba645d3688d39da851cd0b57fd335976269c33d64ecf876"


def test_a_central_ledger_charges_each_round_and_hides_seed_and_cohort(tiny, tmp_path):
    changes = CENTRAL | {"seed": 918273645, "sampling.rate": 0.5}
    fedpriv.run(tiny, overrides=changes, out="run")
    path = tmp_path / "run/ledger.jsonl"
    entries = read_lines(path)
    kinds = [entry["type"] for entry in entries]
    assert kinds == ["admit", "charge", "release", "charge", "release", "final"]
    assert [entry["seq"] for entry in entries] == list(range(6))
    assert entries[1]["body"] == {
        "clip_norm": "0.5",
        "release": {
            "law": "gaussian",
            "noise_multiplier": "1.0",
            "rate": "0.5",
            "sampling": "poisson",
            "steps": 1,
        },
    }
    model = (tmp_path / "run/model.safetensors").read_bytes()
    assert entries[-1]["body"]["model_sha256"] == hashlib.sha256(model).hexdigest()
    assert "918273645" not in path.read_text()
    for line in path.read_text().splitlines():
        json.loads(line, parse_float=pytest.fail)


def test_the_charge_is_on_disk_before_any_client_is_asked(tiny, tmp_path, monkeypatch):
    path, seen = tmp_path / "ledger.jsonl", []
    with path.open("wb") as file:
        federation = federation_of(tiny, CENTRAL, Ledger("r", file))
        half = federation.transport.app.half
        updates = half.updates
        monkeypatch.setattr(half, "updates", lambda t: seen.append(read_lines(path)) or updates(t))
        federation.run_round()
    assert [(entry["type"], entry["round"]) for entry in seen[0]] == [("charge", 1)]


@pytest.mark.parametrize("privacy", [CENTRAL, LOCAL], ids=["central", "local"])
@pytest.mark.parametrize(
    ("strategy", "ending", "status", "charged"),
    [
        ("spread-norms", None, "completed", 5),
        ("raising", fedpriv.RunError, "failed", 3),
        ("interrupting", KeyboardInterrupt, "interrupted", 3),
    ],
)
def test_however_a_run_ends_its_ledger_gives_its_epsilon(
    tiny, tmp_path, sample_plugins, privacy, strategy, ending, status, charged
):
    changes = privacy | {"rounds": 5, "strategy.name": strategy}
    if ending:
        with pytest.raises(ending):
            fedpriv.run(tiny, overrides=changes, out="run")
    else:
        fedpriv.run(tiny, overrides=changes, out="run")
    summary, stored = fedpriv.load("run").summary, read_ledger(tmp_path / "run/ledger.jsonl")
    public = summary["privacy"][0]
    assert summary["status"] == status
    assert vars(state_claims(stored.guarantee, stored.spending)[0]) == public
    assert public["epsilon"] == fedpriv.epsilon(
        sampling="all",
        rate=1,
        noise_multiplier=1,
        rounds=charged,
        delta=1e-5,
        adjacency=public["adjacency"],
    )


def test_a_torn_last_line_is_ignored_but_a_missing_line_is_not(tiny, tmp_path):
    fedpriv.run(tiny, overrides=CENTRAL, out="run")
    path = tmp_path / "run/ledger.jsonl"
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[:3]) + lines[3][:20])
    assert read_ledger(path).spending.events.total() == 1
    path.write_bytes(b"".join(lines[:1] + lines[2:]))
    with pytest.raises(fedpriv.InputError, match="line 2 does not follow"):
        read_ledger(path)
