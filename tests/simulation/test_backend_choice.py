"""Sizing Ray and deciding on it, with the machine's limits and Ray itself stood in for."""

from contextlib import closing
from types import SimpleNamespace

import pytest

import fedpriv
from fedpriv import resources
from fedpriv.simulation import backends
from fedpriv.simulation.backends import Timing, repays_start
from fedpriv.simulation.transport import LocalBackend
from fedpriv.simulation.worker_pool import this_machine
from support import CENTRAL, weights_of

pytestmark = pytest.mark.skipif(not resources.ray_is_available(), reason="needs Ray")

CNN_ROUND = Timing(seconds=1.4, chunks=17, reply_bytes=19 * 10**6)


@pytest.mark.parametrize(
    ("timing", "workers", "left", "expected"),
    [
        (CNN_ROUND, 2, 100, True),
        (CNN_ROUND, 2, 10, False),
        (CNN_ROUND, 1, 10**6, False),
        (Timing(seconds=5.0, chunks=1, reply_bytes=10**6), 8, 10**6, False),
        (Timing(seconds=0.02, chunks=2, reply_bytes=10**8), 2, 10**6, False),
    ],
    ids=["long", "short", "one-worker", "one-chunk", "all-traffic"],
)
def test_ray_is_chosen_only_if_it_repays_its_start(timing, workers, left, expected):
    assert repays_start([timing], workers=workers, exchanges_left=left) is expected


class PretendRay(LocalBackend):
    name = "ray"
    fails = False

    def __init__(self, pool):
        pass

    def load(self, app):
        if self.fails:
            raise fedpriv.RunError("No sockets here.")


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr(backends, "RayBackend", PretendRay)
    monkeypatch.setattr(resources, "visible_cpus", lambda: 2)
    return lambda cpus, memory: monkeypatch.setattr(
        resources, "machine_limits", lambda: (cpus, memory)
    )


@pytest.mark.parametrize(("fails", "backend"), [(False, "ray"), (True, "local")])
def test_auto_moves_to_ray_mid_run_or_says_why_not(tiny, machine, monkeypatch, fails, backend):
    machine(2, 10**10)
    changes = CENTRAL | {"rounds": 6, "engine.workers": 2}
    short = fedpriv.run(tiny, overrides=changes)
    assert short.summary["engine"]["backend"] == "local"
    monkeypatch.setattr(Timing, "saving", lambda _, workers: 100.0 * (workers - 1))
    monkeypatch.setattr(PretendRay, "fails", fails)
    long = fedpriv.run(tiny, overrides=changes)
    assert long.summary["engine"]["backend"] == backend
    assert any("No sockets" in warning for warning in long.summary["warnings"]) is fails
    assert (weights_of(long) == weights_of(short)).all()


@pytest.mark.parametrize(("cpus", "memory", "workers"), [(2, 10**11, 2), (64, 2.6e9, 3)])
def test_workers_are_capped_by_the_real_limits(tiny, machine, cpus, memory, workers):
    machine(cpus, int(memory))
    summary = fedpriv.run(tiny, overrides={"engine": {"backend": "ray", "workers": 64}}).summary
    (warning,) = (text for text in summary["warnings"] if "engine.workers = 64" in text)
    assert f"{cpus} CPUs" in warning
    assert f"At most {workers} will run" in warning


def test_too_little_memory_for_ray_fails_at_once_with_the_numbers(tiny, machine, tmp_path):
    machine(2, 6 * 10**8)
    with pytest.raises(fedpriv.InputError, match=r"needs 1\.3 GB .* 0\.6 GB are free"):
        fedpriv.run(tiny, overrides={"engine.backend": "ray"}, out="run")
    assert not (tmp_path / "run").exists()
    assert (
        fedpriv.run(tiny, overrides={"engine.workers": 64})
        .summary["warnings"][0]
        .startswith("engine.workers = 64 is more than the 2 CPUs")
    )


def test_on_macos_the_store_has_the_most_that_ray_allows(machine, monkeypatch):
    from ray._private.ray_constants import MAC_DEGRADED_PERF_MMAP_SIZE_LIMIT as MOST

    asked = {}
    machine(2, 10**11)
    monkeypatch.setattr("ray.init", lambda **options: asked.update(options))
    monkeypatch.setattr(resources, "sys", SimpleNamespace(platform="darwin"))
    size = resources.size_ray(None, data_bytes=15 * 10**8, model_bytes=0, warn=print)
    with closing(this_machine(size)) as pool:
        pool.start()
    assert size.object_store_bytes > asked["object_store_memory"] == MOST
    with pytest.raises(fedpriv.InputError, match=r"needs 3\.2 GB .* at most 2\.1 GB"):
        resources.size_ray(None, data_bytes=3 * 10**9, model_bytes=0, warn=print)


def test_rays_workers_on_this_machine_are_as_many_as_its_gpus(machine, monkeypatch):
    asked, told = {}, []
    machine(8, 10**11)
    monkeypatch.setattr("ray.init", lambda **options: asked.update(options))
    size = resources.size_ray(4, data_bytes=0, model_bytes=0, warn=told.append, gpus=2)
    with closing(this_machine(size)) as pool:
        assert pool.start() == asked["num_gpus"] == 2
    assert "more than 2 GPUs" in told[0]


def test_without_ray_auto_stays_in_process(tiny, monkeypatch):
    monkeypatch.setattr(resources, "ray_is_available", lambda: False)
    assert fedpriv.run(tiny).summary["engine"]["backend"] == "local"
    with pytest.raises(fedpriv.InputError, match="needs Ray"):
        fedpriv.run(tiny, overrides={"engine.backend": "ray"})
