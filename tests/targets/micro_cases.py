"""One op on plain values of a given type, for each op of Micro's that converters also give integers or booleans."""

import numpy as np

from quantkit.graph import codes
from quantkit.ops.table import COMPARISONS
from tests.builder import Net, assemble

SHAPE = (2, 3)


def _op(*constants, inputs=1, shape=SHAPE, result=None, **options):
    def build(net, kind, dtype):
        operands = [net.input(SHAPE, dtype=dtype) for _ in range(inputs)]
        return [net(kind, *operands, *constants, shape=shape, dtype=result or dtype, **options)]

    return build


def _several(operands, shapes, **options):
    def build(net, kind, dtype):
        outputs = [net.tensor(shape, dtype) for shape in shapes]
        return net.op(kind, operands(net.input(SHAPE, dtype=dtype)), outputs, **options).outputs

    return build


def _with(operands, shape=SHAPE):
    return lambda net, kind, dtype: [net(kind, *operands(net, dtype), shape=shape, dtype=dtype)]


def _pair(net, dtype):
    return net.input(SHAPE, dtype=dtype), net.input(SHAPE, dtype=dtype)


_BINARY = ("ADD", "ADD_N", "DIV", "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "MUL", "SQUARED_DIFFERENCE", "SUB")
CASES = {
    **dict.fromkeys(_BINARY, _op(inputs=2)),
    **dict.fromkeys(COMPARISONS, _op(inputs=2, result="bool")),
    **dict.fromkeys(("ABS", "NEG", "SQUARE", "ZEROS_LIKE"), _op()),
    **dict.fromkeys(("ARG_MAX", "ARG_MIN"), _op([1], shape=[2], result="int32", outputType=codes.TYPE_CODES["int32"])),
    **dict.fromkeys(("MEAN", "REDUCE_MAX", "REDUCE_MIN", "SUM"), _op([1], shape=[2])),
    "BROADCAST_TO": _op([2, 2, 3], shape=(2, 2, 3)),
    "CAST": _op(result="float32"),
    "CONCATENATION": _op(inputs=2, shape=(4, 3)),
    "CUMSUM": _op(1),
    "DYNAMIC_UPDATE_SLICE": _with(lambda net, dtype: (net.input(SHAPE, dtype=dtype), np.ones((1, 3), dtype), [1, 0])),
    "EXPAND_DIMS": _op([0], shape=(1, 2, 3)),
    "FILL": _with(lambda net, dtype: (list(SHAPE), net.input((), dtype=dtype))),
    "GATHER": _op([1, 0]),
    "GATHER_ND": _op([[1], [0]]),
    "MIRROR_PAD": _op([[0, 0], [1, 1]], shape=(2, 5), mode=0),
    "PACK": _op(inputs=2, shape=(2, 2, 3), valuesCount=2),
    "PAD": _op([[0, 0], [1, 1]], shape=(2, 5)),
    "PADV2": _with(lambda net, dtype: (net.input(SHAPE, dtype=dtype), [[0, 0], [1, 1]], np.ones((), dtype)), (2, 5)),
    "RESHAPE": _op([3, 2], shape=(3, 2)),
    "REVERSE_V2": _op([1]),
    "SELECT_V2": _with(lambda net, dtype: (np.eye(*SHAPE, dtype=bool), *_pair(net, dtype))),
    "SLICE": _op([0, 1], [2, 2], shape=(2, 2)),
    "SPLIT": _several(lambda x: [0, x], [(1, 3)] * 2, numSplits=2),
    "SPLIT_V": _several(lambda x: [x, [1, 2], 1], [(2, 1), (2, 2)], numSplits=2),
    "SQUEEZE": _op(squeezeDims=[]),
    "STRIDED_SLICE": _op([0, 1], [2, 3], [1, 1], shape=(2, 2)),
    "TRANSPOSE": _op([1, 0], shape=(3, 2)),
    "UNPACK": _several(lambda x: [x], [(3,)] * 2, num=2),
}


def case(kind, dtype):
    """The model, and values for its inputs."""
    net = Net()
    outputs = CASES[kind](net, kind, dtype)
    net.ops[-1].version = 2 if kind == "BROADCAST_TO" else 1
    values = [net.random.integers(dtype != "bool", 2 if dtype == "bool" else 9, x.shape) for x in net.inputs]
    return assemble({"serving_default": net.graph(*outputs)}), tuple(np.asarray(value, dtype) for value in values)
