"""Rewrites ops that work on one token so that they work on many at once, as JAX's vmap does.

A tensor that differs from token to token becomes a stack of its values. A stack is kept in whatever shape its op gave
it, and is reshaped when read. So each rule can merge or drop axes, and stay within the ranks that kernels take.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from quantkit.graph.build import Builder, options_table
from quantkit.graph.model import Op, Tensor
from quantkit.kernels import Array
from quantkit.ops.table import JOINS, REDUCTIONS, RESHAPES, ROW_LOOKUPS, SPLITS

_ELEMENTWISE = """
    ABS ADD CAST COS DEQUANTIZE DIV EQUAL EXP FLOOR FLOOR_DIV FLOOR_MOD GELU GREATER GREATER_EQUAL HARD_SWISH LESS
    LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC MAXIMUM MINIMUM MUL NEG NOT_EQUAL POW QUANTIZE RELU RELU6
    RSQRT SELECT SELECT_V2 SIN SQRT SQUARE SQUARED_DIFFERENCE SUB TANH
"""


class NotVectorizable(Exception):
    """The message says why, as a clause."""


class Vectorizer:
    """Add the ops in order. The new ops, in `build.ops`, keep the keys of those that they stand for."""

    def __init__(self, prefix: str, count: int) -> None:
        self.count = count
        self.build = Builder(prefix)
        self.stacks: dict[Tensor, Tensor] = {}
        self._shared: dict[Tensor, Tensor] = {}
        self._reshaped: dict[tuple[Tensor, tuple[int, ...]], Tensor] = {}

    def add(self, op: Op) -> None:
        if op.subgraphs or any(not tensor.is_static for tensor in op.outputs):
            raise NotVectorizable(f"its {op.type} has a subgraph, or a shape that is known only at run time")
        if not any(tensor in self.stacks for tensor in op.operands):
            self._emit(op, [tensor and self.shared(tensor) for tensor in op.inputs], list(map(self.shared, op.outputs)))
        elif op.kind not in _RULES or not _RULES[op.kind](self, op):
            self.unroll([op], {})

    def shared(self, tensor: Tensor) -> Tensor:
        """The new graph's copy of a tensor that is the same for every token."""
        if tensor not in self._shared:
            self._shared[tensor] = replace(tensor)
        return self._shared[tensor]

    def is_shared(self, *tensors: Tensor | None) -> bool:
        return not any(tensor in self.stacks for tensor in tensors)

    def stack(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """The values of all tokens, each in this shape. A shared tensor is repeated."""
        if self.is_shared(tensor):
            row = self.reshape(self.shared(tensor), (1, tensor.size))
            self.stacks[tensor] = self.new("TILE", [row, [self.count, 1]], (self.count, tensor.size), tensor)
        return self.reshape(self.stacks[tensor], (self.count, *shape))

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """For a tensor of the new graph."""
        shape = tuple(shape)
        if tensor.shape == shape:
            return tensor
        if (tensor, shape) in self._reshaped:
            return self._reshaped[tensor, shape]
        if tensor.data is not None and tensor.data.shape == tensor.shape and not tensor.quantization:
            self._reshaped[tensor, shape] = self.build.constant(tensor.data.reshape(shape))
        else:
            self._reshaped[tensor, shape] = self.new("RESHAPE", [tensor, np.array(shape, np.int32)], shape, tensor)
        return self._reshaped[tensor, shape]

    def new(self, kind: str, inputs: Sequence[Any], shape: Sequence[int], like: Tensor, **options: Any) -> Tensor:
        """An op that the old graph did not have, whose output has the type of `like`."""
        output = self.build(kind, *inputs, shape=shape, dtype=like.dtype, **options)
        output.quantization = like.quantization
        return output

    def set_stack(self, old: Tensor, made: Tensor) -> None:
        """A tensor from `new` takes the key of the one whose values it holds, so that its statistics are that one's."""
        made.key = old.key
        self.stacks[old] = made

    def again(self, op: Op, inputs: Sequence[Any], shape: Sequence[int], **options: Any) -> Tensor:
        """The same op on other operands. Its output, in this shape, is the stack of the old output."""
        self.stacks[op.output] = replace(op.output, shape=tuple(shape), shape_signature=None)
        operands = [item if item is None or isinstance(item, Tensor) else self.build.constant(item) for item in inputs]
        self._emit(op, operands, [self.stacks[op.output]], **options)
        return self.stacks[op.output]

    def _emit(
        self, op: Op, inputs: list[Tensor | None], outputs: list[Tensor], suffix: str = "", **options: Any
    ) -> None:
        twin = replace(op, key=op.key + suffix, inputs=inputs, outputs=outputs)
        twin.options = op.options | options
        twin.options_table = options_table(op.kind) if options else op.options_table
        self.build.ops.append(twin)

    def unroll(self, ops: Sequence[Op], carried: Mapping[Tensor, Tensor]) -> None:
        """Runs the ops once for each token, which is slow but right for any op.

        Each `carried` input starts as zeros, and then has what the token before gave as the output that it maps to.
        """
        state = {old: _zeros_like(old) for old in carried}
        steps: list[dict[Tensor, Tensor]] = []
        for token in range(self.count):
            own = dict(state)
            for op in ops:
                inputs = [tensor and (own.get(tensor) or self._of_token(tensor, token)) for tensor in op.inputs]
                own |= {tensor: replace(tensor, key=f"{tensor.key}/{token}") for tensor in op.outputs}
                self._emit(op, inputs, [own[tensor] for tensor in op.outputs], f"/{token}")
            steps.append(own)
            state = {old: own[updated] for old, updated in carried.items()}
        for tensor in steps[0]:
            rows = [self.reshape(own[tensor], (1, tensor.size)) for own in steps]
            self.set_stack(tensor, self.new("CONCATENATION", rows, (self.count, tensor.size), tensor, axis=0))

    def _of_token(self, tensor: Tensor, token: int) -> Tensor:
        if self.is_shared(tensor):
            return self.shared(tensor)
        size = (1, tensor.size)
        row = self.new("SLICE", [self.stack(tensor, [tensor.size]), [token, 0], size], size, tensor)
        return self.reshape(row, tensor.shape)


def _zeros_like(tensor: Tensor) -> Tensor:
    zero = tensor.affine.zero_point if tensor.affine else 0
    return tensor.derive("empty", data=np.full(tensor.shape, zero, tensor.dtype))


# Each rule adds the ops for one old op. It returns False, having added nothing, if it does not cover that form.


def _long_axes(tensor: Tensor) -> list[int]:
    return [axis for axis, size in enumerate(tensor.shape) if size > 1]


def _pick(values: Sequence[int] | Array, axes: Sequence[int]) -> list[int]:
    return [int(values[axis]) for axis in axes]


def _are_constant(*tensors: Tensor) -> bool:
    return all(tensor.data is not None for tensor in tensors)


def _same_values(new: Vectorizer, op: Op) -> bool:
    if new.is_shared(op.input(0)):
        return False
    new.stacks[op.output] = new.stacks[op.input(0)]
    return True


def _elementwise(new: Vectorizer, op: Op) -> bool:
    rank = len(op.output.shape)
    if op.kind == "SELECT" and op.input(0).shape != op.output.shape:
        return False  # Its condition then picks whole rows, which is not how other ops broadcast.
    axes = _long_axes(op.output)
    inputs = []
    for tensor in op.operands:
        shape = _pick((1,) * (rank - len(tensor.shape)) + tensor.shape, axes)
        if op.kind == "SELECT" or not new.is_shared(tensor):
            inputs.append(new.stack(tensor, shape))
        elif tensor.size == 1 and len(tensor.shape) <= 1:
            inputs.append(new.shared(tensor))
        else:
            inputs.append(new.reshape(new.shared(tensor), (1, *shape)))
    new.again(op, inputs, (new.count, *_pick(op.output.shape, axes)))
    return True


def _dense(new: Vectorizer, op: Op) -> bool:
    if not new.is_shared(*op.inputs[1:]):
        return False
    channels, width = op.input(1).shape
    rows = new.count * op.input(0).size // width
    data = new.reshape(new.stacks[op.input(0)], (rows, width))
    new.again(op, [data, *(tensor and new.shared(tensor) for tensor in op.inputs[1:])], (rows, channels))
    return True


def _along_last_axis(new: Vectorizer, op: Op) -> bool:
    width = op.output.shape[-1]
    data = new.stack(op.input(0), (op.output.size // width, width))
    new.again(op, [data], data.shape)
    return True


def _reduction(new: Vectorizer, op: Op) -> bool:
    data, reduced = op.operands
    if not _are_constant(reduced):
        return False
    axes = _long_axes(data)
    wanted = {int(axis) % len(data.shape) for axis in reduced.values.reshape(-1)}
    new_axes = [1 + place for place, axis in enumerate(axes) if axis in wanted]
    if not new_axes:
        return _same_values(new, op)
    shape = [1 if axis in wanted else data.shape[axis] for axis in axes]
    new.again(op, [new.stack(data, _pick(data.shape, axes)), new_axes], (new.count, *shape), keepDims=True)
    return True


def _transpose(new: Vectorizer, op: Op) -> bool:
    data, permutation = op.operands
    if not _are_constant(permutation):
        return False
    axes = _long_axes(data)
    order = [int(axis) for axis in permutation.values % len(data.shape) if axis in axes]
    if order == axes:
        return _same_values(new, op)
    new_order = [0, *(1 + axes.index(axis) for axis in order)]
    new.again(op, [new.stack(data, _pick(data.shape, axes)), new_order], (new.count, *_pick(data.shape, order)))
    return True


def _slice(new: Vectorizer, op: Op) -> bool:
    data, begin, size = op.operands
    if not _are_constant(begin, size):
        return False
    axes = _long_axes(data)
    shape = (new.count, *_pick(op.output.shape, axes))
    new.again(op, [new.stack(data, _pick(data.shape, axes)), [0, *_pick(begin.values, axes)], shape], shape)
    return True


def _strided_slice(new: Vectorizer, op: Op) -> bool:
    data, begin, end, strides = op.operands
    if not _are_constant(begin, end, strides) or op.options.get("offset") or len(data.shape) > 4:
        return False
    bounds = [[0, *begin.values.tolist()], [new.count, *end.values.tolist()], [1, *strides.values.tolist()]]
    masks = {name: value << 1 for name, value in op.options.items() if name.endswith("Mask")}
    new.again(op, [new.stack(data, data.shape), *bounds], (new.count, *op.output.shape), **masks)
    return True


def _join(new: Vectorizer, op: Op) -> bool:
    """CONCATENATION and PACK both lay their operands side by side within each index of the axes before theirs."""
    outer = math.prod(op.output.shape[: op.options.get("axis", 0) % len(op.output.shape)])
    parts = [new.stack(tensor, (outer, tensor.size // outer)) for tensor in op.operands]
    shape = (new.count, outer, op.output.size // outer)
    options = {"axis": 2, "fusedActivationFunction": op.activation}
    new.set_stack(op.output, new.new("CONCATENATION", parts, shape, op.output, **options))
    return True


def _split(new: Vectorizer, op: Op) -> bool:
    data = op.input(1 if op.kind == "SPLIT" else 0)
    if not _are_constant(*(tensor for tensor in op.operands if tensor is not data)):
        return False
    axis = op.options.get("axis", 0) if op.kind == "UNPACK" else op.input(0 if op.kind == "SPLIT" else 2).values.item()
    outer = math.prod(data.shape[: axis % len(data.shape)])
    whole = new.stack(data, (outer, data.size // outer))
    start = 0
    for part in op.outputs:
        shape = (new.count, outer, part.size // outer)
        new.set_stack(part, new.new("SLICE", [whole, [0, 0, start], shape], shape, part))
        start += shape[2]
    return True


def _lookup(new: Vectorizer, op: Op) -> bool:
    ids, table = op.operands if op.kind == "EMBEDDING_LOOKUP" else op.operands[::-1]
    if not new.is_shared(table) or op.options.get("axis") or op.options.get("batchDims"):
        return False
    depth = ids.shape[-1:] if op.kind == "GATHER_ND" else ()
    rows = new.count * ids.size // math.prod(depth)
    operands = {ids: new.reshape(new.stacks[ids], (rows, *depth)), table: new.shared(table)}
    new.again(op, [operands[tensor] for tensor in op.operands], (rows, *table.shape[math.prod(depth) :]))
    return True


def _matmul(new: Vectorizer, op: Op) -> bool:
    """The tokens become further rows of the left side, so that the right side, a cache, is read once."""
    left, right = op.operands
    if not new.is_shared(right):
        return _matmul_of_stacks(new, op)
    if op.options.get("adjX"):
        return False
    *batch, rows, width = left.shape
    heads = math.prod(batch)
    channels = op.output.shape[-1]
    if op.output.size != heads * rows * channels:
        return False
    by_head = _swap_leading(new, new.stack(left, (heads, rows * width)))
    operands = [new.reshape(by_head, (*batch, new.count * rows, width)), new.shared(right)]
    product = new.again(op, operands, (*op.output.shape[:-2], new.count * rows, channels))
    new.stacks[op.output] = _swap_leading(new, new.reshape(product, (heads, new.count, rows * channels)))
    return True


def _matmul_of_stacks(new: Vectorizer, op: Op) -> bool:
    """The tokens become a further axis of the batch."""
    if any(tensor.shape[:-2] != op.output.shape[:-2] for tensor in op.operands):
        return False
    batch = math.prod(op.output.shape[:-2])
    operands = [new.stack(tensor, (batch, *tensor.shape[-2:])) for tensor in op.operands]
    new.again(op, operands, (new.count, batch, *op.output.shape[-2:]))
    return True


def _swap_leading(new: Vectorizer, tensor: Tensor) -> Tensor:
    first, second, rest = tensor.shape
    return tensor if 1 in (first, second) else new.new("TRANSPOSE", [tensor, [1, 0, 2]], (second, first, rest), tensor)


_RULES: dict[str, Callable[[Vectorizer, Op], bool]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys((*REDUCTIONS, "REDUCE_ALL", "REDUCE_ANY"), _reduction),
    **dict.fromkeys(RESHAPES, _same_values),
    **dict.fromkeys(("SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION"), _along_last_axis),
    **dict.fromkeys(JOINS, _join),
    **dict.fromkeys(SPLITS, _split),
    **dict.fromkeys((*ROW_LOOKUPS, "GATHER_ND"), _lookup),
    "FULLY_CONNECTED": _dense,
    "BATCH_MATMUL": _matmul,
    "TRANSPOSE": _transpose,
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
}
