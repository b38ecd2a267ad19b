"""XNNPACK takes dense layers with 4-bit weights, but no such convolution. A 1 by 1 convolution is a dense layer."""

from dataclasses import replace

from quantkit.errors import listed
from quantkit.graph.build import options_table
from quantkit.graph.codes import PACKED_BITS
from quantkit.graph.model import Model, Tensor
from quantkit.ops.forms import WeightFormat, stored_format, support_of
from quantkit.ops.layers import Layer, layer_of
from quantkit.ops.versions import is_grouped, options_version


def make_pointwise_dense(model: Model) -> list[str]:
    """Changes the quantized model in place. Returns a warning about the convolutions that stay slow."""
    matrices: dict[Tensor, Tensor] = {}
    slow = []
    for op in model.ops():
        layer = layer_of(op) if op.kind in ("CONV_2D", "DEPTHWISE_CONV_2D") else None
        # XNNPACK takes no int16 op, whatever its weights are.
        if layer is None or layer.weights.dtype not in PACKED_BITS or layer.data.dtype == "int16":
            continue
        if _is_pointwise(layer) and (form := stored_format(layer.weights)):
            shape = (layer.channels, layer.width)
            _make_dense(layer, matrices.setdefault(layer.weights, replace(layer.weights, shape=shape)), form)
        else:
            slow.append(op.name)
    if not slow:
        return []
    return [
        f"XNNPACK takes no 4-bit convolution larger than 1 by 1, so the slower builtin kernels run {len(slow)}: "
        f"{listed(slow, 3)}. For speed, give them weight_bits = 8 in a recipe."
    ]


def _is_pointwise(layer: Layer) -> bool:
    options = layer.op.options
    window = (*layer.weights.shape[1:3], options["strideH"], options["strideW"])
    return layer.op.kind == "CONV_2D" and window == (1, 1, 1, 1) and not is_grouped(layer)


def _make_dense(layer: Layer, matrix: Tensor, form: WeightFormat) -> None:
    op = layer.op
    is_dynamic = layer.data.is_float
    op.options = {"fusedActivationFunction": op.activation, "keepNumDims": True, "asymmetricQuantizeInputs": is_dynamic}
    op.kind = "FULLY_CONNECTED"
    op.options_table = options_table(op.kind)
    op.inputs[layer.spec.position] = matrix
    dense = layer_of(op)
    assert dense is not None
    op.version = max(options_version(dense), support_of(dense, "dynamic" if is_dynamic else "int8", form).version)
