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
