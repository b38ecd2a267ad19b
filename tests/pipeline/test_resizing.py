"""A result runs, with the same output shapes, at the input sizes at which its source runs, declared or not."""

import struct

import numpy as np
import pytest

import quantkit
from quantkit.graph import codes
from tests.builder import Net, float_ops, kinds, load, normal, run, sqnr, tracking


def silu(net, x):
    hidden = net.dense(
        x, weights=net.normal(16, x.shape[-1], scale=0.3) * np.geomspace(0.05, 3, 16, dtype="f")[:, None]
    )
    return net.dense(
        net("MUL", hidden, net("LOGISTIC", hidden)), weights=net.normal(4, 16) / np.geomspace(0.2, 12, 16, dtype="f")
    )


def normed(net, x):
    x = net.dense(x, 16)
    row = [*x.shape[:-1], 1]
    variance = net("MEAN", net("MUL", x, x), [-1], shape=row, keepDims=True)
    return net.dense(net("MUL", x, net("RSQRT", net("ADD", variance, 1e-3))), 4)


def pooled(size, padding, result):
    options = {"filterHeight": size, "filterWidth": size, "strideH": size, "strideW": size, "padding": padding}
    return lambda net, x: net.conv(net("AVERAGE_POOL_2D", net.conv(x, 8), shape=[1, *result, 8], **options), 4, 1)


def channels_first_swish(net, x):
    planes = net("TRANSPOSE", net.conv(x, 4), [0, 3, 1, 2], shape=[1, 4, 8, 8])
    return net("HARD_SWISH", planes)


def normed_over_time(net, x):
    x = net("TRANSPOSE", net.dense(x, 4), [0, 2, 1], shape=[1, 4, 6])
    variance = net("MEAN", net("MUL", x, x), [-1], shape=[1, 4, 1], keepDims=True)
    return net("MUL", x, net("RSQRT", net("ADD", variance, 1e-1)))


INTEGERS = {"integer_only": True}
CASES = {
    "a gate on a batch": (silu, [1, 8], [3, 8], {}),
    "a gate on a batch of sequences": (silu, [1, 6, 8], [3, 5, 8], {}),
    "a gate on a declared batch of sequences": (silu, [-1, 6, 8], [3, 5, 8], {}),
    "a norm on sequences": (normed, [1, 6, 8], [3, 5, 8], INTEGERS),
    "a norm on images": (normed, [1, 3, 4, 8], [2, 5, 3, 8], INTEGERS),
    "a norm over time": (normed_over_time, [1, 6, 8], [2, 9, 8], INTEGERS),
    "a pool that pads": (pooled(4, codes.SAME, (2, 2)), [1, 8, 8, 3], [1, 10, 14, 3], {}),
    "a small global pool": (pooled(4, codes.VALID, (1, 1)), [1, 4, 4, 3], [2, 9, 14, 3], {}),
    "a large global pool": (pooled(8, codes.VALID, (1, 1)), [1, 8, 8, 3], [1, 17, 24, 3], {}),
    "a global pool in int16": (pooled(8, codes.VALID, (1, 1)), [1, 8, 8, 3], [1, 17, 24, 3], {"scheme": "int16"}),
    "a global pool that pads": (pooled(8, codes.SAME, (1, 1)), [1, 8, 8, 3], [1, 16, 15, 3], {}),
    "an activation with channels first": (channels_first_swish, [1, 8, 8, 3], [1, 6, 10, 3], {}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_result_takes_another_size(name):
    build, stored, other, options = CASES[name]
    net = Net()
    model = net.build(build(net, net.input(stored)))
    result = quantkit.quantize(model, normal(96, *stored[1:]), jobs=1, rescue=False, **options)
    assert tracking(model, result.to_bytes(), normal(8, *other, seed=2), resize=True) > 24
    assert not any("RESIZE" in warning for warning in result.warnings)
    if build in (silu, normed):
        assert "DEPTHWISE_CONV_2D" in kinds(result.to_bytes())  # The rewrite under test was kept.


def test_a_global_pool_whose_size_is_pinned_stays_a_mean_with_no_weights():
    net = Net()
    means = pooled(8, codes.VALID, (1, 1))(net, net.input([1, 8, 8, 3]))
    model = net.build(net("RESHAPE", means, [1, 4], shape=[1, 4]))
    assert "MEAN" in kinds(quantkit.quantize(model, normal(8, 8, 8, 3), effort="fast").to_bytes())


def test_saved_statistics_serve_a_pool_that_became_two_layers():
    net = Net()
    model = net.build(pooled(8, codes.VALID, (1, 1))(net, net.input([1, 8, 8, 3])))
    samples = normal(32, 8, 8, 3)
    content = quantkit.quantize(model, stats=quantkit.calibrate(model, samples)).to_bytes()
    assert kinds(content).count("DEPTHWISE_CONV_2D") == 2 and not float_ops(content)
    assert tracking(model, content, samples) > 24


@pytest.mark.parametrize("longest", [False, True])
def test_an_embedding_keeps_its_scale_for_each_row_at_any_batch_and_length(longest):
    net = Net()
    ids = net.input([1, 8], dtype="int32")
    rows = net("GATHER", net.normal(300, 16), ids, shape=[1, 8, 16])
    if longest:  # The positions are cut to the length, so only a shorter input runs.
        sizes = net("MUL", net("SHAPE", rows, shape=[3], dtype="int32", outType=2), [0, 1, 1], dtype="int32")
        positions = net("SLICE", net.normal(1, 8, 16), [0, 0, 0], net("ADD", sizes, [1, 0, 0], dtype="int32"))
        positions.shape_signature = (1, -1, 16)
        rows = net("ADD", rows, positions)
    model = net.build(net.dense(rows, 4))
    content = quantkit.quantize(model, scheme="dynamic").to_bytes()
    assert "EMBEDDING_LOOKUP" in kinds(content)
    assert tracking(model, content, np.random.default_rng(0).integers(0, 300, (4, 3, 5)), resize=True) > 35


def test_split_outputs_take_another_size():
    net = Net()
    x = net.input([1, 4, 4, 3])
    head = net("RESHAPE", net.conv(x, 6), [1, -1, 6], shape=[1, 16, 6])
    model = net.build(net("MUL", head, np.float32([300, 300, 300, 300, 1, 1])))
    result = quantkit.quantize(model, normal(32, 4, 4, 3), split_outputs=True, effort="fast")
    larger = normal(4, 1, 6, 10, 3, seed=2)
    parts = run(result.to_bytes(), larger, resize=True)
    assert len(parts) == 2 and sqnr(run(model, larger, resize=True)[0], np.concatenate(parts, axis=-1)) > 24
    assert not any("RESIZE" in warning for warning in result.warnings)


@pytest.mark.parametrize("scheme", ["int8", "int16"])
def test_mediapipes_transposed_convolution_takes_a_batch(scheme):
    net = Net()
    operands = [net.conv(net.input([1, 4, 4, 3]), 4), net.normal(2, 2, 2, 4, scale=0.3), net.normal(2)]
    op = net.op("CUSTOM", operands, [net.tensor([1, 8, 8, 2])])
    op.custom_code, op.custom_options = "Convolution2DTransposeBias", struct.pack("<3i", 1, 2, 2)
    model = net.build(op.output)
    content = quantkit.quantize(model, normal(32, 4, 4, 3), scheme=scheme, effort="fast").to_bytes()
    batches = normal(4, 3, 4, 4, 3, seed=2)
    assert sqnr(*(run(either, batches, resize=True)[0] for either in (model, content))) > 24


def test_the_file_declares_the_sizes_that_its_source_declares():
    net = Net()
    model = net.build(silu(net, net.input([1, 6, 8])))
    graph = load(quantkit.quantize(model, normal(96, 6, 8), jobs=1).to_bytes()).subgraphs[0]
    assert all(tensor.is_static for tensor in graph.tensors())


def test_a_result_that_lost_a_size_says_so(monkeypatch):
    monkeypatch.setattr("quantkit.targets.finishing.DYNAMIC_SHAPE_RULES", ())
    net = Net()
    result = quantkit.quantize(net.build(silu(net, net.input([1, 8]))), normal(96, 8), jobs=1)
    assert any("DO NOT RESIZE the result: at [2, 8] it does not run" in warning for warning in result.warnings)
