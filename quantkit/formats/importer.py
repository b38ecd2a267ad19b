"""Flatbuffer to object graph."""

import io
import itertools
import math
import struct
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from quantkit import archives
from quantkit.errors import QuantkitError
from quantkit.formats.source import Source
from quantkit.graph import codes, limits
from quantkit.graph.limits import Damage
from quantkit.graph.model import Model, Op, Quantization, Signature, Subgraph, Tensor
from quantkit.graph.structure import check_structure
from quantkit.kernels import Array

# The schema module verifies nothing, so damage surfaces as whatever its reads happen to raise.
_DAMAGE = (struct.error, ValueError, TypeError, IndexError, KeyError, OverflowError, AttributeError)
_Item = TypeVar("_Item")


def import_model(source: Source) -> Model:
    """Constants are views of the source's bytes, never copies. A damaged file raises QuantkitError."""
    try:
        model = _Importer(source).model()
        check_structure(model)
    except limits.OverLimit as error:
        raise QuantkitError(f"{source.title} {error}. If it is a real model, please report this.") from error
    except _DAMAGE as error:
        detail = error if isinstance(error, Damage) else "it points beyond its end"
        raise QuantkitError(f"{source.title} is damaged or cut short ({detail}). Copy or export it again.") from error
    return model


def _text(raw: bytes | None) -> str:
    """Names need not be UTF-8, and the exporter writes back the same bytes."""
    return (raw or b"").decode(errors="surrogateescape")


def _ints(vector: Any) -> tuple[int, ...]:
    return () if vector is None else tuple(np.asarray(vector).tolist())


def _at(items: Sequence[_Item], index: int, what: str) -> _Item:
    if not 0 <= index < len(items):
        raise Damage(f"there is no {what} {index}")
    return items[index]


class _Importer:
    """Unpacks one table at a time, so that each is counted against the limits before the next is read."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._root = schema.Model.GetRootAs(source.content, 0)
        self._allowance = limits.Allowance(len(source.content))
        self._subgraphs: list[Subgraph] = []
        self._tensors: list[list[Tensor]] = []
        self._codes = [
            self._unpacked(schema.OperatorCodeT, self._root.OperatorCodes(number))
            for number in self._allowance.take_tables(self._root.OperatorCodesLength())
        ]

    def model(self) -> Model:
        root = self._root
        take_tables = self._allowance.take_tables
        if root.Version() != codes.SCHEMA_VERSION:
            raise Damage(f"its schema version is {root.Version()}")
        if root.ExternalBuffersLength():
            raise QuantkitError(f"{self._source.title} keeps its weights in other files. Export it as one file.")
        numbers = take_tables(root.SubgraphsLength())
        limits.check_count(len(numbers), limits.MAX_SUBGRAPHS, "subgraphs")
        graphs = [root.Subgraphs(number) for number in numbers]
        ops = take_tables(sum(graph.OperatorsLength() for graph in graphs))
        limits.check_count(len(ops), limits.MAX_OPS, "ops")
        tensors = take_tables(sum(graph.TensorsLength() for graph in graphs))
        limits.check_count(len(tensors), limits.MAX_TENSORS, "tensors")
        # Ops may call subgraphs that come later, so all exist before any is filled.
        self._subgraphs = [Subgraph(f"graph {number}", "", [], [], []) for number in numbers]
        for number, graph in enumerate(graphs):
            self._fill(number, graph)
        for op in (op for subgraph in self._subgraphs for op in subgraph.ops):
            _check_call(op)
        return Model(
            self._subgraphs,
            [self._signature(root.SignatureDefs(number)) for number in take_tables(root.SignatureDefsLength())],
            [self._metadata(root.Metadata(number)) for number in take_tables(root.MetadataLength())],
            _text(root.Description()),
            self._attachments(),
        )

    def _counted(self, content: _Item) -> _Item:
        self._allowance.take_content(content)
        return content

    def _unpacked(self, kind: Any, table: Any) -> Any:
        return self._counted(kind.InitFromObj(table))

    def _outside(self, start: int, size: int) -> Array:
        """Data that follows the flatbuffer, as it must in a file of over 2 GB."""
        return np.frombuffer(self._source.content, np.uint8, size, start)

    def _buffer(self, index: int) -> Array:
        if index >= self._root.BuffersLength():
            raise Damage(f"there is no buffer {index}")
        table = self._root.Buffers(index)
        if table.Offset() > 1:
            return self._outside(table.Offset(), table.Size())
        return table.DataAsNumpy() if table.DataLength() else np.zeros(0, np.uint8)

    def _metadata(self, table: Any) -> tuple[str, bytes]:
        return _text(self._counted(table.Name())), self._counted(self._buffer(table.Buffer())).tobytes()

    def _flat_tensor(self, table: Any) -> Any:
        sparsity = table.Sparsity()
        self._allowance.take_tables(table.VariantTensorsLength() + (sparsity.DimMetadataLength() if sparsity else 0))
        return self._unpacked(schema.TensorT, table)

    def _fill(self, number: int, graph: Any) -> None:
        flats = [self._flat_tensor(graph.Tensors(index)) for index in range(graph.TensorsLength())]
        tensors = [self._tensor(f"{number}:{index}", flat) for index, flat in enumerate(flats)]
        self._tensors.append(tensors)
        for index, (tensor, flat) in enumerate(zip(tensors, flats, strict=True)):
            tensor.index = index
            tensor.quantization = _quantization(flat.quantization, tensors)
        subgraph = self._subgraphs[number]
        subgraph.name = _text(self._counted(graph.Name()))
        subgraph.other_fields = {"debugMetadataIndex": graph.DebugMetadataIndex()}
        subgraph.inputs = self._listed(graph.InputsAsNumpy(), tensors)
        subgraph.outputs = self._listed(graph.OutputsAsNumpy(), tensors)
        subgraph.ops = [
            self._op(f"{number}#{index}", self._unpacked(schema.OperatorT, graph.Operators(index)), tensors)
            for index in range(graph.OperatorsLength())
        ]
        # An empty constant has no bytes to mark it as one.
        written = {*subgraph.inputs, *(t for op in subgraph.ops for t in (*op.outputs, *op.intermediates))}
        for tensor in tensors:
            if not tensor.size and tensor not in written and tensor.dtype in codes.NUMPY_TYPES:
                tensor.data = np.zeros(tensor.shape, tensor.dtype)

    def _listed(self, indices: Any, tensors: list[Tensor]) -> list[Tensor]:
        if isinstance(indices, int):  # The schema gives 0 for a vector that is absent.
            return []
        return [_at(tensors, index, "tensor") for index in _ints(self._counted(indices))]

    def _tensor(self, key: str, flat: Any) -> Tensor:
        if flat.type not in codes.TYPE_NAMES:
            raise Damage(f"tensor {key} has the unknown type {flat.type}")
        tensor = Tensor(
            key, _text(flat.name), codes.TYPE_NAMES[flat.type], _ints(flat.shape), is_variable=flat.isVariable
        )
        if min(tensor.shape, default=0) < 0:
            raise Damage(f"tensor {key} has a negative size")
        limits.check_count(len(tensor.shape), limits.MAX_AXES, "axes in one tensor")
        limits.check_count(math.prod(filter(None, tensor.shape)), limits.MAX_ELEMENTS, "values in one tensor")
        tensor.shape_signature = _ints(flat.shapeSignature) or None
        kept = {"hasRank": flat.hasRank, "sparsity": flat.sparsity, "variantTensors": flat.variantTensors}
        tensor.other_fields = {name: value for name, value in kept.items() if value}
        raw = self._buffer(flat.buffer) if flat.buffer else None
        if raw is not None and raw.size:
            self._allowance.take_constant(tensor.size)
            tensor.data = _typed(raw, tensor)
        return tensor

    def _op(self, key: str, flat: Any, tensors: list[Tensor]) -> Op:
        entry = _at(self._codes, flat.opcodeIndex, "operator code")
        # Older files leave the newer field at 0, and the older field stops at 127.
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
        self._read_options(op, flat)
        self._link_subgraphs(op)
        return op

    def _read_options(self, op: Op, flat: Any) -> None:
        if (start := flat.largeCustomOptionsOffset) > 1:
            op.custom_options = self._counted(self._outside(start, flat.largeCustomOptionsSize)).tobytes()
        elif flat.customOptions is not None:
            op.custom_options = flat.customOptions.tobytes()
        for tables, number, table in (
            (codes.OPTION_TABLES, flat.builtinOptionsType, flat.builtinOptions),
            (codes.OPTION_TABLES_2, flat.builtinOptions2Type, flat.builtinOptions2),
        ):
            if number not in tables:
                raise QuantkitError(f"{op.kind} in {self._source.title} has unknown options. Upgrade ai-edge-litert.")
            if table is not None:
                op.options_table = tables[number]
                op.options = dict(vars(table))

    def _link_subgraphs(self, op: Op) -> None:
        """Options that hold subgraph indices become references. The items of a list are named option.0, option.1."""
        for option in [name for name in op.options if "subgraph" in name.lower() or name == "calledComputations"]:
            value = op.options.pop(option)
            if isinstance(value, int):
                named = {option: value}
            else:
                named = {f"{option}.{place}": index for place, index in enumerate(_ints(value))}
            op.subgraphs |= {name: _at(self._subgraphs, index, "subgraph") for name, index in named.items()}

    @cached_property
    def _across_casts(self) -> dict[Tensor, list[Tensor]]:
        """For each tensor at a QUANTIZE or DEQUANTIZE, those on the other side."""
        found = defaultdict(list)
        for op in (op for subgraph in self._subgraphs for op in subgraph.ops if op.kind in ("QUANTIZE", "DEQUANTIZE")):
            for near, far in itertools.permutations((*op.operands[:1], *op.outputs[:1]), 2):
                found[near].append(far)
        return found

    def _signature(self, table: Any) -> Signature:
        number = table.SubgraphIndex()
        subgraph = _at(self._subgraphs, number, "subgraph")
        inputs = self._positions(table.Inputs, table.InputsLength(), self._tensors[number], subgraph.inputs)
        outputs = self._positions(table.Outputs, table.OutputsLength(), self._tensors[number], subgraph.outputs)
        name = _text(self._counted(table.SignatureKey()))
        part = next((part for part in self._source.parts if name.startswith(f"{part}/")), "")
        return Signature(name, subgraph, inputs, outputs, part)

    def _positions(self, entry_at: Any, count: int, tensors: list[Tensor], side: list[Tensor]) -> dict[str, int]:
        """Where each of a signature's names lies among the subgraph's inputs, or among its outputs."""
        # One tensor can be returned several times. Its names then take its places in turn.
        places: dict[Tensor, list[int]] = defaultdict(list)
        for place, tensor in enumerate(side):
            places[tensor].append(place)
        found: dict[str, int] = {}
        for index in self._allowance.take_tables(count):
            entry = self._unpacked(schema.TensorMapT, entry_at(index))
            named = _at(tensors, entry.tensorIndex, "tensor")
            # litert-quantizer can leave a signature on the far side of a cast that it added.
            free = places[named] or next((places[other] for other in self._across_casts[named] if places[other]), [])
            if not free:
                raise Damage(f"the signature's {_text(entry.name)} is not an input or output")
            found[_text(entry.name)] = free.pop(0) if len(free) > 1 else free[0]
        return found

    def _attachments(self) -> list[tuple[str, bytes]]:
        """The files of a zip that follows the flatbuffer, such as labels. Most models have none."""
        try:
            archive = zipfile.ZipFile(self._source.path or io.BytesIO(self._source.content))
        except (*archives.DAMAGE, OSError):
            return []
        with archive:
            members = archive.infolist()
            unpacked = sum(member.file_size for member in members)
            limits.check_count(unpacked, limits.MAX_ATTACHED_BYTES, "bytes of appended files")
            try:
                return [(member.filename, archives.read_member(archive, member)) for member in members]
            except (*archives.DAMAGE, OSError) as error:
                raise Damage(f"its appended files are unreadable: {error}") from error


def _check_call(op: Op) -> None:
    """A loop or a branch must pass as many values as its subgraphs take and give."""
    if op.kind not in ("WHILE", "IF"):
        return
    passed = len(op.operands) - (op.kind == "IF")  # The first operand of an IF is its condition.
    fits = len(op.subgraphs) == 2 and (op.kind == "IF" or len(op.outputs) == passed)
    for role, called in op.subgraphs.items():
        returned = 1 if role == "condSubgraphIndex" else len(op.outputs)
        fits &= (len(called.inputs), len(called.outputs)) == (passed, returned)
    if not fits:
        raise Damage(f"the {op.kind} at {op.key} does not fit its subgraphs")


def _typed(raw: Array, tensor: Tensor) -> Array:
    """A constant's bytes as its values. Sparse, packed and string constants stay bytes."""
    if tensor.dtype not in codes.NUMPY_TYPES or "sparsity" in tensor.other_fields:
        return raw
    length = tensor.size * np.dtype(tensor.dtype).itemsize
    if raw.size < length:
        raise Damage(f"tensor {tensor.key} has too few bytes for its shape")
    return raw[:length].view(tensor.dtype).reshape(tensor.shape)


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
