import numpy as np
import pytest

from quantkit.algorithms.fitting.rows import (
    Picked,
    group_count,
    input_channels,
    input_pixels,
    input_rows,
    output_pixels,
    output_rows,
    to_grouped,
)
from quantkit.kernels.patches import patches
from quantkit.kernels.symmetric import as_rows
from quantkit.ops.layers import layer_of
from tests.builder import Net, call, interpreter, normal


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("form", ["plain", "grouped", "depthwise", "transposed"])
def test_rows_times_weights_give_what_the_runtime_gives(form, seed):
    net = Net(seed=seed)
    height, width, stride_h, stride_w = net.random.integers(1, 4, 4).tolist()
    options = {"padding": seed % 2, "strideH": stride_h, "strideW": stride_w}
    x = net.input([2, 9, 8, 4])
    if form == "transposed":
        extra = (max(height - stride_h, 0), max(width - stride_w, 0)) if seed % 2 else (0, 0)
        shape = [2, 9 * stride_h + extra[0], 8 * stride_w + extra[1], 6]
        y = net("TRANSPOSE_CONV", shape, net.normal(6, height, width, 4), x, **options)
    elif form == "depthwise":
        y = net("DEPTHWISE_CONV_2D", x, net.normal(1, height, width, 8), np.zeros(8, "f"), depthMultiplier=2, **options)
    else:
        weights = net.normal(6, height, width, 2 if form == "grouped" else 4)
        y = net("CONV_2D", x, weights, np.zeros(6, "f"), dilationHFactor=1 + seed % 3, **options)
    value, layer = normal(2, 9, 8, 4), layer_of(net.ops[-1])
    (output,) = call(interpreter(net.build(y), xnnpack=False), value)
    every = np.arange(output.size // layer.channels)
    picks = [Picked(value.shape, output.shape, positions) for positions in (every, every[1::3])]
    inputs = input_rows(layer, patches([value, -value], input_pixels(layer, picks), input_channels(layer)))
    weights = to_grouped(as_rows(layer.weights.values, layer.spec.axis), group_count(layer))
    outputs = output_rows(layer, patches([output, -output], output_pixels(picks), layer.channels))
    assert np.allclose(inputs @ weights, outputs, atol=1e-4)
