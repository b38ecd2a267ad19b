"""Chooses how each layer's weights are stored."""

from collections.abc import Mapping

import numpy as np

from quantkit.graph.model import Edges, Op, Tensor
from quantkit.ops import recurrent
from quantkit.ops.layers import Granularity, Layer, WeightFormat, layer_of, stored_format
from quantkit.ops.table import DEQUANTIZED, DYNAMIC_LSTM, FLOAT16, MIN_BLOCKWISE_SHAPE, SPLIT_BYTES
from quantkit.plan.nodes import Network, Node
from quantkit.plan.plan import Choice
from quantkit.plan.reasons import Cause, Reason, because
from quantkit.plan.requests import OpRequest
from quantkit.targets.target import Target

BIAS_TYPES = {"int8": "int32", "int16": "int64"}
# Below this share of all weights, narrowing a first or depthwise layer saves too little for the harm it does.
_SMALL_SHARE = 0.1
# Layers that only get slower keep 8 bits if they hold less than this share. A larger one is what fewer bits are for.
_SLOW_SHARE = 0.2
# A DEQUANTIZE, its tensor and its scales take a few hundred bytes, which a smaller constant would not repay.
_MIN_CONSTANT_WORTH_A_CAST = 1024
_FLOAT16_LIMIT = np.finfo(np.float16).max
# A constant with larger values is a mask, and one scale would round all its other values to zero.
_INTEGER_LIMIT = 1e4


def delicate_layers(network: Network, requests: Mapping[Op, OpRequest]) -> dict[Op, Cause]:
    """The layers that keep 8 bits when fewer are asked for."""
    layers = [node.layer for node in network.nodes if node.layer]
    total = sum(layer.weights.size for layer in layers)
    # Embeddings and caches are no raw inputs.
    before_any_layer = network.inputs - network.buffers.keys()
    for node in network.nodes:
        if not node.layer and node.activations and before_any_layer.issuperset(node.activations):
            before_any_layer.update(node.writes)
    causes = {}
    for layer in layers:
        if layer.is_lookup or layer.weights.size >= _SMALL_SHARE * total:
            continue
        if layer.op.kind == "DEPTHWISE_CONV_2D":
            causes[layer.op] = because(Reason.DEPTHWISE_LAYER)
        elif layer.data in before_any_layer:
            causes[layer.op] = because(Reason.FIRST_LAYER)
        elif network.buffers and _feeds_only_layers(layer.op.output, network.edges):
            causes[layer.op] = because(Reason.CHANGE_OF_BASIS)
    asked = ((layer, requests[layer.op]) for layer in layers if layer.op not in causes)
    slow = [layer for layer, request in asked if request.target.slow_when_narrow(layer, request.precision)]
    if sum(layer.weights.size for layer in slow) < _SLOW_SHARE * total:
        causes |= {layer.op: because(Reason.SLOWER_WHEN_NARROW) for layer in slow}
    return causes


def _feeds_only_layers(tensor: Tensor, edges: Edges) -> bool:
    """As the small layers of a decoder that was rotated before do."""
    readers = edges.consumers[tensor]
    is_read = bool(readers) and tensor not in edges.outputs
    return is_read and all(
        _feeds_only_layers(op.output, edges) if op.kind == "RESHAPE" else layer_of(op) for op in readers
    )


def layer_choice(layer: Layer, precision: str, request: OpRequest, delicate: Cause | None = None) -> Choice | None:
    """The form nearest to the request that the target runs correctly at this precision, if there is any."""
    if not layer.weights.is_float:
        return Choice(precision, stored_format(layer.weights))
    widths = sorted(
        bits for bits in {request.weight_bits, *request.target.table_bits, 4, 8} if bits >= request.weight_bits
    )
    cause = None
    if delicate and request.weight_bits < 8 and "weight_bits" not in request.by_rule:
        widths = [8]
        cause = delicate
    for form in _forms_in_order(widths, request):
        refusal = form_refusal(layer, precision, form, request.target)
        if refusal is None:
            return Choice(precision, form, cause)
        cause = cause or refusal
    return None


def _forms_in_order(widths: list[int], request: OpRequest) -> list[WeightFormat]:
    """Every granularity is tried before a wider type, since bits decide the file's size."""
    granularities: list[Granularity] = ["tensor", "channel"] if request.per_tensor else ["channel", "tensor"]
    forms = []
    for bits in widths:
        if request.block_size:
            forms.append(request.target.weight_form(bits, "block", request.block_size))
        forms += [request.target.weight_form(bits, granularity) for granularity in granularities]
    return forms


def form_refusal(layer: Layer, precision: str, wanted: WeightFormat, target: Target) -> Cause | None:
    """Why the layer cannot have its weights in this form; None if it can."""
    if refusal := target.weights_refusal(layer, precision, wanted):
        return because(Reason.TARGET_REFUSES_WEIGHTS, refusal=refusal)
    if wanted.granularity == "block":
        if layer.width % wanted.block_size or wanted.block_size % 2:
            return because(Reason.UNEVEN_BLOCKS, width=layer.width, block_size=wanted.block_size)
        outputs, inputs = MIN_BLOCKWISE_SHAPE
        if not layer.is_lookup and (layer.channels < outputs or layer.width < inputs):
            return because(Reason.TOO_SMALL_FOR_BLOCKS, outputs=outputs, inputs=inputs)
    needs_whole_bytes = layer.is_lookup or target.runtime not in SPLIT_BYTES.runtimes
    if precision == "dynamic" and needs_whole_bytes and layer.width * wanted.bits % 8:
        return because(Reason.SPLIT_BYTES, width=layer.width, bits=wanted.bits)
    return None


def has_narrow_table(node: Node, request: OpRequest) -> bool:
    """Whether it is a lookup that was asked for fewer bits, and could have them if its output were float."""
    if node.layer is None or not node.layer.is_lookup:
        return False
    choice = layer_choice(node.layer, "dynamic", request)
    return bool(choice and choice.weights and choice.weights.bits < 8)


def large_constants(op: Op, layer: Layer | None, precision: str) -> list[int]:
    """The positions of the inputs that weight-only and float16 store narrow, behind a DEQUANTIZE."""
    limit = np.float32(_FLOAT16_LIMIT if precision == "float16" else _INTEGER_LIMIT)

    def is_worth_narrowing(position: int, tensor: Tensor) -> bool:
        if layer and position == layer.spec.position:
            return True
        return len(tensor.shape) > 1 and (tensor.size >= _MIN_CONSTANT_WORTH_A_CAST or op.kind in recurrent.FUSED)

    return [
        position
        for position, tensor in op.float_inputs()
        if tensor.data is not None and is_worth_narrowing(position, tensor)
        if max(-tensor.data.min(), tensor.data.max()) <= limit
    ]


def float_compute_choice(node: Node, request: OpRequest, precision: str, delicate: Cause | None) -> Choice:
    """For an op that computes in float: as narrow a store for its constants as the request allows."""
    op = node.op
    layer = node.layer
    target = request.target
    if layer and not layer.weights.is_float:
        stored = "dynamic" if layer.weights is op.input(layer.spec.position) else "weight-only"
        return Choice(stored, cause=because(Reason.CAME_QUANTIZED))
    if layer and precision != "float16" and (choice := _float_layer_choice(layer, request, precision, delicate)):
        return choice
    if not large_constants(op, layer, precision):
        return Choice("float", cause=because(Reason.BEYOND_FLOAT16) if layer else None)
    is_dynamic_lstm = op.kind == recurrent.LSTM and precision == "dynamic" and target.runs(op.kind, DYNAMIC_LSTM)
    if is_dynamic_lstm and recurrent.has_float_constants(op):
        return Choice("dynamic", WeightFormat(8, "tensor"))
    if precision == "float16":
        if target.runs("DEQUANTIZE", FLOAT16):
            return Choice("float16")
        return Choice("float", cause=because(Reason.NO_FLOAT16, runtime=target.runtime))
    by_channel = target.runs("DEQUANTIZE", DEQUANTIZED[8].channel) and not request.per_tensor
    return Choice("weight-only", WeightFormat(8, "channel" if by_channel else "tensor"))


def _float_layer_choice(layer: Layer, request: OpRequest, precision: str, delicate: Cause | None) -> Choice | None:
    # A dynamic lookup expands only the rows that it needs and rounds nothing more, so weight-only uses it too.
    if precision != "dynamic" and not layer.is_lookup:
        return layer_choice(layer, "weight-only", request, delicate)
    if choice := layer_choice(layer, "dynamic", request, delicate):
        return choice
    if choice := layer_choice(layer, "weight-only", request, delicate):
        cause = because(Reason.NO_DYNAMIC_KERNEL, runtime=request.target.runtime)
        return Choice("weight-only", choice.weights, cause)
    return None
