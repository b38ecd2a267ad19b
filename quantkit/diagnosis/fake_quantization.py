"""Fake quantization: puts chosen rounding errors, and no others, into a float model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from quantkit.diagnosis.channels import ChannelMap
from quantkit.graph.build import Builder
from quantkit.graph.model import Model, Op, Quantization, Subgraph, Tensor
from quantkit.kernels import Array
from quantkit.kernels.affine import Affine, step_count
from quantkit.ops.table import TABLE

# Keeps the step of a row of zeros above zero.
_MIN_SPAN = 1e-20


@dataclass(frozen=True)
class Rounding:
    """A tensor is rounded to a grid, which may lie in equalized units."""

    tensor: str
    affine: Affine
    channels: ChannelMap | None = None


@dataclass(frozen=True)
class DynamicRounding:
    """A layer rounds its input as a dynamic-range kernel does, to a grid chosen at each call."""

    op: str


@dataclass(frozen=True)
class RoundedConstants:
    """An op's constants are replaced, by input position."""

    op: str
    values: Mapping[int, Array]


FakeQuantization = Rounding | DynamicRounding | RoundedConstants


def fake_quantized(model: Model, fake_quantizations: Iterable[FakeQuantization]) -> Model:
    """A copy that still computes in float, but suffers these roundings."""
    model = model.copy()
    ops = {op.key: op for op in model.ops()}
    roundings = {}
    dynamic = set()
    for item in fake_quantizations:
        if isinstance(item, Rounding):
            roundings[item.tensor] = item
        elif isinstance(item, DynamicRounding):
            dynamic.add(item.op)
        else:
            _replace_constants(ops[item.op], item.values)
    for subgraph in model.subgraphs:
        _round_activations(subgraph, roundings, dynamic)
    return model


def _replace_constants(op: Op, values: Mapping[int, Array]) -> None:
    build = Builder(f"{op.key}/fake_quantized")
    op.inputs += [None] * (max(values) + 1 - len(op.inputs))
    for position, value in values.items():
        op.inputs[position] = build.constant(np.ascontiguousarray(value, np.float32))


def _round_activations(subgraph: Subgraph, roundings: Mapping[str, Rounding], dynamic: set[str]) -> None:
    build = Builder(f"{subgraph.key}/fake_quantized")
    rounded = dict[Tensor, Tensor]()

    def follow(tensors: list[Tensor]) -> None:
        rounded.update({t: _rounded(build, t, roundings[t.key]) for t in tensors if t.key in roundings})

    follow(subgraph.inputs)
    for op in subgraph.ops:
        op.inputs = [tensor and rounded.get(tensor, tensor) for tensor in op.inputs]
        if op.key in dynamic and (spec := TABLE[op.kind].weights):
            op.inputs[spec.data] = _rounded_at_each_call(build, op.input(spec.data), op.kind == "FULLY_CONNECTED")
        build.ops.append(op)
        follow(op.outputs)
    subgraph.ops = build.ops
    for place, output in enumerate(subgraph.outputs):
        if output in rounded:
            subgraph.outputs[place] = rounded[output]
            rounded[output].name = output.name


def _rounded(build: Builder, tensor: Tensor, rounding: Rounding) -> Tensor:
    channels = rounding.channels
    value = channels.apply(build, tensor) if channels else tensor
    stored = build("QUANTIZE", value, shape=tensor.shape, dtype=rounding.affine.dtype)
    stored.quantization = Quantization.of(rounding.affine)
    value = build("DEQUANTIZE", stored, shape=tensor.shape)
    value = channels.undo(build, value) if channels else value
    value.shape_signature = tensor.shape_signature
    return value


def _rounded_at_each_call(build: Builder, data: Tensor, by_row: bool) -> Tensor:
    """Asymmetric 8 bits over each row's own extremes, or over the whole tensor's."""
    axes = list(range(len(data.shape)))[-1 if by_row else 1 :]
    shape = [1 if axis in axes else size for axis, size in enumerate(data.shape)]
    high, low = (build(kind, data, axes, shape=shape, keepDims=True) for kind in ("REDUCE_MAX", "REDUCE_MIN"))
    high = build("MAXIMUM", high, _MIN_SPAN, shape=shape)
    low = build("MINIMUM", low, 0.0, shape=shape)
    step = build("MUL", build("SUB", high, low, shape=shape), 1 / step_count("int8"), shape=shape)
    steps = build("ROUND", build("DIV", data, step, shape=data.shape), shape=data.shape)
    return build("MUL", steps, step, shape=data.shape)
