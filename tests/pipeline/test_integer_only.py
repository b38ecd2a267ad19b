"""Models that look as if they need a float op, and do not."""

import numpy as np
import pytest

import quantkit
from tests.builder import Net, float_ops, kinds, normal, quantization, quantized, tracking


def in_integers(model, *inputs, least_db=28):
    content = quantized(model, *inputs, integer_only=True)
    assert not float_ops(content)
    assert tracking(model, content, *inputs) > least_db
    return content


def causal_attention():
    """The mask is computed in the graph, from nothing but constants."""
    net = Net()
    x = net.input([1, 6, 8])
    steps = net("CAST", net("RANGE", 0, 6, 1, shape=[6], dtype="int32"), shape=[6])
    distance = net("SUB", net("RESHAPE", steps, [6, 1], shape=[6, 1]), steps, shape=[6, 6])
    visible = net("GREATER_EQUAL", distance, 0.0, shape=[6, 6], dtype="bool")
    mask = net("SELECT_V2", visible, net("COS", distance), -np.inf, shape=[6, 6])
    scores = net("BATCH_MATMUL", net.dense(x, 4), net.dense(x, 4), adjY=True, shape=[1, 6, 6])
    weights = net("SOFTMAX", net("ADD", scores, mask), beta=1.0)
    return net.build(net("BATCH_MATMUL", weights, x, shape=[1, 6, 8]))


def test_a_constant_mask_is_folded():
    model = causal_attention()
    content = in_integers(model, normal(32, 6, 8), least_db=24)
    assert not {"RANGE", "CAST", "COS", "SELECT_V2"} & set(kinds(content))
    assert "COS" not in {op.type for op in quantkit.inspect(model).would_stay_float}


def test_a_recipe_may_still_name_an_op_that_was_folded():
    recipe = quantkit.Recipe(
        rules=(quantkit.Rule(op="COS", precision="float"), quantkit.Rule(at="0#1", precision="float"))
    )
    assert not float_ops(quantized(causal_attention(), normal(8, 6, 8), recipe=recipe))


@pytest.mark.parametrize("scheme", ["int8", "dynamic"])
def test_weights_that_are_computed_from_constants_are_quantized(scheme):
    net = Net()
    weights = net("MUL", net.constant(net.normal(8, 16)), net("EXP", net.constant(net.normal(8, 1, scale=0.2))))
    model, samples = net.build(net.dense(net.input([1, 16]), weights=weights)), normal(16, 16)
    result = quantization(model, samples, scheme=scheme)
    assert [(op.type, op.precision) for op in result.ops] == [("FULLY_CONNECTED", scheme)]
    assert tracking(model, result.to_bytes(), samples) > 30


def test_a_constant_is_not_folded_into_one_that_would_swell_the_file():
    net = Net()
    tiled = net("TILE", net.normal(1, 512), [512, 1], shape=[512, 512])
    model = net.build(net("ADD", tiled, net.dense(net.input([1, 4]), 512)))
    assert len(quantized(model, normal(2, 4))) < 20_000


@pytest.mark.parametrize(
    ("kind", "bound"),
    [
        ("MINIMUM", np.inf),
        ("MAXIMUM", -np.inf),
        ("MINIMUM", 3.4e38),
        ("MAXIMUM", -1e9),
        ("MINIMUM", np.array([0.5, np.inf] * 4)),
    ],
)
def test_a_bound_that_no_value_reaches_saturates(kind, bound):
    net = Net()
    bounded = net(kind, net.dense(net.input([1, 8]), 8), np.asarray(bound, np.float32))
    in_integers(net.build(net.dense(bounded, 4)), normal(32, 8))


def test_a_comparison_that_chooses_between_values():
    net = Net()
    x = net.dense(net.input([1, 8]), 8)
    positive = net("GREATER", x, 0.0, shape=x.shape, dtype="bool")
    in_integers(net.build(net.dense(net("SELECT_V2", positive, x, net("MUL", x, 0.1)), 4)), normal(32, 8))


@pytest.mark.parametrize("select", ["SELECT", "SELECT_V2"])
@pytest.mark.parametrize("fill", ["ZEROS_LIKE", "FILL"])
def test_a_mask_that_chooses_from_a_filled_tensor(select, fill):
    net = Net()
    x = net.dense(net.input([1, 8]), 8)
    operands = [x] if fill == "ZEROS_LIKE" else [net("SHAPE", x, shape=[2], dtype="int32", outType=2), -0.5]
    above = net("GREATER", x, -0.5 if fill == "FILL" else 0.0, shape=x.shape, dtype="bool")
    in_integers(net.build(net.dense(net(select, above, x, net(fill, *operands, shape=x.shape)), 4)), normal(32, 8))


def test_a_float_that_is_cast_to_a_mask():
    net = Net()
    x, present = net.input([1, 8]), net.input([1, 8])
    model = net.build(net("SELECT_V2", net("CAST", present, shape=[1, 8], dtype="bool"), net.dense(x, 8), 0.0))
    in_integers(model, normal(32, 8), (normal(32, 8, seed=2) > 0).astype(np.float32))


def test_a_comparison_that_masks_padded_steps():
    net = Net()
    x = net.input([1, 6, 4])
    used = net(
        "NOT_EQUAL", net("REDUCE_MAX", x, [2], keepDims=True, shape=[1, 6, 1]), 0.0, shape=[1, 6, 1], dtype="bool"
    )
    model = net.build(net("SUM", net("MUL", net.dense(x, 8), net("CAST", used, shape=[1, 6, 1])), [1], shape=[1, 8]))
    samples = np.abs(normal(32, 6, 4)) + 0.1
    samples[::2, 3:] = 0
    in_integers(model, samples)


def test_comparisons_stay_float_unless_integers_are_insisted_on():
    net = Net()
    x = net.dense(net.input([1, 8]), 8)
    model = net.build(net("LESS", x, 0.25, shape=x.shape, dtype="bool"))
    assert float_ops(quantized(model, normal(8, 8))) == ["LESS"]


def test_a_comparison_that_ends_a_loop_is_still_refused():
    net = Net()
    start = [net("ABS", net.input([1]))]
    test = net.function(start, lambda inner, x: [inner("GREATER", x, 0.001, dtype="bool", shape=[1])])
    body = net.function(start, lambda inner, x: [inner("MUL", x, 0.9)])
    loop = net.op("WHILE", start, [net.tensor([1])], condSubgraphIndex=test, bodySubgraphIndex=body)
    with pytest.raises(quantkit.QuantkitError, match="to end a loop"):
        quantized(net.build(loop.output), normal(8, 1), integer_only=True)


def test_weights_that_a_branch_is_passed():
    net = Net()
    x = net.input([1, 8])
    constants = [net.constant(net.normal(*shape, scale=0.4)) for shape in ((4, 8), (4,), (8, 4))]
    first = net("SLICE", x, [0, 0], [1, 1], shape=[1, 1])
    (result,) = net.branch(
        net("GREATER", first, 0.0, shape=[1, 1], dtype="bool"),
        [constants[0], x, *constants[1:]],
        lambda side, weights, x, bias, _: [side.dense(x, weights=weights, bias=bias)],
        lambda side, _, x, bias, columns: [side("BATCH_MATMUL", x, columns, shape=[1, 4])],
    )
    samples = normal(32, 8)
    samples[:, 0] = [1, -1] * 16
    in_integers(net.build(result), samples)


def test_weights_that_a_loop_hands_on():
    net = Net()
    start = [net.constant(net.normal(8, 8, scale=0.3)), net.input([1, 8])]
    weights, result = net.loop(3, start, lambda body, w, x: [w, body("TANH", body.dense(x, weights=w))])
    in_integers(net.build(net.dense(result, weights=weights)), normal(32, 8), least_db=24)
