"""The plugin under test, and the small experiments that have a place for it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fedpriv.contract.small_data import settings_to_try, small_experiment
from fedpriv.data.population import Population
from fedpriv.errors import InputError
from fedpriv.experiment import sections
from fedpriv.experiment.matching import strategy_with
from fedpriv.experiment.overrides import apply_overrides
from fedpriv.experiment.schema import Experiment, load_experiment
from fedpriv.randomness import Randomness
from fedpriv.runs.preparation import prepare_site
from fedpriv.settings.places import place_of
from fedpriv.settings.validation import validate

# The share of seeds for which one statistical clause would reject a correct plugin.
FALSE_ALARM = 1e-6

NOISE = {"privacy.noise_multiplier": 0.5, "privacy.clip_norm": 1.0}
CENTRAL, LOCAL = NOISE | {"privacy.mode": "central"}, NOISE | {"privacy.mode": "local"}

_COHORT = 8
_SECTIONS = {kind: section for section, kind in sections.PLUGIN_KINDS.items()}
# Where to point when no line has raised.
_MAIN_METHODS = {
    "strategy": ("step", "combine", "aggregate_train", "play_round"),
    "rule": ("aggregate",),
    "randomizer": ("add_noise", "unit_noise"),
    "server_noise": ("weights",),
    "encoder": ("encode",),
    "sampler": ("draw",),
    "model": ("build",),
    "dataset": ("load",),
    "poisoner": ("forge", "labels"),
    "attack": ("guess", "score"),
}
KINDS = tuple(_MAIN_METHODS)


class BreachError(Exception):
    """The plugin breaks a clause. `members` name the code to point at, best first."""

    def __init__(self, message: str, *members: str, owner: type | None = None) -> None:
        super().__init__(message)
        self.members, self.owner = members, owner


class NotForItError(Exception):
    """A clause has nothing to test in this plugin. The message says why."""


def require(holds: Any, message: str, *members: str) -> None:
    if not holds:
        raise BreachError(message, *members)


@dataclass
class Candidate:
    kind: str
    cls: Any
    options: dict[str, Any]
    # Of the class and its client half. A traceback's last line in their packages is to blame.
    modules: set[str] = field(default_factory=set)

    def make(self) -> Any:
        """Returns a new instance, which can remember nothing of an earlier one."""
        return validate(self.cls, self.options)

    def place(self, breach: BreachError) -> str:
        return place_of(breach.owner or self.cls, *breach.members, *_MAIN_METHODS[self.kind])

    def experiment(self, changes: Mapping[str, Any]) -> Experiment:
        """Raises InputError if the plugin, or fedpriv, refuses the changes."""
        return load_experiment(self.content, changes, usual_randomness="seeded")

    @cached_property
    def content(self) -> dict[str, Any]:
        """The first small experiment that the plugin accepts."""
        return next(self.contents())

    def contents(self) -> Iterator[dict[str, Any]]:
        refusals, settings = [], settings_to_try()
        for setting in settings:
            content = self._placed_in(apply_overrides(small_experiment(), setting))
            try:
                experiment = load_experiment(content, usual_randomness="seeded")
                self.modules.add(experiment.client_half.__module__)
                prepare_site(experiment)
            except InputError as refusal:
                refusals.append(refusal)
            else:
                yield content
        if len(refusals) == len(settings):
            raise refusals[0]

    def _placed_in(self, content: dict[str, Any]) -> dict[str, Any]:
        kind, table = self.kind, {"name": self.cls, **self.options}
        if kind == "attack":
            return content | {"attacks": [table]}
        if kind == "dataset":
            # A few clients a round are enough, however many it has.
            clients = Population(self.make(), Randomness(0)).clients
            sampling = {"rate": min(_COHORT / clients, 1.0)}
            return content | {
                "data": table,
                "model": {},
                "sampling": sampling,
                "evaluation": {"every": 0},
            }
        if kind in _SECTIONS:
            return content | {_SECTIONS[kind]: table}
        named = {kind: self.cls, f"{kind}_options": self.options}
        if kind == "rule":
            return content | {"strategy": {"malicious": 1, **named}}
        if getattr(self.cls, "law", None) == "gumbel":
            content = content | {"strategy": {"name": strategy_with(lambda t: t.picks_one)}}
        return apply_overrides(content | {"privacy": content["privacy"] | named}, CENTRAL)


Clause = Callable[[Candidate], None]
