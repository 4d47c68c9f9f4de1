"""The Merkle root, the keys, and what a signer leaves on the disk."""

import hashlib
import os
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import fedpriv
from fedpriv.ledger.entries import Ledger
from fedpriv.ledger.signatures import (
    MerkleTree,
    Signer,
    read_private_key,
    read_public_key,
    write_new_key,
)
from fedpriv.runs import runner
from support import CENTRAL, read_lines


@pytest.fixture(autouse=True)
def _no_plots(monkeypatch):
    monkeypatch.setattr(runner, "render_page", lambda *_: "report")


def root_of(leaves):
    """The definition in RFC 6962."""
    if len(leaves) == 1:
        return leaves[0]
    left = 2 ** ((len(leaves) - 1).bit_length() - 1)
    return hashlib.sha256(b"\x01" + root_of(leaves[:left]) + root_of(leaves[left:])).digest()


def test_the_growing_tree_has_the_defined_root_at_every_count():
    tree, leaves = MerkleTree(), [hashlib.sha256(bytes([n])).digest() for n in range(70)]
    for count, leaf in enumerate(leaves, start=1):
        tree.add(leaf)
        assert tree.root == root_of(leaves[:count])


def test_a_checkpoint_has_the_reference_root_and_signature():
    signer = Signer(Path("ledger.jsonl"), Ed25519PrivateKey.from_private_bytes(bytes(32)))
    ledger = Ledger("r", None, signer)
    for number, kind in enumerate(("admit", "charge", "final")):
        ledger.append(kind, number, {})
    ledger.sign()
    (signed,) = read_lines(Path("ledger.jsonl.sig"))
    assert signed["root"] == "f1eaa6aafc5a9e254ba645d3688d39da851cd0b57fd335976269c33d64ecf876"
    assert signed["signature"].startswith("755b932a15a1d149")


def test_one_seed_gives_one_ledger_and_a_new_key_that_is_stored_nowhere(tiny, monkeypatch):
    made, generate = [], Ed25519PrivateKey.generate
    monkeypatch.setattr(Ed25519PrivateKey, "generate", lambda: made.append(generate()) or made[-1])
    for out in ("a", "b"):
        fedpriv.run(tiny, overrides=CENTRAL, out=out)
    assert Path("a/ledger.jsonl").read_bytes() == Path("b/ledger.jsonl").read_bytes()
    first, second = (read_lines(Path(out, "ledger.jsonl.sig")) for out in ("a", "b"))
    # After admit, each release and final, and then the seal.
    assert [line["count"] for line in first] == [1, 3, 5, 6, 6]
    assert first[-1]["key"] == made[0].public_key().public_bytes_raw().hex() != second[-1]["key"]
    stored = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
    for secret in (key.private_bytes_raw() for key in made):
        assert not any(form in stored for form in (secret, secret.hex().encode(), b"PRIVATE KEY"))


@pytest.mark.parametrize(("changes", "syncs"), [(CENTRAL, 1), ({}, 0)])
def test_a_round_waits_for_the_disk_only_for_its_charge(tiny, monkeypatch, changes, syncs):
    calls = []
    monkeypatch.setattr(os, "fsync", calls.append)
    monkeypatch.setattr("fedpriv.runs.checkpointer._SECONDS_BETWEEN_CHECKPOINTS", 10**6)
    fedpriv.run(tiny, overrides=changes | {"rounds": 2}, out="short")
    in_the_short = len(calls)
    fedpriv.run(tiny, overrides=changes | {"rounds": 5}, out="long")
    assert len(calls) - 2 * in_the_short == 3 * syncs


def test_keygen_writes_a_pair_for_its_owner_alone_and_overwrites_nothing(command):
    assert command("keygen", "keys/me.pem").status == 0
    private = Path("keys/me.pem")
    assert read_private_key(private).public_key() == read_public_key("keys/me.pem.pub")
    assert os.name != "posix" or private.stat().st_mode & 0o077 == 0
    before = private.read_bytes()
    assert command("keygen", private).status == 2
    assert private.read_bytes() == before


def test_a_key_that_cannot_sign_is_refused_before_any_work(tiny):
    write_new_key(Path("me.pem"))
    write_new_key(Path("run/inside.pem"))
    for name, key, lock in (
        ("locked.pem", Ed25519PrivateKey.generate(), pem.BestAvailableEncryption(b"word")),
        ("curve.pem", ec.generate_private_key(ec.SECP256R1()), pem.NoEncryption()),
    ):
        Path(name).write_bytes(key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, lock))
    for key, words in (
        ("none.pem", "cannot be read"),
        ("me.pem.pub", "not its .pub"),
        ("locked.pem", "without a password"),
        ("curve.pem", "not a private Ed25519"),
        ("run/inside.pem", "is inside"),
        (Path("me.pem").read_bytes(), "^key is of type bytes"),
        (Path("me.pem").read_text(), "^key is a key's text"),
    ):
        with pytest.raises(fedpriv.InputError, match=words):
            fedpriv.run(tiny, out="run", key=key)
    with pytest.raises(fedpriv.InputError, match="Give `out`"):
        fedpriv.run(tiny, key="me.pem")
    assert not Path("run/ledger.jsonl").exists()
