"""The names of a model's classes, for an application that has only the number of the best one."""

from dataclasses import dataclass, field
from typing import Any

from quantkit.data.class_lists import own_class_names, read_classes
from quantkit.data.data_yaml import data_set_in
from quantkit.data.options import Samples
from quantkit.errors import QuantkitError
from quantkit.runtime.program import Entry, Program

# What a YOLO's row holds beside its scores: a box, perhaps with a confidence or an angle, and perhaps 32 mask weights.
_BESIDE_SCORES = (0, 4, 5, 36, 37)


@dataclass(frozen=True)
class OutputClasses:
    names: dict[int, str] = field(default_factory=dict)
    skipped: str = ""
    """Why the names that were found are not used."""


def output_classes(program: Program, data: Any) -> OutputClasses:
    """The user's names, or else the model's own, or else the data set's.

    The names of class folders are never taken, since nothing says that the model was trained in their order.
    """
    entry = program.entries[0]
    try:
        given = Samples(None).around(data).class_names
        names = read_classes(given, own_class_names(program, entry), warn=lambda kind, text: None).names
        data_set = None if names else data_set_in(data)
    except QuantkitError as error:
        return OutputClasses(skipped=str(error).rstrip("."))
    names = data_set.names if data_set else names
    if not names:
        return OutputClasses()
    count = max(names) + 1
    sizes = {size for port in entry.outputs for size in port.shape}
    # A model may be calibrated on the photos of any data set.
    if data_set and sizes.isdisjoint(count + extra for extra in _BESIDE_SCORES):
        return OutputClasses(skipped=f"no output has room for the {count} classes of {data_set.path.name}")
    if min(names) < 0:
        return OutputClasses(skipped="a class has a negative number")
    if count not in sizes and (scores := _other_count(entry, count)):
        return OutputClasses(skipped=f"there are {count} names for {scores} scores, so their places are not known")
    return OutputClasses(names)


def _other_count(entry: Entry, count: int) -> int | None:
    """How many classes the model has, if it is a classifier or has a background or a blank that the list lacks."""
    if any(port.shape[-1:] == (count + 1,) for port in entry.outputs):
        return count + 1
    widths = [size for size in entry.outputs[0].shape[1:] if size > 1] if len(entry.outputs) == 1 else []
    is_scores = len(widths) == 1 and (entry.outputs[0].scale or entry.outputs[0].dtype.startswith("float"))
    return widths[0] if is_scores else None
