"""Applies a target's rules to a quantized model, and builds the integer ops that those rules write."""

import logging
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from quantkit.graph import codes
from quantkit.graph.build import Builder
from quantkit.graph.constants import storage
from quantkit.graph.model import Model, Op, Tensor
from quantkit.kernels import Array
from quantkit.ops.forms import stored_format, support_of
from quantkit.ops.layers import layer_of
from quantkit.ops.table import TABLE
from quantkit.ops.versions import options_version

_log = logging.getLogger(__name__)

Rules = Mapping[str, Callable[[Op, Builder], None]]
"""By the kind of op. Each appends the ops that replace one, or appends nothing if that op can stay."""


def apply_rules(model: Model, rules: Rules, name: str) -> None:
    """Rewrite the integer ops in place. The name goes into the keys of what is added."""
    for subgraph in model.subgraphs:
        ops: list[Op] = []
        for op in subgraph.ops:
            build = Builder(f"{op.key}/{name}")
            if op.kind in rules and op.outputs and op.output.affine:
                rules[op.kind](op, build)
            if build.ops:
                _log.info("%s %s becomes %s", op.type, op.name, ", ".join(part.type for part in build.ops))
            ops += build.ops or [op]
        subgraph.ops = ops


def tensor_like(build: Builder, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A new tensor with the type and scale of another."""
    fresh = build.tensor(shape, tensor.dtype)
    fresh.name = f"{tensor.name}/{fresh.key.rpartition('/')[2]}"
    fresh.quantization = tensor.quantization
    return fresh


def stored_like(build: Builder, tensor: Tensor, values: Array, widen: bool = False) -> Tensor:
    """Stored integers with the type and scales of another tensor. `widen` unpacks narrow ones to int8."""
    constant = tensor_like(build, tensor, values.shape)
    if widen and constant.dtype in codes.PACKED_BITS:
        constant.dtype = "int8"
    constant.data = storage(np.ascontiguousarray(values), codes.PACKED_BITS.get(constant.dtype, 8))
    return constant


def add_op(build: Builder, kind: str, inputs: Sequence[object], outputs: Sequence[Tensor], **options: int) -> None:
    op = build.op(kind, inputs, outputs, **options)
    op.version = TABLE[kind].support(op.output.dtype).version


def add_layer(build: Builder, op: Op) -> None:
    """Append an op with weights, at the lowest version that its new form needs."""
    layer = layer_of(op)
    form = layer and stored_format(layer.weights)
    if layer and form and op.output.dtype != "uint8":
        op.version = max(options_version(layer), support_of(layer, op.output.dtype, form).version)
    build.ops.append(op)


def reshaped(build: Builder, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape == shape:
        return tensor
    result = tensor_like(build, tensor, shape)
    add_op(build, "RESHAPE", [tensor, np.array(shape, np.int32)], [result])
    return result


def finish_as(build: Builder, last: Tensor, result: Tensor) -> None:
    """Write the replaced op's own output tensor, which its readers hold."""
    if build.ops and last.shape == result.shape:
        build.ops[-1].outputs = [result]
    else:
        add_op(build, "RESHAPE", [last, np.array(result.shape, np.int32)], [result])
