"""Object graph to flatbuffer.

The tables are packed with empty buffers and the data is streamed after them. Flatbuffer offsets point forward,
so patching each buffer's offset gives an ordinary file, with no weight ever copied in memory.
"""

import copy
import io
import struct
import zipfile
import zlib
from collections import defaultdict
from typing import Any, BinaryIO

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from quantkit.formats.metadata import portable_metadata
from quantkit.graph import codes
from quantkit.graph.model import Model, Op, Quantization, Signature, Subgraph, Tensor
from quantkit.graph.pages import release_pages
from quantkit.kernels import Array

ALIGNMENT = 16
LARGEST_FLATBUFFER = 2**31 - 1
# Where the layout of a Buffer table lists its `data` and `offset` fields.
_DATA_FIELD = 4
_OFFSET_FIELD = 6
# A vector starts with its length, as a uint32.
_LENGTH_BYTES = 4
_LARGEST_OLD_CODE = 127
# Buffers are compared whole only if their sizes and this many first bytes agree.
_FINGERPRINT_BYTES = 4096
_TABLE_CODES = {name: code for code, name in codes.OPTION_TABLES.items()}
_TABLE_CODES_2 = {name: code for code, name in codes.OPTION_TABLES_2.items()}


def model_bytes(model: Model) -> bytes:
    file = io.BytesIO()
    write_model(model, file)
    return file.getvalue()


def write_model(model: Model, file: BinaryIO) -> None:
    """Past 2 GB, buffers are addressed from the start of the file, outside the flatbuffer."""
    tables = _Tables(model)
    flat = tables.model()
    head = _pack(flat, tables.buffers, outside=False)
    outside = len(head) + sum(data.size + 2 * ALIGNMENT for data in tables.buffers) > LARGEST_FLATBUFFER
    if outside:
        head = _pack(flat, tables.buffers, outside=True)
    starts = _place_buffers(head, tables.buffers, outside)
    file.write(head)
    end = len(head)
    for start, data in zip(starts, tables.buffers, strict=True):
        file.write(bytes(start - _LENGTH_BYTES - end) + struct.pack("<I", 0 if outside else data.size))
        file.write(data.data)
        release_pages(data)
        end = start + data.size
    if model.attachments:
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in model.attachments:
                archive.writestr(zipfile.ZipInfo(name), content)


def _pack(flat: Any, buffers: list[Array], outside: bool) -> bytearray:
    """The tables, with a stub for each buffer. Buffer 0 must stay empty."""
    stubs = (schema.BufferT(offset=1, size=data.size) if outside else schema.BufferT(data[:0]) for data in buffers)
    flat.buffers = [schema.BufferT(), *stubs]
    builder = flatbuffers.Builder(1 << 16)
    builder.Finish(flat.Pack(builder), file_identifier=codes.IDENTIFIER)
    return bytearray(builder.Output())


def _place_buffers(head: bytearray, buffers: list[Array], outside: bool) -> list[int]:
    """Give each buffer an aligned place after the tables, and point its table there."""
    root = schema.Model.GetRootAs(head)
    starts = []
    end = len(head)
    for number, data in enumerate(buffers, start=1):
        start = end + _LENGTH_BYTES
        start += -start % ALIGNMENT
        table = root.Buffers(number)._tab
        if outside:
            struct.pack_into("<Q", head, table.Pos + table.Offset(_OFFSET_FIELD), start)
        else:
            pointer = table.Pos + table.Offset(_DATA_FIELD)
            struct.pack_into("<I", head, pointer, start - _LENGTH_BYTES - pointer)
        starts.append(start)
        end = start + data.size
    return starts


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


class _Tables:
    """Makes the schema's objects, and numbers the tensors, op codes and buffers as it goes."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._numbers = {subgraph: number for number, subgraph in enumerate(model.subgraphs)}
        self._indices = {s: {tensor: index for index, tensor in enumerate(s.tensors())} for s in model.subgraphs}
        self._codes: dict[tuple[str, str, int], int] = {}
        self._alike: dict[tuple[int, int], list[int]] = defaultdict(list)
        self.buffers: list[Array] = []

    def model(self) -> Any:
        subgraphs = [self._subgraph(subgraph) for subgraph in self._model.subgraphs]
        metadata = [
            schema.MetadataT(_raw(name), self._buffer(np.frombuffer(content, np.uint8)))
            for name, content in portable_metadata(self._model)
        ]
        return schema.ModelT(
            version=codes.SCHEMA_VERSION,
            operatorCodes=[_operator_code(*entry) for entry in self._codes],
            subgraphs=subgraphs,
            description=_raw(self._model.description) or None,
            metadata=metadata or None,
            signatureDefs=[self._signature(signature) for signature in self._model.signatures] or None,
        )

    def _buffer(self, data: Array | None) -> int:
        """Equal contents share one buffer."""
        if data is None or not data.size:
            return 0
        raw = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        candidates = self._alike[raw.size, zlib.crc32(raw[:_FINGERPRINT_BYTES].data)]
        for number in candidates:
            if np.array_equal(self.buffers[number - 1], raw):
                return number
        self.buffers.append(raw)
        candidates.append(len(self.buffers))
        return len(self.buffers)

    def _subgraph(self, subgraph: Subgraph) -> Any:
        index = self._indices[subgraph]
        return schema.SubGraphT(
            tensors=[self._tensor(tensor, index) for tensor in index],
            inputs=[index[tensor] for tensor in subgraph.inputs],
            outputs=[index[tensor] for tensor in subgraph.outputs],
            operators=[self._op(op, index) for op in subgraph.ops],
            name=_raw(subgraph.name) or None,
            **subgraph.other_fields,
        )

    def _tensor(self, tensor: Tensor, index: dict[Tensor, int]) -> Any:
        return schema.TensorT(
            shape=tensor.shape,
            type=codes.TYPE_CODES[tensor.dtype],
            buffer=self._buffer(tensor.data),
            name=_raw(tensor.name),
            quantization=tensor.quantization and _quantization(tensor.quantization, index),
            isVariable=tensor.is_variable,
            shapeSignature=tensor.shape_signature,
            **tensor.other_fields,
        )

    def _op(self, op: Op, index: dict[Tensor, int]) -> Any:
        flat = schema.OperatorT(
            opcodeIndex=self._codes.setdefault((op.kind, op.custom_code, op.version), len(self._codes)),
            inputs=[-1 if tensor is None else index[tensor] for tensor in op.inputs],
            outputs=[index[tensor] for tensor in op.outputs],
            intermediates=[index[tensor] for tensor in op.intermediates] or None,
            customOptions=np.frombuffer(op.custom_options, np.uint8) if op.custom_options else None,
            **op.other_fields,
        )
        if op.options_table in _TABLE_CODES:
            flat.builtinOptionsType = _TABLE_CODES[op.options_table]
            flat.builtinOptions = self._options(op)
        elif op.options_table:
            flat.builtinOptions2Type = _TABLE_CODES_2[op.options_table]
            flat.builtinOptions2 = self._options(op)
        return flat

    def _options(self, op: Op) -> Any:
        options = dict(op.options)
        for option, subgraph in op.subgraphs.items():
            name, _, place_in_list = option.partition(".")
            number = self._numbers[subgraph]
            options[name] = [*options.get(name, []), number] if place_in_list else number
        return getattr(schema, f"{op.options_table}T")(**options)

    def _signature(self, signature: Signature) -> Any:
        subgraph = signature.subgraph
        index = self._indices[subgraph]

        def tensor_maps(positions: dict[str, int], side: list[Tensor]) -> list[Any]:
            return [schema.TensorMapT(_raw(name), index[side[position]]) for name, position in positions.items()]

        inputs = tensor_maps(signature.inputs, subgraph.inputs)
        outputs = tensor_maps(signature.outputs, subgraph.outputs)
        return schema.SignatureDefT(inputs, outputs, _raw(signature.name), self._numbers[subgraph])


def _operator_code(kind: str, custom_code: str, version: int) -> Any:
    code = codes.OP_CODES[kind] if kind in codes.OP_CODES else int(kind.removeprefix("BUILTIN_"))
    return schema.OperatorCodeT(min(code, _LARGEST_OLD_CODE), _raw(custom_code) or None, version, code)


def _quantization(quantization: Quantization, index: dict[Tensor, int]) -> Any:
    flat = schema.QuantizationParametersT(quantizedDimension=quantization.axis)
    if len(quantization.scales):
        flat.scale = quantization.scales
        flat.zeroPoint = quantization.zero_points
    if quantization.details is not None:
        flat.details = copy.copy(quantization.details)
        flat.detailsType = getattr(schema.QuantizationDetails, type(flat.details).__name__.removesuffix("T"))
        for name, tensor in quantization.detail_tensors.items():
            setattr(flat.details, name, index[tensor])
    return flat
