"""The client halves that train by SGD."""

import numpy as np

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

    runs_dp_sgd = True

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._kernel: Kernel
        try:
            stacked = StackedKernel(site.network, site.data.input_shape)
        except NotStackableError as reason:
            self._kernel = LoopKernel(site.network)
            self.kernel_note = f"loop, because {reason}"
        else:
            self._kernel, self.kernel_note = stacked, "stacked"
            batch_size = min(site.training.batch_size, int(site.partition.sizes.max()))
            self.chunk_size = min(self.chunk_size, stacked.clients_that_fit(batch_size))

    def work(self, client: int, round: int) -> tuple[Indices, float]:
        batches = self._batches(client, round)
        return np.unique(np.concatenate(batches)), self.step_size(self.site.training) * len(batches)

    def updates(self, turn: Turn) -> Floats:
        site = self.site
        batches = [self._batches(c, turn.round) for c in ([] if turn.guards else turn.clients)]
        job = Job(
            data=site.data,
            starts=turn.models,
            batches=batches,
            learning_rate=self.step_size(site.training),
            weight_decay=site.training.weight_decay,
            proximal_mu=[float(config.get("proximal-mu", 0)) for config in turn.configs],
            randomness=site.randomness,
            clients=turn.clients,
            round=turn.round,
        )
        if turn.guards:
            return train_privately(self._kernel, job, turn.guards)
        return self._kernel.train(job)

    def _batches(self, client: int, round: int) -> list[Indices]:
        site, rows = self.site, self.site.partition.rows_of(client)
        return client_batches(rows, site.training, site.randomness, client, round)


class Gradient(LocalSgd):
    """Answers with minus the gradient on one batch, and leaves the learning rate to the server."""

    takes_one_step = True

    @classmethod
    def step_size(cls, training: TrainingSettings) -> float:
        return 1.0
