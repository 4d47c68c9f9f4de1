"""How like a guess is to an original: for images from 0 to 1, and for a table's rows."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from fedpriv.arrays import Doubles, Indices

MOST_PSNR = 100.0
_WINDOW = 7
# A cell is recovered if it is within this share of its column's standard deviation.
CELL_TOLERANCE = 0.1


def psnr(guesses: Doubles, originals: Doubles) -> Doubles:
    errors = (np.clip(guesses, 0, 1) - originals).reshape(len(originals), -1)
    return -10 * np.log10(np.maximum(np.mean(errors**2, axis=1), 10 ** (-MOST_PSNR / 10)))


def ssim(guess: Doubles, original: Doubles) -> float:
    """Returns the mean over all full 7 x 7 windows of each channel, with sample variances."""
    shape = tuple(min(_WINDOW, side) for side in original.shape[-2:])
    a, b = (
        sliding_window_view(image, shape, axis=(-2, -1)).reshape(-1, shape[0] * shape[1])
        for image in (np.clip(guess, 0, 1), original)
    )
    mean_a, mean_b, degrees = a.mean(axis=1), b.mean(axis=1), max(a.shape[1] - 1, 1)
    a, b = a - mean_a[:, None], b - mean_b[:, None]
    brightness = (2 * mean_a * mean_b + 1e-4) / (mean_a**2 + mean_b**2 + 1e-4)
    shared, separate = (np.sum(terms, axis=1) / degrees for terms in (2 * a * b, a * a + b * b))
    return float(np.mean(brightness * (shared + 9e-4) / (separate + 9e-4)))


def cells_recovered(guesses: Doubles, originals: Doubles, deviations: Doubles) -> Doubles:
    # A column that never varies has no deviation, and float32 leaves an error all the same.
    tolerance = CELL_TOLERANCE * deviations + 1e-6 * np.abs(originals) + 1e-12
    return (np.abs(guesses - originals) <= tolerance).astype(np.float64)


def matched(guesses: Doubles, originals: Doubles) -> tuple[Indices, Indices]:
    """Pairs them one to one by the Hungarian method, for the highest total PSNR."""
    flat = (values.reshape(len(values), -1) for values in (guesses, originals))
    squares = cdist(*flat, metric="sqeuclidean") / originals[0].size
    return linear_sum_assignment(np.log(np.maximum(squares, 10 ** (-MOST_PSNR / 10))))
