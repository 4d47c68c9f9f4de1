"""The interfaces of robust rules and of poisoners, and the geometry that both work with."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedpriv.arrays import Doubles, Floats, Indices, State
from fedpriv.errors import InputError
from fedpriv.settings.base import Settings

# A block of this many columns of a hundred rows stays in the cache.
_BLOCK = 1024

_Id = Annotated[int, Field(ge=0)]


def gram_matrix(rows: NDArray[Any]) -> Doubles:
    """Returns the inner products, in float64, of the rows minus the one of median length.

    Centring on the mean would let one huge row take all the precision.
    """
    with np.errstate(over="ignore"):
        lengths = np.einsum("ij,ij->i", rows, rows)
    centre = rows[np.argsort(lengths, kind="stable")[len(rows) // 2]].astype(np.float64)
    gram = np.zeros((len(rows), len(rows)))
    for start in range(0, rows.shape[1], _BLOCK):
        block = rows[:, start : start + _BLOCK].astype(np.float64)
        block -= centre[start : start + _BLOCK]
        gram += block @ block.T
    return gram


def pairwise_bytes(count: int) -> int:
    """Returns the memory for a Gram matrix, with the copies that its spread or distances take."""
    return 8 * 8 * count**2


def squared_distances(gram: Doubles) -> Doubles:
    lengths = np.diag(gram)
    return np.maximum(lengths[:, None] + lengths - 2 * gram, 0.0)


def principal_spread(gram: Doubles, weights: Doubles) -> tuple[float, Doubles]:
    """Returns the top eigenvalue of the rows' weighted covariance, and each row's position.

    Positions are along the top eigenvector, from the weighted mean, up to a common factor.
    """
    pulls = gram @ weights
    centred = gram - pulls[:, None] - pulls + weights @ pulls
    roots = np.sqrt(weights)
    values, vectors = np.linalg.eigh(roots[:, None] * centred * roots)
    return max(float(values[-1]), 0.0), centred @ (roots * vectors[:, -1])


def weighted_sum(rows: NDArray[Any], weights: Doubles) -> Doubles:
    """Sums in float64, without a float64 copy of all the rows."""
    return np.einsum("i,ij->j", weights, rows)


@dataclass(frozen=True)
class Verdict:
    update: Doubles
    # Each row's share of the result. The report shows from it whom the rule kept.
    weights: Doubles | None = None
    # The top eigenvalue of the kept rows' covariance, if the rule has found it anyway.
    spread: float | None = None


class Rule(Settings):
    """A plugin that `strategy.rule` names. Its fields are the `strategy.rule_options`."""

    def check(self, cohort_size: int, malicious: int) -> None:
        """Raises InputError if the rule cannot serve such cohorts."""

    def working_bytes(self, count: int, size: int) -> int:
        """Returns the most memory that `aggregate` takes, beside [count, size] float32 updates."""
        return 0

    @abstractmethod
    def aggregate(self, updates: NDArray[Any], malicious: int, state: State) -> Verdict:
        """Takes [n, d] finite updates, of which `malicious` < n / 2 may be anything.

        It leaves them as they are, and may put arrays in `state` for the next round.
        """


def verdict_fault(verdict: Any, count: int, size: int) -> str | None:
    """Returns what is wrong with a rule's answer to `count` updates of `size` numbers."""
    if not isinstance(verdict, Verdict):
        return f"aggregate returned a {type(verdict).__name__}. Return Verdict(update)."
    given = {"update": (verdict.update, size), "weights": (verdict.weights, count)}
    for name, (array, length) in given.items():
        shape = array.shape if isinstance(array, np.ndarray) else type(array).__name__
        if shape != (length,) and (array is not None or name == "update"):
            return f"The verdict's {name} must be a NumPy array of shape {(length,)}, not {shape}."
    return None


@dataclass(frozen=True, kw_only=True)
class Scene:
    """What the poisoners know in one exchange, once the honest clients have replied."""

    size: int
    attackers: int
    # [h, d], by ascending id. It has no rows for a poisoner that does not read honest replies.
    honest: Floats
    # The server's aggregate if every attacker sent the given vector.
    rule: Callable[[Floats], Floats]
    # Minus the gradient of the loss on all the poisoners' own rows, with no clip and no noise.
    clean_descent: Callable[[], Floats]


class Poisoner(Settings):
    """A plugin whose fields are the options of the `[poisoning]` table."""

    # Reading them voids a claim that rests on the sum, so it must be declared.
    reads_honest_replies: ClassVar[bool] = True

    clients: _Id | list[_Id]
    """The poisoners' ids, from 0, or a count, which means the lowest ids."""

    def ids(self, population: int) -> list[int]:
        """Returns the malicious clients. A count means the lowest ids. Raises InputError."""
        if isinstance(self.clients, int) and self.clients <= population:
            return list(range(self.clients))
        if isinstance(self.clients, list):
            ids = sorted(set(self.clients))
            if len(ids) == len(self.clients) and all(client < population for client in ids):
                return ids
        raise InputError(
            f"poisoning.clients = {self.clients} does not fit data.clients = {population}. Give a "
            f"count up to {population}, or a list of distinct ids from 0 to {population - 1}."
        )

    @property
    def forges(self) -> bool:
        return type(self).forge is not Poisoner.forge

    def labels(self, labels: Indices, classes: int) -> Indices:
        """Returns the labels that a malicious client trains on."""
        return labels

    def forge(self, scene: Scene) -> Floats | None:
        """Returns what every attacker sends, or None to send what the protocol made."""
        return None
