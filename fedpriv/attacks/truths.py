"""What only an attack's scorer is told. Each `ceiling` is None where no guarantee applies."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from fedpriv.arrays import Flags, Indices
from fedpriv.privacy.ceilings import Ceiling


@dataclass(frozen=True, kw_only=True)
class Truth:
    """The answers to questions of yes or no: one for each candidate, or for each game."""

    is_member: Flags
    ceiling: Ceiling | None


@dataclass(frozen=True, kw_only=True)
class Source:
    """The rows behind one sighting, client by client.

    Each client has a decoy: the rows of a client that had no part in it. A guess that fits the
    decoy as well has learnt nothing.
    """

    clients: tuple[int, ...]
    rows: list[Indices]
    decoys: list[Indices]


@dataclass(frozen=True, kw_only=True)
class MessageTruth:
    inputs: NDArray[Any]
    labels: NDArray[Any]
    classes: int
    train_count: int
    sources: list[Source]
    # For each client, whether the attack's property was planted in its rows.
    planted: Flags
    ceiling: Ceiling | None
    # The rows are of a named or synthetic set, so a finding may show them.
    is_public: bool = False
