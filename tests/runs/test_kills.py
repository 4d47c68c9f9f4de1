"""Real processes, killed at random moments. Each is forked from one that has done the imports."""

import itertools
import multiprocessing
import random
import sys
import time
from contextlib import contextmanager

import pytest
from resumable import EXPERIMENTS, differences, results_in, run_in_child

import fedpriv
from fedpriv.runs.folder import RunFolder
from support import CENTRAL

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot fork"),
]

STRATEGIES = ("fedavg", "fedceo", "cafcor", "private-fedrep", "secemb")
PATIENCE = 120


@contextmanager
def child(experiment, changes, folder, seconds_between_checkpoints=0.02):
    """Yields a run's process once it holds the folder, and kills it afterwards if it lives."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["fedpriv.runs.runner", "matplotlib.figure", "matplotlib.backends.backend_svg"]
    )
    lock = folder / "run.lock"
    lock.unlink(missing_ok=True)
    arguments = (experiment, changes, folder, seconds_between_checkpoints)
    process = context.Process(target=run_in_child, args=arguments)
    process.start()
    try:
        wait_until(lambda: lock.exists() or not process.is_alive())
        yield process
    finally:
        process.kill()
        process.join()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def kill_and_resume(tiny, tmp_path, name, kills):
    """Kills that many runs. Half of them are ones that had been resumed."""
    changes, moments = EXPERIMENTS[name] | {"rounds": 30}, random.Random(name)
    with child(tiny, changes, tmp_path / name) as process:
        began = time.monotonic()
        process.join(PATIENCE)
        seconds = time.monotonic() - began
    expected, folders = results_in(tmp_path / name), (f"{name} {n}" for n in itertools.count())
    while kills:
        folder = tmp_path / next(folders)
        for _ in range(min(kills, 2)):
            with child(tiny, changes, folder, moments.choice([0, 0.02, 30])) as process:
                process.join(moments.uniform(0, seconds))
            assert process.exitcode in (0, -9)
            if process.exitcode == 0:
                break
            kills -= 1
            print(f"{name}: killed with {sorted(path.name for path in folder.iterdir())}")
        fedpriv.run(tiny, overrides=changes, out=folder, resume=True)
        assert differences(folder, expected) == []


@pytest.mark.parametrize("name", ["fedavg local", "cafcor correlated"])
def test_a_killed_run_resumes_to_the_same_bytes(tiny, tmp_path, name):
    kill_and_resume(tiny, tmp_path, name, kills=2)


@pytest.mark.long
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_ten_kills_of_each_strategy_resume_to_the_same_bytes(tiny, tmp_path, strategy):
    names = [name for name in EXPERIMENTS if name.startswith(strategy)]
    for place, name in enumerate(names):
        kill_and_resume(tiny, tmp_path, name, kills=len(range(place, 10, len(names))))


def test_a_folder_has_one_writer_until_that_is_killed(tiny, tmp_path, command):
    folder, changes = tmp_path / "run", CENTRAL | {"rounds": 10**6}
    with child(tiny, changes, folder):
        wait_until((folder / "checkpoint.safetensors").exists)
        second = command("run", "--out", folder, "--resume")
        assert (second.status, "Another run is writing" in second.err) == (2, True)
        assert (folder / "run.lock").exists()
    with RunFolder(folder, resume=True).create() as ledger:
        assert b'"type":"admit"' in ledger.readline()
