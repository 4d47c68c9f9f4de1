"""Reads a ledger that was written, checks its chain, and adds up its charges."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedpriv.crypto.merkle import leaf_of
from fedpriv.errors import InputError
from fedpriv.privacy.claims import Spending, Terms
from fedpriv.privacy.events import OPENING_ROUND, Release

FORMAT = 3
_FIRST_RELEASED_FORMAT = 2
NO_PREVIOUS = "0" * 64


class UnknownFormatError(ValueError):
    """The ledger is sound, but of a format that this version cannot read."""

    def __init__(self, version: int) -> None:
        remedy = "no released fedpriv wrote. Run the experiment again"
        if version > FORMAT:
            remedy = "a later fedpriv wrote. Upgrade fedpriv"
        super().__init__(f"the ledger has format {version}, which {remedy}")


@dataclass(frozen=True)
class StoredLedger:
    """All that is needed to price a run again, and to know it when it is played again."""

    terms: Terms
    spending: Spending
    format: int
    run_id: str
    # The SHA-256 of the weights after each round.
    models: dict[int, str]
    manifest: dict[str, Any]
    # The body of the `forget` entry, in a folder that comes from another.
    forgetting: dict[str, Any] | None
    # The entries without a `final` one, and the place in the file at which they end.
    lines: list[bytes]
    open_end: int


def read_ledger(path: Path) -> StoredLedger:
    """Reads a ledger and checks its chain. Raises InputError if it is damaged."""
    try:
        return parse_ledger(path.read_bytes())
    except UnknownFormatError as error:
        raise InputError(f"{path.parent} cannot be opened: {error}.") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} cannot be read as a ledger: {error}. Restore it from a copy."
        ) from error


def parse_ledger(content: bytes) -> StoredLedger:
    lines = whole_lines(content)
    admit, *later = chained_entries(lines)
    if (version := admit["body"]["format"]) not in range(_FIRST_RELEASED_FORMAT, FORMAT + 1):
        raise UnknownFormatError(version)
    spending = Spending()
    for entry in (entry for entry in later if entry["type"] == "charge"):
        spend(spending, entry["round"], entry["body"])
    terms = _with_reals(admit["body"]["terms"], "delta", "breach_probability")
    sides = terms.pop("side_claims")
    released = (entry for entry in later if entry["type"] == "release")
    kept = len(lines) - bool(later and later[-1]["type"] == "final")
    return StoredLedger(
        Terms(**terms, side_claims=_with_reals(sides, *sides)),
        spending,
        format=version,
        run_id=admit["run"],
        models={entry["round"]: entry["body"]["weights_sha256"] for entry in released},
        manifest=dict(admit["body"]["manifest"]),
        forgetting=next((entry["body"] for entry in later if entry["type"] == "forget"), None),
        lines=lines[:kept],
        open_end=sum(len(line) + 1 for line in content.split(b"\n")[:kept]),
    )


def whole_lines(content: bytes) -> list[bytes]:
    """A kill can leave half a line after the last line break. Its round was never sent."""
    return [line.removesuffix(b"\r") for line in content.split(b"\n")[:-1]]


def chained_entries(lines: Iterable[bytes]) -> Iterable[dict[str, Any]]:
    previous = NO_PREVIOUS
    for number, line in enumerate(lines, start=1):
        try:
            follows = (entry := json.loads(line))["prev"] == previous
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"line {number} is not an entry") from None
        if not follows:
            raise ValueError(f"line {number} does not follow from the line before it")
        previous = leaf_hash(line)
        yield entry


def leaf_hash(line: bytes) -> str:
    return leaf_of(line).hex()


def spend(spending: Spending, round: int, charge: Mapping[str, Any]) -> None:
    is_opening = round == OPENING_ROUND
    spending.participations.update(() if is_opening else charge.get("clients", ()))
    for group in charge.get("groups", [charge]):
        release = Release(**_with_reals(group["release"], "noise_multiplier", "rate"))
        (spending.opening if is_opening else spending.releases)[release] += 1
        if "groups" in charge:
            spending.own_release |= dict.fromkeys(group["clients"], release)


def _with_reals(body: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {**body, **{key: float(body[key]) for key in keys if body[key] is not None}}
