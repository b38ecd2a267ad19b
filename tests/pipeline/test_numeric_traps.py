"""Small models whose numbers defeat a plain minimum-and-maximum quantizer."""

import numpy as np
import pytest

from quantkit import Recipe, Rule
from quantkit.graph import codes
from tests.builder import Net, float_ops, kinds, load, normal, quantization, quantized, run, sqnr, tracking

strictly = pytest.mark.parametrize("integer_only", [False, True])
kernels = pytest.mark.parametrize("xnnpack", [True, False])
POOL = {"padding": codes.VALID, "strideH": 2, "strideW": 2, "filterHeight": 3, "filterWidth": 3}


@strictly
@pytest.mark.parametrize("pad", [-np.inf, -3.4e38, -1e9])
@pytest.mark.parametrize("activation", [codes.NO_ACTIVATION, codes.RELU])
def test_a_huge_pad_saturates_and_the_data_keeps_its_range(pad, activation, integer_only):
    net = Net()
    features = net.conv(net.input([1, 8, 8, 3]), 4, activation=activation)
    padded = net("PADV2", features, [[0, 0], [1, 1], [1, 1], [0, 0]], np.float32(pad), shape=[1, 10, 10, 4])
    model, x = net.build(net.conv(net("MAX_POOL_2D", padded, shape=[1, 4, 4, 4], **POOL), 4)), normal(16, 8, 8, 3)
    content = quantized(model, x, integer_only=integer_only)
    assert not float_ops(content)
    assert tracking(model, content, x) > 30


def attention(form, huge):
    net = Net()
    x, hidden = net.input([1, 8, 16]), net.input([1, 1, 8], dtype="bool" if form == "select" else "float32")
    scores = net("BATCH_MATMUL", net.dense(x, 4), net.dense(x, 4), shape=[1, 8, 8], adjY=True)
    if form == "product":
        scores = net("ADD", scores, net("MUL", hidden, np.float32(huge)))
    elif form == "complement":
        scores = net("SUB", scores, net("MUL", net("SUB", 1.0, net("SUB", 1.0, hidden)), np.float32(-huge)))
    elif form == "select":
        scores = net("SELECT_V2", hidden, np.float32(huge), scores)
    elif form == "given":
        scores = net("ADD", scores, hidden)
    elif form == "constant":
        scores = net("ADD", scores, np.where(np.arange(8) >= 5, huge, 0).astype(np.float32))
    return net.build(net("SOFTMAX", scores, beta=1.0))


@strictly
@pytest.mark.parametrize(
    ("form", "huge"),
    [
        *((form, huge) for form in ("product", "complement", "given") for huge in (-1e4, -1e9, -3.4e38)),
        *((form, huge) for form in ("select", "constant") for huge in (-1e9, -np.inf)),
        ("given", -np.inf),
    ],
)
def test_masked_attention_weights_are_zero_and_the_others_accurate(form, huge, integer_only):
    x, hidden = normal(24, 8, 16) / 2, np.zeros((24, 1, 8), np.float32)
    hidden[..., 5:] = huge if form == "given" else 1
    model = attention(form, huge)
    inputs = (x, hidden > 0 if form == "select" else hidden)
    content = quantized(model, *inputs, integer_only=integer_only)
    for xnnpack in (True, False):
        assert not run(content, *inputs, xnnpack=xnnpack)[0][..., 5:].any()
    unmasked, unused = attention("none", huge), normal(24, 1, 8)
    assert tracking(model, content, *inputs) > tracking(unmasked, quantized(unmasked, x, unused), x, unused) - 3


def detector():
    net = Net()
    x = net.input([1, 16])
    boxes, scores = net("MUL", net("LOGISTIC", net.dense(x, 4)), 640.0), net("LOGISTIC", net.dense(x, 4))
    return net.build(net("CONCATENATION", boxes, scores, shape=[1, 8], axis=1, name="head"))


@kernels
def test_scores_beside_boxes_keep_their_own_bits(xnnpack):
    model, x = detector(), normal(32, 16)
    (expected,), (actual,) = run(model, x), run(quantized(model, x), x, xnnpack=xnnpack)
    assert min(sqnr(expected[..., part], actual[..., part]) for part in (slice(4), slice(4, 8))) > 35


@pytest.mark.parametrize(
    ("options", "remedy"),
    [({"io": "int8"}, '`io="float"`'), ({"integer_only": True}, "leaving out `integer_only=True`")],
)
def test_scores_joined_to_boxes_in_integers_get_a_warning(options, remedy):
    (warning,) = [text for text in quantization(detector(), normal(32, 16), **options).warnings if "head joins" in text]
    assert "CONCATENATION" in warning and remedy in warning and "`split_outputs=True`" in warning


@kernels
@pytest.mark.parametrize("per_tensor", [False, True])
def test_a_channel_with_dead_weights_still_gives_its_bias(xnnpack, per_tensor):
    net = Net()
    weights = net.normal(4, 1, 1, 4, scale=0.3)
    weights[2] = 1e-12
    model = net.build(net.conv(net.input([1, 2, 2, 4]), weights=weights, bias=np.ones(4, np.float32)))
    x = normal(16, 2, 2, 4)
    (actual,) = run(quantized(model, x, per_tensor=per_tensor), x, xnnpack=xnnpack)
    np.testing.assert_allclose(actual[..., 2], 1, atol=0.02)


@strictly
@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
@pytest.mark.parametrize("reader", ["ADD", "SUB", "MUL", "CONV_2D", "SQUARED_DIFFERENCE", "SOFTMAX", "CONCATENATION"])
def test_a_tensor_that_was_always_zero(reader, size, integer_only):
    net = Net()
    x = net.input([1, 4, 4, 4])
    dead = net.conv(x, 4, activation=codes.RELU, bias=np.full(4, -50 * size, np.float32))
    readers = {
        "CONV_2D": lambda: net.conv(dead, 4, bias=net.normal(4, scale=size)),
        "SOFTMAX": lambda: net("MUL", net("SOFTMAX", dead, beta=1.0), x),
        "MUL": lambda: net("ADD", net("MUL", dead, x), x),
        "CONCATENATION": lambda: net.conv(net(reader, dead, x, axis=3, shape=[1, 4, 4, 8]), 4),
    }
    model = net.build(readers.get(reader, lambda: net(reader, dead, x))())
    samples = normal(16, 4, 4, 4) * np.float32(size)
    assert tracking(model, quantized(model, samples, integer_only=integer_only), samples) > 25


@strictly
def test_a_sum_that_always_cancels(integer_only):
    net = Net()
    x = net.input([1, 8])
    model, samples = net.build(net("ADD", net("SUB", x, x), net.dense(x, 8))), normal(16, 8) * 1000
    assert tracking(model, quantized(model, samples, integer_only=integer_only), samples) > 30


def layer_norm(form):
    net = Net()
    x = net.input([1, 4, 32])

    def mean(values):
        return net("MEAN", values, [2], shape=[1, 4, 1], keepDims=True)

    centre = mean(x)
    centred = net("SUB", x, centre)
    squares = net("MUL", centred, centred) if form == "division" else net("SQUARED_DIFFERENCE", x, centre)
    variance = net("ADD", mean(squares), 1e-5)
    if form == "division":
        normed = net("DIV", centred, net("SQRT", variance))
    elif form == "keras":
        gain = net("MUL", net("RSQRT", variance), 1 + net.normal(32, scale=0.1), shape=x.shape)
        normed = net("ADD", net("MUL", x, gain), net("SUB", net.normal(32, scale=0.1), net("MUL", centre, gain)))
    else:
        normed = net("MUL", centred, net("RSQRT", variance))
    return net.build(net.dense(normed, 16))


def nearly_constant_rows():
    x = normal(16, 4, 32)
    x[:, 0] = 2 + x[:, 0] / 100
    return x


@pytest.mark.parametrize("form", ["plain", "keras", "division"])
def test_a_layer_norm_of_a_nearly_constant_row_is_accurate(form):
    model, x = layer_norm(form), nearly_constant_rows()
    result = quantization(model, x)
    assert tracking(model, result.to_bytes(), x) > 30
    assert "FULLY_CONNECTED" not in float_ops(result.to_bytes())
    assert any("normalization" in op.reason for op in result.ops)


@kernels
@pytest.mark.parametrize("form", ["plain", "keras", "division"])
def test_a_layer_norm_forced_into_integers_runs_and_warns(form, xnnpack):
    result = quantization(layer_norm(form), nearly_constant_rows(), integer_only=True)
    assert not float_ops(result.to_bytes())
    assert any("normalization" in warning for warning in result.warnings)
    constant = np.zeros((1, 4, 32), np.float32)
    assert np.isfinite(
        run(result.to_bytes(), np.concatenate([nearly_constant_rows(), constant]), xnnpack=xnnpack)
    ).all()


def six_decades(kind):
    net = Net()
    x = net.input([1, 32])
    energy = net("ADD", net("MUL", x, x), 1e-6)
    wide = net("LOG", energy, name="wide") if kind == "LOG" else net("DIV", net("MUL", x, x), energy, name="wide")
    return net.build(net.dense(wide, 8)), (10 ** np.random.default_rng(0).uniform(-3, 0, (16, 32))).astype(np.float32)


@pytest.mark.parametrize("kind", ["LOG", "DIV"])
def test_an_input_that_spans_six_decades_stays_float_and_is_named(kind):
    model, x = six_decades(kind)
    result = quantization(model, x)
    assert tracking(model, result.to_bytes(), x) > 30
    assert {op.precision for op in result.ops if op.type == "FULLY_CONNECTED"} == {"int8"}
    assert "small values" in next(op.reason for op in result.ops if op.name == "wide")


@kernels
@pytest.mark.parametrize("kind", ["LOG", "DIV"])
def test_six_decades_forced_into_integers_run_and_warn(kind, xnnpack):
    model, x = six_decades(kind)
    result = quantization(model, x, integer_only=True)
    assert any(f"{kind} wide" in warning for warning in result.warnings)
    assert np.isfinite(run(result.to_bytes(), np.concatenate([x, 0 * x]), xnnpack=xnnpack)).all()


@kernels
def test_a_quotient_near_zero_stays_near_zero(xnnpack):
    net = Net()
    model = net.build(net("DIV", net.input([1, 64]), net.input([1, 64])))
    inputs = normal(32, 64), np.random.default_rng(0).uniform(0.2, 2, (32, 64)).astype(np.float32)
    (expected,), (actual,) = run(model, *inputs), run(quantized(model, *inputs), *inputs, xnnpack=xnnpack)
    assert np.abs(expected - actual).max() < 0.03 * np.ptp(expected)


def test_a_log_softmax_beyond_the_integer_kernels_range_stays_float():
    net = Net()
    model, x = net.build(net("LOG_SOFTMAX", net.dense(net.input([1, 8]), 8))), normal(16, 8)
    assert not float_ops(quantized(model, x))
    assert tracking(model, quantized(model, x * 20), x * 20) > 35


def shared_layers():
    net = Net()
    small, large = net.input([1, 64]), net.input([1, 64])
    weights, bias = net.constant(net.normal(64, 64, scale=0.1)), net.constant(net.normal(64))
    model = net.build(*(net.dense(x, weights=weights, bias=bias, name=f"from_{x.name}") for x in (small, large)))
    return model, (normal(16, 64), normal(16, 64, seed=2) * 1000)


def test_shared_weights_are_stored_once_and_a_shared_bias_is_right_for_both():
    model, inputs = shared_layers()
    content = quantized(model, *inputs)
    assert tracking(model, content, *inputs) > 30
    first, second = (op.input(1).values.tobytes() for op in load(content).ops() if op.kind == "FULLY_CONNECTED")
    assert first == second and content.count(first) == 1


def test_weights_shared_by_a_float_and_an_integer_layer():
    model, inputs = shared_layers()
    content = quantized(model, *inputs, keep_float="from_x1")
    assert float_ops(content) == ["FULLY_CONNECTED"] and kinds(content).count("FULLY_CONNECTED") == 2
    assert tracking(model, content, *inputs) > 30


@strictly
def test_one_constant_as_weights_as_an_addend_and_as_part_of_a_concatenation(integer_only):
    net = Net()
    x, constant = net.input([4, 4]), net.constant(net.normal(4, 4))
    joined = net("CONCATENATION", net("MUL", x, 4.0), constant, shape=[8, 4])
    model = net.build(net.dense(x, weights=constant), net("ADD", net("TANH", x), constant), net.dense(joined, 4))
    samples = normal(16, 4, 4)
    assert tracking(model, quantized(model, samples, integer_only=integer_only), samples) > 28


def test_int16_holds_inputs_a_little_beyond_those_of_the_calibration():
    net = Net()
    x = net.input([1, 8])
    model, samples = net.build(net("ADD", x, net("MUL", x, 0.5))), normal(8, 8)
    assert tracking(model, quantized(model, samples, scheme="int16"), 1.2 * samples) > 70


@pytest.mark.parametrize("gain", [None, 0.5])
def test_the_highest_scores_of_a_sigmoid_are_never_clipped(gain):
    net = Net()
    x = net.input([1, 4000])
    model = net.build(net("RESHAPE", net("LOGISTIC", net("MUL", x, gain) if gain else x), [1, 4000]))
    logits = normal(64, 4000) - 4
    logits[:8, 7] = 5
    (score,) = run(quantized(model, logits, ranges="percentile"), logits[:1])
    assert score.max() == pytest.approx(1 / (1 + np.exp(-5 * (gain or 1))), abs=0.01)


def test_a_head_that_saw_no_object_can_still_report_one():
    net = Net()
    weights = np.full((1, 1, 1, 2), 8, "f")
    head = net.conv(net.input([1, 16, 16, 2]), weights=weights, bias=np.float32([-11]))
    model = net.build(net("LOGISTIC", head))
    # Only one of the two channels is ever high in a place.
    first = np.random.default_rng(0).uniform(-1, 1, (64, 16, 16, 1))
    samples = np.concatenate([first, np.roll(first, 1, axis=0).clip(max=1 - first)], axis=-1, dtype="f")
    content = quantized(model, samples, recipe=Recipe(rules=[Rule(op="LOGISTIC", precision="float")]))
    assert run(model, samples)[0].max() < 0.05
    assert run(content, np.ones((1, 16, 16, 2), "f"))[0].min() > 0.9


def test_the_largest_logits_are_never_clipped():
    net = Net()
    model = net.build(net("SOFTMAX", net("RESHAPE", net.input([1, 4000]), [1, 4000]), beta=1.0))
    logits = normal(64, 4000)
    logits[0, 7] = 12
    content = quantized(model, logits, ranges="percentile")
    (softmax,) = (op for op in load(content).ops() if op.kind == "SOFTMAX")
    assert softmax.input(0).affine.range.high > 11.9
