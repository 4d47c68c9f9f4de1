"""Puts canaries in the place of some clients, records or persons, in a run's own client half."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, cast

import numpy as np

from fedpriv.arrays import Doubles, Floats, Indices
from fedpriv.auditing.canaries import CANARY_NORM
from fedpriv.engine.client_half import ClientHalf, Site, Turn
from fedpriv.privacy.events import OPENING_ROUND
from fedpriv.privacy.plan import PrivacyPlan
from fedpriv.privacy.records import RecordGuard


class Planting:
    """`canaries` are clients' ids, rows or persons' ids, as the plan's unit says."""

    def __init__(self, canaries: Iterable[int], site: Site) -> None:
        self.canaries = set(canaries)
        self._randomness, self._size = site.randomness, site.network.size
        self.begin_round()

    def begin_round(self) -> None:
        # Under DP-SGD: each client's steps before their noise, and each canary's length in them.
        self.sums: defaultdict[int, Doubles] = defaultdict(lambda: np.zeros(self._size))
        self.weights: defaultdict[int, float] = defaultdict(float)

    def sum_at(self, clients: Iterable[int]) -> Doubles:
        return sum((self.sums[c] for c in clients if c in self.sums), np.zeros(self._size))

    def direction(self, canary: int, round: int) -> Floats:
        """It is made again from its seed whenever it is needed, so that none is kept in memory."""
        direction = self._randomness.public("canary", client=canary, round=round).normal(self._size)
        return direction / np.linalg.norm(direction)

    def half(self, own: type[ClientHalf], plan: PrivacyPlan) -> type[ClientHalf]:
        def of_clients(half: ClientHalf, turn: Turn) -> Floats:
            rows = np.array(own.updates(half, turn), dtype=np.float32)
            norm = CANARY_NORM * (plan.clip_norm or 0)
            for row, client in zip(rows, turn.clients, strict=True):
                if client in self.canaries and turn.round != OPENING_ROUND:
                    row[:] = norm * self.direction(client, turn.round)
            return rows

        def of_records(half: ClientHalf, turn: Turn) -> Floats:
            guards = [
                cast(RecordGuard, _BeforeGuard(guard, self, client, turn.round))
                for client, guard in zip(turn.clients, turn.guards, strict=True)
            ]
            return own.updates(half, replace(turn, guards=guards))

        updates = of_records if plan.protocol.records else of_clients
        return type(own.__name__, (own,), {"updates": updates})


class _BeforeGuard:
    """Stands before a real guard. A canary that it draws joins the sum that it then noises.

    The canary's gradient has the clip norm already. The trials of one step test the clip.
    """

    def __init__(self, guard: RecordGuard, planting: Planting, client: int, round: int) -> None:
        self._guard, self._planting, self._client, self._round = guard, planting, client, round
        self._drawn: list[int] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._guard, name)

    def next_batch(self) -> Indices:
        return np.array(self._others(self._guard.next_batch().tolist()), dtype=np.int64)

    def next_persons(self) -> dict[int, Indices]:
        drawn = self._guard.next_persons()
        return {person: drawn[person] for person in self._others(drawn)}

    def add_noise(self, clipped_sum: Floats) -> None:
        """A step goes against the gradient, hence the signs."""
        guard, planting = self._guard, self._planting
        for canary in self._drawn:
            clipped_sum -= guard.clip_norm * planting.direction(canary, self._round)
            planting.weights[canary] += guard.clip_norm / guard.expected_batch
        planting.sums[self._client] -= clipped_sum / guard.expected_batch
        guard.add_noise(clipped_sum)

    def _others(self, units: Collection[int]) -> list[int]:
        self._drawn = [unit for unit in units if unit in self._planting.canaries]
        return [unit for unit in units if unit not in self._planting.canaries]
