"""Finds the noise that meets a target epsilon."""

import math
from collections.abc import Callable
from functools import cache

from scipy import optimize

from fedpriv.errors import InputError

_LEAST_NOISE, _MOST_NOISE = 1e-4, 1e9
# Aiming just under the target leaves room for the search's tolerance.
_AIM = 0.9995
_TOLERANCE = 2e-5
_DIGITS = 5


def calibrate(price: Callable[[float], float], target: float) -> float:
    """Returns a noise multiplier whose `price`, an epsilon, is just under `target`."""

    @cache
    def excess(log_noise: float) -> float:
        spent = price(math.exp(log_noise))
        # On log scales the curve is nearly straight, so the search needs few steps.
        return math.log(min(max(spent / (_AIM * target), 1e-12), 1e12))

    low = high = math.log(2)
    while excess(high) > 0 and high < math.log(_MOST_NOISE):
        low, high = high, high + math.log(4)
    while excess(low) <= 0 and low > math.log(_LEAST_NOISE):
        low, high = low - math.log(2), low
    if excess(high) > 0 or excess(low) <= 0:
        raise InputError(
            f"privacy.epsilon = {target} needs a noise multiplier outside {_LEAST_NOISE:g} to "
            f"{_MOST_NOISE:g}. Choose an epsilon nearer to 1, or set privacy.noise_multiplier."
        )
    root = optimize.brentq(excess, low, high, xtol=_TOLERANCE)
    # Few digits keep the figure the same on platforms whose last bits differ.
    noise = float(f"{math.exp(root + 4 * _TOLERANCE):.{_DIGITS}g}")
    while price(noise) > target:
        noise *= 1.001
    return noise
