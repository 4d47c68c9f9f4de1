"""A site's own policy, and its ledger of every run on its data."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from pydantic import BaseModel, ConfigDict, ValidationError

from fedpriv.deploy import layout
from fedpriv.deploy.agreement import Refusal, RefusedError
from fedpriv.deploy.party_settings import SiteSettings
from fedpriv.errors import InputError
from fedpriv.privacy.accountant import Accountant
from fedpriv.privacy.claims import privacy_curve
from fedpriv.privacy.events import Adjacency, DpEvent
from fedpriv.privacy.plan import PrivacyPlan

# The decimals to which a new policy rounds its figures
_DIGITS = 4
# Each run with test rows of its own doubles the cases to price. Earlier ones are charged for both.
_MOST_RUNS_APART = 4

Releases = list[tuple[DpEvent, int]]


class RunEntry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    title: str
    unit: str
    # The observers against whom `releases` hold
    holds_against: list[str]
    allows_add_remove: bool
    breach_probability: float
    rounds: list[int] = []
    # The name is that of the stored key.
    releases: Releases = []
    queries: list[str] = []
    # Queries about the run's test rows. Within the run a unit has these or `releases`, never both.
    apart: Releases = []

    def covers(self, policy: SiteSettings) -> bool:
        return (
            policy.protect_against in self.holds_against
            and policy.unit == self.unit
            and (policy.adjacency != "add-remove" or self.allows_add_remove)
        )

    def add(self, events: Counter[DpEvent], *, is_apart: bool = False) -> None:
        side = self.apart if is_apart else self.releases
        side[:] = (Counter(dict(side)) + events).items()

    @property
    def has_begun(self) -> bool:
        return bool(self.rounds or self.releases or self.queries or self.apart)


class SiteLedger(BaseModel):
    model_config = ConfigDict(extra="forbid")

    # Format 1 had no queries.
    format: Literal[1, 2] = 2
    runs: dict[str, RunEntry] = {}

    @classmethod
    def read(cls, path: Path) -> "SiteLedger":
        try:
            return cls.model_validate_json(path.read_bytes()) if path.exists() else cls()
        except (OSError, ValidationError):
            raise InputError(
                f"{path} cannot be read as a site's ledger. Restore it from a copy: a new one "
                "would forget what has been spent."
            ) from None

    def epsilon(self, policy: SiteSettings) -> float:
        """Prices all runs together. One that the policy's terms do not cover has no bound."""
        runs = [run for run in self.runs.values() if run.has_begun]
        if policy.adjacency is None or not all(run.covers(policy) for run in runs):
            return math.inf
        delta = (policy.delta or 0) - sum(run.breach_probability for run in runs)
        if delta < 0:
            return math.inf
        return max(_price(events, policy.adjacency, delta) for events in _cases(runs))


def _cases(runs: list[RunEntry]) -> set[tuple[tuple[DpEvent, int], ...]]:
    """Returns all that one unit may have been charged: one run's test row may train in the next."""
    sides = [[run.releases] for run in runs if not run.apart]
    for age, run in enumerate(run for run in reversed(runs) if run.apart):
        is_recent = age < _MOST_RUNS_APART
        sides.append([run.releases, run.apart] if is_recent else [run.releases + run.apart])
    cases = set()
    for chosen in itertools.product(*sides):
        events = Counter[DpEvent]()
        for event, count in itertools.chain(*chosen):
            events[event] += count
        cases.add(tuple(events.items()))
    return cases


@lru_cache(maxsize=2 << _MOST_RUNS_APART)
def _price(events: tuple[tuple[DpEvent, int], ...], adjacency: Adjacency, delta: float) -> float:
    """A round is checked before training and charged after it, and is priced once for both."""
    return Accountant(dict(events), adjacency).epsilon(delta)


def policy_for(plan: PrivacyPlan, target: float | None) -> dict[str, Any]:
    """Returns the keys of a `site.toml` that allows just this run."""
    guarantee, curve = plan.guarantee, privacy_curve(plan.guarantee, plan.forecast())
    epsilon = guarantee.epsilon_of(curve) if curve else math.inf
    if not math.isfinite(epsilon):
        return {"protect_against": "nobody"}
    return {
        "protect_against": "server" if guarantee.holds_against_server else "public",
        "max_epsilon": target or math.floor(epsilon * 10**_DIGITS + 1) / 10**_DIGITS,
        "delta": guarantee.delta,
        "unit": guarantee.unit,
        "adjacency": guarantee.adjacency,
        "min_noise_multiplier": math.floor(plan.noise_multiplier * 10**_DIGITS) / 10**_DIGITS,
    }


def _terms_of(plan: PrivacyPlan, title: str) -> RunEntry:
    """Returns a run's entry, with nothing spent."""
    guarantee, observers = plan.guarantee, []
    parts = [*plan.queries.values(), *([plan] if plan.facts.rounds else [])]
    if guarantee.is_charged and all(p.noise_multiplier + p.correlated_multiplier for p in parts):
        observers = ["public", "server"] if guarantee.holds_against_server else ["public"]
    return RunEntry(
        title=title,
        unit=guarantee.unit,
        holds_against=observers,
        allows_add_remove=guarantee.adjacency == "add-remove",
        breach_probability=guarantee.breach_probability,
    )


class SiteBudget:
    """Holds one run to the site's policy. It prices what the site's own code will do."""

    def __init__(
        self,
        policy: SiteSettings,
        path: Path,
        plan: PrivacyPlan,
        *,
        run_id: str,
        title: str,
        units: Callable[[], int],
    ) -> None:
        """`units` counts the records or persons that the site draws from, empty places too."""
        self._policy = policy
        self._path = path
        self._plan = plan
        self._run_id = run_id
        self._terms = _terms_of(plan, title)
        self._units = units
        SiteLedger.read(path)
        path.parent.mkdir(parents=True, exist_ok=True)

    def objection(self) -> str | None:
        """Returns why no round of this run is allowed, if none is."""
        policy, plan = self._policy, self._plan
        if not policy.has_budget:
            return None
        if not self._terms.covers(policy):
            return (
                f'The run, with privacy.mode = "{plan.guarantee.mode}", has no guarantee against '
                f"the {policy.protect_against} for a {policy.unit} under {policy.adjacency}, which "
                f"{layout.SITE_SETTINGS} demands."
            )
        if plan.noise_multiplier < policy.min_noise_multiplier:
            return (
                f"The run's noise multiplier is {plan.noise_multiplier:.6g}, and "
                f"{layout.SITE_SETTINGS} demands at least {policy.min_noise_multiplier:g}."
            )
        return None

    def join(self) -> None:
        """Where the server adds the noise, the whole run is charged on joining.

        Sampling hides a site also in the rounds that it sits out, and it never hears of those.
        """
        if objection := self.objection():
            raise RefusedError(Refusal.AGAINST_POLICY, objection)
        with self._entry() as run:
            if run.holds_against == ["public"] and not run.releases:
                whole = self._plan.forecast()
                run.add(whole.events + whole.uncapped)
                run.add(whole.apart, is_apart=True)

    def charge(self, round: int, *, only_check: bool = False) -> None:
        """Returns once the round is on the disk, or refuses it. A round is charged once."""
        units = self._units()
        with self._entry(keep=not only_check) as run:
            if round not in run.rounds:
                run.rounds.append(round)
                has_units = units or run.unit == "client"
                if "server" in run.holds_against and has_units:
                    run.add(Counter([self._plan.stages[min(round, 1)].event_for(units)]))

    def charge_query(self, name: str, *, only_check: bool = False) -> None:
        """Returns once the query is on the disk, or refuses it. A query is charged once."""
        plan = self._plan.queries[name]
        with self._entry(keep=not only_check) as run:
            if name not in run.queries:
                run.queries.append(name)
                if "server" in run.holds_against and plan.demand and (event := plan.query_event):
                    run.add(Counter([event]), is_apart=plan.demand.is_apart)

    def _at_its_end(self, ledger: SiteLedger) -> SiteLedger:
        """Returns the ledger with all that this run has been charged, and still plans to be."""
        plan, run, units = self._plan, ledger.runs[self._run_id], self._units()
        if "server" not in run.holds_against:
            return ledger
        whole = plan.forecast(rounds=0)
        turns = min(plan.facts.rounds, plan.guarantee.max_participations or plan.facts.rounds)
        if turns and (units or run.unit == "client"):
            whole.uncapped[plan.event_for(units)] += turns
        releases = whole.uncapped | Counter(dict(run.releases))
        apart = whole.apart | Counter(dict(run.apart))
        ended = run.model_copy(update={"releases": [*releases.items()], "apart": [*apart.items()]})
        return SiteLedger(runs=ledger.runs | {self._run_id: ended})

    @contextmanager
    def _entry(self, *, keep: bool = True) -> Iterator[RunEntry]:
        # Deployments that run at the same time may share one ledger.
        with FileLock(f"{self._path}.lock"):
            ledger, policy = SiteLedger.read(self._path), self._policy
            run = ledger.runs.setdefault(self._run_id, self._terms.model_copy(deep=True))
            before = run.model_copy(deep=True)
            yield run
            if run == before:
                return
            most = policy.max_epsilon
            # That figure is the same at every charge, so it is priced once.
            is_safe = not most or self._at_its_end(ledger).epsilon(policy) <= most
            if most and not is_safe and (epsilon := ledger.epsilon(policy)) > most:
                raise RefusedError(
                    Refusal.OVER_BUDGET,
                    f"All runs together would cost epsilon {epsilon:.6g}, and max_epsilon is "
                    f"{most:g}.",
                )
            if keep:
                ledger.format = 2
                layout.write_privately(self._path, ledger.model_dump_json(indent=2).encode())
