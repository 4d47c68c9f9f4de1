"""A deployment's certificates, and each node's keys."""

import hmac
import ipaddress
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedpriv.crypto import sealing

_VALID_FOR = timedelta(days=825)
# Another machine's clock may be behind.
_BACKDATED_BY = timedelta(days=1)
_UNENCRYPTED = serialization.NoEncryption()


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
