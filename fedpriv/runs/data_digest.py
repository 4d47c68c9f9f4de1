"""The digest by which a run knows its data again.

A plain hash of own rows would confirm a guessed cell to whoever reads the ledger. So the ledger has
an HMAC of it, under a key that is fresh for each run and has a private file of its own.
"""

import hmac
import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedpriv.errors import InputError
from fedpriv.runs import folder as files

FORMAT = 1
_PLAIN, _KEYED = "data_sha256", "data_hmac"
# A manifest that is about data has one of them.
ENTRIES = (_PLAIN, _KEYED)


@dataclass(frozen=True)
class DataDigest:
    """`value` is `Dataset.sha256` after an HMAC under each of the `keys` in turn.

    A folder that comes from another adds a key to that one's, and so need not read the data.
    """

    value: str
    # None where they are lost.
    keys: tuple[bytes, ...] | None = ()

    @classmethod
    def fresh(cls, sha256: str, *, is_public: bool) -> "DataDigest":
        return cls(sha256) if is_public else cls(sha256).under_a_new_key()

    @classmethod
    def stored(cls, folder: Path, manifest: Mapping[str, Any]) -> "DataDigest":
        if _KEYED not in manifest:
            return cls(manifest.get(_PLAIN, ""))
        return cls(manifest[_KEYED], _keys_in(folder / files.DIGEST_KEY))

    @property
    def is_keyed(self) -> bool:
        return self.keys != ()

    def under_a_new_key(self) -> "DataDigest":
        key = secrets.token_bytes(32)
        return DataDigest(_keyed(self.value, key), None if self.keys is None else (*self.keys, key))

    def enter(self, manifest: Mapping[str, Any], folder: files.RunFolder | None) -> dict[str, Any]:
        """Writes the keys to the folder, and returns the manifest with this digest."""
        if folder and self.keys:
            stored = {"format": FORMAT, "keys": [key.hex() for key in self.keys]}
            folder.write(files.DIGEST_KEY, f"{json.dumps(stored)}\n".encode())
        others = {name: value for name, value in manifest.items() if name not in ENTRIES}
        return others | {_KEYED if self.is_keyed else _PLAIN: self.value}


def is_its_data(folder: Path, manifest: Mapping[str, Any], sha256: str) -> bool:
    """Tells whether the run in that folder had this data. Raises InputError if its key is lost."""
    digest = DataDigest.stored(folder, manifest)
    if digest.keys is None:
        raise InputError(
            f"{folder / files.DIGEST_KEY} is missing or damaged, and without it the data cannot be "
            "checked against the run's. Restore it from the folder that the run wrote."
        )
    for key in digest.keys:
        sha256 = _keyed(sha256, key)
    return sha256 == digest.value


def _keyed(digest: str, key: bytes) -> str:
    return hmac.digest(key, digest.encode(), "sha256").hex()


def _keys_in(path: Path) -> tuple[bytes, ...] | None:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise InputError(
                f"{path} has format {stored['format']}, and this fedpriv reads format {FORMAT}. "
                "Upgrade fedpriv."
            )
        return tuple(map(bytes.fromhex, stored["keys"])) or None
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError):
        return None
