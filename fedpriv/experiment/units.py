"""What DP-SGD must know about the data: how many records or persons there are, and where."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np

from fedpriv.arrays import Indices
from fedpriv.data.dataset import Dataset
from fedpriv.data.partitions import Partition, persons_on
from fedpriv.data.population import Population
from fedpriv.errors import InputError
from fedpriv.experiment.tables import TrainingSettings
from fedpriv.privacy.protocol import Records
from fedpriv.privacy.records import RecordSchedule
from fedpriv.privacy.settings import PrivacySettings

if TYPE_CHECKING:
    from fedpriv.engine.client_half import ClientHalf


@dataclass(frozen=True)
class PersonCounts:
    at_each_client: Indices
    total: int
    # The most clients at which one person is found.
    most_clients: int


@runtime_checkable
class KnowsPersons(Protocol):
    """A population that is told the counts, since it does not hold every client's rows."""

    @property
    def person_counts(self) -> PersonCounts: ...


def count_persons(persons: Indices | None, partition: Partition) -> PersonCounts:
    if persons is None:
        raise InputError(
            'privacy.unit = "person" needs to know whose each row is. Set data.person_column to '
            'the column of a table that names them, or set the unit to "record".'
        )
    found, numbers = np.unique(persons_on(partition.rows, persons), return_inverse=True)
    pairs = np.unique(numbers * len(partition) + partition.owners)
    person, client = np.divmod(pairs, len(partition))
    return PersonCounts(
        at_each_client=np.bincount(client, minlength=len(partition)),
        total=len(found),
        most_clients=int(np.bincount(person).max(initial=1)),
    )


def records_of(
    privacy: PrivacySettings,
    training: TrainingSettings,
    population: Population,
    half: "type[ClientHalf]",
) -> Records | None:
    """Returns None where the unit is a client, or the clients cannot run DP-SGD."""
    if privacy.unit == "client" or not half.runs_dp_sgd:
        return None
    sizes, persons = population.partition.roll.sizes, None
    if privacy.unit == "person":
        if isinstance(population, KnowsPersons):
            persons = population.person_counts
        else:
            persons = count_persons(population.data.persons, population.partition.roll)
        sizes = persons.at_each_client
    mean = privacy.population / len(sizes) if privacy.population else float(sizes.mean())
    schedule = RecordSchedule(
        batch_size=training.batch_size,
        epochs=training.epochs,
        steps=training.steps,
        common_rows=mean if privacy.noise_is_on_the_sum else None,
        by_person=persons is not None,
    )
    return Records(
        schedule=schedule,
        # Where the counts are secret, any client may hold all the units.
        sizes=(privacy.population,) if privacy.population else tuple(sorted(set(sizes.tolist()))),
        total=privacy.population or (persons.total if persons else int(sizes.sum())),
        step_size=half.step_size(training),
        persons_at=tuple(sizes.tolist()) if persons else (),
        clients_per_person=persons.most_clients if persons else 1,
        splits_persons=persons is None and _has_person_with_several_rows(population.data),
    )


def _has_person_with_several_rows(data: Dataset) -> bool:
    persons = data.persons
    return persons is not None and len(np.unique(persons[data.train_rows])) < data.train_count
