"""Finds the tensors that hold the same values in a decoder's signatures, so that they can share their statistics.

Calibration sees many tokens through the window, which stands for the decode signature, and the late positions through
a prefill. Each signature needs the ranges of both. A wrong match only widens a range, so this need not be exact.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from functools import reduce

from quantkit.analysis.sharing import originals
from quantkit.calibration.statistics import Observed
from quantkit.graph.model import Model, Op, Tensor
from quantkit.graph.traversal import DisjointSets
from quantkit.ops.layers import layer_of
from quantkit.ops.recurrent import inner_key
from quantkit.ops.table import RESHAPES, SLICES, SOFTMAX_PEAK

_REARRANGING = (*RESHAPES, "TRANSPOSE", "BROADCAST_TO", "TILE", "CONCATENATION")


def shared_between_twins(model: Model, observed: Mapping[str, Observed]) -> dict[str, Observed]:
    found = dict(observed)
    for tensors in _twins(model):
        for keys in ([t.key for t in tensors], [inner_key(t.key, SOFTMAX_PEAK) for t in tensors]):
            if seen := [observed[key] for key in keys if key in observed]:
                found |= dict.fromkeys(keys, reduce(Observed.merge, seen))
    return found


def _twins(model: Model) -> list[list[Tensor]]:
    """By value numbering, which overlooks shapes. It starts afresh at each layer, from the layer's weights."""
    original = originals(model)
    numbers: dict[Hashable, int] = {}
    number_of: dict[Tensor, int] = {}

    def described(op: Op) -> tuple[Hashable, ...]:
        if layer := layer_of(op):
            return op.kind, original.get(layer.weights) or layer.weights.values.ctypes.data
        scalars = [tensor.values.item() for tensor in op.operands if tensor in original and tensor.size == 1]
        # Indices and conditions are spelled in other ways for one token than for many, so only their types count.
        sources = frozenset(number_of.get(tensor) if tensor.is_float else tensor.dtype for tensor in op.computed)
        return op.type, *scalars, sources

    for signature in model.signatures:
        subgraph = signature.subgraph
        number_of |= {
            subgraph.inputs[at]: numbers.setdefault(name, len(numbers)) for name, at in signature.inputs.items()
        }
        slices: Counter[Hashable] = Counter()
        for op in subgraph.ops:
            sources = [tensor for tensor in op.computed if tensor.is_float and tensor in number_of]
            if op.kind in _REARRANGING and len(sources) == 1 and not any(t in original for t in op.operands):
                number_of[op.output] = number_of[sources[0]]
                continue
            description = described(op)
            # The bounds of a slice depend on the number of tokens, but the order of a tensor's slices does not.
            slices[description] += op.kind in SLICES
            for place, tensor in enumerate(op.outputs):
                number_of[tensor] = numbers.setdefault((description, slices[description], place), len(numbers))

    same: DisjointSets[Hashable] = DisjointSets()
    for buffer, port in model.buffer_ports():
        if buffer.kind != "embeddings" and port in number_of:
            same.union(buffer, number_of[port])
    groups = defaultdict(list)
    for tensor, number in number_of.items():
        if tensor.is_float:
            groups[same.find(number)].append(tensor)
    return list(groups.values())
