"""Compression after the randomizer: what is sent, what the server makes of it, what it costs."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

import fedpriv
from fedpriv.attacks.harness.recorder import Recorder
from fedpriv.attacks.interface import Watch
from fedpriv.clients.encoders import Quantise, TopK
from fedpriv.engine import wire
from fedpriv.experiment.schema import load_experiment
from fedpriv.privacy.encoder import Encoder, decoded, encoded
from fedpriv.randomness import Randomness
from fedpriv.simulation.clients import answer_chunk
from support import CENTRAL, FALSE_ALARM, LOCAL, federation_of, played, uploads_in, weights_of

SIZE = 7850
QUANTISE = {"privacy.encoder": "quantise", "privacy.encoder_options": {"bits": 4}}
TOP = {"privacy.encoder": "top-k"}
UPDATES = arrays(np.float32, st.integers(1, 40), elements=st.floats(-1e6, 1e6, width=32))


class Inflating(Encoder):
    def payload_bytes(self, size):
        return 4 * size

    def encode(self, update, stream):
        return update.tobytes()

    def decode(self, payload, size):
        return 100 * np.frombuffer(payload, np.float32)


class Short(Inflating):
    def payload_bytes(self, size):
        return size


class Raising(Inflating):
    def decode(self, payload, size):
        return 1 / 0


def round_trip(encoder, update, seed=0):
    payload = encoded(encoder, update, Randomness(seed).public("coins"))
    return decoded(encoder, payload, update.size)


@given(UPDATES, st.integers(1, 16))
def test_quantising_moves_a_number_by_at_most_one_level(update, bits):
    encoder, reach = Quantise(bits=bits), float(np.abs(update).max())
    assert encoder.payload_bytes(update.size) == math.ceil(update.size * bits / 8) + 4
    error = np.abs(round_trip(encoder, update) - update).max()
    assert error <= reach * (2 / (2**bits - 1) + 1e-6) + 1e-44


def test_quantising_rounds_up_with_the_chance_that_makes_it_unbiased():
    # Two bits give the levels -3, -1, 1 and 3.
    values, copies = np.array([3.0, -2.5, 0.0, 1.2], dtype=np.float32), 20_000
    received = round_trip(Quantise(bits=2), np.tile(values, copies)).reshape(copies, 4)
    assert set(received[:, 0]) == {3}
    for column, chance in zip((1, 2, 3), (0.25, 0.5, 0.1), strict=True):
        ups = int(np.sum(received[:, column] > values[column]))
        assert stats.binomtest(ups, copies, chance).pvalue > FALSE_ALARM / 3


@given(UPDATES, st.floats(0.01, 1))
def test_top_k_keeps_the_largest_numbers_as_they_are(update, share):
    received, kept = round_trip(TopK(share=share), update), max(round(share * update.size), 1)
    assert np.array_equal(received[received != 0], update[received != 0])
    largest = np.sort(np.abs(update))[-kept:]
    assert np.array_equal(np.sort(np.abs(received))[-kept:], largest)
    assert np.count_nonzero(received) <= kept


def test_keeping_everything_without_noise_gives_the_clipped_update(tiny):
    clipped = {"privacy.clip_norm": 0.1}
    everything = TOP | {"privacy.encoder_options": {"share": 1.0}}
    plain, sparse = (fedpriv.run(tiny, overrides=clipped | more) for more in ({}, everything))
    assert np.array_equal(weights_of(plain), weights_of(sparse))
    assert [claim["epsilon"] for claim in sparse.summary["privacy"]] == [None, None]


def test_the_places_that_are_sent_are_chosen_after_the_noise(tiny):
    bare, sparse = (uploads_in(played(tiny, LOCAL | more)[1]) for more in ({}, TOP))
    for client, noisy in bare.items():
        assert np.array_equal(sparse[client], round_trip(TopK(), noisy))


@pytest.mark.parametrize(("encoder", "length"), [(QUANTISE, SIZE // 2 + 4), (TOP, 785 * 8)])
@pytest.mark.parametrize(
    "privacy",
    [
        LOCAL,
        LOCAL | {"privacy.unit": "record", "privacy.randomness": "secure"},
        LOCAL | {"privacy.mode": "correlated", "strategy.name": "cafcor"},
        CENTRAL | {"privacy.clipping": "adaptive"},
    ],
)
def test_it_cuts_the_bytes_and_changes_no_claim(tiny, privacy, encoder, length):
    plain, small = (fedpriv.run(tiny, overrides=privacy | more).summary for more in ({}, encoder))
    assert small["privacy"] == plain["privacy"]
    assert (plain["cost"]["bytes_up"], small["cost"]["bytes_up"]) == (40 * SIZE, 10 * length)
    assert small["mechanism"]["encoder"]["name"] == encoder["privacy.encoder"]


def test_eight_bits_give_nearly_the_same_model(tiny):
    start = federation_of(tiny).weights
    plain, small = (
        weights_of(fedpriv.run(tiny, overrides=more)) - start
        for more in ({}, {"privacy.encoder": "quantise"})
    )
    assert 0 < np.linalg.norm(small - plain) < 0.02 * np.linalg.norm(plain)


def test_the_server_clips_again_what_it_has_decoded(tiny):
    changes = CENTRAL | {"data.clients": 1, "privacy.encoder": Inflating}
    federation, seen = played(tiny, changes)
    assert np.linalg.norm(uploads_in(seen)[0]) > 1
    assert np.linalg.norm(federation.cohort.revealed_sum) == pytest.approx(0.5)


@pytest.mark.parametrize(
    "bad", [np.full(785 * 8, 255, np.uint8), np.zeros(7, np.uint8), np.ones(SIZE, np.float32)]
)
@pytest.mark.parametrize("changes", [CENTRAL, LOCAL | {"strategy.rule": "median"}])
def test_bytes_that_do_not_decode_count_as_no_reply(tiny, changes, bad):
    def damage(reply):
        if wire.sender_of(reply) == 2:
            reply.content[wire.ARRAYS] = wire.pack(bad)

    damaged, _ = played(tiny, changes | TOP, to_server=damage)
    lost, _ = played(tiny, changes | TOP, to_server=lambda reply: wire.sender_of(reply) != 2)
    assert np.array_equal(damaged.weights, lost.weights)


def test_one_client_alone_sends_the_bytes_that_it_sends_in_a_chunk(tiny):
    # Without training, the last bits cannot depend on the chunk.
    changes, payloads = LOCAL | QUANTISE | {"training.learning_rate": 0.0}, []
    _, seen = played(tiny, changes, to_server=lambda r: payloads.append(wire.vector_of(r)))
    fresh = federation_of(tiny, changes)
    for (asked, _), payload in zip(seen, payloads, strict=True):
        (alone,) = answer_chunk(
            fresh.transport.app, fresh.transport._clients.chunk([asked])
        ).replies
        assert payload.dtype == np.uint8 and np.array_equal(wire.vector_of(alone), payload)


def test_a_node_that_hosts_many_clients_sends_a_row_of_bytes_for_each():
    changes = {"rounds": 2, "data.clients": 200}
    everything = TOP | {"privacy.encoder_options": {"share": 1.0}}
    plain, sparse = (fedpriv.run("private-fedrep", overrides=changes | m) for m in ({}, everything))
    assert np.array_equal(weights_of(plain), weights_of(sparse))
    assert sparse.summary["cost"]["bytes_up"] == 2 * plain.summary["cost"]["bytes_up"]


def test_attacks_see_what_the_server_decoded(tiny):
    experiment, federation = load_experiment(tiny, LOCAL | TOP), federation_of(tiny, LOCAL | TOP)
    watch = Watch(view="client_update", first_round=1, rounds=1, clients=5, repeats=False)
    recorder = Recorder(experiment, federation.transport.app.half.site, [watch])
    federation.run(recorder, until=lambda: federation.round == 1)
    seen = recorder.transcripts[watch].sightings
    assert [np.count_nonzero(sighting.update) for sighting in seen] == [785] * 5


def test_poisoners_read_and_send_encoded_updates(tiny):
    changes = {"poisoning": {"name": "sign-flip", "clients": 2}}
    everything = TOP | {"privacy.encoder_options": {"share": 1.0}}
    plain, sparse = (fedpriv.run(tiny, overrides=changes | more) for more in ({}, everything))
    assert np.array_equal(weights_of(plain), weights_of(sparse))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (TOP | CENTRAL | {"privacy.mode": "distributed"}, "only added up"),
        (TOP | LOCAL | {"privacy.secure_aggregation": True}, "only added up"),
        (TOP | CENTRAL | {"privacy.unit": "record", "training.steps": 1}, "before the noise"),
        (TOP | {"privacy.encoder_options": {"bits": 4}}, r"encoder_options\.bits"),
        ({"privacy.encoder_options": {"bits": 4}}, r"without privacy\.encoder"),
        ({"privacy.encoder": Short}, "payload_bytes says 7850"),
        ({"privacy.encoder": Raising}, r"test_encoders\.py:\d+"),
    ],
)
def test_what_is_unsound_or_broken_is_refused_before_any_file_is_made(
    tiny, changes, words, tmp_path
):
    with pytest.raises(fedpriv.InputError, match=words):
        fedpriv.run(tiny, overrides=changes, out="run")
    assert not (tmp_path / "run").exists()
