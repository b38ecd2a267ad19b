"""The first items of ranked lists, and the nearest neighbours of embeddings."""

import numpy as np

from quantkit.kernels import Array

# An application seldom shows more of a list.
FIRST = 10


def first_items(rows: Array, are_ids: bool) -> Array:
    """From lists of ids, or from a score for each item. Of few items it takes half, since all would always agree."""
    return rows[:, :FIRST] if are_ids else highest(rows, min(FIRST, rows.shape[1] // 2))


def highest(scores: Array, count: int) -> Array:
    """The columns of each row's highest scores, the best first. Ties go to the lower index."""
    return np.argsort(-scores, axis=1, kind="stable")[:, :count]


def overlap(wanted: Array, got: Array) -> Array:
    """For each row: the share of the wanted items that were got, in any order."""
    return (wanted[:, :, None] == got[:, None, :]).any(axis=2).mean(axis=1)


def directions(rows: Array) -> Array:
    """Each row at length 1, in float64. A row of zeros stays so."""
    rows = np.nan_to_num(rows.astype(np.float64), posinf=0, neginf=0)
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(lengths > 0, lengths, 1)


def cosines(wanted: Array, got: Array) -> Array:
    """Of each pair of rows. Two rows of zeros are alike."""
    both_zero = ~wanted.any(axis=1) & ~got.any(axis=1)
    return np.minimum((directions(wanted) * directions(got)).sum(axis=1) + both_zero, 1)
