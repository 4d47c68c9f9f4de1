"""Counts what Python and NumPy hold, which unlike a process's size is the same on every machine."""

import gc
import threading
import tracemalloc

import psutil
import pytest
import torch
from resumable import EXPERIMENTS

import fedpriv
from fedpriv.experiment.schema import load_experiment
from fedpriv.runs.folder import RunFolder
from fedpriv.runs.runner import carry_out
from fedpriv.watcher import Watcher

pytestmark = pytest.mark.slow

# A round's line of metrics stays in memory. One copy of the tiny model would be 31,400 bytes.
BYTES_A_ROUND = 2000


@pytest.fixture
def held():
    """Returns the bytes in use, and the number of tensors, whose memory is not among them."""

    def count():
        gc.collect()
        tensors = sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects())
        return tracemalloc.get_traced_memory()[0], tensors

    tracemalloc.start()
    yield count
    tracemalloc.stop()


def growth_over_rounds(tiny, held, name, rounds):
    readings = []

    class Gauge(Watcher):
        def round_ended(self, metrics):
            if metrics["round"] in (rounds // 5, rounds):
                readings.append(held())

    changes = EXPERIMENTS[name] | {"rounds": rounds, "evaluation.every": 10, "attacks": []}
    carry_out(load_experiment(tiny, changes), RunFolder("run"), Gauge())
    (early, early_tensors), (late, late_tensors) = readings
    assert late_tensors == early_tensors
    return (late - early) / (rounds - rounds // 5)


def test_a_round_leaves_only_its_line_of_metrics(tiny, held):
    assert growth_over_rounds(tiny, held, "fedavg central", 100) < BYTES_A_ROUND


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    [
        "fedavg distributed",
        "fedceo personal",
        "cafcor correlated",
        "private-fedrep heads",
        "secemb distributed",
    ],
)
def test_a_thousand_rounds_leave_only_their_metrics(tiny, held, name):
    print(name, growth := growth_over_rounds(tiny, held, name, 1000), "bytes a round")
    assert growth < BYTES_A_ROUND


def test_ten_runs_leave_no_memory_file_thread_or_process(tiny, held, monkeypatch):
    monkeypatch.setattr("fedpriv.runs.runner.render_page", lambda *_: "report")
    process, readings = psutil.Process(), []
    for seed in range(10):
        changes = EXPERIMENTS["fedavg none"] | {"rounds": 2, "seed": seed}
        fedpriv.run(tiny, overrides=changes, out=str(seed))
        if seed in (2, 9):
            others = len(process.open_files()), threading.active_count(), process.children()
            readings.append((*held(), *others))
    (early, *before), (late, *after) = readings
    print(late - early, "bytes in seven runs")
    assert after == before
    # The data of one run takes 1.2 MB.
    assert late - early < 200_000
