"""The randomizer interface: a norm to bound an update in, and the noise that goes with it."""

import math
from abc import abstractmethod
from typing import ClassVar

import numpy as np

from fedpriv.arrays import LARGEST_FLOAT, Doubles, Floats
from fedpriv.privacy.events import NoiseLaw
from fedpriv.randomness import Stream
from fedpriv.settings.base import Settings

# Scaling in float32 can lengthen a vector by two parts in ten million.
_ROUNDING_MARGIN = 1 - 1e-6


class Randomizer(Settings):
    """A plugin that clients use on their updates, and that a trusted server uses on the sum.

    Its fields are `privacy.randomizer_options`. Under secure randomness the engine draws Gaussian
    noise itself, in whole numbers, and so calls neither `unit_noise` nor `add_noise`.
    """

    law: ClassVar[NoiseLaw]

    @abstractmethod
    def norm(self, update: Doubles) -> float:
        """Returns the norm in which `law` is analysed."""

    @abstractmethod
    def unit_noise(self, size: int, stream: Stream) -> Floats:
        """Returns independent noise with a standard deviation of 1."""

    def released(self, noisy_sum: Doubles) -> Doubles:
        """Returns as much of a trusted server's sum as `law` allows to be seen."""
        return noisy_sum

    def clip(self, update: Floats, clip_norm: float | None) -> float:
        """Shrinks the whole update to `clip_norm`, in place, and returns the norm that it had.

        An update that is not finite becomes zero: raising would tell the server about the data.
        """
        norm = self.norm(update.astype(np.float64))
        if not math.isfinite(norm):
            update[:] = 0
        elif clip_norm is not None and norm > clip_norm:
            factor = _ROUNDING_MARGIN * clip_norm / norm
            # A factor too small for float32 would lose its digits.
            update *= np.float32(factor) if factor > 1e-30 else np.float64(factor)
        return norm

    def add_noise(self, update: Floats, noise_std: float, stream: Stream) -> None:
        """Adds noise to every coordinate, in place."""
        noise = self.unit_noise(update.size, stream)
        if noise_std < LARGEST_FLOAT / 1000:
            noise *= np.float32(noise_std)
            update += noise
        else:
            # The server would discard an infinite message, and so hide that the run diverged.
            noisy = update + noise * np.float64(noise_std)
            update[:] = np.clip(noisy, -LARGEST_FLOAT, LARGEST_FLOAT)
