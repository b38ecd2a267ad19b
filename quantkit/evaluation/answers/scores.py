"""Tells scores of classes from other rows of numbers, and turns them into probabilities."""

import numpy as np

from quantkit.kernels import Array
from quantkit.kernels.divergence import log_probabilities

# A softmax that was stored in float16 or in 8 bits does not add up exactly.
_SUM_TOLERANCE = 0.05
_MIN_ROWS = 8
# No softmax is trained on larger values.
_LARGEST_LOGIT = 100.0
# A trained classifier's best class has, on average, this share of the way from an even guess to certainty.
_MIN_CONFIDENCE = 0.35
# Its winner stands this much further above the row's mean than its loser lies below. Other vectors are symmetric.
_MIN_SKEW = 1.15
_MIN_STANDARD_ERRORS = 4.0
# Training on a softmax never moves all logits together, so their mean has under this share of their variance.
_MAX_COMMON_SHARE = 0.1
_FEW_CLASSES = 4


def are_probabilities(rows: Array) -> bool:
    return rows.shape[1] > 1 and bool(rows.min() >= 0 and np.abs(rows.sum(axis=1) - 1).max() < _SUM_TOLERANCE)


def are_log_probabilities(rows: Array) -> bool:
    return bool(rows.max() <= 0) and are_probabilities(np.exp(rows))


def softmax(rows: Array) -> Array:
    return np.exp(log_probabilities(rows))


def look_like_logits(rows: Array) -> bool:
    """Whether a linear layer's outputs show the marks that training on a softmax leaves."""
    count, width = rows.shape
    if count < _MIN_ROWS or width < 2 or not np.abs(rows).max() < _LARGEST_LOGIT or rows.min() >= 0:
        return False
    confidence = (softmax(rows).max(axis=1).mean() - 1 / width) / (1 - 1 / width)
    if confidence < _MIN_CONFIDENCE or len(set(rows.argmax(axis=1).tolist())) < 2:
        return False
    means = rows.mean(axis=1)
    if width <= _FEW_CLASSES:
        return bool(width * means.var() < _MAX_COMMON_SHARE * rows.var(axis=0).sum())
    # A column that is always high or low says nothing, and a transformer's states have some.
    centred = rows - rows.mean(axis=0)
    return _is_skewed(rows) and (_is_skewed(centred) or _has_one_winner(rows))


def _is_skewed(rows: Array) -> bool:
    means = rows.mean(axis=1)
    above = rows.max(axis=1) - means
    below = means - rows.min(axis=1)
    lead = above - below
    is_clear = lead.mean() * np.sqrt(len(rows)) > _MIN_STANDARD_ERRORS * lead.std()
    return bool(is_clear and above.mean() > _MIN_SKEW * below.mean())


def _has_one_winner(rows: Array) -> bool:
    """Whether one class wins most rows and yet loses others clearly, as a background or a blank does."""
    usual = commonest(rows.argmax(axis=1))
    probabilities = softmax(rows)[:, usual]
    return bool(np.median(probabilities) > 0.5 and probabilities.min() < 0.1)


def commonest(classes: Array) -> int:
    values, counts = np.unique(classes, return_counts=True)
    return int(values[counts.argmax()])
