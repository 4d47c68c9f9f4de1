"""Signatures over a ledger's Merkle root.

They have a file of their own, so that one seed gives one ledger, whatever the key.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Literal

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import BaseModel, ValidationError

from fedpriv.crypto.merkle import MerkleTree, leaf_of
from fedpriv.crypto.signing_keys import name_of
from fedpriv.errors import InputError
from fedpriv.paths import PRIVATE_FILE

SUFFIX = ".sig"


class Signature(BaseModel, extra="forbid", strict=True):
    """A checkpoint of the ledger's first `count` entries. With `files` it is the run's seal."""

    format: Literal[1]
    count: int
    root: str
    files: dict[str, str] | None = None
    key: str
    # The key was a user's. Nothing but a resume reads this.
    lasting: bool
    signature: str

    def holds(self, run_id: str) -> bool:
        message = _message(run_id, self.count, self.root, self.files)
        with suppress(InvalidSignature, ValueError):
            key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(self.key))
            key.verify(bytes.fromhex(self.signature), message)
            return True
        return False


class Signer:
    """Without a key of the user's, it makes one that never leaves this process's memory."""

    def __init__(self, ledger: Path, key: Ed25519PrivateKey | None = None) -> None:
        self.path = signatures_path(ledger)
        self._is_lasting = key is not None
        self._key = key or Ed25519PrivateKey.generate()
        self._name = name_of(self._key.public_key())
        self._signed = 0
        self._kept_lines = 0

    def checkpoint(self, run_id: str, tree: MerkleTree) -> None:
        """Signs the root, unless an earlier try has. It does not wait for the disk."""
        if tree.count > self._signed:
            self._append(run_id, tree, None)
            self._signed = tree.count

    def seal(self, run_id: str, tree: MerkleTree, files: Mapping[str, str]) -> None:
        """Signs the whole ledger, the digests of a run's files, and the signatures so far."""
        self._append(run_id, tree, {**files, SUFFIX: text_digest(self.path.read_bytes())})
        with self.path.open("ab") as file:
            os.fsync(file.fileno())

    def take_up(self, run_id: str, entries: Sequence[bytes]) -> None:
        """Checks the signatures of a run that goes on from those entries. It changes no file."""
        try:
            stored = list(_readable(_lines(self.path)))
        except OSError as error:
            raise InputError(f"{self.path} cannot be read: {error.strerror}. Mend that.") from None
        if any(one.lasting for one in stored) and not self._is_lasting:
            raise InputError(
                f"The run in {self.path.parent} was signed with a lasting key, and without one it "
                "would no longer show its origin. Name that key or a new one, as when it began."
            )
        # The ending is dropped, and a power cut can lose entries that were signed but not synced.
        kept = [one for one in stored if one.files is None and one.count <= len(entries)]
        try:
            require_signed(run_id, entries, kept)
        except ValueError as error:
            raise InputError(
                f"The ledger in {self.path.parent} is not the one that was signed: {error}. "
                "Restore the run from a copy."
            ) from None
        self._kept_lines, self._signed = len(kept), kept[-1].count if kept else 0

    def drop_ending(self) -> None:
        """Removes the lines that `take_up` did not keep."""
        kept = _lines(self.path)[: self._kept_lines]
        with self._opened() as file:
            file.truncate(sum(map(len, kept)))
            os.fsync(file.fileno())

    def _opened(self) -> BinaryIO:
        self.path.touch(PRIVATE_FILE)
        return self.path.open("ab")

    def _append(self, run_id: str, tree: MerkleTree, files: dict[str, str] | None) -> None:
        root = tree.root.hex()
        signed = Signature(
            format=1,
            count=tree.count,
            root=root,
            files=files,
            key=self._name,
            lasting=self._is_lasting,
            signature=self._key.sign(_message(run_id, tree.count, root, files)).hex(),
        )
        with self._opened() as file:
            file.write(f"{signed.model_dump_json(exclude_none=True)}\n".encode())


def signatures_path(ledger: Path) -> Path:
    return ledger.with_name(ledger.name + SUFFIX)


def read_signatures(path: Path) -> list[Signature]:
    """Returns none if there is no such file. Raises ValueError if a line is damaged."""
    lines = _lines(path)
    if len(signatures := list(_readable(lines))) < len(lines):
        raise ValueError(f"line {len(signatures) + 1} of {path.name} is not a signature")
    return signatures


def text_digest(content: bytes) -> str:
    """Returns a SHA-256 that a checkout's change of line ends leaves alone."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()


def require_signed(run_id: str, entries: Sequence[bytes], signatures: Sequence[Signature]) -> None:
    """Raises ValueError, with a clause, unless each signature holds for the entries it counts."""
    tree = MerkleTree()
    for number, signed in enumerate(signatures, start=1):
        if not signed.holds(run_id):
            raise ValueError(f"signature {number} is not valid")
        if signed.count > len(entries):
            raise ValueError(f"{signed.count} entries were signed, and it has only {len(entries)}")
        for entry in entries[tree.count : signed.count]:
            tree.add(leaf_of(entry))
        if not 0 < signed.count == tree.count or tree.root.hex() != signed.root:
            raise ValueError(f"its first {signed.count} entries do not give the signed root")


def require_sealed(run_id: str, entries: Sequence[bytes], path: Path) -> dict[str, str]:
    """Returns the sealed files' digests. Raises ValueError unless the seal covers every entry."""
    require_signed(run_id, entries, signatures := read_signatures(path))
    if not signatures or signatures[-1].files is None or signatures[-1].count < len(entries):
        raise ValueError("the ledger's end is not signed")
    if signatures[-1].files.get(SUFFIX) != text_digest(b"".join(_lines(path)[:-1])):
        raise ValueError(f"lines of {path.name} were removed or changed")
    return signatures[-1].files


def _lines(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines(keepends=True) if path.exists() else []


def _readable(lines: Sequence[bytes]) -> Iterator[Signature]:
    """A kill or a power cut can damage the file's end."""
    with suppress(ValidationError):
        yield from (Signature.model_validate_json(line) for line in lines if line.endswith(b"\n"))


def _message(run_id: str, count: int, root: str, files: Mapping[str, str] | None) -> bytes:
    if files is None:
        return f"fedpriv-checkpoint-v1\n{run_id}\n{count}\n{root}".encode()
    digests = json.dumps(files, sort_keys=True, separators=(",", ":"))
    return f"fedpriv-seal-v1\n{run_id}\n{count}\n{root}\n{digests}".encode()
