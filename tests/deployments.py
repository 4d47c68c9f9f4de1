"""Writes small deployments, and runs their real parties in this process or over real daemons."""

import json
import shlex
import socket
import subprocess
import sys
import time
import tomllib
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import tomli_w
from flwr.app import ConfigRecord, Message, RecordDict
from safetensors.numpy import load_file

import fedpriv
from fedpriv.deploy import layout, project
from fedpriv.deploy.adapting import adapt
from fedpriv.deploy.agreement import Agreement
from fedpriv.deploy.drivers import run_folder
from fedpriv.deploy.node_app import NodeApp
from fedpriv.deploy.party_settings import read_server_settings, read_site_settings
from fedpriv.deploy.progress import Journal
from fedpriv.deploy.project import write_next_run
from fedpriv.deploy.server import Coordinator
from fedpriv.engine import wire
from fedpriv.watcher import Watcher
from support import ROOT

FIRST_NODE = 7000
NO_NOISE = {"noise_multiplier": 0.0, "clip_norm": 1.0}


def images(folder, clients=2, **tables):
    return {
        "rounds": 2,
        "data": {"name": "fashion-mnist", "path": str(folder), "clients": clients},
        "privacy": {"mode": "none"},
        **tables,
    }


def five_strategies(folder):
    """Each with its own protocol, and with the noise off."""
    mlp = {"name": "mlp", "hidden": [8]}
    return {
        "fedavg": images(folder, 3, privacy={"mode": "distributed", **NO_NOISE}),
        "fedceo": images(
            folder,
            model=mlp,
            privacy={"mode": "central", **NO_NOISE},
            strategy={"name": "fedceo", "interval": 1, "threshold": 0.01},
        ),
        "cafcor": images(
            folder,
            3,
            privacy=NO_NOISE
            | {"mode": "correlated", "noise_multiplier": 1e-9, "correlated_multiplier": 1.0},
            strategy={"name": "cafcor", "rule": "mean", "momentum": 0.5},
        ),
        "private-fedrep": images(
            folder,
            model=mlp,
            privacy={"mode": "central", **NO_NOISE},
            strategy={"name": "private-fedrep"},
        ),
        "secemb": {
            "rounds": 2,
            "data": {"name": "ratings", "clients": 3, "items": 60},
            "privacy": {"mode": "none"},
            "strategy": {"name": "secemb", "min_cohort": 2},
        },
    }


def free_port():
    """Returns a port whose successor is free too."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as first:
            port = first.getsockname()[1]
            try:
                socket.create_server(("127.0.0.1", port + 1)).close()
            except OSError:
                continue
            return port


def write(folder, experiment, *, own=None):
    reach = project.Reach(host=None, port=free_port())
    project.write_trial(folder, adapt(experiment, {}, own), reach)
    return folder


def write_next(folder, experiment):
    write_next_run(folder, adapt(experiment, {}, None))


def edit(path, **changes):
    table = tomllib.loads(path.read_text()) | changes
    path.write_text(tomli_w.dumps({k: v for k, v in table.items() if v is not None}))


def node_app(party):
    return NodeApp(party, read_site_settings(party))


def ledger_of(party):
    """Returns the site's own entries, by their runs' ids."""
    settings = read_site_settings(party)
    runs = json.loads((party / settings.ledger).read_text())["runs"]
    keys = ((key, *key.partition("/")) for key in runs)
    return {run: runs[key] for key, run, _, site in keys if site in ("", settings.name)}


def largest_difference(folder, experiment):
    """Compares a deployment's model with the simulation's, which must have moved."""
    deployed = load_file(run_folder(folder / "server") / "model.safetensors")
    simulated = fedpriv.run(experiment).model.state_dict()
    earlier = fedpriv.run(experiment, overrides={"rounds": 1}).model.state_dict()
    assert max((simulated[name] - earlier[name]).abs().max() for name in simulated) > 1e-4
    return max(np.abs(deployed[name] - simulated[name].numpy()).max() for name in simulated)


class DirectLink(wire.SynchronousGrid):
    """Stands in for the SuperLink: it hands each message straight to its node's app."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.bundle = Agreement.read(folder / "server")
        self.ids = {
            n: FIRST_NODE - place for place, n in enumerate(self.bundle.federation_file.members)
        }
        self.apps = {name: node_app(folder / layout.slug(name)) for name in self.ids}
        self.seen = []
        # May change a message on its way, or return False to lose it.
        self.meddle = lambda name, message: None
        self.fault, self._arrived = None, {}

    def get_node_ids(self):
        return [self.ids[name] for name in self.apps]

    def exchange(self, messages):
        names, replies = {node: name for name, node in self.ids.items()}, []
        for message in map(wire.private_copy, messages):
            name = names[message.metadata.dst_node_id]
            if self.meddle(name, message) is not False:
                replies.append(self.apps[name].answer(message, self.bundle.digest))
                self.seen.append(
                    (
                        name,
                        message,
                        wire.private_copy(replies[-1])
                        if replies[-1].has_content()
                        else replies[-1],
                    )
                )
        return replies

    def connections(self):
        return dict.fromkeys(self.apps, "")

    def send(self, messages, seconds):
        for name, message in messages.items():
            sent = Message(message.content, self.ids[name], message.metadata.message_type)
            for reply in self.send_and_receive([sent]):
                self._arrived[name] = reply

    def collect(self):
        arrived, self._arrived = self._arrived, {}
        return arrived

    def withdraw(self):
        self._arrived = {}

    def close(self):
        pass

    def ask(self, name, round, size=7850, kind="train", **config):
        """Sends what a server of one's own making might."""
        config = ConfigRecord({wire.ROUND: round, **config})
        content = RecordDict({"arrays": wire.pack(np.zeros(size, np.float32)), "config": config})
        return self.send_and_receive([Message(content, self.ids[name], kind)])[0]

    def run(self, **changes):
        with self.server(**changes) as server:
            return server.run(Watcher())

    @contextmanager
    def server(self, **changes):
        party = self.folder / layout.SERVER
        settings = read_server_settings(party).model_copy(update=changes)
        # The server's clock moves only when it sleeps, so no deadline depends on the machine.
        self.now, self._arrived = 0.0, {}

        def sleep(seconds):
            self.now += 10 * seconds

        clock = SimpleNamespace(sleep=sleep, monotonic=lambda: self.now)
        with patch("fedpriv.deploy.site_transport.time", clock):
            yield Coordinator(party, settings, self, Journal(party, self.bundle.digest))


def fedpriv_command(*arguments, timeout=900):
    command = [sys.executable, "-m", "fedpriv", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout)


def logs_of(folder):
    return "\n".join(
        f"{path}:\n{path.read_text()[-2000:]}" for path in folder.glob("*/state/log.txt")
    )


def wait_until(condition, explain=lambda: "", seconds=600):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.1)
    return found


def manual_commands(page="deployment.md"):
    lines = (ROOT / "docs/guides" / page).read_text(encoding="utf-8").splitlines()
    return [shlex.split(line)[2:] for line in lines if line.startswith("$ fedpriv ")]
