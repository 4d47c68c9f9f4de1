"""Keeps the server from putting keys or words of its own in the place of a peer's.

A lasting key is compared with the pinned one. What is made for one round comes with its maker's
signature, which the server passes on beside it.
"""

import hashlib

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
    if message.metadata.message_type == wire.query_type(row_table.SUM):
        # Whatever the server added to a client's final words would show at the rows that it
        # touched, and could be far larger than the noise.
        clients = wire.part(message, "clients", np.int32, None).tolist()
        final = wire.part(message, "final", np.uint32, len(clients), None, None)
        return {client: words.tobytes() for client, words in zip(clients, final, strict=True)}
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
        for client, content in relayed.items():
            statement = _statement(self._terms, message, round, content)
            if not _has_signed(self._terms, client, statement, message):
                raise RefusedError(Refusal.UNKNOWN_KEY, f"Site {client} did not sign it.")

    def sign(self, message: Message, round: int, reply: Message) -> None:
        """Adds a signature to a reply that the server will pass on."""
        if (content := _made_for_peers(self._terms, message, reply, self._number)) is not None:
            statement = _statement(self._terms, message, round, content)
            signature = self._identity.signing_key.sign(statement)
            reply.content[SIGNATURES] = ConfigRecord({str(self._number): signature})


def would_be_refused(terms: Terms, client: int, message: Message, reply: Message) -> bool:
    """Tells the server whether a site's reply lacks the signature that its peers will ask for."""
    try:
        content = _made_for_peers(terms, message, reply, client)
    except (wire.MalformedError, KeyError, ValueError):
        return True
    if content is None:
        return False
    statement = _statement(terms, message, wire.config_of(message)[wire.ROUND], content)
    return not _has_signed(terms, client, statement, reply)


def _made_for_peers(terms: Terms, message: Message, reply: Message, client: int) -> bytes | None:
    if message.metadata.message_type == wire.query_type(secure_uplink.ADVERTISE):
        return wire.by_client(reply, secure_sum.PUBLIC_BYTES)[client]
    if message.metadata.message_type == wire.query_type(row_table.ASK):
        return wire.part(reply, "box", np.uint8, row_table.BOX_BYTES).tobytes()
    if terms.helper and not wire.is_query(message):
        # The final words come first in the upload, and are as many as those of the answer.
        return wire.vector_of(reply)[: wire.part(message, "answer", np.uint32, None).size].tobytes()
    return None


def _has_signed(terms: Terms, client: int, statement: bytes, carrier: Message) -> bool:
    key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(terms.sites[client].signing_key))
    try:
        key.verify(wire.config_of(carrier, SIGNATURES)[str(client)], statement)
    except (InvalidSignature, KeyError, TypeError):
        return False
    return True


def _statement(terms: Terms, message: Message, round: int, content: bytes) -> bytes:
    """It names the cohort, so that two neighbours cannot have been told different ones."""
    config = wire.config_of(message)
    cohort, phase = config.get(wire.COHORT, []), config.get(wire.PHASE)
    return canonical([terms.run_id, round, phase, cohort, hashlib.sha256(content).hexdigest()])
