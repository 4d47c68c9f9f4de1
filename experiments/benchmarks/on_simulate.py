"""The apps of on_flower.py, unchanged, through `fedpriv.simulate` in one process."""

from functools import partial
from typing import Any

import on_flower
import workload
from flwr.serverapp import ServerApp

import fedpriv


def run_on_our_grid(server_app: ServerApp, name: str, data: Any) -> None:
    fedpriv.simulate(server_app, on_flower.make_client_app(name, lambda: data), workload.CLIENTS)


if __name__ == "__main__":
    workload.main(partial(on_flower.measure, run=run_on_our_grid))
