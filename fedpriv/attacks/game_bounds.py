"""What the theory of active membership inference says about a trap's advantage.

The theorems are those of the paper that `traps` names. A lower bound that says nothing is 0.
"""

import math

import numpy as np

from fedpriv.attacks.games import Arena, deal
from fedpriv.privacy.inputs import SymbolRandomizer

_TRIALS = 20_000
_SEQUENCES = 300


def exact_advantage(keep: float, other: float, records: int) -> float:
    """The fully connected trap's, where a record that moves is as likely to become any symbol."""
    return (keep - other) * (1 - other) ** (records - 1)


def fully_connected_bound(moved: float, records: int, symbols: int) -> float:
    """Theorem 1, for the chance that a record leaves its symbol. Under GRR it is Theorem 4."""
    return max(1 - moved * (records + symbols - 1) / (symbols - 1), 0.0)


def moved_share(randomizer: SymbolRandomizer, arena: Arena) -> float:
    alphabet, stream = len(arena.alphabet), arena.randomness.public("moved share")
    if channel := randomizer.channel(alphabet):
        return 1 - channel[0]
    symbols = np.arange(alphabet)
    answers = [
        randomizer.randomize(symbols, alphabet, stream, {}) for _ in range(_TRIALS // alphabet + 1)
    ]
    return float(np.mean(answers != symbols))


def attention_bound(arena: Arena, beta: float) -> float:
    """Theorem 3, with its two probabilities and its extremes taken from simulated inputs."""
    length, stream = arena.rules.per_input, arena.randomness.public("attention bound")
    clean = arena.samples[deal(len(arena.samples), length, _SEQUENCES, stream)[1]]
    noisy = np.stack([arena.randomized(patterns, stream) for patterns in clean]).astype(np.float64)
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
    return max(apart + apart ** (2 * arena.rules.records) - central - 1, 0.0)
