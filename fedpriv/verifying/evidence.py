"""What a run left on the disk. It is read as data: none of the run's code is imported."""

import json
import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from fedpriv.errors import InputError
from fedpriv.forgetting.history import accounts_in, joint_claims
from fedpriv.paths import user_path
from fedpriv.privacy.claims import Claim
from fedpriv.privacy.signatures import Signature, read_signatures, signatures_path
from fedpriv.privacy.stored_ledger import StoredLedger, chained_entries, parse_ledger, whole_lines
from fedpriv.runs import data_digest, migrations
from fedpriv.runs import folder as files
from fedpriv.settings.validation import show

_LEDGERS_BEGIN = b'{"body":'


class Evidence:
    """Each part is read on first use, and raises if it is missing or damaged."""

    def __init__(self, given: str | os.PathLike[str]) -> None:
        if not isinstance(given, str | os.PathLike):
            raise InputError(f"run_dir = {show(given)} is not a path. Give a run folder's path.")
        path = user_path(given)
        self.ledger_path = path if _is_a_ledger(path) else path / files.LEDGER
        self.folder = self.ledger_path.parent
        self.signatures_path = signatures_path(self.ledger_path)
        marks = (self.ledger_path, self.signatures_path, self.folder / files.MODEL)
        if not any(map(os.path.lexists, marks)):
            raise InputError(
                f"{path} is neither a run's folder nor a ledger. Give the folder that holds "
                f"{files.LEDGER}, or the ledger of a PrivateStrategy."
            )

    @cached_property
    def content(self) -> bytes:
        return self.ledger_path.read_bytes()

    @cached_property
    def lines(self) -> list[bytes]:
        return whole_lines(self.content)

    @cached_property
    def entries(self) -> list[dict[str, Any]]:
        return list(chained_entries(self.lines))

    @cached_property
    def ledger(self) -> StoredLedger:
        return migrations.current_ledger(parse_ledger(self.content), files.summary_in(self.folder))

    @property
    def has_folder(self) -> bool:
        """A PrivateStrategy knows no data, and writes only its ledger."""
        return any(name in self.ledger.manifest for name in data_digest.ENTRIES)

    @property
    def final(self) -> dict[str, Any]:
        """It is empty if the ledger has no such entry."""
        return self.entries[-1] if self.entries[-1]["type"] == "final" else {}

    @cached_property
    def signatures(self) -> list[Signature]:
        return read_signatures(self.signatures_path)

    @property
    def seal(self) -> dict[str, str] | None:
        """The digests of the files, as the last signature holds them."""
        with suppress(OSError, ValueError, IndexError):
            return self.signatures[-1].files
        return None

    @cached_property
    def summary(self) -> dict[str, Any]:
        try:
            stored = dict(json.loads((self.folder / files.SUMMARY).read_bytes()))
        except (ValueError, TypeError):
            raise ValueError(f"{files.SUMMARY} is damaged") from None
        return migrations.current_summary(stored, self.ledger.manifest["experiment"])

    @cached_property
    def claims(self) -> list[Claim]:
        """Priced from the charges, with those of any runs that a client was forgotten from."""
        return joint_claims(accounts_in(self.ledger))


def _is_a_ledger(path: Path) -> bool:
    with suppress(OSError, ValueError), path.open("rb") as file:
        is_named = path.name == files.LEDGER or signatures_path(path).exists()
        return is_named or file.read(len(_LEDGERS_BEGIN)) == _LEDGERS_BEGIN
    return False
