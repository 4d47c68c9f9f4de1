"""The rows that one party holds, and the experiment as that party sees it."""

import secrets
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray
from safetensors import numpy as safetensors_numpy

from fedpriv.arrays import Indices
from fedpriv.data.dataset import Dataset, DataSource, digest_of
from fedpriv.data.partitions import Partition, persons_on
from fedpriv.data.population import GivenPopulation, Population, arrange
from fedpriv.data.splits import Splitter
from fedpriv.deploy import layout
from fedpriv.deploy.agreement import EXPERIMENT, DataFacts, FederationFile
from fedpriv.errors import InputError
from fedpriv.experiment.facts import PersonCounts, count_persons
from fedpriv.experiment.schema import Experiment, load_experiment
from fedpriv.randomness import Randomness
from fedpriv.runs import migrations

SERVER = -1
_COLUMNS = ("inputs", "labels", "owners", "persons", "left_out")
_OF_THE_ROWS = {"classes", "class_names", "label_scale", "preprocessing", "is_synthetic"}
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
class _Agreed(Splitter):
    """A party takes the adjacency from its pinned experiment, for which `init` saw the reasons."""

    is_admitted = True


@dataclass(frozen=True)
class PartyPopulation(GivenPopulation):
    """The federation as one party knows it: its own rows, and what is public about the rest."""

    facts: DataFacts
    # This party's persons where they are the unit, else its rows. Those without a label count.
    own_units: int

    @property
    def is_dealt(self) -> bool:
        return self.facts.is_dealt

    def states_clients(self, *, is_simulated: bool) -> bool:
        """The rows are the sites' own, also where `data.name` is that of a public set."""
        return False

    @cached_property
    def named_randomness(self) -> Randomness:
        """A site's coins follow its number, unless one site more must not shift the others'."""
        if not self.source.splitter.hides_roster:
            return self.randomness
        names = [secrets.token_hex() for _ in range(self.clients)]
        return self.source.splitter.named(self.randomness, names)

    @property
    def person_counts(self) -> PersonCounts:
        sizes, most = _public_sizes(self.facts, self.clients), self.facts.clients_per_person or 1
        return PersonCounts(sizes, max(int(sizes.sum()) // most, 1), most)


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
    data: Dataset = Holding(
        **columns,
        shape=facts.input_shape,
        train_count=0 if client == SERVER else len(columns["labels"]),
        sha256=digest_of(columns["inputs"], columns["labels"]),
        **facts.model_dump(include=_OF_THE_ROWS),
    )
    sizes, units = _public_sizes(facts, sites), 0
    partition = Partition(np.full(sizes.sum(), _ELSEWHERE), np.cumsum([0, *sizes]))
    if 0 <= client < sites:
        alone = Partition(data.train_rows, np.array([0, data.train_count]))
        data, own, _ = arrange(data, alone, held=np.zeros(data.train_count, dtype=bool))
        units, counted = len(own.roll.rows), "rows"
        if facts.clients_per_person:
            units, counted = count_persons(data.persons, own.roll).total, "persons"
        if facts.sizes and sizes[client] != units:
            raise InputError(
                f"{file} has {units:,} {counted}, counting those without a label, and the noise is "
                f"sized for {sizes[client]:,} at this site. Give those rows, or ask for a new "
                "bundle."
            )
        roll = _with_rows(partition, client, own.roll.rows)
        partition = replace(_with_rows(partition, client, own.rows), with_blanks=roll)
    return PartyPopulation(source, randomness, data, partition, facts, units, is_deployed=True)


def load_party(
    party: Path, federation_file: FederationFile, file: Path | None, *, client: int
) -> Experiment:
    """Loads the plugins of the party's `app` folder, so a site must check its pin first."""

    def populate(source: DataSource, randomness: Randomness) -> Population:
        splitter = migrations.splitter_of_bundle(federation_file.format) or _Agreed(
            **asdict(source.splitter)
        )
        return party_population(
            source.split_by(splitter),
            randomness,
            facts=federation_file.data,
            sites=len(federation_file.sites),
            client=client,
            file=file,
        )

    experiment = load_experiment(party / layout.APP / EXPERIMENT, populate=populate)
    if experiment.privacy.randomness != "secure":
        raise InputError(
            f"{party / layout.APP / EXPERIMENT} lets the noise follow the seed, which the server "
            'knows. A deployment needs privacy.randomness = "secure".'
        )
    return replace(experiment, title=federation_file.title)


def facts_of(data: Dataset, **others: Any) -> DataFacts:
    shared = {name: getattr(data, name) for name in _OF_THE_ROWS}
    return DataFacts(input_shape=data.input_shape, **shared, **others)


def rows_bytes(data: Dataset, roll: Indices) -> bytes:
    """Returns a file of those rows alone. Persons are numbered afresh, so none can be linked."""
    return safetensors_numpy.save(
        _columns(data, roll), metadata={"format": str(layout.BUNDLE_FORMAT)}
    )


def holds_rows(file: Path, data: Dataset, roll: Indices) -> bool:
    stored, wanted = _stored_columns(file), _columns(data, roll)
    return stored.keys() == wanted.keys() and all(
        np.array_equal(stored[name], wanted[name]) for name in wanted
    )


def _columns(data: Dataset, roll: Indices) -> dict[str, NDArray[Any]]:
    """A blank on the roll becomes a row of zeros that is marked as left out."""
    is_blank, columns = roll < 0, {}
    for name in ("inputs", "labels", "owners"):
        if (held := getattr(data, name)) is not None:
            columns[name] = np.zeros((len(roll), *held.shape[1:]), held.dtype)
            columns[name][~is_blank] = held[roll[~is_blank]]
    if data.persons is not None:
        columns["persons"] = np.unique(persons_on(roll, data.persons), return_inverse=True)[1]
    return columns | ({"left_out": is_blank} if is_blank.any() else {})


def _public_sizes(facts: DataFacts, sites: int) -> Indices:
    return np.array(facts.sizes or [1] * sites)


def _with_rows(partition: Partition, client: int, rows: Indices) -> Partition:
    before, _, after = np.split(partition.rows, partition.offsets[client : client + 2])
    sizes = np.where(np.arange(len(partition)) == client, len(rows), partition.sizes)
    return Partition(np.concatenate([before, rows, after]), np.cumsum([0, *sizes]))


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
    return {name: getattr(part, name) for name in _COLUMNS}


def _stored_columns(file: Path) -> dict[str, NDArray[Any]]:
    try:
        with safetensors.safe_open(file, "numpy") as stored:
            if not 1 <= int((stored.metadata() or {}).get("format", 0)) <= layout.BUNDLE_FORMAT:
                raise ValueError(f"it is not of a format up to {layout.BUNDLE_FORMAT}")
            names = {"inputs", "labels", *set(_COLUMNS).intersection(stored.keys())}
            return {name: stored.get_tensor(name) for name in names}
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"{file} cannot be read: {error}. Copy the bundle again.") from None
