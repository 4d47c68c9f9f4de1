"""Runs on a real Ray, which the product starts on loopback."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import tomli_w

import fedpriv
from fedpriv import resources
from fedpriv.experiment.schema import load_experiment
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.runner import carry_out
from fedpriv.simulation.ray_runtime import ray_runtime
from fedpriv.watcher import Watcher
from support import CENTRAL, LOCAL

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not resources.ray_is_available(), reason="needs Ray"),
]

RESULTS = ("model.safetensors", "ledger.jsonl", "metrics.jsonl", "checkpoint.safetensors")


@pytest.fixture(autouse=True)
def _room_for_two_workers(monkeypatch):
    monkeypatch.setattr(resources, "machine_limits", lambda: (2, 10**10))


def living(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


@pytest.mark.parametrize(
    ("changes", "worker_counts"),
    [
        (
            CENTRAL | {"model.name": "cnn", "data.partition": "dirichlet", "data.clients": 40},
            [1, 2],
        ),
        pytest.param(
            LOCAL | {"model.name": "sample_plugins:with_dropout", "data.clients": 150},
            [2],
            marks=pytest.mark.long,
        ),
        (
            LOCAL
            | {
                "strategy.name": "two-exchanges",
                "data.clients": 150,
                "privacy.encoder": "quantise",
            },
            [2],
        ),
        (
            LOCAL
            | {
                "privacy.mode": "correlated",
                "privacy.masks": "pairwise",
                "strategy.name": "cafcor",
                "poisoning": {"name": "alie", "clients": 3},
                "model.name": "mlp",
                "data.clients": 30,
            },
            [2],
        ),
        pytest.param(
            LOCAL
            | {
                "privacy.unit": "record",
                "model.name": "cnn",
                "data.clients": 30,
                "training.batch_size": 4,
                "strategy": {"name": "fedceo", "personalize": True, "interval": 2},
            },
            [2],
            marks=pytest.mark.long,
        ),
    ],
    ids=["central-cnn", "local-dropout", "stateful", "cafcor", "fedceo-records"],
)
def test_one_seed_gives_the_same_bytes_on_any_workers_with_attacks_or_not(
    tiny, tmp_path, sample_plugins, changes, worker_counts
):
    changes = changes | {"sampling.rate": 0.8, "rounds": 3}
    attack = {"attacks": [{"name": "membership", "references": 2}]}
    here = fedpriv.run(tiny, overrides=changes | attack | {"engine.backend": "local"}, out="local")
    before = set(psutil.Process().children(recursive=True))
    for workers in worker_counts:
        engine = {"engine": {"backend": "ray", "workers": workers}}
        attacked = attack if workers == 2 else {}
        there = fedpriv.run(tiny, overrides=changes | engine | attacked, out=str(workers))
        assert there.summary["engine"]["backend"] == "ray"
        assert there.summary["leakage"] == (here.summary["leakage"] if attacked else [])
        for name in RESULTS:
            assert (tmp_path / str(workers) / name).read_bytes() == (
                tmp_path / "local" / name
            ).read_bytes()
        assert living(set(psutil.Process().children(recursive=True)) - before) == []


class WorkerKiller(Watcher):
    def round_ended(self, metrics):
        if metrics["round"] == 1:
            children = living(psutil.Process().children(recursive=True))
            self.victim = next(p for p in children if "ray::_Worker" in " ".join(p.cmdline()))
            self.victim.kill()


DIES_ONCE = """
import os, signal, pathlib
from fedpriv.clients.randomizers import Gaussian

class DiesOnce(Gaussian):
    def unit_noise(self, size, stream):
        if os.getpid() != {driver} and (mark := pathlib.Path({mark!r})).exists():
            mark.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().unit_noise(size, stream)
"""


@pytest.mark.long
def test_a_killed_worker_is_replaced_even_with_64_mb_of_shared_memory(
    tiny, tmp_path, caplog, monkeypatch
):
    """One dies in the middle of a chunk, and the next between two rounds."""
    monkeypatch.setattr("ray._private.utils.get_shared_memory_bytes", lambda: 64 * 2**20)
    (mark := tmp_path / "mark").touch()
    (tmp_path / "mine.py").write_text(DIES_ONCE.format(driver=os.getpid(), mark=str(mark)))
    changes = LOCAL | {"rounds": 3, "data.clients": 150, "strategy.name": "cafcor"}
    changes |= {"privacy.randomizer": "mine.py:DiesOnce"}
    fedpriv.run(tiny, overrides=changes | {"engine.backend": "local"}, out="local")
    on_ray = load_experiment(tiny, changes | {"engine": {"backend": "ray", "workers": 1}})
    carry_out(on_ray, RunFolder("ray"), killer := WorkerKiller())
    assert not mark.exists() and living([killer.victim]) == []
    assert caplog.text.count("died and was replaced") == 2
    for name in RESULTS:
        assert (tmp_path / "ray" / name).read_bytes() == (tmp_path / "local" / name).read_bytes()


def test_a_callers_ray_listens_on_loopback_outlives_failures_and_is_left_running(
    tiny, sample_plugins
):
    import ray

    on_ray = {"engine": {"backend": "ray", "workers": 1}, "rounds": 5}
    with ray_runtime(cpus=1, object_store_bytes=10**8):
        with pytest.raises(fedpriv.RunError, match=r"(?s)sample_plugins\.py.*ZeroDivisionError"):
            fedpriv.run(tiny, overrides=on_ray | {"strategy.name": "raising"})
        with pytest.raises(fedpriv.RunError, match="A Ray worker failed"):
            fedpriv.run(tiny, overrides=on_ray | {"strategy.name": "dying"})
        assert ray.is_initialized()
        addresses = set()
        for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                for link in process.net_connections():
                    addresses |= {end.ip for end in (link.laddr, link.raddr) if end}
        assert {address.removeprefix("::ffff:") for address in addresses} - {"::1"} == {"127.0.0.1"}
    assert not ray.is_initialized()


@pytest.mark.parametrize(
    ("moment", "number"),
    [
        ("starting", signal.SIGINT),
        ("training", signal.SIGINT),
        pytest.param("training", signal.SIGTERM, marks=pytest.mark.long),
    ],
)
def test_an_interrupt_leaves_a_run_folder_and_no_process(tiny, tmp_path, moment, number):
    endless = tiny | {"rounds": 100_000, "engine": {"backend": "ray"}}
    (tmp_path / "endless.toml").write_text(tomli_w.dumps(endless))
    metrics, started = tmp_path / "run/metrics.jsonl", set()
    arguments = [sys.executable, "-m", "fedpriv", "run", "endless.toml", "--out", "run"]
    # A shell's background job inherits "ignore SIGINT", and Python would keep that.
    with psutil.Popen(
        arguments,
        start_new_session=True,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            deadline = time.monotonic() + 180
            while not (started and (moment == "starting" or metrics.stat().st_size)):
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.05)
                started.update(process.children(recursive=True) if metrics.exists() else [])
            # A terminal sends Ctrl-C to the whole group; a scheduler signals the process.
            (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
            while process.poll() is None and time.monotonic() < deadline:
                with suppress(psutil.NoSuchProcess):
                    started.update(process.children(recursive=True))
                time.sleep(0.05)
            assert living(started) == []
        finally:
            for leftover in living([process, *started]):
                leftover.kill()
        errors = process.stderr.read().decode()
    assert process.returncode == 130
    assert "Traceback" not in errors
    assert fedpriv.load("run").summary["status"] == "interrupted"
