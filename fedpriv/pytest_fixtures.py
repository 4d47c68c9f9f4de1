"""Fixtures for the authors of plugins. pytest loads this everywhere, so the imports are late."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from flwr.app import Message

    from fedpriv.arrays import Floats
    from fedpriv.experiment.schema import Experiment
    from fedpriv.randomness import Stream
    from fedpriv.runs.result import Run


@pytest.fixture
def fedpriv_check() -> Callable[..., None]:
    """Takes a plugin's class or name, and its options. Fails the test if `fedpriv check` would."""
    from fedpriv.contract.suite import check

    def require(plugin: Any, options: dict[str, Any] | None = None, **more: Any) -> None:
        report = check(plugin, options, **more)
        if not report.passed:
            pytest.fail(str(report), pytrace=False)

    return require


@pytest.fixture
def fedpriv_run() -> "Callable[..., Run]":
    """Runs a tiny experiment on synthetic data, with the overrides that it is given."""
    from fedpriv.runs.runner import carry_out
    from fedpriv.watcher import Watcher

    return lambda overrides=None: carry_out(_small(overrides), None, Watcher())


@pytest.fixture
def fedpriv_stream() -> "Callable[..., Stream]":
    """Returns the random stream of a seed, as samplers, randomizers and encoders are given."""
    from fedpriv.randomness import Randomness

    return lambda seed=0: Randomness(seed).public("test")


@pytest.fixture
def fedpriv_updates() -> "Callable[..., dict[tuple[int, str, int], Floats]]":
    """Like `fedpriv_run`, but returns what the half made, by round, phase and client."""
    from fedpriv.contract.candidate import Trial

    return lambda overrides=None: Trial(_small(overrides)).play().updates


@pytest.fixture
def fedpriv_replies() -> "Callable[[Any], list[Message]]":
    """Turns [n, d] updates into the replies of clients 0 to n - 1, outside any run."""
    from fedpriv.contract.candidate import replies_of

    return replies_of


def _small(overrides: dict[str, Any] | None) -> "Experiment":
    """A test must repeat, also where its data is the plugin under test."""
    from fedpriv.contract.candidate import small_experiment
    from fedpriv.experiment.schema import load_experiment

    return load_experiment(small_experiment(), overrides, usual_randomness="seeded")
