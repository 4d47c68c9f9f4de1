"""The rows that one party holds, and the experiment as that party sees it."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray
from safetensors import numpy as safetensors_numpy

from fedpriv.arrays import Indices
from fedpriv.data.dataset import Dataset, DataSource, digest_of
from fedpriv.data.partitions import Partition
from fedpriv.data.population import GivenPopulation
from fedpriv.deploy import layout
from fedpriv.deploy.agreement import EXPERIMENT, DataFacts, Terms
from fedpriv.errors import InputError
from fedpriv.experiment.schema import Experiment, load_experiment
from fedpriv.experiment.units import PersonCounts
from fedpriv.randomness import Randomness

SERVER = -1
_COLUMNS = ("inputs", "labels", "owners", "persons")
_COUNTS = ("sizes", "clients_per_person")
# Stands for another site's row. Reading it raises.
_ELSEWHERE = np.iinfo(np.int64).max


@dataclass(frozen=True, kw_only=True)
class Holding(Dataset):
    """A site's training rows, or the server's test rows."""

    shape: tuple[int, ...]

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.shape


@dataclass(frozen=True)
class PartyPopulation(GivenPopulation):
    """The federation as one party knows it: its own rows, and what is public about the rest."""

    facts: DataFacts

    @property
    def is_dealt(self) -> bool:
        return False

    def states_clients(self, *, is_simulated: bool) -> bool:
        return True

    @property
    def person_counts(self) -> PersonCounts:
        sizes, most = _public_sizes(self.facts, self.clients), self.facts.clients_per_person or 1
        return PersonCounts(sizes, max(int(sizes.sum()) // most, 1), most)

    @property
    def own_units(self) -> int:
        return _units_in(self.rows, self.facts)


def party_population(
    source: DataSource,
    randomness: Randomness,
    *,
    facts: DataFacts,
    sites: int,
    client: int = SERVER,
    file: Path | None = None,
) -> PartyPopulation:
    """Raises InputError unless the file holds what the other parties count on."""
    columns = _read(file, source, facts)
    data = Holding(
        **columns,
        shape=facts.input_shape,
        train_count=0 if client == SERVER else len(columns["labels"]),
        sha256=digest_of(columns["inputs"], columns["labels"]),
        **facts.model_dump(exclude={"input_shape", *_COUNTS}),
    )
    sizes = _public_sizes(facts, sites)
    if is_site := 0 <= client < sites:
        if facts.sizes and sizes[client] != (found := _units_in(data, facts)):
            units = "persons" if facts.clients_per_person else "rows"
            raise InputError(
                f"{file} has {found:,} {units}, and the noise is sized for "
                f"{sizes[client]:,} at this site. Give those rows, or ask for a new bundle."
            )
        sizes[client] = data.train_count
    offsets = np.concatenate([[0], np.cumsum(sizes)])
    rows = np.full(offsets[-1], _ELSEWHERE)
    if is_site:
        rows[offsets[client] : offsets[client + 1]] = data.train_rows
    partition = Partition(rows, offsets)
    return PartyPopulation(source, randomness, data, partition, facts, is_deployed=True)


def load_party(party: Path, terms: Terms, file: Path | None, *, client: int) -> Experiment:
    """Loads the plugins of the party's `app` folder, so a site must check its pin first."""
    populate = partial(
        party_population, facts=terms.data, sites=len(terms.sites), client=client, file=file
    )
    experiment = load_experiment(party / layout.APP / EXPERIMENT, populate=populate)
    if experiment.privacy.randomness != "secure":
        raise InputError(
            f"{party / layout.APP / EXPERIMENT} lets the noise follow the seed, which the server "
            'knows. A deployment needs privacy.randomness = "secure".'
        )
    return replace(experiment, title=terms.title)


def facts_of(data: Dataset, sizes: list[int] | None, clients_per_person: int | None) -> DataFacts:
    shared = {name: getattr(data, name) for name in DataFacts.model_fields if name not in _COUNTS}
    return DataFacts(**shared, sizes=sizes, clients_per_person=clients_per_person)


def rows_bytes(data: Dataset, rows: Indices) -> bytes:
    """Returns a file of those rows alone. Persons are numbered afresh, so none can be linked."""
    columns = {name: held[rows] for name in _COLUMNS if (held := getattr(data, name)) is not None}
    if "persons" in columns:
        columns["persons"] = np.unique(columns["persons"], return_inverse=True)[1]
    return safetensors_numpy.save(columns, metadata={"format": str(layout.FORMAT)})


def _public_sizes(facts: DataFacts, sites: int) -> Indices:
    return np.array(facts.sizes or [1] * sites)


def _units_in(data: Dataset, facts: DataFacts) -> int:
    """Counts persons, where they are the unit, and otherwise rows."""
    if facts.clients_per_person and data.persons is not None:
        return len(np.unique(data.persons))
    return data.train_count


def _read(file: Path | None, source: DataSource, facts: DataFacts) -> dict[str, Any]:
    if file is None:
        return {"inputs": np.zeros((0, *facts.input_shape), np.float32), "labels": np.zeros(0, int)}
    if not file.exists():
        raise InputError(
            f"{file} is missing. Put this party's rows there, or name their file under data in "
            f"{layout.SITE_SETTINGS}."
        )
    if file.suffix == Path(layout.ROWS).suffix:
        return _stored_columns(file)
    part = source.read_part(file)
    if (part.input_shape, part.classes) != (facts.input_shape, facts.classes):
        raise InputError(
            f"{file} gives inputs of shape {list(part.input_shape)} and {part.classes} classes, "
            f"and the run has {list(facts.input_shape)} and {facts.classes}. Give another file."
        )
    if part.left_out is not None:
        rows = np.flatnonzero(~part.left_out)
        part = part.rearranged(rows, train_count=len(rows))
    return {name: getattr(part, name) for name in _COLUMNS}


def _stored_columns(file: Path) -> dict[str, NDArray[Any]]:
    try:
        with safetensors.safe_open(file, "numpy") as stored:
            if (stored.metadata() or {}).get("format") != str(layout.FORMAT):
                raise ValueError(f"it is not of format {layout.FORMAT}")
            names = {"inputs", "labels", *set(_COLUMNS).intersection(stored.keys())}
            return {name: stored.get_tensor(name) for name in names}
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"{file} cannot be read: {error}. Copy the bundle again.") from None
