"""Inputs that have one value in every sample, such as a sample rate beside a recording."""

import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from quantkit.data.records import Calls, Record, Records, RecordStream
from quantkit.kernels import Array
from quantkit.runtime.program import Port


def is_constant(source: Any) -> bool:
    """Whether an input's source is a single number."""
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
