"""Shamir's secret sharing, in the field of the prime 2^255 - 19."""

import secrets
from collections.abc import Iterable, Mapping

SECRET_BYTES = 32
_PRIME = 2**255 - 19


def new_secret() -> bytes:
    """Returns a random member of the field, from the operating system."""
    return secrets.randbelow(_PRIME).to_bytes(SECRET_BYTES)


def split(secret: bytes, holders: Iterable[int], threshold: int) -> dict[int, bytes]:
    """Any `threshold` of the shares give the secret, and fewer show nothing. Ids start at 0."""
    coefficients = [int.from_bytes(new_secret()) for _ in range(threshold - 1)]
    coefficients.append(int.from_bytes(secret))
    shares = {}
    for holder in holders:
        value = 0
        for coefficient in coefficients:
            value = value * (holder + 1) + coefficient
        shares[holder] = (value % _PRIME).to_bytes(SECRET_BYTES)
    return shares


def combine(shares: Mapping[int, bytes]) -> bytes:
    """Interpolates at 0. The terms share one denominator, so there is one inversion."""
    numerator, denominator = 0, 1
    for holder, share in shares.items():
        above, below = int.from_bytes(share), 1
        for other in shares:
            if other != holder:
                above, below = above * (other + 1), below * (other - holder)
        numerator = (numerator * below + above * denominator) % _PRIME
        denominator = denominator * below % _PRIME
    return (numerator * pow(denominator, -1, _PRIME) % _PRIME).to_bytes(SECRET_BYTES)
