"""Floats that become indices, and indices that become floats."""

import numpy as np
import pytest

import quantkit
from tests.builder import Net, float_ops, load, normal, quantization, run, tracking


def tagger():
    """Rows of six ids as floats, and two features beside them."""
    net = Net()
    x = net.input([1, 8], "row")
    ids = net("CAST", net("SLICE", x, [0, 0], [1, 6], shape=[1, 6]), shape=[1, 6], dtype="int32")
    words = net("MEAN", net("GATHER", net.normal(900, 8), ids, shape=[1, 6, 8]), [1], shape=[1, 8])
    features = net.dense(net("SLICE", x, [0, 6], [1, 2], shape=[1, 2]), 8)
    rows = np.hstack([np.random.default_rng(0).integers(0, 900, (32, 6)), normal(32, 2)]).astype(np.float32)
    return net.build(net.dense(net("ADD", words, features), 3)), rows


@pytest.mark.parametrize("options", [{"io": "int8"}, {"io": "uint8"}, {"scheme": "int16", "io": "int16"}])
def test_an_input_that_is_an_index_is_never_rounded(options):
    model, rows = tagger()
    result = quantization(model, rows, **options)
    assert (result.inputs[0].dtype, result.outputs[0].dtype) == ("float32", options["io"])
    assert any("row stays float32" in warning for warning in result.warnings)
    assert "FULLY_CONNECTED" not in float_ops(result.to_bytes())
    assert tracking(model, result.to_bytes(), rows) > 30


def test_integer_only_names_the_ops_that_compute_an_index():
    with pytest.raises(quantkit.QuantkitError, match=r"CAST.*become indices"):
        quantization(*tagger(), integer_only=True)


def resampler():
    """Reads a signal at predicted positions, between two neighbours."""
    net = Net()
    x = net.input([1, 16])
    signal = net("RESHAPE", net.dense(x, 600), [600, 1], shape=[600, 1])
    shift = net("RESHAPE", net.dense(x, 40), [40, 1], shape=[40, 1])
    position = net("ADD", shift, np.linspace(20, 580, 40, dtype=np.float32).reshape(40, 1))
    left = net("FLOOR", position)
    fraction = net("SUB", position, left)

    def at(place):
        return net("GATHER_ND", signal, net("CAST", place, shape=[40, 1], dtype="int32"), shape=[40, 1])

    low, high = at(left), at(net("ADD", left, 1.0))
    return net.build(net("ADD", low, net("MUL", fraction, net("SUB", high, low))))


def test_arithmetic_that_becomes_an_index_stays_exact():
    model, samples = resampler(), normal(32, 16)
    result = quantization(model, samples)
    assert sorted(op.precision for op in result.ops if op.type == "FULLY_CONNECTED") == ["float", "int8"]
    assert tracking(model, result.to_bytes(), samples) > 28


def test_a_size_computed_in_float_stays_exact_on_a_target_that_prefers_integers():
    net = Net()
    x = net.conv(net.input([1, 4, 4, 2]), 2)
    factor = net.input([2], "factor")
    size = net("CAST", net("MUL", factor, 4.0), shape=[2], dtype="int32")
    model = net.build(net("RESIZE_NEAREST_NEIGHBOR", x, size, shape=[1, 4, 4, 2]))
    planned = quantkit.inspect(model, target="micro").would_stay_float
    assert [op.type for op in planned] == ["MUL", "CAST"]


def test_pixels_that_are_only_cast_and_returned_are_no_index():
    net = Net()
    image = net("MUL", net("LOGISTIC", net.conv(net.input([1, 4, 4, 2]), 3)), 255.0)
    model = net.build(net("CAST", image, shape=image.shape, dtype="uint8"))
    assert float_ops(quantization(model, normal(8, 4, 4, 2)).to_bytes()) == ["CAST"]


@pytest.mark.parametrize(("classes", "dtype"), [(200, "int8"), (3000, "float32")])
def test_class_ids_in_an_integer_output_stay_whole_numbers(classes, dtype):
    net = Net()
    ids = net("ADD", net.input([1, 5], dtype="int32"), 1, shape=[1, 5], dtype="int32")
    column = net("RESHAPE", net("CAST", ids, shape=[1, 5]), [1, 5, 1], shape=[1, 5, 1])
    model = net.build(column, net.dense(net.input([1, 4]), 2))
    inputs = np.random.default_rng(0).integers(0, classes, (16, 5)), normal(16, 4)
    content = quantization(model, *inputs, io="int8").to_bytes()
    assert load(content).subgraphs[0].outputs[0].dtype == dtype
    np.testing.assert_array_equal(run(content, *inputs)[0], run(model, *inputs)[0])
