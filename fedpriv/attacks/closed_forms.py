"""What a gradient gives away without a search: a linear layer's inputs, and the labels."""

import numpy as np

from fedpriv.arrays import Doubles, Indices


def linear_inputs(at_weights: Doubles, at_bias: Doubles, count: int) -> Doubles:
    """Returns guesses at the inputs of a fully connected layer. Their scale cancels.

    For one input, row i of the weights' gradient is the bias's entry i times that input, and
    least squares finds it. For several, each of the strongest rows gives a blend of them.
    """
    if count == 1:
        return _quotients((at_bias @ at_weights)[None], np.array([at_bias @ at_bias]))
    strongest = np.argsort(-np.abs(at_bias), kind="stable")[:count]
    return _quotients(at_weights[strongest], at_bias[strongest])


def binned_inputs(at_weights: Doubles, at_bias: Doubles, count: int) -> Doubles:
    """Undoes an imprint layer. Neighbouring units differ by the inputs of one bin alone."""
    steps, sizes = (-np.diff(values, axis=0, append=0) for values in (at_weights, at_bias))
    fullest = np.argsort(-np.abs(sizes), kind="stable")[:count]
    return _quotients(steps[fullest], sizes[fullest])


def label_counts(at_last_bias: Doubles, mean_softmax: Doubles, count: int) -> Indices:
    """Returns how many of `count` rows have each label. Several rows need the gradient's scale."""
    if count == 1:
        return np.bincount([at_last_bias.argmin()], minlength=len(at_last_bias))
    return whole_shares(np.maximum(mean_softmax - at_last_bias, 0), count)


def whole_shares(weights: Doubles, count: int) -> Indices:
    """Splits `count` in proportion to the weights, by the largest remainders."""
    weights = weights if weights.sum() > 0 else np.ones_like(weights)
    exact = count * weights / weights.sum()
    shares = np.floor(exact).astype(np.int64)
    shares[np.argsort(shares - exact, kind="stable")[: count - shares.sum()]] += 1
    return shares


def _quotients(rows: Doubles, divisors: Doubles) -> Doubles:
    return np.divide(rows, divisors[:, None], out=np.zeros_like(rows), where=divisors[:, None] != 0)
