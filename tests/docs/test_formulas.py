"""Each baseline does what the manual's formula says."""

import re
from itertools import combinations

import numpy as np
import pytest

from fedpriv.settings import plugins
from support import ROOT, played, uploads_in

MANUAL = "".join(path.read_text(encoding="utf-8") for path in sorted(ROOT.glob("docs/*.md")))
N, F = 7, 2


def statements_for(optimizer):
    """Returns the optimiser's row of the manual as Python: `b (1 - a)^2` is `b*(1 - a)**2`."""
    rows = dict(re.findall(r"^\| `(sgd|adam|yogi)` \| (m .*) \|$", MANUAL, re.M))
    first_moment, *_, step = re.split(r"; | \| ", rows["adam"])
    text = rows[optimizer].replace("m likewise", first_moment).replace("the same", step)
    text = text.replace(" | ", "; ").replace("`", "").replace("^", "**")
    return re.sub(r"(?<=[\w)]) (?=[\w(])", "*", text)


@pytest.mark.parametrize(
    "options",
    [
        {"server_optimizer": "sgd", "server_momentum": 0.7},
        {"server_optimizer": "adam", "beta1": 0.6, "beta2": 0.8, "tau": 0.01},
        {"server_optimizer": "yogi", "beta1": 0.6, "beta2": 0.8, "tau": 0.01},
    ],
    ids=lambda options: options["server_optimizer"],
)
def test_a_server_optimiser_takes_the_steps_that_the_manual_writes(tiny, options):
    changes = {"rounds": 3, "strategy": options | {"server_learning_rate": 0.3}}
    federation, seen = played(tiny, changes, rounds=0)
    names = {**options, "r": 0.3, "sqrt": np.sqrt, "sign": np.sign}
    names |= {"w": federation.weights.astype(float), "m": 0, "v": options.get("tau", 0) ** 2}
    for _ in range(3):
        federation.play_round()
        # The clients have equally many rows.
        names["u"] = np.mean(list(uploads_in(seen).values()), axis=0)
        exec(statements_for(options["server_optimizer"]), names)
        np.testing.assert_allclose(federation.weights, names["w"], atol=1e-4)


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


# The manual's words for each rule, and those words in plain NumPy.
RULES = {
    "mean": ("The plain mean", lambda x: x.mean(axis=0)),
    "median": ("The median in each coordinate", lambda x: np.median(x, axis=0)),
    "trimmed-mean": (
        "the mean without the f smallest and the f largest",
        lambda x: np.sort(x, axis=0)[F:-F].mean(axis=0),
    ),
    "krum": ("closest to its n - f - 1 nearest", lambda x: by_krum_score(x)[0]),
    "multi-krum": (
        "mean of the n - f updates with the best Krum scores",
        lambda x: by_krum_score(x)[: N - F].mean(axis=0),
    ),
    "smea": ("n - f updates with the least top eigenvalue", lambda x: tightest(x).mean(axis=0)),
    "geometric-median": ("Weiszfeld's steps, from zero", weiszfeld),
    "centered-clipping": (
        "mean of the updates' offsets, each clipped to `radius`",
        lambda x: clipped(x).mean(axis=0),
    ),
}


@pytest.mark.parametrize("name", RULES)
def test_a_rule_gives_what_the_manual_says(name):
    words, formula = RULES[name]
    assert re.search(rf"^\| `{name}` \| .*{re.escape(words)}", MANUAL, re.M)
    rule = plugins.build("rule", name, {}, key="rule")
    # Some updates are longer than the radius, and some shorter.
    for updates in np.random.default_rng(0).normal(scale=60, size=(20, N, 3)):
        np.testing.assert_allclose(rule.aggregate(updates, F, {}).update, formula(updates))
