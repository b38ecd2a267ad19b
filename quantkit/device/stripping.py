"""Drops what a file holds for people and tools, and TFLite Micro never reads."""

from quantkit.graph.model import Model
from quantkit.ops.layers import layer_of


def strip_names(model: Model) -> None:
    """The inputs, the outputs and the signature keep their names, by which applications and `compare` know them."""
    ports = {tensor for subgraph in model.entry_subgraphs() for tensor in (*subgraph.inputs, *subgraph.outputs)}
    model.writes_names = False
    model.description = ""
    model.metadata = []
    model.attachments = []
    for subgraph in model.subgraphs:
        subgraph.name = ""
        subgraph.other_fields = {}
        for op in subgraph.ops:
            op.other_fields = {name: value for name, value in op.other_fields.items() if name != "debugMetadataIndex"}
        for tensor in set(subgraph.tensors()) - ports:
            tensor.shape_signature = None
            if tensor.shape:  # A scalar needs the field, to tell it from a tensor of unknown rank.
                tensor.other_fields = {name: value for name, value in tensor.other_fields.items() if name != "hasRank"}


def strip_bias_scales(model: Model) -> None:
    """A convolution's kernel works its bias's scales out from those of its input and its weights."""
    for op in model.ops():
        if op.kind in ("CONV_2D", "DEPTHWISE_CONV_2D") and (layer := layer_of(op)) and layer.bias:
            layer.bias.quantization = None
