"""What a graph says about its inputs and outputs, for a self-test: which values they take, and which of them jump."""

import math
from dataclasses import dataclass, replace

import numpy as np

from quantkit.formats.c_inputs import MAX_LEVELS, Pattern
from quantkit.graph.model import Edges, Model, Op, Subgraph, Tensor
from quantkit.graph.traversal import closure, walk
from quantkit.ops.table import moves_values
from quantkit.runtime.program import Port

TYPES = ("int8", "uint8", "int16", "int32", "int64", "bool", "float32")
"""Those that a self-test can fill and compare."""
# For each op that chooses among its inputs, its first output that a near tie can change by any amount.
_CHOOSING = {
    "ARG_MAX": 0,
    "ARG_MIN": 0,
    "TOPK_V2": 1,
    "NON_MAX_SUPPRESSION_V4": 0,
    "NON_MAX_SUPPRESSION_V5": 0,
    "TFLite_Detection_PostProcess": 0,
}


@dataclass(frozen=True)
class Domain:
    """The values that an input may be given."""

    whole: Pattern
    zero: int | None
    """The level of a real 0. None for ids and flags, which have no size, and so are neither narrowed nor jittered."""

    def narrowed(self, share: float, patch: int, seed: int) -> Pattern:
        """A pattern over a share of the range, around zero."""
        pattern = replace(self.whole, seed=seed)
        if self.zero is None:
            return pattern
        low, high = (self.zero + round(share * (end - self.zero)) for end in (pattern.low, pattern.high))
        channels, row = pattern.strides
        # A patch as wide as the input would leave it no pattern.
        return replace(pattern, low=low, high=high, patch=patch if 2 * patch * channels <= row else 1)


def domain_of(port: Port, tensor: Tensor, edges: Edges) -> Domain:
    def copies(found: Tensor) -> list[Tensor]:
        readers = (op for op in edges.consumers[found] if _rows_looked_up(op, found) is None)
        return [output for op in readers if op.kind == "CAST" or moves_values(op.kind) for output in op.outputs]

    # A table of a function is looked up by stored integers too, but it has a row for each of them.
    if not port.scale:
        readers = [(op, found) for found in walk([tensor], copies) for op in edges.consumers[found]]
        if rows := [count for op, found in readers if (count := _rows_looked_up(op, found))]:
            limit = MAX_LEVELS if tensor.is_float or port.dtype == "bool" else np.iinfo(port.dtype).max + 1
            return Domain(Pattern(port, 0, min(*rows, limit, MAX_LEVELS) - 1), None)
        if tensor.is_float:
            return _float_domain(port, [op.output for op, _ in readers if op.kind == "QUANTIZE"])
    if port.dtype in ("int8", "uint8", "int16"):
        limits = np.iinfo(port.dtype)
        return Domain(Pattern(port, limits.min, limits.max), port.zero_point)
    # These are valid as a mask, a flag or a segment's id, and nearly always as an index.
    return Domain(Pattern(port, 0, 1), None)


def _rows_looked_up(op: Op, indices: Tensor) -> int | None:
    """How many rows the op has to choose from, if it takes the tensor as indices."""
    if op.kind == "EMBEDDING_LOOKUP" and op.input(0) is indices:
        return op.input(1).shape[0]
    if op.kind == "GATHER" and op.input(1) is indices:
        return op.input(0).shape[op.options.get("axis", 0)]
    if op.kind == "GATHER_ND" and op.input(1) is indices:
        return min(op.input(0).shape[: indices.shape[-1]], default=1)
    return None


def _float_domain(port: Port, quantized: list[Tensor]) -> Domain:
    """The range that the model rounds it to, or else from -1 to 1."""
    low, high = -1.0, 1.0
    if quantized and (affine := quantized[0].affine):
        limits = np.iinfo(affine.dtype)
        low, high = (affine.scale * (end - affine.zero_point) for end in (limits.min, limits.max))
    step = 2.0 ** math.ceil(math.log2((high - low) / (MAX_LEVELS - 1)))
    return Domain(Pattern(port, math.ceil(low / step), math.floor(high / step), step), 0)


def chosen_outputs(subgraph: Subgraph, edges: Edges) -> set[int]:
    """The positions of the outputs that follow from a choice, such as a class or a ranked list of boxes."""
    choices = [tensor for op in subgraph.ops if op.type in _CHOOSING for tensor in op.outputs[_CHOOSING[op.type] :]]
    chosen = closure(choices, edges.results)
    return {place for place, tensor in enumerate(subgraph.outputs) if tensor in chosen or tensor.dtype == "bool"}


def output_step(tensor: Tensor, edges: Edges) -> float:
    """The least that an output can change by, as stored. It is 0 for the result of float arithmetic."""
    if not tensor.is_float:
        return 1.0
    writer = edges.producer.get(tensor)
    affine = writer.input(0).affine if writer and writer.kind == "DEQUANTIZE" else None
    return affine.scale if affine else 0.0


def rounds_to_8_bits(model: Model) -> bool:
    """Whether any activation has only 8 bits."""
    computed = (op for op in model.ops() if op.computed)
    return any(tensor.affine and tensor.dtype in ("int8", "uint8") for op in computed for tensor in op.outputs)
