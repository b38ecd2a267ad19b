"""4-bit convolutions, which XNNPACK takes only in the form of dense layers."""

import pytest

from quantkit import Recipe, Rule
from quantkit.graph.codes import RELU
from tests.builder import Net, kinds, normal, quantization, reshape, tracking
from tests.ops.cases import on_grid

SAMPLES = normal(16, 6, 6, 3)


def model_with(size, stride=1):
    net = Net()
    x = net.conv(net.input([1, 6, 6, 3]), 32, 1, activation=RELU)
    weights = on_grid(net.random, (64, size, size, 32), 0, 4, "channel")
    return net.build(net.conv(x, weights=weights, stride=stride, activation=RELU, name="wide"))


@pytest.mark.parametrize("scheme", ["int8", "dynamic"])
def test_a_pointwise_layer_runs_inside_xnnpack(scheme):
    model = model_with(1)
    result = quantization(model, SAMPLES, scheme=scheme, weight_bits=4)
    assert kinds(result.to_bytes()).count("FULLY_CONNECTED") == 1
    assert result.deployment.unaccelerated == ()
    assert not any("slower" in warning for warning in result.warnings)
    assert tracking(model, result.to_bytes(), SAMPLES) > 30


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (1, 2)])
def test_any_other_layer_is_said_to_be_slow(size, stride):
    result = quantization(model_with(size, stride), SAMPLES, weight_bits=4)
    assert "FULLY_CONNECTED" not in kinds(result.to_bytes())
    assert any("slower" in warning and "wide" in warning for warning in result.warnings)


@pytest.mark.parametrize("options", [{"weight_bits": 4, "target": "micro"}, {}])
def test_it_stays_a_convolution_where_that_is_no_slower(options):
    assert "FULLY_CONNECTED" not in kinds(quantization(model_with(1), SAMPLES, **options).to_bytes())


@pytest.mark.parametrize(
    ("options", "bits"),
    [
        ({}, 8),
        ({"scheme": "dynamic"}, 8),
        ({"target": "micro"}, 4),
        ({"recipe": Recipe(rules=[Rule(weight_bits=4)])}, 4),
    ],
)
def test_a_small_layer_that_would_only_get_slower_keeps_8_bits(options, bits):
    net = Net()
    x = net.conv(net.conv(net.input([1, 6, 6, 3]), 16, 1, activation=RELU), 16, name="small")
    result = quantization(net.build(net.dense(reshape(net, x, 1, 576), 64)), SAMPLES, weight_bits=4, **options)
    assert [op.weight_bits for op in result.ops if op.name == "small" or op.type == "FULLY_CONNECTED"][-2:] == [bits, 4]
    assert any("slower" in warning for warning in result.warnings) == ("recipe" in options)
