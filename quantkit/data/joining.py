"""One source for each input, joined row by row. A source may be a constant, such as a sample rate."""

import itertools
import numbers
import threading
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from quantkit.data.records import LABEL_KEYS, LABELS, Calls, Record, Records, RecordStream, Unreadable
from quantkit.errors import QuantkitError, listed
from quantkit.kernels import Array
from quantkit.runtime.program import Port


def side_by_side(parts: Mapping[str, Records | RecordStream]) -> Records | RecordStream:
    """Records by input name, from a source for each input. The first source gives them their names."""
    counts = {part.count for part in parts.values()}
    if len(counts - {None}) > 1:
        sizes = listed(f"{name} has {part.count}" for name, part in parts.items() if part.count is not None)
        raise QuantkitError(f"The inputs have different numbers of samples: {sizes}. Make them equal.")
    indexed = {name: part for name, part in parts.items() if isinstance(part, Records)}
    if len(indexed) == len(parts):
        return _indexed(indexed)
    count = counts.pop() if len(counts) == 1 else None
    endless = all(isinstance(part, RecordStream) and part.endless for part in parts.values())
    return RecordStream(_streamed(parts), count, endless)


def _indexed(parts: Mapping[str, Records]) -> Records:
    """The join of sources that can all be read in any order."""
    checks = [part.suspect for part in parts.values() if part.suspect]
    lock = threading.Lock()

    def read(row: int) -> Record:
        records = {}
        for name, part in parts.items():
            with nullcontext() if part.suspect else lock:  # Only photos and audio may be read on several threads.
                records[name] = part.read(row)
        return _joined(records)

    def suspect(row: int) -> bool:
        return any(check(row) for check in checks)

    return Records(next(iter(parts.values())).count, read, suspect if checks else None)


def _streamed(parts: Mapping[str, Records | RecordStream]) -> Iterator[Record]:
    for row in itertools.zip_longest(*map(_in_order, parts.values())):
        if any(record is None for record in row):
            raise QuantkitError(f"The sources of {listed(parts)} hold different numbers of samples. Make them equal.")
        yield _joined(dict(zip(parts, row, strict=True)))


def _joined(records: Mapping[str, Record]) -> Record:
    """One record from one for each input, with the first label and the first photo among them."""
    first = next(iter(records.values()))
    if len(records) == 1 and isinstance(first.value, Calls):
        return first
    values = {}
    label = None
    for name, record in records.items():
        values[name], own_label = _only_array(record, name)
        if label is None:
            label = own_label
    photo = next((record.photo for record in records.values() if record.photo), None)
    return replace(first, value=values, label=label, photo=photo)


def _in_order(records: Records | RecordStream) -> Iterator[Record]:
    """Every record. A broken file cannot be left out here, since the other sources would then be out of step."""
    try:
        yield from records.records if isinstance(records, RecordStream) else map(records.read, range(records.count))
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


def is_constant(source: Any) -> bool:
    return isinstance(source, numbers.Real) or getattr(source, "shape", None) == ()


def parse_constant(text: str) -> int | float | None:
    """The number in `--data INPUT=NUMBER`, or None if the text is no number."""
    try:
        value = float(text)
    except ValueError:
        return None
    # A float would round a large whole number, such as a seed.
    return int(text) if text.removeprefix("-").isdecimal() and abs(value) < 2**64 else value


def filled(value: Any, port: Port) -> Array:
    """The input, with this value in every place. Binding checks that the input's type can hold it."""
    return np.full(port.shape, np.asarray(value))


def with_constants(
    records: Records | RecordStream, name: str, constants: Mapping[str, Array]
) -> Records | RecordStream:
    """Adds the constants to every call of the records, whose own values are by input or else for the input `name`."""

    def completed(value: Any) -> dict[str, Any]:
        return {**(value if isinstance(value, Mapping) else {name: value}), **constants}

    def record_with_constants(record: Record) -> Record:
        if isinstance(record.value, Calls):
            return replace(record, value=Calls(map(completed, record.value.calls), record.value.label))
        return replace(record, value=completed(record.value))

    if isinstance(records, RecordStream):
        return replace(records, records=map(record_with_constants, records.records))
    return replace(records, read=lambda row: record_with_constants(records.read(row)))
