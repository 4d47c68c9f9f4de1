"""A sum under masks that survives dropouts, after Bonawitz et al. (2017) and Bell et al. (2020).

Each client adds a mask of its own, and one for each neighbour, which that neighbour subtracts. It
gives its neighbours shares of two secrets. The server then rebuilds, for a client that uploaded,
the seed of its own mask; and for one that did not, the key of its pairwise masks. Never both:
a client reveals its shares only after enough others have signed the list of survivors that it was
given. docs/concepts/privacy.md has the argument.
"""

import hmac
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedpriv.arrays import Words
from fedpriv.crypto import sealing, shamir
from fedpriv.crypto.neighbours import Graph, digest_of
from fedpriv.crypto.sealing import KEY_BYTES, RefusalError
from fedpriv.randomness import Stream

PUBLIC_BYTES = 3 * KEY_BYTES
SIGNATURE_BYTES = 64
SHARE_BYTES = shamir.SECRET_BYTES
BOX_BYTES = 2 * SHARE_BYTES + sealing.ENCRYPTION_BYTES

_STEPS = ("advertised", "shared", "accepted", "masked", "confirmed", "revealed")


class PublicKeys(NamedTuple):
    """What a client publishes for one sum. Only the private half of `mask` is ever rebuilt."""

    box: bytes
    mask: bytes
    signing: bytes

    @classmethod
    def of(cls, joined: bytes) -> "PublicKeys":
        return cls(*(joined[at : at + KEY_BYTES] for at in range(0, PUBLIC_BYTES, KEY_BYTES)))


class Member:
    """One client's part in one sum. Each step happens once, and in order, or is refused.

    `memory` holds its secrets between steps, as bytes and lists of them.
    """

    def __init__(self, client: int, graph: Graph, memory: MutableMapping[str, Any]) -> None:
        self._client = client
        self._graph = graph
        self._memory = memory

    def advertise(self) -> bytes:
        """Returns fresh public keys, and forgets any earlier sum."""
        self._memory.clear()
        box, mask, signing = (shamir.new_secret() for _ in PublicKeys._fields)
        self._memory.update({"step": _STEPS[0], "label": self._graph.label})
        self._memory.update({"box": box, "mask": mask, "signing": signing})
        verifying = Ed25519PrivateKey.from_private_bytes(signing).public_key().public_bytes_raw()
        return sealing.public_key(box) + sealing.public_key(mask) + verifying

    def share(self, public_keys: Mapping[int, bytes]) -> dict[int, bytes]:
        """Returns a box for each neighbour that has advertised."""
        with self._step("shared") as memory:
            client, graph = self._client, self._graph
            peers = self._enough(public_keys.keys() & set(graph.neighbours(client)))
            memory["seed"] = shamir.new_secret()
            seeds, keys = (
                shamir.split(memory[name], [*peers, client], graph.threshold)
                for name in ("seed", "mask")
            )
            ours = X25519PrivateKey.from_private_bytes(memory.pop("box"))
            box_keys = [
                _pair_key(ours, PublicKeys.of(public_keys[peer]).box, graph.label, {client, peer})
                for peer in peers
            ]
            memory.update(
                {
                    "peers": peers,
                    "box keys": box_keys,
                    "public keys": [public_keys[peer] for peer in peers],
                    "own share": seeds[client],
                }
            )
            return {
                peer: sealing.encrypt(seeds[peer] + keys[peer], key, _route(client, peer))
                for peer, key in zip(peers, box_keys, strict=True)
            }

    def accept(self, boxes: Mapping[int, bytes]) -> None:
        """Opens the neighbours' boxes. Only those that sent one will share a mask."""
        with self._step("accepted") as memory:
            box_keys, public_keys = self._by_peer("box keys"), self._by_peer("public keys")
            del memory["box keys"]
            peers = self._enough(boxes.keys() & box_keys.keys())
            shares = [
                sealing.decrypt(boxes[p], box_keys[p], _route(p, self._client)) for p in peers
            ]
            memory.update(
                {"peers": peers, "held": shares, "public keys": [public_keys[p] for p in peers]}
            )

    def mask(self, words: Words) -> Words:
        with self._step("masked") as memory:
            peers = {p: PublicKeys.of(k).mask for p, k in self._by_peer("public keys").items()}
            pairwise = _pairwise(self._client, memory.pop("mask"), peers, self._graph.label, words)
            return words + pairwise + _expanded(memory.pop("seed"), words)

    def confirm(self, survivors: Collection[int]) -> bytes:
        """Returns a signature on the list of those who uploaded.

        It then keeps one share of each peer: of its seed if it is on the list, else of its key.
        """
        with self._step("confirmed") as memory:
            counted = {client for client in survivors if client in self._graph}
            if self._client not in counted or len(counted) < self._graph.least_survivors:
                raise RefusalError("Too few clients uploaded for their sum to be unmasked.")
            if not counted.intersection(self._graph.neighbours(self._client)) <= {*memory["peers"]}:
                raise RefusalError("A survivor's box was withheld, so it shares no mask with us.")
            memory["held"] = [
                both[:SHARE_BYTES] if peer in counted else both[SHARE_BYTES:]
                for peer, both in self._by_peer("held").items()
            ]
            memory["signed"] = signed = statement(self._graph, counted)
            return Ed25519PrivateKey.from_private_bytes(memory.pop("signing")).sign(signed)

    def reveal(self, signatures: Mapping[int, bytes]) -> dict[int, bytes]:
        """Returns the shares that it kept, if with its peers `threshold` have signed its list."""
        with self._step("revealed") as memory:
            needed = self._graph.threshold - 1
            signers = (
                peer
                for peer, keys in self._by_peer("public keys").items()
                if peer in signatures and has_signed(keys, signatures[peer], memory["signed"])
            )
            if len(list(itertools.islice(signers, needed))) < needed:
                raise RefusalError("Too few clients have signed this list of survivors.")
            shares = self._by_peer("held") | {self._client: memory["own share"]}
            memory.clear()
            return shares

    def _by_peer(self, name: str) -> dict[int, bytes]:
        return dict(zip(self._memory["peers"], self._memory[name], strict=True))

    @contextmanager
    def _step(self, step: str) -> Iterator[MutableMapping[str, Any]]:
        memory, before = self._memory, _STEPS[_STEPS.index(step) - 1]
        if (memory.get("label"), memory.get("step")) != (self._graph.label, before):
            raise RefusalError(f"That step is out of turn: this client has not just {before}.")
        # A step that is refused half way must not open the next one.
        memory["step"] = ""
        yield memory
        if memory:
            memory["step"] = step

    def _enough(self, peers: Collection[int]) -> list[int]:
        if len(peers) + 1 < self._graph.threshold:
            raise RefusalError("Too few neighbours are left to keep this client's secrets.")
        return sorted(peers)


def unmask(
    total: Words,
    graph: Graph,
    *,
    public_keys: Mapping[int, bytes],
    shared: Collection[int],
    survivors: Collection[int],
    revealed: Mapping[int, Mapping[int, bytes]],
) -> Words | None:
    """Returns the survivors' sum without its masks, or None if a secret cannot be rebuilt.

    `shared` are the clients whose boxes were passed on. `revealed` maps each holder to its shares.
    """
    shares_of: defaultdict[int, dict[int, bytes]] = defaultdict(dict)
    for holder, shares in revealed.items():
        for owner, share in shares.items():
            if len(shares_of[owner]) < graph.threshold:
                shares_of[owner][holder] = share
    total = total.copy()
    for owner in shared:
        if len(shares_of[owner]) < graph.threshold:
            return None
        secret = shamir.combine(shares_of[owner])
        if owner in survivors:
            total -= _expanded(secret, total)
        else:
            peers = (peer for peer in graph.neighbours(owner) if peer in survivors)
            keys = {peer: PublicKeys.of(public_keys[peer]).mask for peer in peers}
            total += _pairwise(owner, secret, keys, graph.label, total)
    return total


def are_usable(public_keys: bytes) -> bool:
    """Tells whether neighbours can agree on a secret with these keys, so none will refuse."""
    probe, keys = X25519PrivateKey.generate(), PublicKeys.of(public_keys)
    try:
        for key in (keys.box, keys.mask):
            sealing.shared_secret(probe, key)
    except RefusalError:
        return False
    return True


def statement(graph: Graph, survivors: Collection[int]) -> bytes:
    """Returns what a client signs to say that it was given this list of survivors."""
    return graph.label.encode() + digest_of(survivors)


def has_signed(public_keys: bytes, signature: bytes, signed: bytes) -> bool:
    key = Ed25519PublicKey.from_public_bytes(PublicKeys.of(public_keys).signing)
    try:
        key.verify(signature, signed)
    except InvalidSignature:
        return False
    return True


def _pairwise(
    client: int, private_key: bytes, peers: Mapping[int, bytes], label: str, like: Words
) -> Words:
    """The lower id adds a pair's mask, and the higher one subtracts it."""
    ours, total = X25519PrivateKey.from_private_bytes(private_key), np.zeros_like(like)
    for peer, key in peers.items():
        mask = _expanded(_pair_key(ours, key, label, {client, peer}), like)
        (np.add if client < peer else np.subtract)(total, mask, out=total)
    return total


def _pair_key(ours: X25519PrivateKey, their_key: bytes, label: str, pair: set[int]) -> bytes:
    """It names the pair, or a colluder could cancel a peer's mask by publishing that peer's key."""
    context = f"{label} {min(pair)} {max(pair)}".encode()
    return hmac.digest(sealing.shared_secret(ours, their_key), context, "sha256")


def _expanded(key: bytes, like: Words) -> Words:
    return np.frombuffer(Stream(key).read(like.nbytes), dtype=like.dtype)


def _route(sender: int, receiver: int) -> bytes:
    return f"{sender} to {receiver}".encode()
