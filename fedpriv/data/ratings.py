"""Users' ratings of items: from a file, or made up with a long tail. Each user is a client."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from fedpriv.arrays import Doubles, Flags, Indices
from fedpriv.data.dataset import ClientCount, DataPath, Dataset, DataSource, digest_of
from fedpriv.data.in_memory import InMemory, held_in, value_of
from fedpriv.data.preprocessing import Preprocessing
from fedpriv.data.rating_files import RatingRows, rating_rows
from fedpriv.data.splits import TestShare
from fedpriv.data.table_files import Reading
from fedpriv.errors import InputError
from fedpriv.randomness import Randomness, Stream
from fedpriv.settings.base import Count, OnlyWith

_SYNTHETIC = OnlyWith("path", None)
_MOST_SYNTHETIC_USERS = 10**6
# The synthetic users are about as active, and their ratings as spread, as MovieLens 100K's.
_LEAST_RATINGS, _MEDIAN_FURTHER_RATINGS = 20, 55
_TASTES = 4
_POPULARITY_EXPONENT = 0.8


@dataclass(frozen=True, kw_only=True)
class RatedItems(Dataset):
    """An input is an item's number, and its label is the rating."""

    items: int

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.items,)


class Ratings(DataSource, Reading):
    """A MovieLens-style file of user, item and rating. Without a path it is synthetic."""

    task = "ratings"
    usual_model = "matrix-factorisation"
    alternatives = (("path", "frame"), ("test_path", "test_share"))

    path: DataPath | None = None
    """A table of user, item and rating, or a folder with `ratings.csv`, `ratings.dat` or `u.data`.
    A header may name the columns in any order."""
    frame: InMemory | None = None
    """From Python, a DataFrame."""
    test_path: DataPath | None = None
    """A file of test ratings."""
    clients: Annotated[ClientCount, Field(le=_MOST_SYNTHETIC_USERS), _SYNTHETIC] = 943
    """Users of the synthetic ratings, which have a long tail and are about nobody."""
    items: Annotated[int, Field(ge=1, le=10**7), _SYNTHETIC] = 1682
    """Items of the synthetic ratings."""
    min_ratings: Count = 1
    """Leaves out users with fewer. In a run with noise they stay clients, and send zeros."""
    test_share: Annotated[TestShare, OnlyWith("test_path", None)] = 0.2
    """Each rating is held out with this chance."""

    @property
    def is_public(self) -> bool:
        return not (self.path or self.frame)

    @property
    def has_stable_ids(self) -> bool:
        return True

    def client_count(self) -> int | None:
        return None

    def table(self) -> dict[str, Any]:
        return super().table() | held_in(self)

    def load(self, randomness: Randomness) -> Dataset:
        if not self.is_public:
            return self.rated_items(self.read(), randomness)
        if self.test_path:
            raise InputError("data.test_path is set and data.path is not. Set both, or neither.")
        users, items, ratings = self._made_up(randomness.public("synthetic data"))
        kept = np.bincount(users)[users] >= self.min_ratings
        users = np.unique(users[kept], return_inverse=True)[1]
        tested = randomness.public("test ratings").uniform(len(users)) <= self.test_share
        data = self._split(users, items[kept], ratings[kept], tested, self.items)
        return replace(data, is_synthetic=True)

    def read(self) -> RatingRows:
        source = Path(self.path) if self.path else value_of(self.frame)
        return rating_rows([source, *map(Path, filter(None, [self.test_path]))], self)

    def rated_items(self, found: RatingRows, randomness: Randomness) -> Dataset:
        """Under a claim every user stays a client, or one's ratings would decide their number."""
        rows = found.sorted_rows()
        is_active = np.bincount(found.users, minlength=len(found.user_ids)) >= self.min_ratings
        rows, is_client = rows[is_active[found.users[rows]]], is_active | self.splitter.has_claim
        names = tuple(itertools.compress(found.user_ids, is_client))
        users, tested = (np.cumsum(is_client) - 1)[found.users[rows]], found.is_test[rows]
        if not self.test_path and self.splitter.draws_test_rows:
            named = self.splitter.named(randomness, names)
            tested = self.splitter.test_ratings(users, self.test_share, named)
        return replace(
            self._split(users, found.items[rows], found.ratings[rows], tested, len(found.item_ids)),
            client_names=names,
            repeated_tests=found.repeated_tests,
            warnings=found.warnings,
            preprocessing=Preprocessing(items=found.item_ids, fitted=True).saved(),
        )

    def _split(
        self, users: Indices, items: Indices, ratings: Doubles, tested: Flags, catalogue: int
    ) -> RatedItems:
        if tested.all() or (self.splitter.draws_test_rows and not tested.any()):
            raise InputError(
                f"data.min_ratings = {self.min_ratings} and data.test_share = {self.test_share} "
                f"leave {np.sum(~tested)} ratings to train on and {np.sum(tested)} to test on. "
                "Change them, or give more ratings."
            )
        order = np.argsort(tested, kind="stable")
        return RatedItems(
            inputs=items[order],
            labels=ratings[order],
            train_count=int(np.sum(~tested)),
            classes=1,
            sha256=digest_of(users, items, ratings, *([tested] if self.test_path else [])),
            owners=users[order],
            items=catalogue,
        )

    def _made_up(self, stream: Stream) -> tuple[Indices, Indices, Doubles]:
        generator = stream.numpy_generator()
        further = generator.lognormal(np.log(_MEDIAN_FURTHER_RATINGS), 1.1, self.clients)
        users = np.repeat(np.arange(self.clients), _LEAST_RATINGS + further.astype(np.int64))
        popularity = generator.permutation(np.arange(1, self.items + 1) ** -_POPULARITY_EXPONENT)
        items = generator.choice(self.items, len(users), p=popularity / popularity.sum())
        users, items = np.divmod(np.unique(users * self.items + items), self.items)
        tastes, traits = (
            generator.standard_normal((n, _TASTES + 1)) for n in (self.clients, self.items)
        )
        ratings = 3.5 + 0.4 * tastes[users, 0] + 0.5 * traits[items, 0]
        ratings += 0.25 * np.einsum("rt,rt->r", tastes[users, 1:], traits[items, 1:])
        ratings += 0.7 * generator.standard_normal(len(users))
        return users, items, np.clip(np.rint(ratings), 1, 5)
