"""Huge numbers that only mean "ignore this": attention masks, the padding of a max pool, and idle bounds.

They get the range at which they already have their full effect, and saturate there.
"""

import numpy as np

from quantkit.graph.model import Tensor
from quantkit.kernels.affine import Range, combined, hull
from quantkit.ops.table import moves_values
from quantkit.plan.nodes import Network
from quantkit.plan.visibility import softmax_margin

# BERT's mask is -10000; later ones are larger.
_MIN_SENTINEL = 9000.0
# How many ops a mask is followed back through. The limit keeps a long chain from exhausting the stack.
_MAX_MASK_DEPTH = 64
_OPERATIONS: dict[str, np.ufunc] = {"ADD": np.add, "SUB": np.subtract, "MUL": np.multiply}


def saturate_bounds(network: Network, ranges: dict[str, Range]) -> None:
    """A bound that no value comes near, such as infinity, does the same from the end of the values' own range."""
    narrowed: dict[str, Range] = {}
    needed_whole = set()
    for node in network.nodes:
        results = ranges.get(node.op.output.key) if node.op.kind in ("MINIMUM", "MAXIMUM") else None
        for constant in (read.tensor for read in node.reads if read.tensor.data is not None):
            if results and ranges[constant.key].peak >= _MIN_SENTINEL:
                _widen(narrowed, constant, results)
            else:
                needed_whole.add(constant.key)
    ranges |= {key: values for key, values in narrowed.items() if key not in needed_whole}


def saturate_sentinels(network: Network, ranges: dict[str, Range]) -> None:
    """Narrow, in place, the ranges of the masks before a SOFTMAX and of the padding before a max pool."""
    masks = _Masks(network, dict(ranges))
    narrowed: dict[str, Range] = {}
    for node in network.nodes:
        op = node.op
        if op.kind == "SOFTMAX" and masks.is_masked(op.input(0)) and (scores := masks.unmasked(op.input(0))):
            masks.narrow(op.input(0), scores.low - softmax_margin(op, "int16"), narrowed)
        elif op.kind == "PADV2" and (data := ranges.get(op.input(0).key)) and (pad := ranges.get(op.input(2).key)):
            padded = _up_to_max_pool(op.output, network)
            if padded and pad.high < data.low:
                for tensor in (op.input(2), *padded):
                    _widen(narrowed, tensor, data)
    ranges |= narrowed


def _widen(narrowed: dict[str, Range], tensor: Tensor, values: Range) -> None:
    narrowed[tensor.key] = values.union(narrowed.get(tensor.key, values))


def _up_to_max_pool(tensor: Tensor, network: Network) -> list[Tensor]:
    """The tensor and its rearranged copies, if nothing but a maximum reads them. Otherwise it is empty."""
    path = [tensor]
    while (reader := network.edges.only_consumer(path[-1])) and reader.kind in ("TRANSPOSE", "RESHAPE"):
        path.append(reader.output)
    readers = network.edges.consumers[path[-1]]
    pooled = readers and all(reader.kind in ("MAX_POOL_2D", "REDUCE_MAX") for reader in readers)
    return path if pooled and path[-1] not in network.outputs else []


class _Masks:
    """Follows huge values back from a SOFTMAX, through the sums, products and moves that build a mask."""

    def __init__(self, network: Network, ranges: dict[str, Range]) -> None:
        self._producer = network.edges.producer
        self._ranges = ranges
        self._unmasked: dict[Tensor, Range | None] = {}
        self._narrowed_to: dict[Tensor, float] = {}

    def is_masked(self, tensor: Tensor) -> bool:
        return tensor.key in self._ranges and self._ranges[tensor.key].peak >= _MIN_SENTINEL

    def unmasked(self, tensor: Tensor, depth: int = 0) -> Range | None:
        """The range of the values that are not masked, or None if the mask is built in an unknown way."""
        if tensor not in self._unmasked:
            self._unmasked[tensor] = self._compute(tensor, depth) if depth < _MAX_MASK_DEPTH else None
        return self._unmasked[tensor]

    def _compute(self, tensor: Tensor, depth: int) -> Range | None:
        if not self.is_masked(tensor):
            return self._ranges.get(tensor.key)
        if tensor.data is not None:
            ordinary = tensor.data[np.abs(tensor.data) < _MIN_SENTINEL]
            return Range(float(ordinary.min(initial=0)), float(ordinary.max(initial=0)))
        op = self._producer.get(tensor)
        if op is None:  # The mask is an input, and an end that is huge hides the ordinary one.
            return Range(*(end if abs(end) < _MIN_SENTINEL else 0.0 for end in self._ranges[tensor.key]))
        found = [self.unmasked(operand, depth + 1) for _, operand in op.float_inputs()]
        parts = [part for part in found if part is not None]
        if not parts or len(parts) < len(found) or op.activation:
            return None
        if moves_values(op.kind):
            return hull(parts)
        if op.kind not in _OPERATIONS or not any(map(self.is_masked, op.operands)):
            return None
        return combined(_OPERATIONS[op.kind], *parts)

    def narrow(self, tensor: Tensor, bound: float, narrowed: dict[str, Range]) -> None:
        """Let the tensor's huge values saturate at the bound, and those that they come from likewise."""
        ordinary = self._unmasked[tensor]
        full = self._ranges[tensor.key]
        assert ordinary is not None
        # QUANTIZE adds the zero point after it saturates to int32, which can wrap an infinity round to the other end.
        # It cannot if the range reaches at least as far on the huge side as on the ordinary one.
        depth = max(abs(bound), ordinary.peak)
        if depth <= self._narrowed_to.get(tensor, 0):
            return
        self._narrowed_to[tensor] = depth
        end = -depth if -full.low >= full.high else depth
        _widen(narrowed, tensor, ordinary.union(Range(end, end)))
        if (op := self._producer.get(tensor)) is None:
            return
        for position, operand in op.float_inputs():
            if not self.is_masked(operand):
                continue
            if moves_values(op.kind) and operand.data is not None:
                # It is stored at its reader's scale, and saturates wherever that ends.
                _widen(narrowed, operand, self._unmasked[operand] or ordinary)
                continue
            # The operand must reach far enough for the result to, whatever the other operand holds.
            needed = depth
            if op.kind in _OPERATIONS and (other := self._unmasked[op.input(1 - position)]):
                needed = depth / (other.peak or 1) if op.kind == "MUL" else depth + other.peak
            self.narrow(operand, needed, narrowed)
