"""Measures each attack on a run, beside its control and its sweeps, as entries of the summary."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from fedpriv.attacks.findings import ABOVE_CEILING, NOT_APPLICABLE, Finding
from fedpriv.attacks.interface import (
    Attack,
    GameAttack,
    MessageAttack,
    ModelAttack,
    NotApplicableError,
)
from fedpriv.attacks.views import OBSERVERS, Watch
from fedpriv.errors import InputError
from fedpriv.experiment.checking import Named
from fedpriv.experiment.schema import Experiment
from fedpriv.lab import variants
from fedpriv.lab.game_trial import try_in_games
from fedpriv.lab.message_trial import reads_the_run, try_on_messages
from fedpriv.lab.model_trial import try_on_model
from fedpriv.lab.subject import Subject

Entry = dict[str, Any]

_POINT_KEYS = ("value", "interval", "ceiling", "verdict", "bounds")


def watches_of(attacks: Iterable[Named[Attack]]) -> list[Watch]:
    """Returns what must be recorded of the run itself."""
    plugins = (named.plugin for named in attacks)
    return [a.watch() for a in plugins if isinstance(a, MessageAttack) and reads_the_run(a)]


def whole_federations(experiment: Experiment) -> int:
    """Returns about how many federations the attacks will train to the end."""
    plugins = [named.plugin for named in experiment.attacks]
    return sum(
        (1 + attack.reference_runs()) * (2 + len(attack.noise_sweep or ())) - 1
        for attack in plugins
        if isinstance(attack, ModelAttack)
    )


def check_attacks(experiment: Experiment) -> None:
    """Raises InputError for an attack that asks for what this experiment cannot give."""
    for named in experiment.attacks:
        attack = named.plugin
        if not isinstance(attack, ModelAttack | MessageAttack | GameAttack):
            raise InputError(
                f'attacks.name = "{named.name}" is no ModelAttack, MessageAttack or GameAttack. '
                "Make its class a subclass of one of them."
            )
        if isinstance(attack, MessageAttack) and attack.first_round > experiment.top.rounds:
            raise InputError(
                f"attacks.first_round = {attack.first_round} is past the run's "
                f"{experiment.top.rounds} rounds. Lower it."
            )
        for multiplier in attack.noise_sweep or ():
            try:
                variants.with_noise(experiment, multiplier, OBSERVERS[attack.view_name()])
            except InputError as error:
                raise InputError(
                    f"attacks.noise_sweep has {multiplier}, which this experiment cannot run "
                    f"with. Remove it. The reason: {error}"
                ) from error


def alarms(entries: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    """Yields a sentence for each attack that did what a guarantee says no attack can."""
    for entry in entries:
        points = [entry, *entry.get("noise_sweep", ()), *entry.get("epsilon_sweep", ())]
        if any(point["verdict"] == ABOVE_CEILING for point in points):
            yield (
                f"The {entry['attack']} attack did better than the claimed guarantee allows, so "
                "the claim is false. Do not rely on it or release the model. Find the fault with "
                "fedpriv audit."
            )


def cautions(entries: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    for entry in entries:
        if entry.get("cut_short"):
            yield (
                f"The {entry['attack']} attack saw fewer messages than it asked for, because they "
                "reached evaluation.view_megabytes."
            )
        if (randomizer := entry.get("input_randomizer", {})).get("negative_example"):
            true = randomizer["true_epsilon"]
            yield (
                f"{randomizer['name']} is a negative example: at an advertised epsilon of "
                f"{randomizer['advertised_epsilon']:g}, its true one is "
                f"{'unbounded' if true is None else f'{true:,.0f}'}. Do not use it."
            )


class Laboratory:
    def __init__(self, run: Subject) -> None:
        self._run = run
        # Attacks share the copies, and with them what each copy has trained and recorded.
        self._undefended = cache(self._make_undefended)
        self._with_noise = cache(self._make_with_noise)

    def measure(self, attacks: Iterable[Named[Attack]]) -> Iterator[Entry]:
        for named in attacks:
            attack, view = named.plugin, named.plugin.view_name()
            self._run.watcher.stage_began(f"Attack: {named.name}", 1)
            entry = {
                "attack": named.name,
                "view": view,
                "observer": OBSERVERS[view],
                "active": attack.is_active(),
                "options": attack.table(),
                "description": attack.description(),
                **_outcome(attack, self._run),
            }
            self._run.watcher.round_ended({"round": 1})
            if entry["verdict"] != NOT_APPLICABLE:
                entry |= {"control": self._control(attack, entry), **self._sweeps(attack)}
            yield entry

    def _control(self, attack: Attack, entry: Entry) -> Entry:
        # Learning rates are tuned to the clip, so a model that is trained to the end keeps it.
        subject = self._undefended(OBSERVERS[attack.view_name()] == "public")
        bare = attack.undefended() if isinstance(attack, MessageAttack | GameAttack) else attack
        if subject is self._run and bare == attack:
            return {"is_the_run": True, "metric": entry["metric"], **_point(entry)}
        return _outcome(bare, subject)

    def _sweeps(self, attack: Attack) -> Entry:
        sweeps: Entry = {}
        for multiplier in sorted(attack.noise_sweep or ()):
            subject = self._with_noise(multiplier, OBSERVERS[attack.view_name()])
            outcome = _outcome(attack, subject)
            point: Entry = {"noise_multiplier": multiplier, "mode": subject.experiment.privacy.mode}
            point |= {"ceiling_from": outcome.get("ceiling_from"), **_point(outcome)}
            sweeps.setdefault("noise_sweep", []).append(point)
        for variant in attack.epsilon_variants() if isinstance(attack, GameAttack) else ():
            randomizer = variant.rules().randomizer
            point = {"epsilon": randomizer and randomizer.epsilon}
            sweeps.setdefault("epsilon_sweep", []).append(
                point | _point(_outcome(variant, self._run))
            )
        return sweeps

    def _make_undefended(self, keeps_clip: bool) -> Subject:
        bare = variants.undefended(self._run.experiment, keeps_clip=keeps_clip)
        return self._run.under(bare, "the control")

    def _make_with_noise(self, multiplier: float, observer: str) -> Subject:
        noisy = variants.with_noise(self._run.experiment, multiplier, observer)
        return self._run.under(noisy, f"noise {multiplier:g}")


def _outcome(attack: Attack, subject: Subject) -> Entry:
    ceiling, claim = subject.ceiling(attack.view_name(), attack.secret_unit())
    found: Finding
    try:
        if isinstance(attack, ModelAttack):
            found = try_on_model(attack, subject, ceiling)
        elif isinstance(attack, MessageAttack):
            found = try_on_messages(attack, subject, ceiling)
        else:
            assert isinstance(attack, GameAttack)
            found = try_in_games(attack, subject, ceiling)
            claim = None if attack.rules().randomizer else claim
    except NotApplicableError as reason:
        unseen = dict.fromkeys(("metric", "value", "baseline"))
        return unseen | {"verdict": NOT_APPLICABLE, "reason": str(reason)}
    return found.entry() | {"ceiling_from": claim}


def _point(entry: Entry) -> Entry:
    return {key: entry[key] for key in _POINT_KEYS if key in entry}
