"""The forms that CMSIS-NN and ESP-NN get wrong are absent from results for Micro, and the numbers stay right."""

import itertools
import math

import numpy as np
import pytest

from quantkit import QuantkitError, Recipe, Rule
from quantkit.graph import codes
from quantkit.targets.transposes import transpose_steps
from tests.builder import Net, kinds, load, normal, quantization, quantized
from tests.networks import by_name, layers, quantize
from tests.runtimes import python_for


def unsafe_forms(content):
    found = []
    for op in filter(lambda op: op.inputs, load(content).ops()):
        data = op.input(2 if op.kind == "TRANSPOSE_CONV" else 0)
        weights = op.optional(1)
        scales = len(weights.quantization.scales) if weights and weights.quantization else 0
        other_depth = bool(weights) and weights.shape[-1:] != data.shape[-1:]
        unsafe = {
            "FULLY_CONNECTED": (scales > 1 and data.dtype == "int16") or (scales == 1 and len(data.shape) > 2),
            "CONV_2D": other_depth,
            "DEPTHWISE_CONV_2D": other_depth and weights.dtype == "int4",
            "TRANSPOSE_CONV": data.dtype == "int16" and op.activation,
            "TRANSPOSE": data.dtype == "int8" and len(data.shape) > 4,
        }
        if op.kind == "FULLY_CONNECTED" and data.dtype == "int8":  # On the ESP32-S3, each row must be aligned.
            unsafe[op.kind] |= data.size > weights.shape[1] > 8 and weights.shape[1] % 8 > 0
        if unsafe.get(op.kind):
            found.append(op.kind)
    return found


def dense(*shape, gains=1):
    def build(net):
        weights = net.normal(6, shape[-1]) * np.float32(gains)
        return net.dense(net.input(shape), weights=weights, activation=codes.RELU, name="it")

    return build


def grouped(groups, inputs_each, outputs_each):
    def build(net):
        weights = net.normal(groups * outputs_each, 3, 3, inputs_each)
        image = net.input((1, 5, 5, groups * inputs_each))
        return net.conv(image, weights=weights, stride=2, activation=codes.RELU, name="it")

    return build


def multiplying_depthwise(net):
    return net.depthwise(net.input((1, 4, 4, 3)), weights=net.normal(1, 3, 3, 9), name="it")


def transposed_convolution(activation):
    def build(net):
        shape = (1, 4, 4, 3)
        options = {"strideH": 2, "strideW": 2, "fusedActivationFunction": activation}
        operands = list(shape), net.normal(3, 3, 3, 4, scale=2), net.input((1, 2, 2, 4)), net.normal(3)
        result = net("TRANSPOSE_CONV", *operands, shape=shape, name="it", **options)
        # Joined with larger values, the result's range no longer does the clamping.
        return net("CONCATENATION", result, net("MUL", result, -1.5), shape=(2, 4, 4, 3), axis=0)

    return build


def transpose(shape, order):
    return lambda net: net("TRANSPOSE", net.input(shape), order, shape=[shape[axis] for axis in order], name="it")


UNEVEN = [[1], [0.01], [0.01], [0.01], [0.01], [0.01]]
INT16 = {"scheme": "int16"}
FOUR_BITS = {"recipe": Recipe(rules=[Rule(op="*CONV_2D", weight_bits=4)])}
FORMS = {
    "int16 dense": (dense(2, 16), INT16),
    "int16 dense, uneven": (dense(1, 3, 16, gains=UNEVEN), INT16),
    "int16 dense, rank 3": (dense(1, 3, 16), INT16),
    "per-tensor dense, rank 3": (dense(1, 3, 16), {"per_tensor": True}),
    "unaligned rows": (dense(1, 3, 13), {}),
    "unaligned rows, per tensor": (dense(4, 20), {"per_tensor": True}),
    "grouped": (grouped(2, 3, 2), {}),
    "grouped, int16": (grouped(2, 3, 2), INT16),
    "grouped, 4 bits": (grouped(3, 3, 1), FOUR_BITS),
    "grouped, many": (grouped(21, 2, 1), {"per_tensor": True}),
    "grouped by channel": (grouped(4, 1, 3), FOUR_BITS),
    "depthwise, 4 bits": (multiplying_depthwise, FOUR_BITS),
    "transposed RELU": (transposed_convolution(codes.RELU), INT16),
    "transposed RELU6": (transposed_convolution(codes.RELU6), INT16),
    "transposed RELU_N1_TO_1": (transposed_convolution(codes.RELU_N1_TO_1), INT16),
    "channel shuffle": (transpose((1, 3, 3, 2, 4), [0, 1, 2, 4, 3]), {}),
    "reversal": (transpose((2, 3, 2, 3, 4), [4, 3, 2, 1, 0]), {}),
    "no movement": (transpose((1, 3, 1, 2, 4), [2, 1, 0, 3, 4]), {}),
}


def network(build):
    net = Net()
    output = build(net)
    return net.build(output), normal(8, *net.inputs[0].shape)


@pytest.mark.parametrize("form", FORMS)
def test_result_for_micro_is_safe_and_right_on_micro(form):
    python_for("micro")
    build, options = FORMS[form]
    result = quantization(*network(build), target="micro", **options)
    assert not unsafe_forms(result.to_bytes())
    assert result.comparison.runtime == "micro"
    assert result.comparison.sqnr_db > (15 if options is FOUR_BITS else 30)
    assert by_name(result, "precision")["it"] == options.get("scheme", "int8")


def test_int16_dense_layer_has_one_scale_unless_its_channels_are_uneven():
    even = quantize(network(dense(2, 16)), target="micro", scheme="int16")
    assert kinds(even.to_bytes()) == ["FULLY_CONNECTED"] and "CMSIS-NN" in by_name(even, "reason")["it"]
    uneven = quantize(network(dense(2, 16, gains=UNEVEN)), target="micro", scheme="int16")
    assert [(layer.op.kind, len(layer.weights.quantization.scales)) for layer in layers(uneven)] == [("CONV_2D", 6)]


def test_depthwise_layer_with_a_multiplier_keeps_8_bits():
    result = quantize(network(multiplying_depthwise), target="micro", **FOUR_BITS)
    assert by_name(result, "weight_bits")["it"] == 8 and "depth multiplier" in by_name(result, "reason")["it"]


def test_transpose_with_a_computed_order_is_refused():
    net = Net()
    output = net("TRANSPOSE", net.input((2,) * 5), net.input([5], dtype="int32"), name="it")
    orders = np.tile(np.arange(5, dtype=np.int32), (4, 1))
    with pytest.raises(QuantkitError, match=r"TRANSPOSE it has 5 axes.*`keep_float="):
        quantization(net.build(output), normal(4, *(2,) * 5), orders, target="micro")


@pytest.mark.parametrize("shape", [(2, 3, 4, 5, 6), (1, 2, 3, 1, 4), (2, 3, 2, 3, 2, 2)])
def test_steps_equal_every_transpose(shape):
    values = np.arange(math.prod(shape)).reshape(shape)
    for order in itertools.permutations(range(len(shape))):
        moved = values
        for step_shape, step_order in transpose_steps(shape, order):
            assert len(step_shape) <= 4
            moved = moved.reshape(step_shape).transpose(step_order)
        assert np.array_equal(moved.ravel(), values.transpose(order).ravel())


@pytest.mark.parametrize(("shape", "target"), [((1, 13), "micro"), ((1, 3, 16), "micro"), ((1, 3, 13), "ethos-u")])
def test_rows_are_padded_only_where_an_esp32_s3_could_find_them_unaligned(shape, target):
    assert "PAD" not in kinds(quantized(*network(dense(*shape)), target=target))
