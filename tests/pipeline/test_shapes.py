"""Files whose stored shapes are placeholders, or missing."""

from dataclasses import replace

import numpy as np
import pytest
from flatbuffers import flexbuffers

import quantkit
from quantkit.formats.exporter import model_bytes
from quantkit.graph import codes
from tests.builder import Net, call, float_ops, interpreter, load, normal, quantization, sqnr, tracking
from tests.runtimes import python_for


def dilated(batch=-1):
    """A dilated convolution as converters write it. With a free batch size, they store 1 where the truth is 4."""
    net = Net()
    x = net.input([batch, 8, 8, 2])
    spread = net("SPACE_TO_BATCH_ND", x, [2, 2], [[2, 2], [2, 2]], shape=[1, 6, 6, 2])
    weights = net.normal(3, 3, 3, 2, scale=0.3), net.normal(3)
    filtered = net("CONV_2D", spread, *weights, shape=[1, 4, 4, 3], padding=codes.VALID, strideH=1, strideW=1)
    result = net("BATCH_TO_SPACE_ND", filtered, [2, 2], [[0, 0], [0, 0]], shape=[1, 8, 8, 3])
    for tensor in (spread, filtered, result) if batch == -1 else ():
        tensor.shape_signature = (-1, *tensor.shape[1:])
    return net.build(result)


@pytest.mark.parametrize("batch", [1, -1])
def test_the_file_holds_true_shapes(batch):
    content = quantization(dilated(batch), normal(8, 8, 8, 2)).to_bytes()
    (conv,) = (op for op in load(content).ops() if op.kind == "CONV_2D")
    assert (conv.output.shape, conv.output.dimensions[0]) == ((4, 4, 4, 3), 4 if batch == 1 else -1)


def test_micro_which_believes_the_stored_shapes_gives_the_right_numbers():
    python_for("micro")
    samples = normal(8, 8, 8, 2)
    result = quantization(dilated(), samples, target="micro")
    assert quantkit.compare(dilated(), result, samples, runtime="micro", jobs=1).outputs[0].sqnr_db > 30


def without_shapes(content):
    model = load(content)
    for tensor in (tensor for op in model.ops() for tensor in op.outputs):
        tensor.shape = ()
    return model_bytes(model)


def small_cnn():
    net = Net()
    x = net.depthwise(net("HARD_SWISH", net.conv(net.input([1, 6, 6, 2]), 4)), activation=codes.RELU)
    flat = net("RESHAPE", net.conv(x, 4, stride=2), [1, -1], shape=[1, 36])
    return net.build(net("SOFTMAX", net.dense(flat, 5), beta=1.0))


@pytest.mark.parametrize("options", [{"effort": "balanced"}, {"scheme": "dynamic"}])
def test_a_file_with_no_shapes_gives_the_same_result_as_one_with_them(options):
    samples = normal(16, 6, 6, 2)
    results = [quantization(model, samples, **options) for model in (small_cnn(), without_shapes(small_cnn()))]
    assert results[0].to_bytes() == results[1].to_bytes()
    assert quantkit.inspect(without_shapes(small_cnn())).outputs[0].shape == (1, 5)


def test_shapes_that_only_values_decide():
    net = Net()
    x = net.input([1, 12, 4])
    kept = net("WHERE", net("GREATER_EQUAL", net.input([12]), 0.0, dtype="bool"), dtype="int64")
    rows = net("GATHER_ND", net("RESHAPE", x, [12, 4]), kept)
    layer = net("FULLY_CONNECTED", rows, net.normal(3, 4), net.normal(3))
    model = without_shapes(net.build(net("SUM", layer, [0])))
    inputs = normal(16, 12, 4), normal(16, 12, seed=2)
    result = quantization(model, *inputs, ranges="mse")
    assert "FULLY_CONNECTED" not in float_ops(result.to_bytes())
    assert tracking(model, result.to_bytes(), *inputs) > 25


def keyword_spotter():
    """The runtime's own audio ops. Their sample rate is an input, and old converters gave their outputs no shape."""
    net = Net()

    def custom(name, *inputs, **options):
        result = net("CUSTOM", *inputs)
        net.ops[-1] = replace(net.ops[-1], custom_code=name, custom_options=bytes(flexbuffers.Dumps(options)))
        return result

    audio, rate = net.input([800, 1], "audio"), net.input([1], "rate", "int32")
    spectrogram = custom("AudioSpectrogram", audio, window_size=200, stride=100, magnitude_squared=True)
    limits = {"upper_frequency_limit": 3800, "lower_frequency_limit": 100}
    features = custom("Mfcc", spectrogram, rate, filterbank_channel_count=12, dct_coefficient_count=8, **limits)
    image = net("RESHAPE", features, [1, 7, 8, 1], shape=[1, 7, 8, 1])
    flat = net("RESHAPE", net.conv(image, 4, activation=codes.RELU), [1, -1], shape=[1, 224])
    return without_shapes(net.build(net.dense(flat, 3)))


def test_the_audio_ops_and_their_sample_rate_pass_through():
    model, clips = keyword_spotter(), normal(16, 800, 1) * 0.1
    result = quantization(model, clips, np.full((16, 1), 8000, np.int32), effort="balanced")
    assert float_ops(result.to_bytes()) == ["AudioSpectrogram", "Mfcc"]
    assert result.inputs[1].dtype == "int32"
    expected, actual = (call(interpreter(content), clips[0], 8000)[0] for content in (model, result.to_bytes()))
    assert sqnr(expected, actual) > 25


def test_the_audio_ops_need_no_samples_for_narrow_weights():
    assert "dynamic" in {op.precision for op in quantization(keyword_spotter(), scheme="dynamic").ops}
