"""Weights that came quantized get the form that is asked for, and a run that would change nothing is an error."""

import numpy as np
import pytest

import quantkit
from quantkit import QuantkitError
from quantkit.graph.model import Quantization
from tests.builder import Net, load, normal, tracking
from tests.diagnosis import planted
from tests.language.decoders import Tiny, kl, token_ids
from tests.networks import layers

SAMPLES = normal(32, 64)


def two_layers():
    net = Net()
    return net.build(net.dense(net.dense(net.input([1, 64]), 64), 32))


def narrowed(scheme, **options):
    return quantkit.quantize(two_layers(), scheme=scheme, **options).to_bytes()


def is_rounded_twice(result):
    return any("A float export is the better start" in warning for warning in result.warnings)


@pytest.mark.parametrize("source", ["dynamic", "weight-only"])
@pytest.mark.parametrize("scheme", ["dynamic", "weight-only", "int8"])
def test_8_bit_weights_get_4(source, scheme):
    result = quantkit.quantize(narrowed(source), SAMPLES, scheme=scheme, weight_bits=4, effort="fast")
    assert [layer.weights.dtype for layer in layers(result)] == ["int4", "int4"]
    assert is_rounded_twice(result) and tracking(two_layers(), result.to_bytes(), SAMPLES) > 15


def test_they_get_the_scales_that_are_asked_for():
    blocks = quantkit.quantize(narrowed("dynamic", weight_bits=4), scheme="dynamic", weight_bits=4, block_size=32)
    assert [layer.weights.quantization.details.blockSize for layer in layers(blocks)] == [32, 32]
    one_scale = quantkit.quantize(narrowed("dynamic"), scheme="dynamic", per_tensor=True)
    assert [len(layer.weights.quantization.scales) for layer in layers(one_scale)] == [1, 1]


def test_weights_that_are_as_asked_keep_their_integers():
    source = narrowed("dynamic")
    result = quantkit.quantize(source, SAMPLES, effort="fast")
    for op, layer in zip(load(source).ops(), layers(result), strict=True):
        assert np.array_equal(op.input(1).values, layer.weights.values)
    assert not is_rounded_twice(result)


def test_a_table_that_is_gathered_as_integers_gets_4_bits():
    net = Net()
    table = net.constant(net.random.integers(-127, 128, (200, 64), np.int8))
    rows = net("GATHER", table, net.input([1, 4], dtype="int32"), shape=(1, 4, 64), dtype="int8")
    table.quantization = rows.quantization = Quantization.symmetric(np.float32([0.01]))
    model = net.build(net("TANH", net("DEQUANTIZE", rows, shape=rows.shape)))
    result = quantkit.quantize(model, scheme="dynamic", weight_bits=4)
    assert [layer.weights.dtype for layer in layers(result)] == ["int4"]
    assert tracking(model, result.to_bytes(), np.arange(32).reshape(8, 4)) > 18


@pytest.mark.parametrize("text", [None, token_ids(20, 48)], ids=["no samples", "text"])
def test_a_decoders_signatures_still_share_their_weights(text):
    model = Tiny(blocks=1).build()
    options = {"scheme": "dynamic", "weight_bits": 4, "block_size": 32, "samples": 8, "jobs": 1}
    direct = quantkit.quantize(model, text, **options)
    again = quantkit.quantize(quantkit.quantize(model, scheme="dynamic", effort="fast").to_bytes(), text, **options)
    assert [layer.weights.dtype for layer in layers(again)] == [layer.weights.dtype for layer in layers(direct)]
    assert again.size_bytes < 1.05 * direct.size_bytes
    windows = token_ids(4, 24, seed=2)
    assert kl(model, again.to_bytes(), windows) < 1.5 * kl(model, direct.to_bytes(), windows)


def test_the_small_layers_of_a_rotated_decoder_keep_8_bits():
    rotated = quantkit.quantize(Tiny(blocks=3).build(), scheme="dynamic").to_bytes()
    again = quantkit.quantize(rotated, scheme="dynamic", weight_bits=4)
    assert {op.weight_bits for op in again.ops if op.name == "rotated_gain"} == {8}
    assert {op.weight_bits for op in again.ops if op.name == "logits"} == {4}


@pytest.mark.parametrize("options", [{}, {"weight_bits": 4}])
@pytest.mark.parametrize("scheme", ["dynamic", "weight-only"])
def test_asking_for_what_the_file_already_is_is_an_error(scheme, options):
    with pytest.raises(QuantkitError, match="already quantized"):
        quantkit.quantize(narrowed(scheme, **options), scheme=scheme, **options)


def test_a_model_with_nothing_to_quantize_is_an_error():
    net = Net()
    model = net.build(net("SIN", net.input([1, 4])))
    with pytest.raises(QuantkitError, match=r"(?s)Nothing would be quantized.*SIN.*no integer kernel"):
        quantkit.quantize(model, normal(8, 4))
    with pytest.raises(QuantkitError, match="Nothing would be quantized"):
        quantkit.quantize(model, scheme="float16")


def test_fewer_bits_that_no_weights_can_take_are_an_error_and_otherwise_have_a_reason():
    net = Net()
    cells = net.lstm(net.input([1, 5, 4]), 8)
    with pytest.raises(QuantkitError, match=r"(?s)No weights would get 4 bits.*LSTM"):
        quantkit.quantize(net.build(cells), scheme="dynamic", weight_bits=4)
    lstm, head = quantkit.quantize(net.build(net.dense(cells, 4)), scheme="dynamic", weight_bits=4).ops
    assert (lstm.weight_bits, head.weight_bits) == (8, 4) and "fewer than 8 bits" in lstm.reason


def test_channels_are_equalized_although_the_source_rounds_its_activations():
    model, samples = planted.chain(planted.uneven_channels), planted.samples(64)
    source = quantkit.quantize(model, scheme="dynamic").to_bytes()
    steps = quantkit.quantize(source, samples, per_tensor=True, rescue=False).steps
    assert not [skip for step in steps for skip in step.skipped if "would have changed" in skip.reason]
    assert any(step.kept and "equalization" in step.name for step in steps)
