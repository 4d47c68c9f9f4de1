"""Makes a simulated run's clients and strategy misbehave, in chosen rounds."""

from contextlib import contextmanager

import numpy as np
import pytest
from flwr.app import ArrayRecord

from fedpriv.engine import wire
from fedpriv.runs import runner
from fedpriv.simulation.transport import SimulatedTransport
from fedpriv.strategies.fedavg import FedAvg
from support import read_lines

OF_CLIENTS = ("silent", "nan", "short", "twice", "stale")
OF_THE_SERVER = ("drift", "overflow")
SMALL = {"name": "synthetic-regression", "clients": 6, "rows_per_client": 10}


def small(rounds=6, **tables):
    """An experiment whose round takes a few milliseconds."""
    usual = {"privacy": {"mode": "none"}, "evaluation": {"every": 0, "per_client": False}}
    return {"rounds": rounds, "data": SMALL, "model": {"name": "linear"}} | usual | tables


def _spoilt(reply, fault):
    if fault in ("nan", "short") and wire.has_vector(reply):
        vector = wire.vector_of(reply)
        bad = np.full(vector.shape, np.nan, "f4") if fault == "nan" else vector[:-1]
        reply.content[wire.ARRAYS] = wire.pack(bad)
    elif fault == "garbled":
        reply.content[wire.PROTOCOL] = ArrayRecord()
    elif fault == "stale":
        reply.metadata.__dict__["_reply_to_message_id"] = "an earlier one"
    return [] if fault == "silent" else [reply] * (2 if fault == "twice" else 1)


@contextmanager
def faults(of_clients=None, of_the_server=None):
    """Takes {(round, client): fault} and {round: fault}. Yields each (round, client) asked."""
    carry, play, asked = SimulatedTransport.deliver, FedAvg.play_round, set()

    def carry_badly(grid, messages):
        rounds = {m.metadata.dst_node_id: wire.config_of(m).get(wire.ROUND) for m in messages}
        asked.update((round, wire.client_of(node)) for node, round in rounds.items())
        for chunk in carry(grid, messages):
            places = ((rounds[r.metadata.src_node_id], wire.sender_of(r)) for r in chunk)
            spoilt = map(_spoilt, chunk, map((of_clients or {}).get, places))
            yield [reply for replies in spoilt for reply in replies]

    def play_badly(strategy, round, arrays, grid):
        fault = (of_the_server or {}).get(round)
        if fault == "drift":
            noise = grid._cohort.noise
            noise.clip_norm = 2 * (noise.clip_norm or 1)
        model, metrics = play(strategy, round, arrays, grid)
        return (wire.pack(wire.unpack(arrays) + np.inf) if fault == "overflow" else model), metrics

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SimulatedTransport, "deliver", carry_badly)
        # Each client then sends a message of its own, which can be spoilt.
        patch.setattr(SimulatedTransport, "sums_in_chunks", False)
        patch.setattr(FedAvg, "play_round", play_badly)
        patch.setattr(runner, "render_page", lambda *_: "report")
        yield asked


def rounds_with(folder, kind, action=None):
    """Returns the round of each entry of that type, or of each command with that action."""
    entries = (entry for entry in read_lines(folder / "ledger.jsonl") if entry["type"] == kind)
    return [entry["round"] for entry in entries if entry["body"].get("action") == action]
