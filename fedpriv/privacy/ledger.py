"""The ledger: a hash chain of what a run was allowed, charged and released.

Each line is canonical JSON, `{body, prev, round, run, seq, type}`. Real numbers are decimal
strings, so that the bytes, and with them the hashes, do not depend on a JSON library.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

from fedpriv.errors import InputError
from fedpriv.privacy.claims import Spending, Terms
from fedpriv.privacy.events import OPENING_ROUND, Release

FORMAT = 1
_NO_PREVIOUS = "0" * 64


def canonical(value: Any) -> bytes:
    text = json.dumps(
        _reals_as_text(value), sort_keys=True, separators=(",", ":"), ensure_ascii=False
    )
    return text.encode()


def leaf_hash(line: bytes) -> str:
    return hashlib.sha256(b"\x00" + line).hexdigest()


class Ledger:
    """Keeps a run's spending, and appends each entry to `file` if there is one."""

    def __init__(self, run_id: str, file: BinaryIO | None = None) -> None:
        self.run_id = run_id
        self.spending = Spending()
        self._file = file
        self._previous = _NO_PREVIOUS
        self._entries = 0

    def admit(self, terms: Terms, manifest: Mapping[str, Any]) -> None:
        """Opens the ledger. The manifest must not hold the seed, which would give the noise."""
        self.append("admit", 0, {"format": FORMAT, "terms": asdict(terms), "manifest": manifest})

    def charge(
        self,
        round: int,
        release: Release | Mapping[Release, Sequence[int]],
        *,
        clip_norm: float,
        clients: Sequence[int] | None,
    ) -> None:
        """Charges a round before it is sent, and returns once the charge is on the disk.

        Where the cost differs by client, `release` maps each cost to the clients that pay it.
        `clients` is for claims without amplification: a reader of their ids would void that.
        """
        body: dict[str, Any] = {"clip_norm": clip_norm}
        if isinstance(release, Release):
            body["release"] = asdict(release)
        else:
            body["groups"] = [{"release": asdict(r), "clients": ids} for r, ids in release.items()]
        if clients is not None:
            body["clients"] = clients
        _spend(self.spending, round, body)
        self.append("charge", round, body)
        self._sync()

    def release(self, round: int, weights_sha256: str) -> None:
        self.append("release", round, {"weights_sha256": weights_sha256})

    def finish(self, round: int, *, status: str, model_sha256: str) -> None:
        self.append("final", round, {"status": status, "model_sha256": model_sha256})
        self._sync()

    def append(self, type: str, round: int, body: Mapping[str, Any]) -> None:
        line = canonical(
            {
                "body": body,
                "prev": self._previous,
                "round": round,
                "run": self.run_id,
                "seq": self._entries,
                "type": type,
            }
        )
        previous = leaf_hash(line)
        if self._file:
            self._file.write(line + b"\n")
            self._file.flush()
        self._previous, self._entries = previous, self._entries + 1

    def _sync(self) -> None:
        if self._file:
            os.fsync(self._file.fileno())


@dataclass(frozen=True)
class StoredLedger:
    """All that is needed to price a run again, and to know it when it is played again."""

    terms: Terms
    spending: Spending
    run_id: str
    # The SHA-256 of the weights after each round.
    models: dict[int, str]


def read_ledger(path: Path) -> StoredLedger:
    """Reads a ledger and checks its chain. Raises InputError if it is damaged."""
    try:
        # A kill can leave half a line after the last line break. Its round was never sent.
        *lines, _ = path.read_bytes().split(b"\n")
        admit, *later = _chained_entries(line.removesuffix(b"\r") for line in lines)
        if admit["body"]["format"] != FORMAT:
            raise ValueError(f"it has format {admit['body']['format']}, not {FORMAT}")
        spending = Spending()
        for entry in (entry for entry in later if entry["type"] == "charge"):
            _spend(spending, entry["round"], entry["body"])
        terms = _with_reals(admit["body"]["terms"], "delta")
        terms["breach_probability"] = float(terms.get("breach_probability", 0))
        sides = terms.pop("side_claims", {})
        released = (entry for entry in later if entry["type"] == "release")
        return StoredLedger(
            Terms(**terms, side_claims=_with_reals(sides, *sides)),
            spending,
            run_id=admit["run"],
            models={entry["round"]: entry["body"]["weights_sha256"] for entry in released},
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} cannot be read as a ledger: {error}. Restore it from a copy."
        ) from error


def _chained_entries(lines: Iterable[bytes]) -> Iterable[dict[str, Any]]:
    previous = _NO_PREVIOUS
    for number, line in enumerate(lines, start=1):
        entry = json.loads(line)
        if entry["prev"] != previous:
            raise ValueError(f"line {number} does not follow from the line before it")
        previous = leaf_hash(line)
        yield entry


def _spend(spending: Spending, round: int, charge: Mapping[str, Any]) -> None:
    is_opening = round == OPENING_ROUND
    spending.participations.update(() if is_opening else charge.get("clients", ()))
    for group in charge.get("groups", [charge]):
        release = Release(**_with_reals(group["release"], "noise_multiplier", "rate"))
        (spending.opening if is_opening else spending.releases)[release] += 1
        if "groups" in charge:
            spending.own_release |= dict.fromkeys(group["clients"], release)


def _reals_as_text(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _reals_as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_reals_as_text(item) for item in value]
    return repr(float(value)) if isinstance(value, float) else value


def _with_reals(body: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {**body, **{key: float(body[key]) for key in keys if body[key] is not None}}
