"""Small whole networks, each with samples."""

from functools import cache

import numpy as np

import quantkit
from quantkit.graph.codes import RELU
from quantkit.graph.model import Edges
from quantkit.ops.layers import layer_of
from tests.builder import Net, load, normal


@cache
def cnn():
    net = Net()
    x = net.conv(net.input((1, 8, 8, 3)), 16, activation=RELU, name="stem")
    x = net.depthwise(x, activation=RELU, name="block/depthwise")
    x = net.conv(x, 32, activation=RELU, stride=2, name="block/conv")
    x = net("RESHAPE", x, [1, 512], shape=(1, 512), name="flatten")
    x = net.dense(x, 64, activation=RELU, name="head/hidden")
    return net.build(net.dense(x, 10, name="head/logits")), normal(24, 8, 8, 3)


@cache
def embedding():
    net = Net()
    rows = net("GATHER", net.normal(200, 64), net.input((1, 4), dtype="int32"), shape=(1, 4, 64), name="table")
    return net.build(net.dense(rows, 8, name="head")), np.random.default_rng(0).integers(0, 200, (24, 4), np.int32)


def layer_norm(net, x, centres=True):
    """As converters write one."""
    one = (*x.shape[:-1], 1)
    if centres:
        mean = net("MEAN", x, [2], shape=one, keepDims=True)
        squares, x = net("SQUARED_DIFFERENCE", x, mean), net("SUB", x, mean)
    else:
        squares = net("MUL", x, x)
    factor = net("RSQRT", net("ADD", net("MEAN", squares, [2], shape=one, keepDims=True), 1e-5))
    gain = 1 + net.normal(x.shape[-1], scale=0.2)
    return net("ADD", net("MUL", net("MUL", x, factor), gain), net.normal(x.shape[-1], scale=0.1))


@cache
def encoder(centres=True, tokens=8, width=32):
    """Two transformer blocks. As in a trained one, a few channels of the first token are far larger than the rest."""
    net = Net()
    positions = net.normal(1, tokens, width, scale=0.3)
    positions[0, 0, [3, 17]] = 60, -40
    x = net("ADD", net.dense(net.input((1, tokens, 12)), width), positions)
    for _ in range(2):
        normed = layer_norm(net, x, centres)
        query, key, value = (net.dense(normed, width) for _ in range(3))
        scores = net("BATCH_MATMUL", query, key, shape=(1, tokens, tokens), adjY=True)
        shares = net("SOFTMAX", net("MUL", scores, width**-0.5), beta=1.0)
        x = net("ADD", x, net.dense(net("BATCH_MATMUL", shares, value, shape=x.shape), width))
        hidden = net("GELU", net.dense(layer_norm(net, x, centres), 4 * width))
        x = net("ADD", x, net.dense(hidden, width))
    return net.build(net.dense(layer_norm(net, x, centres), 6)), normal(96, tokens, 12)


def quantize(network, **options):
    model, samples = network() if callable(network) else network
    return quantkit.quantize(model, samples, **{"effort": "fast", **options})


def layers(result):
    """The written file's layers, in order."""
    model = load(result.to_bytes())
    edges = Edges(*model.subgraphs)
    return [layer for op in model.ops() if (layer := layer_of(op, edges))]


def by_name(result, field):
    return {op.name: getattr(op, field) for op in result.ops}
