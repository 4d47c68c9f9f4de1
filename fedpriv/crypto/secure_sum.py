"""A sum under masks that survives dropouts, after Bonawitz et al. (2017) and Bell et al. (2020).

Each client adds a mask of its own, and one for each neighbour, which that neighbour subtracts. It
gives its neighbours shares of two secrets. The server then rebuilds, for a client that uploaded,
the seed of its own mask; and for one that did not, the key of its pairwise masks. Never both.
"""

import hmac
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedpriv.arrays import Words
from fedpriv.crypto import sealing, shamir
from fedpriv.crypto.neighbours import Graph
from fedpriv.crypto.sealing import KEY_BYTES, RefusalError
from fedpriv.randomness import Stream

# A client publishes one key for its boxes and one for its masks. Only the second is ever rebuilt.
PUBLIC_BYTES = 2 * KEY_BYTES
SHARE_BYTES = shamir.SECRET_BYTES
BOX_BYTES = 2 * SHARE_BYTES + sealing.ENCRYPTION_BYTES

_STEPS = ("advertised", "shared", "accepted", "masked", "revealed")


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
        box_key, mask_key = shamir.new_secret(), shamir.new_secret()
        self._memory.update(
            {"step": _STEPS[0], "label": self._graph.label, "box": box_key, "mask": mask_key}
        )
        return sealing.public_key(box_key) + sealing.public_key(mask_key)

    def share(self, public_keys: Mapping[int, bytes]) -> dict[int, bytes]:
        """Returns a box for each neighbour that has advertised."""
        with self._step("shared") as memory:
            peers = self._enough(public_keys.keys() & set(self._graph.neighbours(self._client)))
            holders, threshold = [*peers, self._client], self._graph.threshold
            memory["seed"] = shamir.new_secret()
            seeds, keys = (
                shamir.split(memory[name], holders, threshold) for name in ("seed", "mask")
            )
            ours = X25519PrivateKey.from_private_bytes(memory.pop("box"))
            box_keys = [
                _pair_key(ours, public_keys[p][:KEY_BYTES], self._graph.label) for p in peers
            ]
            memory.update(
                {
                    "peers": peers,
                    "box keys": box_keys,
                    "mask keys": [public_keys[peer][KEY_BYTES:] for peer in peers],
                    "own share": seeds[self._client],
                }
            )
            return {
                peer: sealing.encrypt(seeds[peer] + keys[peer], key, _route(self._client, peer))
                for peer, key in zip(peers, box_keys, strict=True)
            }

    def accept(self, boxes: Mapping[int, bytes]) -> None:
        """Opens the neighbours' boxes. Only those that sent one will share a mask."""
        with self._step("accepted") as memory:
            box_keys, mask_keys = (
                dict(zip(memory["peers"], memory.pop(name), strict=True))
                for name in ("box keys", "mask keys")
            )
            peers = self._enough(boxes.keys() & box_keys.keys())
            shares = [
                sealing.decrypt(boxes[p], box_keys[p], _route(p, self._client)) for p in peers
            ]
            memory.update(
                {"peers": peers, "held": shares, "mask keys": [mask_keys[p] for p in peers]}
            )

    def mask(self, words: Words) -> Words:
        with self._step("masked") as memory:
            peers = dict(zip(memory["peers"], memory.pop("mask keys"), strict=True))
            pairwise = _pairwise(self._client, memory.pop("mask"), peers, self._graph.label, words)
            return words + pairwise + _expanded(memory.pop("seed"), words)

    def reveal(self, survivors: Collection[int]) -> dict[int, bytes]:
        """Returns one share for each neighbour: of its seed if it survived, else of its key."""
        with self._step("revealed") as memory:
            counted = {client for client in survivors if client in self._graph}
            if self._client not in counted or len(counted) < self._graph.least_survivors:
                raise RefusalError("Too few clients uploaded for their sum to be unmasked.")
            self._enough(counted.intersection(memory["peers"]))
            shares = {
                peer: both[:SHARE_BYTES] if peer in counted else both[SHARE_BYTES:]
                for peer, both in zip(memory["peers"], memory["held"], strict=True)
            }
            shares[self._client] = memory["own share"]
            memory.clear()
            return shares

    @contextmanager
    def _step(self, step: str) -> Iterator[MutableMapping[str, Any]]:
        memory, before = self._memory, _STEPS[_STEPS.index(step) - 1]
        if (memory.get("label"), memory.get("step")) != (self._graph.label, before):
            raise RefusalError("That step of the secure sum is out of turn.")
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
            keys = {peer: public_keys[peer][KEY_BYTES:] for peer in peers}
            total += _pairwise(owner, secret, keys, graph.label, total)
    return total


def are_usable(public_keys: bytes) -> bool:
    """Tells whether neighbours can agree on a secret with these keys, so none will refuse."""
    probe = X25519PrivateKey.generate()
    try:
        for key in (public_keys[:KEY_BYTES], public_keys[KEY_BYTES:]):
            sealing.shared_secret(probe, key)
    except RefusalError:
        return False
    return True


def _pairwise(
    client: int, private_key: bytes, peers: Mapping[int, bytes], label: str, like: Words
) -> Words:
    """The lower id adds a pair's mask, and the higher one subtracts it."""
    ours, total = X25519PrivateKey.from_private_bytes(private_key), np.zeros_like(like)
    for peer, key in peers.items():
        mask = _expanded(_pair_key(ours, key, label), like)
        (np.add if client < peer else np.subtract)(total, mask, out=total)
    return total


def _pair_key(ours: X25519PrivateKey, their_key: bytes, label: str) -> bytes:
    return hmac.digest(sealing.shared_secret(ours, their_key), label.encode(), "sha256")


def _expanded(key: bytes, like: Words) -> Words:
    return np.frombuffer(Stream(key).read(like.nbytes), dtype=like.dtype)


def _route(sender: int, receiver: int) -> bytes:
    return f"{sender} to {receiver}".encode()
