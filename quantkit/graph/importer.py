"""Flatbuffer to object graph."""

import io
import struct
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from quantkit.calibration.errors import QuantkitError
from quantkit.graph import codes
from quantkit.graph.model import Model, Op, Quantization, Signature, Subgraph, Tensor
from quantkit.graph.source import Source
from quantkit.graph.structure import check_structure
from quantkit.kernels import Array

# The schema module verifies nothing, so damage surfaces as whatever its reads happen to raise.
_DAMAGE = (struct.error, ValueError, TypeError, IndexError, KeyError, OverflowError, AttributeError)
_Item = TypeVar("_Item")


def import_model(source: Source) -> Model:
    try:
        model = _Importer(source).model()
        check_structure(model)
    except _DAMAGE as error:
        detail = "it ends too early" if isinstance(error, struct.error) or "than" in str(error) else error
        raise QuantkitError(f"{source.title} is damaged or cut short ({detail}). Copy or export it again.") from error
    return model


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="surrogateescape")


def _ints(vector: Any) -> tuple[int, ...]:
    return () if vector is None else tuple(np.asarray(vector).tolist())


def _at(items: Sequence[_Item], index: int, what: str) -> _Item:
    if not 0 <= index < len(items):
        raise ValueError(f"there is no {what} {index}")
    return items[index]


class _Importer:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._flat = schema.ModelT.InitFromPackedBuf(source.content, 0)
        self._subgraphs = [
            Subgraph(f"graph {number}", _text(flat.name), [], [], [], {"debugMetadataIndex": flat.debugMetadataIndex})
            for number, flat in enumerate(self._flat.subgraphs or [])
        ]
        self._tensors: list[list[Tensor]] = []

    def model(self) -> Model:
        if self._flat.version != codes.SCHEMA_VERSION:
            raise ValueError(f"its schema version is {self._flat.version}")
        if self._flat.externalBuffers:
            raise QuantkitError(f"{self._source.title} keeps its weights in other files. Export it as one file.")
        for number, flat in enumerate(self._flat.subgraphs or []):
            self._fill(number, flat)
        return Model(
            self._subgraphs,
            [self._signature(flat) for flat in self._flat.signatureDefs or []],
            [(_text(entry.name), self._buffer(entry.buffer).tobytes()) for entry in self._flat.metadata or []],
            _text(self._flat.description),
            self._attachments(),
        )

    def _buffer(self, index: int) -> Array:
        flat = _at(self._flat.buffers or [], index, "buffer")
        if flat.offset > 1:
            return np.frombuffer(self._source.content, np.uint8, flat.size, flat.offset)
        return np.zeros(0, np.uint8) if flat.data is None else flat.data

    def _fill(self, number: int, flat: Any) -> None:
        tensors = [self._tensor(f"{number}:{index}", item) for index, item in enumerate(flat.tensors or [])]
        self._tensors.append(tensors)
        for tensor, item in zip(tensors, flat.tensors or [], strict=True):
            tensor.quantization = _quantization(item.quantization, tensors)
        subgraph = self._subgraphs[number]
        subgraph.inputs, subgraph.outputs = (
            [_at(tensors, index, "tensor") for index in _ints(side)] for side in (flat.inputs, flat.outputs)
        )
        subgraph.ops = [self._op(f"{number}#{index}", item, tensors) for index, item in enumerate(flat.operators or [])]
        # An empty constant has no bytes to mark it as one.
        written = {*subgraph.inputs, *(t for op in subgraph.ops for t in (*op.outputs, *op.intermediates))}
        for tensor in tensors:
            if not tensor.size and tensor not in written and tensor.dtype in codes.NUMPY_TYPES:
                tensor.data = np.zeros(tensor.shape, tensor.dtype)

    def _tensor(self, key: str, flat: Any) -> Tensor:
        if flat.type not in codes.TYPE_NAMES:
            raise ValueError(f"tensor {key} has the unknown type {flat.type}")
        tensor = Tensor(
            key, _text(flat.name), codes.TYPE_NAMES[flat.type], _ints(flat.shape), is_variable=flat.isVariable
        )
        if min(tensor.shape, default=0) < 0:
            raise ValueError(f"tensor {key} has a negative size")
        tensor.shape_signature = _ints(flat.shapeSignature) or None
        kept = {"hasRank": flat.hasRank, "sparsity": flat.sparsity, "variantTensors": flat.variantTensors}
        tensor.other_fields = {name: value for name, value in kept.items() if value}
        raw = self._buffer(flat.buffer) if flat.buffer else None
        if raw is not None and raw.size:
            tensor.data = raw
            if tensor.dtype in codes.NUMPY_TYPES and flat.sparsity is None:
                length = tensor.size * np.dtype(tensor.dtype).itemsize
                if raw.size < length:
                    raise ValueError(f"tensor {key} has too few bytes for its shape")
                tensor.data = raw[:length].view(tensor.dtype).reshape(tensor.shape)
        return tensor

    def _op(self, key: str, flat: Any, tensors: list[Tensor]) -> Op:
        entry = _at(self._flat.operatorCodes or [], flat.opcodeIndex, "operator code")
        code = max(entry.builtinCode, entry.deprecatedBuiltinCode)
        op = Op(
            key,
            codes.OP_NAMES.get(code, f"BUILTIN_{code}"),
            [None if index == -1 else _at(tensors, index, "tensor") for index in _ints(flat.inputs)],
            [_at(tensors, index, "tensor") for index in _ints(flat.outputs)],
            version=entry.version,
            intermediates=[_at(tensors, index, "tensor") for index in _ints(flat.intermediates)],
            custom_code=_text(entry.customCode) if code == codes.OP_CODES["CUSTOM"] else "",
            other_fields={
                name: getattr(flat, name)
                for name in ("customOptionsFormat", "mutatingVariableInputs", "debugMetadataIndex")
            },
        )
        if (start := flat.largeCustomOptionsOffset) > 1:
            op.custom_options = bytes(self._source.content[start : start + flat.largeCustomOptionsSize])
        elif flat.customOptions is not None:
            op.custom_options = flat.customOptions.tobytes()
        for tables, number, table in (
            (codes.OPTION_TABLES, flat.builtinOptionsType, flat.builtinOptions),
            (codes.OPTION_TABLES_2, flat.builtinOptions2Type, flat.builtinOptions2),
        ):
            if number not in tables:
                raise QuantkitError(f"{op.kind} in {self._source.title} has unknown options. Upgrade ai-edge-litert.")
            if table is not None:
                op.options_table, op.options = tables[number], dict(vars(table))
        self._link_subgraphs(op)
        return op

    def _link_subgraphs(self, op: Op) -> None:
        for option in [name for name in op.options if "subgraph" in name.lower()]:
            value = op.options.pop(option)
            named = (
                {option: value} if isinstance(value, int) else {f"{option}.{i}": n for i, n in enumerate(_ints(value))}
            )
            op.subgraphs |= {name: _at(self._subgraphs, index, "subgraph") for name, index in named.items()}

    def _signature(self, flat: Any) -> Signature:
        subgraph = _at(self._subgraphs, flat.subgraphIndex, "subgraph")

        def positions(entries: Any, side: list[Tensor]) -> dict[str, int]:
            found: dict[str, int] = {}
            for entry in entries or []:
                tensor = _at(self._tensors[flat.subgraphIndex], entry.tensorIndex, "tensor")
                places = [place for place, item in enumerate(side) if item is tensor]
                if not places:
                    raise ValueError(f"the signature's {_text(entry.name)} is not an input or output")
                found[_text(entry.name)] = next((place for place in places if place not in found.values()), places[0])
            return found

        inputs, outputs = positions(flat.inputs, subgraph.inputs), positions(flat.outputs, subgraph.outputs)
        return Signature(_text(flat.signatureKey), subgraph, inputs, outputs)

    def _attachments(self) -> list[tuple[str, bytes]]:
        try:
            with zipfile.ZipFile(self._source.path or io.BytesIO(self._source.content)) as archive:
                try:
                    return [(member.filename, archive.read(member)) for member in archive.infolist()]
                except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
                    raise ValueError(f"its appended files are unreadable: {error}") from error
        except (zipfile.BadZipFile, NotImplementedError, OSError):
            return []


def _quantization(flat: Any, tensors: list[Tensor]) -> Quantization | None:
    if flat is None or (flat.details is None and (flat.scale is None or not len(flat.scale))):
        return None
    scales = np.array([] if flat.scale is None else flat.scale, np.float32)
    zero_points = np.zeros(len(scales), np.int64)
    if flat.zeroPoint is not None and len(flat.zeroPoint):
        zero_points[:] = flat.zeroPoint
    referred = {name: getattr(flat.details, name, -1) for name in ("scales", "zeroPoints")}
    detail_tensors = {name: _at(tensors, index, "tensor") for name, index in referred.items() if index >= 0}
    return Quantization(scales, zero_points, flat.quantizedDimension, flat.details, detail_tensors)
