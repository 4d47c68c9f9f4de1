"""The client halves that train by SGD."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from fedpriv.arrays import Floats, Indices
from fedpriv.engine.client_half import ClientHalf, Site, Turn
from fedpriv.experiment.tables import TrainingSettings

from .batches import client_batches
from .dp_sgd import train_privately
from .kernel import Job, Kernel
from .loop_kernel import LoopKernel
from .stacked_kernel import StackedKernel
from .stacked_layers import NotStackableError


class LocalSgd(ClientHalf):
    """Runs SGD from the server's model and answers with the change in the weights."""

    tasks = ("classification", "regression")
    runs_dp_sgd = True

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        network, self._data = site.network, site.data
        if behind := network.behind_front(site.data.inputs, site.partition.rows):
            network, self._data = behind[0], replace(site.data, inputs=behind[1])
        self._kernel: Kernel
        try:
            stacked = StackedKernel(network, self._data.input_shape, site.device)
        except NotStackableError as reason:
            self._kernel = LoopKernel(network)
            self.kernel_note = f"loop, because {reason}"
        else:
            self._kernel, self.kernel_note = stacked, "stacked"
            batch_size = min(site.training.batch_size, int(site.partition.sizes.max()))
            self.chunk_size = stacked.clients_that_fit(batch_size)
            if site.device != "cpu":
                self.kernel_note = f"stacked, on {site.device}"
                self.device = site.device
                self.leaves_updates_on_device = type(self).updates is LocalSgd.updates
        if behind:
            self.kernel_note += "; the frozen first layers ran once for each row"

    def work(self, client: int, round: int) -> tuple[Indices, float]:
        batches = self._batches(client, round)
        return np.unique(np.concatenate(batches)), self.step_size(self.site.training) * len(batches)

    def updates(self, turn: Turn) -> Floats:
        return self.train(turn)

    def updates_on_device(self, turn: Turn) -> Tensor:
        assert isinstance(self._kernel, StackedKernel)
        return self._kernel.train_on_device(self._job(turn, None))

    def steps(self, client: int, round: int) -> int:
        return len(self._batches(client, round))

    def train(self, turn: Turn, corrections: Floats | None = None) -> Floats:
        """`corrections`, [k, d], is added to each client's gradient in every step."""
        if turn.guards and corrections is not None:
            raise ValueError("DP-SGD takes no corrections. Set `runs_dp_sgd = False` in this half.")
        job = self._job(turn, corrections)
        if turn.guards:
            return train_privately(self._kernel, job, turn.guards)
        return self._kernel.train(job)

    def _job(self, turn: Turn, corrections: Floats | None) -> Job:
        site = self.site
        batches = [self._batches(c, turn.round) for c in ([] if turn.guards else turn.clients)]
        return Job(
            data=self._data,
            starts=turn.models,
            batches=batches,
            learning_rate=self.step_size(site.training),
            weight_decay=site.training.weight_decay,
            corrections=None if corrections is None else np.asarray(corrections, np.float32),
            proximal_mu=[float(config.get("proximal-mu", 0)) for config in turn.configs],
            randomness=site.randomness,
            clients=turn.clients,
            round=turn.round,
        )

    def _batches(self, client: int, round: int) -> list[Indices]:
        site, rows = self.site, self.site.partition.rows_of(client)
        return client_batches(rows, site.training, site.randomness, client, round)


class Gradient(LocalSgd):
    """Answers with minus the gradient on one batch, and leaves the learning rate to the server."""

    takes_one_step = True

    @classmethod
    def step_size(cls, training: TrainingSettings) -> float:
        return 1.0
