"""Measures each attack on a run, beside its control and its sweeps, as entries of the summary."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from fedpriv.arrays import Flags, Floats
from fedpriv.attacks.findings import (
    ABOVE_CEILING,
    NOT_APPLICABLE,
    Finding,
    Truth,
    allow_for_several,
)
from fedpriv.attacks.harness.game_trial import try_in_games
from fedpriv.attacks.harness.message_trial import try_on_messages
from fedpriv.attacks.harness.target_run import TargetRun, with_noise
from fedpriv.attacks.interface import (
    OBSERVERS,
    Attack,
    FinalModelView,
    GameAttack,
    MessageAttack,
    ModelAttack,
    NotApplicableError,
    Unit,
    Watch,
)
from fedpriv.data.partitions import Partition
from fedpriv.data.row_format import IGNORED, LABEL_WORDS
from fedpriv.errors import InputError
from fedpriv.experiment.schema import Experiment
from fedpriv.experiment.sections import Named
from fedpriv.privacy.accountant import Ceiling

Entry = dict[str, Any]

_POINT_KEYS = ("value", "interval", "ceiling", "verdict", "p_value", "bounds")
# A loss that was rounded to 0 would give infinite odds.
_LEAST_LOSS = 1e-8


def try_on_model(attack: ModelAttack, target_run: TargetRun, ceiling: Ceiling | None) -> Finding:
    if not target_run.experiment.has_one_classifier:
        raise NotApplicableError("The run has no one model that predicts labels for all clients.")
    if target_run.site.data.repeated_tests:
        raise NotApplicableError("The test rows repeat training rows, so they are no non-members.")
    candidates = _Candidates(target_run, attack.secret_unit())
    view = candidates.view(attack.reference_runs())
    return attack.score(attack.guess(view), Truth(is_member=candidates.is_member, ceiling=ceiling))


class _Candidates:
    """The members are the training rows or the clients, and the others are made of test rows."""

    def __init__(self, target_run: TargetRun, unit: Unit) -> None:
        self._target_run, self._unit, site = target_run, unit, target_run.site
        owners = np.arange(len(site.data.labels))
        if unit == "client":
            absent = target_run.experiment.population.absent_clients()
            if absent is None:
                raise NotApplicableError("The test rows make no clients like those that trained.")
            owners[:] = -1
            owners[site.partition.rows] = site.partition.owners
            owners[absent.rows] = len(site.partition) + absent.owners
        if site.data.label_kind == "tokens":
            # An empty text is trained on no more if it is a member.
            owners[(site.data.labels == IGNORED).all(axis=1)] = -1
        # No attack gets this stream, so none can undo the order.
        stream = site.randomness.public("candidates")
        self._rows = (order := stream.permutation(len(owners)))[owners[order] >= 0]
        _, first, places = np.unique(owners[self._rows], return_index=True, return_inverse=True)
        numbers = stream.permutation(len(first))
        self._candidate_of_record = numbers[places]
        self.is_member = np.empty(len(first), dtype=bool)
        self.is_member[numbers] = self._rows[first] < site.data.train_count

    def view(self, references: int) -> FinalModelView:
        target = self._logits(self._target_run.final_weights())
        halves = [self._half(number) for number in range(references)]
        trained = self._target_run.kept.references.setdefault(self._unit, [])
        trained += [self._reference(n, halves[n]) for n in range(len(trained), references)]
        logits = np.array(list(map(self._logits, trained[:references])), dtype=np.float32)
        inside = np.array(halves, dtype=bool).reshape(references, len(self.is_member))
        labels = self._target_run.site.data.labels[self._rows]
        return FinalModelView(
            logits=target,
            labels=labels if labels.ndim == 1 else np.zeros(len(labels), dtype=np.int64),
            candidate_of_record=self._candidate_of_record,
            reference_logits=logits.reshape(references, *target.shape),
            in_reference=inside[:, self._candidate_of_record],
        )

    def _half(self, number: int) -> Flags:
        """Opposite halves put each candidate into exactly half of the references."""
        stream = self._target_run.site.randomness.public(
            f"halves of {self._unit}s", round=number // 2
        )
        half = stream.permutation(len(self.is_member)) < len(self.is_member) // 2
        return ~half if number % 2 else half

    def _reference(self, number: int, chosen: Flags) -> Floats:
        target_run, used = self._target_run, chosen[self._candidate_of_record]
        randomness = target_run.site.randomness.detached(f"reference {number}")
        population, rows = target_run.experiment.population, self._rows[used]
        if self._unit == "record":
            partition = population.divide(rows, randomness)
        else:
            owners = np.unique(self._candidate_of_record[used], return_inverse=True)[1]
            partition = Partition.by_owner(rows, owners, population.clients)
        site = replace(target_run.site, partition=partition, randomness=randomness)
        return target_run.train(site, f"Reference model {number + 1} for {target_run.label}")

    def _logits(self, weights: Floats) -> Floats:
        site = self._target_run.site
        if site.data.labels.ndim == 1:
            return site.supervised.outputs(weights, site.data, self._rows)
        losses = np.maximum(site.supervised.row_losses(weights, site.data, self._rows), _LEAST_LOSS)
        return np.stack([-losses, np.log(-np.expm1(-losses))], axis=1, dtype=np.float32)


def watches_of(attacks: Iterable[Named[Attack]]) -> list[Watch]:
    """Returns what must be recorded of the run itself. A trap or a property needs a copy."""
    plugins = (named.plugin for named in attacks if isinstance(named.plugin, MessageAttack))
    return [attack.watch() for attack in plugins if not (attack.is_active() or attack.plants)]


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
        data = experiment.population.data
        has_names = attack.needs_plain_inputs and data.inputs.dtype.names
        if has_names or data.label_kind not in attack.label_kinds:
            has = "named inputs" if has_names else LABEL_WORDS[data.label_kind]
            raise InputError(
                f'attacks.name = "{named.name}" cannot attack data that has {has}. Remove it.'
            )
        if isinstance(attack, MessageAttack) and attack.first_round > experiment.top.rounds:
            raise InputError(
                f"attacks.first_round = {attack.first_round} is past the run's "
                f"{experiment.top.rounds} rounds. Lower it."
            )
        for multiplier in attack.noise_sweep or ():
            try:
                with_noise(experiment, multiplier, OBSERVERS[attack.view_name()])
            except InputError as error:
                raise InputError(
                    f"attacks.noise_sweep has {multiplier}, which this experiment cannot run "
                    f"with. Remove it. The reason: {error}"
                ) from error


def alarms(entries: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    """Yields a sentence for each attack that did what a guarantee says no attack can."""
    for entry in entries:
        if any(point["verdict"] == ABOVE_CEILING for point in (entry, *_swept(entry))):
            yield (
                f"The {entry['attack']} attack did better than the claimed guarantee allows, so "
                "the claim is false. Do not rely on it or release the model. Find the fault with "
                "fedpriv audit."
            )


def _swept(entry: Mapping[str, Any]) -> list[Entry]:
    return [*entry.get("noise_sweep", ()), *entry.get("epsilon_sweep", ())]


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


class AttackHarness:
    def __init__(self, run: TargetRun) -> None:
        self._run = run
        # Attacks share the copies, and with them what each copy has trained and recorded.
        self._with_noise = cache(self._make_with_noise)

    def measure(self, attacks: Iterable[Named[Attack]]) -> list[Entry]:
        """The run, its controls and its sweeps each have one chance of a false alarm to share."""
        entries = list(map(self._entry, attacks))
        allow_for_several(entries)
        allow_for_several(entry["control"] for entry in entries if "control" in entry)
        allow_for_several(point for entry in entries for point in _swept(entry))
        for entry in entries:
            if entry.get("control", {}).get("is_the_run"):
                entry["control"] = {"is_the_run": True, "metric": entry["metric"], **_point(entry)}
        return entries

    def _entry(self, named: Named[Attack]) -> Entry:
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
        return entry

    def _control(self, attack: Attack, entry: Entry) -> Entry:
        # Learning rates are tuned to the clip, so a model that is trained to the end keeps it.
        target_run = self._run.control(keeps_clip=OBSERVERS[attack.view_name()] == "public")
        bare = attack.undefended() if isinstance(attack, MessageAttack | GameAttack) else attack
        if target_run is self._run and bare == attack:
            return {"is_the_run": True, **_point(entry)}
        return _outcome(bare, target_run)

    def _sweeps(self, attack: Attack) -> Entry:
        sweeps: Entry = {}
        for multiplier in sorted(attack.noise_sweep or ()):
            target_run = self._with_noise(multiplier, OBSERVERS[attack.view_name()])
            outcome = _outcome(attack, target_run)
            point: Entry = {
                "noise_multiplier": multiplier,
                "mode": target_run.experiment.privacy.mode,
            }
            point |= {"ceiling_from": outcome.get("ceiling_from"), **_point(outcome)}
            sweeps.setdefault("noise_sweep", []).append(point)
        for variant in attack.epsilon_variants() if isinstance(attack, GameAttack) else ():
            randomizer = variant.rules().randomizer
            point = {"epsilon": randomizer and randomizer.epsilon}
            sweeps.setdefault("epsilon_sweep", []).append(
                point | _point(_outcome(variant, self._run))
            )
        return sweeps

    def _make_with_noise(self, multiplier: float, observer: str) -> TargetRun:
        noisy = with_noise(self._run.experiment, multiplier, observer)
        return self._run.under(noisy, f"noise {multiplier:g}")


def _outcome(attack: Attack, target_run: TargetRun) -> Entry:
    ceiling, claim = target_run.ceiling(attack.view_name(), attack.secret_unit())
    found: Finding
    has_ids = target_run.site.data.inputs.dtype.kind == "i"
    try:
        if attack.needs_plain_inputs and has_ids and target_run.experiment.task != "ratings":
            raise NotApplicableError("It needs inputs that are amounts, and the model takes ids.")
        if isinstance(attack, ModelAttack):
            found = try_on_model(attack, target_run, ceiling)
        elif isinstance(attack, MessageAttack):
            found = try_on_messages(attack, target_run, ceiling)
        else:
            assert isinstance(attack, GameAttack)
            found = try_in_games(attack, target_run, ceiling)
            claim = None if attack.rules().randomizer else claim
    except NotApplicableError as reason:
        unseen = dict.fromkeys(("metric", "value", "baseline"))
        return unseen | {"verdict": NOT_APPLICABLE, "reason": str(reason)}
    return found.entry() | {"ceiling_from": claim}


def _point(entry: Entry) -> Entry:
    return {key: entry[key] for key in _POINT_KEYS if key in entry}
