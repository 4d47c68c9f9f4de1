"""A run's statistics together: the columns that they read, their queries, and their results."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np

from fedpriv.data.dataset import DataSource, Kept
from fedpriv.data.tables.cells import as_cell, spelled
from fedpriv.data.tables.columns import Column, Kind, setting_of
from fedpriv.errors import InputError
from fedpriv.privacy.facts import RunFacts
from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.privacy.settings import PrivacySettings
from fedpriv.settings.base import show
from fedpriv.statistics.interface import (
    Domain,
    Domains,
    Estimate,
    Place,
    Reading,
    Statistic,
    SumStatistic,
    day_text,
)
from fedpriv.statistics.query import Ask, Query
from fedpriv.statistics.unknown_columns import UnknownColumn

USUAL_SHARE = 0.15
# What a statistic gives up of its share, if some of its columns are not declared.
_SHARE_FOR_COLUMNS = 0.4
_MOST_NUMBERS = 10**6
_LOST = "the answer was lost, and asking again would cost more of the budget"


@runtime_checkable
class HasColumns(Protocol):
    """A source whose columns can be declared."""

    def column(self, name: str) -> Column: ...

    def kind_of_column(self, name: str) -> Kind | None:
        """Returns what its cells show. Raises InputError if there is no such column."""


@dataclass(frozen=True)
class _Part:
    number: int
    name: str
    statistic: Statistic
    place: Place

    @property
    def setting(self) -> str:
        return f"statistics.{self.number} ({show(self.name)})"

    def key_of(self, column: str) -> tuple[str, str | None]:
        """Statistics share what is estimated of a column, unless they need it in each group."""
        is_result = self.statistic.only_estimates_columns and column == self.statistic.column
        return column, self.statistic.by if is_result else None


class Statistics:
    """All of it follows from the settings and the columns' types. Raises InputError."""

    def __init__(
        self, named: Sequence[tuple[str, Statistic]], source: DataSource, privacy: PrivacySettings
    ) -> None:
        self._parts: list[_Part] = []
        self._kept: dict[str, Literal["number", "category"]] = {}
        # These columns can be used however another statistic reads them.
        self._as_text: dict[str, Literal["number", "category"]] = {}
        self._unknown: dict[tuple[str, str | None], UnknownColumn] = {}
        self._privacy = privacy
        weights = sum(statistic.weight for _, statistic in named)
        for number, (name, statistic) in enumerate(named):
            share = (privacy.statistics_share or USUAL_SHARE) * statistic.weight / weights
            # A plugin's file may move, and its queries must keep their names.
            title = f"statistics.{number} {name.rpartition(':')[2].partition('#')[0]}"
            part = _Part(number, name, statistic, Place(title, share, privacy, {}))
            try:
                self._parts.append(self._placed(part, source))
            except InputError as error:
                raise InputError(f"{part.setting}: {error}") from None

    @property
    def kept(self) -> Kept:
        """How the source must keep each column."""
        return self._as_text | self._kept

    def queries(self, facts: RunFacts) -> list[Query]:
        own = [query for part in self._parts for query in part.statistic.queries(part.place)]
        is_alone = not (facts.rounds or own) and len(self._unknown) == 1
        first = (c.queries(self._privacy, facts, is_alone=is_alone) for c in self._unknown.values())
        return [*itertools.chain(*first), *own]

    def _placed(self, part: _Part, source: DataSource) -> _Part:
        statistic, share = part.statistic, part.place.share
        _require_sums(statistic)
        reads = statistic.reads()
        if statistic.by in reads:
            raise InputError(f"by = {show(statistic.by)} is a column that it is of. Remove it.")
        reads = reads | ({statistic.by: "category"} if statistic.by else {})
        declared = {name: _domain_of(source, name, reading) for name, reading in reads.items()}
        for name, domain in declared.items():
            self._keep(name, domain, source)
        unknown = [name for name, domain in declared.items() if not domain.is_known]
        given = share * (1.0 if statistic.only_estimates_columns else _SHARE_FOR_COLUMNS)
        for name in unknown:
            key, own = part.key_of(name), given / len(unknown)
            so_far = self._unknown[key].share if key in self._unknown else 0.0
            self._unknown[key] = UnknownColumn(name, declared[name], so_far + own, key[1])
        place = part.place._replace(share=share - given * bool(unknown), declared=declared)
        statistic.check(place)
        return replace(part, place=place)

    def _keep(self, name: str, domain: Domain, source: DataSource) -> None:
        read_as = _kind_of(source, name) if domain.kind == "text" else domain.kind
        kind: Literal["number", "category"] = "category" if read_as == "category" else "number"
        if domain.kind == "text":
            self._as_text[name] = kind
        elif self._kept.setdefault(name, kind) != kind:
            raise InputError(
                f"It reads {show(name)} as a {kind}, and another statistic does not. Set "
                f"{setting_of(name, 'type')}, and use it in that one way."
            )

    def require_enough_units(self, plan: PrivacyPlan) -> None:
        """Raises InputError, from public counts alone, where the noise would leave nothing."""
        units, unit = plan.facts.units or 0, plan.guarantee.unit
        needs = [
            (f"Estimating the column {show(name)}", column.least_units(plan))
            for (name, _), column in self._unknown.items()
        ]
        for part in self._parts:
            by, declared = part.statistic.by, part.place.declared
            groups = len(declared[by].categories or ()) or 1 if by else 1
            if all(one.is_known for one in declared.values()):
                _require_room(part, declared)
            for query in part.statistic.queries(part.place):
                own = plan.queries[query.name]
                noise = own.noise_std_on_sum if query.is_sum else own.noise_multiplier
                what = f"{part.setting}{f', in {groups:,} groups,' * (groups > 1)}"
                needs.append((what, groups * part.statistic.least_units(noise) if noise else 0))
        what, least = max(needs, key=lambda need: need[1], default=("", 0))
        if units < least:
            remedies = ["Raise privacy.epsilon", "ask for fewer statistics or groups"]
            remedies += ["raise privacy.statistics_share"] * bool(plan.facts.rounds)
            remedies += ["declare the columns under [data.columns]"] * bool(self._unknown)
            raise InputError(
                f"There are too few rows for the budget. {what} needs about {least:,.0f} {unit}s, "
                f"or the noise would swamp it, and the data has {units:,}. {', '.join(remedies)}, "
                f"or use more {unit}s."
            )

    def domains(self, ask: Ask) -> list[Domains]:
        """Returns each statistic's. One stays unknown if its answer was lost."""
        found = {key: column.estimate(ask) for key, column in self._unknown.items()}
        return [
            {
                name: one if one.is_known else found[part.key_of(name)]
                for name, one in part.place.declared.items()
            }
            for part in self._parts
        ]

    def results(self, ask: Ask) -> list[dict[str, Any]]:
        """Returns the summary's `statistics`. They follow from the noisy answers alone."""
        parts = zip(self._parts, self.domains(ask), strict=True)
        return [entry for part, domains in parts for entry in self._entries(part, ask, domains)]

    def _entries(self, part: _Part, ask: Ask, domains: Domains) -> Iterator[dict[str, Any]]:
        statistic = part.statistic
        unknown = [name for name, one in part.place.declared.items() if not one.is_known]
        common = {
            "name": part.name,
            "column": statistic.column,
            "group": None,
            "value": None,
            "interval": None,
            "number": part.number,
            "by": statistic.by,
            "unit": self._privacy.unit if self._privacy.mode != "none" else "record",
            "bounds": {name: _bounds(one) for name, one in domains.items() if one.bounds},
            "estimated": unknown,
        }
        if not all(one.is_known for one in domains.values()):
            yield common | {"note": _LOST}
        elif not (groups := statistic.groups(domains)):
            yield common | {"note": f"no value of {statistic.by} is frequent enough to be a group"}
        elif (estimates := statistic.estimates(ask, part.place, domains)) is None:
            yield common | {"note": _LOST}
        else:
            in_days = statistic.column in domains and domains[statistic.column].kind == "date"
            for group, estimate in zip(groups, estimates, strict=True):
                yield common | {"group": group} | described(estimate, in_days=in_days)


def described(estimate: Estimate, *, in_days: bool) -> dict[str, Any]:
    """Returns it as JSON. `in_days` says that the statistic's column holds dates."""
    figures = {**estimate.details, "value": estimate.value, "interval": estimate.interval}
    marks = {
        "labels": list(estimate.labels),
        "is_curve": estimate.is_curve,
        "is_of_column": estimate.is_of_column,
        "in_days": estimate.is_of_column and in_days,
    }
    plain = {key: np.asarray(value).tolist() for key, value in figures.items()}
    return plain | {key: value for key, value in marks.items() if value}


def _bounds(domain: Domain) -> list[Any]:
    return [day_text(end) if domain.kind == "date" else end for end in (domain.low, domain.high)]


def _require_sums(statistic: Statistic) -> None:
    kind = type(statistic)
    is_sum = issubclass(kind, SumStatistic) and kind.queries is SumStatistic.queries
    if not (is_sum or kind.__module__.startswith(f"{__package__}.")):
        raise InputError(
            "A plugin may not bring queries of its own, since their noise cannot be checked. "
            "Subclass fedpriv.plugins.SumStatistic, and define only size, vectors and estimate."
        )


def _require_room(part: _Part, domains: Domains) -> None:
    statistic = part.statistic
    each = statistic.size(domains) if isinstance(statistic, SumStatistic) else 1
    if statistic.column in domains:
        each = max(each, len(domains[statistic.column].names))
    if (numbers := each * len(statistic.groups(domains))) > _MOST_NUMBERS:
        raise InputError(
            f"{part.setting} has {numbers:,} numbers, and the limit is {_MOST_NUMBERS:,}. Use "
            "fewer bins or groups."
        )


def _kind_of(source: DataSource, name: str) -> Kind:
    """Returns the declared type, or else the one that the cells show. Types count as public."""
    if not isinstance(source, HasColumns):
        return "category"
    stated = source.column(name).type
    return stated if stated and stated != "ignore" else source.kind_of_column(name) or "category"


def _domain_of(source: DataSource, name: str, reading: Reading) -> Domain:
    column = source.column(name) if isinstance(source, HasColumns) else Column()
    if reading == "text":
        return Domain(kind="text", declared=column)
    is_stated = column.type not in (None, "ignore")
    kind = _kind_of(source, name) if is_stated or reading != "category" else "category"
    if reading != "any" and (kind == "category") != (reading == "category"):
        if is_stated:
            raise InputError(
                f"It needs a column of {'numbers' if reading == 'number' else 'categories'}, and "
                f"{setting_of(name)} has the type {show(kind)}. Change that, or choose another."
            )
        # Reading its cells then names the first one that is no number.
        kind = "number"
    names = tuple(spelled(as_cell(value)) for value in column.categories or ())
    return Domain(
        kind=kind,
        bounds=column.limits() if column.bounds and kind != "category" else None,
        categories=names if names and kind == "category" else None,
        declared=column,
    )
