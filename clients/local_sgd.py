"""The client halves that train by SGD, and DP-SGD for k clients at once."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedpriv.arrays import Floats, Indices
from fedpriv.engine.client_half import ClientHalf, Site, Turn
from fedpriv.experiment.settings import TrainingSettings
from fedpriv.privacy.clipping import clip_factors
from fedpriv.privacy.dp_sgd import DpSgdSampler
from fedpriv.randomness import Randomness, Stream

from .kernel import Kernel, LoopKernel, TrainingJob
from .stacked_kernel import StackedKernel
from .stacked_layers import NotStackableError

_WEIGHTS_AT_ONCE = 750_000
_ROWS_AT_ONCE = 2_000
# Leaves room for rounding the sum to float32.
_ROUNDING_MARGIN = 1 - 1e-5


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


def clipped_sum(
    kernel: Kernel, job: TrainingJob, weights: Floats, persons: dict[int, Indices], clip_norm: float
) -> Floats:
    """Each person passes through the kernel as a client of their own, so no module can mix two.

    `persons` holds each one's rows. A gradient that is not finite counts as zero.
    """
    total = np.zeros(weights.size)
    for some in _chunks(persons, max(_WEIGHTS_AT_ONCE // weights.size, 1)):
        one_step = replace(
            job,
            starts=[weights] * len(some),
            batches=[[persons[person]] for person in some],
            learning_rate=1.0,
            proximal_mu=[0.0] * len(some),
            weight_decay=0.0,
            clients=some,
        )
        for descent in kernel.train(one_step).astype(np.float64):
            if np.isfinite(norm := np.sqrt(np.einsum("i,i->", descent, descent))):
                longest = np.float64(max(norm, clip_norm))
                total -= descent * clip_factors(longest, clip_norm, _ROUNDING_MARGIN)
    return total.astype(np.float32)


def _chunks(persons: dict[int, Indices], most: int) -> Iterator[list[int]]:
    """Groups persons of like size, since a kernel pads all to the first one's rows."""
    waiting = sorted(persons, key=lambda person: -len(persons[person]))
    start = 0
    while start < len(waiting):
        count = min(max(_ROWS_AT_ONCE // len(persons[waiting[start]]), 1), most)
        yield waiting[start : start + count]
        start += count


def train_privately(kernel: Kernel, job: TrainingJob, samplers: list[DpSgdSampler]) -> Floats:
    """Returns each client's update. The guards choose the batches, so the job's are unused."""
    starts = torch.from_numpy(np.stack(job.starts))
    # Kept apart from the start, so that a small step is not lost to rounding.
    updates = torch.zeros_like(starts)
    if job.randomness.secure:
        # The claim does not need dropout masks to be secret, but nobody needs to know them.
        job = replace(job, randomness=Randomness(job.randomness.secret("layers").below(2**192)))
    for step in range(max(sampler.steps for sampler in samplers)):
        active = [row for row, sampler in enumerate(samplers) if step < sampler.steps]
        weights = starts + updates if len(active) == len(samplers) else (starts + updates)[active]
        stepping = {job.clients[row]: samplers[row] for row in active}
        clipped_sums = _sums_of_persons if samplers[0].by_person else _sums_of_records
        sums = clipped_sums(kernel, job, weights, stepping, step)
        for row, total, current in zip(active, sums, weights, strict=True):
            samplers[row].add_noise(total.numpy())
            update = updates[row]
            # These two terms depend on the model alone, so they need no clip.
            if mu := job.proximal_mu[row]:
                update *= 1 - job.learning_rate * mu
            if job.weight_decay:
                update.sub_(current, alpha=job.learning_rate * job.weight_decay)
            update.sub_(total, alpha=job.learning_rate / samplers[row].expected_batch)
    return updates.numpy()


def _sums_of_records(
    kernel: Kernel,
    job: TrainingJob,
    weights: torch.Tensor,
    samplers: dict[int, DpSgdSampler],
    step: int,
) -> torch.Tensor:
    batches = [sampler.next_batch() for sampler in samplers.values()]

    def streams_of(client: int, batch: Indices) -> Iterator[Stream]:
        for place in samplers[client].places_of(batch).tolist():
            yield job.randomness.public(f"layers {step} {place}", client=client, round=job.round)

    streams = map(streams_of, samplers, batches)
    clip_norm = next(iter(samplers.values())).clip_norm
    return kernel.clipped_sums(job.data, weights, batches, clip_norm, streams)


def _sums_of_persons(
    kernel: Kernel,
    job: TrainingJob,
    weights: torch.Tensor,
    samplers: dict[int, DpSgdSampler],
    step: int,
) -> torch.Tensor:
    sums = [
        clipped_sum(
            kernel,
            replace(job, randomness=_for_persons(job.randomness, client, step)),
            own.numpy(),
            sampler.next_persons(),
            sampler.clip_norm,
        )
        for own, (client, sampler) in zip(weights, samplers.items(), strict=True)
    ]
    return torch.from_numpy(np.stack(sums))


def _for_persons(randomness: Randomness, client: int, step: int) -> Randomness:
    """Returns a source in which each of a client's persons stands where a client would."""
    return Randomness(randomness.public(f"layers {step}", client=client).below(2**192))


class LocalSgd(ClientHalf):
    """Runs SGD from the server's model and answers with the change in the weights."""

    tasks = ("classification", "regression")
    runs_dp_sgd = True

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        task, self._data = site.supervised.behind_front(site.data, site.partition.rows)
        self._step_size = self.step_size(site.training)
        self._kernel: Kernel
        try:
            if task.network.names or self._data.labels.ndim > 1:
                raise NotStackableError("its rows have named inputs or several labels")
            stacked = StackedKernel(task, self._data.input_shape, site.device)
        except NotStackableError as reason:
            self._kernel = LoopKernel(task)
            self.kernel_note = f"loop, because {reason}"
        else:
            self._kernel, self.kernel_note = stacked, "stacked"
            batch_size = min(site.training.batch_size, int(site.partition.sizes.max()))
            self.chunk_size = stacked.clients_that_fit(batch_size)
            if site.device != "cpu":
                self.kernel_note = f"stacked, on {site.device}"
                self.device = site.device
                self.leaves_updates_on_device = type(self).updates is LocalSgd.updates
        if task is not site.task:
            self.kernel_note += "; the frozen first layers ran once for each row"

    def work(self, client: int, round: int) -> tuple[Indices, float]:
        batches = self._batches(client, round)
        return np.unique(np.concatenate(batches)), self._step_size * len(batches)

    def updates(self, turn: Turn) -> Floats:
        return self.train(turn)

    def updates_on_device(self, turn: Turn) -> Tensor:
        assert isinstance(self._kernel, StackedKernel)
        return self._kernel.train_on_device(self._job(turn, None))

    def steps(self, client: int, round: int) -> int:
        return len(self._batches(client, round))

    def train(self, turn: Turn, corrections: Floats | None = None) -> Floats:
        """`corrections`, [k, d], is added to each client's gradient in every step."""
        if turn.samplers and corrections is not None:
            raise ValueError("DP-SGD takes no corrections. Set `runs_dp_sgd = False` in this half.")
        job = self._job(turn, corrections)
        if turn.samplers:
            return train_privately(self._kernel, job, turn.samplers)
        return self._kernel.train(job)

    def _job(self, turn: Turn, corrections: Floats | None) -> TrainingJob:
        site = self.site
        batches = [self._batches(c, turn.round) for c in ([] if turn.samplers else turn.clients)]
        return TrainingJob(
            data=self._data,
            starts=turn.models,
            batches=batches,
            learning_rate=self._step_size,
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
