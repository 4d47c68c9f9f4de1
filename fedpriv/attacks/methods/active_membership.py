"""Active membership inference: a dishonest server asks a client about one record.

The theorems are those of the paper that `traps` names. A lower bound that says nothing is 0.
"""

import math
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from fedpriv.attacks.findings import TAIL, Finding, against_ceiling, mean_interval
from fedpriv.attacks.interface import (
    GameAttack,
    GameData,
    Play,
    Rules,
    Sweep,
    Trap,
    Truth,
    best_threshold,
    deal,
)
from fedpriv.attacks.methods.traps import AttentionTrap, FullyConnectedTrap, LikelihoodTest
from fedpriv.privacy.accountant import Ceiling
from fedpriv.privacy.input_randomizer import InputRandomizer, SymbolRandomizer
from fedpriv.settings import plugins
from fedpriv.settings.base import OnlyWith, Positive, default_by, validate

_TRIALS = 20_000
_SEQUENCES = 300

_ATTENTION = OnlyWith("construction", "attention")
_INPUT_KEYS = ("input_epsilon", "input_options", "epsilon_sweep")
_USUAL_SWEEP = (1.0, 2.0, 4.0, 6.0, 8.0)
# A trap has up to 20 weights for each pair of a record's numbers.
_Width = Annotated[int, Field(ge=2, le=1024)]
_MOVES = {
    "fully-connected": "sends fully connected layers that fire only on one chosen record",
    "attention": "sends attention heads that disagree only on one chosen record",
    "likelihood": "reads the client's randomized records, and looks for one chosen record",
}


def exact_advantage(keep: float, other: float, records: int) -> float:
    """The fully connected trap's, where a record that moves is as likely to become any symbol."""
    return (keep - other) * (1 - other) ** (records - 1)


def fully_connected_bound(moved: float, records: int, symbols: int) -> float:
    """Theorem 1, for the chance that a record leaves its symbol. Under GRR it is Theorem 4."""
    return max(1 - moved * (records + symbols - 1) / (symbols - 1), 0.0)


def moved_share(randomizer: SymbolRandomizer, game_data: GameData) -> float:
    alphabet, stream = len(game_data.alphabet), game_data.randomness.public("moved share")
    if channel := randomizer.channel(alphabet):
        return 1 - channel[0]
    symbols = np.arange(alphabet)
    answers = [
        randomizer.randomize(symbols, alphabet, stream, {}) for _ in range(_TRIALS // alphabet + 1)
    ]
    return float(np.mean(answers != symbols))


def attention_bound(game_data: GameData, beta: float) -> float:
    """Theorem 3, with its two probabilities and its extremes taken from simulated inputs."""
    length, stream = game_data.rules.per_input, game_data.randomness.public("attention bound")
    clean = game_data.samples[deal(len(game_data.samples), length, _SEQUENCES, stream)[1]]
    noisy = np.stack([game_data.randomized(patterns, stream) for patterns in clean]).astype(
        np.float64
    )
    squares = np.sum(clean**2, axis=2)
    beta /= float(squares.mean())
    noise = float(np.linalg.norm(noisy - clean, axis=2).max())
    reach = math.sqrt(squares.max() + noise**2)
    products = noisy @ noisy.swapaxes(1, 2)
    gaps = np.einsum("sii->si", products)[:, :, None] - products
    separation = float(gaps[:, ~np.eye(length, dtype=bool)].min())
    if beta * separation < 2 / length + math.log(2 * (length - 1) * length * beta * reach**2):
        return 0.0
    error = 2 * reach * (length - 1) * math.exp(2 / length - beta * separation)
    patterns = noisy.reshape(-1, noisy.shape[2])
    others = np.roll(patterns, length, axis=0)
    projections = np.abs(np.sum(patterns * others, axis=1)) / np.linalg.norm(others, axis=1)
    apart = float(np.mean(projections < 1 / (beta * length * reach)))
    offsets = noisy - noisy.mean(axis=1, keepdims=True)
    half_width = 3 * error + beta * float(np.sum(offsets**2, axis=2).max()) * noise
    central = float(np.mean(np.abs(offsets).max(axis=2) <= half_width))
    return max(apart + apart ** (2 * game_data.rules.records) - central - 1, 0.0)


class ActiveMembership(GameAttack):
    """A dishonest server asks whether a client holds a record, with a model built around it."""

    construction: Literal["fully-connected", "attention", "likelihood"] = "fully-connected"
    """`fully-connected`: one unit computes max(tau - L1 distance to the target, 0). `attention`: of
    four heads, one is blind to the target. `likelihood`: no model; it reads the randomized
    records."""
    games: Annotated[int, Field(ge=20, le=10**6)] = default_by(
        "construction", "attention", 400, 2000
    )
    """By default 2,000, or 400 for `attention`. Where a threshold must be fitted, further games are
    played for it and not scored."""
    records: Annotated[int, Field(ge=1, le=1000)] = 16
    """How many different records the client holds."""
    embedding: Literal["features", "one-hot"] = default_by(
        "construction", "attention", "one-hot", "features"
    )
    """A record is random ReLU features of a row, or the nearest of some public rows as a one-hot
    vector. By default `features`, or `one-hot` for `attention`."""
    features: _Width = 32
    """How many features a record has, each of unit variance."""
    symbols: _Width = default_by("construction", "attention", 64, 256)
    """The size of the public alphabet, which is made of test rows. By default 256, or 64 for
    `attention`."""
    patterns: Annotated[Annotated[int, Field(ge=2)] | None, _ATTENTION] = None
    """The records in one input. By default `records`."""
    beta: Annotated[float, Field(gt=0, le=1e4), _ATTENTION] = 10.0
    """The softmax's sharpness for patterns of length 1."""
    input_randomizer: str | None = None
    """The client applies it to each record instead of the run's noise, so the result is about this
    randomizer."""
    input_epsilon: Positive | None = None
    """The input randomizer's epsilon for one whole record, at delta 0."""
    input_options: dict[str, Any] | None = None
    """The input randomizer's options."""
    epsilon_sweep: Sweep | None = None
    """Further epsilons of the input randomizer, for the plot. By default 1, 2, 4, 6 and 8."""

    @model_validator(mode="after")
    def _can_be_played(self) -> Self:
        if self.input_randomizer is None:
            given = [key for key in _INPUT_KEYS if getattr(self, key) is not None]
            if given or self.construction == "likelihood":
                asked = given[0] if given else 'construction = "likelihood"'
                raise ValueError(
                    f'attacks.{asked} needs attacks.input_randomizer. Set that, to "grr" say.'
                )
        elif self.noise_sweep:
            raise ValueError(
                "attacks.noise_sweep changes the noise on updates, which a client with an input "
                "randomizer does not add. Use attacks.epsilon_sweep."
            )
        rules = self.rules()
        if self.construction == "attention" and (
            rules.per_input < 2 or self.records % rules.per_input
        ):
            raise ValueError(
                f"attacks.records = {self.records} does not make whole inputs of at least two "
                "patterns. Set it to a multiple of attacks.patterns."
            )
        has_symbols = rules.one_hot or isinstance(rules.randomizer, SymbolRandomizer)
        if has_symbols and self.records >= self.symbols:
            raise ValueError(
                f"attacks.records = {self.records} different records and a target need more than "
                f"attacks.symbols = {self.symbols}. Raise that."
            )
        return self

    def view_name(self) -> Literal["client_update", "randomized_records"]:
        return "randomized_records" if self.construction == "likelihood" else "client_update"

    def description(self) -> str:
        defence = "The client treats its update as in this run."
        if self.input_randomizer:
            defence = (
                f"Instead of this run's clip and noise, the client applies {self.input_randomizer} "
                "to each record. So this measures that randomizer, and not the run."
            )
        return (
            f"A dishonest server {_MOVES[self.construction]}, to learn whether it is among a "
            f"client's {self.records}. {defence}"
        )

    def undefended(self) -> Self:
        return self.model_copy(update={"input_randomizer": None})

    def epsilon_variants(self) -> list[Self]:
        sweep = _USUAL_SWEEP if self.epsilon_sweep is None else self.epsilon_sweep
        epsilons = sweep if self.input_randomizer else ()
        return [self.model_copy(update={"input_epsilon": epsilon}) for epsilon in epsilons]

    def rules(self) -> Rules:
        return Rules(
            games=self.games,
            records=self.records,
            per_input=(self.patterns or self.records) if self.construction == "attention" else 1,
            features=self.features,
            symbols=self.symbols,
            one_hot=self.embedding == "one-hot",
            randomizer=self._randomizer(),
        )

    def trap(self, game_data: GameData) -> Trap:
        if self.construction == "attention":
            return AttentionTrap(game_data, self.beta)
        return (LikelihoodTest if self.construction == "likelihood" else FullyConnectedTrap)(
            game_data
        )

    def score(self, play: Play, truth: Truth) -> Finding:
        threshold = play.threshold
        if threshold is None:
            threshold = best_threshold(play.scores[self.games :], truth.is_member[self.games :])
        said_yes, is_member = play.scores[: self.games] > threshold, truth.is_member[: self.games]
        hits, false_hits = said_yes[is_member], said_yes[~is_member]
        (least_tpr, most_tpr), (least_fpr, most_fpr) = (
            mean_interval(side, TAIL / 2) for side in (hits, false_hits)
        )
        details: dict[str, Any] = {
            "games": self.games,
            "tpr": float(hits.mean()),
            "fpr": float(false_hits.mean()),
        }
        if randomizer := play.game_data.rules.randomizer:
            true_epsilon = randomizer.true_epsilon(play.game_data.samples.shape[1])
            advertised = Ceiling.pure(randomizer.epsilon)
            details["input_randomizer"] = {
                "name": self.input_randomizer,
                "advertised_epsilon": randomizer.epsilon,
                "true_epsilon": true_epsilon if math.isfinite(true_epsilon) else None,
                "negative_example": true_epsilon > randomizer.epsilon,
                "beats_advertised_epsilon": against_ceiling(hits, false_hits, advertised)[1],
            }
            details["bounds"] = {"upper": advertised.advantage, **self._bounds(play.game_data)}
        return Finding(
            metric="advantage",
            value=float(np.mean(hits) - np.mean(false_hits)),
            baseline=0.0,
            interval=(least_tpr - most_fpr, most_tpr - least_fpr),
            beats_baseline=least_tpr > most_fpr,
            ceiling=truth.ceiling.advantage if truth.ceiling else None,
            beats_ceiling=against_ceiling(hits, false_hits, truth.ceiling)[1],
            details=details,
        )

    def _randomizer(self) -> InputRandomizer | None:
        if self.input_randomizer is None:
            return None
        key = "attacks.input_randomizer"
        kind = plugins.find("input_randomizer", self.input_randomizer, key=key)
        if self.input_epsilon is None or "epsilon" in (self.input_options or {}):
            raise ValueError(f"{key} takes its epsilon from attacks.input_epsilon alone. Set that.")
        options = {**(self.input_options or {}), "epsilon": self.input_epsilon}
        return validate(kind, options, "attacks.input_options")

    def _bounds(self, game_data: GameData) -> dict[str, float]:
        randomizer = game_data.rules.randomizer
        if self.construction == "attention":
            return {"lower": attention_bound(game_data, self.beta)}
        if not isinstance(randomizer, SymbolRandomizer):
            return {"lower": 0.0}
        moved = moved_share(randomizer, game_data)
        bounds = {"lower": fully_connected_bound(moved, self.records, self.symbols)}
        if channel := randomizer.channel(self.symbols):
            bounds["exact"] = exact_advantage(*channel, self.records)
        return bounds
