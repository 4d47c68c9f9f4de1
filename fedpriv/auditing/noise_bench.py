"""Passes canaries through all the rounds of a server's correlated noise, one in each coordinate."""

from dataclasses import replace

import numpy as np

from fedpriv.arrays import Doubles, Flags
from fedpriv.privacy.correlation import CorrelatedNoise
from fedpriv.privacy.events import Release
from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.randomness import Randomness

# About ten seconds' worth. A long run gets fewer trials.
_MOST_DRAWS = 10**9
_LEAST_TRIALS = 200


class NoiseBench:
    """The canary is client 0, and takes part whenever the server's own schedule allows it."""

    def __init__(self, plan: PrivacyPlan, seed: int) -> None:
        assert plan.protocol.correlation is not None
        self.plan = replace(plan, protocol=replace(plan.protocol, exchanges_per_round=1))
        self._correlation = plan.protocol.correlation
        self._randomness = Randomness(seed).detached("audit of the server's noise")

    @property
    def release(self) -> Release:
        return self.plan.correlated_release(0, None)

    def trials(self, count: int) -> tuple[Doubles, Flags]:
        """Returns what `Bench.trials` does, from the best linear reading of the noisy sums."""
        plan, weights = self.plan, self._correlation.weights
        affordable = _MOST_DRAWS // (plan.protocol.rounds * len(weights))
        count = min(count, max(affordable, _LEAST_TRIALS))
        is_in = self._randomness.public("coins").uniform(count) <= 0.5
        out = -1.0 if plan.terms.adjacency == "replace" else 0.0
        canaries, turns = np.where(is_in, 1.0, out), self._turns()
        noise, seen = CorrelatedNoise(self._correlation, self._randomness), np.zeros(count)
        reading = _best_reading(turns, weights)
        for round, (turn, share) in enumerate(zip(turns, reading, strict=True), start=1):
            drawn = noise.unit_noise(count, round=round, phase="audit")
            seen += share * (turn * canaries + plan.server_multiplier * drawn)
        return ((seen - out) / (1 - out))[None], is_in

    def _turns(self) -> Doubles:
        groups = (
            self._correlation.group(round, self._correlation.separation, self._randomness)
            for round in range(1, self.plan.protocol.rounds + 1)
        )
        return np.array([0 in group for group in groups], dtype=np.float64)


def _best_reading(turns: Doubles, weights: Doubles) -> Doubles:
    """Returns the inverse of the noise's covariance times `turns`, scaled to read a canary as 1."""
    from scipy import signal

    whitened = signal.lfilter([1.0], weights, turns)
    return np.asarray(signal.lfilter([1.0], weights, whitened[::-1])[::-1] / (whitened @ whitened))
