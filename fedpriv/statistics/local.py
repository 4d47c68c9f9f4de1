"""Statistics for which each client sends one randomized bit or symbol, and trusts nobody."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator
from scipy import special

from fedpriv.arrays import Doubles, Indices
from fedpriv.data.dataset import Dataset
from fedpriv.errors import InputError
from fedpriv.privacy.events import NoiseLaw
from fedpriv.settings.base import show
from fedpriv.statistics.interface import (
    Domain,
    Domains,
    Estimate,
    Place,
    Reading,
    Statistic,
    domains_in,
    said_of,
    usable_rows,
)
from fedpriv.statistics.query import CONFIDENCE, Ask, Asked, Noise, NoisySum, Query, ReportQuery

ReportsOf = Callable[[Mapping[int, Asked]], dict[int, Any]]
Chances = Annotated[
    dict[str, Annotated[float, Field(ge=0, le=1)]], Field(min_length=2, max_length=200)
]

CHAINS = 20
# The confidence sequence is asymptotic. It is tuned to this many reports, and holds from there on.
LEAST_REPORTS = 5000
_DECAY = 0.6
# The first step, as a share of the width between the bounds.
_FIRST_STEP = 1 / 8
# Past this e^epsilon no longer matters, and would overflow.
_LARGEST_EPSILON = 50.0


def randomized(symbol: int, symbols: int, noise: Noise) -> int:
    """Randomized response: the true symbol is e^epsilon times as likely as each other one."""
    is_random = noise.stream.uniform(1)[0] <= symbols / (_excess(noise.multiplier) + symbols)
    return noise.stream.below(symbols) if is_random else symbol


def _excess(multiplier: float) -> float:
    """Returns e^epsilon - 1."""
    return math.expm1(1 / max(multiplier, 1 / _LARGEST_EPSILON))


def _is_symbol(report: Any, symbols: int) -> bool:
    return type(report) is int and 0 <= report < symbols


@dataclass(frozen=True, kw_only=True)
class OneAnswer(ReportQuery):
    """Each client sends one symbol, by randomized response."""

    declared: Domains = field(compare=False)
    law: NoiseLaw = "pure"

    @abstractmethod
    def canaries(self, multiplier: float) -> tuple[dict[str, Any], Asked, int]:
        """Returns for an audit two rows' columns, a question, and the second's true answer."""


class _Local(Statistic):
    def check(self, place: Place) -> None:
        if (place.privacy.mode, place.privacy.unit) != ("local", "client"):
            raise InputError(
                "It takes one randomized answer from each client, and shows the server who "
                'answered. Set privacy.mode = "local" and privacy.unit = "client", or use '
                '"quantiles" or "histogram".'
            )
        if self.by:
            raise InputError(
                f"by = {show(self.by)} would need each client's group beside its one answer. "
                'Remove it, or use "quantiles" or "histogram".'
            )


class LocalQuantile(_Local):
    """One quantile, from one randomized bit of each of 5,000 or more clients. It is asymptotic."""

    level: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The share of the clients whose mean lies below it."""

    def least_units(self, noise_std: float) -> float:
        """With fewer, the interval would hold over half of the clients' values."""
        return max(LEAST_REPORTS, (6 + 12 / _excess(noise_std)) ** 2)

    def queries(self, place: Place) -> list[Query]:
        return [_Bits(name=place.name, share=place.share, of=self, declared=place.declared)]

    def estimates(self, ask: Ask, place: Place, domains: Domains) -> list[Estimate] | None:
        if (found := ask(place.name, **said_of(domains, place.declared))) is None:
            return None
        domain, value, margin = domains[self.column], found["value"], found["margin"]
        interval = max(value - margin, domain.low), min(value + margin, domain.high)
        details = {"level": self.level, "asymptotic": True}
        return [Estimate(value, interval, is_of_column=True, details=details)]


def chain_means(
    bits_at: Callable[[Doubles], Doubles],
    start: Doubles,
    *,
    level: float,
    truth: float,
    domain: Domain,
) -> Iterator[Doubles]:
    """Yields each chain's running mean after each step of SGD on the quantile's loss.

    `bits_at` returns a randomized [value <= x] for each chain's x, or NaN for no answer. A bit is
    the true one with the chance `truth`, and otherwise a fair coin.
    """
    places, total, step = start, np.zeros_like(start), 0
    while True:
        step += 1
        slopes = np.nan_to_num((bits_at(places) - (1 - truth) / 2) / truth - level)
        rate = _FIRST_STEP * (domain.high - domain.low) * step**-_DECAY
        places = (places - rate * slopes).clip(domain.low, domain.high)
        total = total + places
        yield total / step


def anytime_margin(means: Doubles, steps: int) -> Doubles:
    """Returns the half-width of a confidence sequence, from the chains along the last axis."""
    alpha, reports = 1 - CONFIDENCE, steps * means.shape[-1]
    tuning = (-2 * math.log(alpha) + math.log(1 - 2 * math.log(alpha))) / LEAST_REPORTS
    mixed = reports * tuning + 1
    factor = 2 * mixed / (reports**2 * tuning) * math.log(math.sqrt(mixed) / alpha)
    return np.sqrt(steps * means.var(axis=-1, ddof=1) * factor)


@dataclass(frozen=True, kw_only=True)
class _Bits(OneAnswer):
    of: LocalQuantile = field(compare=False)

    def canaries(self, multiplier: float) -> tuple[dict[str, Any], Asked, int]:
        low, high = self.declared[column := self.of.column].bounds or (0.0, 1.0)
        asked = {"estimated": {column: (low, high)}, "at": (low + high) / 2}
        return {column: np.array([high, low])}, asked, 1

    def report(self, data: Dataset, units: list[Indices], asked: Asked, noise: Noise) -> int:
        (rows,), domains, at = units, domains_in(asked, self.declared), float(asked["at"])
        values = usable_rows(data, rows, domains)[1][self.of.column]
        # A client without a value says "below" as often as leaves the quantile where it is.
        is_below = noise.stream.uniform(1)[0] <= self.of.level
        if len(values):
            domain = domains[self.of.column]
            is_below = values.clip(domain.low, domain.high).mean() <= at
        return randomized(int(is_below), 2, noise)

    def collect(self, reports_of: ReportsOf, clients: int, asked: Asked, noise: Noise) -> Any:
        domain, steps = domains_in(asked, self.declared)[self.of.column], clients // CHAINS
        # The clients' own order may follow their values.
        turns = iter(noise.stream.permutation(clients)[: steps * CHAINS].reshape(steps, CHAINS))

        def bits_at(places: Doubles) -> Doubles:
            each = dict(zip(next(turns).tolist(), places.tolist(), strict=True))
            reports = reports_of({client: {**asked, "at": at} for client, at in each.items()})
            return np.array([r if _is_symbol(r := reports.get(c), 2) else np.nan for c in each])

        start, excess = np.full(CHAINS, domain.unscaled(0)), _excess(noise.multiplier)
        chains = chain_means(
            bits_at, start, level=self.of.level, truth=excess / (excess + 2), domain=domain
        )
        *_, means = (next(chains) for _ in range(steps))
        return {"value": float(means.mean()), "margin": float(anytime_margin(means, steps))}


class LocalTest(_Local):
    """The log-likelihood ratio of two stated distributions, from one symbol of each client.

    The categories are sorted by their likelihood ratio and cut into the blocks that keep the most
    KL divergence. A client sends the block of one of its rows, by randomized response.
    """

    null: Chances
    """Each category's chance under the null hypothesis, as in `{ a = 0.7, b = 0.3 }`."""
    alternative: Chances
    """The same under the alternative. A positive result favours it."""

    @model_validator(mode="after")
    def _are_distributions(self) -> Self:
        sums = (sum(chances.values()) for chances in (self.null, self.alternative))
        if self.null.keys() != self.alternative.keys() or any(abs(s - 1) > 1e-6 for s in sums):
            raise ValueError(
                "A local-test's null and alternative must have the same categories, with chances "
                "that add up to 1. Correct them."
            )
        if self.null == self.alternative:
            raise ValueError("A local-test's null and alternative are equal. Change one.")
        return self

    @property
    def chances(self) -> Doubles:
        """[2, categories]: those of the null, and of the alternative."""
        return np.array(
            [[side[name] for name in self.null] for side in (self.null, self.alternative)]
        )

    def blocks(self, multiplier: float) -> list[int]:
        """Returns each category's block. Every party finds them by itself."""
        return _blocks_for(*map(tuple, self.chances.tolist()), multiplier)

    def reads(self) -> dict[str, Reading]:
        return {self.column: "text"}

    def check(self, place: Place) -> None:
        super().check(place)
        column = place.declared[self.column].declared
        keys, known = list(map(column.key_of, self.null)), column.categories or list(self.null)
        if len(set(keys)) < len(keys) or set(keys) - set(map(column.key_of, known)):
            raise InputError(
                f"null = {show(self.null)} names a category twice, or one that "
                f"{show(self.column)} lacks. Name each of its categories once."
            )

    def least_units(self, noise_std: float) -> float:
        """With fewer, even the expected ratio would not reject the null at 5%."""
        divergence = best_blocks(self.chances, _excess(noise_std))[1]
        return -math.log(1 - CONFIDENCE) / max(divergence, 1e-15)

    def queries(self, place: Place) -> list[Query]:
        return [_Symbols(name=place.name, share=place.share, of=self, declared=place.declared)]

    def estimates(self, ask: Ask, place: Place, domains: Domains) -> list[Estimate] | None:
        if (found := ask(place.name)) is None:
            return None
        counts, blocks = np.array(found["counts"]), self.blocks(found["multiplier"])
        excess, eye = _excess(found["multiplier"]), np.eye(len(counts))
        sent = (1 + excess * eye) / (excess + len(counts))
        null, alternative = self.chances @ sent[blocks]
        ratios = np.log(alternative / null)
        # The noise's variance depends on the clients' true blocks, which are estimated.
        variances = sent @ ratios**2 - (sent @ ratios) ** 2
        variance = np.clip(
            np.linalg.solve(sent, counts) @ variances,
            *(counts.sum() * np.array([variances.min(), variances.max()])),
        )
        value = float(counts @ ratios)
        margin = NoisySum(counts, math.sqrt(max(variance, 0))).margin
        details = {
            # Markov's inequality: under the null, the ratio of likelihoods has a mean of 1.
            "p_value": math.exp(-max(value, 0)),
            "favours": "alternative" if value > 0 else "null",
        }
        return [Estimate(value, (value - margin, value + margin), details=details)]


@lru_cache
def _blocks_for(
    null: tuple[float, ...], alternative: tuple[float, ...], multiplier: float
) -> list[int]:
    return best_blocks(np.array([null, alternative]), _excess(multiplier))[0].tolist()


def best_blocks(chances: Doubles, excess: float) -> tuple[Indices, float]:
    """Returns each category's block, and the KL divergence of the null's reports from the other's.

    It is Sort-Partition-Randomize. `excess` is e^epsilon - 1.
    """
    order, count = np.argsort(np.arctan2(*chances), kind="stable"), chances.shape[1]
    ends = np.pad(chances[:, order].cumsum(axis=1), ((0, 0), (1, 0)))
    # [from, to]: the two weights of a block.
    null, other = 1 + excess * (ends[:, None] - ends[:, :, None]).clip(0)
    scores = np.where(np.tri(count + 1, dtype=bool), -np.inf, special.rel_entr(null, other))
    best, starts, divergences = np.where(np.arange(count + 1), -np.inf, 0.0), [], []
    for blocks in range(1, count + 1):
        totals = best[:, None] + scores
        best = totals.max(axis=0)
        starts.append(totals.argmax(axis=0))
        divergences.append(best[-1] / (excess + blocks))
    found, end = np.empty(count, dtype=np.int64), count
    for block in reversed(range(int(np.argmax(divergences)) + 1)):
        found[order[starts[block][end] : end]], end = block, starts[block][end]
    return found, float(max(divergences))


@dataclass(frozen=True, kw_only=True)
class _Symbols(OneAnswer):
    of: LocalTest = field(compare=False)

    def canaries(self, multiplier: float) -> tuple[dict[str, Any], Asked, int]:
        blocks = self.of.blocks(multiplier)
        ends = np.array(list(self.of.null))[[np.argmin(blocks), np.argmax(blocks)]]
        return {self.of.column: ends}, {}, max(blocks)

    def report(self, data: Dataset, units: list[Indices], asked: Asked, noise: Noise) -> int:
        (rows,), column, blocks = units, self.of.column, self.of.blocks(noise.multiplier)
        own = usable_rows(data, rows, self.declared)[1][column]
        own = replace(self.declared[column], categories=tuple(self.of.null)).numbers_of(own)
        # A client without a value draws one from the null, so the p-value stays true.
        below = self.of.chances[0].cumsum()[:-1]
        symbol = int(np.searchsorted(below, noise.stream.uniform(1)[0]))
        if len(own := own[own >= 0]):
            symbol = own[noise.stream.below(len(own))]
        return randomized(blocks[symbol], max(blocks) + 1, noise)

    def collect(self, reports_of: ReportsOf, clients: int, asked: Asked, noise: Noise) -> Any:
        symbols = max(self.of.blocks(noise.multiplier)) + 1
        reports = reports_of(dict.fromkeys(range(clients), asked)).values()
        counts = np.bincount(
            [one for one in reports if _is_symbol(one, symbols)], minlength=symbols
        )
        return {"counts": counts.tolist(), "multiplier": noise.multiplier}
