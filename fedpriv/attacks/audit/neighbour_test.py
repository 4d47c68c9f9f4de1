"""The neighbour test: what one unit moves between an experiment and its neighbours."""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fedpriv.arrays import Doubles, Indices
from fedpriv.attacks.audit.neighbours import (
    Loader,
    Neighbour,
    of_loaded_rows,
    of_plugin_files,
    of_ratings,
    of_tables,
)
from fedpriv.attacks.audit.rehearsal import Moment, Rehearsal, rehearse
from fedpriv.data.own_data import OwnData
from fedpriv.data.partitions import persons_on
from fedpriv.data.ratings import Ratings
from fedpriv.data.repeats import row_digests
from fedpriv.data.splits import places_within
from fedpriv.errors import InputError
from fedpriv.experiment.schema import Experiment
from fedpriv.privacy.events import Adjacency
from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.randomness import stable_ids
from fedpriv.runs.preparation import prepare_site
from fedpriv.watcher import Watcher

_COHORT = 64
# Room for float32. Clients are trained side by side, so one's size can change how another's
# update is rounded. The first is a share of the bound, and the second is in clip norms.
_PAST_THE_BOUND, _OTHERS_ROUNDING, _MODELS_ROUNDING = 1.001, 0.02, 1e-5
_NORMS = {"gaussian": 2, "laplace": 1, "gumbel": math.inf}
# An odd number, by which a place is mixed into a key or a digest.
_MIXER = 0x1E3779B97F4A7C15

_UNITS_TRIED = 3


@dataclass(frozen=True, kw_only=True)
class Movement:
    # How far the unit moved a sum, as a share of what the ledger is charged for.
    moved: float | None = None
    faults: list[str]


class Input:
    """An experiment with its data loaded, in the terms in which two are compared."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment, self.site = experiment, prepare_site(experiment)
        names, count = self.site.data.client_names, len(self.site.partition)
        self.clients = stable_ids(names) if names else np.arange(count)

    def releasable(self) -> dict[str, Any]:
        """Returns all that is known before the first round, and that a release would show."""
        experiment, plan, task = self.experiment, self.experiment.plan, self.site.supervised
        noise = (plan.noise_multiplier, plan.correlated_multiplier, plan.adaptive, plan.words)
        settings = {name: table for name, table in experiment.content().items() if name != "data"}
        return {
            "the preprocessing": (self.site.data.preprocessing, self.site.data.class_names),
            "the model's shape or first weights": task.first_weights().tobytes(),
            "the class weights": task.loss.class_weights,
            "the divisor of the sum": (plan.facts.cohort_size, plan.update_scale),
            "the noise": (*noise, plan.events),
            "the claim or its settings": (plan.guarantee, settings),
        }

    @cached_property
    def entries(self) -> tuple[Indices, Indices]:
        """For each entry of the clients' rolls: its unit's key, and its place or its person."""
        roll, unit = self.site.partition.roll, self.experiment.plan.guarantee.unit
        clients, places = self.clients[roll.owners], places_within(roll.owners)
        if unit == "person" and self.site.data.persons is not None:
            return (persons := persons_on(roll.rows, self.site.data.persons)), persons
        return (clients + _MIXER * places if unit == "record" else clients), places

    @cached_property
    def units(self) -> dict[int, int]:
        """By key, a digest of each unit's training rows, of their order and of their coins."""
        site, roll = self.site, self.site.partition.roll
        keys, numbers = np.unique(self.entries[0], return_inverse=True)
        digests = np.where(roll.rows < 0, 0, row_digests(site.data)[np.maximum(roll.rows, 0)])
        mixed = (site.randomness.ids_of(roll.owners) + _MIXER * places_within(numbers)) * 2 + 1
        totals = np.zeros(len(keys), dtype=np.int64)
        np.add.at(totals, numbers, digests * mixed)
        return dict(zip(keys.tolist(), totals.tolist(), strict=True))

    def holders_of(self, unit: int) -> dict[int, set[int]]:
        """Returns, by the client's key, the places or the person that stand for a unit there."""
        (keys, within), owners = self.entries, self.site.partition.roll.owners
        marked = keys == unit
        return {
            int(self.clients[owner]): set(within[marked & (owners == owner)].tolist())
            for owner in np.unique(owners[marked])
        }

    def rehearsal(self, cohort: Collection[int], watched: dict[int, set[int]]) -> Rehearsal:
        """Takes clients by their keys, and returns sketches under those too."""
        numbers = np.flatnonzero(np.isin(self.clients, list(cohort))).tolist()
        keys = dict(zip(numbers, self.clients[numbers].tolist(), strict=True))
        own: dict[int, Collection[int]] = {n: watched[k] for n, k in keys.items() if k in watched}
        found = rehearse(self.experiment, self.site, numbers, own)
        found.sketches = {keys[number]: sketch for number, sketch in found.sketches.items()}
        return found


def compare(one: Input, other: Input, change: Adjacency) -> Movement | None:
    """Returns None if training does not see the change, as when it is in a test row."""
    plan, after = one.experiment.plan, other.releasable()
    if differ := [name for name, value in one.releasable().items() if value != after[name]]:
        return Movement(faults=[f"it changes {name}" for name in differ])
    keys = one.units.keys() | other.units.keys()
    changed = [key for key in keys if one.units.get(key, 0) != other.units.get(key, 0)]
    if len(changed) > 1:
        units = f"{len(changed):,} {plan.guarantee.unit}s"
        return Movement(faults=[f"it changes the rows or the coins of {units}, and not of one"])
    if not changed:
        return None
    watched = other.holders_of(changed[0]) | one.holders_of(changed[0])
    cohort = {*watched, *_clients_near(one, watched, plan)}
    first, second = (side.rehearsal(cohort, watched) for side in (one, other))
    radii = 2 if "replace" in (change, plan.guarantee.adjacency) else 1
    order = _NORMS[plan.facts.law]
    shifts = [np.linalg.norm(shift, order) for shift in _differences(first.sums, second.sums)]
    moved = float(max(shifts, default=0)) / (radii * plan.guarantee.clients_per_person)
    return Movement(moved=moved, faults=list(_faults(first, second, moved, radii, plan)))


def _clients_near(side: Input, watched: Collection[int], plan: PrivacyPlan) -> list[int]:
    """Returns the clients that would be trained beside the unit's, and enough for a round."""
    rows = plan.facts.rows
    count = max(_COHORT, plan.guarantee.min_cohort or 1, rows.min_cohort if rows else 1)
    centre = int(np.isin(side.clients, list(watched)).argmax())
    start = max(min(centre - count // 2, len(side.clients) - count), 0)
    return side.clients[start : start + count].tolist()


def _faults(
    first: Rehearsal, second: Rehearsal, moved: float, radii: int, plan: PrivacyPlan
) -> Iterator[str]:
    if not moved <= _PAST_THE_BOUND:
        yield f"it moves a sum {moved:.3g} times as far as is charged"
    each = [
        _differences(first.sketches.get(client, {}), second.sketches.get(client, {}))
        for client in first.sketches.keys() | second.sketches.keys()
    ]
    together = _differences(*(_added(side.sketches.values()) for side in (first, second)))
    lengths = [np.linalg.norm(shift) for shifts in (*each, together) for shift in shifts]
    if not (most := np.max(lengths, initial=0)) <= _OTHERS_ROUNDING:
        yield f"it moves other clients' updates, by about {most:.2g} clip norms"
    counts = zip(first.counts, second.counts, strict=False)
    votes = max((abs(one - other) for one, other in counts), default=0)
    if votes > (charged := radii * _charged_votes(plan)) * _PAST_THE_BOUND:
        yield f"it moves the count of adaptive clipping by {votes:g}, and {charged:.3g} is charged"
    if first.charges != second.charges or not _same_models(first, second):
        yield "it changes a model or a charge by a way that passes the clip, such as a divisor"


def _differences(first: dict[Moment, Doubles], second: dict[Moment, Doubles]) -> list[Doubles]:
    return [np.subtract(first.get(at, 0), second.get(at, 0)) for at in first.keys() | second.keys()]


def _added(sketches: Collection[dict[Moment, Doubles]]) -> dict[Moment, Doubles]:
    total: dict[Moment, Doubles] = {}
    for sketch in sketches:
        total |= {moment: total.get(moment, 0) + values for moment, values in sketch.items()}
    return total


def _charged_votes(plan: PrivacyPlan) -> float:
    """Returns how far the count may move: what a round's charge leaves once the sum is paid."""
    if plan.adaptive is None:
        return 0.0
    charged = plan.events[0].noise_multiplier * math.sqrt(plan.facts.exchanges_per_round)
    return plan.adaptive.count_std * math.sqrt(max(charged**-2 - plan.noise_multiplier**-2, 0))


def _same_models(first: Rehearsal, second: Rehearsal) -> bool:
    return len(first.models) == len(second.models) and all(
        np.linalg.norm(one - other) <= _MODELS_ROUNDING * np.linalg.norm(one)
        for one, other in zip(first.models, second.models, strict=True)
    )


def neighbour_test(experiment: Experiment, load: Loader, watcher: Watcher) -> list[dict[str, Any]]:
    """Returns an entry for each neighbour, whose `faults` say what the claim does not allow."""
    watcher.stage_began("Neighbouring inputs", 1)
    original, source = Input(experiment), experiment.data.plugin
    entries: list[dict[str, Any]] = []
    # A claim on clients that are made up says nothing of the rows before they are dealt out.
    if not (source.is_public or experiment.plan.facts.is_dealt_by_content):
        if isinstance(source, OwnData):
            groups = of_tables(source, experiment, load)
        elif isinstance(source, Ratings):
            groups = of_ratings(source, experiment, load)
        else:
            groups = of_plugin_files(experiment, load)
        entries += _tried(original, groups, "files")
    # A plugin's file is edited blindly, so no unit in it can be zeroed.
    if not (entries and isinstance(source, OwnData | Ratings)):
        entries += _tried(original, of_loaded_rows(experiment, load), "loaded rows")
    watcher.round_ended({"round": 1})
    return entries


def _tried(
    original: Input, groups: Iterable[list[Neighbour]], changed_in: str
) -> Iterator[dict[str, Any]]:
    """Goes on until some units have had a part in training."""
    units = 0
    for neighbours in groups:
        entries = list(filter(None, (_entry(original, one, changed_in) for one in neighbours)))
        yield from entries
        if (units := units + bool(entries)) == _UNITS_TRIED:
            return


def _entry(original: Input, neighbour: Neighbour, changed_in: str) -> dict[str, Any] | None:
    try:
        if (experiment := neighbour.load()) is None:
            return None
        other = Input(experiment)
    except InputError:
        # Nothing is released from data that is refused.
        return None
    if (finding := compare(original, other, neighbour.change)) is None:
        return None
    names = {"unit": neighbour.unit, "change": neighbour.change, "changed_in": changed_in}
    return names | asdict(finding)
