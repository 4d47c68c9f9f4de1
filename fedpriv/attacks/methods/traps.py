"""The models with which a server asks about one record, and a test on randomized records.

The two models are those of "Theoretically Unmasking Inference Attacks Against LDP-Protected
Clients in Federated Vision Models" (ICML 2025). Each ends in a head that moves only a class which
no record has, so that the loss depends on the trap whatever the labels are.
"""

from collections.abc import Callable

import numpy as np
import torch
from scipy.spatial.distance import pdist
from torch import Tensor, nn

from fedpriv.arrays import Doubles, Floats
from fedpriv.attacks.interface import GameData, Trap, best_threshold, deal
from fedpriv.models.network import flat_weights, load_weights
from fedpriv.privacy.input_randomizer import BitRandomizer, SymbolRandomizer, to_bits

# So narrow that the trap's one coordinate takes all of a clipped update.
_EXACT_MATCH = 1e-4
_SIMULATED_GAMES = 200
# Between a one-hot pattern and the mean of several.
_ONE_HOT_GAP = 0.5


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
