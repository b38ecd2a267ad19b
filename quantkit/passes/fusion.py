"""Merges an op into its producer, so that the value between them is never rounded."""

from collections.abc import Callable

import numpy as np

from quantkit.graph import codes
from quantkit.graph.model import Edges, Op, Subgraph
from quantkit.ops.layers import layer_of
from quantkit.passes.settings import Settings

_ACTIVATIONS = {"RELU": codes.RELU, "RELU6": codes.RELU6}
_TAKES_ACTIVATION = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD", "SUB", "MUL")


def _fuse(subgraph: Subgraph, absorb: Callable[[Op, Op], bool]) -> None:
    edges, absorbed = Edges(subgraph), set()
    for op in subgraph.ops:
        while op not in absorbed and len(op.outputs) == 1 and op.output.is_float and not op.activation:
            reader = edges.only_consumer(op.output)
            if reader is None or not absorb(op, reader):
                break
            op.formerly, op.outputs = op.identities, reader.outputs
            absorbed.add(reader)
    subgraph.ops = [op for op in subgraph.ops if op not in absorbed]


def fuse_activations(subgraph: Subgraph, settings: Settings) -> None:
    def absorb(op: Op, reader: Op) -> bool:
        if op.kind not in _TAKES_ACTIVATION or reader.kind not in _ACTIVATIONS:
            return False
        op.options["fusedActivationFunction"] = _ACTIVATIONS[reader.kind]
        op.formerly += reader.identities
        op.options_table = op.options_table or f"{op.kind.title().replace('_', '')}Options"
        return True

    if settings.fuses_activations:
        _fuse(subgraph, absorb)


def fuse_biases(subgraph: Subgraph, settings: Settings) -> None:
    """A constant added to each channel of a layer's output belongs in its bias."""

    def absorb(op: Op, reader: Op) -> bool:
        layer = layer_of(op)
        if layer is None or layer.spec.bias is None or op.kind not in _TAKES_ACTIVATION or reader.kind != "ADD":
            return False
        addend = next((tensor for tensor in reader.operands if tensor.data is not None), None)
        if addend is None or reader.output.shape != op.output.shape or not op.options_table:
            return False
        if (addend.size != 1 and (addend.size, addend.shape[-1]) != (layer.channels,) * 2) or not np.isfinite(
            addend.values
        ).all():
            return False
        total = (
            np.zeros(layer.channels, np.float32) + addend.values.reshape(-1) + (layer.bias.values if layer.bias else 0)
        )
        bias = reader.output.derive("bias", data=total, shape=total.shape, shape_signature=None)
        op.inputs = [*op.inputs[: layer.spec.bias], bias]
        op.options["fusedActivationFunction"] = reader.activation
        return True

    _fuse(subgraph, absorb)
