"""Active membership inference: a dishonest server asks a client about one record.

The two models and the theorems are those of "Theoretically Unmasking Inference Attacks Against
LDP-Protected Clients in Federated Vision Models" (ICML 2025). Each model ends in a head that moves
only a class which no record has, so that the loss depends on the trap whatever the labels are. A
lower bound that says nothing is 0.
"""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from scipy.spatial.distance import pdist
from torch import Tensor, nn

from fedpriv.arrays import Doubles, Floats
from fedpriv.attacks.findings import TAIL, Finding, Truth, against_ceiling, mean_interval, rank_test
from fedpriv.attacks.interface import (
    GameAttack,
    GameData,
    Play,
    Rules,
    Sweep,
    Trap,
    best_threshold,
    deal,
)
from fedpriv.models.network import flat_weights, load_weights
from fedpriv.privacy.accountant import Ceiling
from fedpriv.privacy.input_randomizer import (
    BitRandomizer,
    InputRandomizer,
    SymbolRandomizer,
    to_bits,
)
from fedpriv.settings import plugins
from fedpriv.settings.base import OnlyWith, Positive, default_by, validate

# So narrow that the trap's one coordinate takes all of a clipped update.
_EXACT_MATCH = 1e-4
_SIMULATED_GAMES = 200
# Between a one-hot pattern and the mean of several.
_ONE_HOT_GAP = 0.5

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


class FullyConnectedTrap(Trap):
    """One unit computes max(tau - |x - target|_1, 0), so its bias moves only near the target."""

    def __init__(self, game_data: GameData) -> None:
        size, tau = game_data.samples.shape[1], _radius(game_data)
        first, second = nn.Linear(size, 2 * size), nn.Linear(2 * size, 1)
        head = _head(1, game_data.classes, gain=1 / tau)
        first.weight.data = torch.cat([torch.eye(size), -torch.eye(size)])
        second.weight.data.fill_(-1)
        second.bias.data.fill_(tau)
        self.module = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), head)
        self.threshold = None if game_data.update_is_noisy else 0.0
        self._blank = flat_weights(self.module).numpy()
        self._first_bias = slice(2 * size * size, 2 * size * (size + 1))
        self._second_bias = self._first_bias.stop + 2 * size

    def weights(self, target: Floats) -> Floats:
        weights = self._blank.copy()
        weights[self._first_bias] = np.concatenate([-target, target])
        return weights

    def read(self, reply: Floats, target: Floats) -> float:
        return -float(reply[self._second_bias])


class _Attention(nn.Module):
    def __init__(self, size: int, classes: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.zeros(4, size - 1, size))
        self.key = nn.Parameter(torch.zeros(4, size - 1, size))
        self.value = nn.Parameter(torch.eye(size).repeat(4, 1, 1))
        self.output = nn.Linear(4 * size, 2 * size)
        signs = torch.tensor([[1.0, -1, 0, 0], [0, 0, -1, 1]])
        self.output.weight.data = torch.kron(signs, torch.eye(size))
        self.head = _head(2 * size, classes, gain=1.0)

    def gaps(self, inputs: Tensor) -> Tensor:
        """Returns the differences between the heads, for [inputs, patterns, size]."""
        patterns = inputs.view(len(inputs), 1, -1, self.value.shape[1])
        fits = (patterns @ self.query.mT) @ (patterns @ self.key.mT).mT
        heads = fits.softmax(dim=-1) @ (patterns @ self.value.mT)
        return heads.transpose(1, 2).flatten(2) @ self.output.weight.T

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head((self.gaps(inputs) + self.output.bias).relu().sum(dim=1))


class AttentionTrap(Trap):
    """Each head returns about its input pattern, but one returns the mean for the target."""

    def __init__(self, game_data: GameData, beta: float) -> None:
        size = game_data.samples.shape[1]
        self._attention = self.module = _Attention(size, game_data.classes)
        self._beta = beta / float(np.mean(np.sum(game_data.samples**2, axis=1)))
        self._random = game_data.randomness.public("heads").normal(size * size).reshape(size, size)
        self._other = self._random[1:], np.linalg.pinv(self._random[1:].astype(np.float64)).T
        self._blank = flat_weights(self.module).numpy()
        self._per_input, self._is_noisy = game_data.rules.per_input, game_data.update_is_noisy
        start = 8 * (size - 1) * size + 4 * size * size
        self._output = slice(start, start + 8 * size * size)
        self._bias = slice(self._output.stop, self._output.stop + 2 * size)
        gamma = _ONE_HOT_GAP
        if not game_data.rules.one_hot or isinstance(game_data.rules.randomizer, BitRandomizer):
            gamma = _fitted(self._largest_gap, game_data)
        self._blank[self._bias] = -gamma
        self.threshold = None if self._is_noisy else 0.0

    def weights(self, target: Floats) -> Floats:
        blind = np.linalg.qr(np.column_stack([target, self._random[:, 1:]]))[0][:, 1:].T
        # The rows of `blind` are orthonormal, so it is its own pseudo-inverse, transposed.
        query = np.stack([blind, self._other[0]] * 2)
        key = self._beta * np.stack([blind, self._other[1]] * 2)
        heads = np.concatenate([query, key], axis=None, dtype=np.float32)
        return np.concatenate([heads, self._blank[len(heads) :]])

    def read(self, reply: Floats, target: Floats) -> float:
        if self._is_noisy:
            return -float(reply[self._bias].sum())
        return float(np.abs(reply[self._output]).max())

    @torch.no_grad()
    def _largest_gap(self, records: Floats, target: Floats) -> float:
        load_weights(self._attention, torch.from_numpy(self.weights(target)))
        inputs = torch.from_numpy(records).view(len(records) // self._per_input, -1)
        return float(self._attention.gaps(inputs).max())


class LikelihoodTest(Trap):
    """Asks how much likelier the target makes a randomized record than the population does."""

    def __init__(self, game_data: GameData) -> None:
        randomizer = game_data.rules.randomizer
        self._randomizer = randomizer if isinstance(randomizer, BitRandomizer) else None
        if self._randomizer:
            self._typical = self._randomizer.chances_of_one(to_bits(game_data.samples)).mean(axis=0)
        else:
            self.threshold = 0.0

    def read(self, reply: Floats, target: Floats) -> float:
        if self._randomizer is None:
            return float((reply == target).all(axis=1).any())
        sent = to_bits(reply)

        def log_chances(of_one: Doubles) -> Doubles:
            if_one, if_zero = np.log(np.maximum([of_one, 1 - of_one], 1e-300))
            return np.where(sent, if_one, if_zero).sum(axis=(1, 2))

        expected = self._randomizer.chances_of_one(to_bits(target))
        return float(np.max(log_chances(expected) - log_chances(self._typical)))


def _head(inputs: int, classes: int, *, gain: float) -> nn.Linear:
    head = nn.Linear(inputs, classes + 1, bias=False)
    head.weight.data.zero_()[classes] = gain
    return head


def _radius(game_data: GameData) -> float:
    if isinstance(game_data.rules.randomizer, SymbolRandomizer):
        return float(pdist(game_data.alphabet, "cityblock").min()) / 2
    if game_data.rules.randomizer is None:
        return _EXACT_MATCH
    nearness = _fitted(
        lambda records, target: -np.abs(records - target).sum(axis=1).min(), game_data
    )
    return max(-nearness, _EXACT_MATCH)


def _fitted(statistic: Callable[[Floats, Floats], float], game_data: GameData) -> float:
    """Returns the best threshold in games that the server plays by itself, on its own records."""
    samples, stream = game_data.samples, game_data.randomness.public("own games")
    targets, batches, is_member = deal(
        len(samples), game_data.rules.records, _SIMULATED_GAMES, stream
    )
    scores = [
        statistic(game_data.randomized(samples[batch], stream), samples[target])
        for target, batch in zip(targets, batches, strict=True)
    ]
    return best_threshold(np.array(scores, dtype=np.float64), is_member)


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
            p_value=rank_test(hits, false_hits),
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
