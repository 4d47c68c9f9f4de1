"""The client halves that train by gradient steps, and the batches that they take."""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor

from fedpriv.arrays import Floats, Indices
from fedpriv.engine.client_half import ClientHalf, Site, Turn
from fedpriv.experiment.settings import TrainingSettings
from fedpriv.randomness import Randomness

from .training.augmentation import augmentation_for
from .training.batched_kernel import BatchedKernel
from .training.choice import choose_kernel, least_batch
from .training.coins import Coins
from .training.trainer import Trainer, TrainingJob


def client_batches(
    rows: Indices, training: TrainingSettings, randomness: Randomness, client: int, round: int
) -> list[Indices]:
    """Shuffles for each pass over the rows. A pass's last batch may be short."""
    size = training.batch_size
    per_pass = math.ceil(len(rows) / size)
    if per_pass == 0:
        return []
    steps = training.steps or per_pass * (training.epochs or 1)
    if per_pass == 1:
        return [rows] * steps
    stream = randomness.public("batches", client=client, round=round)
    batches: list[Indices] = []
    while len(batches) < steps:
        shuffled = rows[stream.permutation(len(rows))]
        batches += [shuffled[start : start + size] for start in range(0, len(rows), size)]
    return batches[:steps]


class LocalSgd(ClientHalf):
    """Trains from the server's model and answers with the change in the weights."""

    tasks = ("classification", "regression")
    runs_dp_sgd = True

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        task, data, training = site.supervised, site.data, site.training
        augmentation = augmentation_for(training.augmentation, data)
        if not augmentation:
            task, data = task.behind_front(data, site.partition.rows)
        kernel, self.kernel_note = choose_kernel(task, data, site.device)
        self._trainer = Trainer(kernel, data, training, augmentation)
        self._least_batch = least_batch(task, data)
        if isinstance(kernel, BatchedKernel):
            batch_size = min(training.batch_size, int(site.partition.sizes.max()))
            self.chunk_size = kernel.clients_at_once(batch_size)
            self.fills_a_turn_alone = kernel.is_filled_by(batch_size)
            # A subclass may keep things on itself between the steps of a turn.
            is_plain = type(self).updates is LocalSgd.updates
            self.runs_on_threads = is_plain and kernel.device == "cpu"
            self.leaves_updates_on_device = is_plain and kernel.device != "cpu"
            self.row_arrays = (site.data.inputs, data.inputs, data.labels) if is_plain else ()
        self.device = kernel.device
        if task is not site.task:
            self.kernel_note += "; the frozen first layers ran once for each row"

    @classmethod
    def check(cls, site: Site) -> None:
        augmentation_for(site.training.augmentation, site.data)

    def work(self, client: int, round: int) -> tuple[Indices, float]:
        batches = self._batches(client, round)
        return np.unique(np.concatenate(batches)), self._step_size(round) * len(batches)

    def updates(self, turn: Turn) -> Floats:
        return self.train(turn)

    def updates_on_device(self, turn: Turn, corrections: Floats | None = None) -> Tensor:
        if turn.samplers and corrections is not None:
            raise ValueError("DP-SGD takes no corrections. Set `runs_dp_sgd = False` in this half.")
        is_corrected = corrections is not None and np.any(corrections)
        job = TrainingJob(
            starts=turn.models,
            learning_rate=self._step_size(turn.round),
            proximal_mu=[float(config.get("proximal-mu", 0)) for config in turn.configs],
            coins=Coins.of_clients(self.site.randomness, turn.clients, turn.round),
            corrections=np.asarray(corrections, np.float32) if is_corrected else None,
        )
        if turn.samplers:
            return self._trainer.train_privately(job, turn.samplers)
        return self._trainer.train(job, [self._batches(c, turn.round) for c in turn.clients])

    def steps(self, client: int, round: int) -> int:
        return len(self._batches(client, round))

    def train(self, turn: Turn, corrections: Floats | None = None) -> Floats:
        """`corrections`, [k, d], is added to each client's gradient in every step."""
        return self.updates_on_device(turn, corrections).cpu().numpy()

    def _step_size(self, round: int) -> float:
        training, rounds = self.site.training, self.site.scheduled_rounds
        return self.step_size(training) * (training.step_share(round, rounds) if rounds else 1)

    def _batches(self, client: int, round: int) -> list[Indices]:
        site, rows = self.site, self.site.partition.rows_of(client)
        batches = client_batches(rows, site.training, site.randomness, client, round)
        return [batch for batch in batches if len(batch) >= self._least_batch]


class Gradient(LocalSgd):
    """Answers with minus the gradient on one batch, and leaves the learning rate to the server."""

    takes_one_step = True
    ignores = ("optimizer", "momentum")

    def __init__(self, site: Site) -> None:
        plain = site.training.model_copy(update=dict.fromkeys(self.ignores))
        super().__init__(replace(site, training=plain))

    @classmethod
    def step_size(cls, training: TrainingSettings) -> float:
        return 1.0
