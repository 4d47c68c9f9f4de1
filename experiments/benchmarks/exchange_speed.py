"""How long one exchange of a deployment takes, with four sites as local processes behind nginx.

Each round is one exchange of a linear model, with one small step of training. The figures are from
the second round on. The CPU time is that of all services together, so the rest is waiting. Name
other environments' Pythons to measure their fedpriv beside this one.

    python experiments/benchmarks/exchange_speed.py [PYTHON ...]
"""

import itertools
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from turns import print_rows, spread

SITES, MEASURED = 4, 12
# More rounds than are measured, so that no service has ended by then
_EXPERIMENT = f"""\
rounds = {3 * MEASURED}
data = {{ name = "fashion-mnist-12k", clients = {SITES} }}
model = {{ name = "linear" }}
training = {{ steps = 1, batch_size = 10 }}
privacy = {{ mode = "local", noise_multiplier = 1.0, clip_norm = 1.0 }}
"""
_MOST_SECONDS = 900


def cpu_seconds(folder: Path) -> float:
    found = (process.info for process in psutil.process_iter(["cwd", "cpu_times"]))
    own = (info for info in found if Path(info["cwd"] or "/").is_relative_to(folder))
    return float(sum(sum(info["cpu_times"][:4]) for info in own))


def end_of_round(round: int, folder: Path) -> float:
    deadline = time.monotonic() + _MOST_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError):
            if (folder / "runs/timed/metrics.jsonl").read_bytes().count(b"\n") >= round:
                return time.monotonic()
        time.sleep(0.01)
    sys.exit(f"Round {round} did not end:\n{(folder / 'server/state/log.txt').read_text()}")


def measure(python: str) -> str:
    def deploy(*words: object) -> None:
        command = [python, "-P", "-m", "fedpriv", "deploy", *map(str, words)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as work:
        experiment, folder = Path(work, "timed.toml"), Path(work, "d").resolve()
        experiment.write_text(_EXPERIMENT)
        deploy("init", experiment, "--out", folder, "--port", port)
        deploy("up", folder, "--local", "--detach")
        try:
            ends, used = [end_of_round(1, folder)], cpu_seconds(folder)
            ends += [end_of_round(2 + more, folder) for more in range(MEASURED)]
            used = (cpu_seconds(folder) - used) / MEASURED
        finally:
            deploy("down", folder)
    seconds = [later - earlier for earlier, later in itertools.pairwise(ends)]
    return f"{spread(seconds, 2)} seconds, and {used:.2f} of CPU time"


if __name__ == "__main__":
    print_rows({python: measure(python) for python in (sys.executable, *sys.argv[1:])})
