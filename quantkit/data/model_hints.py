"""What a model says about its samples in its TFLITE_METADATA.

The metadata's generated reader ships only with large packages, so the few fields that matter are read by number.
"""

import itertools
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from flatbuffers import number_types
from flatbuffers.table import Table

from quantkit.runtime.program import Entry, Program

# The numbers of fields and of enum values in TFLite Support's metadata_schema.fbs.
_MODEL_SUBGRAPHS = 3
_SUBGRAPH_INPUTS = 2
_SUBGRAPH_OUTPUTS = 3
_TENSOR_CONTENT = 3
_TENSOR_PROCESS_UNITS = 4
_TENSOR_FILES = 6
_FILE_NAME = 0
_FILE_TYPE = 2
_NORMALIZATION_UNIT = 1
_AUDIO_CONTENT = 4
_NORMALIZATION_MEAN = 0
_NORMALIZATION_STD = 1
_AUDIO_SAMPLE_RATE = 0
_LABEL_FILE_TYPES = (2, 3)  # TENSOR_AXIS_LABELS and TENSOR_VALUE_LABELS.
_DAMAGE = (struct.error, IndexError, ValueError, TypeError, RecursionError, MemoryError)


@dataclass(frozen=True)
class InputHints:
    """How the model expects one input to be prepared."""

    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    sample_rate: int = 0


def input_hints(program: Program, entry: Entry, position: int) -> InputHints:
    """Empty where the metadata is silent or damaged."""
    try:
        inputs = _tensors(program, entry, _SUBGRAPH_INPUTS)
        tensor = next(itertools.islice(inputs, position, None), None)
        if tensor is None:
            return InputHints()
        units = (_member(unit, _NORMALIZATION_UNIT) for unit in _tables(tensor, _TENSOR_PROCESS_UNITS))
        unit = next(filter(None, units), None)
        content = _table(tensor, _TENSOR_CONTENT)
        audio = _member(content, _AUDIO_CONTENT) if content else None
        return InputHints(
            _floats(unit, _NORMALIZATION_MEAN) if unit else (),
            _floats(unit, _NORMALIZATION_STD) if unit else (),
            audio.GetSlot(_slot(_AUDIO_SAMPLE_RATE), 0, number_types.Uint32Flags) if audio else 0,
        )
    except _DAMAGE:
        return InputHints()


def label_file(program: Program, entry: Entry) -> bytes | None:
    """The appended file of class names: the one the metadata points to, else the only one named like it."""
    attached = dict(program.attachments)
    try:
        for tensor in _tensors(program, entry, _SUBGRAPH_OUTPUTS):
            for file in _tables(tensor, _TENSOR_FILES):
                name = file.String(file.Pos + file.Offset(_slot(_FILE_NAME))).decode()
                if _byte(file, _FILE_TYPE) in _LABEL_FILE_TYPES and name in attached:
                    return attached[name]
    except _DAMAGE:
        pass
    named = [content for name, content in attached.items() if "label" in name.lower()]
    return named[0] if len(named) == 1 else None


def _tensors(program: Program, entry: Entry, field: int) -> Iterator[Table]:
    """The descriptions of an entry point's inputs or outputs."""
    if program.metadata:
        root = Table(program.metadata, struct.unpack_from("<I", program.metadata)[0])
        for number, subgraph in enumerate(_tables(root, _MODEL_SUBGRAPHS)):
            if number == entry.subgraph:
                yield from _tables(subgraph, field)


def _slot(field: int) -> int:
    """Where a table's vtable holds the offset of this field."""
    return 4 + 2 * field


def _byte(table: Table, field: int) -> int:
    return table.GetSlot(_slot(field), 0, number_types.Uint8Flags)


def _table(table: Table, field: int) -> Table | None:
    offset = table.Offset(_slot(field))
    return Table(table.Bytes, table.Indirect(table.Pos + offset)) if offset else None


def _member(table: Table, kind: int) -> Table | None:
    """The value of a table's leading union, if it is of that kind."""
    return _table(table, 1) if _byte(table, 0) == kind else None


def _tables(table: Table, field: int) -> Iterator[Table]:
    """The items of a field that is a vector of tables."""
    if offset := table.Offset(_slot(field)):
        for index in range(table.VectorLen(offset)):
            yield Table(table.Bytes, table.Indirect(table.Vector(offset) + 4 * index))


def _floats(table: Table, field: int) -> tuple[float, ...]:
    offset = table.Offset(_slot(field))
    return tuple(table.GetVectorAsNumpy(number_types.Float32Flags, offset).tolist()) if offset else ()
