"""A trusted server's noise that is correlated across rounds: its draws and its sensitivity.

The noise is W z, for a lower-triangular Toeplitz matrix W and independent draws z. So the noisy
sums x + W z say just what W^-1 x + z does, which is one ordinary Gaussian release in each round.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from fedpriv.arrays import Doubles, Indices
from fedpriv.errors import InputError
from fedpriv.randomness import Randomness, Stream
from fedpriv.settings.base import Settings
from fedpriv.settings.plugin_code import with_place

# Each weight costs one more draw of noise a round, and further ones gain little.
_LONGEST_USUAL_WINDOW = 64

# A round that adds nothing is still entered in the ledger, with finite noise.
_LEAST_SQUARED_SHIFT = 1e-12


class ServerNoise(Settings):
    """A plugin whose fields are `privacy.server_noise_options`.

    It only gives weights. The engine draws the noise from them, and derives the sensitivity from
    the same numbers, so a plugin cannot misstate what it costs.
    """

    @abstractmethod
    def weights(self, *, rounds: int, separation: int) -> Doubles:
        """Returns w, with w[0] = 1. Round t's noise is the sum of w[j] times round t - j's draw.

        A client's rounds lie at least `separation` apart, unless w is [1].
        """


class Independent(ServerNoise):
    """Fresh noise in every round. It alone is amplified by sampling."""

    def weights(self, *, rounds: int, separation: int) -> Doubles:
        return np.ones(1)


class SquareRoot(ServerNoise):
    """DP-FTRL's noise: later rounds take back some of it, so less builds up in the model.

    The weights are the first `window` Taylor coefficients of sqrt(1 - x). With all of them, this
    is the square-root factorisation of the running sum.
    """

    window: Annotated[int, Field(ge=2, le=10**6)] | None = None
    """How many weights. By default the number of rounds between a client's turns, from 2 to 64."""

    def weights(self, *, rounds: int, separation: int) -> Doubles:
        window = self.window or min(max(separation, 2), _LONGEST_USUAL_WINDOW)
        lags = np.arange(1, min(window, rounds))
        return np.cumprod([1.0, *(1 - 1.5 / lags)])


@dataclass(frozen=True, kw_only=True, eq=False)
class Correlation:
    """Clients form `separation` groups by their ids, and the groups take turns."""

    weights: Doubles
    separation: int
    # For each round, the square of how far a client can move that row of W^-1 x, in clip norms.
    squared_shifts: Doubles

    @classmethod
    def of(
        cls, noise: ServerNoise, name: str, *, rounds: int, separation: int
    ) -> "Correlation | None":
        """Returns None for independent noise. Raises InputError for weights with no analysis."""
        weights = _checked_weights(noise, name, rounds=rounds, separation=separation)
        if len(weights) == 1:
            return None
        inverse = _inverse(weights, rounds + -rounds % separation)
        # The first group's turns come earliest, so it bounds the others at every round.
        with np.errstate(over="ignore", invalid="ignore"):
            squares = np.abs(inverse).reshape(-1, separation).cumsum(axis=0).ravel()[:rounds] ** 2
            if not np.isfinite(squares.sum()):
                raise InputError(
                    f'privacy.server_noise = "{name}" takes back so much noise that one update '
                    "could be read from later rounds. Make its later weights smaller."
                )
        return cls(weights=weights, separation=separation, squared_shifts=squares)

    @property
    def max_participations(self) -> int:
        return math.ceil(len(self.squared_shifts) / self.separation)

    def sensitivity(self, after: int = 0, until: int | None = None) -> float:
        """Returns that of the rounds `after` + 1 to `until` together, in clip norms."""
        return math.sqrt(max(self.squared_shifts[after:until].sum(), _LEAST_SQUARED_SHIFT))

    def group(self, round: int, population: int, randomness: Randomness) -> Indices:
        """Returns the clients whose turn it is. Where they have names, those decide."""
        ids = randomness.ids_of(np.arange(population))
        return np.flatnonzero(ids % self.separation == (round - 1) % self.separation)

    def cohort(self, group: Indices, *, size: float, stream: Stream) -> list[int]:
        """Returns about `size` clients, as far as the group has them."""
        chosen = stream.permutation(len(group))[: max(math.floor(size + 0.5), 1)]
        return sorted(group[chosen].tolist())


class CorrelatedNoise:
    """Makes each draw again from a key whenever a round needs it, so no noise is ever stored.

    A secure key lives in this object alone. A run that goes on with a new one loses the draws
    that were still to be taken back. That removes entries from W^-1, so the claim stands.
    A seeded run likewise uses no draw of a round up to `last_lost` again.
    """

    def __init__(
        self, correlation: Correlation, randomness: Randomness, last_lost: int = 0
    ) -> None:
        self._weights = correlation.weights
        self._draws = Randomness(randomness.secret("key of the server's noise").below(2**192))
        self._first_round: int | None = None if randomness.secure else last_lost + 1

    def unit_noise(self, size: int, *, round: int, phase: str) -> Doubles:
        self._first_round = self._first_round or round
        noise = np.zeros(size)
        for lag, weight in enumerate(self._weights[: round - self._first_round + 1]):
            noise += weight * self._draws.public(phase, round=round - lag).normal(size)
        return noise


def usual_separation(*, rounds: int, rate: float, max_participations: int | None) -> int:
    """Returns as many groups as can each fill a cohort, or more if the cap needs them."""
    # Without the rounding, 1 / (1 / 49) would give 48.
    fitting = math.floor(round(min(1 / rate, rounds), 9))
    return max(fitting, math.ceil(rounds / (max_participations or rounds)))


def _checked_weights(noise: ServerNoise, name: str, *, rounds: int, separation: int) -> Doubles:
    given = f'privacy.server_noise = "{name}"'
    try:
        weights = np.array(noise.weights(rounds=rounds, separation=separation), dtype=np.float64)
    except InputError:
        raise
    except Exception as error:
        fault = with_place(error, [type(noise).__module__])
        raise InputError(f"{given} gave no weights: {fault}. Repair it.") from error
    if weights.ndim != 1 or not weights.size or weights[0] != 1 or not np.isfinite(weights).all():
        raise InputError(
            f"{given} must give one list of finite weights that starts with 1, so that "
            "privacy.noise_multiplier is the deviation of each fresh draw. Repair it."
        )
    return np.trim_zeros(weights[:rounds], "b")


def _inverse(weights: Doubles, length: int) -> Doubles:
    """Returns the first column of W^-1."""
    # It takes half a second to import, and few runs need it.
    from scipy import signal

    return np.asarray(signal.lfilter([1.0], weights, signal.unit_impulse(length)))
