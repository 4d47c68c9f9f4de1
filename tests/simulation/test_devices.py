"""The code for a GPU, as far as it can run without one, and on one if there is one.

torch's "meta" stands in for a second device, and "cpu:0" takes a GPU's path with real numbers.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fedpriv
from fedpriv.clients.training.batched_kernel import BatchedKernel
from fedpriv.engine import client
from fedpriv.simulation import backends
from fedpriv.tasks.supervised import Loss
from training_jobs import MODELS, clipped_sums, make_job, trainer_for

NOISY = {"privacy.noise_multiplier": 1.0, "privacy.clip_norm": 0.05}
CENTRAL = NOISY | {"privacy.mode": "central"}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


class OneDevice(TorchDispatchMode):
    """Fails on arithmetic that mixes devices, and notes each result that leaves "meta"."""

    def __init__(self):
        super().__init__()
        self.fetched = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options = options or {}
        tensors = [t for t in tree_leaves((arguments, options)) if isinstance(t, torch.Tensor)]
        assert len({tensor.device for tensor in tensors if tensor.dim()}) <= 1, function
        if tensors and tensors[0].is_meta:
            if function is torch.ops.aten._local_scalar_dense.default:
                return True
            if options.get("device") == torch.device("cpu"):
                self.fetched.append(tuple(tensors[0].shape))
                return torch.zeros(tensors[0].shape, dtype=tensors[0].dtype)
        return function(*arguments, **options)


@pytest.mark.parametrize("kind", ["one start", "proximal", "corrected"])
@pytest.mark.parametrize("model", ["mlp", "cnn", "unusual"])
def test_training_clipping_and_summing_stay_on_the_device(model, kind):
    make, shape = MODELS[model]
    task, job = make_job(make, shape, [3, 0, 8], mu=float(kind == "proximal"))
    if kind == "one start":
        job = replace(job, starts=[job.starts[0]] * 3)
    if kind == "corrected":
        job = replace(job, corrections=np.stack(job.starts))
    kernel = BatchedKernel(replace(task, loss=Loss(class_weights=(1.0,) * 10)), "meta")
    with OneDevice() as watch:
        updates = trainer_for(kernel, job).train(job.for_trainer(), job.batches)
        assert updates.is_meta
        assert not watch.fetched
        client.clipped_sum(updates, 1.0, [1.0] * 3)
    assert watch.fetched == [(task.size,), (3,)]


@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_records_are_clipped_on_the_device(model):
    make, shape = MODELS[model]
    task, job = make_job(make, shape, [3, 0, 8])
    kernel = BatchedKernel(task, "meta")
    with OneDevice() as watch:
        clipped_sums(kernel, job, [np.arange(n) for n in (3, 0, 5)], 1.0)
    assert watch.fetched == [(3, task.size)]


def test_the_devices_sum_clips_each_row_and_zeroes_the_bad():
    rows = torch.tensor([[3, 4], [0.3, 0], [np.nan, 1], [np.inf, 0], [0, 0], [3e38, 0]])
    total, norms = client.clipped_sum(rows, 1.0, [1.0] * 6)
    assert total == pytest.approx([1.9, 0.8])
    assert norms[:2] == pytest.approx([5, 0.3])
    assert client.clipped_sum(rows[:5], None, [2, 1, 1, 1, 1])[0] == pytest.approx([6.3, 8])


@pytest.mark.parametrize("device", ["cpu:0", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(
    ("changes", "sums_there"),
    [
        ({"data.partition": "quantity"}, True),
        (CENTRAL | {"model.name": "mlp"}, True),
        (CENTRAL | {"privacy.clipping": "adaptive", "data.clients": 100}, True),
        (CENTRAL | {"privacy.randomizer": "laplace"}, False),
        (NOISY | {"privacy.mode": "local"}, False),
        (NOISY | {"privacy.mode": "local", "privacy.unit": "record"}, False),
        ({"strategy.rule": "median"}, False),
    ],
    ids=str,
)
def test_a_run_on_a_device_is_the_cpus_run(tiny, monkeypatch, device, changes, sums_there):
    expected, calls, add = fedpriv.run(tiny, overrides=changes), [], client.clipped_sum
    monkeypatch.setattr(backends, "check_device", lambda _: None)
    monkeypatch.setattr(client, "clipped_sum", lambda *given: calls.append(1) or add(*given))
    found = fedpriv.run(tiny, overrides=changes | {"engine.device": device})
    assert bool(calls) == sums_there
    assert found.summary["engine"]["kernel"] == f"batched, on {device}"
    assert found.summary["privacy"] == expected.summary["privacy"]
    assert found.summary["cost"]["bytes_up"] == expected.summary["cost"]["bytes_up"]
    torch.testing.assert_close(
        found.model.state_dict(), expected.model.state_dict(), rtol=1e-3, atol=1e-5
    )


def test_a_model_that_cannot_use_the_device_says_so(tiny, monkeypatch):
    monkeypatch.setattr(backends, "check_device", lambda _: None)
    changes = {"engine.device": "cpu:0", "model.name": "sample_plugins:WithNoise"}
    warnings = fedpriv.run(tiny, overrides=changes).summary["warnings"]
    assert any("has no effect" in warning and "loop" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("device", "gpus", "message"),
    [("cuda", 0, "sees 0 GPUs"), ("cuda:2", 2, "sees 2 GPUs"), ("gpu", 1, "is unknown")],
)
def test_a_missing_gpu_is_refused_at_once(tiny, tmp_path, monkeypatch, device, gpus, message):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with pytest.raises(fedpriv.InputError, match=message):
        fedpriv.run(tiny, out=tmp_path / "run", overrides={"engine.device": device})
    assert not (tmp_path / "run").exists()
