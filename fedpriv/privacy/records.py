"""Record-level DP: each client's schedule of DP-SGD, and the guard that its steps go through."""

import math
from dataclasses import dataclass

from fedpriv.arrays import Floats, Indices
from fedpriv.privacy.randomizer import Randomizer
from fedpriv.randomness import Stream


@dataclass(frozen=True, kw_only=True)
class RecordSchedule:
    """It follows from a client's number of rows, which is public."""

    batch_size: int
    epochs: int | None
    steps: int | None
    # Central noise needs one rate for all, so there every client is taken to have this many rows.
    common_rows: float | None = None

    def rate(self, rows: int) -> float:
        return min(self.batch_size / (self.common_rows or max(rows, 1)), 1.0)

    def expected_batch(self, rows: int) -> float:
        return min(self.batch_size, self.common_rows or max(rows, 1))

    def steps_for(self, rows: int) -> int:
        if self.common_rows:
            return 1
        return rows and (self.steps or (self.epochs or 1) * math.ceil(rows / self.batch_size))


class RecordGuard:
    """Draws one client's batches and noise in one turn, and counts the draws.

    The client half clips each record's gradient to `clip_norm` and sums; it divides the noisy sum
    by `expected_batch`, never by the batch's real size.
    """

    def __init__(
        self,
        rows: Indices,
        schedule: RecordSchedule,
        *,
        randomizer: Randomizer,
        clip_norm: float,
        noise_multiplier: float,
        stream: Stream,
    ) -> None:
        self.clip_norm = clip_norm
        self.steps = schedule.steps_for(len(rows))
        self.expected_batch = schedule.expected_batch(len(rows))
        self.batches_drawn = self.noises_drawn = 0
        self._rows = rows
        self._rate = schedule.rate(len(rows))
        self._randomizer = randomizer
        self._noise_std = noise_multiplier * clip_norm
        self._stream = stream

    def next_batch(self) -> Indices:
        """Returns the rows that a coin of their own picked. There may be none."""
        self.batches_drawn += 1
        return self._rows[self._stream.uniform(len(self._rows)) <= self._rate]

    def add_noise(self, clipped_sum: Floats) -> None:
        self.noises_drawn += 1
        if self._noise_std:
            self._randomizer.add_noise(clipped_sum, self._noise_std, self._stream)

    def confirm(self) -> None:
        """Raises unless the half took exactly the steps that the ledger was charged for."""
        if not self.steps == self.batches_drawn == self.noises_drawn:
            raise ValueError(
                f"The client half drew {self.batches_drawn} batches and {self.noises_drawn} "
                f"noises, and the ledger was charged for {self.steps} steps."
            )
