"""Each client alone: what it would get from its own rows, with no noise and no federation."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedpriv.arrays import Floats, Indices
from fedpriv.attacks.harness.target_run import TargetRun
from fedpriv.data.partitions import Partition
from fedpriv.data.population import GivenPopulation, PersonalTests
from fedpriv.data.synthetic import KnownRegression
from fedpriv.engine import wire
from fedpriv.engine.client_half import ClientHalf, Site, Turn
from fedpriv.errors import RunError
from fedpriv.experiment.settings import USUAL_RIDGE
from fedpriv.runs.baselines import work
from fedpriv.runs.baselines.search import at_its_best_step
from fedpriv.runs.scoring import Utility, scorer_for
from fedpriv.settings import plugins

_FEWEST_CLIENTS, _MOST_CLIENTS = 3, 30
# The run's own batches and steps count on noise and on a server, so a client has a usual recipe.
_EPOCHS, _BATCH_SIZE, _MOST_BATCHES, _FIRST_STEP, _TRIES = 20, 32, 50, 0.1, 4
_STAGE = "Baseline of each client alone"


def each_client_alone(run: TargetRun, metric: str, limit: float) -> dict[str, Any]:
    """`run` holds the final weights. Raises UnaffordableError past `limit`."""
    if run.experiment.is_personal or isinstance(run.site.data, KnownRegression):
        return _in_closed_form(run, limit)
    site, (tests, are_own) = _with_recipe(run.site), _test_rows(run)
    trains = np.flatnonzero(site.partition.sizes)
    able = np.intersect1d(trains, tests.owners) if are_own else trains
    generator = site.randomness.public("clients alone").numpy_generator()
    clients = _affordable(generator.permutation(able)[:_MOST_CLIENTS], site, limit / _TRIES)
    if not are_own:
        # Each test row is answered by one client's model, as often as that client has rows.
        sizes = site.partition.sizes[clients]
        tests = replace(
            tests, owners=generator.choice(clients, len(tests.rows), p=sizes / sum(sizes))
        )
    clients = np.intersect1d(clients, tests.owners)
    if not len(clients):
        raise RunError("no client has both training rows and test rows")
    scorers = [_scorer_on(run, tests, client) for client in clients]
    counts = np.bincount(tests.owners)[clients]

    def train(step: float) -> Utility:
        run.watcher.stage_began(_STAGE, 1)
        own = replace(site, training=site.training.model_copy(update={"learning_rate": step}))
        models = _trained(own, clients.tolist())
        scores = [score(weights) for score, weights in zip(scorers, models, strict=True)]
        run.watcher.round_ended({"round": 1})
        return _pooled(scores, counts)

    return at_its_best_step(train, site.training.learning_rate, _TRIES, metric) | {
        "clients": len(clients),
        "test_rows": int(counts.sum()),
        "on_own_rows": are_own,
        "run_on_those_rows": _pooled([score(run.final_weights()) for score in scorers], counts),
    }


def _in_closed_form(run: TargetRun, limit: float) -> dict[str, Any]:
    """Where clients fit heads, each fits one to its bare inputs, as under "local-only"."""
    experiment, site = run.experiment, run.site
    if (needed := work.of_heads(site)) > limit:
        raise work.UnaffordableError(needed, limit)
    half: type[ClientHalf] = plugins.find("client", "alone", key="client")
    ridge = site.training.ridge or USUAL_RIDGE[experiment.task]
    site = replace(site, training=site.training.model_copy(update={"ridge": ridge}))
    score = scorer_for(replace(experiment, client_half=half, is_personal=True), site)
    clients = int(np.count_nonzero(site.partition.sizes))
    return {"scores": score(run.final_weights()), "clients": clients, "on_own_rows": True}


def _with_recipe(site: Site) -> Site:
    size = max(_BATCH_SIZE, math.ceil(site.partition.sizes.max() / _MOST_BATCHES))
    recipe: dict[str, Any] = dict.fromkeys(("steps", "momentum", "schedule", "warmup_rounds"))
    recipe |= {"batch_size": size, "epochs": _EPOCHS}
    if site.training.optimizer in (None, "sgd"):
        recipe["learning_rate"] = _FIRST_STEP
    return replace(site, training=site.training.model_copy(update=recipe))


def _test_rows(run: TargetRun) -> tuple[PersonalTests, bool]:
    """Returns them, and whether each belongs to a client."""
    data, population = run.site.data, run.experiment.population
    rows = data.test_rows
    if population.relabels or (data.owners is not None and (data.owners[rows] >= 0).any()):
        return population.personal_tests, True
    return PersonalTests(rows, np.zeros_like(rows), data.labels[rows]), False


def _affordable(clients: Indices, site: Site, limit: float) -> Indices:
    """Returns the first so many."""
    needed = np.cumsum(work.of_turns(site, site.partition.sizes[clients]))
    fewest = min(_FEWEST_CLIENTS, len(clients))
    if (count := int(np.sum(needed <= limit))) < fewest:
        raise work.UnaffordableError(_TRIES * needed[fewest - 1], _TRIES * limit)
    return clients[:count]


def _scorer_on(run: TargetRun, tests: PersonalTests, client: int) -> Callable[[Floats], Utility]:
    own, population = tests.owners == client, run.experiment.population
    data = run.site.data.rearranged(tests.rows[own], train_count=0)
    data = replace(data, labels=tests.labels[own])
    given = GivenPopulation(population.source, population.randomness, data, Partition.empty(1))
    return scorer_for(replace(run.experiment, population=given), replace(run.site, data=data))


def _trained(site: Site, clients: Sequence[int]) -> Iterator[Floats]:
    half: ClientHalf = plugins.find("client", "local-sgd", key="client")(site)
    first = site.task.first_weights()
    for start in range(0, len(clients), half.chunk_size):
        some = list(clients[start : start + half.chunk_size])
        turn = Turn(
            phase=wire.DEFAULT_PHASE,
            round=1,
            update_size=first.size,
            clients=some,
            models=[first] * len(some),
            table_rows=[],
            configs=[{}] * len(some),
            states=[{} for _ in some],
            samplers=[],
        )
        yield from first + half.updates(turn)


def _pooled(scores: list[Utility], counts: Indices) -> Utility:
    """Returns each score's mean over the clients, by their rows. One that any lacks has none."""
    pooled: Utility = dict.fromkeys(scores[0])
    for key in (key for key in pooled if all(own[key] is not None for own in scores)):
        values = np.array([own[key] for own in scores], dtype=np.float64)
        if key == "rmse":
            pooled[key] = math.sqrt(np.average(values**2, weights=counts))
        elif key == "perplexity":
            pooled[key] = math.exp(np.average(np.log(values), weights=counts))
        else:
            pooled[key] = float(np.average(values, weights=counts))
    return pooled
