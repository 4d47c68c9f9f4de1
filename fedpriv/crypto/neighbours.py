"""Who shares masks with whom in a secure sum, and how many shares give a secret.

Against a server that may lie, everyone is everyone's neighbour. One that follows the protocol
allows the ring with chords of Bell et al. (CCS 2020), which is much cheaper in a large cohort.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import stats

from fedpriv.randomness import Stream

# For each sum, the chance that dropouts within the tolerance leave a secret that cannot be rebuilt.
LOSS_PROBABILITY = 2.0**-20


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """How many of a cohort may drop out or collude, and whether the server may lie."""

    dropout_share: float
    colluding_share: float
    # Colluders that may all be in one cohort, however small it is.
    malicious: int = 0
    # The server follows the protocol, and who drops out or colludes does not depend on the graph.
    trusts_server: bool = False
    # For each sum, the chance that the server and the colluders learn more than the sum.
    breach_probability: float = 2.0**-40

    def dropouts(self, cohort: int) -> int:
        """Most honest members must stay, or two groups could sign different lists of survivors."""
        honest = max(cohort - self.colluders(cohort), 1)
        return min(_whole_part(self.dropout_share * cohort), (honest - 1) // 2)

    def colluders(self, cohort: int) -> int:
        return max(_whole_part(self.colluding_share * cohort), self.malicious)

    def least_survivors(self, cohort: int) -> int:
        return cohort - self.dropouts(cohort)

    def honest_survivors(self, cohort: int) -> int:
        return self.least_survivors(cohort) - self.colluders(cohort)


@lru_cache(maxsize=256)
def degree_and_threshold(cohort: int, tolerance: Tolerance) -> tuple[int, int]:
    """Returns the fewest neighbours that keep both chances, and the shares that give a secret.

    A breach needs a client with `threshold` colluders among its neighbours, or a stretch of
    `degree / 2` clients on the ring of which none is an honest survivor. A loss needs a client
    with fewer than `threshold` surviving neighbours. Each is bounded by a sum over the clients.
    """
    dropouts, colluders = tolerance.dropouts(cohort), tolerance.colluders(cohort)
    for degree in range(2, cohort - 1, 2) if tolerance.trusts_server else ():
        cut = cohort * ((dropouts + colluders) / cohort) ** (degree / 2)
        if cut > tolerance.breach_probability:
            continue
        too_many_gone = stats.hypergeom.sf(np.arange(degree + 1), cohort - 1, dropouts, degree)
        threshold = degree - int(np.argmax(cohort * too_many_gone <= LOSS_PROBABILITY))
        exposed = cohort * stats.hypergeom.sf(threshold - 1, cohort - 1, colluders, degree)
        if cut + exposed <= tolerance.breach_probability:
            return degree, threshold
    # With everyone as a neighbour nothing is left to chance.
    return cohort - 1, tolerance.least_survivors(cohort)


class Graph:
    """One sum's graph. It follows from the cohort and the label, so every party can derive it."""

    def __init__(self, cohort: Sequence[int], label: str, tolerance: Tolerance) -> None:
        order = Stream(hashlib.sha256(f"ring {label}".encode()).digest()).permutation(len(cohort))
        # Every key and signature is bound to it, so members that were told different cohorts, and
        # sized their noise differently, are never in one sum.
        self.label = f"{label} {digest_of(cohort).hex()}"
        self.degree, self.threshold = degree_and_threshold(len(cohort), tolerance)
        self.least_survivors = tolerance.least_survivors(len(cohort))
        self._ring = np.sort(cohort)[order]
        self._place = {client: place for place, client in enumerate(self._ring.tolist())}

    def __contains__(self, client: int) -> bool:
        return client in self._place

    def neighbours(self, client: int) -> list[int]:
        steps = np.arange(-(self.degree // 2), self.degree - self.degree // 2 + 1)
        places = (self._place[client] + steps[steps != 0]) % len(self._ring)
        return sorted(self._ring[places].tolist())


def digest_of(clients: Iterable[int]) -> bytes:
    return hashlib.sha256(np.array(sorted(clients), dtype="<i8").tobytes()).digest()


def _whole_part(count: float) -> int:
    # Without the rounding, 0.29 of 100 would be 28.
    return math.floor(round(count, 9))
