"""The privacy of noise that is partly pairwise masks, which cancel in the sum (SecLDP)."""

import math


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
