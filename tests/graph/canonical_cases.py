"""The strategies of the rules that make the canonical form. They register themselves with those of rule_cases.py."""

import numpy as np

from tests.builder import join, permute, reshape, take
from tests.graph.rule_cases import floats


def computed(case, shape):
    """A rule that drops an op needs a writer to take its place."""
    return case("TANH", case.values(shape))


@floats
def idle_op(case):
    x = computed(case, case.shape())
    rank = len(x.shape)
    idle = case.pick(
        lambda: case("CAST", x),
        lambda: case("CONCATENATION", x, axis=0),
        lambda: case("TILE", x, [1] * rank),
        lambda: case("PAD", x, [[0, 0]] * rank),
        lambda: case("SPLIT", 0, x, numSplits=1),
    )()
    return case.pick(lambda: idle, lambda: case("ADD", idle, x))()


@floats
def neutral_operand(case):
    x = computed(case, case.shape())
    kind, value = case.pick(("ADD", 0.0), ("SUB", 0.0), ("MUL", 1.0), ("DIV", 1.0))
    filled = case.pick(
        lambda: value, lambda: np.full(x.shape[-1:], value, "f"), lambda: case("FILL", case.shape_of(x), value)
    )
    return case(kind, x, filled(), shape=x.shape)


@floats
def whole_slice(case):
    x = computed(case, case.shape())
    zeros = [0] * len(x.shape)
    if case.pick(True, False):
        return case("SLICE", x, zeros, [case.pick(-1, size) for size in x.shape])
    return case("STRIDED_SLICE", x, zeros, [size + case.size(0) for size in x.shape], [1] * len(zeros))


@floats
def same_shape(case):
    x = computed(case, case.shape())
    return case("RESHAPE", x, [case.pick(-1, x.shape[0]), *x.shape[1:]])


@floats
def repeated_reshape(case):
    x = case.values(case.shape())
    return reshape(case, reshape(case, x, x.size), *x.shape[::-1])


@floats
def needless_transpose(case):
    x = case.values(case.shape(2))
    orders = [case.random.permutation(len(x.shape)).tolist() for _ in range(2)]
    return permute(case, permute(case, x, *orders[0]), *orders[1])


@floats
def fixed_shape(case):
    x = case.values(case.shape())
    return case("ADD", x, case("FILL", case.shape_of(x), 2.0, shape=x.shape))


@floats
def move_transpose(case):
    x = case.values((1, *(case.size(2) for _ in range(3))))
    first = permute(case, x, 0, 3, 1, 2)
    middle = case.pick(
        lambda: case("MUL", first, case.normal(first.shape[1], 1, 1)),
        lambda: join(case, case.size(1, 3), first, case("TANH", first)),
        lambda: take(case, first, case.size(1, 3), 1),
        lambda: case("MEAN", first, [2], keepDims=True, shape=(*first.shape[:2], 1, first.shape[3])),
    )()
    return permute(case, middle, 0, 2, 3, 1)


@floats
def slice_of_join(case):
    rows, first, second = case.size(2), case.size(), case.size()
    joined = join(case, 1, computed(case, (1, first, rows)), computed(case, (1, second, rows)))
    return take(case, permute(case, joined, 0, 2, 1), 2, first + case.size(0, second - 1))


@floats
def slice_of_last_layer(case):
    anchors = case.size(1, 3)
    head = case("LOGISTIC", case.conv(case.values(case.image()), anchors * 5, case.size(1, 3)))
    return take(case, reshape(case, head, 1, head.size // 5, 5), 2, case.size(1, 4))


@floats
def depthwise_in_pieces(case):
    x = case.values(case.image(case.size(2)))
    channels = [case.tensor((*x.shape[:3], 1)) for _ in range(x.shape[3])]
    case.op("SPLIT", [3, x], channels, numSplits=len(channels))
    settings = {"width": case.size(1, 2), "activation": case.clamp(), "stride": case.size(1, 2)}
    return join(case, 3, *(case.conv(channel, **settings) for channel in channels))


@floats
def grouped_as_depthwise(case):
    x = case.values(case.image(case.size(2)))
    return case.conv(x, weights=case.normal(x.shape[3] * case.size(1, 2), 3, 3, 1), activation=case.clamp())


@floats
def softmax_in_pieces(case):
    x = case.values(case.shape(2))
    row = {"keepDims": True, "shape": (*x.shape[:-1], 1)}
    shifted = case("SUB", x, case("REDUCE_MAX", x, -1, **row)) if case.pick(True, False) else x
    power = case("EXP", shifted)
    return case("DIV", power, case("SUM", power, [len(x.shape) - 1], **row))


@floats
def chain_of_constants(case):
    x = case.values(case.shape())
    for _ in range(case.size(3)):
        operands = [x, case.normal(*x.shape[case.size(0, len(x.shape)) :])]
        x = case(case.pick("ADD", "SUB", "MUL"), *case.pick(operands, operands[::-1]), shape=x.shape)
    return x


@floats
def fuse_gain(case):
    x = case.values(case.image())
    made = case.pick(
        lambda: case.conv(x, 3),
        lambda: take(case, case.depthwise(x), 1, 1),
        lambda: join(case, 3, case.conv(x, 2), case.conv(x, 3)),
    )()
    return case.conv(case("MUL", made, case.normal(made.shape[3]), fusedActivationFunction=case.clamp()), 2)


@floats
def fuse_factor(case):
    kind = case.pick(case.dense, case.conv, case.depthwise)
    return kind(case("MUL", case.values(case.image()), case.pick(-0.5, 3.0)), case.size(1, 3))


@floats
def flat_bias(case):
    return case.conv(case.values(case.image()), 3, bias=case.normal(1, 1, 1, 3))


@floats
def dense_as_matmul(case):
    width = case.size()
    data, weights = case.values((*case.shape(1, 2), width)), computed(case, (case.size(), width))
    shape = (data.size // width, weights.shape[0])
    return case("FULLY_CONNECTED", data, weights, None, shape=shape)


@floats
def fill_as_broadcast(case):
    x = case.values(case.shape())
    return case("ADD", x, case("FILL", case.shape_of(x), case.pick(0.0, 2.0), shape=x.shape))
