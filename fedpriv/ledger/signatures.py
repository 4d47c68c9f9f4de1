"""Signatures over a ledger: its Merkle tree (RFC 6962), a user's Ed25519 key, and the signed roots.

They have a file of their own, so that one seed gives one ledger, whatever the key.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce
from pathlib import Path
from typing import BinaryIO, Literal

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat
from pydantic import BaseModel, ValidationError

from fedpriv.errors import InputError
from fedpriv.paths import PRIVATE_FILE, replace_file, require_unused, user_path, whole

KeyPath = str | os.PathLike[str]

SUFFIX = ".sig"


def leaf_of(content: bytes) -> bytes:
    return hashlib.sha256(b"\x00" + content).digest()


class MerkleTree:
    """A node's left part is the largest power of two below its count of leaves.

    It keeps only the roots of its full subtrees, so a new leaf or a root costs log(count) hashes.
    """

    def __init__(self) -> None:
        self.count = 0
        # One for each set bit of the count, the largest first.
        self._peaks: list[bytes] = []

    def add(self, leaf: bytes) -> None:
        node, full = leaf, self.count
        while full % 2:
            node, full = _joined(self._peaks.pop(), node), full // 2
        self._peaks.append(node)
        self.count += 1

    @property
    def root(self) -> bytes:
        """The tree must have a leaf."""
        return reduce(lambda right, left: _joined(left, right), reversed(self._peaks))


def _joined(left: bytes, right: bytes) -> bytes:
    return hashlib.sha256(b"\x01" + left + right).digest()


def name_of(key: Ed25519PublicKey) -> str:
    """Returns the key's 32 bytes in hex."""
    return key.public_bytes_raw().hex()


def public_path(private: Path) -> Path:
    return private.parent / f"{private.name}.pub"


def write_new_key(path: Path) -> Ed25519PublicKey:
    """Writes a private key that only its owner can read, and beside it the public one."""
    key = Ed25519PrivateKey.generate()
    require_unused(path)
    require_unused(public_path(path))
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption())
    public = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    with whole(path) as file:
        replace_file(file, private, mode=PRIVATE_FILE)
        public_path(file).write_bytes(public)
    return key.public_key()


def read_private_key(path: KeyPath) -> Ed25519PrivateKey:
    key = _parsed(path, partial(serialization.load_pem_private_key, password=None))
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError(
            f"{path} is not a private Ed25519 key in PEM without a password. Give the file that "
            "`fedpriv keygen` wrote, not its .pub."
        )
    return key


def read_public_key(path: KeyPath) -> Ed25519PublicKey:
    key = _parsed(path, serialization.load_pem_public_key)
    if not isinstance(key, Ed25519PublicKey):
        raise InputError(
            f"{path} is not a public Ed25519 key in PEM. Give the .pub file that `fedpriv keygen` "
            "wrote for the run's owner."
        )
    return key


def _parsed(path: object, parse: Callable[[bytes], object]) -> object:
    if not isinstance(path, str | os.PathLike):
        # Its value is not shown, since it may be the secret itself.
        raise InputError(f"key is of type {type(path).__name__}. Give the path of a key's file.")
    if "-----BEGIN" in str(path):
        raise InputError("key is a key's text. Give the path of its file.")
    try:
        content = user_path(path).read_bytes()
    except OSError as error:
        raise InputError(
            f"The key {path} cannot be read: {error.strerror}. Check the path, or make a key with "
            "`fedpriv keygen`."
        ) from None
    # The library raises TypeError for a key that needs a password.
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        return parse(content)
    return None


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
