"""Helpers that several test files share."""

import gzip
import json
from pathlib import Path

import numpy as np
from scipy import stats

import fedpriv
from fedpriv.assembly import server_for
from fedpriv.data.images import named
from fedpriv.engine import wire
from fedpriv.experiment.schema import load_experiment
from fedpriv.ledger.entries import Ledger
from fedpriv.models.network import flat_weights
from fedpriv.runs.preparation import prepare_site

ROOT = Path(__file__).parents[1]

# The share of seeds for which a statistical check would reject correct code.
FALSE_ALARM = 1e-6

CENTRAL = {"privacy.mode": "central", "privacy.noise_multiplier": 1.0, "privacy.clip_norm": 0.5}
LOCAL = CENTRAL | {"privacy.mode": "local"}


def write_idx(path, values):
    content = named.encode(np.asarray(values, dtype=np.uint8))
    path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)


def weights_of(run):
    return flat_weights(run.model).numpy().astype(np.float64)


def federation_of(experiment, overrides=None, ledger=None):
    loaded = load_experiment(experiment, overrides)
    return server_for(loaded, prepare_site(loaded), ledger or Ledger("test"))


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def has_normal_spread(noise, std):
    """A chi-squared test. With 7,850 values it accepts a deviation within 4% of `std`."""
    low, high = stats.chi2.interval(1 - FALSE_ALARM, df=noise.size)
    return low < np.sum((noise.astype(np.float64) / std) ** 2) < high


def are_uncorrelated(vectors):
    """Tests every pair, and shares the false-alarm rate among the pairs."""
    pairs = np.triu_indices(len(vectors), 1)
    limit = stats.norm.isf(FALSE_ALARM / 2 / len(pairs[0])) / np.sqrt(len(vectors[0]))
    return np.abs(np.corrcoef(vectors)[pairs]).max() < limit


def reference_cases(name):
    return json.loads((ROOT / "tests/vectors" / name).read_text())["cases"]


def charges_in(folder):
    entries = read_lines(folder / "ledger.jsonl")
    return [entry["body"] for entry in entries if entry["type"] == "charge"]


def tapped(federation, *, to_nodes=None, to_server=None):
    """Returns a list that will hold each (instruction, reply) that crosses the simulated network.

    `to_nodes` and `to_server` may change a message in place, and lose it by returning False.
    """
    carry, seen = federation.transport.deliver, []
    federation.transport.sums_in_chunks = False

    def passing(change, messages):
        return [message for message in messages if not change or change(message) is not False]

    def carry_and_record(messages, spec=None):
        asked = {message.metadata.dst_node_id: message for message in passing(to_nodes, messages)}
        for chunk in carry(list(asked.values())):
            replies = passing(to_server, chunk)
            seen.extend((asked[reply.metadata.src_node_id], reply) for reply in replies)
            yield replies

    federation.transport.deliver = carry_and_record
    return seen


def uploads_in(seen):
    """Returns the vector that each client sent last."""
    return {wire.sender_of(r): wire.vector_of(r) for _, r in seen if wire.has_vector(r)}


def played(experiment, overrides=None, rounds=1, **taps):
    """Returns a federation after some rounds, and the messages that they took."""
    federation = federation_of(experiment, overrides)
    seen = tapped(federation, **taps)
    while federation.round < rounds:
        federation.run_round()
    return federation, seen


def next_grid(server):
    """Returns the Grid of the server's next round, for a test to use in the strategy's place."""
    server.charge(cohort := server.sample(server.round + 1))
    return server.grid_for(cohort)


def has_uniform_bytes(words):
    """A chi-squared test of each byte of a word, with the false-alarm rate shared among them."""
    columns = np.ascontiguousarray(words).view(np.uint8).reshape(words.size, -1).T
    chances = [stats.chisquare(np.bincount(column, minlength=256)).pvalue for column in columns]
    return min(chances) > FALSE_ALARM / len(chances)


def leakage_of(experiment, *attacks, **overrides):
    """Returns the summary's entry for each attack, or the only one. "a__b" stands for "a.b"."""
    changes = {key.replace("__", "."): value for key, value in overrides.items()}
    found = fedpriv.run(experiment, overrides=changes | {"attacks": attacks}).summary["leakage"]
    return found if len(found) > 1 else found[0]


def local_noise(multiplier, **more):
    return {"mode": "local", "noise_multiplier": multiplier, "clip_norm": 1.0, **more}
