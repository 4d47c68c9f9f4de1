import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedpriv.clients.input_randomizers import BitFlip, BitRand, DBitFlipPm, Grr, Ome, Rappor
from fedpriv.privacy.input_randomizer import from_bits, to_bits
from fedpriv.randomness import Randomness
from support import FALSE_ALARM

ALPHABET, CLIENTS = 8, 4000


def from_many_clients(method, symbol=3):
    stream = Randomness(0).public("test")
    return np.array([method(np.array([symbol]), ALPHABET, stream, {})[0] for _ in range(CLIENTS)])


def has_rate(flags, rate):
    return stats.binomtest(int(flags.sum()), flags.size, rate).pvalue > FALSE_ALARM


def test_grr_keeps_a_symbol_e_to_the_epsilon_times_as_often_as_it_sends_any_other():
    counts = np.bincount(from_many_clients(Grr(epsilon=1.0).randomize), minlength=ALPHABET)
    weights = np.where(np.arange(ALPHABET) == 3, math.e, 1)
    assert stats.chisquare(counts, CLIENTS * weights / weights.sum()).pvalue > FALSE_ALARM


def test_rappors_two_epsilons_are_the_papers_and_its_bits_have_their_rates():
    rappor = Rappor(epsilon=4.3944, hashes=2, bits=16, p=0.5, q=0.75)
    assert 2 * rappor.flip_chance == pytest.approx(0.5, abs=1e-5)
    assert rappor.report_epsilon() == pytest.approx(1.0743, abs=1e-4)
    reports = from_many_clients(rappor.reports)
    by_rate = np.argsort(reports.mean(axis=0))
    assert has_rate(reports[:, by_rate[-2:]], 0.6875)
    assert has_rate(reports[:, by_rate[:-2]], 0.5625)


def test_dbitflippm_picks_buckets_whatever_the_value_and_spends_half_of_epsilon_on_each():
    reports = from_many_clients(DBitFlipPm(epsilon=2.0, buckets=2).reports)
    own, others = reports[:, 3], np.delete(reports, 3, axis=1)
    assert set(np.count_nonzero(reports, axis=1)) == {2}
    assert has_rate(own != 0, 2 / ALPHABET)
    assert has_rate(own[own != 0] > 0, math.e / (math.e + 1))
    assert has_rate(others[others != 0] > 0, 1 / (math.e + 1))
    assert DBitFlipPm(epsilon=2.0, buckets=1).true_epsilon(1) == 1


@pytest.mark.parametrize(
    "method",
    [Grr(epsilon=0.1).randomize, Rappor(epsilon=0.1).reports, DBitFlipPm(epsilon=0.1).reports],
)
def test_a_client_answers_one_value_the_same_way_every_time(method):
    stream, memory, symbols = Randomness(0).public("test"), {}, np.arange(ALPHABET)
    first = method(symbols, ALPHABET, stream, memory)
    assert np.array_equal(method(symbols, ALPHABET, stream, memory), first)
    assert not np.array_equal(method(symbols, ALPHABET, stream, {}), first)


def test_ties_in_decoding_favour_no_symbol():
    decoded = from_many_clients(DBitFlipPm(epsilon=1e-9).randomize)
    assert stats.chisquare(np.bincount(decoded, minlength=ALPHABET)).pvalue > FALSE_ALARM


@pytest.mark.parametrize(("epsilon", "bitrand"), [(1.0, 2207), (4.0, 7249), (8.0, 15595)])
def test_the_negative_examples_report_their_true_epsilons(epsilon, bitrand):
    assert BitRand(epsilon=epsilon).true_epsilon(512) == pytest.approx(bitrand, abs=1)
    assert Ome(epsilon=epsilon).true_epsilon(512) == pytest.approx(35342, rel=1e-4)
    from_one, from_zero = BitFlip(epsilon=epsilon).chances(512)
    assert 512 * np.log(from_one / from_zero).sum() == pytest.approx(epsilon)


def test_each_bit_is_sent_with_its_own_chance():
    ome, records = Ome(epsilon=1.0), np.full((CLIENTS, 1), -511 / 16, dtype=np.float32)
    sent = to_bits(ome.randomize(records, Randomness(0).public("test")))[:, 0]
    assert has_rate(sent[:, ::2], 100 / 101)
    assert not sent[:, 1::2].any()


@given(st.floats(-100, 100, width=32))
def test_ten_bits_hold_a_feature_to_a_sixteenth_up_to_a_limit(value):
    bits = to_bits(np.float32([value]))
    assert from_bits(bits)[0] == pytest.approx(np.clip(value, -511 / 16, 511 / 16), abs=1 / 32)
    assert np.array_equal(to_bits(from_bits(bits)), bits)
