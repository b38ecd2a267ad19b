"""An activation is known by what it computes, however it is spelled."""

import numpy as np
import pytest

import quantkit
from quantkit.graph import codes
from tests.builder import Net, float_ops, kinds, normal, permute, quantization, run, tracking, worst_sqnr
from tests.runtimes import python_for

SLOPES = np.linspace(-0.2, 0.6, 16, dtype="f")


def softplus(net, x):
    return net("LOG", net("ADD", net("EXP", x), 1.0))


def guarded_softplus(net, x):
    return net("SELECT", net("GREATER", x, 20.0, dtype="bool", shape=x.shape), x, softplus(net, x))


def mish(net, x):
    return net("MUL", x, net("TANH", softplus(net, x)))


def keras_prelu(net, x):
    return net("ADD", net("RELU", x), net("MUL", net("RELU", net("NEG", x)), -SLOPES))


def onnx_prelu(net, x):
    return net("ADD", net("RELU", x), net("MUL", net("MUL", net("SUB", x, net("ABS", x)), SLOPES), 0.5))


def leaky(net, x):
    return net("MAXIMUM", x, net("MUL", x, 0.1))


def silu(net, x):
    return net("DIV", x, net("ADD", net("EXP", net("NEG", x)), 1.0))


def elu(net, x):
    is_positive = net("GREATER", x, np.zeros(x.shape, "f"), dtype="bool", shape=x.shape)
    return net("SELECT", is_positive, x, net("SUB", net("EXP", x), 1.0))


def gelu(net, x, factor=0.5):
    inner = net("MUL", net("ADD", x, net("MUL", net("POW", x, 3.0), 0.044715)), 0.7978846)
    return net("MUL", net("MUL", x, factor), net("ADD", net("TANH", inner), 1.0))


def doubled_gelu(net, x):
    return gelu(net, x, factor=1.0)


def hard_sigmoid(net, x):
    return net("MAXIMUM", net("MINIMUM", net("ADD", net("MUL", x, 1 / 6), 0.5), 1.0), 0.0)


def hard_swish(net, x):
    return net("MUL", x, hard_sigmoid(net, x))


def nothing(net, x):
    return net("SUB", net("RELU", x), net("RELU", net("NEG", x)))


def snake(net, x):
    return net("ADD", x, net("DIV", net("SQUARE", net("SIN", net("MUL", x, SLOPES + 1))), SLOPES + 1))


def log_sigmoid(net, x):
    return net("LOG", net("LOGISTIC", x))


def between_layers(activation):
    """The inputs reach about 10 on either side, so an EXP of them spans nine decades."""
    net = Net()
    x = net.dense(net.input([1, 8]), weights=net.normal(16, 8, scale=0.9))
    return net.build(net.dense(activation(net, x), 4))


FORMS = {
    keras_prelu: ["PRELU"],
    onnx_prelu: ["PRELU"],
    leaky: ["LEAKY_RELU"],
    silu: ["LOGISTIC", "MUL"],
    elu: ["ELU"],
    gelu: ["GELU"],
    doubled_gelu: ["GELU"],
    hard_sigmoid: [],
    hard_swish: ["HARD_SWISH"],
    nothing: [],
    snake: ["FUNCTION"],
    log_sigmoid: ["FUNCTION"],
}
SAMPLES, FRESH = normal(128, 8), normal(64, 8, seed=2)


@pytest.mark.parametrize("activation", FORMS)
def test_each_spelling_gets_its_form_and_computes_the_same(canonical, activation):
    content = between_layers(activation)
    model, simplified = canonical(content)
    assert [op.kind for op in model.ops()][1:-1] == FORMS[activation]
    assert worst_sqnr(content, simplified, FRESH) > 90


@pytest.mark.parametrize("activation", [softplus, guarded_softplus, mish])
@pytest.mark.parametrize("settings", [{}, {"scheme": "int16"}, {"target": "edge-tpu"}])
def test_softplus_and_mish_are_close_in_ops_of_ordinary_range(canonical, activation, settings):
    content = between_layers(activation)
    assert worst_sqnr(content, canonical(content, **settings)[1], FRESH) > 55
    result = quantization(content, SAMPLES, **settings).to_bytes()
    assert not float_ops(result) and not {"EXP", "LOG", "GATHER"} & set(kinds(result))
    assert tracking(content, result, SAMPLES) > 30


@pytest.mark.parametrize("activation", [mish, guarded_softplus, snake, log_sigmoid, elu, keras_prelu, hard_sigmoid])
def test_no_range_inside_an_activation_ruins_it_on_micro(activation):
    python_for("micro")
    content = between_layers(activation)
    result = quantization(content, SAMPLES, target="micro", integer_only=True)
    assert result.comparison.runtime == "micro"
    assert min(result.comparison.sqnr_db, tracking(content, result.to_bytes(), SAMPLES)) > 30


def test_a_function_with_no_name_is_float_where_that_is_faster_and_each_of_its_ops_is_listed():
    net = Net()
    content = net.build(net.conv(log_sigmoid(net, net.conv(net.input([1, 32, 32, 3]), 8)), 4))
    samples = normal(8, 32, 32, 3)
    result = quantization(content, samples)
    assert float_ops(result.to_bytes()) == [op.type for op in result.ops if op.reason] == ["LOGISTIC", "LOG"]
    assert float_ops(table := quantization(content, samples, integer_only=True).to_bytes()) == []
    assert min(tracking(content, one, samples) for one in (result.to_bytes(), table)) > 30


def test_a_function_of_each_channel_follows_its_channels_into_another_layout():
    net = Net()
    x = permute(net, net.conv(net.input([1, 4, 4, 3]), 16), 0, 3, 1, 2)
    wave = net("ADD", x, net("SIN", net("MUL", x, SLOPES[:, None, None] + 1)))
    content = net.build(net.conv(permute(net, wave, 0, 2, 3, 1), 4))
    result = quantization(content, normal(32, 4, 4, 3), integer_only=True).to_bytes()
    assert "TRANSPOSE" not in kinds(result)
    assert tracking(content, result, normal(32, 4, 4, 3)) > 30


@pytest.mark.parametrize(
    "steep",
    [
        lambda net, x: net("LOG", net("ADD", net("ABS", x), 1e-6)),
        lambda net, x: net("RSQRT", net("ADD", net("MUL", x, x), 1e-6)),
        lambda net, x: net("FLOOR", net("MUL", x, 2.0)),
    ],
)
def test_a_steep_function_stays_as_it_is_spelled(canonical, steep):
    content = between_layers(steep)
    assert [op.kind for op in canonical(content)[0].ops()][-2] == kinds(content)[-2]


def test_a_small_number_that_guards_a_later_op_is_kept(canonical):
    net = Net()
    x, y = net.input([1, 8]), net.input([1, 8])
    content = net.build(net("DIV", y, net("ADD", net("MUL", net("ADD", x, net("ABS", x)), 0.5), 1e-6)))
    assert worst_sqnr(content, canonical(content)[1], FRESH, FRESH) > 90


def test_a_tiny_function_is_not_taken_for_another(canonical):
    net = Net()
    content = net.build(net("MUL", net("TANH", net("ABS", net.input([1, 8]))), 1e-8))
    assert np.allclose(run(canonical(content)[1], FRESH), run(content, FRESH), rtol=1e-4, atol=0)


def test_a_lone_sine_is_a_table_only_where_float_is_forbidden():
    content = between_layers(lambda net, x: net("SIN", net.dense(x, weights=np.eye(16, dtype="f") / 4)))
    assert "SIN" in float_ops(quantization(content, SAMPLES).to_bytes())
    assert tracking(content, quantization(content, SAMPLES, integer_only=True).to_bytes(), SAMPLES) > 28


def test_a_table_is_refused_for_a_function_that_outruns_it():
    content = between_layers(lambda net, x: net("SIN", net.dense(x, weights=np.eye(16, dtype="f") * 50)))
    with pytest.raises(quantkit.QuantkitError, match="changes too fast"):
        quantization(content, SAMPLES, integer_only=True)


def test_a_clamp_that_the_target_lacks_becomes_one_that_it_has(canonical):
    model, simplified = canonical(content := between_layers(lambda net, x: net("RELU_0_TO_1", x)), target="micro")
    assert [(op.kind, op.activation) for op in model.ops()] == [
        ("FULLY_CONNECTED", codes.RELU6),
        ("FULLY_CONNECTED", 0),
    ]
    assert worst_sqnr(content, simplified, FRESH) > 90


@pytest.mark.parametrize("settings", [{"target": "micro"}, {"target": "litert"}, {"scheme": "int16"}])
@pytest.mark.parametrize("activation", [mish, softplus, hard_swish, gelu])
def test_one_file_of_statistics_serves_every_form(activation, settings):
    content = between_layers(activation)
    statistics = quantkit.calibrate(content, SAMPLES, jobs=1)
    result = quantkit.quantize(content, stats=statistics, integer_only=True, **settings)
    assert tracking(content, result.to_bytes(), SAMPLES) > 28
