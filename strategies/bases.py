"""What the learners of a linear basis share: the private start, and the end of each round."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import Grid
from numpy.typing import NDArray

from fedpriv.arrays import Floats
from fedpriv.engine import wire
from fedpriv.engine.strategy import Strategy, received_mean
from fedpriv.models.symmetric import packed_size, unpacked
from fedpriv.privacy.protocol import Opening
from fedpriv.privacy.settings import ClipNorm
from fedpriv.settings.base import Decay


class SpectralStart(Strategy):
    """Starts from the leading eigenvectors of the clients' noisy mean moment."""

    start_share: Decay = 0.3
    """The private start's part of the budget, in mu^2. With 0 the basis starts at random."""
    start_clip_norm: ClipNorm = 2.0
    """The bound on a client's matrix in the private start."""

    def opening(self) -> Opening | None:
        """With no share of the budget there is no opening, and the basis starts at random."""
        share = self.start_share
        return Opening(share=share, clip_norm=self.start_clip_norm) if share else None

    def update_size(self, shapes: Mapping[str, tuple[int, ...]], phase: str) -> int:
        if phase != wire.OPENING_PHASE:
            return super().update_size(shapes, phase)
        ((_, dimensions),) = shapes.values()
        return packed_size(dimensions)

    def play_opening(
        self, server_round: int, arrays: ArrayRecord, grid: Grid
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        asked = self.instructions(server_round, arrays, ConfigRecord(), grid, wire.OPENING_PHASE)
        moment = received_mean(grid.send_and_receive(asked))
        if not (moment.any() and np.isfinite(moment).all()):
            return None, None
        ((rank, _),) = self.facts.shapes.values()
        # The signal has no negative eigenvalue, so a singular value decomposition would pick noise.
        leading = np.linalg.eigh(unpacked(moment)).eigenvectors[:, ::-1].T[:rank]
        # An eigenvector's sign depends on the library, so each gets its largest entry positive.
        signs = np.sign(leading[np.arange(rank), np.abs(leading).argmax(axis=1)])
        return wire.pack((signs[:, None] * leading).astype(np.float32).reshape(-1)), None


def orthonormal_rows(basis: NDArray[Any], shapes: Mapping[str, tuple[int, ...]]) -> Floats:
    """Returns Q of the flat basis's QR, with the signs that do not depend on the library."""
    (shape,) = shapes.values()
    if not np.isfinite(basis).all():
        return basis.astype(np.float32)
    q, r = np.linalg.qr(basis.astype(np.float64).reshape(shape).T)
    return (q * np.where(np.diag(r) < 0, -1, 1)).T.astype(np.float32).reshape(-1)
