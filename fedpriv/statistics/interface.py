"""What a statistic is: the plugin kind behind each `[[statistics]]` table."""

import datetime
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from scipy import sparse

from fedpriv.arrays import Doubles, Indices
from fedpriv.data.dataset import Dataset
from fedpriv.data.tables.columns import Column
from fedpriv.privacy.settings import PrivacySettings
from fedpriv.settings.base import Settings
from fedpriv.statistics.query import Ask, Asked, NoisySum, Query, SumQuery

# How a column is read. "any" is as a number or a category, whichever it is. "text" is as a category
# whose values need not be known.
Reading = Literal["number", "category", "any", "text"]
ColumnName = Annotated[str, Field(min_length=1)]

OTHER = "(other)"
_MOST_DIGITS = 300
_FIRST_DAY = datetime.date(1970, 1, 1)
_ALL_DAYS = (datetime.date.min - _FIRST_DAY).days, (datetime.date.max - _FIRST_DAY).days


def day_text(day: float) -> str:
    """Returns the date that lies so many days after 1 January 1970."""
    return str(_FIRST_DAY + datetime.timedelta(round(float(np.clip(day, *_ALL_DAYS)))))


@dataclass(frozen=True, kw_only=True)
class Domain:
    """What is public about a column: its bounds or its categories, declared or estimated."""

    kind: Literal["number", "date", "category", "text"]
    # A date is the number of days since 1 January 1970.
    bounds: tuple[float, float] | None = None
    categories: tuple[str, ...] | None = None
    # The categories were estimated. Any other value has the next number.
    has_others: bool = False
    declared: Column = field(default_factory=Column)

    @property
    def is_known(self) -> bool:
        """Tells whether nothing of it is left to be estimated."""
        return self.kind == "text" or self.bounds is not None or self.categories is not None

    @property
    def low(self) -> float:
        assert self.bounds
        return self.bounds[0]

    @property
    def high(self) -> float:
        assert self.bounds
        return self.bounds[1]

    @property
    def names(self) -> list[str]:
        """The name that each category's number stands for."""
        return [*(self.categories or ()), *[OTHER] * self.has_others]

    def scaled(self, values: Doubles) -> Doubles:
        """Clips numbers to the bounds, and maps those to -1 and 1."""
        return 2 * (values.clip(self.low, self.high) - self.low) / (self.high - self.low) - 1

    def unscaled(self, value: float) -> float:
        return self.low + (value + 1) / 2 * (self.high - self.low)

    def edges(self, bins: int) -> Doubles:
        """Returns the ends of that many equal bins between the bounds."""
        # Without the rounding, the value 0.3 would lie below the edge 0.30000000000000004.
        digits = 12 - math.floor(math.log10(max(abs(self.low), abs(self.high))))
        return np.linspace(self.low, self.high, bins + 1).round(min(digits, _MOST_DIGITS))

    def bins_of(self, values: Doubles, bins: int) -> Indices:
        """A bin holds its lower edge. The first and the last also hold what lies beyond them."""
        return np.searchsorted(self.edges(bins)[1:-1], values, side="right")

    def text(self, value: float) -> str:
        return day_text(value) if self.kind == "date" else f"{value:.6g}"

    def numbers_of(self, spellings: NDArray[Any]) -> Indices:
        """Returns each cell's category, or -1 where it has none."""
        distinct, places = np.unique(spellings.astype(str), return_inverse=True)
        other = len(self.categories or ()) if self.has_others else -1
        found = [
            self._numbers.get(self.declared.key_of(text), other) if text else -1
            for text in distinct.tolist()
        ]
        return np.array(found, dtype=np.int64)[places]

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {self.declared.key_of(name): n for n, name in enumerate(self.categories or ())}


Domains = Mapping[str, Domain]


@dataclass(frozen=True)
class Rows:
    """Some of a client's rows, none with a missing cell. `rows[column]` has a cell for each.

    A number is as it was read, and may lie beyond the bounds. A category is its place in the
    domain's `names`. A column that is read as "text" has spellings.
    """

    count: int
    cells: Mapping[str, NDArray[Any]]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, column: str) -> NDArray[Any]:
        return self.cells[column]


def usable_rows(data: Dataset, rows: Indices, domains: Domains) -> tuple[Indices, Rows]:
    """Returns the places among `rows` that have a cell in each of the columns, and those cells."""
    cells, usable = {}, np.ones(len(rows), dtype=bool)
    for name, domain in domains.items():
        cells[name] = found = data.columns[name][rows]
        if domain.bounds:
            usable &= ~np.isnan(found)
        elif domain.kind == "text":
            if found.dtype.kind == "f":
                # Another statistic reads the column's numbers.
                cells[name] = np.where(np.isnan(found), "", found.astype(str))
            usable &= cells[name] != ""
        else:
            cells[name] = domain.numbers_of(found)
            usable &= cells[name] >= 0
    places = np.flatnonzero(usable)
    return places, Rows(len(places), {name: found[places] for name, found in cells.items()})


@dataclass(frozen=True)
class Estimate:
    """A number with the two ends of its noise's 95% interval, or a list of each."""

    value: Any
    interval: Any
    # For lists: what each number is of.
    labels: Sequence[str] = ()
    # The labels follow one another, as times do, so the numbers are drawn as a line.
    is_curve: bool = False
    # The numbers are values of the column, as a mean is. Those of dates are shown as dates.
    is_of_column: bool = False
    # Further figures for the summary, as JSON.
    details: Mapping[str, Any] = field(default_factory=dict)


class Place(NamedTuple):
    """A statistic's place in its run. All of it is public."""

    # Its queries' names begin with this.
    name: str
    # Its part of mu^2, less what estimating its columns takes.
    share: float
    privacy: PrivacySettings
    # By column. One that is to be estimated has neither bounds nor categories yet.
    declared: Domains


class Statistic(Settings):
    """A plugin whose fields are the options of a `[[statistics]]` table.

    Subclass `SumStatistic`. Only fedpriv's own statistics may be anything but a sum, since the
    engine cannot check the noise of anything else.
    """

    # Its result is what is estimated of its columns, which so gets all of its share.
    only_estimates_columns: ClassVar[bool] = False

    column: ColumnName
    """The column that it is of. A row with a missing cell is left out."""
    by: ColumnName | None = None
    """A column of categories. Each is a group with a result of its own, at no further cost."""
    weight: Annotated[float, Field(ge=1e-3, le=1e3)] = 1.0
    """Its part of the statistics' budget, relative to the others' weights."""

    def reads(self) -> dict[str, Reading]:
        """Returns the columns that it reads beside `by`, and how."""
        return {self.column: "number"}

    def check(self, place: Place) -> None:
        """Raises InputError, before any work, if it does not suit the run."""

    def least_units(self, noise_std: float) -> float:
        """Returns how many units a group needs, so that noise of that deviation leaves a result."""
        return 4 * noise_std

    @abstractmethod
    def queries(self, place: Place) -> list[Query]:
        """Returns all that it may ask. Their shares add up to the place's."""

    @abstractmethod
    def estimates(self, ask: Ask, place: Place, domains: Domains) -> list[Estimate] | None:
        """Returns one for each group, or None if an answer was lost. It may only call `ask`."""

    def groups(self, domains: Domains) -> Sequence[str | None]:
        return (domains[self.by].categories or ()) if self.by else [None]


class SumStatistic(Statistic):
    """A statistic that follows from one noisy sum, of a vector for each row.

    The engine clips each vector to an L2 norm of 1, and adds the noise. A person or a client counts
    with the mean of its rows' vectors. Groups are handled for you.
    """

    @abstractmethod
    def size(self, domains: Domains) -> int:
        """Returns the length of a vector."""

    @abstractmethod
    def vectors(self, rows: Rows, domains: Domains) -> Doubles | sparse.csr_array:
        """Returns [len(rows), size]. A row's vector may depend on no other row."""

    @abstractmethod
    def estimate(self, noisy: NoisySum, domains: Domains) -> Estimate:
        """Returns the result that one group's noisy sum gives."""

    def queries(self, place: Place) -> list[Query]:
        query = GroupedSum(name=place.name, share=place.share, of=self, declared=place.declared)
        return [query]

    def estimates(self, ask: Ask, place: Place, domains: Domains) -> list[Estimate] | None:
        if (noisy := ask(place.name, **said_of(domains, place.declared))) is None:
            return None
        totals = noisy.total.reshape(len(self.groups(domains)), -1)
        return [self.estimate(NoisySum(total, noisy.std), domains) for total in totals]


def said_of(domains: Domains, declared: Domains) -> dict[str, Any]:
    """Returns what the clients must be told: the bounds and categories that were estimated."""
    unknown = {name: domains[name] for name, one in declared.items() if not one.is_known}
    return {"estimated": {name: one.bounds or one.categories for name, one in unknown.items()}}


def domains_in(asked: Asked, declared: Domains) -> Domains:
    return {
        name: one if one.is_known else estimated(one, asked["estimated"][name])
        for name, one in declared.items()
    }


def estimated(declared: Domain, found: Sequence[Any]) -> Domain:
    """Raises ValueError for bounds that are none: whether a later step failed would show a cell."""
    if declared.kind == "category":
        return replace(declared, categories=tuple(map(str, found)), has_others=True)
    low, high = map(float, found)
    if not 0 < high - low < math.inf:
        raise ValueError(f"{low} and {high} are no bounds.")
    return replace(declared, bounds=(low, high))


@dataclass(frozen=True, kw_only=True)
class GroupedSum(SumQuery):
    """Each group has a block of the sum, and a row's vector goes into its own group's."""

    of: SumStatistic = field(compare=False)
    declared: Domains = field(compare=False)

    def size(self, asked: Asked) -> int:
        domains = domains_in(asked, self.declared)
        return len(self.of.groups(domains)) * self.of.size(domains)

    def vectors(self, data: Dataset, rows: Indices, asked: Asked) -> sparse.csr_array:
        domains = domains_in(asked, self.declared)
        places, usable = usable_rows(data, rows, domains)
        shape = len(rows), len(self.of.groups(domains)) * self.of.size(domains)
        own = sparse.coo_array(self.of.vectors(usable, domains))
        groups = usable[self.of.by][own.row] if self.of.by else np.zeros_like(own.row)
        kept = groups < len(self.of.groups(domains))
        columns = self.placed((groups * self.of.size(domains) + own.col)[kept], asked)
        return sparse.csr_array((own.data[kept], (places[own.row[kept]], columns)), shape)

    def placed(self, columns: Indices, asked: Asked) -> Indices:
        """Returns where in the sum each of those numbers goes."""
        return columns
