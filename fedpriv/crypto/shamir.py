"""Shamir's secret sharing, in the field of the prime 2^255 - 19."""

import math
import secrets
from collections.abc import Iterable, Mapping
from functools import lru_cache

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
    """Interpolates at 0."""
    terms = zip(_weights(tuple(shares)), shares.values(), strict=True)
    secret = sum(weight * int.from_bytes(share) for weight, share in terms)
    return (secret % _PRIME).to_bytes(SECRET_BYTES)


@lru_cache(maxsize=4)
def _weights(holders: tuple[int, ...]) -> list[int]:
    """Lagrange's coefficients. On a complete graph, the same holders give every secret."""
    points = [holder + 1 for holder in holders]
    below = [x * math.prod(other - x for other in points if other != x) for x in points]
    # With one denominator there is one inversion.
    common = math.lcm(*below)
    scale = math.prod(points) * pow(common, -1, _PRIME)
    return [common // part * scale % _PRIME for part in below]
