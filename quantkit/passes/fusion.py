"""Merges an op into its producer, so that the value between them is never rounded."""

from collections.abc import Callable

import numpy as np

from quantkit.graph import codes
from quantkit.graph.build import options_table
from quantkit.graph.model import Edges, Op, Subgraph
from quantkit.ops.layers import layer_of
from quantkit.passes.settings import Settings

_ACTIVATIONS = {"RELU": codes.RELU, "RELU6": codes.RELU6}
_TAKES_ACTIVATION = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD", "SUB", "MUL")


def fuse_activations(subgraph: Subgraph, settings: Settings) -> None:
    """A lone RELU or RELU6 becomes an option of the op before it."""
    if settings.fuses_activations:
        _fuse(subgraph, _absorb_activation)


def fuse_biases(subgraph: Subgraph, settings: Settings) -> None:
    """A constant added to each channel of a layer's output belongs in its bias."""
    _fuse(subgraph, _absorb_bias)


def _fuse(subgraph: Subgraph, absorb: Callable[[Op, Op], bool]) -> None:
    """`absorb(op, reader)` makes the op do its only reader's work too, and says whether it could."""
    edges = Edges(subgraph)
    absorbed = set()
    for op in subgraph.ops:
        while op not in absorbed and len(op.outputs) == 1 and op.output.is_float and not op.activation:
            reader = edges.only_consumer(op.output)
            if reader is None or not absorb(op, reader):
                break
            op.formerly = op.identities  # An op is named after its output, which is about to change.
            op.outputs = reader.outputs
            absorbed.add(reader)
    subgraph.ops = [op for op in subgraph.ops if op not in absorbed]


def _absorb_activation(op: Op, reader: Op) -> bool:
    if op.kind not in _TAKES_ACTIVATION or reader.kind not in _ACTIVATIONS:
        return False
    op.options["fusedActivationFunction"] = _ACTIVATIONS[reader.kind]
    op.options_table = op.options_table or options_table(op.kind)
    op.formerly += reader.identities
    return True


def _absorb_bias(op: Op, reader: Op) -> bool:
    layer = layer_of(op)
    if layer is None or layer.spec.bias is None or op.kind not in _TAKES_ACTIVATION or reader.kind != "ADD":
        return False
    addend = next((tensor for tensor in reader.operands if tensor.data is not None), None)
    if addend is None or reader.output.shape != op.output.shape or not op.options_table:
        return False
    is_per_channel = addend.size == 1 or addend.size == addend.shape[-1] == layer.channels
    if not is_per_channel or not np.isfinite(addend.values).all():
        return False
    total = np.zeros(layer.channels, np.float32) + addend.values.reshape(-1)
    if layer.bias:
        total = total + layer.bias.values
    bias = reader.output.derive("bias", data=total, shape=total.shape, shape_signature=None)
    op.inputs = [*op.inputs[: layer.spec.bias], bias]
    op.options["fusedActivationFunction"] = reader.activation
    return True
