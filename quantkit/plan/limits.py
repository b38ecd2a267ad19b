"""The finest output scale that an op's kernels accept."""

from collections.abc import Sequence

from quantkit.kernels.symmetric import levels
from quantkit.ops.layers import Layer
from quantkit.ops.table import MAX_MULTIPLIER, TABLE
from quantkit.plan.nodes import Node

# The algorithms may enlarge a layer's weights after its scales are chosen, so the limit is kept this much further off.
_HEADROOM = 2.0


def least_output_scale(node: Node, input_scales: Sequence[float], dtype: str) -> float:
    """It is 0 if the kernels accept any."""
    if node.layer:
        return _HEADROOM * input_scales[0] * _largest_weight_scale(node.layer) / MAX_MULTIPLIER
    rule = TABLE[node.op.kind].least_output_scale
    return rule(input_scales, dtype) if rule else 0.0


def _largest_weight_scale(layer: Layer) -> float:
    """The bits are not known here, so it assumes 4."""
    if layer.weights.quantization:
        return float(layer.weights.quantization.scales.max())
    return layer.peak / levels(4)[1]
