"""The value types of sample reading."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from quantkit.runtime.annotations import Photo

LABELS = "labels"
LABEL_KEYS = (LABELS, "label")
"""The keys under which a dict of inputs may hold labels."""


class Calls:
    """One sample of a stateful model: the inputs of consecutive calls, starting from the initial state.

    Each call is an array, a list with one array per input, or a dict by input name. A call may also be a
    `(signature, inputs)` pair, so that one sample can call several signatures, such as a prefill and then a decode.
    The label belongs to the last call.
    """

    def __init__(self, calls: Iterable[Any], label: Any = None) -> None:
        self.calls = list(calls)
        self.label = label


class Unreadable(Exception):
    """A file that is named in a warning and left out."""


@dataclass(frozen=True)
class Record:
    """One sample or batch as a reader found it, not yet checked against the model."""

    value: Any
    """An array, a list with one array per input, a dict by input name, or Calls."""
    label: Any = None
    name: str = ""
    """Where it came from, for messages and reports."""
    from_loader: bool = False
    """Whether its first axis is a batch wherever it could be one."""
    photo: Photo | None = None
    """Its placement and its boxes or mask, if it was read from a photo file."""


@dataclass(frozen=True)
class Records:
    """Records that can be read in any order, one at a time."""

    count: int
    read: Callable[[int], Record]
    """May raise Unreadable."""
    suspect: Callable[[int], bool] | None = None
    """For files that are slow to decode: a quick look that tells whether one may be unreadable."""


@dataclass(frozen=True)
class RecordStream:
    """Records that can only be read in order, once."""

    records: Iterator[Record]
    count: int | None = None
    endless: bool = False
    """Whether it repeats for ever."""
