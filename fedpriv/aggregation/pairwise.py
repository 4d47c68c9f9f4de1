"""Correlated noise in messages: the clients' keys, which the server passes on, and the masks."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict

from fedpriv.arrays import Floats
from fedpriv.crypto import sealing
from fedpriv.data.partitions import Partition
from fedpriv.engine import wire
from fedpriv.engine.aggregator import Aggregator, ClientRequest, Exchange, Uplink, requests_in
from fedpriv.engine.client_half import Turn
from fedpriv.engine.transport import Transport
from fedpriv.privacy import pairwise_noise
from fedpriv.privacy.policy import ClientPolicy
from fedpriv.randomness import Randomness

_KEY = "key"
_SECRETS = "secrets"
KEY_QUERY = wire.query_type(_KEY)


class PairwiseAggregator(Aggregator):
    """A plain sum, whose clients are first told with whom they share masks."""

    def __init__(self, *, min_cohort: int, has_keys: bool) -> None:
        super().__init__()
        self.uplink, self.can_share_nodes = PairwiseUplink, False
        self._min_cohort, self._has_keys = min_cohort, has_keys
        self._keys: dict[int, bytes] = {}

    def enrol(
        self, due: list[int], isolated: Collection[int], transport: Transport
    ) -> tuple[list[int], dict[str, Any]]:
        peers, _ = super().enrol(due, isolated, transport)
        if len(peers) < self._min_cohort:
            # The claim allows for silent peers. Their masks do not cancel, which only adds noise.
            peers = due
        if not self._has_keys:
            return peers, {wire.COHORT: peers}
        self._ask_for_keys([client for client in peers if client not in self._keys], transport)
        # Nobody can share a mask with a client that gives no key.
        peers = [client for client in peers if client in self._keys]
        return peers, {wire.COHORT: peers, wire.PUBLIC_KEYS: [self._keys[peer] for peer in peers]}

    def _ask_for_keys(self, clients: list[int], transport: Transport) -> None:
        queries = [Message(RecordDict(), wire.node_of(client), KEY_QUERY) for client in clients]
        for reply in transport.send_and_receive(queries):
            key = reply.content[wire.CONFIG].get(_KEY) if reply.has_content() else None
            if isinstance(key, bytes) and len(key) == sealing.KEY_BYTES:
                self._keys[wire.sender_of(reply)] = key


class PairwiseUplink(Uplink):
    def queries(self) -> dict[str, Exchange]:
        return {_KEY: self._public_keys}

    def admits(self, request: ClientRequest) -> bool:
        masking = self.policy.masking
        assert masking is not None
        return masking.accepts(request.client, request.config.get(wire.COHORT, []))

    def masks(self, turn: Turn, requests: list[ClientRequest]) -> Floats | None:
        policy = self.policy
        if not (policy.masking and policy.masking.multiplier and policy.clip_norm):
            return None
        masks = unit_masks(turn, requests, policy, self.half.site.partition)
        return masks * np.float32(policy.masking.multiplier * policy.clip_norm)

    def _public_keys(self, requests: list[ClientRequest]) -> list[RecordDict | None]:
        return [_public_key(request, self.policy.randomness) for request in requests]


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


def key_reply(message: Message, context: Context, randomness: Randomness) -> Message:
    """Answers `KEY_QUERY` at a node that is one client."""
    (request,) = requests_in(message, context, clients_per_node=1)
    return Message(_public_key(request, randomness), reply_to=message)


@contextmanager
def lending_key(state: RecordDict, other: RecordDict) -> Iterator[None]:
    """A client has one lasting key, also where it keeps a part of its state apart."""
    if _SECRETS in state:
        other[_SECRETS] = state[_SECRETS]
    try:
        yield
    finally:
        other.pop(_SECRETS, None)


def private_key_in(state: RecordDict) -> bytes:
    """Returns a client's key from its own state, as one that colludes would hand it over."""
    return cast(bytes, state[_SECRETS][_KEY])


def _public_key(request: ClientRequest, randomness: Randomness) -> RecordDict:
    key = sealing.public_key(_private_key(request, randomness))
    return RecordDict({wire.CONFIG: ConfigRecord({_KEY: key})})


def _private_key(request: ClientRequest, randomness: Randomness) -> bytes:
    secrets = request.secrets(_SECRETS)
    if _KEY not in secrets:
        stream = randomness.secret("private key", client=request.client)
        secrets[_KEY] = stream.read(sealing.KEY_BYTES)
    return secrets[_KEY]
