"""The secure sum's parts, without Flower: shares, the graph, and each member's refusals."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedpriv.crypto import sealing, shamir
from fedpriv.crypto.neighbours import LOSS_PROBABILITY, Graph, Tolerance, degree_and_threshold
from fedpriv.crypto.sealing import RefusalError
from fedpriv.crypto.secure_sum import Member, _pairwise, are_usable, unmask

TOLERANCE = Tolerance(dropout_share=0.3, colluding_share=0.05, trusts_server=True)
STEPS = ("advertise", "share", "upload", "confirm", "reveal")


class Sum:
    """Plays the server. `leaves` maps a client to the step that it does not take."""

    def __init__(self, clients, leaves=None, tolerance=TOLERANCE):
        self.graph = Graph(range(clients), "a label", tolerance)
        self.memories = [{} for _ in range(clients)]
        self.members = [Member(c, self.graph, self.memories[c]) for c in range(clients)]
        self.values = np.random.default_rng(0).integers(2**32, size=(clients, 5), dtype=np.uint32)
        self.leaves = leaves or {}
        self.keys = {c: self.members[c].advertise() for c in self.present("advertise")}
        self.boxes = {c: self.members[c].share(self.keys) for c in self.present("share")}
        self.secrets = {c: (self.memories[c]["seed"], self.memories[c]["mask"]) for c in self.boxes}
        self.survivors = self.present("upload")

    def present(self, step):
        gone = {c for c, left in self.leaves.items() if STEPS.index(left) <= STEPS.index(step)}
        return [c for c in range(len(self.members)) if c not in gone]

    def boxes_for(self, client):
        return {sender: boxes[client] for sender, boxes in self.boxes.items() if client in boxes}

    def upload(self):
        for client in self.survivors:
            self.members[client].accept(self.boxes_for(client))
        masked = [self.members[client].mask(self.values[client]) for client in self.survivors]
        return np.sum(masked, axis=0, dtype=np.uint32)

    def finish(self):
        total = self.upload()
        signatures = {c: self.members[c].confirm(self.survivors) for c in self.present("confirm")}
        self.revealed = {c: self.members[c].reveal(signatures) for c in self.present("reveal")}
        known = {"public_keys": self.keys, "shared": self.boxes, "survivors": self.survivors}
        return unmask(total, self.graph, revealed=self.revealed, **known)


@given(st.dictionaries(st.integers(0, 9), st.sampled_from(STEPS), max_size=3))
def test_the_sum_is_exact_with_up_to_30_percent_dropping_out_anywhere(leaves):
    game = Sum(10, leaves)
    assert np.array_equal(game.finish(), game.values[game.survivors].sum(axis=0, dtype=np.uint32))


def test_the_sum_is_exact_on_a_sparse_graph():
    game = Sum(200, dict(zip(range(60), itertools.cycle(STEPS), strict=False)))
    assert game.graph.degree < 100
    assert np.array_equal(game.finish(), game.values[game.survivors].sum(axis=0, dtype=np.uint32))


def test_the_server_can_rebuild_one_secret_of_each_client_and_never_the_other():
    game = Sum(10, {0: "upload", 1: "upload"})
    game.finish()
    for owner, (seed, key) in game.secrets.items():
        shares = {holder: shares[owner] for holder, shares in game.revealed.items()}
        assert shamir.combine(shares) == (key if owner < 2 else seed)
    # Asked again with another story, nobody answers, and nobody still holds a share.
    for client in range(3, 10):
        with pytest.raises(RefusalError, match="out of turn"):
            game.members[client].confirm([0, 1, *range(3, 10)])
        assert game.memories[client] == {}


@pytest.mark.parametrize("malicious", [0, 1, 3, 40])
@pytest.mark.parametrize("dropouts", [0.1, 0.3, 0.47])
def test_against_a_liar_two_stories_cannot_both_reach_the_threshold(dropouts, malicious):
    tolerance = Tolerance(dropout_share=dropouts, colluding_share=0.05, malicious=malicious)
    for clients in range(malicious + 2, 501):
        degree, threshold = degree_and_threshold(clients, tolerance)
        assert (degree, threshold) == (clients - 1, clients - tolerance.dropouts(clients))
        assert 2 * threshold > clients + tolerance.colluders(clients)
        assert tolerance.honest_survivors(clients) >= 2


def test_nobody_signs_for_a_peer_whose_box_was_withheld():
    game = Sum(10)
    del game.boxes[1][0]
    game.upload()
    with pytest.raises(RefusalError, match="box was withheld"):
        game.members[0].confirm(range(10))


@pytest.mark.parametrize("seventh", ["missing", "of another list", "of another client"])
def test_nobody_reveals_until_enough_have_signed_its_list(seventh):
    game = Sum(10)
    game.upload()
    signatures = {c: game.members[c].confirm(range(10)) for c in range(6)}
    if seventh != "missing":
        other = game.members[6].confirm(range(9))
        signatures[6] = other if seventh == "of another list" else signatures[5]
    with pytest.raises(RefusalError, match="Too few clients have signed"):
        game.members[0].reveal(signatures)
    assert game.members[1].reveal(signatures | {7: game.members[7].confirm(range(10))})


def test_nobody_helps_to_unmask_too_few_clients():
    game = Sum(10)
    game.upload()
    for client, survivors in enumerate(([0, 1, 2, 3, 4, 5], [*range(6), 77, 78], range(3, 10))):
        with pytest.raises(RefusalError, match="Too few clients"):
            game.members[client].confirm(survivors)
        with pytest.raises(RefusalError, match="out of turn"):
            game.members[client].confirm(range(10))


def test_with_too_few_shares_there_is_no_sum():
    assert Sum(10, dict.fromkeys(range(4), "reveal")).finish() is None


def test_a_client_with_too_few_neighbours_does_not_upload():
    game = Sum(10)
    with pytest.raises(RefusalError, match="Too few neighbours"):
        game.members[0].accept({1: game.boxes[1][0]})
    with pytest.raises(RefusalError, match="out of turn"):
        game.members[0].mask(game.values[0])


def test_a_client_masks_one_vector_only():
    game = Sum(10)
    game.upload()
    with pytest.raises(RefusalError, match="out of turn"):
        game.members[0].mask(game.values[1])


@pytest.mark.parametrize("fault", ["changed", "reflected", "misdelivered", "replayed"])
def test_a_wrong_box_is_rejected(fault):
    game = Sum(10)
    box = {
        "changed": game.boxes[1][0][:-1] + bytes([game.boxes[1][0][-1] ^ 1]),
        "reflected": game.boxes[0][1],
        "misdelivered": game.boxes[1][2],
        "replayed": Sum(10).boxes[1][0],
    }[fault]
    with pytest.raises(RefusalError, match="was changed"):
        game.members[0].accept(game.boxes_for(0) | {1: box})


def test_a_peer_that_publishes_anothers_key_does_not_cancel_their_mask():
    peers = dict.fromkeys((0, 2), sealing.public_key(shamir.new_secret()))
    assert _pairwise(1, shamir.new_secret(), peers, "a label", np.zeros(5, np.uint32)).any()


def test_a_key_of_small_order_is_not_usable():
    sound = sealing.public_key(shamir.new_secret())
    assert are_usable(3 * sound)
    assert not are_usable(sound + bytes(32) + sound)


@given(st.integers(2, 6), st.randoms())
def test_the_threshold_of_shares_gives_the_secret_and_one_fewer_does_not(threshold, random):
    secret = shamir.new_secret()
    shares = random.sample(list(shamir.split(secret, range(8), threshold).items()), threshold)
    assert shamir.combine(dict(shares)) == secret
    assert shamir.combine(dict(shares[1:])) != secret


@pytest.mark.parametrize("clients", [2, 7, 8, 200, 1000])
def test_neighbourhood_is_mutual_and_has_the_stated_degree(clients):
    graph = Graph(range(0, 3 * clients, 3), "a label", TOLERANCE)
    edges = {(c, other) for c in range(0, 3 * clients, 3) for other in graph.neighbours(c)}
    assert edges == {(other, c) for c, other in edges if other != c}
    assert len(edges) == clients * graph.degree


@pytest.mark.parametrize("clients", [200, 1000, 20_000])
@pytest.mark.parametrize(("dropouts", "colluders"), [(0.1, 0.05), (0.3, 0.1)])
def test_the_graph_meets_its_failure_probabilities_in_exact_arithmetic(
    clients, dropouts, colluders
):
    tolerance = Tolerance(dropout_share=dropouts, colluding_share=colluders, trusts_server=True)
    degree, threshold = degree_and_threshold(clients, tolerance)
    gone, bad = round(dropouts * clients), round(colluders * clients)

    def someone_has(least, marked):
        ways = sum(
            math.comb(marked, k) * math.comb(clients - 1 - marked, degree - k)
            for k in range(least, degree + 1)
        )
        return clients * Fraction(ways, math.comb(clients - 1, degree))

    cut = clients * Fraction(gone + bad, clients) ** (degree // 2)
    assert degree < 120
    assert cut + someone_has(threshold, bad) <= 2**-40
    assert someone_has(degree - threshold + 1, gone) <= LOSS_PROBABILITY
