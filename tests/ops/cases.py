"""A small model around each op of the table."""

import numpy as np
from flatbuffers import flexbuffers

from quantkit.graph import codes
from quantkit.graph.model import Tensor
from quantkit.ops.table import COMPARISONS
from tests.builder import Net

IMAGE = (1, 4, 4, 8)
WINDOW = {"padding": codes.SAME, "strideH": 2, "strideW": 2}
# Lopsided and unlike each other, so that a kernel that ignores a scale or a zero point is caught.
_USUAL_RANGES = ((-2, 3), (-1.5, 1))
_RANGES = {
    "DIV": ((-2, 3), (1, 2)),
    "REDUCE_PROD": ((0.5, 1.5),),
    "RELU6": ((-2, 8),),
    "LOG_SOFTMAX": ((-4, 5),),
    **dict.fromkeys(("RSQRT", "SQRT", "LOG"), ((0.5, 4),)),
}


def on_grid(random, shape, axis, bits, granularity):
    """Weights that this form holds exactly, so that any large error is the kernel's."""
    highest, channels = 2 ** (bits - 1) - 1, shape[axis]
    rows = random.integers(-highest, highest + 1, (channels, np.prod(shape) // channels)).astype(np.float32)
    rows[:, ::32] = highest
    blocks = {"tensor": (1, 1), "channel": (channels, 1), "block": (channels, max(1, rows.shape[1] // 32))}[granularity]
    gains = 2.0 ** -random.integers(bits + 1, bits + 4, blocks)
    rows *= gains[:, np.minimum(np.arange(rows.shape[1]) // 32, blocks[1] - 1)]
    return np.ascontiguousarray(np.moveaxis(rows.reshape(channels, *np.delete(shape, axis)), 0, axis))


def _transposed(net, weights):
    x, shape = net.input(IMAGE), (1, 8, 8, 6)
    return net("TRANSPOSE_CONV", list(shape), weights((6, 3, 3, 8), 0), x, net.normal(6), shape=shape, **WINDOW)


def _lookup(net, weights, width=64):
    return net("EMBEDDING_LOOKUP", net.input([5], dtype="int32"), weights((12, width), 0), shape=(5, width))


LAYERS = {
    "CONV_2D": lambda net, weights: net.conv(net.input(IMAGE), weights=weights((6, 3, 3, 8), 0)),
    "DEPTHWISE_CONV_2D": lambda net, weights: net.depthwise(net.input(IMAGE), weights=weights((1, 4, 4, 8), 3)),
    "FULLY_CONNECTED": lambda net, weights: net.dense(net.input((3, 64)), weights=weights((10, 64), 0)),
    "TRANSPOSE_CONV": _transposed,
    "EMBEDDING_LOOKUP": _lookup,
}


def _plain(*constants, inputs=(IMAGE,), shape=IMAGE, **options):
    return lambda net, kind: net(kind, *map(net.input, inputs), *constants, shape=shape, **options)


def _several(operands, shapes, **options):
    def build(net, kind):
        outputs = [net.tensor(shape) for shape in shapes]
        return net.op(kind, operands(net.input(IMAGE)), outputs, **options).outputs

    return build


def _select(net, kind):
    return net(kind, net.random.random(IMAGE) < 0.5, net.input(IMAGE), net.input(IMAGE))


def _arg(net, kind):
    x = net.input((16, 2))
    net.op(kind, [x, [1]], [net.tensor((16,), "int32")], outputType=codes.TYPE_CODES["int32"])
    return net.ops[-1].output


def _top(net, kind):
    outputs = [net.tensor((4, 3)), net.tensor((4, 3), "int32")]
    return net.op(kind, [net.input((4, 8)), 3], outputs).output


def _compare(*constant, flipped=False):
    def build(net, kind):
        operands = [net.input(IMAGE), *(constant or [net.input(IMAGE)])]
        mask = net(kind, *(operands[::-1] if flipped else operands), shape=IMAGE, dtype="bool")
        return net("SELECT_V2", mask, operands[0], -1.0, shape=IMAGE)

    return build


def _cast(dtype):
    return lambda net, kind: net(kind, net.input(IMAGE, dtype=dtype), shape=IMAGE)


def _state(name, shape):
    return Tensor(name, name, "float32", shape, is_variable=True)


def _lstm(net, kind):
    weights = [net.normal(8, width, scale=0.3) for width in (6,) * 4 + (8,) * 4]
    biases = [net.normal(8, scale=0.2) for _ in range(4)]
    state = [_state("output", (1, 8)), _state("cell", (1, 8))]
    operands = [net.input((1, 5, 6)), *weights, None, None, None, *biases, None, None, *state, *[None] * 4]
    return net(kind, *operands, shape=(1, 5, 8), fusedActivationFunction=codes.TANH)


def _svdf(net, kind):
    parameters = [net.normal(8, 6), net.normal(8, 4), net.normal(8), _state("state", (1, 32))]
    return net(kind, net.input((1, 6)), *parameters, shape=(1, 8), rank=1, fusedActivationFunction=codes.RELU)


def _while(net, kind):
    condition, body = Net("condition"), Net("body")
    count = condition.input([1], dtype="int32")
    condition.input((1, 8))
    going = condition("LESS", count, [3], shape=[1], dtype="bool")
    count = body("ADD", body.input([1], dtype="int32"), [1], dtype="int32")
    value = body("ADD", body.input((1, 8)), np.full((1, 8), 0.5, np.float32))
    graphs = {"condSubgraphIndex": condition.graph(going), "bodySubgraphIndex": body.graph(count, value)}
    return net.op(kind, [[0], net.input((1, 8))], [net.tensor([1], "int32"), net.tensor((1, 8))], **graphs).outputs[1]


def _if(net, kind):
    graphs = {}
    for option, name in (("thenSubgraphIndex", "ADD"), ("elseSubgraphIndex", "MUL")):
        branch = Net(name)
        graphs[option] = branch.graph(branch(name, branch.input((1, 8)), branch.normal(1, 8)))
    x = net.input((1, 8))
    return net(kind, net("LESS", net.input([1], dtype="int32"), [6], shape=[1], dtype="bool"), x, **graphs)


def _composite(net, kind):
    x = net.input((1, 8))
    body = net.function([x], lambda inner, value: [inner("MUL", value, inner("COS", value))])
    op = net.op(kind, [x], [net.like(x)], decompositionSubgraphIndex=body)
    op.options |= {"name": b"odml.l2_norm", "compositeAttributes": np.frombuffer(flexbuffers.Dumps({}), np.uint8)}
    op.options_table = "StableHLOCompositeOptions"
    return op.output


def _variable(net, kind):
    def handle(owner):
        return owner("VAR_HANDLE", dtype="resource", container=b"", sharedName=b"last")

    setup = Net("setup")
    setup.op("ASSIGN_VARIABLE", [handle(setup), setup.normal(1, 8)], [])
    net.op("CALL_ONCE", [], [], initSubgraphIndex=setup.graph())
    variable, x = handle(net), net.input((1, 8))
    total = net("ADD", net("READ_VARIABLE", variable, shape=(1, 8)), x)
    net.op("ASSIGN_VARIABLE", [variable, total], [])
    return net("ADD", net("READ_VARIABLE", variable, shape=(1, 8)), x)


_PADDING, _PADDED = [[0, 0], [1, 1], [2, 1], [0, 0]], (1, 6, 7, 8)
_PAIR = (IMAGE, IMAGE)
_UNARY = "EXP ABS RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 HARD_SWISH ELU GELU RSQRT SQRT LOG LOGISTIC TANH LOG_SOFTMAX"
OTHERS = {
    **dict.fromkeys((*_UNARY.split(), "L2_NORMALIZATION"), _plain()),
    **dict.fromkeys(("ADD", "SUB", "MUL", "DIV", "SQUARED_DIFFERENCE", "MAXIMUM", "MINIMUM"), _plain(inputs=_PAIR)),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"), _plain([1, 2], shape=(1, 1, 1, 8), keepDims=True)),
    **dict.fromkeys(
        ("AVERAGE_POOL_2D", "MAX_POOL_2D"), _plain(shape=(1, 2, 2, 8), filterHeight=2, filterWidth=2, **WINDOW)
    ),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), _plain([8, 8], shape=(1, 8, 8, 8))),
    **dict.fromkeys(("ARG_MAX", "ARG_MIN"), _arg),
    **dict.fromkeys(("SELECT", "SELECT_V2"), _select),
    **dict.fromkeys(("READ_VARIABLE", "ASSIGN_VARIABLE"), _variable),
    "BATCH_MATMUL": _plain(inputs=((2, 3, 8), (2, 8, 5)), shape=(2, 3, 5)),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm,
    "SVDF": _svdf,
    "REDUCE_PROD": _plain([1], shape=(1, 4, 8)),
    "LEAKY_RELU": _plain(alpha=0.3),
    "PRELU": _plain(np.linspace(-0.4, 0.8, 8, dtype=np.float32).reshape(1, 1, 8)),
    "SOFTMAX": _plain(beta=1.0),
    "RESHAPE": _plain([16, 8], shape=(16, 8)),
    "SQUEEZE": _plain(shape=IMAGE[1:], squeezeDims=[0]),
    "EXPAND_DIMS": _plain(1, inputs=[(4, 8)], shape=(4, 1, 8)),
    "TRANSPOSE": _plain([0, 3, 1, 2], shape=(1, 8, 4, 4)),
    "CONCATENATION": _plain(inputs=_PAIR, shape=(1, 4, 4, 16), axis=3),
    "PACK": _plain(inputs=((4, 8), (4, 8)), shape=(4, 2, 8), valuesCount=2, axis=1),
    "UNPACK": _several(lambda x: [x], [(1, 4, 8)] * 4, num=4, axis=1),
    "SPLIT": _several(lambda x: [3, x], [(1, 4, 4, 4)] * 2, numSplits=2),
    "SPLIT_V": _several(lambda x: [x, [3, 5], 3], [(1, 4, 4, 3), (1, 4, 4, 5)], numSplits=2),
    "SLICE": _plain([0, 1, 0, 2], [1, 2, 4, 4], shape=(1, 2, 4, 4)),
    "STRIDED_SLICE": _plain([0, 1, 0, 2], [1, 3, 4, 6], [1, 1, 1, 1], shape=(1, 2, 4, 4)),
    "DYNAMIC_UPDATE_SLICE": _plain([0, 1, 0, 0], inputs=(IMAGE, (1, 2, 4, 8))),
    "GATHER": _plain([3, 0], shape=(1, 2, 4, 8), axis=1),
    "GATHER_ND": _plain([[0, 3], [0, 1]], shape=(2, 4, 8)),
    "PAD": _plain(_PADDING, shape=_PADDED),
    "PADV2": _plain(_PADDING, 1.25, shape=_PADDED),
    "MIRROR_PAD": _plain(_PADDING, shape=_PADDED),
    "TILE": _plain([1, 2, 1, 1], shape=(1, 8, 4, 8)),
    "BROADCAST_TO": _plain([3, 4, 4, 8], shape=(3, 4, 4, 8)),
    "REVERSE_V2": _plain([1]),
    "SPACE_TO_DEPTH": _plain(shape=(1, 2, 2, 32), blockSize=2),
    "DEPTH_TO_SPACE": _plain(shape=(1, 8, 8, 2), blockSize=2),
    "SPACE_TO_BATCH_ND": _plain([2, 2], [[1, 1], [0, 0]], shape=(4, 3, 2, 8)),
    "BATCH_TO_SPACE_ND": _plain([2, 2], [[0, 0], [0, 0]], inputs=[(4, 2, 2, 8)]),
    "TOPK_V2": _top,
    **dict.fromkeys(COMPARISONS, _compare()),
    "CAST": _cast("int32"),
    "WHILE": _while,
    "IF": _if,
    "STABLEHLO_COMPOSITE": _composite,
    "FAKE_QUANT": _plain(min=-2.0, max=3.0, numBits=8),
}

# Options and shapes that take other paths through the kernels.
_DEEP = (1, 2, 3, 2, 4)
for _kind in ("ADD", "SUB", "MUL", "DIV", "SQUARED_DIFFERENCE", "MAXIMUM", "MINIMUM"):
    OTHERS[f"{_kind} broadcast"] = _plain(inputs=((1, 4, 1, 8), (4, 1)))
for _kind in ("ADD", "SUB", "MUL", "DIV"):
    OTHERS[f"{_kind} relu"] = _plain(inputs=_PAIR, fusedActivationFunction=codes.RELU)
for _kind in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"):
    OTHERS[f"{_kind} last axis"] = _plain([-1], inputs=[(2, 3, 8)], shape=(2, 3))
    OTHERS[f"{_kind} flattened"] = _plain([1, 2], shape=(1, 8))
for _kind in ("AVERAGE_POOL_2D", "MAX_POOL_2D"):
    OTHERS[f"{_kind} padded"] = _plain(
        shape=(1, 2, 2, 8), filterHeight=3, filterWidth=3, fusedActivationFunction=codes.RELU, **WINDOW
    )
for _kind in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
    OTHERS[f"{_kind} half pixel"] = _plain([8, 8], shape=(1, 8, 8, 8), halfPixelCenters=True)
    OTHERS[f"{_kind} corners"] = _plain([7, 7], shape=(1, 7, 7, 8), alignCorners=True)
for _kind in COMPARISONS:
    OTHERS[f"{_kind} constant"] = _compare(0.0)
    OTHERS[f"{_kind} constant first"] = _compare(0.0, flipped=True)
OTHERS |= {
    "FUNCTION": lambda net, _: net("LOG", net("ADD", net("EXP", net("MUL", net.input((1, 8)), 3.0)), 2.0)),
    "CAST mask": _cast("bool"),
    "LESS infinity": _compare(np.inf),
    "BATCH_MATMUL adjoint": _plain(inputs=((2, 8, 3), (2, 5, 8)), shape=(2, 3, 5), adjX=True, adjY=True),
    "SOFTMAX beta": _plain(beta=2.0),
    "GELU approximate": _plain(approximate=True),
    "LEAKY_RELU steep": _plain(alpha=1.5),
    "LEAKY_RELU negative": _plain(alpha=-0.5),
    "TRANSPOSE rank 5": _plain([0, 4, 1, 3, 2], inputs=[_DEEP], shape=(1, 4, 2, 2, 3)),
    "STRIDED_SLICE backwards": _plain([0, 3, 0, 0], [1, 0, 4, 8], [1, -1, 2, 1], shape=(1, 3, 2, 8)),
    "PAD rank 2": _plain([[1, 0], [0, 2]], inputs=[(3, 4)], shape=(4, 6)),
    "SPACE_TO_BATCH_ND rank 3": _plain([2], [[1, 1]], inputs=[(1, 4, 8)], shape=(2, 3, 8)),
    "BATCH_TO_SPACE_ND cropped": _plain([2, 2], [[0, 1], [1, 0]], inputs=[(4, 2, 2, 8)], shape=(1, 3, 3, 8)),
}


def _with(build, **options):
    def changed(net, weights):
        output = build(net, weights)
        net.ops[-1].options |= options
        return output

    return changed


def _unbiased(net, weights):
    return net("FULLY_CONNECTED", net.input((2, 3, 64)), weights((10, 64), 0), None, shape=(2, 3, 10), keepNumDims=True)


for _kind in ("CONV_2D", "DEPTHWISE_CONV_2D"):
    LAYERS[f"{_kind} dilated"] = _with(LAYERS[_kind], dilationHFactor=2, dilationWFactor=2)
for _kind in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"):
    LAYERS[f"{_kind} clamped"] = _with(LAYERS[_kind], fusedActivationFunction=codes.RELU6)
LAYERS |= {
    "CONV_2D grouped": lambda net, weights: net.conv(net.input(IMAGE), weights=weights((6, 3, 3, 4), 0)),
    "CONV_2D pointwise": lambda net, weights: net.conv(net.input(IMAGE), weights=weights((6, 1, 1, 8), 0)),
    "CONV_2D odd": lambda net, weights: net.conv(net.input((1, 4, 4, 3)), weights=weights((5, 3, 3, 3), 0)),
    "DEPTHWISE_CONV_2D odd": lambda net, weights: net.depthwise(
        net.input((1, 4, 4, 3)), weights=weights((1, 3, 3, 9), 3)
    ),
    "FULLY_CONNECTED odd": lambda net, weights: net.dense(net.input((3, 7)), weights=weights((5, 7), 0)),
    "FULLY_CONNECTED one output": lambda net, weights: net.dense(net.input((3, 64)), weights=weights((1, 64), 0)),
    "FULLY_CONNECTED narrow": lambda net, weights: net.dense(net.input((1, 6)), weights=weights((3, 6), 0)),
    "FULLY_CONNECTED odd, wide": lambda net, weights: net.dense(net.input((5, 67)), weights=weights((9, 67), 0)),
    "FULLY_CONNECTED wide": lambda net, weights: net.dense(net.input((5, 256)), weights=weights((40, 256), 0)),
    "FULLY_CONNECTED unbiased": _unbiased,
    "EMBEDDING_LOOKUP odd": lambda net, weights: _lookup(net, weights, 7),
}


def kind_of(case):
    return case.split()[0]


def add_case(net, case, bits=8, granularity="channel"):
    """Adds the op to the net. Returns its outputs, and samples for the inputs that it added."""
    first, kind = len(net.inputs), kind_of(case)
    if case in LAYERS:
        outputs = LAYERS[case](net, lambda shape, axis: on_grid(net.random, shape, axis, bits, granularity))
    else:
        outputs = OTHERS[case](net, kind)
    if kind == "BROADCAST_TO":
        net.ops[-1].version = 2  # It has no version 1.
    samples = {}
    for tensor, ends in zip(net.inputs[first:], _RANGES.get(kind, _USUAL_RANGES), strict=False):
        values = net.random.uniform(*(ends if tensor.is_float else (0, 12)), (8, *tensor.shape))
        if kind.startswith("ARG_"):
            values[..., 1] = values[..., 0] + np.where(values[..., 1] > 0.5, 0.1, -0.1)  # No near ties.
        if kind in COMPARISONS:
            values = np.rint(values * 4) / 4  # True ties, and no near ones.
        if tensor.dtype == "bool":
            values = values > 6
        samples[tensor.name] = values.astype(tensor.dtype)
    return outputs if isinstance(outputs, list) else [outputs], samples
