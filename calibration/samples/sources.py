"""Turns whatever was given as data into records, for each entry point that it names."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from quantkit.calibration.errors import QuantkitError, listed
from quantkit.calibration.running.program import Entry
from quantkit.calibration.samples import arrays
from quantkit.calibration.samples.binding import as_array
from quantkit.calibration.samples.sample import Calls, Record, Records

Source = tuple[int | None, Iterable[Record]]
"""An entry point's number, or None if each record says so itself, and the records."""


def open_sources(data: Any, entries: Sequence[Entry], files: ExitStack) -> list[Source]:
    signatures = [entry.signature for entry in entries]
    inputs = {port.name for entry in entries for port in entry.inputs}
    if isinstance(data, Mapping) and data and all(name in signatures and name not in inputs for name in data):
        return [(signatures.index(name), _records(part, files)) for name, part in data.items()]
    return [(0 if len(entries) == 1 else None, _records(data, files))]


def _is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def _is_array(data: Any) -> bool:
    return hasattr(data, "shape") and hasattr(data, "__getitem__")


def _records(data: Any, files: ExitStack) -> Iterable[Record]:
    if _is_path(data):
        return _read_path(Path(data), files)
    if isinstance(data, Mapping):
        if any(map(_is_path, data.values())):
            return _side_by_side({name: _records(part, files) for name, part in data.items()})
        return arrays.named_rows_of({name: as_array(part, name) for name, part in data.items()}, "data")
    if _is_array(data):
        return arrays.rows_of(as_array(data, "data"), "data")
    if isinstance(data, Calls):
        data = [data]
    if callable(data) and not isinstance(data, Iterable):
        data = data()
    if isinstance(data, list | tuple):
        return Records(len(data), lambda row: Record(data[row], name=f"data[{row}]"))
    if isinstance(data, Iterable) and not isinstance(data, bytes):
        return (Record(value, name=f"data[{row}]") for row, value in enumerate(data))
    raise QuantkitError(f"Cannot take samples from {type(data).__name__}. Give a path, arrays or an iterable of them.")


def _read_path(path: Path, files: ExitStack) -> Iterable[Record]:
    if not path.exists():
        raise QuantkitError(f"The samples {path} do not exist. Check the path.")
    readers = {".npy": arrays.read_npy, ".npz": arrays.read_npz}
    if path.suffix.lower() not in readers:
        raise QuantkitError(f"Cannot read samples from {path}. Give a file that ends in {listed(readers)}.")
    return readers[path.suffix.lower()](path, files)


def _side_by_side(parts: Mapping[str, Iterable[Record]]) -> Iterable[Record]:
    """One source per input, joined row by row."""

    def joined(row: Sequence[Record | None]) -> Record | None:
        present = [record for record in row if record is not None]
        if len(present) < len(row):
            return None
        values = {name: _only_array(record, name) for name, record in zip(parts, present, strict=True)}
        return Record(values, next((r.label for r in present if r.label is not None), None), present[0].name)

    def streamed() -> Iterator[Record]:
        for row in itertools.zip_longest(*parts.values()):
            if (record := joined(row)) is None:
                raise QuantkitError(f"The sources of {listed(parts)} hold different numbers of samples.")
            yield record

    indexed = {name: part for name, part in parts.items() if isinstance(part, Records)}
    if len(indexed) < len(parts):
        return streamed()
    counts = {part.count for part in indexed.values()}
    if len(counts) > 1:
        sizes = listed(f"{name} has {part.count}" for name, part in indexed.items())
        raise QuantkitError(f"The inputs have different numbers of samples: {sizes}. Make them equal.")
    return Records(counts.pop(), lambda row: joined([part.read(row) for part in indexed.values()]))


def _only_array(record: Record, name: str) -> Any:
    if not isinstance(record.value, Mapping):
        return record.value
    candidates = [key for key in record.value if key != arrays.LABELS]
    if name not in record.value and len(candidates) != 1:
        raise QuantkitError(f"{record.name} holds {listed(candidates)}; none is named {name}. Rename the right one.")
    return record.value[name if name in record.value else candidates[0]]
