"""The version that each op needs, from the op table and the op's types and options."""

from collections.abc import Container

from quantkit.graph.codes import PACKED_BITS
from quantkit.graph.model import UNSTAMPED, Model, Op, Tensor
from quantkit.ops.layers import WeightFormat, is_grouped, layer_of, stored_format, support_of
from quantkit.ops.recurrent import LSTM
from quantkit.ops.releases import stamp_min_runtime_version
from quantkit.ops.table import CAST_FROM_INT8, DEQUANTIZED, DYNAMIC_LSTM, FLOAT16, TABLE

_DEQUANTIZE_BY_TYPE = {"uint8": 1, "int16": 3, "float16": FLOAT16.version}


def stamp_versions(model: Model, retyped: Container[str] = ()) -> None:
    """Give new ops their versions, and the model the oldest release that runs it.

    An op of the source keeps its version, which may stand for an option that is not listed here. It is only raised,
    if its key is among the `retyped`.
    """
    for op in model.ops():
        if op.version == UNSTAMPED or op.key in retyped:
            op.version = max(op.version, _for_types(op), _for_weights(op), _for_options(op))
    stamp_min_runtime_version(model)


def _for_types(op: Op) -> int:
    if op.kind == "DEQUANTIZE":
        return _for_dequantizing(op.input(0))
    if op.kind not in TABLE or not op.outputs:
        return 1
    dtype = op.input(0).dtype if op.kind in ("ARG_MAX", "ARG_MIN") else op.output.dtype
    return TABLE[op.kind].support(dtype).version if dtype in ("int8", "int16") else 1


def _for_dequantizing(source: Tensor) -> int:
    forms = DEQUANTIZED[PACKED_BITS.get(source.dtype, 8)]
    return _DEQUANTIZE_BY_TYPE.get(source.dtype) or (forms.tensor if source.affine else forms.channel).version


def _for_weights(op: Op) -> int:
    if op.kind == LSTM and op.output.is_float and any(tensor.dtype == "int8" for tensor in op.operands):
        return DYNAMIC_LSTM.version
    layer = layer_of(op)
    if layer is None or layer.weights.quantization is None:
        return 1
    form = stored_format(layer.weights)
    if layer.weights.quantization.details:
        form = WeightFormat(PACKED_BITS.get(layer.weights.dtype, 8), "block")
    return support_of(layer, "dynamic" if op.output.is_float else op.output.dtype, form).version if form else 1


def _for_options(op: Op) -> int:
    """The features that came after an op's first version, each under the version that brought it."""
    needs: dict[int, object] = {}
    match op.kind:
        case "CONV_2D":
            needs = {6: is_grouped(op)}
        case "DEPTHWISE_CONV_2D":
            needs = {2: any(op.options.get(f"dilation{side}Factor", 1) != 1 for side in "HW")}
        case "FULLY_CONNECTED":
            needs = {2: op.options.get("weightsFormat"), 5: op.options.get("keepNumDims"), 6: len(op.inputs) == 2}
            needs[11] = op.output.dtype == "int16" and op.options.get("quantizedBiasType")
        case "TRANSPOSE_CONV":
            needs = {3: len(op.inputs) == 4, 4: op.activation}
        case "MUL":
            needs = {3: _scales_up(op)}
        case "TRANSPOSE" | "STRIDED_SLICE":
            needs = {4: len(op.input(0).shape) > 4}
        case "CAST":
            needs = {CAST_FROM_INT8: op.input(0).dtype == "int8"}
        case "QUANTIZE":
            needs = {2: op.output.dtype == "int16" or op.input(0).dtype == "int32"}
    return max((version for version, needed in needs.items() if needed), default=1)


def _scales_up(product: Op) -> bool:
    """Older MUL kernels can only scale an integer product down."""
    first, second, result = (tensor.affine for tensor in (*product.operands, product.output))
    return bool(first and second and result and first.scale * second.scale >= result.scale)
