"""Equalization through activations of the form x * gate(x)."""

import numpy as np
import pytest

import quantkit
from quantkit.graph import codes
from tests.builder import Net, float_ops, normal, tracking, worst_sqnr

GAINS = np.geomspace(0.02, 8, 8, dtype="f")
GATES = {
    "silu": lambda net, x: net("MUL", x, net("LOGISTIC", x)),
    "gelu": lambda net, x: net("GELU", x),
    "hard swish": lambda net, x: net("HARD_SWISH", x),
    "spelled hard swish": lambda net, x: net(
        "MUL", x, net("MUL", net("ADD", x, 3.0, fusedActivationFunction=codes.RELU6), 1 / 6)
    ),
}


def gated(name):
    """The quiet channels matter as much as the loud ones, since the last layer weighs them up."""
    net = Net()
    weights = net.normal(8, 3, 3, 3, scale=0.2) * GAINS[:, None, None, None]
    x = net.conv(net.input([1, 8, 8, 3]), weights=weights, bias=np.zeros(8, "f"))
    return net.build(net.conv(GATES[name](net, x), weights=net.normal(4, 1, 1, 8) / GAINS))


@pytest.mark.parametrize("name", GATES)
def test_quiet_channels_survive_the_gate(name):
    model, samples, fresh = gated(name), normal(64, 8, 8, 3), normal(16, 8, 8, 3, seed=2)
    plain = quantkit.quantize(model, samples, effort="fast", integer_only=True).to_bytes()
    result = quantkit.quantize(model, samples, integer_only=True)
    assert not float_ops(result.to_bytes())
    assert tracking(model, result.to_bytes(), fresh) > max(24, worst_sqnr(model, plain, fresh) + 15)


def test_tune_raises_ops_that_were_rewritten_and_its_recipe_repeats_that():
    model, samples = gated("silu"), normal(96, 8, 8, 3)
    tuned = quantkit.tune(model, samples, min_sqnr=45)
    assert worst_sqnr(model, tuned.to_bytes(), normal(16, 8, 8, 3, seed=2)) > 44
    assert quantkit.quantize(model, samples, recipe=tuned.recipe).to_bytes() == tuned.to_bytes()
