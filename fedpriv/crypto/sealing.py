"""Encryption between two parties whose messages a third one relays."""

import secrets

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

KEY_BYTES = 32
_NONCE_BYTES = 12
_TAG_BYTES = 16
# What `seal` and `encrypt` add to the length of a message.
SEAL_BYTES = KEY_BYTES + _TAG_BYTES
ENCRYPTION_BYTES = _NONCE_BYTES + _TAG_BYTES

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_128_GCM)


class RefusalError(Exception):
    """A party will not go on, since what it was sent breaks the protocol. It holds no secret."""


def public_key(private_key: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(private_key).public_key().public_bytes_raw()


def shared_secret(ours: X25519PrivateKey, their_key: bytes) -> bytes:
    try:
        return ours.exchange(X25519PublicKey.from_public_bytes(their_key))
    except ValueError:
        raise RefusalError("A public key is not valid.") from None


def seal(message: bytes, their_key: bytes, context: bytes) -> bytes:
    """Returns a box that only the key's owner can open, and only for the same `context`."""
    return _SUITE.encrypt(message, X25519PublicKey.from_public_bytes(their_key), context)


def unseal(box: bytes, ours: X25519PrivateKey, context: bytes) -> bytes:
    try:
        return _SUITE.decrypt(box, ours, context)
    except (InvalidTag, ValueError):
        raise RefusalError("A box was changed, or was sealed for another purpose.") from None


def encrypt(message: bytes, key: bytes, context: bytes) -> bytes:
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, message, context)


def decrypt(encrypted: bytes, key: bytes, context: bytes) -> bytes:
    try:
        return AESGCM(key).decrypt(encrypted[:_NONCE_BYTES], encrypted[_NONCE_BYTES:], context)
    except (InvalidTag, ValueError):
        raise RefusalError("A message was changed, or was meant for another purpose.") from None
