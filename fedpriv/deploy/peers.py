"""Keeps the server from putting keys of its own in the place of a peer's.

A lasting key is compared with the pinned one. A key or a box that is made for one round comes with
its maker's signature, which the server passes on beside it.
"""

import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from flwr.app import ConfigRecord, Message

from fedpriv.crypto import secure_sum
from fedpriv.deploy.agreement import Terms
from fedpriv.deploy.keys import Identity
from fedpriv.deploy.refusals import Refusal, RefusedError
from fedpriv.engine import row_table, secure_uplink, wire
from fedpriv.privacy.ledger import canonical

# A record that holds signatures by their makers' ids
SIGNATURES = "signatures"


def relayed_by(message: Message) -> dict[int, bytes]:
    """Returns what an instruction passes on from each peer. Raises MalformedError."""
    if message.metadata.message_type == wire.query_type(secure_uplink.SHARE):
        return wire.by_client(message, secure_sum.PUBLIC_BYTES)
    if message.metadata.message_type == wire.query_type(row_table.RETRIEVE):
        clients = wire.part(message, "clients", np.int32, None).tolist()
        boxes = wire.part(message, "boxes", np.uint8, len(clients), row_table.BOX_BYTES)
        return {client: box.tobytes() for client, box in zip(clients, boxes, strict=True)}
    return {}


class Peers:
    def __init__(self, terms: Terms, identity: Identity, number: int) -> None:
        self._terms = terms
        self._identity = identity
        self._number = number

    def check(self, message: Message, round: int) -> None:
        config, sites, helper = wire.config_of(message), self._terms.sites, self._terms.helper
        cohort, relayed = config.get(wire.COHORT, []), relayed_by(message)
        if not all(0 <= client < len(sites) for client in (*cohort, *relayed)):
            raise RefusedError(Refusal.UNKNOWN_KEY, "The server named a site that does not exist.")
        pinned = {
            wire.PUBLIC_KEYS: [bytes.fromhex(sites[client].exchange_key) for client in cohort],
            row_table.HELPER_KEY: helper and bytes.fromhex(helper.exchange_key),
        }
        for name, keys in pinned.items():
            if config.get(name, keys) != keys:
                raise RefusedError(Refusal.UNKNOWN_KEY, f'The server sent another "{name}".')
        signatures = wire.config_of(message, SIGNATURES)
        for client, content in relayed.items():
            key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(sites[client].signing_key))
            try:
                key.verify(signatures[str(client)], self._statement(message, round, content))
            except (InvalidSignature, KeyError, TypeError):
                raise RefusedError(Refusal.UNKNOWN_KEY, f"Site {client} did not sign it.") from None

    def sign(self, message: Message, round: int, reply: Message) -> None:
        """Adds a signature to a reply that the server will pass on."""
        if message.metadata.message_type == wire.query_type(secure_uplink.ADVERTISE):
            content = wire.by_client(reply, secure_sum.PUBLIC_BYTES)[self._number]
        elif message.metadata.message_type == wire.query_type(row_table.ASK):
            content = wire.part(reply, "box", np.uint8, row_table.BOX_BYTES).tobytes()
        else:
            return
        signature = self._identity.signing_key.sign(self._statement(message, round, content))
        reply.content[SIGNATURES] = ConfigRecord({str(self._number): signature})

    def _statement(self, message: Message, round: int, content: bytes) -> bytes:
        """It names the cohort, so that two neighbours cannot have been told different ones."""
        config = wire.config_of(message)
        cohort, phase = config.get(wire.COHORT, []), config.get(wire.PHASE)
        return canonical([self._terms.run_id, round, phase, cohort, content.hex()])
