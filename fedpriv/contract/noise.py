"""The clauses for randomizers and server noise. The accountant takes a `law` on trust."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import stats

from fedpriv.arrays import Doubles, Floats
from fedpriv.auditing.audit import canary_audit
from fedpriv.contract.candidate import CENTRAL, FALSE_ALARM, LOCAL, Candidate, require
from fedpriv.contract.in_a_run import accepted
from fedpriv.randomness import Randomness, Stream
from fedpriv.watcher import Watcher

_GUMBEL_SCALE = math.sqrt(6) / math.pi
# For each law, the norm that it is analysed in and its distribution at a deviation of 1.
_LAWS: dict[str, tuple[float, Any]] = {
    "gaussian": (2, stats.norm()),
    "laplace": (1, stats.laplace(scale=1 / math.sqrt(2))),
    "gumbel": (math.inf, stats.gumbel_r(scale=_GUMBEL_SCALE)),
}
_MESSAGES, _SIZE = 4000, 64
_TAILS = np.array([1e-4, 1e-3, 1e-2])
# Three sources of noise, each tested for its shape, its two tails and two sorts of dependence.
_EACH = FALSE_ALARM / 15
_AUDIT_TRIALS = 2000


def bound(candidate: Candidate) -> None:
    randomizer, law = candidate.make(), getattr(candidate.cls, "law", None)
    require(law in _LAWS, f'law = {law!r} is not "gaussian", "laplace" or "gumbel".', "law")
    order = _LAWS[str(law)][0]
    for update in _awkward_updates():
        length = np.linalg.norm(update.astype(np.float64), order)
        for clip_norm in (1e-3, 1.0):
            with np.errstate(all="ignore"):
                randomizer.clip(clipped := update.copy(), clip_norm)
            left = np.linalg.norm(clipped.astype(np.float64), order)
            require(
                left <= clip_norm,
                f"An update of length {length:.4g} has length {left:.4g} after a clip to "
                f"{clip_norm:g}, in the L{order} norm that {law} noise is analysed in. One client "
                "could move the result further than the claim allows.",
                "clip",
                "norm",
            )
        # The server bounds what it receives by `norm` alone.
        require(
            not math.isfinite(length)
            or randomizer.norm(update.astype(np.float64)) >= length * (1 - 1e-9),
            f"norm is below the L{order} norm, which {law} noise is analysed in.",
            "norm",
        )


def noise_law(candidate: Candidate) -> None:
    randomizer, law = candidate.make(), _LAWS[candidate.cls.law][1]

    def added(stream: Stream, value: float, std: float) -> Doubles:
        randomizer.add_noise(update := np.full(_SIZE, value, dtype=np.float32), std, stream)
        return (update - np.float64(value)) / std

    sources = {
        "unit_noise": lambda stream: randomizer.unit_noise(_SIZE, stream),
        "add_noise on zeros": lambda stream: added(stream, 0.0, 3.0),
        "add_noise on an update": lambda stream: added(stream, 0.1, 0.25),
    }
    for source, draw in sources.items():
        members = (source.split()[0], "unit_noise")
        noise = np.array([draw(_stream(number)) for number in range(_MESSAGES)])
        require(noise.shape[1:] == (_SIZE,), f"{source} must give `size` numbers.", *members)
        require(
            np.array_equal(draw(_stream(0)), noise[0]),
            f"{source} differs for one stream. Draw from `stream` alone.",
            *members,
        )
        quantiles = law.cdf(noise)
        require(
            _is_uniform(quantiles.ravel()),
            f"{source} gives noise of mean {noise.mean():.3f} and deviation {noise.std():.3f} "
            f"(in units of the one asked for) that does not follow the {candidate.cls.law} law "
            "at deviation 1, which the claim assumes.",
            *members,
        )
        require(
            _are_independent(stats.norm.ppf(quantiles.clip(1e-12, 1 - 1e-12))),
            f"{source} gives noise that is related between coordinates or between messages, so "
            "an observer could cancel it.",
            *members,
        )
    if candidate.cls.law == "gumbel":
        first, second = (randomizer.released(np.array(s)) for s in ([1.0, 3, 2], [-5.0, 0, -9]))
        message = "Gumbel noise hides the sums only if released tells just which one is largest."
        require(np.array_equal(first, second), message, "released")


def server_weights(candidate: Candidate) -> None:
    for rounds, separation in ((1, 1), (4, 1), (50, 5)):
        weights, again = (
            np.asarray(candidate.make().weights(rounds=rounds, separation=separation))
            for _ in range(2)
        )
        require(
            weights.ndim == 1 and weights[:1].tolist() == [1] and np.isfinite(weights).all(),
            f"weights must be a finite vector that starts with 1, also for {rounds} rounds.",
        )
        require(np.array_equal(weights, again), "weights differ between two calls.")


def audit(candidate: Candidate) -> None:
    """It can refute the claim, and never prove it."""
    modes = (CENTRAL, LOCAL) if candidate.kind == "randomizer" else (CENTRAL,)
    for experiment in accepted(candidate, *(m | {"privacy.noise_multiplier": 2.0} for m in modes)):
        result = canary_audit(experiment, _AUDIT_TRIALS, 1 - FALSE_ALARM / 2, Watcher())
        worst = max(result["checks"], key=lambda found: found["lower_bound"] - found["claim"])
        require(
            not result["refuted"],
            f"Under {result['mode']} noise, canaries show an epsilon of at least "
            f"{worst['lower_bound']:.3g} where {worst['claim']:.3g} is claimed (delta "
            f"{result['delta']:g}, one {result['unit']}, {result['adjacency']}, against "
            f"{result['observer']}).",
        )


def _awkward_updates() -> Iterator[Floats]:
    for size in (1, 2, 64, 5000):
        spread, spike = _stream(size).normal(size), np.eye(1, size, size - 1, dtype=np.float32)[0]
        for scale in (0.0, 1e-4, 0.9, 1.1, 1e3, 1e30):
            yield from (np.float32(scale) * shape for shape in (spread, spike, -np.abs(spread)))
        for value in (math.nan, math.inf, -math.inf):
            yield np.where(spike > 0, np.float32(value), spread)


def _is_uniform(quantiles: Doubles) -> bool:
    """Kolmogorov and Smirnov's test is blind to tails that are cut off, so they are counted too."""
    counts = np.array([[np.sum(quantiles < t), np.sum(quantiles > 1 - t)] for t in _TAILS])
    least, most = stats.binom.interval(1 - _EACH / len(_TAILS), quantiles.size, _TAILS[:, None])
    fits = stats.kstest(quantiles, "uniform").pvalue > _EACH
    return bool(fits and np.all((least <= counts) & (counts <= most)))


def _are_independent(normal: Doubles) -> bool:
    """Takes [messages, size] standard normal values, and tests coordinates, then messages."""
    for rows in (normal.T, normal[:_SIZE]):
        with np.errstate(all="ignore"):
            found = np.asarray(np.corrcoef(rows))[np.triu_indices(len(rows), 1)]
        half = rows.shape[1] / 2 - 1
        limit = stats.beta.isf(_EACH / 2 / found.size, half, half, loc=-1, scale=2)
        if not np.all(np.abs(found) < limit):
            return False
    return True


def _stream(number: int) -> Stream:
    return Randomness(0).public("noise", client=number)
