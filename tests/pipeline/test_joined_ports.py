"""Inputs and outputs that hold unlike things side by side."""

import numpy as np
import pytest

import quantkit
from tests.builder import Net, float_ops, normal, quantization, run, sqnr


def detector():
    """The best three of twenty candidates: two coordinates in pixels, a score and the candidate's number."""
    net = Net()
    x = net.input([1, 20], "logits")
    places = net("MUL", net("LOGISTIC", net.dense(x, 40)), 900.0)
    scores, ids = net.op("TOPK_V2", [net("LOGISTIC", x), 3], [net.tensor([1, 3]), net.tensor([1, 3], "int32")]).outputs
    boxes = net("GATHER", net("RESHAPE", places, [20, 2], shape=[20, 2]), ids, shape=[1, 3, 2])
    columns = net("PACK", scores, net("CAST", ids, shape=[1, 3]), axis=2, valuesCount=2, shape=[1, 3, 2])
    return net.build(net("CONCATENATION", boxes, columns, axis=2, shape=[1, 3, 4], name="found"))


def logits():
    """No two are close, so rounding cannot change their order."""
    random = np.random.default_rng(0)
    return np.stack([random.permutation(np.linspace(-2, 2, 20, dtype=np.float32)) for _ in range(24)])


def test_an_integer_output_that_joins_unlike_parts_names_the_flag():
    warnings = quantization(detector(), logits(), io="int8").warnings
    assert any("joins parts" in warning and "`split_outputs=True`" in warning for warning in warnings)


@pytest.mark.parametrize("integer_only", [False, True])
def test_split_outputs_keep_every_part(integer_only):
    result = quantization(detector(), logits(), io="int8", split_outputs=True, integer_only=integer_only)
    assert [(port.name, port.dtype, port.shape) for port in result.outputs] == [
        ("found_part0", "int8", (1, 3, 2)),
        ("found_part1", "int8", (1, 3, 1)),
        ("found_part2", "int8", (1, 3, 1)),
    ]
    assert not any("joins parts" in warning for warning in result.warnings)
    assert float_ops(result.to_bytes()) == ([] if integer_only else ["CAST"])
    (expected,) = run(detector(), logits())
    boxes, scores, ids = run(result.to_bytes(), logits())
    assert min(sqnr(expected[..., :2], boxes), sqnr(expected[..., 2:3], scores)) > 35
    np.testing.assert_array_equal(ids, expected[..., 3:])


def test_statistics_of_the_joined_model_serve_the_split_one():
    statistics = quantkit.calibrate(detector(), logits(), jobs=1)
    result = quantization(detector(), stats=statistics, io="int8", split_outputs=True, integer_only=True)
    (expected,) = run(detector(), logits())
    assert sqnr(expected[..., 2:3], run(result.to_bytes(), logits())[1]) > 35


def test_parts_that_only_a_last_multiplication_makes_unlike():
    net = Net()
    sizes = np.array([416, 416, 1, 1, 1], np.float32)
    model, samples = net.build(net("MUL", net("LOGISTIC", net.dense(net.input([1, 8]), 5)), sizes)), normal(24, 8)
    scores = run(model, samples)[0][..., 2:]
    assert sqnr(scores, run(quantization(model, samples).to_bytes(), samples)[0][..., 2:]) > 35
    assert any("`split_outputs=True`" in warning for warning in quantization(model, samples, io="int8").warnings)
    statistics = quantkit.calibrate(model, samples, jobs=1)
    for source in ({"data": samples}, {"stats": statistics}):
        result = quantkit.quantize(model, **source, io="int8", integer_only=True, split_outputs=True, jobs=1)
        assert sqnr(scores, run(result.to_bytes(), samples)[1]) > 35


def weather():
    net = Net()
    centre, spread = np.array([[950, 0.02, 15, 0.5], [80, 0.01, 40, 0.2]], np.float32)
    normalized = net("MUL", net("SUB", net.input([1, 4], "readings"), centre), 1 / spread)
    return net.build(net.dense(normalized, 2)), centre + spread * normal(32, 4)


def test_an_integer_input_whose_columns_differ_by_decades_names_them():
    (warning,) = (text for text in quantization(*weather(), io="int8").warnings if "columns" in text)
    assert "readings" in warning and "column(s) 1, 3 " in warning and '`io="float"`' in warning


def test_float_inputs_and_even_columns_give_no_such_warning():
    model, readings = weather()
    sparse = normal(32, 4) * [1, 1, 1, 0]
    sparse[0, 3] = 0.01
    for result in (quantization(model, readings), quantization(model, sparse, io="int8")):
        assert not any("columns" in text for text in result.warnings)
