"""The server's optimisers and the robust rules agree with their formulas in plain NumPy."""

from itertools import combinations

import numpy as np
import pytest

from fedpriv.settings import plugins
from support import played, uploads_in

N, F = 7, 2


def sgd(u, m, v, *, server_momentum):
    """Returns the step before the learning rate, and the new moments."""
    m = server_momentum * m + u
    return m, m, v


def adam(u, m, v, *, beta1, beta2, tau):
    m = beta1 * m + (1 - beta1) * u
    v = beta2 * v + (1 - beta2) * u**2
    return m / (np.sqrt(v) + tau), m, v


def yogi(u, m, v, *, beta1, beta2, tau):
    m = beta1 * m + (1 - beta1) * u
    v = v - (1 - beta2) * u**2 * np.sign(v - u**2)
    return m / (np.sqrt(v) + tau), m, v


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (sgd, {"server_momentum": 0.7}),
        (adam, {"beta1": 0.6, "beta2": 0.8, "tau": 0.01}),
        (yogi, {"beta1": 0.6, "beta2": 0.8, "tau": 0.01}),
    ],
    ids=["sgd", "adam", "yogi"],
)
def test_a_server_optimiser_follows_its_formula(tiny, formula, options):
    strategy = options | {"server_optimizer": formula.__name__, "server_learning_rate": 0.3}
    federation, seen = played(tiny, {"rounds": 3, "strategy": strategy}, rounds=0)
    weights, m, v = federation.weights.astype(float), 0, options.get("tau", 0) ** 2
    for _ in range(3):
        federation.run_round()
        # The clients have equally many rows.
        mean_update = np.mean(list(uploads_in(seen).values()), axis=0)
        step, m, v = formula(mean_update, m, v, **options)
        weights += 0.3 * step
        np.testing.assert_allclose(federation.weights, weights, atol=1e-4)


def by_krum_score(x):
    squares = np.square(x[:, None] - x).sum(axis=2)
    return x[np.argsort([np.sort(np.delete(squares[i], i))[: N - F - 1].sum() for i in range(N)])]


def tightest(x):
    subsets = map(np.array, combinations(x, N - F))
    return min(subsets, key=lambda rows: np.linalg.eigvalsh(np.cov(rows.T))[-1])


def weiszfeld(x, steps=3, smoothing=0.1):
    centre = np.zeros(x.shape[1])
    for _ in range(steps):
        lengths = np.maximum(np.linalg.norm(x - centre, axis=1), smoothing)
        centre = np.average(x, axis=0, weights=1 / lengths)
    return centre


def clipped(x, radius=100):
    return x * np.minimum(1, radius / np.linalg.norm(x, axis=1, keepdims=True))


RULES = {
    "mean": lambda x: x.mean(axis=0),
    "median": lambda x: np.median(x, axis=0),
    "trimmed-mean": lambda x: np.sort(x, axis=0)[F:-F].mean(axis=0),
    "krum": lambda x: by_krum_score(x)[0],
    "multi-krum": lambda x: by_krum_score(x)[: N - F].mean(axis=0),
    "smea": lambda x: tightest(x).mean(axis=0),
    "geometric-median": weiszfeld,
    "centered-clipping": lambda x: clipped(x).mean(axis=0),
}


@pytest.mark.parametrize("name", RULES)
def test_a_rule_follows_its_formula(name):
    rule = plugins.build("rule", name, {}, key="rule")
    # Some updates are longer than the radius, and some shorter.
    for updates in np.random.default_rng(0).normal(scale=60, size=(20, N, 3)):
        np.testing.assert_allclose(rule.aggregate(updates, F, {}).update, RULES[name](updates))
