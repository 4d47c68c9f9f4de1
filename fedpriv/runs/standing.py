"""Whom a robust rule kept, set beside who was really malicious."""

from collections import Counter, defaultdict
from typing import Any

from fedpriv.experiment.schema import Experiment


class Standing:
    """Each client's mean weight over the rounds that judged it, where 1 is an equal share."""

    def __init__(self) -> None:
        self._rounds: Counter[int] = Counter()
        self._shares: defaultdict[int, float] = defaultdict(float)

    def add(self, clients: list[int], weights: list[float]) -> None:
        self._rounds.update(clients)
        for client, weight in zip(clients, weights, strict=True):
            self._shares[client] += weight * len(clients)

    def snapshot(self) -> list[tuple[int, int, float]]:
        return [(client, rounds, self._shares[client]) for client, rounds in self._rounds.items()]

    def restore(self, snapshot: list[tuple[int, int, float]]) -> None:
        for client, rounds, share in snapshot:
            self._rounds[client], self._shares[client] = rounds, share

    def means(self) -> dict[int, float]:
        return {
            client: self._shares[client] / self._rounds[client] for client in sorted(self._rounds)
        }


def describe_poisoning(experiment: Experiment, standing: Standing) -> dict[str, Any]:
    """Returns the summary's `poisoning` and `rule_weights`, where the run has them."""
    described: dict[str, Any] = {}
    if experiment.poisoning:
        described["poisoning"] = experiment.poisoning.table() | {"clients": experiment.poisoners}
    if means := standing.means():
        described["rule_weights"] = {"clients": list(means), "weights": list(means.values())}
    return described
