"""A deployment's keys, and the signatures that keep the server from speaking for a site.

A lasting key is compared with the pinned one. What is made for one round comes with its maker's
signature, which the server passes on beside it.
"""

import hashlib
import hmac
import ipaddress
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from flwr.app import ConfigRecord, Message

from fedpriv.aggregation import rows, secure
from fedpriv.crypto import sealing, secure_sum
from fedpriv.deploy import layout
from fedpriv.deploy.agreement import FederationFile, Node, Refusal, RefusedError
from fedpriv.deploy.party_settings import read_party_file
from fedpriv.engine import wire
from fedpriv.errors import InputError
from fedpriv.ledger.entries import canonical
from fedpriv.querying import QUERY

_VALID_FOR = timedelta(days=825)
# Another machine's clock may be behind.
_BACKDATED_BY = timedelta(days=1)
_UNENCRYPTED = serialization.NoEncryption()

# A record that holds signatures by their makers' ids
SIGNATURES = "signatures"


class Authority:
    """Signs a deployment's certificates. Its key is never stored, so it can sign no later one."""

    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP384R1())
        self._name = _name(f"fedpriv deployment {secrets.token_hex(4)}")
        uses = x509.KeyUsage(
            **dict.fromkeys(("key_cert_sign", "crl_sign"), True),
            **dict.fromkeys(("digital_signature", "content_commitment", "key_agreement"), False),
            **dict.fromkeys(("key_encipherment", "data_encipherment"), False),
            **dict.fromkeys(("encipher_only", "decipher_only"), False),
        )
        limits = x509.BasicConstraints(ca=True, path_length=0)
        self.certificate = self._signed(self._name, self._key, critical=[limits, uses])

    def issue(self, hosts: Iterable[str]) -> tuple[bytes, bytes]:
        """Returns a certificate for a server with these names or addresses, and its key."""
        key, names = ec.generate_private_key(ec.SECP384R1()), list(dict.fromkeys(hosts))
        certificate = self._signed(
            _name(names[0]),
            key,
            critical=[x509.BasicConstraints(ca=False, path_length=None)],
            others=[
                x509.SubjectAlternativeName(list(map(_alternative_name, names))),
                x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
            ],
        )
        return certificate, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, _UNENCRYPTED)

    def _signed(
        self,
        subject: x509.Name,
        key: ec.EllipticCurvePrivateKey,
        critical: Iterable[x509.ExtensionType],
        others: Iterable[x509.ExtensionType] = (),
    ) -> bytes:
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            issuer_name=self._name,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - _BACKDATED_BY,
            not_valid_after=now - _BACKDATED_BY + _VALID_FOR,
        )
        # Python 3.13 refuses a chain without these.
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        )
        for extension in critical:
            builder = builder.add_extension(extension, critical=True)
        for extension in (*others, *identifiers):
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(self._key, hashes.SHA384()).public_bytes(Encoding.PEM)


def new_node_key() -> tuple[bytes, str]:
    """Returns a key with which a SuperNode logs in, and its public half, in Flower's formats."""
    key = ec.generate_private_key(ec.SECP384R1())
    public = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    return key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, _UNENCRYPTED), public.decode()


def write_keys(party: Path) -> Node:
    """Makes the key with which a node logs in, and the one by which peers know it."""
    layout.write_privately(party / layout.NODE_KEY, new_node_key()[0])
    layout.write_privately(party / layout.IDENTITY_KEY, Identity.new().secret)
    return public_keys_of(party)


def public_keys_of(party: Path) -> Node:
    private, secret = (read_party_file(party, n) for n in (layout.NODE_KEY, layout.IDENTITY_KEY))
    try:
        login = serialization.load_ssh_private_key(private, None).public_key()
    except ValueError:
        raise InputError(
            f"{party / layout.NODE_KEY} is damaged. Restore it, or make new keys with "
            "fedpriv deploy enrol --new-keys."
        ) from None
    public = login.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    return Node(node_key=public.decode(), **Identity(secret).public_keys())


@dataclass(frozen=True)
class Identity:
    """The keys by which peers know a node, whatever the server tells them."""

    secret: bytes

    @classmethod
    def new(cls) -> "Identity":
        return cls(secrets.token_bytes(sealing.KEY_BYTES))

    @property
    def exchange_key(self) -> bytes:
        return hmac.digest(self.secret, b"key agreement", "sha256")

    @property
    def signing_key(self) -> ed25519.Ed25519PrivateKey:
        seed = hmac.digest(self.secret, b"signatures", "sha256")
        return ed25519.Ed25519PrivateKey.from_private_bytes(seed)

    def public_keys(self) -> dict[str, str]:
        return {
            "exchange_key": sealing.public_key(self.exchange_key).hex(),
            "signing_key": self.signing_key.public_key().public_bytes_raw().hex(),
        }


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def relayed_by(message: Message) -> dict[int, bytes]:
    """Returns what an instruction passes on from each peer. Raises MalformedError."""
    if message.metadata.message_type == wire.query_type(secure.SHARE):
        return wire.by_client(message, secure_sum.PUBLIC_BYTES)
    if message.metadata.message_type == wire.query_type(rows.RETRIEVE):
        clients = wire.part(message, "clients", np.int32, None).tolist()
        boxes = wire.part(message, "boxes", np.uint8, len(clients), rows.BOX_BYTES)
        return {client: box.tobytes() for client, box in zip(clients, boxes, strict=True)}
    if message.metadata.message_type == wire.query_type(rows.SUM):
        # Whatever the server added to a client's final words would show at the rows that it
        # touched, and could be far larger than the noise.
        clients = wire.part(message, "clients", np.int32, None).tolist()
        final = wire.part(message, "final", np.uint32, len(clients), None, None)
        return {client: words.tobytes() for client, words in zip(clients, final, strict=True)}
    return {}


class Peers:
    """The pinned nodes of a run, and the signatures that the server passes between them."""

    def __init__(self, federation_file: FederationFile) -> None:
        self._run_id = federation_file.run_id
        self._sites, self._helper = federation_file.sites, federation_file.helper

    def check(self, message: Message, round: int) -> None:
        """Raises RefusedError unless all that an instruction says of the peers is their own."""
        config, sites = wire.config_of(message), self._sites
        cohort, relayed = config.get(wire.COHORT, []), relayed_by(message)
        if not all(0 <= client < len(sites) for client in (*cohort, *relayed)):
            raise RefusedError(Refusal.UNKNOWN_KEY, "The server named a site that does not exist.")
        pinned = {
            wire.PUBLIC_KEYS: [bytes.fromhex(sites[client].exchange_key) for client in cohort],
            wire.HELPER_KEY: self._helper and bytes.fromhex(self._helper.exchange_key),
        }
        for name, keys in pinned.items():
            if config.get(name, keys) != keys:
                raise RefusedError(Refusal.UNKNOWN_KEY, f'The server sent another "{name}".')
        for client, content in relayed.items():
            if not self._has_signed(client, self._statement(message, round, content), message):
                raise RefusedError(Refusal.UNKNOWN_KEY, f"Site {client} did not sign it.")

    def sign(
        self, message: Message, round: int, reply: Message, client: int, identity: Identity
    ) -> None:
        """Adds a signature to a reply that the server will pass on."""
        if (content := self._made_for_peers(message, reply, client)) is not None:
            signature = identity.signing_key.sign(self._statement(message, round, content))
            reply.content[SIGNATURES] = ConfigRecord({str(client): signature})

    def would_refuse(self, message: Message, reply: Message, client: int) -> bool:
        """Tells the server whether a site's reply lacks the signature that peers will ask for."""
        try:
            content = self._made_for_peers(message, reply, client)
        except (wire.MalformedError, KeyError, ValueError):
            return True
        if content is None:
            return False
        statement = self._statement(message, wire.config_of(message)[wire.ROUND], content)
        return not self._has_signed(client, statement, reply)

    def _made_for_peers(self, message: Message, reply: Message, client: int) -> bytes | None:
        if message.metadata.message_type == wire.query_type(secure.ADVERTISE):
            return wire.by_client(reply, secure_sum.PUBLIC_BYTES)[client]
        if message.metadata.message_type == wire.query_type(rows.ASK):
            return wire.part(reply, "box", np.uint8, rows.BOX_BYTES).tobytes()
        if self._helper and not (wire.is_query(message) or QUERY in wire.config_of(message)):
            # The final words come first in the upload, and are as many as those of the answer.
            count = wire.part(message, "answer", np.uint32, None).size
            return wire.vector_of(reply)[:count].tobytes()
        return None

    def _has_signed(self, client: int, statement: bytes, carrier: Message) -> bool:
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(self._sites[client].signing_key))
        try:
            key.verify(wire.config_of(carrier, SIGNATURES)[str(client)], statement)
        except (InvalidSignature, KeyError, TypeError):
            return False
        return True

    def _statement(self, message: Message, round: int, content: bytes) -> bytes:
        """It names the query and the cohort, so that no two neighbours were told different ones."""
        config, digest = wire.config_of(message), hashlib.sha256(content).hexdigest()
        cohort, phase = config.get(wire.COHORT, []), config.get(wire.PHASE)
        return canonical([self._run_id, config.get(QUERY), round, phase, cohort, digest])
