"""The op version that a layer's options and shapes need."""

from quantkit.ops.layers import Layer


def is_grouped(layer: Layer) -> bool:
    """Whether it is a convolution whose filters each see only some input channels."""
    return layer.op.kind == "CONV_2D" and layer.data.shape[-1:] != layer.weights.shape[-1:]


def is_deep_int16_dense(layer: Layer, precision: str, granularity: str) -> bool:
    """Whether it is an int16 dense layer with a scale per channel, whose output is not a matrix."""
    form = (layer.op.kind, precision, granularity)
    return form == ("FULLY_CONNECTED", "int16", "channel") and len(layer.op.output.shape) != 2


def options_version(layer: Layer) -> int:
    """The lowest version that has the layer's options, whatever its types are."""
    op = layer.op
    dilated = any(op.options.get(f"dilation{side}Factor", 1) != 1 for side in "HW")
    needs: dict[str, dict[int, object]] = {
        "CONV_2D": {6: is_grouped(layer)},
        "DEPTHWISE_CONV_2D": {2: dilated},
        "FULLY_CONNECTED": {
            2: op.options.get("weightsFormat"),
            5: op.options.get("keepNumDims"),
            6: len(op.inputs) == 2,
        },
        "TRANSPOSE_CONV": {3: len(op.inputs) == 4, 4: op.activation},
    }
    return max((version for version, needed in needs.get(op.kind, {}).items() if needed), default=1)
