"""Schemes, weight forms and the types of inputs and outputs, through the public interface."""

import numpy as np
import pytest

import quantkit
from quantkit import QuantkitError, Recipe, Rule
from tests.builder import Net, float_ops, interpreter, normal, run, worst_sqnr
from tests.networks import by_name, cnn, embedding, layers, quantize
from tests.runtimes import python_for

RUNTIMES = ("litert", "tflite-runtime", "micro")


def sqnr_of(network, result):
    model, samples = network() if callable(network) else network
    return min(worst_sqnr(model, result.to_bytes(), samples, xnnpack=xnnpack) for xnnpack in (True, False))


def on_target(network, target, **options):
    result = quantize(network, target=target, runtime_python=python_for(target), **options)
    assert result.comparison.runtime == target
    return result


@pytest.mark.parametrize(
    ("scheme", "data", "weights", "bias", "least_db", "share"),
    [
        ("int8", "int8", "int8", "int32", 28, 0.3),
        ("int16", "int16", "int8", "int64", 37, 0.3),
        ("dynamic", "float32", "int8", "float32", 32, 0.3),
        ("weight-only", "float32", "int8", "float32", 37, 0.3),
        ("float16", "float32", "float16", "float32", 62, 0.52),
    ],
)
def test_scheme_stores_what_it_promises(scheme, data, weights, bias, least_db, share):
    result = quantize(cnn, scheme=scheme)
    assert {(x.data.dtype, x.weights.dtype, x.bias.dtype) for x in layers(result)} == {(data, weights, bias)}
    assert {x.weights in x.op.inputs for x in layers(result)} == {scheme not in ("weight-only", "float16")}
    assert bool(float_ops(result.to_bytes())) == (data == "float32")
    assert sqnr_of(cnn, result) > least_db
    assert result.size_bytes < share * result.float_bytes


@pytest.mark.parametrize("scheme", ["dynamic", "weight-only", "float16"])
def test_float_schemes_need_no_samples_and_say_what_was_not_checked(scheme):
    result = quantkit.quantize(cnn()[0], scheme=scheme)
    assert result.comparison is None and "NOT CHECKED" in result.warnings[-1]
    assert sqnr_of(cnn, result) > 32


@pytest.mark.parametrize("scheme", ["int8", "int16"])
def test_integer_schemes_ask_for_samples(scheme):
    with pytest.raises(QuantkitError, match=r'`data=...`.*`scheme="dynamic"`'):
        quantkit.quantize(cnn()[0], scheme=scheme)


@pytest.mark.parametrize("scheme", ["weight-only", "float16"])
def test_large_constants_of_other_ops_shrink_too(scheme):
    net = Net()
    network = net.build(net("ADD", net.input((1, 64, 64)), net.normal(1, 64, 64))), normal(4, 64, 64)
    result = quantize(network, scheme=scheme)
    assert result.size_bytes < 0.6 * result.float_bytes and sqnr_of(network, result) > 40


def test_weights_beyond_float16_stay_float():
    net = Net()
    x = net.dense(net.input((1, 8)), weights=net.normal(8, 8, scale=1e6), name="huge")
    network = net.build(net.dense(x, 4, name="usual")), normal(8, 8)
    result = quantize(network, scheme="float16")
    assert by_name(result, "precision") == {"huge": "float", "usual": "float16"}
    assert sqnr_of(network, result) > 60


@pytest.mark.parametrize("scheme", ["int8", "int16", "dynamic", "weight-only"])
def test_four_bits_spare_the_first_and_the_depthwise_layer(scheme):
    result = quantize(cnn, scheme=scheme, weight_bits=4)
    # XNNPACK takes an int8 or dynamic convolution only with 8-bit weights, and this one is a small share of them.
    convolution = "int8" if scheme in ("int8", "dynamic") else "int4"
    assert [x.weights.dtype for x in layers(result)] == ["int8", "int8", convolution, "int4", "int4"]
    reasons = by_name(result, "reason")
    assert "first layer" in reasons["stem"] and "depthwise" in reasons["block/depthwise"]
    assert result.size_bytes < 0.18 * result.float_bytes and sqnr_of(cnn, result) > 12


def test_two_bits_go_only_where_a_kernel_exists():
    result = quantize(cnn, weight_bits=2, recipe=Recipe(rules=[Rule(name="block/conv", weight_bits=2)]))
    assert [x.weights.dtype for x in layers(result)] == ["int8", "int8", "int4", "int2", "int2"]
    assert "2-bit" in by_name(result, "reason")["block/conv"]
    assert sqnr_of(cnn, result) > 3


@pytest.mark.parametrize("scheme", ["int8", "int16", "dynamic", "weight-only"])
def test_per_tensor_gives_each_layer_one_scale(scheme):
    result = quantize(cnn, scheme=scheme, per_tensor=True)
    assert {len(set(x.weights.quantization.scales)) for x in layers(result)} == {1}
    assert sqnr_of(cnn, result) > 26


def test_blocks_help_a_row_with_uneven_parts():
    net = Net()
    gains = np.repeat([1, 0.01], 32).astype(np.float32)
    network = net.build(net.dense(net.input((1, 64)), weights=net.normal(8, 64) * gains, activation=1))
    network = network, normal(16, 64) * np.repeat([0, 1], 32).astype(np.float32)
    whole, blocks = (quantize(network, scheme="dynamic", weight_bits=4, block_size=size) for size in (None, 32))
    assert layers(blocks)[0].weights.quantization.details.blockSize == 32
    assert sqnr_of(network, blocks) > sqnr_of(network, whole) + 10


@pytest.mark.parametrize(
    ("options", "dtype", "least_db"),
    [
        ({"scheme": "int8"}, "int8", 30),
        ({"scheme": "int16"}, "int8", 38),
        ({"scheme": "dynamic"}, "int8", 35),
        ({"scheme": "weight-only"}, "int8", 38),
        ({"scheme": "float16"}, "float16", 60),
        ({"scheme": "int8", "weight_bits": 4}, "int4", 14),
        ({"scheme": "dynamic", "weight_bits": 4}, "int4", 14),
        ({"scheme": "dynamic", "weight_bits": 4, "block_size": 32}, "int4", 15),
        ({"scheme": "weight-only", "weight_bits": 2}, "int2", 4),
    ],
)
def test_embedding_tables_shrink(options, dtype, least_db):
    result = quantize(embedding, **options)
    assert layers(result)[0].weights.dtype == dtype
    assert sqnr_of(embedding, result) > least_db


@pytest.mark.parametrize("target", RUNTIMES)
@pytest.mark.parametrize("io", ["float", "int8", "uint8", "int16"])
@pytest.mark.parametrize("scheme", ["int8", "int16"])
def test_any_io_type_goes_with_either_integer_scheme(scheme, io, target):
    result = on_target(cnn, target, scheme=scheme, io=io)
    runtime = interpreter(result.to_bytes())
    ports = (*runtime.get_input_details(), *runtime.get_output_details())
    assert {np.dtype(port["dtype"]).name for port in ports} == {"float32" if io == "float" else io}
    assert result.comparison.sqnr_db > 27


def test_input_range_lets_raw_bytes_in():
    net = Net()
    pixels = np.random.default_rng(0).integers(20, 200, (8, 16)).astype(np.float32)
    (port,) = quantize((net.build(net.dense(net.input((1, 16)), 4)), pixels), io="uint8", input_range=(0, 255)).inputs
    assert (port.dtype, port.scale, port.zero_point) == ("uint8", 1.0, 0)


@pytest.mark.parametrize("target", RUNTIMES)
def test_wide_int16_accumulator_does_not_overflow(target):
    net = Net()
    model = net.build(net("FULLY_CONNECTED", net.input((1, 4096)), np.ones((1, 4096), np.float32), None, shape=(1, 1)))
    samples = np.stack([np.ones(4096, np.float32), -np.ones(4096, np.float32)])
    result = on_target((model, samples), target, scheme="int16")
    assert result.comparison.sqnr_db > 60
    for xnnpack in (True, False):
        np.testing.assert_allclose(
            run(result.to_bytes(), samples, xnnpack=xnnpack)[0].ravel(), [4096, -4096], rtol=1e-3
        )


@pytest.mark.parametrize("scheme", ["int8", "int16", "dynamic", "weight-only"])
@pytest.mark.parametrize("shape", [(5, 7), (3, 9), (5, 6), (1, 33)])
def test_four_bit_weights_of_odd_sizes(scheme, shape):
    net = Net()
    weights = net.random.integers(-7, 8, shape).astype(np.float32)
    weights[:, 0] = 7
    network = net.build(net.dense(net.input((1, shape[1])), weights=weights)), normal(16, shape[1])
    result = quantize(network, scheme=scheme, weight_bits=4)
    assert layers(result)[0].weights.dtype == "int4"
    assert sqnr_of(network, result) > 33


def test_a_block_of_tiny_weights_loads_under_xnnpack():
    net = Net()
    weights = net.normal(8, 96) * np.repeat([1, 1e-9, 0], 32).astype(np.float32)
    network = net.build(net.dense(net.input((1, 96)), weights=weights)), normal(16, 96)
    result = quantize(network, scheme="dynamic", weight_bits=4, block_size=32)
    assert result.deployment.unaccelerated == ()
    assert sqnr_of(network, result) > 17


def only_convolutions():
    net = Net()
    return net.build(net.conv(net.input((1, 4, 4, 8)), 8, name="lonely")), normal(4, 4, 4, 8)


@pytest.mark.parametrize(
    ("network", "options", "message"),
    [
        (cnn, {"weight_bits": 3}, r'head/hidden.*3-bit.*`weight_bits=4`.*`target="micro"`'),
        (cnn, {"target": "ethos-u", "weight_bits": 4}, r'head/hidden.*compiler.*`weight_bits=8`.*`target="litert"`'),
        (cnn, {"target": "tflite-runtime", "scheme": "int16", "weight_bits": 4}, r'head/hidden.*`scheme="int8"`'),
        (only_convolutions, {"weight_bits": 2}, r'CONV_2D lonely.*`weight_bits=4`.*`scheme="weight-only"`'),
        (cnn, {"scheme": "dynamic", "weight_bits": 4, "block_size": 48}, r"512 weights.*`block_size=32`"),
        (
            cnn,
            {"scheme": "dynamic", "weight_bits": 4, "block_size": 32, "target": "tflite-runtime"},
            '`target="litert"`',
        ),
        (cnn, {"block_size": 32}, '`scheme="dynamic"` and `weight_bits=4`'),
        (cnn, {"block_size": 32, "per_tensor": True}, "contradict"),
        (cnn, {"scheme": "dynamic", "target": "micro"}, r'CONV_2D stem.*`scheme="int8"`'),
        (cnn, {"scheme": "float16", "target": "micro"}, r'CONV_2D stem.*`scheme="int8"`'),
        (cnn, {"scheme": "weight-only", "target": "ethos-u"}, "only in integers"),
        (cnn, {"scheme": "float16", "weight_bits": 4}, "no integer weights"),
        (cnn, {"scheme": "dynamic", "io": "int8"}, "computes in float"),
        (cnn, {"input_range": (0, 255)}, 'Try `io="int8"`'),
        (cnn, {"weight_bits": 5}, "one of 8, 4, 3, 2"),
    ],
)
def test_refusal_names_the_cause_and_what_would_work(network, options, message):
    with pytest.raises(QuantkitError, match=f"(?s){message}"):
        quantize(network, **options)
