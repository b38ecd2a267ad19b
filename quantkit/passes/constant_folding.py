"""Replaces all that a model computes from constants alone by its result. The runtime does the arithmetic."""

import logging
from dataclasses import replace

from quantkit.errors import RuntimeFailure
from quantkit.formats.programs import export_program
from quantkit.graph import codes
from quantkit.graph.model import Edges, Model, Op, Subgraph, Tensor, reachable
from quantkit.kernels import Array
from quantkit.ops.table import CASTS
from quantkit.passes.settings import PassSettings
from quantkit.passes.sinking import sink_constants
from quantkit.passes.unpacking import unpack_constants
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
