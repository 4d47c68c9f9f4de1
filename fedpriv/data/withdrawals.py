"""The marks by which an experiment lists the persons who have withdrawn, without their ids."""

import hmac
import secrets
from collections.abc import Iterable, Mapping
from typing import Annotated

from pydantic import Field

_BYTES = 16

# A salt, then an HMAC of the person's id under it. Whoever holds a mark can confirm a guessed id,
# as a later run must, so marks are kept out of the ledger and the report.
Mark = Annotated[str, Field(pattern=f"^[0-9a-f]{{{4 * _BYTES}}}$")]


def mark_for(person: str, salt: str | None = None) -> str:
    """Each mark has a salt of its own, so two experiments do not show that one person left both."""
    salt = salt or secrets.token_hex(_BYTES)
    digest = hmac.digest(salt.encode(), person.encode(errors="surrogatepass"), "sha256")
    return salt + digest[:_BYTES].hex()


def is_marked(person: str, marks: Iterable[str]) -> bool:
    return any(mark_for(person, mark[: 2 * _BYTES]) == mark for mark in marks)


def marked_among(persons: Mapping[str, int], marks: list[str]) -> list[int]:
    """A mark of nobody is no fault: that person's rows may since have been deleted."""
    return [number for person, number in persons.items() if is_marked(person, marks)]


def without_marks(content: Mapping[str, object]) -> dict[str, object]:
    """Returns an experiment's tables with the number of withdrawn persons in place of the list."""
    data = content.get("data")
    if not (isinstance(data, Mapping) and isinstance(marks := data.get("forgotten_persons"), list)):
        return dict(content)
    return {**content, "data": {**data, "forgotten_persons": len(marks)}}
