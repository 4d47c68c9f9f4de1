"""Correlated noise in messages: the clients' keys, the server's directory, and the masks."""

from collections.abc import Iterable
from typing import cast

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedpriv.arrays import Floats
from fedpriv.crypto import sealing
from fedpriv.data.partitions import Partition
from fedpriv.engine import wire
from fedpriv.engine.client_half import Turn
from fedpriv.engine.uplink import ClientRequest, Query, Uplink
from fedpriv.privacy import pairwise_noise
from fedpriv.privacy.policy import ClientPolicy
from fedpriv.randomness import Randomness

_KEY = "key"
_SECRETS = "secrets"
KEY_QUERY = wire.query_type(_KEY)


class KeyDirectory:
    """The server's copy of the public keys. It asks each client once."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._keys: dict[int, bytes] = {}

    def keys_of(self, clients: Iterable[int]) -> dict[int, bytes]:
        """Leaves out a client that gives no key, since nobody can share a mask with it."""
        wanted = list(clients)
        queries = [
            Message(RecordDict(), wire.node_of(client), KEY_QUERY)
            for client in wanted
            if client not in self._keys
        ]
        for reply in self._grid.send_and_receive(queries):
            key = reply.content[wire.CONFIG].get(_KEY) if reply.has_content() else None
            if isinstance(key, bytes) and len(key) == sealing.KEY_BYTES:
                self._keys[wire.sender_of(reply)] = key
        return {client: self._keys[client] for client in wanted if client in self._keys}


class CorrelatedUplink(Uplink):
    def queries(self) -> dict[str, Query]:
        return {_KEY: self._public_keys}

    def _public_keys(self, requests: list[ClientRequest]) -> list[RecordDict | None]:
        keys = (
            sealing.public_key(_private_key(request, self.policy.randomness))
            for request in requests
        )
        return [RecordDict({wire.CONFIG: ConfigRecord({_KEY: key})}) for key in keys]


def unit_masks(
    turn: Turn, requests: list[ClientRequest], policy: ClientPolicy, partition: Partition
) -> Floats:
    """Returns each client's total mask, for pairs of unit variance."""
    masking, randomness, size = policy.masking, policy.randomness, policy.update_size
    assert masking is not None
    if not masking.pairwise:
        # In the order that makes the chunks, a chunk's clients share most of their draws.
        cohort = partition.largest_first(turn.configs[0][wire.COHORT])
        label = f"{turn.round} {turn.phase}"
        return pairwise_noise.simulated_masks(
            turn.clients, cohort, randomness, label=label, size=size
        )
    return np.stack(
        [
            pairwise_noise.pairwise_mask(
                request.client,
                _private_key(request, randomness),
                dict(
                    zip(request.config[wire.COHORT], request.config[wire.PUBLIC_KEYS], strict=True)
                ),
                label=masking.label(turn.round, turn.phase),
                size=size,
            )
            for request in requests
        ]
    )


def give_key(state: RecordDict, private_key: bytes) -> None:
    """Has a client use a key that its peers have pinned, and not make one."""
    state[_SECRETS] = ConfigRecord({_KEY: private_key})


def private_key_in(state: RecordDict) -> bytes:
    """Returns a client's key from its own state, as one that colludes would hand it over."""
    return cast(bytes, state[_SECRETS][_KEY])


def _private_key(request: ClientRequest, randomness: Randomness) -> bytes:
    secrets = request.secrets(_SECRETS)
    if _KEY not in secrets:
        stream = randomness.secret("private key", client=request.client)
        secrets[_KEY] = stream.read(sealing.KEY_BYTES)
    return secrets[_KEY]
