"""For each rewrite rule, a strategy that draws a small graph on which it must fire.

A strategy has the rule's name. It adds ops to a `Case`, and returns the graph's output.
"""

import math
import struct

import numpy as np
from hypothesis import strategies as st

from quantkit.graph import codes
from quantkit.graph.model import Quantization
from quantkit.kernels.affine import Range, covering
from quantkit.ops.layers import WeightFormat, layer_of
from quantkit.ops.table import ARITHMETIC, COMPARISONS, EXTREMES, SELECTS
from quantkit.passes.substitution import MEDIAPIPE_TRANSPOSE_CONV
from quantkit.rewrite.casts import retype
from quantkit.rewrite.weights import set_bias, set_weights
from tests.builder import Net

FLOAT_CASES = {}
INTEGER_CASES = {}
SAMPLES = 3
CLAMPS = (codes.RELU, codes.RELU6, codes.RELU_N1_TO_1)


def floats(strategy):
    return FLOAT_CASES.setdefault(strategy.__name__, strategy)


def integers(strategy):
    """The output is left float. The test gives it the type of `case.dtype`, and a range that holds its values."""
    return INTEGER_CASES.setdefault(strategy.__name__, strategy)


class Case(Net):
    def __init__(self, data):
        self.draw = data.draw
        super().__init__(seed=self.size(0, 1000))
        self.samples = []
        self.dtype = "float32"

    def size(self, low=1, high=5):
        return self.draw(st.integers(low, high))

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def shape(self, min_rank=1, max_rank=4):
        return tuple(self.size() for _ in range(self.size(min_rank, max_rank)))

    def image(self, channels=None):
        return 1, self.size(2), self.size(2), channels or self.size()

    def clamp(self):
        return self.pick(codes.NO_ACTIVATION, *CLAMPS)

    def given(self, values):
        """An input with these samples."""
        self.samples.append(values)
        return self.input(values.shape[1:], dtype=values.dtype.name)

    def values(self, shape):
        return self.given(self.normal(SAMPLES, *shape, scale=3))

    def quantized(self, shape, *dtypes, low=-2, high=3):
        """An input whose samples lie on its grid. A float one's rows span an int8 grid, as a dynamic layer needs."""
        self.dtype = self.pick(*dtypes)
        affine = covering(Range(low, high), self.dtype.replace("float32", "int8"))
        values = self.random.uniform(low, high, (SAMPLES, *shape))
        if self.dtype == "float32":
            values[..., :2] = affine.range
        tensor = self.given(affine.dequantize(affine.quantize(values)).astype(np.float32))
        return tensor if self.dtype == "float32" else retype(tensor, affine)

    def weights(self, shape, bits=8, granularity="channel", axis=0):
        channels, width, highest = shape[axis], math.prod(shape) // shape[axis], 2 ** (bits - 1) - 1
        steps = self.random.integers(-highest, highest + 1, (channels, width), np.int8)
        blocks = width // 32 if granularity == "block" else 1
        scales = 2.0 ** -self.random.integers(bits - 1, bits + 2, (channels, blocks))
        stored = self.tensor(shape)
        set_weights(stored, steps, scales, WeightFormat(bits, granularity, 32), axis)
        return stored

    def with_bias(self, output):
        """Gives the last op, which is a layer, a bias of the type that its input needs."""
        layer = layer_of(self.ops[-1])
        set_bias(layer, self.normal(layer.channels))
        return output

    def pool(self, x, window, strides, **options):
        sides = [(side - length) // step + 1 for side, length, step in zip(x.shape[1:3], window, strides, strict=True)]
        options |= dict(zip(("filterHeight", "filterWidth", "strideH", "strideW"), (*window, *strides), strict=True))
        return self("AVERAGE_POOL_2D", x, shape=(1, *sides, x.shape[3]), padding=codes.VALID, **options)

    def layer(self):
        kind = self.pick(self.dense, self.conv, self.depthwise)
        return kind(self.values(self.image()), self.size(1, 3))


@floats
def builtin_transposed_convolution(case):
    x, stride, channels = case.values(case.image()), case.size(1, 3), case.size()
    weights = case.normal(channels, stride, stride, x.shape[3])
    output = case("CUSTOM", x, weights, case.normal(channels), shape=(1, *(stride * n for n in x.shape[1:3]), channels))
    case.ops[-1].custom_code = MEDIAPIPE_TRANSPOSE_CONV
    case.ops[-1].custom_options = struct.pack("<3i", case.pick(1, 2), stride, stride)
    return output


@floats
def matmul_as_dense(case):
    x, width, by_rows = case.values(case.shape(2)), case.size(), case.pick(False, True)
    matrix = case.normal(width, x.shape[-1])
    weights = (matrix if by_rows else matrix.T)[(None,) * case.size(0, len(x.shape) - 2)]
    return case("BATCH_MATMUL", x, weights, shape=(*x.shape[:-1], width), adjY=by_rows)


@floats
def gather_as_lookup(case):
    rows, width = case.size(128, 200), case.size(32, 40)
    ids = case.given(case.random.integers(0, rows, (SAMPLES, *case.shape(0, 3)), np.int32))
    return case("GATHER", case.normal(rows, width), ids, shape=(*ids.shape, width))


@floats
def division(case):
    x = case.values(case.shape())
    divisor = np.exp(case.normal(*x.shape[case.size(0, 4) :])) * case.pick(1, -1)
    return case("DIV", x, divisor, fusedActivationFunction=case.clamp())


@floats
def square(case):
    x = case.values(case.shape())
    return case("POW", x, 2.0) if case.pick(False, True) else case("SQUARE", x)


@floats
def negation(case):
    return case("NEG", case.values(case.shape()))


@floats
def casts_as_fake_quant(case):
    x = case.values(case.shape())
    stored = case("QUANTIZE", x)
    retype(stored, covering(Range(-case.size(), case.size()), case.pick("int8", "uint8")))
    return case("ADD", *(case("DEQUANTIZE", stored, shape=x.shape) for _ in range(2)))


@floats
def global_pool(case):
    x = case.values((1, case.size(1, 10), case.size(1, 10), case.size()))
    output = case.pool(x, x.shape[1:3], (case.size(), case.size()))
    output.free_axes = frozenset(case.pick((), (1, 2)))
    return output


@floats
def small_pool(case):
    window, strides = (case.size(1, 7), case.size(1, 7)), (case.size(1, 3), case.size(1, 3))
    x = case.values((1, *(length + case.size(0) for length in window), case.size()))
    return case.pool(x, window, strides, fusedActivationFunction=case.clamp())


@floats
def gate_as_product(case):
    kind, options = case.pick(("HARD_SWISH", {}), ("GELU", {}), ("GELU", {"approximate": True}))
    return case(kind, case.values(case.shape()), **options)


@floats
def hard_swish_as_gate(case):
    return case("HARD_SWISH", case.values(case.image()))


@floats
def prelu_as_sum(case):
    x = case.values(case.image())
    return case("PRELU", x, np.minimum(case.normal(*case.pick((1,), x.shape[3:], (1, 1, x.shape[3]))), 1))


@floats
def leaky_relu(case):
    x = case.values(case.shape())
    x.free_axes = frozenset(case.pick((), (len(x.shape) - 1,)))
    return case("LEAKY_RELU", x, alpha=case.draw(st.floats(-3, -0.01) | st.floats(1.01, 3)))


@floats
def broadcast_fills(case):
    x = case.values(case.shape())
    sizes = case.shape_of(x)
    fill = case("FILL", sizes, case.normal(), shape=x.shape) if case.pick(False, True) else case("ZEROS_LIKE", x)
    mask = case("LESS", x, 0.5, shape=x.shape, dtype="bool")
    return case(case.pick(*SELECTS), mask, *case.pick((x, fill), (fill, x), (fill, fill)), shape=x.shape)


@floats
def cast_as_comparison(case):
    x = case("ROUND", case.values(case.shape()))
    return case("CAST", x, shape=x.shape, dtype="bool")


@floats
def fuse_bias(case):
    y = case.layer()
    addend = case.normal(*case.pick((), y.shape[-1:], (1, 1, y.shape[-1])))
    return case("ADD", *case.pick((y, addend), (addend, y)), fusedActivationFunction=case.clamp())


@floats
def fuse_activation(case):
    y = case.layer()
    if kind := case.pick(None, "ADD", "SUB", "MUL"):
        y = case(kind, y, case.values(y.shape))
    return case(case.pick("RELU", "RELU6"), y)


@floats
def stack_update(case):
    stack = case.values((case.size(3), case.size()))
    row = case.values((1, stack.shape[1]))
    step = case.size(1, stack.shape[0] - 2)
    head = case("SLICE", stack, [0, 0], [step, -1], shape=(step, stack.shape[1]))
    tail = case("SLICE", stack, [step + 1, 0], [-1, -1], shape=(stack.shape[0] - step - 1, stack.shape[1]))
    return case("CONCATENATION", head, row, tail, shape=stack.shape)


@floats
def dynamic_reshape(case):
    x = case.values(case.shape(3))
    shape = (*x.shape[:-1], 1, x.shape[-1])
    output = case("RESHAPE", x, shape, shape=shape)
    x.free_axes = output.free_axes = frozenset(case.pick((0,), (1,), (0, 1)))
    return output


@floats
def copy_before_overwriting(case):
    shape = case.shape(1, 5)
    shared = case("ADD", case("TANH", case.values(shape)), 2.0)
    written = case(case.pick(*ARITHMETIC), case("RESHAPE", shared, shape), 3.0)
    return case("ADD", case("COS", written), case("SIN", shared))


def _dense(case, x, weights):
    return case.with_bias(case.dense(x, weights=weights, activation=case.clamp()))


def _transposed_convolution(case, x, activation):
    stride, channels = case.size(1, 2), case.size()
    shape = (1, stride * x.shape[1], stride * x.shape[2], channels)
    weights = case.weights((channels, 3, 3, x.shape[3]))
    options = {"strideH": stride, "strideW": stride, "fusedActivationFunction": activation}
    return case.with_bias(case("TRANSPOSE_CONV", shape, weights, x, shape=shape, **options))


@integers
def flatten_dense(case):
    x = case.quantized(case.shape(3), "int8", "int16")
    return _dense(case, x, case.weights((case.size(), x.shape[-1]), granularity="tensor"))


@integers
def align_rows(case):
    x = case.quantized((*case.shape(0, 2), case.size(2), 8 * case.size(1, 3) + case.size(1, 7)), "int8")
    return _dense(case, x, case.weights((case.size(), x.shape[-1]), granularity=case.pick("channel", "tensor")))


@integers
def dense_as_convolution(case):
    x = case.quantized(case.shape(2), "int16")
    output = _dense(case, x, case.weights((case.size(2), x.shape[-1]), case.pick(8, 4)))
    if case.pick(False, True):
        case.ops[-1].inputs[2] = None
    return output


@integers
def ungroup(case):
    groups, inputs_each = case.pick(2, 3, 11, 21), case.size(1, 3)
    x = case.quantized(case.image(groups * inputs_each), "int8", "int16")
    bits = case.pick(8, 4) if case.dtype == "int8" else 8
    granularity = case.pick("channel", "tensor")
    weights = case.weights((groups * case.size(1, 3), 3, 3, inputs_each), bits, granularity)
    return case.with_bias(case.conv(x, weights=weights, stride=case.size(1, 2), activation=case.clamp()))


@integers
def widen_depthwise(case):
    x = case.quantized(case.image(), "int8")
    return case.with_bias(case.depthwise(x, weights=case.weights((1, 3, 3, x.shape[3] * case.size(2, 3)), 4, axis=3)))


@integers
def unfuse_activation(case):
    return _transposed_convolution(case, case.quantized(case.image(), "int8", "int16"), case.pick(*CLAMPS))


@integers
def dynamic_transposed_convolution(case):
    output = _transposed_convolution(case, case.quantized(case.image(), "int16"), codes.NO_ACTIVATION)
    case.ops[-1].formerly = ((MEDIAPIPE_TRANSPOSE_CONV, "", ""),)
    return output


@integers
def transpose_in_steps(case):
    x = case.quantized(case.shape(5, 6), "int8")
    order = case.draw(st.permutations(range(len(x.shape))))
    return case("TRANSPOSE", x, order, shape=[x.shape[axis] for axis in order])


@integers
def dequantize_with_one_scale(case):
    axis = case.pick(0, 3)
    stored = case.weights((case.size(2), 3, 3, case.size(2)), axis=axis)
    if case.pick(False, True):
        stored.quantization = Quantization.symmetric(np.full(stored.shape[axis], 0.01), axis)
    return case("ADD", case("DEQUANTIZE", stored, shape=stored.shape), case.values(stored.shape))


@integers
def pointwise_as_dense(case):
    x = case.quantized(case.image(2 * case.size()), "int8", "float32")
    weights = case.weights((case.size(), 1, 1, x.shape[3]), 4)
    return case.with_bias(case.conv(x, weights=weights, activation=case.clamp()))


@integers
def stride_before_pointwise(case):
    x = case.quantized(case.image(), "int8")
    return case.with_bias(case.conv(x, weights=case.weights((case.size(), 1, 1, x.shape[3])), stride=case.size(2, 3)))


@integers
def read_integer_weights(case):
    x = case.quantized((*case.shape(1, 2), case.size(2, 9)), "float32")
    stored = case.weights((case.size(), x.shape[-1]), granularity=case.pick("channel", "tensor"))
    return case.dense(x, weights=case("DEQUANTIZE", stored, shape=stored.shape), activation=case.clamp())


@integers
def activation_after_blocks(case):
    x = case.quantized((case.size(), 32 * case.size(1, 3)), "float32")
    return case.dense(x, weights=case.weights((case.size(4, 9), x.shape[1]), 4, "block"), activation=case.pick(*CLAMPS))


@integers
def broadcast_at_one_rank(case):
    x = case.quantized((case.size(2), *case.shape(1, 3)), "int8")
    if len(x.shape) == 2 and case.pick(False, True):
        other = retype(case.constant(case.random.integers(-128, 128, (x.shape[0], 1), np.int8)), x.affine)
    else:
        other = case.quantized(x.shape[case.size(1, len(x.shape) - 1) :], "int8")
    x.free_axes = frozenset(case.pick((), (0, 1)))
    return case(case.pick("ADD", "SUB", "MUL", *EXTREMES), *case.pick((x, other), (other, x)), shape=x.shape)


@integers
def arg_max_of_four(case):
    x = case.quantized((*case.shape(1, 3), 2), "int8")
    axis = case.pick(-1, len(x.shape) - 1)
    return case("ARG_MAX", x, [axis], shape=x.shape[:-1], dtype="int32", outputType=codes.TYPE_CODES["int32"])


def _of_two_inputs(case, kind, dtype, **second_range):
    shape = case.shape()
    return case(kind, case.quantized(shape, dtype), case.quantized(shape, dtype, **second_range), shape=shape)


@integers
def general_int16_sum(case):
    return _of_two_inputs(case, case.pick("ADD", "SUB"), "int16", high=case.size())


@integers
def subtract_then_square(case):
    return _of_two_inputs(case, "SQUARED_DIFFERENCE", "int16", high=case.size())


@integers
def narrow_accumulator(case):
    width, channels = case.size(1, 64), case.size()
    x = case.quantized((case.size(), width), "int16")
    weights = case.weights((channels, width), case.pick(8, 4))
    return case.with_bias(case("FULLY_CONNECTED", x, weights, None, shape=(x.shape[0], channels)))


@integers
def guarded_division(case):
    """Near zero, a divisor's own rounding is worth many steps of the quotient, so these keep away from it."""
    low, high = case.pick((1, 2), (-4, -2), (10, 15))
    return _of_two_inputs(case, "DIV", "int8", low=low, high=high)


@integers
def guarded_logarithm(case):
    x = case.quantized(case.shape(), "int8", low=0.1, high=case.size(2))
    return case("LOG", x, shape=x.shape)


@integers
def compare_stored_integers(case):
    x = case.quantized(case.shape(), "int8", "int16")
    kind = case.pick(*COMPARISONS)
    # A threshold is rounded to the grid for a test of equality, so only an order is tested against any number.
    threshold = 0.0 if "EQUAL" in kind else case.draw(st.floats(-4, 4) | st.just(math.inf))
    other = threshold if case.pick(False, True) else case.quantized(x.shape, x.dtype)
    return case(kind, *case.pick((x, other), (other, x)), shape=x.shape, dtype="bool")


@integers
def cast_to_quantized(case):
    whole = case.random.integers(0, case.size(2, 300), (SAMPLES, *case.shape()))
    x = case.given(whole.astype(case.pick("int32", "bool")))
    case.dtype = case.pick("int8", "int16")
    return case("CAST", x, shape=x.shape)


@integers
def pad_beforehand(case):
    x = case.quantized((1, 2 * case.size(), 2 * case.size(), case.size()), "int8", "int16")
    margins = [case.pick([1, 1], [0, 2], [3, 1]), case.pick([0, 0], [2, 0])]
    sides = [(side + sum(margin)) // 2 for side, margin in zip(x.shape[1:3], margins, strict=True)]
    return case("SPACE_TO_BATCH_ND", x, [2, 2], margins, shape=(4, *sides, x.shape[3]))


@integers
def float_lstm(case):
    output = case.lstm(case.quantized((1, case.size(), case.size()), "int16"), case.size())
    for tensor in case.ops[-1].operands[1:]:
        affine = covering(Range(-4, 4), "int16" if tensor.is_variable else "int8")
        retype(tensor, affine).data = None if tensor.is_variable else affine.quantize(tensor.data)
    return output
