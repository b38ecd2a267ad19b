"""Replaces all that a model computes from constants alone by its result.

The runtime does the arithmetic. Float16, sparse, quantized and reshaped weights are only unpacked, which needs no
runtime and copies no weight that it need not.
"""

import logging
from dataclasses import replace

import numpy as np

from quantkit.errors import RuntimeFailure
from quantkit.formats.programs import export_program
from quantkit.graph import codes
from quantkit.graph.constants import real_values, stored_values
from quantkit.graph.model import Edges, Model, Op, Subgraph, Tensor, reachable
from quantkit.kernels import Array
from quantkit.ops.table import CASTS, RESHAPES, weight_spec
from quantkit.passes.settings import PassSettings
from quantkit.passes.sinking import sink_constants
from quantkit.passes.trained import trained_grid
from quantkit.runtime.program import Call, Sample
from quantkit.runtime.runner import Runner

_log = logging.getLogger(__name__)

# An op may give this many more values than it reads and still be folded. That covers the mask of 256 tokens, and
# keeps a broadcast to the size of an image out of the file.
_MAX_GROWTH = 2**16
# Their results differ from call to call, or may.
_NOT_PURE = ("CUSTOM", "MULTINOMIAL", "RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM")


def fold_constants(model: Model, settings: PassSettings) -> None:
    """Callers go first, so that a branch or a loop body sees the constants that it is passed."""
    for subgraph in dict.fromkeys([*reachable(model.entry_subgraphs()), *model.subgraphs]):
        unpack_constants(subgraph, settings)
        if settings.runner and _fold(subgraph, settings.runner):
            unpack_constants(subgraph, settings)  # A folded result may be weights that a QUANTIZE reads.
        sink_constants(subgraph)


def needs_arithmetic(subgraph: Subgraph) -> bool:
    """Whether folding would need the runtime. Sparse weights are only unpacked."""
    return any(op.kind != "DENSIFY" for op in _constant_ops(subgraph))


def _constant_ops(subgraph: Subgraph) -> list[Op]:
    """The ops that can be folded, in order."""
    outputs = set(subgraph.outputs)
    known: set[Tensor] = set()
    found = []
    for op in subgraph.ops:
        reads_constants = all(tensor.data is not None or tensor in known for tensor in op.operands)
        if reads_constants and outputs.isdisjoint(op.outputs) and _is_foldable(op):
            found.append(op)
            known.update(op.outputs)
    return found


def _is_foldable(op: Op) -> bool:
    if op.kind in (*_NOT_PURE, *CASTS) or op.subgraphs or not op.operands or not op.outputs:
        return False
    if any(tensor.is_variable for tensor in op.operands):
        return False
    if any(tensor.dtype not in codes.NUMPY_TYPES or tensor.quantization for tensor in op.outputs):
        return False
    growth = sum(tensor.size for tensor in op.outputs) - sum(tensor.size for tensor in op.operands)
    return growth <= _MAX_GROWTH


def _fold(subgraph: Subgraph, runner: Runner) -> bool:
    """Returns whether anything was folded."""
    ops = _constant_ops(subgraph)
    if not ops:
        return False
    folded = set(ops)
    consumers = Edges(subgraph).consumers
    results = [tensor for op in ops for tensor in op.outputs if not folded.issuperset(consumers[tensor])]
    try:
        values = _evaluate(ops, results, runner) if results else []
    except RuntimeFailure as failure:
        # The ops stay, and the plan lists them. If the model is at fault, its first real run says so.
        _log.info("%d op(s) on constants were not folded: %s", len(ops), failure)
        return False
    for tensor, value in zip(results, values, strict=True):
        tensor.make_constant(value)
    subgraph.ops = [op for op in subgraph.ops if op not in folded]
    _log.info("Folded %d op(s) on constants into %d constant(s).", len(ops), len(results))
    return True


def _evaluate(ops: list[Op], results: list[Tensor], runner: Runner) -> list[Array]:
    """Run the ops as a model with no inputs."""
    model = Model([Subgraph("constants", "constants", [], results, ops)])
    program = replace(export_program(model, runner, "the model's constants"), xnnpack=False)
    ((_, outputs_by_program),) = runner.predict([program], [Sample((Call(0, ()),))])
    runner.discard(program)
    return outputs_by_program[0][0]


def unpack_constants(subgraph: Subgraph, settings: PassSettings) -> None:
    edges = Edges(subgraph)
    kept = []
    for op in subgraph.ops:
        for tensor in op.operands:
            _densify(tensor)
        reads_constants = op.operands and all(tensor.data is not None for tensor in op.operands)
        can_go = reads_constants and len(op.outputs) == 1 and op.output not in edges.outputs
        if can_go and (values := _result(op, edges, settings.integers)) is not None:
            op.output.make_constant(values)
        else:
            kept.append(op)
    subgraph.ops = kept


def _densify(tensor: Tensor) -> None:
    if "sparsity" in tensor.other_fields and tensor.data is not None:
        tensor.data = stored_values(tensor)
        tensor.other_fields = {name: value for name, value in tensor.other_fields.items() if name != "sparsity"}


def _result(op: Op, edges: Edges, integers: bool) -> Array | None:
    """The op's output, or None if the op stays."""
    source = op.input(0)
    if op.kind == "DEQUANTIZE" and op.output.is_float:
        stays = source.dtype != "float16" and (not integers or _usable_as_stored(source, op.output, edges))
        return None if stays else real_values(source)
    if source.dtype not in codes.NUMPY_TYPES:
        return None
    if op.kind == "DENSIFY":
        op.output.quantization = op.output.quantization or source.quantization
        return source.values
    if not source.is_float:
        return None
    if op.kind in RESHAPES and op.output.size == source.size:
        return source.values.reshape(op.output.shape)
    if op.kind == "TRANSPOSE":
        return np.ascontiguousarray(source.values.transpose(op.input(1).values.tolist()))
    if op.kind == "FAKE_QUANT":
        grid = trained_grid(op)
        return grid.dequantize(grid.quantize(np.clip(source.values, op.options["min"], op.options["max"])))
    if op.kind == "QUANTIZE" and op.output.dtype in ("int8", "uint8", "int16"):
        return _quantized(source.values, op.output)
    return None


def _quantized(values: Array, result: Tensor) -> Array | None:
    table = result.quantization
    if table is None:
        return None
    along = table.broadcast_shape(values.ndim)
    steps = np.rint(values / table.scales.reshape(along)) + table.zero_points.reshape(along)
    limits = np.iinfo(result.dtype)
    return np.asarray(np.clip(np.nan_to_num(steps), limits.min, limits.max)).astype(result.dtype)


def _usable_as_stored(stored: Tensor, expanded: Tensor, edges: Edges) -> bool:
    """Whether integer kernels can take these very integers, which training or another tool chose."""
    table = stored.quantization
    if table is None or table.details is not None:
        return False
    for op in edges.consumers[expanded]:
        spec = weight_spec(op)
        if spec is None or spec.bias is None or op.optional(spec.position) is not expanded:
            return False
        if table.zero_points.any() or (len(table.scales) > 1 and table.axis != spec.axis):
            return False
    return stored.dtype in ("int8", *codes.PACKED_BITS)
