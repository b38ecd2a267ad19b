import numpy as np
import pytest

from quantkit.analysis.norms import find_norms, variance_chains
from quantkit.analysis.streams import sums_before, token_stream
from quantkit.graph.model import Edges
from tests.builder import Net
from tests.networks import layer_norm


def mean(net, x):
    return net("MEAN", x, [2], shape=(1, 4, 1), keepDims=True)


@pytest.mark.parametrize("centres", [True, False])
def test_a_norm_is_found_with_its_gain_and_offset_and_without_the_layers_around_it(centres):
    net = Net()
    graph = net.graph(net.dense(layer_norm(net, net.dense(net.input((1, 4, 8)), 8), centres), 8))
    (norm,) = find_norms(graph.ops, Edges(graph))
    assert norm.ops == set(graph.ops[1:-1])
    assert norm.root.kind == "RSQRT"
    assert norm.square.kind == ("SQUARED_DIFFERENCE" if centres else "MUL")


def test_a_length_is_a_variance_but_no_norm():
    net = Net()
    x = net.input((1, 4, 8))
    graph = net.graph(net("SQRT", mean(net, net("MUL", x, x))))
    assert variance_chains(graph.ops, Edges(graph)) == [graph.ops]
    assert not find_norms(graph.ops, Edges(graph))


def test_a_root_of_single_squares_is_no_variance():
    net = Net()
    x = net.input((1, 4, 8))
    graph = net.graph(net("MUL", x, net("RSQRT", net("ADD", net("MUL", x, x), 1.0))))
    assert not variance_chains(graph.ops, Edges(graph))


def test_a_stream_runs_through_sums_and_stops_at_layers():
    net = Net()
    start = net("EMBEDDING_LOOKUP", net.input((4,), dtype="int32"), net.normal(16, 8), shape=(4, 8))
    shifted = net("ADD", start, np.ones(8, np.float32))
    hidden = net("TANH", net.dense(shifted, 8))
    branch = net.dense(hidden, 8)
    total = net("ADD", shifted, branch)
    graph = net.graph(net.dense(total, 3))
    edges = Edges(graph)
    assert {op.output for op in sums_before([total], edges)} == {total}
    assert {op.output for op in sums_before([total], edges, lambda op: op.kind == "ADD")} == {shifted, total}
    assert token_stream(graph.ops, edges, 8) == {start, shifted, branch, total}
