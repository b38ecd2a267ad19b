"""Random orthogonal matrices that spread a large channel evenly over all channels."""

import numpy as np

from quantkit.kernels import Array


def hadamard(size: int) -> Array:
    """Sylvester's matrix, scaled to be orthogonal. The size must be a power of two."""
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / np.sqrt(size)


def random_rotation(size: int, random: np.random.Generator) -> Array:
    """A Hadamard matrix with random signs, whose entries all have the same size.

    Sylvester's construction covers the largest power of two that divides the size. The odd factor that is left gets
    an orthonormal cosine transform, whose entries are within a factor of the square root of 2 of that ideal.
    """
    power_of_two = size & -size
    odd = size // power_of_two
    halves = np.arange(odd) + 0.5
    cosines = np.sqrt(2 / odd) * np.cos(np.pi / odd * np.outer(halves, halves))
    signs = random.choice([-1.0, 1.0], (size, 1))
    return signs * np.kron(cosines, hadamard(power_of_two))


def keeping_means(rotation: Array) -> Array:
    """The rotation followed by the reflection that takes a row of ones back to itself. A row then keeps its mean."""
    normal = rotation.sum(axis=0) - 1
    length = normal @ normal
    if length < 1e-12:  # It keeps a row of ones already, but for rounding.
        return rotation
    return rotation - np.outer(rotation @ normal, 2 * normal / length)
