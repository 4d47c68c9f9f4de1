"""What an attack is shown. A view is plain data, and holds no way back to the run."""

from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import NDArray
from torch import nn

from fedpriv.arrays import Flags, Floats, Indices
from fedpriv.randomness import Randomness

Unit = Literal["record", "client"]

# Who holds each view. The public's and the server's claims give the ceilings, and no claim holds
# against two servers that collude.
OBSERVERS = {
    "final_model": "public",
    "all_models": "public",
    "client_update": "server",
    "aggregate": "server",
    "first_server": "server",
    "second_server": "server",
    "both_servers": "colluding servers",
    "randomized_records": "server",
}
MessageViewName = Literal[
    "all_models", "client_update", "aggregate", "first_server", "second_server", "both_servers"
]
SHARE_VIEWS = ("first_server", "second_server", "both_servers")


@dataclass(frozen=True, kw_only=True)
class FinalModelView:
    """Answers on the candidates' records, in an order that tells nothing.

    A candidate is a record, or all the records of one client. References are federations like the
    run. They come in pairs that trained on opposite halves of the candidates.
    """

    logits: Floats
    labels: Indices
    candidate_of_record: Indices
    # [references, records, classes] and [references, records]
    reference_logits: Floats
    in_reference: Flags


@dataclass(frozen=True, kw_only=True)
class Watch:
    """Which messages to record: those of at most `clients` clients, over at most `rounds`."""

    view: str
    first_round: int = 1
    rounds: int = 10
    clients: int = 32
    # Whether a client is recorded each time that it takes part, or only the first time.
    repeats: bool = False


@dataclass(frozen=True, kw_only=True)
class Sighting:
    """One client's update or a cohort's sum, with the model that it answers.

    Under `all_models` it has no clients, and the update is the model's change in that round.
    """

    round: int
    model: Floats
    clients: tuple[int, ...]
    update: Floats
    # Granted to the attacker, as is usual: how many rows went in, and the factor between their
    # mean gradient and minus a client's update.
    rows: int
    step: float


@dataclass(frozen=True, kw_only=True)
class Background:
    """What is public: the architecture, and the test rows as data of the attacker's own."""

    module: nn.Module
    inputs: NDArray[Any]
    labels: NDArray[Any]
    classes: int
    # Whether clients train the whole module on the cross-entropy.
    is_classifier: bool
    randomness: Randomness


@dataclass(frozen=True, kw_only=True)
class Shadows:
    """Updates that the attacker made from its own rows, at one round's model, without noise."""

    updates: Floats
    planted: Flags


@dataclass(frozen=True, kw_only=True)
class MessageView:
    background: Background
    sightings: list[Sighting]
    # By round, for an attack that plants a property.
    shadows: dict[int, Shadows]
