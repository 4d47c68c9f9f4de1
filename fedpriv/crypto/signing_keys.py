"""A user's lasting Ed25519 key, as two PEM files."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from fedpriv.errors import InputError
from fedpriv.paths import user_path

KeyPath = str | os.PathLike[str]


def name_of(key: Ed25519PublicKey) -> str:
    """Returns the key's 32 bytes in hex."""
    return key.public_bytes_raw().hex()


def public_path(private: Path) -> Path:
    return private.parent / f"{private.name}.pub"


def write_new_key(path: Path) -> Ed25519PublicKey:
    """Writes a private key that only its owner can read, and beside it the public one."""
    key = Ed25519PrivateKey.generate()
    for taken in filter(os.path.lexists, (path, public_path(path))):
        raise InputError(f"{taken} exists, and a key never overwrites a file. Give a new name.")
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption())
    public = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600, exist_ok=False)
        path.write_bytes(private)
        public_path(path).write_bytes(public)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Give another.") from None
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
