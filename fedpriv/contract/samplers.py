"""The clauses for samplers. A `scheme` lowers the run's epsilon, so the draws must follow it."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from fedpriv.contract.candidate import FALSE_ALARM, Candidate, NotForItError, require
from fedpriv.errors import InputError
from fedpriv.privacy.events import Scheme
from fedpriv.randomness import Randomness, Stream

# For each population, the number of cohorts that are drawn.
_DRAWS = {30: 10_000, 301: 1_000}
_NO_SCHEME = "Draw as the scheme says, or set scheme = None, which earns no credit for sampling."


def cohorts(candidate: Candidate) -> None:
    sampler = candidate.make()
    require(
        sampler.scheme in (*get_args(Scheme), None),
        f'scheme = {sampler.scheme!r} is not "all", "poisson", "fixed" or None.',
        "scheme",
    )
    for population, rate in _populations(candidate):
        require(
            0 < rate <= 1 and (rate == 1 or sampler.scheme != "all"),
            f'inclusion_rate is {rate}. It must be above 0 and at most 1, and 1 under "all".',
            "inclusion_rate",
        )
        for round in range(20):
            cohort = sampler.draw(population, _stream(round))
            require(
                isinstance(cohort, list)
                and all(type(client) is int and 0 <= client < population for client in cohort)
                and cohort == sorted(set(cohort)),
                f"draw must return a list of distinct Python ints below {population}, ascending.",
            )
            require(
                cohort == candidate.make().draw(population, _stream(round)),
                "The same stream gives another cohort. Draw from `stream` alone and keep nothing "
                "between rounds: a claim needs cohorts that are secret and independent.",
            )


def declared_scheme(candidate: Candidate) -> None:
    """Tests each client's rate, each pair's rate and the cohort's size against the scheme's."""
    sampler = candidate.make()
    if sampler.scheme is None:
        raise NotForItError("it declares none, and earns no credit for sampling")
    for population, rate in _populations(candidate):
        draws = _DRAWS[population]
        taken = np.zeros((draws, population), dtype=np.float32)
        for round, row in enumerate(taken):
            row[sampler.draw(population, _stream(round))] = 1
        sizes, together = taken.sum(axis=1).astype(int), taken.T @ taken
        if sampler.scheme == "poisson":
            pair_rate = rate**2
            size_rates = stats.binom.pmf(np.arange(population + 1), population, rate)
        else:
            pair_rate = max(rate * (rate * population - 1) / (population - 1), 0)
            size_rates = np.isclose(np.arange(population + 1), rate * population) * 1.0
        expectations = {
            "some client is drawn": (np.diag(together), rate),
            "some two clients are drawn together": (
                together[np.triu_indices(population, 1)],
                pair_rate,
            ),
            "some size of cohort occurs": (
                np.bincount(sizes, minlength=population + 1),
                size_rates,
            ),
        }
        for words, (counts, rates) in expectations.items():
            _require_binomial(sampler.scheme, words, counts, draws, rates, len(expectations))


def _require_binomial(
    scheme: str, words: str, counts: NDArray[Any], draws: int, rates: Any, tests: int
) -> None:
    rates = np.broadcast_to(rates, counts.shape)
    tails = np.minimum(
        stats.binom.cdf(counts, draws, rates), stats.binom.sf(counts - 1, draws, rates)
    )
    worst = int(tails.argmin())
    require(
        tails[worst] > FALSE_ALARM / (2 * tests * len(_DRAWS) * counts.size),
        f'In {draws:,} rounds {words} {counts[worst]:,.0f} times, where scheme = "{scheme}" at '
        f"this inclusion_rate gives about {draws * rates[worst]:,.0f}. The run's epsilon would "
        f"rest on an analysis that does not apply. {_NO_SCHEME}",
    )


def _populations(candidate: Candidate) -> Iterator[tuple[int, float]]:
    rates = {}
    for population in _DRAWS:
        with suppress(InputError):
            rates[population] = candidate.make().inclusion_rate(population)
    require(rates, f"It refuses {max(_DRAWS)} clients. Give it options that suit so few.")
    yield from rates.items()


def _stream(round: int) -> Stream:
    return Randomness(0).public("cohort", round=round)
