"""Merges an op into its neighbour, so that the value between them is never rounded."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from quantkit.analysis.axes import partial_axes
from quantkit.analysis.ends import leads_to_a_layer
from quantkit.graph import codes
from quantkit.graph.build import options_table
from quantkit.graph.model import Edges, Op, Tensor
from quantkit.graph.rewriting import Rewrite, rule
from quantkit.kernels import Array
from quantkit.ops.layers import Layer, layer_of
from quantkit.ops.table import CONVOLUTIONS, SLICES
from quantkit.passes.arithmetic import Line, line_of

_MAX_DEPTH = 8
_ACTIVATIONS = {"RELU": codes.RELU, "RELU6": codes.RELU6}
_LAYERS = (*CONVOLUTIONS, "FULLY_CONNECTED")


def _has_no_activation(op: Op) -> bool:
    return len(op.outputs) == 1 and op.output.is_float and not op.activation


@rule(*_LAYERS, "ADD", "SUB", "MUL", when=_has_no_activation)
def fuse_activation(op: Op, build: Rewrite) -> None:
    """A lone RELU or RELU6 becomes an option of the op before it."""
    reader = build.edges.only_consumer(op.output)
    if reader and reader.kind in _ACTIVATIONS:
        options = op.options | {"fusedActivationFunction": _ACTIVATIONS[reader.kind]}
        build.remove(reader)
        build.changed(outputs=reader.outputs, options=options, options_table=op.options_table or options_table(op.kind))


@rule("ADD", "SUB")
def fuse_bias(op: Op, build: Rewrite) -> None:
    """A constant added to each channel of a layer's output belongs in its bias."""
    line = line_of(op)
    if line and (line.gain == 1).all():
        _into_layers(op, line, build)


@rule("MUL")
def fuse_gain(op: Op, build: Rewrite) -> None:
    """A factor for each channel belongs in its weights, unless it gives the model's outputs their unlike sizes."""
    line = line_of(op)
    if line and leads_to_a_layer(op, build.edges):
        _into_layers(op, line, build)


def _into_layers(op: Op, line: Line, build: Rewrite) -> None:
    """It passes a crop or a join of channels on the way."""
    channels = op.output.free_dimensions[-1:]
    if not channels or any(values.size > 1 and values.shape[-1] != values.size for values in line[1:]):
        return
    found = list(_makers(line.source, 0, build.edges))
    makers = dict(filter(None, found))
    layers = filter(None, map(layer_of, makers))
    if None in found or channels[0] < 0 or (op.kind == "MUL" and not all(_owns_weights(one, build) for one in layers)):
        return
    gain, offset = (np.broadcast_to(values.reshape(-1), channels) for values in line[1:])
    twins = {maker.output: _changed(maker.output, op.output, build) for maker in makers} | {line.source: op.output}
    for maker, start in makers.items():
        inputs = [tensor and twins.get(tensor, tensor) for tensor in maker.inputs]
        twin = replace(maker, inputs=inputs, outputs=[twins[maker.output]])
        if layer := layer_of(twin):
            own = slice(start, start + layer.channels)
            twin = _with_line(layer, gain[own], offset[own])
            twin.options = twin.options | {"fusedActivationFunction": op.activation}
        # It stands for itself alone, so that a recipe's rule for every ADD does not reach the layers.
        build.exchange(maker, twin)


def _changed(tensor: Tensor, result: Tensor, build: Rewrite) -> Tensor:
    return tensor.derive("fused", key=build.key_after(tensor, result.key), part_of=(result.key, *result.part_of))


def _makers(tensor: Tensor, start: int, edges: Edges, depth: int = 0) -> Iterator[tuple[Op, int] | None]:
    """The ops from the layers to the tensor, each with the first channel that it makes. None marks a dead end."""
    op = edges.producer.get(tensor)
    if op is None or not _has_no_activation(op) or not edges.only_consumer(tensor) or depth > _MAX_DEPTH:
        yield None
        return
    yield op, start
    if (layer := layer_of(op)) and not layer.is_lookup:
        if not op.options_table or (layer.channels,) != tensor.shape[-1:]:
            yield None
    elif op.kind in SLICES and (partial := partial_axes(op)) is not None and len(op.input(0).shape) - 1 not in partial:
        yield from _makers(op.input(0), start, edges, depth + 1)
    elif (
        op.kind == "CONCATENATION"
        and op.options.get("axis") in (-1, len(tensor.shape) - 1)
        and op.computed == op.operands
    ):
        for part in op.operands:
            yield from _makers(part, start, edges, depth + 1)
            start += part.shape[-1]
    else:
        yield None


def _owns_weights(layer: Layer, build: Rewrite) -> bool:
    """Weights that another op reads too would be stored twice."""
    return not layer.is_lookup and layer.weights.is_float and len(build.edges.consumers[layer.weights]) == 1


def _with_line(layer: Layer, gain: Array, offset: Array) -> Op:
    op = layer.op
    inputs = op.inputs[: layer.spec.bias]
    if (gain != 1).any():
        along = [-1 if axis == layer.spec.axis else 1 for axis in range(len(layer.weights.shape))]
        inputs[layer.spec.position] = _scaled_weights(layer, gain.reshape(along))
    bias = (gain * (layer.bias.values if layer.bias else 0) + offset).astype(np.float32)
    stored = op.output.derive("bias")
    stored.make_constant(bias)
    return replace(op, inputs=[*inputs, stored])


def _scaled_weights(layer: Layer, factors: Array) -> Tensor:
    values = layer.weights.values * factors.astype(np.float32)
    return layer.weights.derive("scaled", key=f"{layer.op.key}/scaled", data=values)


@rule("MUL", when=_has_no_activation)
def fuse_factor(op: Op, build: Rewrite) -> None:
    """One factor for all of a layer's input belongs in its weights."""
    line = line_of(op)
    reader = build.edges.only_consumer(op.output)
    layer = layer_of(reader) if reader else None
    if line and line.gain.size == 1 and layer and _owns_weights(layer, build):
        changed = {op.output: line.source, layer.weights: _scaled_weights(layer, line.gain.reshape(()))}
        inputs = [tensor and changed.get(tensor, tensor) for tensor in layer.op.inputs]
        build.exchange(layer.op, replace(layer.op, inputs=inputs))


@rule(*_LAYERS, "TRANSPOSE_CONV")
def flat_bias(op: Op, build: Rewrite) -> None:
    """The float kernels take a bias of any shape, and the integer ones only a vector."""
    layer = layer_of(op)
    if layer and layer.bias and len(layer.bias.shape) != 1 and layer.bias.is_float:
        build.changed(inputs=[*op.inputs[: layer.spec.bias], build.constant(layer.bias.values.reshape(-1))])
