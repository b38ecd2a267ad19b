from unittest import mock

import numpy as np
import pytest

import quantkit
from quantkit.algorithms.equalization.algorithm import equalize, requests_for
from quantkit.api import running
from quantkit.calibration.collect import collect
from quantkit.data import splits
from quantkit.formats.exporter import model_bytes
from quantkit.formats.source import open_source
from quantkit.graph import codes
from tests import stages
from tests.builder import Net, float_ops, normal, worst_sqnr

GAINS = np.geomspace(0.01, 10, 8).astype(np.float32)
POOL = {"padding": codes.SAME, "strideH": 1, "strideW": 1, "filterHeight": 2, "filterWidth": 2}


def uneven(net, x, activation=codes.RELU, gains=GAINS):
    weights = net.normal(8, 3, 3, x.shape[-1], scale=0.2) * gains[:, None, None, None]
    return net.conv(x, weights=weights, bias=net.normal(8, scale=0.2) * gains, activation=activation)


def evened(net, x, gains=GAINS):
    return net.depthwise(x, weights=net.normal(1, 3, 3, len(gains), scale=0.3) / gains)


def gated(net, x):
    pooled = net("MEAN", x, [1, 2], shape=(1, 1, 1, 8), keepDims=True)
    return net("MUL", x, net("LOGISTIC", net.conv(pooled, 8, 1)))


def padded_sum(net, x):
    wider = net("PAD", x, [[0, 0], [0, 0], [0, 0], [8, 0]], shape=(1, 8, 8, 16))
    both = net("CONCATENATION", uneven(net, net.inputs[0]), x, shape=(1, 8, 8, 16), axis=3)
    return evened(net, net("ADD", wider, both), np.tile(GAINS, 2))


def offset_stream(net, x):
    first, second = (net.conv(net.inputs[0], 8, bias=np.linspace(-60, 60, 8, dtype=np.float32)) for _ in range(2))
    weights = net.normal(8, 1, 1, 8)
    return net.conv(
        net("ADD", first, second),
        weights=weights,
        bias=-2 * weights[:, 0, 0] @ np.linspace(-60, 60, 8, dtype=np.float32),
    )


BETWEEN = {
    "depthwise": evened,
    "pool": lambda net, x: evened(net, net("MAX_POOL_2D", x, **POOL)),
    "residual": lambda net, x: evened(
        net, net("ADD", x, uneven(net, net.inputs[0], 0), fusedActivationFunction=codes.RELU)
    ),
    "gate": lambda net, x: evened(net, gated(net, x)),
    "batch norm": lambda net, x: evened(net, net("ADD", net("MUL", x, 1 + net.normal(8, scale=0.1)), GAINS)),
    "channel padding": padded_sum,
    "hard swish": lambda net, x: evened(net, net("HARD_SWISH", uneven(net, net.inputs[0], 0))),
    "dense": lambda net, x: net.conv(x, weights=net.normal(4, 1, 1, 8) / GAINS),
    "offsets": offset_stream,
}


def model_with(name):
    net = Net()
    x = net.input([1, 8, 8, 3])
    output = BETWEEN[name](net, None if name in ("offsets", "hard swish") else uneven(net, x))
    return net.build(output)


def equalized(model, samples):
    with running(source := open_source(model), quantkit.Recipe(), {}) as runner:
        start = stages.calibrated(source.content, samples, runner)
        plain = stages.rounded_to_nearest(start)
        statistics = collect(
            start.model,
            requests_for(plain.planner, plain.plan),
            start.samples.fit,
            runner,
            start.evaluator.reference.entries,
        )
        return equalize(plain.planner, plain.plan, statistics, len(start.samples.fit))


def equalized_float(model, samples):
    return model_bytes(equalized(model, samples).model)


@pytest.mark.parametrize("name", BETWEEN)
def test_small_channels_survive_and_the_float_function_stays(name):
    model, samples, fresh = model_with(name), normal(64, 8, 8, 3), normal(16, 8, 8, 3, seed=2)
    assert worst_sqnr(model, equalized_float(model, samples), 5 * fresh) > 85
    plain = quantkit.quantize(model, samples, effort="fast").to_bytes()
    result = quantkit.quantize(model, samples)
    assert worst_sqnr(model, result.to_bytes(), fresh) > max(22, worst_sqnr(model, plain, fresh) + 10)
    assert not float_ops(result.to_bytes())


def test_relu6_still_clips_where_it_did():
    net = Net()
    model = net.build(evened(net, uneven(net, net.input([1, 8, 8, 3]), codes.RELU6), np.minimum(GAINS, 1)))
    samples = normal(64, 8, 8, 3)
    assert worst_sqnr(model, equalized_float(model, samples), normal(16, 8, 8, 3, seed=2)) > 45
    assert worst_sqnr(model, quantkit.quantize(model, samples).to_bytes(), normal(16, 8, 8, 3, seed=2)) > 28


def test_a_relu6_channel_that_seldom_fired_is_not_stretched_to_the_ceiling():
    net = Net()
    hidden = net.dense(net.input([1, 3]), weights=np.eye(3, dtype="f"), bias=np.zeros(3, "f"), activation=codes.RELU6)
    model = net.build(net.dense(hidden, weights=np.ones((2, 3), "f")))
    samples = np.full((64, 3), -1, np.float32)
    samples[:, 0] = np.linspace(0, 6, 64)
    samples[::32, 1] = 0.2
    # On new samples, the channel that fired twice and the one that never did are as large as the first.
    assert worst_sqnr(model, equalized_float(model, samples), np.float32([[1, 3, 0], [1, 0, 3]])) > 85


def test_an_equalized_range_has_room_for_the_samples_that_did_not_choose_the_factors():
    net = Net()
    weights = np.diag(np.geomspace(0.3, 3, 64, dtype="f"))
    model = net.build(net.dense(net.dense(net.input([1, 64]), weights=weights, activation=codes.RELU), 4))
    samples = np.random.default_rng(0).standard_t(3, (64, 64)).astype(np.float32)
    with mock.patch.object(splits, "aside_count", lambda total: 1):
        planner = equalized(model, samples)
    first = next(iter(planner.model.ops()))
    hidden = samples @ first.input(1).values.T + first.input(2).values
    assert not np.allclose(first.input(1).values, weights)
    assert planner.observed[first.output.key].range.high == pytest.approx(hidden.max(), rel=1e-4)


@pytest.mark.parametrize("has_residual", [False, True])
def test_a_layer_norms_outlier_channels_move_into_the_dense_layers(has_residual):
    net, gains = Net(), np.ones(32, np.float32)
    gains[[3, 17]] = 150
    x = net.input([1, 6, 32])
    mean = net("MEAN", x, [2], shape=(1, 6, 1), keepDims=True)
    variance = net("MEAN", net("SQUARED_DIFFERENCE", x, mean), [2], shape=(1, 6, 1), keepDims=True)
    unit = net("MUL", net("SUB", x, mean), net("RSQRT", net("ADD", variance, 1e-6)))
    normed = net("ADD", net("MUL", unit, gains), net.normal(32, scale=0.1))
    output = net.dense(normed, weights=net.normal(32, 32, scale=0.2) / gains)
    model = net.build(output, *([net("SIN", net("MUL", normed, 0.01))] if has_residual else []))
    result = quantkit.quantize(model, normal(64, 6, 32))
    assert worst_sqnr(model, result.to_bytes(), normal(16, 6, 32, seed=2)) > 28
    assert "FULLY_CONNECTED" not in float_ops(result.to_bytes())
