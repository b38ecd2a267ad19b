"""Weighs down the rows that come from a sample's padding, which may be nine in ten of them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quantkit.kernels import Array

# A mask hides the padding of a text, but the silence after a recording is attended to like any other frame.
_SILENCE_WEIGHT = 0.25


class Fill(NamedTuple):
    share: float
    """Of an input's steps, those before its padding."""
    weight: float
    """What the padding counts for together, over what those steps do."""


def fill_of(value: Array) -> Fill:
    """Padding is a run of equal tokens or frames at the end. The first of that run may be the text's own end."""
    value = value.squeeze()
    if value.ndim not in (1, 2):
        return Fill(1.0, 0.0)
    steps = np.moveaxis(value, int(np.argmax(value.shape)), 0).reshape(max(value.shape), -1)
    last = int(np.flatnonzero((steps != steps[-1]).any(axis=1)).max(initial=-1))
    return Fill(min((last + 2) / len(steps), 1.0), _SILENCE_WEIGHT if value.dtype.kind == "f" else 0.0)


def row_weights(fills: Sequence[Fill], rows: int) -> Array:
    """For so many rows, which a layer makes of these samples in equal parts."""
    weights = np.ones(rows, np.float32)
    for fill, own in zip(fills, np.array_split(weights, len(fills)), strict=True):
        filled = math.ceil(fill.share * len(own))
        own[filled:] = min(fill.weight * filled / max(len(own) - filled, 1), 1)
    return weights
