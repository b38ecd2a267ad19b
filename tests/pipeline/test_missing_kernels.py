"""Ops that compute in float still store their weights narrow."""

import numpy as np
import pytest

from quantkit.graph import codes
from tests.builder import Net, normal, quantization, tracking

_STRIDES = {"padding": codes.SAME, "strideD": 1, "strideH": 1, "strideW": 1}
# Output channels of very different size, which only a scale for each can serve.
_GAINS = np.geomspace(0.01, 1, 24).astype(np.float32)


def volume(net, x):
    weights = net.normal(3, 3, 3, 8, 24) * _GAINS
    result = net("CUSTOM", x, weights, None, shape=[1, 3, 4, 4, 24])
    net.ops[-1].kind, net.ops[-1].options_table, net.ops[-1].options = "CONV_3D", "Conv3DOptions", _STRIDES
    return result


def upsampled_volume(net, x):
    weights = net.normal(3, 3, 3, 24, 8) * _GAINS[:, None]
    result = net("CUSTOM", [1, 3, 4, 4, 24], weights, x, None, shape=[1, 3, 4, 4, 24])
    net.ops[-1].kind, net.ops[-1].options_table, net.ops[-1].options = "CONV_3D_TRANSPOSE", "Conv3DOptions", _STRIDES
    return result


@pytest.mark.parametrize("layer", [volume, upsampled_volume])
def test_a_3d_convolution(layer):
    net = Net()
    model = net.build(net("MUL", layer(net, net.input([1, 3, 4, 4, 8])), 1 / _GAINS))
    samples = normal(4, 3, 4, 4, 8)
    result = quantization(model, samples)
    assert (result.ops[0].precision, result.ops[0].reason) == ("weight-only", "it has no integer kernel")
    assert result.size_bytes < len(model) / 3
    assert tracking(model, result.to_bytes(), samples) > 35


def test_a_fused_rnn():
    net = Net()
    weights = net.normal(64, 32, scale=0.15), net.normal(64, 64, scale=0.05), net.normal(64, scale=0.1)
    result = net("UNIDIRECTIONAL_SEQUENCE_RNN", net.input([1, 5, 32]), *weights, net.state(1, 64), shape=[1, 5, 64])
    net.ops[-1].options_table, net.ops[-1].options = "SequenceRNNOptions", {"fusedActivationFunction": codes.TANH}
    model, samples = net.build(result), normal(4, 5, 32)
    content = quantization(model, samples).to_bytes()
    assert len(content) < len(model) / 2
    assert tracking(model, content, samples) > 35
