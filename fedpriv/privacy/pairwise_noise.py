"""Noise that is partly pairwise masks, which cancel in the sum (SecLDP), and its privacy."""

import hashlib
import hmac
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedpriv.arrays import Floats
from fedpriv.crypto.sealing import shared_secret
from fedpriv.randomness import Randomness, Stream


def effective_std(
    *, clients: int, malicious: int, colluding: int, correlated_std: float, independent_std: float
) -> float:
    """Returns the deviation of independent noise that would hide one upload equally well.

    The observer sees every honest upload, and knows the masks of the colluders. With h honest
    clients, what it cannot remove has the covariance c^2 (h I - 1 1^T) + r^2 I in each
    coordinate, where r^2 = (malicious - colluding) c^2 + independent_std^2. This is the inverse
    square root of a diagonal entry of that matrix's inverse.
    """
    residual = math.hypot(math.sqrt(malicious - colluding) * correlated_std, independent_std)
    total = math.hypot(math.sqrt(clients - colluding) * correlated_std, independent_std)
    return total * (residual / math.hypot(residual, correlated_std))


def usual_correlated_std(independent_std: float, malicious: int) -> float:
    """At a given epsilon, this split nearly minimises the noise on the honest clients' mean."""
    return independent_std / max(malicious, 1) ** 0.25


def pairwise_mask(
    client: int, private_key: bytes, public_keys: Mapping[int, bytes], *, label: str, size: int
) -> Floats:
    """Returns the sum of a client's masks with each of the others in `public_keys`.

    The lower id adds a pair's mask and the higher one subtracts it. `label` must name the run,
    the round and the phase, so that no mask is used twice.
    """
    total = np.zeros(size, dtype=np.float32)
    for other in sorted(set(public_keys) - {client}):
        pair = repr((label, min(client, other), max(client, other))).encode()
        key = hmac.digest(_pair_secret(private_key, public_keys[other]), pair, "sha256")
        (np.add if client < other else np.subtract)(total, Stream(key).normal(size), out=total)
    return total


@lru_cache(maxsize=2**16)
def _pair_secret(private_key: bytes, their_key: bytes) -> bytes:
    ours = X25519PrivateKey.from_private_bytes(private_key)
    return hashlib.sha256(shared_secret(ours, their_key)).digest()


def simulated_masks(
    clients: Sequence[int], cohort: Sequence[int], randomness: Randomness, *, label: str, size: int
) -> Floats:
    """Returns a row for each of `clients`, with the joint law of the cohort's pairwise masks.

    The cohort is halved again and again. Each split draws one vector, which its two sides add
    with opposite signs, so n clients need n - 1 draws and not n^2. There are no pairwise secrets:
    this is for simulation alone.
    """
    masks = np.empty((len(clients), size), dtype=np.float32)
    row_of = {client: row for row, client in enumerate(clients)}
    wanted = np.cumsum([0, *(client in row_of for client in cohort)])
    # A nested function that called itself would keep `masks` alive until the next collection.
    parts = [(0, len(cohort), np.zeros(size, dtype=np.float32))]
    while parts:
        start, stop, inherited = parts.pop()
        if stop - start == 1:
            masks[row_of[cohort[start]]] = inherited
            continue
        middle = (start + stop) // 2
        left, right = middle - start, stop - middle
        vector = randomness.secret(f"masks {label} {start} {stop}").normal(size)
        scale = math.sqrt(len(cohort) / (left * right * (left + right)))
        if wanted[middle] < wanted[stop]:
            parts.append((middle, stop, inherited - scale * left * vector))
        if wanted[start] < wanted[middle]:
            parts.append((start, middle, inherited + scale * right * vector))
    return masks
