"""What converters leave in a graph does not keep it from integers."""

import numpy as np
import pytest

import quantkit
from quantkit.graph import codes
from tests.builder import Net, float_ops, join, kinds, normal, quantization, reshape, take, tracking, worst_sqnr


def lstm_in_a_loop(batch, forget_bias=0.0):
    """As Keras writes it: the first state is filled to the batch's size, and each step casts a float to float."""
    net = Net()
    x = net.dense(net.input([batch, 8]), 8)
    zeros = net("FILL", net.shape_of(x), 0.0, shape=x.shape)
    masked = net("MUL", x, net("FILL", net.shape_of(x), 1.0, shape=x.shape))

    def step(net, hidden, cell, data):
        forget = net("LOGISTIC", net.dense(data, 8, bias=np.full(8, forget_bias, "f")))
        cell = net("ADD", net("MUL", forget, cell), net("TANH", net.dense(net("ADD", hidden, data), 8)))
        halves = net("FILL", [1, 8], 0.5, shape=(1, 8))
        return [net("CAST", net("MUL", net("TANH", cell), halves)), cell, data]

    hidden, _, _ = net.loop(40 if forget_bias else 4, [zeros, zeros, masked], step)
    for tensor in (tensor for op in net.ops for tensor in op.outputs if tensor.is_float and batch < 0):
        tensor.shape_signature = (-1, *tensor.shape[1:])
    return net.build(net.dense(hidden, 4))


@pytest.mark.parametrize(("batch", "target"), [(1, "litert"), (-1, "litert"), (1, "micro")])
def test_first_states_and_idle_casts_need_no_float(batch, target):
    model, samples = lstm_in_a_loop(batch), normal(64, 8)
    content = quantization(model, samples, integer_only=True, target=target).to_bytes()
    assert not float_ops(content) and not {"FILL", "CAST"} & set(kinds(content))
    assert tracking(model, content, samples) > 25
    if target == "litert":
        assert tracking(model, content, samples.reshape(-1, 4, 8), resize=True) > 25


def test_a_cast_that_only_repeats_an_output_runs_in_integers():
    net = Net()
    x = net.dense(net.input([1, 8]), 4, name="first")
    model, samples = net.build(x, net("CAST", x, name="second")), normal(32, 8)
    assert tracking(model, quantization(model, samples, integer_only=True).to_bytes(), samples) > 35


def test_a_cell_that_grows_large_is_wide():
    model, samples = lstm_in_a_loop(1, forget_bias=5.0), normal(64, 8)
    narrow, wide = (quantization(model, samples, **how) for how in ({"integer_only": True}, {"scheme": "mixed"}))
    assert any("recurrent cell" in warning for warning in narrow.warnings)
    assert tracking(model, wide.to_bytes(), samples) > tracking(model, narrow.to_bytes(), samples) + 3


def test_a_depthwise_layer_in_pieces_is_one_layer_that_a_rule_for_a_piece_reaches():
    net = Net()
    x = net.conv(net.input([1, 6, 6, 3]), 8)
    pieces = [net.conv(take(net, x, 3, channel, channel + 1), 1, name=f"piece{channel}") for channel in range(8)]
    model, samples = net.build(net.conv(join(net, 3, *pieces), 4)), normal(32, 6, 6, 3)
    content = quantization(model, samples).to_bytes()
    assert kinds(content) == ["QUANTIZE", "CONV_2D", "DEPTHWISE_CONV_2D", "CONV_2D", "DEQUANTIZE"]
    assert tracking(model, content, samples) > 30
    assert float_ops(quantization(model, samples, keep_float="piece3").to_bytes()) == ["DEPTHWISE_CONV_2D"]


def test_products_of_activations_written_as_dense_layers_run_in_integers():
    net = Net()
    x = net.input([1, 6, 8])
    keys = reshape(net, net.dense(x, 8), 6, 8)
    model = net.build(net("FULLY_CONNECTED", net.dense(x, 8), keys, None, shape=(6, 6)))
    samples = normal(32, 6, 8)
    assert tracking(model, quantization(model, samples, integer_only=True).to_bytes(), samples) > 28


def test_a_bias_of_several_axes_is_quantized():
    net = Net()
    model, samples = net.build(net.conv(net.input([1, 4, 4, 3]), 8, bias=net.normal(1, 1, 1, 8))), normal(32, 4, 4, 3)
    assert tracking(model, quantization(model, samples).to_bytes(), samples) > 35


def through_a_split(net, x, gains):
    halves = [net.tensor((*x.shape[:3], 4)) for _ in range(2)]
    net.op("SPLIT", [3, x], halves, numSplits=2)
    layers = (
        net.conv(half, weights=net.normal(4, 1, 1, 4) / own)
        for half, own in zip(halves, gains.reshape(2, 4), strict=True)
    )
    return net("ADD", *layers)


def through_groups(net, x, gains):
    return net.conv(x, weights=net.normal(4, 1, 1, 4) / gains.reshape(2, 4).repeat(2, 0)[:, None, None])


@pytest.mark.parametrize("rest", [through_a_split, through_groups])
def test_uneven_channels_are_equalized(rest):
    net = Net()
    gains = np.tile(np.geomspace(0.02, 2, 4, dtype="f"), 2)
    weights = net.normal(8, 3, 3, 3) * gains[:, None, None, None]
    x = net.conv(net.input([1, 6, 6, 3]), weights=weights, bias=0 * gains, activation=codes.RELU)
    model, samples = net.build(rest(net, x, gains)), normal(64, 6, 6, 3)
    plain, result = (
        quantkit.quantize(model, samples, effort=effort, rescue=False, jobs=1) for effort in ("fast", "balanced")
    )
    assert worst_sqnr(model, result.to_bytes(), samples) > max(30, worst_sqnr(model, plain.to_bytes(), samples) + 12)
