"""What a server can unmask when it lies to real members, with the help of colluders.

Each input and each mask is given a coordinate of its own. An upload then shows what is in it, and
the sums that the server can open are the combinations of uploads that hold no unknown mask.
"""

import itertools
import random
from collections import defaultdict
from contextlib import suppress
from unittest.mock import patch

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg

from fedpriv.crypto import sealing, secure_sum, shamir
from fedpriv.crypto.neighbours import Graph, Tolerance
from fedpriv.crypto.sealing import RefusalError
from fedpriv.crypto.secure_sum import SHARE_BYTES, Member, PublicKeys

MOST_CLIENTS = 10
UNITS = np.eye(MOST_CLIENTS * (2 * MOST_CLIENTS + 1), dtype=np.uint32)
TRICKS = (
    *("keys withheld from prey", "keys withheld from anyone", "keys copied"),
    *("boxes withheld from prey", "boxes withheld from anyone"),
    *("a small cohort", "a cohort without the gone"),
    *("lists in turn", "lists by camp", "lists by boxes", "whole lists"),
)


class Liar:
    """One sum. The server picks some prey, and some tricks to single them out."""

    def __init__(self, coins):
        self.coins, clients = coins, list(range(coins.randint(3, MOST_CLIENTS)))
        self.tolerance = Tolerance(
            dropout_share=coins.choice([0.1, 0.3, 0.45, 0.45]),
            colluding_share=0.05,
            malicious=coins.choice([0, 1, coins.randint(0, len(clients) - 2)]),
        )
        self.colluders = set(coins.sample(clients, self.tolerance.malicious))
        self.honest = [client for client in clients if client not in self.colluders]
        coins.shuffle(self.honest)
        self.spare = self.tolerance.dropouts(len(clients))
        self.needed = self.tolerance.honest_survivors(len(clients))
        self.prey = set(
            self.honest[: self.needed - coins.choice([1, 1, coins.randrange(1, self.needed)])]
        )
        self.tricks = coins.sample(TRICKS, coins.choice([1, 1, 2, 3]))
        self.gone = set(self.honest[::-1][: self.spare])
        self.cohorts = self._cohorts(set(clients))
        self.graphs = {c: Graph(sorted(self.cohorts[c]), "a sum", self.tolerance) for c in clients}
        self.memories = {client: {} for client in clients}
        self.members = {c: Member(c, self.graphs[c], self.memories[c]) for c in clients}
        # By owner and secret, and then by holder
        self.shares = defaultdict(dict)
        self.places = defaultdict(itertools.count(MOST_CLIENTS).__next__)

    def opened(self):
        """Returns a basis of the sums that it can open, as weights of the honest inputs."""
        with patch.object(secure_sum, "_expanded", lambda key, like: UNITS[self.places[key]]):
            self._play()
            known = list(self._known_masks())
        if not self.uploads:
            return []
        rows = np.array([*self.uploads.values(), *known]).view(np.int32)
        sums = linalg.null_space(rows[:, MOST_CLIENTS:].T).T @ rows[:, :MOST_CLIENTS]
        _, sizes, basis = np.linalg.svd(sums.round(9)) if len(sums) else ((), (), ())
        return [row for size, row in zip(sizes, basis, strict=False) if size > 1e-6]

    def _cohorts(self, everyone):
        """A smaller cohort has a lower threshold, and a larger one less noise from each member."""
        cohorts = dict.fromkeys(everyone, everyone)
        if "a small cohort" in self.tricks:
            small = self.colluders | set(self.honest[: max(len(self.prey), 2)])
            cohorts |= dict.fromkeys(self.coins.choice([small, self.prey]), small)
        elif "a cohort without the gone" in self.tricks:
            cohorts |= dict.fromkeys(self.prey, everyone - self.gone)
        return cohorts

    def _play(self):
        self.keys = {client: member.advertise() for client, member in self.members.items()}
        self.secrets = {client: dict(memory) for client, memory in self.memories.items()}
        if "keys copied" in self.tricks:
            for colluder, copied in zip(
                self.colluders, self.honest[self.needed - 1 :: -1], strict=False
            ):
                stolen = PublicKeys.of(self.keys[copied]).mask
                self.keys[colluder] = b"".join(
                    PublicKeys.of(self.keys[colluder])._replace(mask=stolen)
                )
        shown, delivered = self._withholding("keys"), self._withholding("boxes")
        silent = self.gone if "a cohort without the gone" in self.tricks else set()
        boxes = self._ask(self.members.keys() - silent, lambda m, c: m.share(shown(c, self.keys)))
        for client in boxes:
            self.secrets[client] |= self.memories[client]
        self._read_colluders_boxes(boxes)

        def upload(member, client):
            member.accept(
                delivered(client, {p: to[client] for p, to in boxes.items() if client in to})
            )
            return member.mask(UNITS[client])

        self.uploads = self._ask(set(boxes) - self.colluders, upload)
        lists = self._lists()
        signatures = self._ask(self.uploads, lambda member, client: member.confirm(lists[client]))

        def reveal(member, client):
            statement = secure_sum.statement(self.graphs[client], lists[client])
            keys = {c: self.secrets[c]["signing"] for c in self.colluders}
            own = {
                c: Ed25519PrivateKey.from_private_bytes(k).sign(statement) for c, k in keys.items()
            }
            return member.reveal(signatures | own)

        for holder, shares in self._ask(signatures, reveal).items():
            for owner, share in shares.items():
                kind = "seed" if owner in lists[holder] else "mask"
                self.shares[owner, kind][holder] = share

    def _ask(self, clients, step):
        answers = {}
        for client in sorted(clients):
            with suppress(RefusalError):
                answers[client] = step(self.members[client], client)
        return answers

    def _withholding(self, what):
        """Returns a filter of what reaches a client."""

        def passed(client, parts):
            hidden = set()
            if f"{what} withheld from prey" in self.tricks and client in self.prey:
                hidden = set(self.honest) - self.prey - self.gone
            elif f"{what} withheld from anyone" in self.tricks:
                hidden = self.coins.sample(self.honest, self.coins.randint(0, self.spare))
            return {sender: part for sender, part in parts.items() if sender not in hidden}

        return passed

    def _lists(self):
        """Returns each client's list of survivors, chosen after seeing who uploaded."""
        others, lists = [c for c in self.honest if c not in self.prey], {}
        turns = itertools.cycle(others)
        for client in self.uploads:
            cohort, first = self.cohorts[client], set(self.honest[: self.spare])
            ways = {
                "lists in turn": set(itertools.islice(filter(client.__ne__, turns), self.spare)),
                "lists by camp": first if client in self.gone else self.gone,
                "lists by boxes": cohort - set(self.memories[client]["peers"]),
                "whole lists": set(),
            }
            left_out = next((ways[trick] for trick in self.tricks if trick in ways), self.gone)
            lists[client] = cohort - left_out | {client}
        return lists

    def _read_colluders_boxes(self, boxes):
        for holder in self.colluders.intersection(boxes):
            memory = self.secrets[holder]
            for owner, key in zip(memory["peers"], memory["box keys"], strict=True):
                with suppress(KeyError, RefusalError):
                    route = f"{owner} to {holder}".encode()
                    both = sealing.decrypt(boxes[owner][holder], key, route)
                    self.shares[owner, "seed"][holder] = both[:SHARE_BYTES]
                    self.shares[owner, "mask"][holder] = both[SHARE_BYTES:]

    def _knows(self, owner, kind):
        shares = self.shares[owner, kind]
        return bool(shares) and shamir.combine(shares) == self.secrets[owner].get(kind)

    def _known_masks(self):
        mask_keys = {client: PublicKeys.of(keys).mask for client, keys in self.keys.items()}
        rebuilt = {
            sealing.public_key(self.secrets[client]["mask"])
            for client in self.members
            if client in self.colluders or self._knows(client, "mask")
        }
        for client in self.uploads:
            if self._knows(client, "seed"):
                yield UNITS[self.places[self.secrets[client]["seed"]]]
            private, label = self.secrets[client]["mask"], self.graphs[client].label
            for peer, key in mask_keys.items():
                if peer != client and {key, mask_keys[client]} & rebuilt:
                    yield secure_sum._pairwise(client, private, {peer: key}, label, UNITS[0])


def honest_inputs_opened(seed):
    """Checks one game, and returns how many inputs are in the sums that the server opened."""
    liar = Liar(random.Random(seed))
    opened = np.array(liar.opened()).reshape(-1, MOST_CLIENTS)
    # The projection has a block for each sum, if the sums are plain ones and share no member.
    projection = opened.T @ opened
    for weights in filter(np.any, np.where(np.abs(projection) > 1e-6, projection, 0)):
        members = np.flatnonzero(weights)
        assert np.allclose(weights[members], 1 / len(members))
        (cohort,) = {frozenset(liar.cohorts[member]) for member in members}
        assert len(members) >= liar.tolerance.honest_survivors(len(cohort))
    return np.count_nonzero(projection.diagonal() > 1e-6)


@settings(max_examples=200)
@given(st.integers(0, 2**32))
def test_it_opens_only_a_sum_of_enough_honest_members_who_were_told_one_cohort(seed):
    honest_inputs_opened(seed)


def test_the_game_does_let_the_server_open_sums():
    assert sum(honest_inputs_opened(seed) > 0 for seed in range(20)) >= 5
