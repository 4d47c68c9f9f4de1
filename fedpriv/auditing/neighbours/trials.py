"""Tries an experiment against neighbours of its own data, from as near to the files as it can."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from fedpriv.auditing.neighbours.comparison import Input, compare
from fedpriv.auditing.neighbours.neighbour import Loader, Neighbour
from fedpriv.auditing.neighbours.of_loaded_rows import of_loaded_rows
from fedpriv.auditing.neighbours.of_plugin_files import of_plugin_files
from fedpriv.auditing.neighbours.of_tables import of_ratings, of_tables
from fedpriv.data.own_data import OwnData
from fedpriv.data.ratings import Ratings
from fedpriv.errors import InputError
from fedpriv.experiment.schema import Experiment
from fedpriv.watcher import Watcher

_UNITS_TRIED = 3


def neighbour_test(experiment: Experiment, load: Loader, watcher: Watcher) -> list[dict[str, Any]]:
    """Returns an entry for each neighbour, whose `faults` say what the claim does not allow."""
    watcher.stage_began("Neighbouring inputs", 1)
    original, source = Input(experiment), experiment.data.plugin
    entries: list[dict[str, Any]] = []
    # A claim on clients that are made up says nothing of the rows before they are dealt out.
    if not (source.is_public or experiment.plan.protocol.is_dealt_by_content):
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
