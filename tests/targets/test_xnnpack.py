import numpy as np
import pytest

import quantkit
from quantkit.graph import codes
from tests.builder import Net, float_ops, kinds, normal, worst_sqnr


def pool(size, stride, padding):
    options = {"filterHeight": size, "filterWidth": size, "strideH": stride, "strideW": stride, "padding": padding}
    return lambda net, x: net("AVERAGE_POOL_2D", x, **options)


REWRITTEN = {
    "hard swish": lambda net, x: net("HARD_SWISH", net("MUL", x, 3.0)),
    "prelu": lambda net, x: net("PRELU", x, net.normal(1, 1, 16, scale=0.3)),
    "tiling pool": pool(2, 2, codes.VALID),
    "sliding pool": pool(3, 1, codes.VALID),
    "lone relu": lambda net, x: net("RELU", net("CONCATENATION", x, x, axis=1)),
}
LEFT_IN_FLOAT = {
    "PRELU": lambda net, x: net("PRELU", x, net.normal(16, 16, 16, scale=0.3)),
    "AVERAGE_POOL_2D": pool(3, 1, codes.SAME),
    "ABS": lambda net, x: net("ABS", x),
}
SAMPLES = normal(8, 16, 16, 3)


def around(middle):
    net = Net()
    return net.build(net.conv(middle(net, net.conv(net.input([1, 16, 16, 3]), 16)), 4))


@pytest.mark.parametrize("name", REWRITTEN)
def test_all_of_the_rewritten_model_runs_in_xnnpack(name):
    model = around(REWRITTEN[name])
    result = quantkit.quantize(model, SAMPLES, effort="fast")
    assert not float_ops(result.to_bytes())
    assert not result.deployment.unaccelerated
    assert min(worst_sqnr(model, result.to_bytes(), SAMPLES, xnnpack=on) for on in (True, False)) > 28


@pytest.mark.parametrize("kind", LEFT_IN_FLOAT)
def test_a_slow_op_stays_float_unless_integers_are_required(kind):
    model = around(LEFT_IN_FLOAT[kind])
    assert float_ops(quantkit.quantize(model, SAMPLES, effort="fast").to_bytes()) == [kind]
    for options in ({"integer_only": True}, {"target": "tflite-runtime"}):
        assert not float_ops(quantkit.quantize(model, SAMPLES, effort="fast", **options).to_bytes())


def test_a_prelu_that_grows_negative_values_is_not_rewritten():
    model = around(lambda net, x: net("PRELU", x, np.full(16, 2, np.float32)))
    result = quantkit.quantize(model, SAMPLES, effort="fast", integer_only=True).to_bytes()
    assert "PRELU" in kinds(result)


def test_other_targets_keep_the_op_and_rules_still_find_it():
    model = around(REWRITTEN["hard swish"])
    assert "HARD_SWISH" in kinds(quantkit.quantize(model, SAMPLES, effort="fast", target="tflite-runtime").to_bytes())
    assert "MUL" in float_ops(quantkit.quantize(model, SAMPLES, effort="fast", keep_float="HARD_SWISH").to_bytes())


def test_inspect_does_not_list_an_op_that_will_be_rewritten():
    assert not quantkit.inspect(around(REWRITTEN["hard swish"])).would_stay_float
    assert [op.type for op in quantkit.inspect(around(LEFT_IN_FLOAT["ABS"])).would_stay_float] == ["ABS"]
