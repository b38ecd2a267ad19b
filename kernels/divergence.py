"""The Kullback-Leibler divergence of the next token, by which a decoder is judged.

    KL = sum over tokens of p (log p - log q)

p is the float model's softmax and q the other's, and the result is in nats. An SQNR of the logits would mislead: most
of them belong to tokens that are never chosen, and adding a constant to all of them changes nothing.
"""

import math

import numpy as np

from quantkit.kernels import Array
from quantkit.kernels.measures import ErrorSums


def log_probabilities(logits: Array) -> Array:
    """[position, token]. A token that a model rules out with -inf gets a very low finite value."""
    rows = np.maximum(logits.reshape(-1, logits.shape[-1]), np.float32(-1e30), dtype=np.float32)
    with np.errstate(invalid="ignore"):
        rows -= rows.max(axis=1, keepdims=True)
    rows -= np.log(np.exp(rows).sum(axis=1, keepdims=True))
    return rows


def divergences(expected: Array, actual: Array) -> Array:
    """For each position. As for any output, those where the float model itself gives no numbers are left out."""
    wanted = log_probabilities(expected)
    by_position = np.einsum("ij,ij->i", np.exp(wanted), wanted - log_probabilities(actual), dtype=np.float64)
    return by_position[np.isfinite(wanted[:, 0])]


def divergence_sums(expected: Array, actual: Array) -> ErrorSums:
    """The evaluator's sums for two models' logits. Their noise ratio is the mean KL over the positions."""
    if expected.shape != actual.shape:
        return ErrorSums(other_shape=1)
    by_position = divergences(expected, actual)
    total = float(by_position.sum())
    count = len(by_position)
    if not math.isfinite(total):
        return ErrorSums(count, values=count, not_finite=1)
    return ErrorSums(count, max(total, 0.0), count)
