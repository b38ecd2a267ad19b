"""One source for each input, joined row by row."""

import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from quantkit.calibration.data.records import LABEL_KEYS, LABELS, Calls, Record, Records, Stream, Unreadable
from quantkit.errors import QuantkitError, listed


def side_by_side(parts: Mapping[str, Records | Stream]) -> Records | Stream:
    def joined(row: Sequence[Record]) -> Record:
        columns = [_only_array(record, name) for name, record in zip(parts, row, strict=True)]
        label = next((label for _, label in columns if label is not None), None)
        if len(row) == 1 and isinstance(row[0].value, Calls):
            return row[0]
        values = {name: value for name, (value, _) in zip(parts, columns, strict=True)}
        photo = next((record.photo for record in row if record.photo), None)
        return replace(row[0], value=values, label=label, photo=photo)

    def streamed() -> Iterator[Record]:
        for row in itertools.zip_longest(*map(_in_order, parts.values())):
            if any(record is None for record in row):
                raise QuantkitError(
                    f"The sources of {listed(parts)} hold different numbers of samples. Make them equal."
                )
            yield joined(row)

    counts = {part.count for part in parts.values()}
    if len(counts - {None}) > 1:
        sizes = listed(f"{name} has {part.count}" for name, part in parts.items() if part.count is not None)
        raise QuantkitError(f"The inputs have different numbers of samples: {sizes}. Make them equal.")
    indexed = [part for part in parts.values() if isinstance(part, Records)]
    if len(indexed) < len(parts):
        endless = all(isinstance(part, Stream) and part.endless for part in parts.values())
        return Stream(streamed(), counts.pop() if len(counts) == 1 else None, endless)
    suspects = [part.suspect for part in indexed if part.suspect]
    lock = threading.Lock()

    def read(part: Records, row: int) -> Record:
        with nullcontext() if part.suspect else lock:  # Only photos and audio may be read on several threads.
            return part.read(row)

    return Records(
        indexed[0].count,
        lambda row: joined([read(part, row) for part in indexed]),
        (lambda row: any(suspect(row) for suspect in suspects)) if suspects else None,
    )


def _in_order(records: Records | Stream) -> Iterator[Record]:
    try:
        yield from records.records if isinstance(records, Stream) else map(records.read, range(records.count))
    except Unreadable as error:
        raise QuantkitError(f"Cannot read {error}. Replace it: the other inputs' samples go by position.") from error


def _only_array(record: Record, name: str) -> tuple[Any, Any]:
    """A part's array for its input, and any label."""
    value = record.value
    if isinstance(value, list | tuple) and len(value) == 1:
        return value[0], record.label
    if not isinstance(value, Mapping):
        return value, record.label
    candidates = [key for key in value if key not in LABEL_KEYS]
    if name not in value and len(candidates) != 1:
        raise QuantkitError(f"{record.name} holds {listed(candidates)}; none is named {name}. Rename the right one.")
    label = value.get(LABELS) if record.label is None and name != LABELS else record.label
    return value[name if name in value else candidates[0]], label
