"""Merges an op into its producer, so that the value between them is never rounded."""

from dataclasses import replace

import numpy as np

from quantkit.graph import codes
from quantkit.graph.build import options_table
from quantkit.graph.model import Op
from quantkit.graph.rewriting import Rewrite, rule
from quantkit.ops.layers import layer_of
from quantkit.ops.table import CONVOLUTIONS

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


@rule(*_LAYERS, when=_has_no_activation)
def fuse_bias(op: Op, build: Rewrite) -> None:
    """A constant added to each channel of a layer's output belongs in its bias."""
    layer = layer_of(op)
    reader = build.edges.only_consumer(op.output)
    if layer is None or reader is None or reader.kind != "ADD":
        return
    addend = next((tensor for tensor in reader.operands if tensor.data is not None), None)
    if addend is None or reader.output.shape != op.output.shape or not op.options_table:
        return
    is_per_channel = addend.size == 1 or addend.size == addend.shape[-1] == layer.channels
    if not is_per_channel or not np.isfinite(addend.values).all():
        return
    total = np.zeros(layer.channels, np.float32) + addend.values.reshape(-1)
    if layer.bias:
        total = total + layer.bias.values
    bias = reader.output.derive("bias", data=total, shape=total.shape, shape_signature=None)
    options = op.options | {"fusedActivationFunction": reader.activation}
    fused = replace(op, inputs=[*op.inputs[: layer.spec.bias], bias], outputs=reader.outputs, options=options)
    build.remove(reader)
    build.add(fused, standing_for=op)  # A recipe's rule for every ADD must not reach the layers.
