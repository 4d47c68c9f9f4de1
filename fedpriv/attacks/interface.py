"""The interface of attacks. An attack guesses from a view; only its scorer gets the truth."""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, ValidationError
from torch import nn

from fedpriv.arrays import Doubles, Flags, Floats, Indices
from fedpriv.attacks.findings import Finding, Truth
from fedpriv.data.row_format import LabelKind
from fedpriv.privacy.accountant import Ceiling
from fedpriv.privacy.input_randomizer import (
    BitRandomizer,
    InputRandomizer,
    SymbolRandomizer,
    from_bits,
    nearest_symbols,
    to_bits,
)
from fedpriv.randomness import Randomness, Stream
from fedpriv.settings.base import Count, Positive, Settings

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

Sweep = Annotated[list[Positive], Field(max_length=30)]


@dataclass(frozen=True, kw_only=True)
class FinalModelView:
    """Answers on the candidates' records, in an order that tells nothing.

    A candidate is a record, or all the records of one client. References are federations like the
    run. They come in pairs that trained on opposite halves of the candidates.

    A record with many labels, such as a text's tokens, has the label 0 of two classes here. That
    class's probability is the geometric mean of those that the model gives its labels.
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


@dataclass(frozen=True, kw_only=True)
class Rules:
    """A record is a row's public embedding: `features` numbers, or one of `symbols` as one-hot."""

    games: int
    records: int
    # Records that the model takes together, as the patterns of one input.
    per_input: int
    features: int
    symbols: int
    one_hot: bool
    # With one, the client applies it instead of the run's own clip and noise.
    randomizer: InputRandomizer | None


@dataclass(frozen=True, kw_only=True)
class GameData:
    """What is public in a game. `samples` are the attacker's own records, all different."""

    rules: Rules
    samples: Floats
    alphabet: Floats
    classes: int
    update_is_noisy: bool
    randomness: Randomness

    def unmoved(self, records: Floats) -> Floats:
        """Returns what the records become if the randomizer changes nothing."""
        if isinstance(self.rules.randomizer, SymbolRandomizer):
            return self.alphabet[nearest_symbols(records, self.alphabet)]
        if isinstance(self.rules.randomizer, BitRandomizer):
            return from_bits(to_bits(records))
        return records

    def randomized(self, records: Floats, stream: Stream) -> Floats:
        """Returns what a client that has reported nothing yet makes of its records."""
        randomizer = self.rules.randomizer
        if isinstance(randomizer, SymbolRandomizer):
            symbols = nearest_symbols(records, self.alphabet)
            return self.alphabet[randomizer.randomize(symbols, len(self.alphabet), stream, {})]
        if isinstance(randomizer, BitRandomizer):
            return randomizer.randomize(records, stream)
        return records


class Trap(ABC):
    """The server's side of each game."""

    # The architecture that the client is sent. Without one, the trap reads randomized records.
    module: nn.Module | None = None
    # Scores above it mean yes. Without one, it is fitted on further games that are not scored.
    threshold: float | None = None

    def weights(self, target: Floats) -> Floats:
        raise NotImplementedError

    @abstractmethod
    def read(self, reply: Floats, target: Floats) -> float:
        """Returns a score, from the client's update or from its randomized records."""


@dataclass(frozen=True, kw_only=True)
class Play:
    """The scores of `game_data.rules.games` games, and then of any that are for the threshold."""

    game_data: GameData
    scores: Doubles
    threshold: float | None


def deal(pool: int, records: int, games: int, stream: Stream) -> tuple[Indices, Indices, Flags]:
    """Returns each game's target, the client's records, and whether the target is among them.

    All are different members of the pool. The two worlds differ in one record, and each is half
    of the games.
    """
    generator = stream.numpy_generator()
    drawn = np.array([generator.choice(pool, records + 1, replace=False) for _ in range(games)])
    is_member = generator.permutation(games) % 2 == 0
    own = drawn[np.arange(games), generator.integers(records, size=games)]
    return np.where(is_member, own, drawn[:, -1]), drawn[:, :-1], is_member


def best_threshold(scores: Doubles, is_member: Flags) -> float:
    """Returns the threshold with the highest advantage, midway between two scores."""
    values, ranks = np.unique(scores, return_inverse=True)
    weights = np.where(is_member, -1 / is_member.sum(), 1 / np.sum(~is_member))
    best = int(np.cumsum(np.bincount(ranks, weights)).argmax())
    return float(values[best : best + 2].mean())


class NotApplicableError(Exception):
    """The run has nothing that the attack could be tried on. The message says why."""


class Attack(Settings):
    """A plugin whose fields are the options of one `[[attacks]]` table. Subclass a kind below."""

    # The rows that it can read. Any others are refused before the run.
    label_kinds: ClassVar[tuple[LabelKind, ...]] = ("class", "number")
    needs_plain_inputs: ClassVar[bool] = True

    noise_sweep: Sweep | None = None
    """Noise multipliers at which to repeat the attack, in copies of the run. Where the run's noise
    comes after the view, they use `local` noise, or `distributed` under a hidden sum."""

    @abstractmethod
    def view_name(self) -> str:
        """Returns a key of `OBSERVERS`."""

    @abstractmethod
    def description(self) -> str:
        """Returns what the attacker does, in a sentence or two for a reader of the report."""

    def secret_unit(self) -> Unit:
        """A guarantee for records gives no ceiling on a secret about a whole client."""
        return "client"

    def is_active(self) -> bool:
        """Tells whether the server departs from the protocol, and sends a model of its own."""
        return False

    def under_a_hidden_sum(self) -> Self:
        """Returns the attack for a run whose server sees no single update."""
        return self


class ModelAttack(Attack):
    """Asks of each candidate whether the final model was trained on it."""

    needs_plain_inputs = False

    def view_name(self) -> str:
        return "final_model"

    def reference_runs(self) -> int:
        """Returns how many references its view must hold. They come in pairs."""
        return 0

    @abstractmethod
    def guess(self, view: FinalModelView) -> Doubles:
        """Returns a score for each candidate. A high one means member."""

    @abstractmethod
    def score(self, guesses: Doubles, truth: Truth) -> Finding: ...


class MessageAttack(Attack):
    """Reads what was sent during training."""

    # Set by an attack that has a property planted in half of the clients of a copy of the run.
    plants: ClassVar[bool] = False

    view: MessageViewName = "client_update"
    """What the attacker sees. By default `client_update`, or `aggregate` in a run that shows the
    server only sums."""
    first_round: Count = 1
    """The attack takes each client's first message from this round on, for at most ten rounds."""
    clients: Annotated[int, Field(ge=1, le=10**5)] = 32
    """How many clients to attack."""

    def view_name(self) -> str:
        return self.view

    def watch(self) -> Watch:
        return Watch(view=self.view, first_round=self.first_round, clients=self.clients)

    def under_a_hidden_sum(self) -> Self:
        if self.view == "client_update" and "view" not in self.model_fields_set:
            # An attack that cannot read a sum has no such view, and stays "not applicable".
            with suppress(ValidationError):
                return self.model_validate(self.table() | {"view": "aggregate"})
        return self

    def undefended(self) -> Self:
        """Returns the attack for the control, in which nothing hides a client's update."""
        if self.view == "all_models":
            return self
        return self.model_copy(update={"view": "client_update"})

    def check(self, background: Background) -> None:
        """Raises NotApplicableError if it cannot work on this model or this kind of data."""

    def trap(self, background: Background) -> nn.Module:
        """Returns the model that an active server sends instead of the run's."""
        raise NotImplementedError

    def plant(self, inputs: NDArray[Any]) -> NDArray[Any]:
        """Returns one client's inputs with the property."""
        raise NotImplementedError

    def shadow_clients(self) -> int:
        return 0

    @abstractmethod
    def guess(self, view: MessageView) -> Any:
        """Returns whatever its own `score` takes."""

    @abstractmethod
    def score(self, guesses: Any, truth: MessageTruth) -> Finding: ...


class GameAttack(Attack):
    """Sends a copy of a client a model that is built around a record, and asks if it holds it."""

    def view_name(self) -> Literal["client_update", "randomized_records"]:
        return "client_update"

    def secret_unit(self) -> Unit:
        return "record"

    def is_active(self) -> bool:
        return True

    def undefended(self) -> Self:
        """Returns the attack for the control, in which the client randomizes nothing."""
        return self

    def epsilon_variants(self) -> list[Self]:
        """Returns the attack against the same input randomizer at other epsilons."""
        return []

    @abstractmethod
    def rules(self) -> Rules: ...

    @abstractmethod
    def trap(self, game_data: GameData) -> Trap: ...

    @abstractmethod
    def score(self, play: Play, truth: Truth) -> Finding: ...
