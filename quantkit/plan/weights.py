"""Chooses how each layer's weights are stored."""

from collections.abc import Mapping

import numpy as np

from quantkit.graph.model import Op, Tensor
from quantkit.kernels.affine import Range, covering
from quantkit.kernels.weights import least_scales
from quantkit.ops import recurrent
from quantkit.ops.forms import Granularity, WeightFormat, stored_format, support_of
from quantkit.ops.layers import Layer
from quantkit.ops.table import DEQUANTIZED, DYNAMIC_LSTM, FLOAT16, LEAST_BLOCKWISE_SHAPE, SPLIT_BYTES
from quantkit.plan.nodes import Network, Node
from quantkit.plan.plan import Choice
from quantkit.plan.requests import Request
from quantkit.targets.catalog import TARGETS

BIAS_TYPES = {"int8": "int32", "int16": "int64"}
# Below this share of all weights, narrowing a first or depthwise layer saves too little for the harm it does.
_SMALL_SHARE = 0.1
_LEAST_CONSTANT_WORTH_A_CAST = 1024
_FLOAT16_LIMIT = 65504


def stored_weights_obstacle(node: Node, dtype: str, runtime: str, ranges: Mapping[str, Range] | None) -> str:
    layer = node.layer
    if layer is None or layer.weights.is_float:
        return ""
    stored, table = stored_format(layer.weights), layer.weights.quantization
    if layer.is_lookup or not stored or not table or runtime not in support_of(layer, dtype, stored).runtimes:
        return f"its weights are already quantized, in a form that the {dtype} kernel does not take"
    if ranges and layer.bias:
        scales = (covering(ranges[tensor.key], dtype).scale for tensor in (layer.data, layer.op.output))
        if (least_scales(layer.bias.values, BIAS_TYPES[dtype], *scales)[:, 0] > table.scales).any():
            return "its weights are already quantized, at scales that its bias would overflow"
    return ""


def delicate_layers(network: Network) -> dict[Op, str]:
    """The layers that keep 8 bits when fewer are asked for."""
    layers = [node.layer for node in network.nodes if node.layer]
    total = sum(layer.weights.size for layer in layers)
    raw = set(network.inputs)
    for node in network.nodes:
        if not node.layer and node.activations and raw.issuperset(node.activations):
            raw.update(node.writes)
    reasons = {}
    for layer in layers:
        if layer.weights.size < _SMALL_SHARE * total and not layer.is_lookup:
            if layer.op.kind == "DEPTHWISE_CONV_2D":
                reasons[layer.op] = "fewer bits would ruin a depthwise layer for little saving"
            elif layer.data in raw:
                reasons[layer.op] = "fewer bits would ruin the first layer for little saving"
    return reasons


def layer_choice(layer: Layer, precision: str, request: Request, delicate: str = "") -> Choice | None:
    """The nearest to the request that the target runs correctly at this precision."""
    if not layer.weights.is_float:
        return Choice(precision, stored_format(layer.weights))
    widths = [bits for bits in (2, 4, 8) if bits >= request.weight_bits]
    reason = ""
    if delicate and request.weight_bits < 8 and "weight_bits" not in request.by_rule:
        widths, reason = [8], delicate
    order: list[Granularity] = ["tensor", "channel"] if request.per_tensor else ["channel", "tensor"]
    if request.block_size:
        order.insert(0, "block")
    for bits in widths:
        for granularity in order:
            form = WeightFormat(bits, granularity, (request.block_size or 0) if granularity == "block" else 0)
            if not (refusal := form_refusal(layer, precision, form, request.target)):
                return Choice(precision, form, reason)
            reason = reason or refusal
    return None


def form_refusal(layer: Layer, precision: str, wanted: WeightFormat, target: str) -> str:
    """Why the layer cannot have its weights in this form; empty if it can."""
    runtime = TARGETS[target].runtime
    if wanted.bits not in TARGETS[target].weight_bits:
        return f"the compiler for {target} does not take {wanted.bits}-bit weights"
    if runtime not in support_of(layer, precision, wanted).runtimes:
        weights = f"{wanted.bits}-bit weights with a scale per {wanted.granularity}"
        return f"{runtime} has no correct {precision} kernel for {weights}"
    if wanted.granularity == "block" and (layer.width % wanted.block_size or wanted.block_size % 2):
        return f"its rows of {layer.width} weights do not divide into even blocks of {wanted.block_size}"
    outputs, inputs = LEAST_BLOCKWISE_SHAPE
    if wanted.granularity == "block" and not layer.is_lookup and (layer.channels < outputs or layer.width < inputs):
        return f"blocks need at least {outputs} outputs and {inputs} inputs"
    needs_whole_bytes = layer.is_lookup or runtime not in SPLIT_BYTES.runtimes
    if precision == "dynamic" and needs_whole_bytes and layer.width * wanted.bits % 8:
        return f"its rows of {layer.width} weights do not fill whole bytes at {wanted.bits} bits"
    return ""


def has_narrow_table(node: Node, request: Request) -> bool:
    """Whether it is a lookup that was asked for fewer bits, and could have them if its output were float."""
    layer = node.layer
    choice = layer_choice(layer, "dynamic", request) if layer and layer.is_lookup else None
    return bool(choice and choice.weights and choice.weights.bits < 8)


def large_constants(op: Op, layer: Layer | None, precision: str) -> list[int]:
    """The inputs that weight-only and float16 store narrow behind a DEQUANTIZE."""
    limit = _FLOAT16_LIMIT if precision == "float16" else 1e4
    weights = layer.spec.position if layer else None

    def worth_it(position: int, tensor: Tensor) -> bool:
        is_table = len(tensor.shape) > 1 and (tensor.size >= _LEAST_CONSTANT_WORTH_A_CAST or op.kind in recurrent.FUSED)
        return tensor.data is not None and (position == weights or is_table)

    return [
        position
        for position, tensor in op.float_inputs()
        if worth_it(position, tensor) and max(-tensor.values.min(), tensor.values.max()) <= np.float32(limit)
    ]


def float_compute_choice(node: Node, request: Request, precision: str, runtime: str, delicate: str) -> Choice:
    """For an op that computes in float: as narrow a store for its constants as the request allows."""
    op, layer = node.op, node.layer
    if layer and not layer.weights.is_float:
        return Choice("dynamic" if layer.weights is op.input(layer.spec.position) else "weight-only")
    if layer and precision != "float16":
        # A lookup that expands only the rows it needs is exact, so weight-only uses it too.
        tried = ["dynamic", "weight-only"] if precision == "dynamic" or layer.is_lookup else ["weight-only"]
        for option in tried:
            if choice := layer_choice(layer, option, request, delicate):
                fell_back = f"{runtime} has no correct dynamic kernel for it" if option != tried[0] else ""
                return Choice(option, choice.weights, fell_back or choice.reason)
    is_dynamic_lstm = op.kind == recurrent.LSTM and precision == "dynamic" and runtime in DYNAMIC_LSTM.runtimes
    if is_dynamic_lstm and recurrent.has_float_constants(op) and large_constants(op, None, precision):
        return Choice("dynamic", WeightFormat(8, "tensor"))
    if not large_constants(op, layer, precision):
        return Choice("float", reason="its weights exceed the range of float16" if layer else "")
    if precision == "float16":
        return (
            Choice(precision)
            if runtime in FLOAT16.runtimes
            else Choice("float", reason=f"{runtime} cannot read float16")
        )
    by_channel = runtime in DEQUANTIZED[8].channel.runtimes and not request.per_tensor
    return Choice("weight-only", WeightFormat(8, "channel" if by_channel else "tensor"))
