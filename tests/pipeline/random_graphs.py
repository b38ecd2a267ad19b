"""Random graphs from the op table. Every piece takes and gives tensors of one shape, so any can follow any.

Most pieces leave the batch free, although the file stores it as fixed, so many of the graphs can be resized.
"""

import numpy as np

from quantkit.formats.exporter import model_bytes
from quantkit.graph import codes
from quantkit.ops.table import COMPARISONS
from tests.builder import Net, assemble

SHAPE = (1, 4, 4, 4)
_ANY_BATCH = (-1, *SHAPE[1:])
_WINDOW = {"padding": codes.SAME, "strideH": 1, "strideW": 1, "filterHeight": 2, "filterWidth": 2}
_MASK = np.arange(64).reshape(SHAPE) % 3 == 0
_MARGINS = [[0, 0], [1, 0], [0, 1], [0, 0]]
_NO_MARGINS = [[0, 0], [0, 0]]


def _unary(kind, **options):
    return lambda net, x, y: net(kind, x, **options)


def _binary(kind):
    return lambda net, x, y: net(kind, x, y)


def _positive(net, x):
    return net("ADD", net("LOGISTIC", x), 0.25)


def _of_positive(kind):
    return lambda net, x, y: net(kind, _positive(net, x))


def _restored(net, x):
    return net("RESHAPE", x, _ANY_BATCH, shape=SHAPE)


def _reduced(kind, prepare=lambda net, x: x):
    return lambda net, x, y: net("ADD", net(kind, prepare(net, x), [3], shape=[1, 4, 4, 1], keepDims=True), y)


def _padded(kind, *value, **options):
    def make(net, x, y):
        padded = net(kind, x, _MARGINS, *value, shape=[1, 5, 5, 4], **options)
        cropped = net("SLICE", padded, [0, 0, 0, 0], _ANY_BATCH, shape=SHAPE)
        cropped.shape_signature = _ANY_BATCH  # Otherwise a SLICE insists on its stored shape.
        return cropped

    return make


def _every_other_row(net, tall):
    return net("STRIDED_SLICE", tall, [0, 0, 0, 0], [1, 8, 4, 4], [1, 2, 1, 1], shape=SHAPE, endMask=1)


def _resized(kind):
    return lambda net, x, y: _every_other_row(net, net(kind, x, [8, 4], shape=[1, 8, 4, 4]))


def _halves(kind, operands):
    def make(net, x, y):
        first, second = net.op(kind, operands(x), [net.tensor([1, 4, 4, 2]) for _ in range(2)], numSplits=2).outputs
        return net("CONCATENATION", second, first, axis=3, shape=SHAPE)

    return make


def _packed(net, x, y):
    stack = net("PACK", x, y, valuesCount=2, shape=[2, *SHAPE])
    return net("ADD", *net.op("UNPACK", [stack], [net.tensor(SHAPE) for _ in range(2)], num=2).outputs)


def _lookup(net, x, y):
    ids = net.random.integers(0, 6, 4).astype(np.int32)
    return net("ADD", x, _restored(net, net("EMBEDDING_LOOKUP", ids, net.normal(6, 16), shape=[4, 16])))


def _index(kind):
    def make(net, x, y):
        """One far larger element keeps the index from flipping."""
        marked = net("ADD", net("TANH", x), np.array([0, 4, -4, 0], np.float32))
        place = net(kind, net("RESHAPE", marked, [-1, 4], shape=[16, 4]), 1, shape=[16], dtype="int32", outputType=2)
        return net("ADD", y, _restored(net, net("GATHER", net.normal(4, 4), place, shape=[16, 4])))

    return make


def _masked(kind):
    def make(net, x, y):
        """The two sides stay far apart, so that no answer flips."""
        marked = net("ADD", net("TANH", x), np.array([4, -4, 4, -4], np.float32))
        mask = net(kind, marked, 0.0, shape=SHAPE, dtype="bool")
        return net("ADD", net("CAST", mask, shape=SHAPE), y)

    return make


def _sorted(net, x, y):
    return net.op("TOPK_V2", [x, 4], [net.tensor(SHAPE), net.tensor(SHAPE, "int32")]).output


def _svdf(net, x, y):
    operands = net.normal(16, 16, scale=0.25), net.normal(16, 2), net.normal(16), net.state(4, 32)
    rows = net("RESHAPE", x, [4, 16], shape=[4, 16])
    return _restored(net, net("SVDF", rows, *operands, shape=[4, 16], rank=1, fusedActivationFunction=codes.RELU))


def _variable(net, x, y):
    net.assign("memory", net("ADD", net("MUL", net.read("memory", SHAPE), 0.5), net("TANH", x)))
    return net("ADD", net.read("memory", SHAPE), y)


def _nested(net, *values):
    return grow(net, values, 2)[-1]


def _loop(net, x, y):
    return net.loop(2, [x, y], lambda body, *values: [body("TANH", _nested(body, *values)), values[1]])[0]


def _branch(net, x, y):
    """A variable that changes sides with each call, so that both branches run."""
    name = f"flag{net.random.integers(2**31)}"
    net.initialize(**{name: np.array(True)})
    flag = net("READ_VARIABLE", net.handle(name), dtype="bool", shape=())
    net.assign(name, net("LOGICAL_NOT", flag, dtype="bool"))
    return net.branch(flag, [x, y], *[lambda side, *values: [_nested(side, *values)]] * 2)[0]


def _shared_weights(net, x, y):
    weights = net.constant(net.normal(4, 4, scale=0.5))
    return net("ADD", net("ADD", net.dense(x, weights=weights), net.dense(y, weights=weights)), weights)


def _gated_dense(*shape):
    """SiLU between dense layers. Equalization puts a depthwise layer into its gate, and so reshapes it."""

    def make(net, x, y):
        hidden = net.dense(net("RESHAPE", x, [-1, *shape], shape=[1, *shape]), shape[-1])
        return _restored(net, net.dense(net("MUL", hidden, net("LOGISTIC", hidden)), shape[-1]))

    return make


def _squeezed_and_excited(net, x, y):
    window = {"padding": codes.VALID, "strideH": 4, "strideW": 4, "filterHeight": 4, "filterWidth": 4}
    return net("MUL", y, net("LOGISTIC", net.conv(net("AVERAGE_POOL_2D", x, shape=[1, 1, 1, 4], **window), 4, 1)))


def _viewed_and_read_again(net, x, y):
    """The NEG becomes a MUL, which the builtin kernels would let write over `shared`."""
    shared = net("ADD", net("TANH", x), y)
    return net("ADD", net("NEG", _restored(net, shared)), net("RELU", shared))


PIECES = {
    "gated rows": _gated_dense(64),
    "gated sequence": _gated_dense(16, 4),
    "squeeze and excitation": _squeezed_and_excited,
    "view": _viewed_and_read_again,
    **{kind: _unary(kind) for kind in ("ABS", "RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH", "ELU")},
    **{kind: _unary(kind) for kind in ("GELU", "LOGISTIC", "TANH", "LOG_SOFTMAX", "NEG", "SQUARE")},
    **{kind: _binary(kind) for kind in ("ADD", "MUL", "MAXIMUM", "MINIMUM", "BATCH_MATMUL")},
    **{kind: _of_positive(kind) for kind in ("RSQRT", "SQRT", "LOG", "EXP", "L2_NORMALIZATION", "SIN")},
    **{kind: _reduced(kind) for kind in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")},
    **{kind: _unary(kind, **_WINDOW) for kind in ("AVERAGE_POOL_2D", "MAX_POOL_2D")},
    **{kind: _resized(kind) for kind in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")},
    **{kind: _index(kind) for kind in ("ARG_MAX", "ARG_MIN")},
    **{kind: lambda net, x, y, kind=kind: net(kind, _MASK, x, y) for kind in ("SELECT", "SELECT_V2")},
    **{kind: lambda net, x, y, kind=kind: net(kind, x, net.conv(y, 4)) for kind in ("SUB", "SQUARED_DIFFERENCE")},
    "CONV_2D": lambda net, x, y: net.conv(x, 4, activation=int(net.random.integers(4))),
    "DEPTHWISE_CONV_2D": lambda net, x, y: net.depthwise(x),
    "FULLY_CONNECTED": _shared_weights,
    "TRANSPOSE_CONV": lambda net, x, y: net(
        "TRANSPOSE_CONV", SHAPE, net.normal(4, 2, 2, 4, scale=0.25), x, padding=codes.SAME, strideH=1, strideW=1
    ),
    "EMBEDDING_LOOKUP": _lookup,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": lambda net, x, y: _restored(
        net, net.lstm(net("SQUEEZE", x, shape=[4, 4, 4], squeezeDims=[0]), 4)
    ),
    "SVDF": _svdf,
    "TOPK_V2": _sorted,
    **{kind: _masked(kind) for kind in COMPARISONS},
    "DIV": lambda net, x, y: net("DIV", x, _positive(net, y)),
    "REDUCE_PROD": _reduced("REDUCE_PROD", _positive),
    "LEAKY_RELU": _unary("LEAKY_RELU", alpha=0.2),
    "PRELU": lambda net, x, y: net("PRELU", x, net.normal(1, 1, 4, scale=0.3)),
    "SOFTMAX": _unary("SOFTMAX", beta=1.0),
    "EXPAND_DIMS": lambda net, x, y: _restored(net, net("EXPAND_DIMS", x, 0, shape=[1, *SHAPE])),
    "TRANSPOSE": lambda net, x, y: net("TRANSPOSE", x, [0, 3, 1, 2]),
    "CONCATENATION": lambda net, x, y: _every_other_row(net, net("CONCATENATION", x, y, axis=1, shape=[1, 8, 4, 4])),
    "PACK": _packed,
    "SPLIT": _halves("SPLIT", lambda x: [3, x]),
    "SPLIT_V": _halves("SPLIT_V", lambda x: [x, [2, 2], 3]),
    "DYNAMIC_UPDATE_SLICE": lambda net, x, y: net("DYNAMIC_UPDATE_SLICE", x, net.normal(1, 1, 4, 4), [0, 2, 0, 0]),
    "GATHER": lambda net, x, y: net("GATHER", x, [2, 0, 0, 1], axis=2),
    "GATHER_ND": lambda net, x, y: net("GATHER_ND", x, [[0]]),
    "PAD": _padded("PAD"),
    "PADV2": _padded("PADV2", np.float32(1.5)),
    "MIRROR_PAD": _padded("MIRROR_PAD", mode=0),
    "TILE": lambda net, x, y: _every_other_row(net, net("TILE", x, [1, 2, 1, 1], shape=[1, 8, 4, 4])),
    "BROADCAST_TO": lambda net, x, y: _broadcast(net, net("SLICE", x, [0] * 4, [1, 4, 4, 1], shape=[1, 4, 4, 1])),
    "REVERSE_V2": lambda net, x, y: net("REVERSE_V2", x, [2]),
    "SPACE_TO_DEPTH": lambda net, x, y: net(
        "DEPTH_TO_SPACE", net("SPACE_TO_DEPTH", x, blockSize=2, shape=[1, 2, 2, 16]), blockSize=2, shape=SHAPE
    ),
    "SPACE_TO_BATCH_ND": lambda net, x, y: net(
        "BATCH_TO_SPACE_ND",
        *(net("SPACE_TO_BATCH_ND", x, [2, 2], _NO_MARGINS, shape=[4, 2, 2, 4]), [2, 2], _NO_MARGINS),
        shape=SHAPE,
    ),
    "FAKE_QUANT": _unary("FAKE_QUANT", min=-6.0, max=6.0, numBits=8),
}
_STRUCTURES = (_variable, _loop, _branch)


def _broadcast(net, column):
    result = net("BROADCAST_TO", column, SHAPE, shape=SHAPE)
    net.ops[-1].version = 2
    return result


def grow(net, values, count, structures=0.15):
    """The values and `count` more, each made from the latest and any earlier one."""
    values, pieces = list(values), list(PIECES.values())
    for _ in range(count):
        among = _STRUCTURES if net.random.random() < structures else pieces
        make = among[net.random.integers(len(among))]
        values.append(make(net, values[-1], values[net.random.integers(len(values))]))
    return values


def random_graph(seed):
    net = Net(seed=seed)
    inputs = [net.input(SHAPE), net.input(SHAPE)]
    net.initialize(memory=np.zeros(SHAPE, np.float32))
    values = grow(net, inputs, 4, structures=0.25)
    return assemble(
        {"serving_default": net.graph(net.conv(values[-1], 4), values[net.random.integers(2, len(values))])}
    )


def random_model(seed):
    return model_bytes(random_graph(seed))
