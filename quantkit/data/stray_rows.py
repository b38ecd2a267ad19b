"""Rows of numbers that are not samples: closing totals, and a header made of numbers."""

import re

import numpy as np

from quantkit.kernels import Array

TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt|average|mean)\W*", re.IGNORECASE)
# With fewer rows than this to compare with, an ordinary row too often stands out or adds up by chance.
_MIN_ROWS = 4
# A first row stands out if it lies this many times the others' range from their median, in every column.
_MIN_HEADER_DISTANCE = 2
# A longer run of rows with such a word is a category, as in a table that is sorted by rating.
_MAX_TOTALS = 3
# Spreadsheets round a total as they do its terms, so the two agree only to about this share.
_SUM_TOLERANCE = 1e-4


def closing_totals(values: Array, named_totals: list[int]) -> int:
    """How many of the last rows are totals: the only rows that are so named, or one that adds up the others."""
    if 0 < len(named_totals) <= _MAX_TOTALS and named_totals[0] == len(values) - len(named_totals) > 0:
        return len(named_totals)
    last = values[-1]
    adds_up = np.count_nonzero(last) > 1 and np.allclose(last, values[:-1].sum(axis=0), rtol=_SUM_TOLERANCE, atol=0)
    return int(len(values) > _MIN_ROWS and adds_up)


def looks_like_header(top: Array) -> bool:
    """Whether the first of these rows is unlike the rest in the way that years, wavelengths or channel numbers are."""
    first, below = top[0], top[1:]
    if len(below) >= _MIN_ROWS:
        distances = np.abs(first - np.median(below, axis=0))
        if (distances > _MIN_HEADER_DISTANCE * np.ptp(below, axis=0)).all():
            return True
    steps = np.diff(top, axis=1)
    is_even = [row.size > 1 and row[0] > 0 and np.allclose(row, row[0]) for row in steps]
    counts_from_zero = np.array_equal(first, np.arange(len(first)))
    return bool(is_even[0] and (counts_from_zero or not any(is_even[1:])))
