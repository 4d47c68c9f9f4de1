"""A partitioner of Flower Datasets deals the rows."""

import numpy as np
import pytest

import fedpriv
from fedpriv.experiment.schema import load_experiment

X = np.random.default_rng(0).normal(size=(240, 3)).astype(np.float32)
ROWS = {"inputs": X, "labels": np.arange(240) % 6, "clients": 3}


class Given:
    """Has what fedpriv uses of a partitioner, and deals the rows at these places."""

    def __init__(self, places):
        self.places, self.num_partitions, self.dataset = places, len(places), None

    def load_partition(self, number):
        return self.dataset.select(self.places[number])


def population(**data):
    return load_experiment({"data": ROWS | data, "privacy": {"mode": "none"}}).population


def classes_of(dealt):
    return [set(dealt.data.labels[dealt.partition.rows_of(n)].tolist()) for n in range(3)]


def test_a_partitioner_deals_the_rows_by_its_name_or_as_an_object():
    flower = pytest.importorskip("flwr_datasets.partitioner")
    options = {"num_classes_per_partition": 2, "class_assignment_mode": "deterministic"}
    named = population(partition="PathologicalPartitioner", partition_options=options)
    given = population(partition=flower.PathologicalPartitioner(3, "label", **options))
    assert classes_of(named) == classes_of(given) == [{0, 1}, {1, 2}, {2, 3}]
    # The two classes that nobody got are no training rows, so no attack takes them for members.
    assert set(named.data.labels[named.data.train_rows].tolist()) == {0, 1, 2, 3}


def test_a_named_partitioner_follows_the_seed_and_is_recorded(tmp_path):
    pytest.importorskip("flwr_datasets")
    data = {"name": "fashion-mnist-12k", "clients": 3, "rows_per_client": 100}
    data |= {"partition": "DirichletPartitioner", "partition_options": {"alpha": 1.0}}
    experiment = {"rounds": 1, "data": data, "privacy": {"mode": "none"}}
    first = load_experiment(experiment)
    again, other = load_experiment(first.content()), load_experiment(experiment | {"seed": 1})
    sizes = [own.population.partition.sizes.tolist() for own in (first, again, other)]
    assert sizes[0] == sizes[1] != sizes[2]


def test_own_rows_that_a_partitioner_dealt_earn_only_a_simulated_claim():
    data = ROWS | {"partition": Given([[0, 1], [2, 3], [4]])}
    data |= {"columns": {"label": {"categories": list(range(6))}}}
    privacy = {"mode": "local", "unit": "record", "noise_multiplier": 1.0}
    experiment = load_experiment({"rounds": 1, "data": data, "privacy": privacy})
    assert experiment.population.partition.sizes.tolist() == [2, 2, 1]
    assert experiment.plan.facts.is_dealt_by_content


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"partition": Given([[0], [0], [1]])}, "a row twice"),
        ({"partition": Given([[0], [1]])}, "Set data.clients = 2"),
        ({"partition": Given([[0], [1], [999]])}, "does not work"),
        ({"partition": "dirichlt"}, 'Did you mean "dirichlet"'),
        ({"partition_options": {"alpha": 1}}, "is for a partitioner"),
    ],
)
def test_a_partitioner_that_does_not_fit_is_refused(data, message):
    with pytest.raises(fedpriv.InputError, match=message):
        _ = population(**data).partition
