"""One sample's label, in the one form that comparison takes."""

from collections.abc import Collection
from typing import Any

import numpy as np

from quantkit.data.class_lookup import Classes
from quantkit.data.numerals import NO_VALUE
from quantkit.errors import Kind, QuantkitError
from quantkit.kernels import Array

_NUMBERS_AS_NAMES = "Some class names are numbers, and labels that are numbers were taken as class indices."
_GIVE_TEXT = "If they are names, give them as text or in a CSV file."


def is_missing(label: Any, classes: Classes) -> bool:
    """Whether one value stands for no label. A class that is called "none" is a label like any other."""
    text = str(label).strip()
    return (not text or text.lower() in NO_VALUE) and not (isinstance(label, str) and text and classes.knows(text))


def flat_label(label: Array, class_counts: Collection[int], classes: Classes, where: str) -> Array | None:
    """Class indices for names and one-hot rows, and any other numbers as they are. What is missing is NaN."""
    if label.dtype.kind in "USO" and label.size:
        values = [value.decode(errors="replace") if isinstance(value, bytes) else value for value in label.flat]
        values = [np.nan if is_missing(value, classes) else value for value in values]
        if any(isinstance(value, str) for value in values):
            return _of_names(values, classes, where)
        if all(isinstance(value, int | float | np.number | np.bool_) for value in values):
            label = np.reshape(values, label.shape)
    if label.dtype.kind not in "biuf" or not label.size or np.isinf(label).any():
        raise QuantkitError(f"The label of {where} is {label!s}. Give a class index, a class name or finite numbers.")
    if _is_one_hot(label, class_counts):
        missing = np.isnan(label).all(-1)
        return np.reshape(np.where(missing, np.nan, label.argmax(-1)) if missing.any() else label.argmax(-1), -1)
    if classes.by_number and label.squeeze().ndim < 2:
        return _of_numbers(label.flatten(), classes, where)
    return label.flatten().astype(np.int64) if label.dtype.kind == "b" else label.flatten()


def _of_names(values: list[Any], classes: Classes, where: str) -> Array | None:
    if not classes.names and not all(value.isdecimal() for value in values if isinstance(value, str)):
        text = "The labels are names, so they were not used. To measure accuracy, give --class-names."
        classes.warn(Kind.LABELS, text)
        return None
    return np.array([np.nan if is_missing(value, classes) else classes.index(str(value), where) for value in values])


def _of_numbers(label: Array, classes: Classes, where: str) -> Array:
    """Numbers from an array or a loader, for classes whose names are numbers too.

    They come one sample at a time, so only the names can decide for all of them alike. Loaders give indices.
    """
    values = label.tolist()
    if classes.names.keys().isdisjoint(classes.by_number):  # No name could be an index.
        return np.array([classes.by_number.get(value, value) for value in values])
    for value in values:
        if value in classes.by_number and value not in classes.names:
            raise QuantkitError(f"{_NUMBERS_AS_NAMES} But {where} has {value:g}, which is only a name. {_GIVE_TEXT}")
        if value in classes.by_number and classes.by_number[value] != value:
            classes.warn(Kind.LABELS, f"{_NUMBERS_AS_NAMES} {_GIVE_TEXT}")
    return label


def _is_one_hot(label: Array, class_counts: Collection[int]) -> bool:
    """Whether its rows are as wide as an output, and each that is not missing is all zeros but for a single one."""
    if not label.ndim or label.shape[-1] < 2 or label.shape[-1] not in class_counts:
        return False
    rows = label.reshape(-1, label.shape[-1])
    rows = rows[~np.isnan(rows).all(-1)]
    return bool(len(rows) and np.isin(rows, (0, 1)).all() and (rows.sum(-1) == 1).all())
