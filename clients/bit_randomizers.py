"""Input randomizers that flip the bits of a record's features. Two do not keep their promise."""

import numpy as np
from scipy import special

from fedpriv.arrays import Doubles
from fedpriv.privacy.inputs import BITS_PER_FEATURE, BitRandomizer

_POSITIONS = np.arange(BITS_PER_FEATURE)
_OME_ALPHA = 100.0


class BitFlip(BitRandomizer):
    """Flips every bit alike, with the record's epsilon spread evenly over them."""

    def chances(self, features: int) -> tuple[Doubles, Doubles]:
        keep = special.expit(np.full(BITS_PER_FEATURE, self.epsilon / features / BITS_PER_FEATURE))
        return keep, 1 - keep

    def true_epsilon(self, features: int) -> float:
        return self.epsilon


class BitRand(BitRandomizer):
    """A negative example, not for use: BitRand's true epsilon is in the thousands."""

    def chances(self, features: int) -> tuple[Doubles, Doubles]:
        exponents = _POSITIONS * self.epsilon / BITS_PER_FEATURE
        spread = np.log((self.epsilon + features * BITS_PER_FEATURE) / (2 * features))
        log_odds = (spread - special.logsumexp(2 * exponents)) / 2 + exponents
        return special.expit(-log_odds), special.expit(log_odds)


class Ome(BitRandomizer):
    """A negative example, not for use: OME's true epsilon hardly depends on the one it is given."""

    def chances(self, features: int) -> tuple[Doubles, Doubles]:
        keep = np.where(_POSITIONS % 2, 1 / (1 + _OME_ALPHA**3), _OME_ALPHA / (1 + _OME_ALPHA))
        log_odds = np.log(_OME_ALPHA) + self.epsilon / (features * BITS_PER_FEATURE)
        return keep, np.full(BITS_PER_FEATURE, special.expit(-log_odds))
