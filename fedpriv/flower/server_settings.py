"""The tables of a PrivateStrategy, and what a server cannot do for clients that are not ours."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from fedpriv.engine import wire
from fedpriv.engine.strategy import Strategy
from fedpriv.errors import InputError
from fedpriv.experiment.checking import Named, read_fixed, read_named, read_table
from fedpriv.experiment.parts import expand_bare_classes, name_classes
from fedpriv.experiment.protocols import servers_protocol
from fedpriv.experiment.sections import DEFAULT_STRATEGY
from fedpriv.experiment.tables import TopSettings
from fedpriv.guard.admission import Rulebook, admit
from fedpriv.guard.settings import GuardSettings
from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.privacy.planning import plan_privacy
from fedpriv.privacy.randomizer import Randomizer
from fedpriv.privacy.samplers import Sampler
from fedpriv.privacy.settings import PrivacySettings
from fedpriv.randomness import Randomness
from fedpriv.settings import plugins
from fedpriv.settings.validation import plain, validate

_USE_THE_MOD = (
    'For noise on the clients, give them fedpriv.flower.LocalDpMod and set privacy.mode to "none"; '
    "the guarantee is then the mod's."
)


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    strategy: Named[Strategy]
    sampling: Named[Sampler]
    privacy: PrivacySettings
    guard: GuardSettings
    randomizer: Randomizer
    randomness: Randomness

    def plan(self, nodes: int, rounds: int) -> PrivacyPlan:
        strategy, sampler, noise = self.strategy.plugin, self.sampling.plugin, self.randomizer
        rounds = validate(TopSettings, plain({"rounds": rounds})).rounds
        protocol = servers_protocol(strategy, sampler, noise, clients=nodes, rounds=rounds)
        # Nothing tells the server whether a ClientApp uses its Context's state.
        protocol = replace(protocol, clients_keep_state=True)
        strategy.check(protocol)
        return plan_privacy(self.privacy, protocol)

    def rulebook(self, plan: PrivacyPlan) -> Rulebook:
        target, declared = self.privacy.epsilon, self.strategy.plugin.guard_metrics
        return admit(self.guard, plan, self.sampling.plugin, target=target, declared=declared)

    def content(self, plan: PrivacyPlan) -> dict[str, Any]:
        return {
            "rounds": plan.protocol.rounds,
            "nodes": plan.protocol.population,
            "strategy": self.strategy.table(),
            "sampling": self.sampling.table(),
            "privacy": plan.resolve(self.privacy).table(),
        }


def read_server_settings(
    strategy: Any,
    privacy: Mapping[str, Any],
    sampling: Mapping[str, Any] | None,
    guard: Mapping[str, Any] | None,
    seed: int | None,
) -> ServerSettings:
    if not isinstance(strategy, str | type | Mapping):
        raise InputError(
            f"strategy is a {type(strategy).__name__} object. Give its class or its name, with the "
            'options beside it, as in {"name": NAME, OPTION: VALUE}.'
        )
    named = {"name": strategy} if isinstance(strategy, str) else strategy
    content = plain({"strategy": named, "privacy": privacy, "sampling": sampling, "guard": guard})
    expand_bare_classes(content)
    name_classes(content)
    table, randomness = read_table("privacy", content), "secure" if seed is None else "seeded"
    if table.setdefault("randomness", randomness) != randomness:
        raise InputError(
            "privacy.randomness follows from seed here: secure without one, and seeded with one. "
            "Remove it."
        )
    chosen = read_fixed(PrivacySettings, "privacy", content)
    options = chosen.randomizer_options
    settings = ServerSettings(
        strategy=read_named("strategy", read_table("strategy", content)),
        sampling=read_named("sampling", read_table("sampling", content)),
        privacy=chosen,
        guard=read_fixed(GuardSettings, "guard", content),
        randomizer=plugins.build(
            "randomizer", chosen.randomizer, options, key="privacy.randomizer"
        ),
        randomness=Randomness(validate(TopSettings, plain({"seed": seed})).seed, seed is None),
    )
    _refuse_what_needs_our_clients(settings)
    return settings


def _refuse_what_needs_our_clients(settings: ServerSettings) -> None:
    privacy, name, strategy = settings.privacy, settings.strategy.name, settings.strategy.plugin
    traits = strategy.traits()
    has_own_protocol = strategy.phases != (wire.DEFAULT_PHASE,) or traits.opening or traits.rows
    if strategy.client_half() != Strategy.client or has_own_protocol:
        raise InputError(
            f'strategy.name = "{name}" needs client code of its own, and a stock ClientApp only '
            "trains the weights. Run it with `fedpriv run` or `fedpriv deploy`, or use "
            f'"{DEFAULT_STRATEGY}", which takes any robust rule.'
        )
    if privacy.mode == "central" and strategy.reads_each_update():
        raise InputError(
            f'strategy.name = "{name}" reads each update with these options, so noise on the mean '
            f"would not hide a client. {_USE_THE_MOD}"
        )
    for setting, applies in (
        (f'privacy.mode = "{privacy.mode}"', privacy.mode not in ("none", "central")),
        (f'privacy.unit = "{privacy.unit}"', privacy.unit != "client"),
        ("privacy.secure_aggregation", privacy.sums_securely),
        ("privacy.encoder", privacy.encoder),
    ):
        if applies:
            raise InputError(
                f"{setting} is the clients' work, and the server cannot make a stock ClientApp do "
                f"it. {_USE_THE_MOD}"
            )
    if privacy.population:
        raise InputError(
            f"privacy.population = {privacy.population} has no use here, since num_nodes is the "
            "federation's public size. Remove it."
        )
    if settings.sampling.plugin.loses_updates:
        raise InputError(
            "sampling.dropout_rate and sampling.straggler_rate are simulated, and these nodes fail "
            "by themselves. Remove them."
        )
