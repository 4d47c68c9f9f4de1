"""The interface of server noise: how a trusted server's noise is related from round to round."""

from abc import abstractmethod
from typing import Annotated

import numpy as np
from pydantic import Field

from fedpriv.arrays import Doubles
from fedpriv.settings.base import Settings

# Each weight costs one more draw of noise a round, and further ones gain little.
_LONGEST_USUAL_WINDOW = 64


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
