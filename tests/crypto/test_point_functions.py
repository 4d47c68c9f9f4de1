"""Distributed point functions, and the shares of a table that two servers make with them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedpriv.crypto import point_functions, table_shares
from fedpriv.crypto.table_shares import cuckoo_bins, flat_bins
from support import has_uniform_bytes


def random_words(generator, *shape):
    return generator.integers(2**32, size=shape, dtype=np.uint32)


def keys_for(points, size, seed=0):
    roots = np.stack(
        [point_functions.roots_from(bytes([seed, b] * 8), len(points)) for b in (0, 1)]
    )
    return roots, *point_functions.grow(np.array(points), point_functions.depth_for(size), roots)


def outputs(trees, roots, server, size, use, final):
    """Returns [size, keys, width]."""
    seeds, controls = point_functions.expand(trees, roots[server], server, size)
    return point_functions.signed(
        point_functions.convert(use, seeds, final.shape[1]) + controls[..., None] * final, server
    )


def test_the_reference_vector():
    assert [point_functions.aes_key(tag).hex() for tag in ("L", "R", "ret", "agg")] == [
        "205f7bdbd69f15b64c2a8893a84a01ea",
        "bd532e5c6b0b2abddb9a89670d929507",
        "58effb54fff903490c66280c09f35e8b",
        "11c58201648a84a3f10e1f5e9b8c5a2d",
    ]
    roots = np.frombuffer(bytes(range(32)), "<u8").reshape(2, 1, 2)
    trees, leaves = point_functions.grow(np.array([5]), 3, roots)
    assert [block.tobytes().hex() for block in trees.seed_corrections[0]] == [
        "d2f22a937aa39fb9ca987974d5b249c7",
        "8845f99983b2eb2ffba2025bdaab1fdd",
        "b6ab128450199a7809e9f544dba31cf8",
    ]
    assert trees.control_corrections[0].tolist() == [[1, 1], [1, 1], [1, 0]]
    assert [point_functions.expand(trees, roots[b], b, 8)[1][:, 0].tolist() for b in (0, 1)] == [
        [1, 1, 1, 0, 1, 0, 1, 0],
        [1, 1, 1, 0, 1, 1, 1, 0],
    ]
    assert leaves.final_words("ret", np.ones((1, 1), np.uint32)).tolist() == [[1748417149]]
    final = leaves.final_words("agg", np.array([[1, 2, 3, 4294967295, 65536]], np.uint32))
    assert final.tolist() == [[1819950285, 1766129041, 4125129452, 3704194083, 2052957077]]
    assert [outputs(trees, roots, b, 8, "agg", final)[5, 0].tolist() for b in (0, 1)] == [
        [4273525138, 3163844628, 3386092370, 4056701053, 2867092852],
        [21442159, 1131122670, 908874929, 238266242, 1427939980],
    ]


@pytest.mark.parametrize("width", [1, 5, 64])
@pytest.mark.parametrize("size", [1, 2, 3, 1682, 2048])
def test_the_shares_add_up_to_the_payload_at_the_point_and_to_zero_elsewhere(size, width):
    roots, trees, leaves = keys_for([0, size - 1], size)
    payloads = random_words(np.random.default_rng(0), 2, width)
    final = leaves.final_words("agg", payloads)
    sent = point_functions.Trees.unpacked(trees.packed(), point_functions.depth_for(size))
    expected = np.zeros((size, 2, width), dtype=np.uint32)
    expected[[0, size - 1], [0, 1]] = payloads
    first, second = (outputs(sent, roots, server, size, "agg", final) for server in (0, 1))
    assert np.array_equal(first + second, expected)


def test_the_two_final_words_of_a_tree_do_not_show_a_padding_slot():
    """With one hash for both uses, a zero update would make the difference 1 or -1."""
    _, _, leaves = keys_for([3] * 10_000, 8)
    retrieval = leaves.final_words("ret", np.ones((10_000, 1), np.uint32))
    update = leaves.final_words("agg", np.zeros((10_000, 8), np.uint32))
    assert has_uniform_bytes(update[:, 0] - retrieval[:, 0])


def test_a_tree_gets_one_final_word_for_each_use():
    _, _, leaves = keys_for([3], 8)
    leaves.final_words("agg", np.ones((1, 4), np.uint32))
    with pytest.raises(ValueError, match="already have a final word"):
        leaves.final_words("agg", np.zeros((1, 4), np.uint32))


@given(
    layout=st.sampled_from([flat_bins, cuckoo_bins]),
    rows=st.integers(1, 700),
    slots=st.integers(1, 60),
    width=st.integers(1, 9),
    users=st.integers(1, 4),
)
def test_two_servers_fetch_exact_rows_and_sum_exact_updates(layout, rows, slots, width, users):
    generator, bins = np.random.default_rng(rows), layout(rows, min(slots, rows))
    table = random_words(generator, rows, width)
    wanted = [generator.permutation(rows)[: generator.integers(slots + 1)] for _ in range(users)]
    placed = list(map(bins.place, wanted))
    seeds = [(generator.bytes(16), generator.bytes(16)) for _ in wanted]
    common, leaves = table_shares.make_keys(bins, [points for _, points in placed], seeds)
    servers = [table_shares.ServerKeys(bins, b, common, [s[b] for s in seeds]) for b in (0, 1)]
    fetched = servers[0].shares_of_rows(table) + servers[1].shares_of_rows(table)
    final, expected = [], np.zeros_like(table)
    for user, (keys, _) in enumerate(placed):
        own, keys = wanted[user][keys >= 0], keys[keys >= 0]
        assert np.array_equal(fetched[user, keys], table[own])
        payloads = np.zeros((bins.keys, width), dtype=np.uint32)
        payloads[keys] = random_words(generator, len(keys), width)
        expected[own] += payloads[keys]
        final.append(point_functions.Leaves(leaves[user]).final_words("agg", payloads))
    first, second = (server.share_of_sum(np.stack(final)) for server in servers)
    assert np.array_equal(first + second, expected)


def test_a_full_set_of_items_finds_free_bins():
    generator, bins = np.random.default_rng(0), cuckoo_bins(1682, 200)
    for _ in range(200):
        wanted = generator.permutation(1682)[:200]
        keys, points = bins.place(wanted)
        assert len(set(keys.tolist()) - {-1}) == 200
        assert np.array_equal(bins.rows[keys, points[keys]], wanted)
