"""The interface of poisoners. They exist in simulation alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import Field

from fedpriv.arrays import Floats, Indices
from fedpriv.errors import InputError
from fedpriv.settings.base import Settings

_Id = Annotated[int, Field(ge=0)]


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
