"""Secure aggregation under a strategy: exactness, dropouts, encoding and refusals."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedpriv
from fedpriv import InputError
from fedpriv.engine import wire
from fedpriv.experiment.schema import load_experiment
from fedpriv.privacy.fixed_point import fit_words
from support import CENTRAL, LOCAL, has_uniform_bytes, played, uploads_in, weights_of

SECURE = {"data.clients": 10, "privacy.secure_aggregation": True, "privacy.clip_norm": 0.5}
DISTRIBUTED = CENTRAL | {"data.clients": 10, "privacy.mode": "distributed"}
PHASES = ["advertise", "share", "train", "confirm", "reveal"]


def leaving(clients, phase):
    """The clients fall silent from that phase on."""

    def to_nodes(message):
        leaves = wire.client_of(message.metadata.dst_node_id) in clients
        return not (leaves and PHASES.index(wire.phase_of(message)) >= PHASES.index(phase))

    return {"to_nodes": to_nodes}


def words_for(clients, value_bits=None, noise=0.0, modulus_bits=32):
    return fit_words(
        modulus_bits=modulus_bits,
        value_bits=value_bits,
        clients=clients,
        reach=1.0,
        noise_multiplier=noise,
        key="privacy.value_bits",
        remedy="sample fewer",
    )


@pytest.mark.parametrize("modulus_bits", [32, 64])
@pytest.mark.parametrize("phase", PHASES)
def test_with_30_percent_gone_the_model_has_the_bits_of_the_others_sum(tiny, phase, modulus_bits):
    changes = SECURE | {"privacy.modulus_bits": modulus_bits}
    federation, _ = played(tiny, changes, **leaving({1, 4, 9}, phase))
    clear = uploads_in(played(tiny, SECURE | {"privacy.secure_aggregation": False})[1])
    counted = [clear[c] for c in range(10) if phase in PHASES[3:] or c not in (1, 4, 9)]
    step = federation.transport.app.policy.encoding.step
    total = np.rint(np.array(counted, dtype=np.float64) / step).sum(axis=0) * step
    assert np.array_equal(federation.weights, (total / 10).astype(np.float32))
    assert federation.weights == pytest.approx(np.sum(counted, axis=0) / 10, abs=1e-7)


@pytest.mark.parametrize("phase", PHASES)
def test_with_more_gone_nothing_is_unmasked(tiny, phase):
    federation, seen = played(tiny, SECURE, **leaving({1, 4, 8, 9}, phase))
    assert not federation.weights.any()
    assert federation.sums_lost == 1
    assert any(wire.phase_of(asked) == "reveal" for asked, _ in seen) == (phase == "reveal")


def test_a_client_uploads_only_into_the_sum_of_that_phase(tiny):
    def rename(message):
        message.content[wire.CONFIG][wire.PHASE] = "another"

    assert uploads_in(played(tiny, SECURE, to_nodes=rename)[1]) == {}


def test_a_masked_message_is_uniform_and_never_follows_the_seed(tiny):
    first, again = (uploads_in(played(tiny, SECURE)[1]) for _ in range(2))
    bare = uploads_in(played(tiny, SECURE | {"privacy.masks": "simulated"})[1])
    assert has_uniform_bytes(first[0])
    assert has_uniform_bytes(first[0] - again[0])
    assert not has_uniform_bytes(bare[0])


@pytest.mark.parametrize("phase", PHASES[:-1])
def test_a_client_that_sends_nonsense_counts_as_a_dropout(tiny, phase):
    def spoil(reply):
        if (wire.sender_of(reply), wire.phase_of(reply)) == (4, phase):
            reply.content[wire.PROTOCOL] = wire.pack_by_client(
                {4: bytes(96 if phase == "advertise" else 64)}
            )
            reply.content[wire.ARRAYS] = wire.pack(np.ones(3, np.uint32))

    spoiled, _ = played(tiny, SECURE, to_server=spoil)
    assert spoiled.weights.any()
    assert list(spoiled.guard.memory.strikes) == [4]
    assert np.array_equal(spoiled.weights, played(tiny, SECURE, **leaving({4}, phase))[0].weights)


@pytest.mark.parametrize(
    "changes",
    [
        DISTRIBUTED,
        DISTRIBUTED | {"sampling.dropout_rate": 0.15, "rounds": 6},
        DISTRIBUTED | {"strategy": {"name": "fedceo", "interval": 1}, "sampling.rate": 0.8},
        DISTRIBUTED | {"privacy.unit": "record", "training.steps": 1},
        SECURE | CENTRAL,
        SECURE | LOCAL,
    ],
    ids=["distributed", "dropouts", "fedceo", "record", "central", "local"],
)
def test_skipping_the_masks_gives_the_same_bits_and_the_report_says_so(tiny, changes):
    real, skipped = (
        fedpriv.run(tiny, overrides=changes | {"privacy.masks": masks})
        for masks in ("pairwise", "simulated")
    )
    assert weights_of(real).any()
    assert weights_of(real).tobytes() == weights_of(skipped).tobytes()
    assert real.summary["privacy"] == skipped.summary["privacy"]
    assert "skipped the masks" in skipped._repr_html_()
    assert "skipped the masks" not in real._repr_html_()


def test_secure_randomness_never_skips_the_masks(tiny):
    _, seen = played(tiny, DISTRIBUTED | {"privacy.randomness": "secure"})
    assert has_uniform_bytes(uploads_in(seen)[0])


def test_without_noise_there_is_no_guarantee(tiny):
    run = fedpriv.run(tiny, overrides=SECURE)
    assert [claim["epsilon"] for claim in run.summary["privacy"]] == [None, None]
    assert "Hiding the parts of a sum is not DP" in run._repr_html_()


def test_central_noise_behind_secure_aggregation_still_trusts_the_server(tiny):
    public, server = fedpriv.run(tiny, overrides=SECURE | CENTRAL).summary["privacy"]
    assert public == fedpriv.run(tiny, overrides=CENTRAL).summary["privacy"][0]
    assert server["epsilon"] is None


def test_1025_clients_with_22_bits_overflow_32_and_1024_do_so_only_with_noise(tiny):
    bits = SECURE | {"privacy.value_bits": 22}
    with pytest.raises(InputError, match="1,025 clients' values of 22 bits need 33 bits"):
        load_experiment(tiny, bits | {"data.clients": 1025})
    assert load_experiment(tiny, bits | {"data.clients": 1024}).plan.words.value_bits == 22
    with pytest.raises(InputError, match="with room for the noise, need 33 bits"):
        load_experiment(tiny, bits | DISTRIBUTED | {"data.clients": 1024})
    wide = load_experiment(tiny, bits | {"data.clients": 1025, "privacy.modulus_bits": 64})
    assert wide.plan.words.value_bits == 22


@pytest.mark.parametrize("clip_norm", [1e-6, 8, 100])
def test_the_range_follows_from_the_clip_norm_so_the_largest_values_survive(clip_norm):
    encoding = words_for(1000).encoding(clip_norm, size=2)
    words = encoding.wrap(encoding.encode(np.array([clip_norm, -clip_norm])))
    total = np.sum([words] * 1000, axis=0, dtype=np.uint32)
    assert encoding.decode(total) == pytest.approx([1000 * clip_norm, -1000 * clip_norm], rel=1e-6)


def test_the_range_has_room_for_local_noise(tiny):
    loud = LOCAL | {"data.clients": 10, "privacy.noise_multiplier": 200.0}
    hidden, clear = (played(tiny, loud | extra)[0].weights for extra in (SECURE, {}))
    assert np.abs(clear).max() > 100
    assert hidden == pytest.approx(clear, abs=1e-4)


@given(st.integers(8, 20), st.integers(1, 400), st.randoms())
def test_rounding_never_carries_an_update_past_the_sensitivity(value_bits, size, random):
    encoding = words_for(10, value_bits).encoding(1.0, size)
    generator = np.random.default_rng(random.getrandbits(32))
    # Equal entries all round the same way, which is the worst case.
    for update in (generator.standard_normal(size), np.ones(size)):
        steps = encoding.encode(update / np.linalg.norm(update))
        assert np.linalg.norm(steps) <= encoding.sensitivity


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (SECURE | {"strategy.rule": "median"}, "shows the server only the sum"),
        (DISTRIBUTED | {"strategy.rule": "median"}, "shows the server only the sum"),
        (DISTRIBUTED | {"strategy": {"name": "fedceo", "personalize": True}}, "only the sum"),
        (SECURE | {"strategy": {"name": "fedceo", "personalize": True}}, "only the sum"),
        (DISTRIBUTED | {"privacy.adjacency": "add-remove"}, "clients add the noise"),
        (DISTRIBUTED | {"privacy.secure_aggregation": False}, "needs secure aggregation"),
        (DISTRIBUTED | {"privacy.randomizer": "laplace"}, "Gaussian noise only"),
        (DISTRIBUTED | {"privacy.clipping": "adaptive"}, "a bit without noise"),
        (DISTRIBUTED | {"privacy.noise_multiplier": 1e-9}, "too little for its analysis"),
        (DISTRIBUTED | {"privacy.noise_multiplier": 1e9}, "could overflow"),
        (DISTRIBUTED | {"privacy.unit": "record", "training.steps": 2}, "several local steps"),
        (DISTRIBUTED | {"privacy.colluding_share": 0.85}, "too few honest clients"),
        (SECURE | {"privacy.dropout_share": 0.475}, "twice the first plus the second is below 1"),
        (DISTRIBUTED | {"sampling.clients_per_round": 1}, "only among other honest ones"),
        ({"privacy.secure_aggregation": True}, "range follows from the clip norm"),
        (SECURE | {"privacy.clip_norm": 0}, "privacy.clip_norm"),
        (SECURE | {"privacy.value_bits": 6}, "too coarse"),
        (SECURE | CENTRAL | {"privacy.min_cohort": 5}, "show their size"),
        (SECURE | CENTRAL | {"privacy.mode": "correlated"}, "does not go with"),
        ({"privacy.dropout_share": 0.2}, "privacy.secure_aggregation is true"),
    ],
)
def test_an_unsound_setting_is_refused_before_any_file_is_made(tiny, changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        fedpriv.run(tiny, overrides=changes, out="run")
    assert not (tmp_path / "run").exists()
